//! Gives a base the head that an adapter was trained with.
//!
//! transformers loads a language model as a classifier by dropping `lm_head` and adding a random `score`. PEFT
//! then saves that module whole, so the adapter holds all that the base lacks.

use super::{Report, strip_mtp};
use crate::error::{AddContext, Result, ensure};
use crate::lora::{Adapter, vocabulary_head, whole_module};
use crate::mapping::{Class, Head, Library, Section, Setting, Side};
use crate::open::{Mapped, Model};
use crate::tensor::{DType, Tensor};

/// Makes `model` the classifier that the adapters were trained on, with a head of zeros for them to replace.
pub fn fit_head(model: &mut Model, adapters: &[(Adapter, f32)]) -> Result<Report> {
    let mut report = Report::default();
    let family = match &model.mapped {
        Ok(mapped) => mapped.family.clone(),
        Err(_) => Library::default().load("heads")?,
    };
    let module = family.classifier_module(&model.checkpoint.config)?;
    for (adapter, _) in adapters {
        let task = adapter.config.get("task_type").and_then(|task| task.as_str()).unwrap_or_default();
        let is_for_labels = ["SEQ_CLS", "TOKEN_CLS"].contains(&task);
        let saves = adapter.config.get("modules_to_save").and_then(|modules| modules.as_array());
        let saves_head = saves.is_some_and(|modules| modules.iter().any(|saved| *saved == *module));
        if !(is_for_labels || saves_head) || Head::of_module(&model.checkpoint.tensors, &module).is_some() {
            continue;
        }
        let saved = whole_module(&adapter.tensors, &module).context(&adapter.name)?;
        let Some(head) = Head::of_module(&saved, &module) else {
            let is_generative = family.class(&model.checkpoint.config)? == Class::Generative;
            if is_for_labels && is_generative {
                report.warnings.push(format!(
                    "{}: its task_type is {task}, and it has no {module}.weight, so the result is no classifier",
                    adapter.name
                ));
            }
            continue;
        };
        ensure!(
            !model.has_own_head(),
            "{}: its {module} is one linear layer, and the base has another head", adapter.name;
            "give the base that the adapter was trained on: base_model_name_or_path in adapter_config.json"
        );
        let has_bias = matches!(head, Head::Scores { bias: true, .. });
        let class = if task == "TOKEN_CLS" || (has_bias && task != "SEQ_CLS") {
            Class::Token
        } else {
            Class::Sequence
        };
        // They draft tokens through the head that is about to go.
        if model.has(Section::Mtp) {
            report.extend(strip_mtp(model)?);
        }
        restore_prefix(model).context(&adapter.name)?;

        let checkpoint = &mut model.checkpoint;
        let largest = checkpoint.tensors.values().max_by_key(|tensor| tensor.elements());
        let dtype = largest.map_or(DType::F32, Tensor::dtype);
        if let Ok(mapped) = &model.mapped {
            // A tied model may store its embedding only as the head.
            checkpoint.tensors = mapped.layout.with_originals(Side::Hf, &checkpoint.tensors);
        }
        for name in vocabulary_head(checkpoint)? {
            checkpoint.tensors.remove(&name);
            report.left_out.push(name);
        }
        let blank = |(name, tensor): (String, Tensor)| (name, Tensor::zeros(dtype, tensor.shape().to_vec()));
        checkpoint.tensors.extend(saved.into_iter().map(blank));
        checkpoint.config = family.as_classifier(&checkpoint.config, class, head)?;
        let name = checkpoint.config.json()["architectures"][0].as_str().unwrap_or_default();
        report.notes.push(format!("{}: it has a {module} head, so the result is a {name}", adapter.name));
        if class == Class::Sequence && checkpoint.config.get("pad_token_id").is_none() {
            report.notes.push("transformers scores batches only once config.json has a pad_token_id".into());
        }
        model.remap();
        if let Ok(Mapped { layout, .. }) = &model.mapped {
            layout.check(Side::Hf, &model.checkpoint.tensors).context(&adapter.name)?;
        }
    }
    Ok(report)
}

/// A classifier holds its backbone as a module, so `layers.0` becomes `model.layers.0`.
fn restore_prefix(model: &mut Model) -> Result<()> {
    let Ok(Mapped { family, setting, layout }) = &model.mapped else { return Ok(()) };
    if !setting.bare {
        return Ok(());
    }
    ensure!(
        model.quantization.is_none(),
        "it makes a classifier of a quantized backbone, whose modules would have to be renamed";
        "run `zoo dequantize` on the base first"
    );
    let usual = family.expand(&model.checkpoint.config, &Setting { bare: false, ..setting.clone() })?;
    model.checkpoint.tensors = layout.rename(&model.checkpoint.tensors, &usual);
    model.remap();
    Ok(())
}
