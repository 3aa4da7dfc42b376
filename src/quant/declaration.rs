//! What a checkpoint says of its quantization, wherever it says it.
//!
//! Most have a `quantization_config` in `config.json`. Older exports of ModelOpt, AutoGPTQ and AutoAWQ
//! have only a file of their own, which is restated here as such a block. A declaration is *stale* if the weights
//! were dequantized and it stayed behind.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

use super::config::{KEY, quantization_of};
use super::{PLAIN_WAY_OUT, modelopt};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::config::{LONGEST_JSON, parse_json};
use crate::error::{AddContext, Result, ensure};
use crate::settings::{Catalog, shown};
use crate::tensor::DType;

/// The files of AutoGPTQ and AutoAWQ, and the `quant_method` that each stands for.
const OWN_FILES: [(&str, &str); 2] = [("quantize_config.json", "gptq"), ("quant_config.json", "awq")];
/// Parts of the names of tensors that only a quantized model has.
const QUANTIZER_WORDS: [&str; 7] =
    ["absmax", "quant_state", "quant_map", ".SCB", "weight_scale", "pre_quant_scale", "_quantizer."];

#[derive(Deserialize)]
struct Catalogs {
    fp8: Catalog,
    mxfp4: Catalog,
    compressed_tensors: Catalog,
    group: Catalog,
    arguments: Catalog,
    modelopt: Catalog,
    awq: Catalog,
    gptq: Catalog,
}

static CATALOGS: LazyLock<Catalogs> =
    LazyLock::new(|| serde_saphyr::from_str(include_str!("settings.yaml")).expect("valid lists of settings"));

#[derive(Clone, Debug, Default)]
pub struct Declaration {
    /// As a `quantization_config`. Null if there is none, or if it is stale.
    pub(super) block: Value,
    /// What messages call it. Empty if nothing that loaders obey declares a quantization.
    pub(super) subject: &'static str,
    /// Whether it stands only in `text_config`, and so says nothing of a tower.
    pub is_for_text: bool,
    /// The keys that zoo does not know, and a stale declaration.
    pub warnings: Vec<String>,
}

impl Declaration {
    /// Fails on a value of the wrong type.
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let tensors = &checkpoint.tensors;
        match quantization_of(&checkpoint.config) {
            Some(block) if modelopt::is_modelopt(block) => return Self::of_modelopt(block, KEY, tensors),
            Some(block) => {
                let text = checkpoint.config.json().get("text_config");
                let is_for_text = text.is_some_and(|text| text[KEY].is_object())
                    && checkpoint.config.json().get(KEY).is_none_or(Value::is_null);
                return Ok(Self { is_for_text, ..Self::of_config(block, tensors)? });
            }
            None => {}
        }
        if let Some(file) = side_json(&checkpoint.side_files, modelopt::FILE)? {
            return Self::of_modelopt(&file, modelopt::FILE, tensors);
        }
        if tensors.keys().any(|name| name.ends_with(".qweight")) {
            for (name, method) in OWN_FILES {
                if let Some(Value::Object(mut block)) = side_json(&checkpoint.side_files, name)? {
                    block.entry("quant_method").or_insert(method.into());
                    return Ok(Self {
                        subject: name,
                        ..Self::of_config(&block.into(), tensors).context(name)?
                    });
                }
            }
        }
        Ok(Self::default())
    }

    fn of_config(block: &Value, tensors: &Tensors) -> Result<Self> {
        let method = block["quant_method"].as_str().unwrap_or_default();
        if method == "bitsandbytes" || block["load_in_4bit"] == true || block["load_in_8bit"] == true {
            ensure!(are_plain(tensors), "zoo does not read weights that bitsandbytes quantized"; "{PLAIN_WAY_OUT}");
            let warning = format!(
                "config.json: {KEY} names bitsandbytes, but the weights are plain, so zoo ignores it"
            );
            return Ok(Self { warnings: vec![warning], ..Self::default() });
        }
        let mut this = Self { block: block.clone(), subject: KEY, ..Self::default() };
        let subject = format!("config.json: {KEY}");
        match method {
            "fp8" | "fbgemm_fp8" | "mxfp8" => this.review(&CATALOGS.fp8, &subject, block)?,
            "mxfp4" => this.review(&CATALOGS.mxfp4, &subject, block)?,
            "awq" => this.review(&CATALOGS.awq, &subject, block)?,
            "gptq" => this.review(&CATALOGS.gptq, &subject, block)?,
            "compressed-tensors" | "compressed_tensors" => this.review_groups(&subject, block)?,
            // Reading the weights refuses the other methods.
            _ => {}
        }
        Ok(this)
    }

    fn review(&mut self, catalog: &Catalog, subject: &str, settings: &Value) -> Result<()> {
        if let Some(settings) = settings.as_object() {
            self.warnings.extend(catalog.review(subject, settings)?);
        }
        Ok(())
    }

    fn review_groups(&mut self, subject: &str, block: &Value) -> Result<()> {
        self.review(&CATALOGS.compressed_tensors, subject, block)?;
        self.review(&CATALOGS.arguments, &format!("{subject}.kv_cache_scheme"), &block["kv_cache_scheme"])?;
        for (name, group) in block["config_groups"].as_object().into_iter().flatten() {
            let subject = format!("{subject}.config_groups.{}", name.escape_debug());
            if group.is_array() {
                self.warnings
                    .push(format!("{subject} only names a preset, whose settings zoo does not know"));
                continue;
            }
            ensure!(group.is_object(), "{subject} must be an object, not {}", shown(group));
            self.review(&CATALOGS.group, &subject, group)?;
            for key in ["weights", "input_activations", "output_activations"] {
                self.review(&CATALOGS.arguments, &format!("{subject}.{key}"), &group[key])?;
            }
        }
        Ok(())
    }

    fn of_modelopt(declaration: &Value, subject: &'static str, tensors: &Tensors) -> Result<Self> {
        let settings = modelopt::settings_of(declaration);
        let has_algorithm = !settings["quant_algo"].is_null();
        let has_cache = tensors.keys().any(|name| name.ends_with(".k_scale"));
        if are_plain(tensors) && (has_algorithm || !has_cache) {
            return Ok(Self { subject: if has_algorithm { subject } else { "" }, ..Self::default() });
        }
        let block = modelopt::restate(settings).context(subject)?;
        let mut this = Self { block, subject, ..Self::default() };
        this.review(&CATALOGS.modelopt, subject, settings)?;
        Ok(this)
    }
}

/// The JSON of a side file, if there is one of that name.
pub(super) fn side_json(side_files: &Tensors, name: &str) -> Result<Option<Value>> {
    let Some(file) = side_files.get(name) else { return Ok(None) };
    ensure!(file.bytes() as u64 <= LONGEST_JSON, "{name} is larger than the limit of {LONGEST_JSON} bytes");
    parse_json(&file.to_bytes()?).context(name).map(Some)
}

/// Whether no tensor holds codes or belongs to a quantizer.
fn are_plain(tensors: &Tensors) -> bool {
    tensors.iter().all(|(name, tensor)| {
        let may_be_codes = tensor.dtype().size() == 1 && tensor.dtype() != DType::Bool;
        !may_be_codes && !QUANTIZER_WORDS.iter().any(|word| name.contains(word))
    })
}
