//! The embedding and the head, which may be one tensor.

use crate::checkpoint::{Checkpoint, Tensors};
use crate::config::Config;
use crate::error::{Result, ensure};
use crate::tensor::{DType, Tensor};

const EMBEDDINGS: [&str; 6] =
    ["embed_tokens", "wte", "word_embeddings", "tok_embeddings", "embed_in", "embeddings"];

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
        let shortest = |modules: &[&str]| {
            let is_one = |name: &&String| {
                name.strip_suffix(".weight")
                    .and_then(|path| path.rsplit('.').next())
                    .is_some_and(|last| modules.contains(&last))
            };
            base.tensors.keys().filter(is_one).min_by_key(|name| name.len()).cloned()
        };
        let Some(embedding) = shortest(&EMBEDDINGS) else { return Ok(None) };
        let outer = if embedding.starts_with("language_model.") { "language_model." } else { "" };
        let head = shortest(&["lm_head", "embed_out"]).unwrap_or_else(|| format!("{outer}lm_head.weight"));
        let class = base.config.json().get("architectures").and_then(|classes| classes.get(0)?.as_str());
        let has_head = class.is_none_or(|class| GENERATIVE.iter().any(|end| class.ends_with(end)));
        let may_be_tied = has_head && base.config.flag("tie_word_embeddings")?.unwrap_or(true);
        Ok(Some(Self { embedding, head, may_be_tied }))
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
