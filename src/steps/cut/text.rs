//! Takes the language model out of a multimodal one.

use serde_json::Value;

use super::rename::rename;
use crate::checkpoint::module_of;
use crate::compare::settings::compare_computed;
use crate::config::{Config, Object, text_config};
use crate::error::{Error, Result, ensure, some_of};
use crate::forward::hf_network;
use crate::glob::any_matches;
use crate::mapping::{FormChoice, Section};
use crate::open::{Layers, Mapped, Model, OpenOptions};
use crate::steps::merge::Report;

/// Where a text model has its embedding and its layers.
const ROOT: &str = "model.";
const HEAD: &str = "lm_head.";
const OF_TOWERS: &str = "vision_* audio_* image_* video_* *_config";
/// Keys that the outer config may state for the language model.
const INHERITED: [&str; 7] = [
    "dtype",
    "torch_dtype",
    "transformers_version",
    "vocab_size",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
];

pub fn keep_text_model(model: &mut Model, options: &OpenOptions) -> Result<Report> {
    let (mapped, mut report) = (model.mapped()?.clone(), Report::default());
    let tensors = &model.checkpoint.tensors;
    if !mapped
        .layout
        .optional_sections()
        .iter()
        .any(|it| it.is_tower() && mapped.layout.tensors_of(*it, tensors).next().is_some())
    {
        report.notes.push("the model has no tower".into());
        return Ok(report);
    }
    let before = hf_network(model)?.settings();
    let root = format!("{}.", module_of(Layers::of(model).prefix.trim_end_matches('.')));
    let kinds = mapped.layout.kinds();
    let is_text = |name: &str| match kinds.get(name).map(|kind| kind.section).or(mapped.layout.ignores(name))
    {
        Some(section) if section.is_tower() => false,
        section => section == Some(Section::Mtp) || name.starts_with(&root) || name.contains(HEAD),
    };
    report.left_out =
        model.checkpoint.tensors.extract_if(.., |name, _| !is_text(name)).map(|(name, _)| name).collect();
    model.checkpoint.side_files.retain(|path, _| !path.ends_with("processor_config.json"));

    let own_keys = mapped.family.text_model_keys(&model.checkpoint.config)?;
    if !own_keys.is_empty() {
        // Another family may stack its experts along other axes.
        let Mapped { layout, .. } = &mapped;
        model.checkpoint.tensors = layout.restate(&model.checkpoint.tensors, layout, FormChoice::Split)?;
    }
    let outer = model.checkpoint.config.model_type()?.to_owned();
    model.checkpoint.config = of_text_model(&model.checkpoint.config, own_keys)?;
    let renamed = |name: &str| match name.find(HEAD).filter(|_| !name.contains("mtp")) {
        Some(at) => vec![name[at..].to_owned()],
        None => vec![name.replacen(&root, ROOT, 1)],
    };
    let refusal = |error: Error| {
        Error::new(format!("the language model of {outer} is no model of its own: {error}"))
            .hint("keep the towers; a Megatron checkpoint can do without them")
    };
    rename(model, options, renamed, renamed).and_then(|()| model.check()).map_err(refusal)?;
    let differences = compare_computed(&before, &hf_network(model).map_err(refusal)?.settings());
    ensure!(
        differences.is_empty(),
        "without its towers (B), the model would change: {}",
        some_of(differences)
    );
    report.notes.push(format!("the result is a {} model", model.checkpoint.config.model_type()?));
    Ok(report)
}

/// `own_keys` are the mapping's. They name another type where transformers cannot generate with that of `text_config`.
fn of_text_model(config: &Config, own_keys: Object) -> Result<Config> {
    let whole = config.json();
    // An older config has the language model's keys at its top.
    let flat = || whole.clone().into_iter().filter(|(key, _)| !any_matches(OF_TOWERS, key)).collect();
    let mut text: Object = text_config(whole).cloned().unwrap_or_else(flat);
    for (key, value) in whole.iter().filter(|(key, _)| INHERITED.contains(&key.as_str())) {
        if text.get(key).is_none_or(Value::is_null) {
            text.insert(key.clone(), value.clone());
        }
    }
    text.extend(config.get("tie_word_embeddings").map(|tied| ("tie_word_embeddings".into(), tied.clone())));
    if !own_keys.is_empty() {
        text.extend(own_keys);
        // On text, M-RoPE is RoPE.
        for rope in text
            .iter_mut()
            .filter(|(key, _)| key.starts_with("rope_"))
            .filter_map(|(_, it)| it.as_object_mut())
        {
            rope.retain(|key, _| !key.starts_with("mrope") && key != "interleaved");
            rope.values_mut().filter(|kind| *kind == "mrope").for_each(|kind| *kind = "default".into());
        }
    }
    let class = causal_class(whole, &text);
    text.insert("architectures".into(), vec![class].into());
    Config::parse(format!("{:#}\n", Value::Object(text)).as_bytes())
}

fn causal_class(whole: &Object, text: &Object) -> String {
    let stated = |config: &Object| Some(config.get("architectures")?.get(0)?.as_str()?.to_owned());
    let model_type = text.get("model_type").and_then(Value::as_str).unwrap_or_default();
    let capital = |word: &str| {
        word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect::<String>()
    };
    let of_outer = || {
        Some(
            stated(whole)
                .filter(|_| model_type.ends_with("_text"))?
                .replace("ConditionalGeneration", "CausalLM"),
        )
    };
    let by_type = || model_type.split('_').map(capital).collect::<String>() + "ForCausalLM";
    stated(text).filter(|class| class.ends_with("ForCausalLM")).or_else(of_outer).unwrap_or_else(by_type)
}
