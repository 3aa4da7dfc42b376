//! The embedding and the head, which may be one tensor.

use crate::checkpoint::{Checkpoint, Tensors, leaf_of, module_of};
use crate::config::Config;
use crate::error::{Result, ensure};
use crate::tensor::{DType, Tensor};

const EMBEDDINGS: [&str; 6] =
    ["embed_tokens", "wte", "word_embeddings", "tok_embeddings", "embed_in", "embeddings"];

const HEADS: [&str; 2] = ["lm_head", "embed_out"];

/// The ends of the names of transformers' classes that have a head.
const GENERATIVE: [&str; 3] = ["CausalLM", "ConditionalGeneration", "LMHeadModel"];

/// The names of the two weights that have a row for each token.
#[derive(Clone)]
pub struct Vocabulary {
    pub embedding: String,
    /// It need not be stored, if it is tied.
    pub head: String,
    /// The config ties the two, or leaves that open.
    may_be_tied: bool,
}

impl Vocabulary {
    pub fn find(base: &Checkpoint) -> Result<Option<Self>> {
        let stored_head = shortest(base, &HEADS);
        let embedding = shortest(base, &EMBEDDINGS).or_else(|| shaped_like(base, stored_head.as_ref()?));
        let Some(embedding) = embedding else { return Ok(None) };
        let outer = ["language_model.", "thinker."]
            .into_iter()
            .find(|outer| embedding.starts_with(outer))
            .unwrap_or_default();
        let head = stored_head.unwrap_or_else(|| format!("{outer}lm_head.weight"));
        Ok(Some(Self { embedding, head, may_be_tied: may_be_tied(base)? }))
    }

    /// The same for a model that has no such head, whatever its config says of tying.
    pub fn without_head(self) -> Self {
        Self { may_be_tied: false, ..self }
    }

    /// Whether transformers makes one tensor of the two. This reads them if both are stored.
    pub fn is_tied(&self, tensors: &Tensors) -> Result<bool> {
        match tensors.get(&self.head) {
            Some(head) if self.may_be_tied => same_values(head, &tensors[&self.embedding]),
            _ => Ok(self.may_be_tied),
        }
    }

    /// The tensors that a resized vocabulary changes.
    pub fn is_resizable(&self, name: &str) -> bool {
        name == self.embedding
            || name.rsplit_once('.').map(|split| split.0) == self.head.strip_suffix(".weight")
    }

    /// The number of tokens, on which the embedding, the head and its bias must agree.
    pub fn size(&self, tensors: &Tensors) -> Result<usize> {
        let rows = |name: &str| tensors.get(name).and_then(|tensor| tensor.shape().first().copied());
        let size = rows(&self.embedding).unwrap_or(0);
        for name in [self.head.clone(), self.head.replace(".weight", ".bias")] {
            let other = rows(&name).unwrap_or(size);
            ensure!(
                other == size,
                "{} has {size} rows and {name} has {other}: the adapter resizes only one of them", self.embedding;
                "save the adapter with save_embedding_layers=True and both in modules_to_save"
            );
        }
        Ok(size)
    }
}

/// The stored tensors of a base's head.
pub fn vocabulary_head(base: &Checkpoint) -> Result<Vec<String>> {
    let Some(Vocabulary { head, .. }) = Vocabulary::find(base)? else { return Ok(Vec::new()) };
    Ok(base.tensors.keys().filter(|name| module_of(name) == module_of(&head)).cloned().collect())
}

/// The head of a base that ties it and stores no embedding.
pub fn lone_head(base: &Checkpoint) -> Result<Option<String>> {
    let is_alone = Vocabulary::find(base)?.is_none() && may_be_tied(base)?;
    Ok(shortest(base, &HEADS).filter(|_| is_alone))
}

fn may_be_tied(base: &Checkpoint) -> Result<bool> {
    let class = base.config.json().get("architectures").and_then(|classes| classes.get(0)?.as_str());
    let has_head = class.is_none_or(|class| GENERATIVE.iter().any(|end| class.ends_with(end)));
    Ok(has_head && base.config.flag("tie_word_embeddings")?.unwrap_or(true))
}

/// The shortest name of a weight of one of these modules.
fn shortest(base: &Checkpoint, modules: &[&str]) -> Option<String> {
    let is_one =
        |name: &&String| name.strip_suffix(".weight").is_some_and(|it| modules.contains(&leaf_of(it)));
    base.tensors.keys().filter(is_one).min_by_key(|name| name.len()).cloned()
}

/// An embedding of an unusual name, which shows by having the head's shape.
fn shaped_like(base: &Checkpoint, head: &String) -> Option<String> {
    let shape = base.tensors[head].shape();
    let alike = base.tensors.iter().filter(|(name, tensor)| *name != head && tensor.shape() == shape);
    alike.map(|(name, _)| name).min_by_key(|name| name.len()).cloned()
}

/// The config with the head untied, at both levels of a multimodal model.
pub fn untied(config: &Config) -> Config {
    config
        .set("tie_word_embeddings", false)
        .edit(|json| drop(json.insert("tie_word_embeddings".into(), false.into())))
}

pub fn same_values(ours: &Tensor, theirs: &Tensor) -> Result<bool> {
    if ours.dtype() != theirs.dtype() && ours.dtype().is_float() && theirs.dtype().is_float() {
        return ours.cast(DType::F32)?.same_bytes(&theirs.cast(DType::F32)?);
    }
    ours.same_bytes(theirs)
}
