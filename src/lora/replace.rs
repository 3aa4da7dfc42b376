//! The parts of an adapter that are not low-rank: whole tensors, trained rows and biases.

use std::collections::BTreeMap;

use super::bind::Target;
use super::experts::{DOWN, Experts, GATE_UP};
use super::settings::Settings;
use super::vocabulary::{self, Vocabulary, same_values};
use super::{Adapted, Adapter};
use crate::checkpoint::Tensors;
use crate::error::{Context, Result, bail, ensure};
use crate::tensor::{DType, Tensor};

/// Puts in place all that an adapter holds whole.
pub fn replace(
    model: &mut Adapted,
    adapter: &Adapter,
    settings: &Settings,
    targets: &[Target],
) -> Result<()> {
    let vocabulary = model.vocabulary.clone();
    let target_of =
        |weight: &str| targets.iter().find(|target| weight.strip_suffix(".weight") == Some(&target.name));
    let sides =
        vocabulary.as_ref().map_or([None; 2], |names| [target_of(&names.embedding), target_of(&names.head)]);
    let vocabulary = vocabulary.filter(|_| sides.iter().any(Option::is_some));
    if let Some(names) = &vocabulary
        && !model.split_head
        && names.is_tied(&model.base.tensors)?
    {
        let embedding = model.base.tensors[&names.embedding].clone();
        model.checkpoint.tensors.entry(names.head.clone()).or_insert(embedding);
        model.split_head = true;
    }
    let tie = vocabulary.as_ref().filter(|_| model.split_head);

    let mut whole = Tensors::new();
    for target in targets {
        whole.extend(saved_tensors(model, target).context(&target.path)?);
    }
    if let Some(Vocabulary { embedding, head, .. }) = tie {
        for (side, other) in sides.iter().zip([head, embedding]) {
            // A copy made for modules_to_save is no longer the tensor that the other side shares.
            let shared = side.and_then(|target| {
                let saved = target.module.saved.get("weight")?;
                let is_copy = settings.saves_module(&target.path) && !saved.is_original;
                (!is_copy || settings.is_on("ensure_weight_tying") && other == head).then_some(&saved.tensor)
            });
            if let Some(shared) = shared {
                whole.entry(other.clone()).or_insert_with(|| shared.clone());
            }
        }
    }
    for (name, tensor) in whole {
        // PEFT saves a targeted embedding even when it is unchanged, which must not undo another adapter.
        let is_vocabulary = vocabulary.as_ref().is_some_and(|names| names.is_resizable(&name));
        let current = model
            .checkpoint
            .tensors
            .get(&name)
            .with_context(|| format!("nothing in the base matches {name}"))?;
        if !same_values(&tensor, current)? && !same_values(&tensor, model.original(&name))? {
            let skipped = usize::from(is_vocabulary);
            let fits =
                tensor.shape().get(skipped..) == current.shape().get(skipped..) && tensor.elements() > 0;
            let kinds_agree =
                tensor.dtype() == current.dtype() || tensor.dtype().is_float() && current.dtype().is_float();
            ensure!(
                fits && kinds_agree,
                "{name} is {tensor:?} in the adapter, and has the shape and type {current:?} in the base"
            );
            set(model, &name, tensor)?;
        }
    }

    for target in targets {
        let Some(rows) = &target.module.tokens else { continue };
        let mut names = vec![format!("{}.weight", target.name)];
        let mut tokens = settings.trained_tokens(&target.path)?;
        if let (Some(tie), [Some(embedding), head]) = (tie, sides) {
            if tie.head == names[0] && tokens.is_none() {
                tokens = settings.trained_tokens(&embedding.path)?;
            } else if tie.embedding == names[0] && head.is_none_or(|head| head.module.tokens.is_none()) {
                names.push(tie.head.clone());
            }
        }
        let tokens =
            tokens.with_context(|| format!("trainable_token_indices has no entry for {}", target.path))?;
        for name in names {
            let weight =
                model.checkpoint.tensors.get(&name).with_context(|| format!("the base has no {name}"))?;
            set(model, &name, with_rows(weight, &tokens, rows).context(&target.path)?)?;
        }
    }
    follow_vocabulary(model, adapter, vocabulary.as_ref())
}

/// A module's saved parameters, under the names of the base.
fn saved_tensors(model: &Adapted, target: &Target) -> Result<Vec<(String, Tensor)>> {
    let mut tensors = Vec::new();
    for (parameter, saved) in &target.module.saved {
        let is_fused = [GATE_UP, DOWN].contains(&parameter.as_str());
        match is_fused.then(|| Experts::find(&model.checkpoint.tensors, &target.name)).flatten() {
            Some(experts) => tensors.extend(experts.stored(parameter, &saved.tensor)?),
            None => tensors.push((format!("{}.{parameter}", target.name), saved.tensor.clone())),
        }
    }
    Ok(tensors)
}

/// Replaces a tensor, unless that would drop an earlier adapter's change.
fn set(model: &mut Adapted, name: &str, tensor: Tensor) -> Result<()> {
    ensure!(
        !model.deltas.0.contains_key(name) && !model.changed_earlier.contains(name),
        "it replaces {name}, which an earlier adapter has changed";
        "give the adapter that replaces it first; two that both replace it cannot be combined"
    );
    model.checkpoint.tensors.insert(name.into(), tensor);
    model.replaced.insert(name.into());
    Ok(())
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

/// Adds `lora_B.bias`. The sum stays in f32 until the merge rounds it.
pub fn add_bias(model: &mut Adapted, name: &str, added: &Tensor, scale: f32) -> Result<()> {
    let Some(bias) = model.checkpoint.tensors.get(name) else {
        bail!("it has a lora_B.bias, and the base has no {name} to add that to"; "serve the adapter unmerged");
    };
    ensure!(
        added.shape() == bias.shape(),
        "lora_B.bias has the shape {:?}, and {name} {:?}",
        added.shape(),
        bias.shape()
    );
    let sum: Vec<f32> =
        added.to_f32()?.iter().zip(bias.to_f32()?).map(|(added, bias)| added.mul_add(scale, bias)).collect();
    let sum = Tensor::from_bytes(DType::F32, bias.shape().to_vec(), bytemuck::cast_slice(&sum).to_vec())?;
    model.checkpoint.tensors.insert(name.into(), sum);
    model.replaced.insert(name.into());
    Ok(())
}

/// Keeps `vocab_size` and the tokenizer true. `touched` is the vocabulary if the adapter changes it.
fn follow_vocabulary(model: &mut Adapted, adapter: &Adapter, touched: Option<&Vocabulary>) -> Result<()> {
    let (name, has_tokenizer) = (&adapter.name, vocabulary::has_tokenizer(&adapter.side_files));
    let Some(names) = touched else {
        if has_tokenizer {
            model.notes.push(format!(
                "{name}: it trains no embedding, so the base keeps its tokenizer and chat template"
            ));
        }
        return Ok(());
    };
    let rows = |tensor: &Tensor| tensor.shape().first().copied().unwrap_or(0);
    let before = rows(model.original(&names.embedding));
    let is_resized = |name: &String| {
        model.checkpoint.tensors.get(name).is_some_and(|tensor| rows(tensor) != rows(model.original(name)))
    };
    if is_resized(&names.embedding) || is_resized(&names.head) {
        let size = names.size(&model.checkpoint.tensors)?;
        model.checkpoint.config = model.checkpoint.config.set("vocab_size", size);
        model.notes.push(format!("{name}: the vocabulary goes from {before} to {size} tokens"));
        if !has_tokenizer {
            model.warnings.push(format!(
                "{name}: it has no tokenizer, and the base's may not fit the resized vocabulary"
            ));
        }
    }
    if has_tokenizer {
        vocabulary::take_tokenizer(&mut model.checkpoint.side_files, &adapter.side_files);
        model.notes.push(format!("{name}: its tokenizer takes the place of the base's"));
    }
    Ok(())
}
