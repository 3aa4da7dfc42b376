//! MTP layers alone, as the draft model of SGLang's speculative decoding.
//!
//! A draft takes the embedding and the head from the model that it serves. Most keep their names and
//! config, from which SGLang picks the class. Where a mapping names a `draft_class`, the layers are
//! numbered after the decoder's, and the draft is a model of that class whose one layer is number 0.

use std::path::Path;

use serde_json::{Value, json};

use super::mtp::mtp_tensors;
use super::{Report, as_stored};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::error::{Context, Result, ensure};
use crate::format::Format;
use crate::mapping::Side;
use crate::ops::open::{self, Mapped, Model, OpenOptions};
use crate::quant;

/// The draft model of a model's MTP layers, quantized as they are.
pub fn extract_mtp(mut model: Model) -> Result<(Checkpoint, Report)> {
    let Mapped { family, setting, layout } = model.mapped()?.clone();
    let mut layers = mtp_tensors(&model)?;
    ensure!(!layers.is_empty(), "it has no MTP layers");
    model.check()?;
    layers
        .retain(|name, _| !layout.aliases.iter().any(|alias| alias.side == Side::Hf && alias.name == *name));
    let left_out =
        model.checkpoint.tensors.keys().filter(|name| !layers.contains_key(*name)).cloned().collect();
    model.quantization =
        model.quantization.filter(|it| layers.keys().any(|name| it.weights.contains_key(name)));
    model.checkpoint.tensors = layers;
    if setting.mtp_layers > 0 {
        model.checkpoint.config = family.with_mtp_layers(&model.checkpoint.config, setting.mtp_layers)?;
    }
    let mut draft = as_stored(&model)?;
    if let Some(class) = draft_class(&model)? {
        ensure!(
            setting.mtp_layers == 1,
            "it has {} MTP layers, and SGLang's {class} runs one",
            setting.mtp_layers
        );
        let depth = depth(&model)?;
        draft = renumbered(draft, depth, 0);
        draft.config = draft.config.edit(|json| {
            for (key, value) in json.iter_mut() {
                if let (true, Value::Array(each)) = (key.ends_with("_types"), value)
                    && each.len() == depth
                {
                    each.drain(..depth.saturating_sub(1));
                }
            }
            json.insert("architectures".into(), json!([class]));
            json.insert("num_hidden_layers".into(), 1.into());
        });
        let faults = quant::disagreements(&draft, |_| false)?;
        ensure!(faults.is_empty(), "as layer 0 of the draft, {}", faults.join("; "); "run `zoo dequantize` first");
    }
    Ok((draft, Report { left_out, ..Report::default() }))
}

/// Opens a donor of MTP layers for `base`: a model in any format, or a draft. A sharded donor that
/// carries no config is read with `fallback_origin`.
pub fn open_donor(
    source: &Path,
    base: &Model,
    fallback_origin: &Path,
    options: &OpenOptions,
) -> Result<Model> {
    let origin = match &options.origin {
        _ if open::has_config(source)? => None,
        origin => Some(origin.as_deref().unwrap_or(fallback_origin).to_owned()),
    };
    let mut donor = open::open(source, &OpenOptions { origin, vocab_size: None, ..options.clone() })?;
    if donor.format != Format::HuggingFace {
        let inventory = donor.origin.as_ref().map(|origin| origin.inventory.clone()).unwrap_or_default();
        for (name, tensor) in &mut donor.checkpoint.tensors {
            // As in an export, a tensor has its origin's dtype, unless that would round it.
            if let Some(like) = inventory.get(name).filter(|like| like.dtype().holds(tensor.dtype())) {
                *tensor = tensor.cast(like.dtype())?;
            }
        }
    }
    let class = donor.checkpoint.config.json().get("architectures").and_then(|classes| classes[0].as_str());
    if donor.mapped.is_ok() && class.is_some() && class == draft_class(&donor)?.as_deref() {
        let mut stored = renumbered(as_stored(&donor)?, 0, depth(base)?);
        stored.config = stored.config.edit(|json| {
            let of_layers = |key: &String| key == "num_hidden_layers" || key.ends_with("_types");
            json.extend(base.checkpoint.config.json().clone().into_iter().filter(|(key, _)| of_layers(key)));
        });
        let plain = quant::dequantize(stored, options.dtype)?;
        (donor.checkpoint, donor.quantization) = (plain.checkpoint, plain.quantization);
        donor.remap();
    }
    Ok(donor)
}

fn draft_class(model: &Model) -> Result<Option<String>> {
    let Mapped { family, setting, .. } = model.mapped()?;
    Ok(family.constant("draft_class", &model.checkpoint.config, setting)?.as_str().map(String::from))
}

fn depth(model: &Model) -> Result<usize> {
    model.checkpoint.config.size("num_hidden_layers")?.context("config.json has no num_hidden_layers")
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
        for entry in
            block.into_iter().flat_map(|block| block.values_mut()).filter_map(Value::as_array_mut).flatten()
        {
            if let Value::String(text) = entry {
                *text = rename(text);
            }
        }
    });
    Checkpoint { tensors, config, ..checkpoint }
}
