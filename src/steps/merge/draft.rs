//! MTP layers alone, as the draft model of SGLang's speculative decoding.
//!
//! A draft takes the embedding and the head from the model that it serves. Most keep their names and
//! config, from which SGLang picks the class. Where a mapping names a `draft_class`, the layers are
//! numbered after the decoder's, and the draft is a model of that class whose one layer is number 0.

use serde_json::{Value, json};

use super::mtp::mtp_tensors;
use super::{Report, as_stored};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::error::{AddContext, Result, ensure};
use crate::mapping::Side;
use crate::open::{Mapped, Model};
use crate::quant;
use crate::tensor::DType;

const DEPTH: &str = "num_hidden_layers";

/// The draft model of a model's MTP layers, quantized as they are.
pub fn extract_mtp(mut model: Model) -> Result<(Checkpoint, Report)> {
    let Mapped { family, setting, layout } = model.mapped()?.clone();
    let mut layers = mtp_tensors(&model)?;
    ensure!(!layers.is_empty(), "it has no MTP layers");
    model.check()?;
    for copy in layout.aliases_on(Side::Hf) {
        layers.remove(&copy.name);
    }
    let left_out =
        model.checkpoint.tensors.keys().filter(|name| !layers.contains_key(*name)).cloned().collect();
    model.quantization.take_if(|scheme| !layers.keys().any(|name| scheme.weights.contains_key(name)));
    model.checkpoint.tensors = layers;
    let count = setting.mtp_layers;
    if count > 0 {
        model.checkpoint.config = family.with_mtp_layers(&model.checkpoint.config, count)?;
    }
    let mut draft = as_stored(&model)?;
    if let Some(class) = draft_class(&model)? {
        ensure!(count == 1, "it has {count} MTP layers, and SGLang's {class} runs one");
        draft = as_only_layer(draft, depth(&model)?, &class)?;
    }
    Ok((draft, Report { left_out, ..Report::default() }))
}

/// A one-layer model of `class`: with a `depth` of 61, `layers.61` becomes `layers.0`.
fn as_only_layer(layer: Checkpoint, depth: usize, class: &str) -> Result<Checkpoint> {
    let mut draft = renumbered(layer, depth, 0);
    draft.config = draft.config.edit(|json| {
        let lists =
            json.iter_mut().filter(|(key, _)| is_per_layer(key)).filter_map(|(_, list)| list.as_array_mut());
        for list in lists.filter(|list| list.len() == depth) {
            list.drain(..depth.saturating_sub(1));
        }
        json.insert("architectures".into(), json!([class]));
        json.insert(DEPTH.into(), 1.into());
    });
    let quantization = quant::dequantize(draft.clone(), None)?.quantization;
    let faults = quantization.as_ref().map(quant::wrongly_skipped).transpose()?.unwrap_or_default();
    ensure!(faults.is_empty(), "as layer 0 of the draft, {}", faults.join("; "); "run `zoo dequantize` first");
    Ok(draft)
}

/// Whether a model is a draft whose layer has the number 0.
pub(super) fn is_renumbered(model: &Model) -> Result<bool> {
    let class = model.checkpoint.config.json().get("architectures").and_then(|classes| classes[0].as_str());
    Ok(model.mapped.is_ok() && class.is_some() && class == draft_class(model)?.as_deref())
}

/// The way back: for a base of 61 layers, the draft's `layers.0` becomes `layers.61`.
pub(super) fn renumber_for(draft: &mut Model, base: &Model, dtype: Option<DType>) -> Result<()> {
    let mut stored = renumbered(as_stored(draft)?, 0, depth(base)?);
    let mut of_layers = base.checkpoint.config.json().clone();
    of_layers.retain(|key, _| key == DEPTH || is_per_layer(key));
    stored.config = stored.config.edit(|json| json.extend(of_layers));
    let plain = quant::dequantize(stored, dtype)?;
    (draft.checkpoint, draft.quantization) = (plain.checkpoint, plain.quantization);
    draft.remap();
    Ok(())
}

/// Whether a key of the config lists something for each layer, as `layer_types` does.
fn is_per_layer(key: &str) -> bool {
    key.ends_with("_types")
}

fn draft_class(model: &Model) -> Result<Option<String>> {
    let Mapped { family, setting, .. } = model.mapped()?;
    Ok(family.constant("draft_class", &model.checkpoint.config, setting)?.as_str().map(String::from))
}

fn depth(model: &Model) -> Result<usize> {
    model.checkpoint.config.size(DEPTH)?.with_context(|| format!("config.json has no {DEPTH}"))
}

/// Gives a layer another number, in the tensors' names and in the skip list.
fn renumbered(checkpoint: Checkpoint, from: usize, to: usize) -> Checkpoint {
    let rename = |text: &str| {
        let numbered = |dot: &str, number: usize| format!("layers{dot}{number}{dot}");
        [".", r"\."]
            .iter()
            .fold(text.to_owned(), |text, dot| text.replacen(&numbered(dot, from), &numbered(dot, to), 1))
    };
    let tensors: Tensors =
        checkpoint.tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect();
    let config = checkpoint.config.edit(|json| {
        let block = json.get_mut("quantization_config").and_then(Value::as_object_mut);
        let lists = block.into_iter().flat_map(|block| block.values_mut()).filter_map(Value::as_array_mut);
        for entry in lists.flatten() {
            if let Value::String(text) = entry {
                *text = rename(text);
            }
        }
    });
    Checkpoint { tensors, config, ..checkpoint }
}
