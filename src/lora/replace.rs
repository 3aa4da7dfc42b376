//! The parts of an adapter that are not low-rank: whole tensors and trained rows.

use std::collections::{BTreeMap, BTreeSet};

use super::Adapted;
use super::config::AdapterConfig;
use super::keys::{AdaptedModule, Whole};
use super::vocabulary::{Vocabulary, same_values};
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Result, bail, ensure};
use crate::tensor::{DType, Tensor};

/// Puts in place all that an adapter holds whole.
pub fn replace(model: &mut Adapted, settings: &AdapterConfig, targets: &[AdaptedModule]) -> Result<()> {
    let tie = model.vocabulary.clone().filter(|_| model.split_head).map(|names| Tie {
        embedding: AdaptedModule::of_weight(targets, &names.embedding),
        head: AdaptedModule::of_weight(targets, &names.head),
        names,
    });
    let replaced_earlier = model.replaced.clone();
    let mut replacer = Replacer { model, settings, tie, replaced_earlier };
    for (name, tensor) in replacer.whole_tensors(targets)? {
        replacer.replace_whole(&name, tensor)?;
    }
    for target in targets {
        if let Some(rows) = &target.tokens {
            replacer.replace_rows(target, rows).context(&target.path)?;
        }
    }
    Ok(())
}

/// An embedding and a head that were one tensor in training, and what the adapter holds for each.
struct Tie<'a> {
    names: Vocabulary,
    embedding: Option<&'a AdaptedModule>,
    head: Option<&'a AdaptedModule>,
}

struct Replacer<'a> {
    model: &'a mut Adapted,
    settings: &'a AdapterConfig<'a>,
    tie: Option<Tie<'a>>,
    replaced_earlier: BTreeSet<String>,
}

impl Replacer<'_> {
    /// The saved parameters, under the names of the base.
    fn whole_tensors(&self, targets: &[AdaptedModule]) -> Result<Tensors> {
        let mut whole = Tensors::new();
        for target in targets {
            let named = |(parameter, saved): (_, &Whole)| {
                (format!("{}.{parameter}", target.name), saved.tensor.clone())
            };
            let saved: Tensors = target.whole.iter().map(named).collect();
            for (name, tensor) in &saved {
                match self.model.experts.get(name).filter(|weight| weight.is_stacked()) {
                    Some(weight) => whole.extend(weight.as_stored(tensor, &saved).context(&target.path)?),
                    None => drop(whole.insert(name.clone(), tensor.clone())),
                }
            }
        }
        if let Some(Tie { names, embedding, head }) = &self.tie {
            let ties_copy = self.settings.is_on("ensure_weight_tying");
            for (side, other, ties_copy) in
                [(embedding, &names.head, ties_copy), (head, &names.embedding, false)]
            {
                if let Some(shared) = side.and_then(|target| self.shared_weight(target, ties_copy)) {
                    whole.entry(other.clone()).or_insert_with(|| shared.clone());
                }
            }
        }
        Ok(whole)
    }

    /// The saved embedding or head, if it is also the other's weight. `modules_to_save = ["lm_head"]` trains
    /// a copy, which leaves the embedding alone unless PEFT tied the two again (`ties_copy`).
    fn shared_weight<'t>(&self, side: &'t AdaptedModule, ties_copy: bool) -> Option<&'t Tensor> {
        let saved = side.whole.get("weight")?;
        let is_copy = self.settings.saves_module(&side.path) && !saved.is_original;
        (!is_copy || ties_copy).then_some(&saved.tensor)
    }

    fn replace_whole(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        let current = self.model.checkpoint.tensors.get(name);
        let current = current.with_context(|| format!("nothing in the base matches {name}"))?;
        // PEFT saves a targeted embedding even when it is unchanged, which must not undo another adapter.
        if same_values(&tensor, current)? || same_values(&tensor, self.model.original(name))? {
            return Ok(());
        }
        let is_resizable = self.model.vocabulary.as_ref().is_some_and(|names| names.is_resizable(name));
        let first_fixed = if is_resizable { 1 } else { 0 };
        let fits =
            tensor.shape().get(first_fixed..) == current.shape().get(first_fixed..) && tensor.elements() > 0;
        let kinds_agree =
            tensor.dtype() == current.dtype() || tensor.dtype().is_float() && current.dtype().is_float();
        ensure!(
            fits && kinds_agree,
            "{name} is {tensor:?} in the adapter, and has the shape and type {current:?} in the base"
        );
        self.set(name, tensor)
    }

    /// Puts the trained `rows` in a module's weight, and in the head if that followed it.
    fn replace_rows(&mut self, target: &AdaptedModule, rows: &Tensor) -> Result<()> {
        let name = format!("{}.weight", target.name);
        let (mut tokens, mut follower) = (self.settings.trained_tokens(&target.path)?, None);
        if let Some(Tie { names, embedding: Some(embedding), head }) = &self.tie {
            if name == names.head && tokens.is_none() {
                tokens = self.settings.trained_tokens(&embedding.path)?;
            } else if name == names.embedding && head.is_none_or(|head| head.tokens.is_none()) {
                follower = Some(names.head.clone());
            }
        }
        let tokens = tokens.context("trainable_token_indices has no entry for it")?;
        for name in [name].into_iter().chain(follower) {
            self.set(&name, with_rows(self.model.tensor(&name)?, &tokens, rows)?)?;
        }
        Ok(())
    }

    /// Replaces a tensor, unless that would drop an earlier adapter's change.
    fn set(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        ensure!(
            !self.model.deltas.has(name) && !self.replaced_earlier.contains(name),
            "it replaces {name}, which an earlier adapter has changed";
            "give the adapter that replaces it first; two that both replace it cannot be combined"
        );
        self.model.set(name, tensor);
        Ok(())
    }
}

/// `weight` with row `tokens[i]` taken from row `i` of `rows`.
fn with_rows(weight: &Tensor, tokens: &[usize], rows: &Tensor) -> Result<Tensor> {
    let &[height, width] = weight.shape() else { bail!("its weight is {weight:?}, not a matrix") };
    ensure!(
        rows.shape() == [tokens.len(), width],
        "trainable_tokens_delta has the shape {:?}, and trainable_token_indices needs {:?}",
        rows.shape(),
        [tokens.len(), width]
    );
    let dtype = if weight.dtype() == rows.dtype() { weight.dtype() } else { DType::F32 };
    let (weight, rows) = (weight.cast(dtype)?, rows.cast(dtype)?);
    let (mut parts, mut next) = (Vec::new(), 0);
    for (token, row) in tokens.iter().copied().zip(0..).collect::<BTreeMap<usize, usize>>() {
        ensure!(
            token < height,
            "it trains token {token}, and the base has {height}"; "save the adapter with save_embedding_layers=True"
        );
        parts.extend([weight.slice(0, next..token)?, rows.slice(0, row..row + 1)?]);
        next = token + 1;
    }
    parts.push(weight.slice(0, next..height)?);
    Tensor::concat(parts, 0)
}
