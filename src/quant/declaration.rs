//! What a checkpoint says of its quantization, wherever it says it.
//!
//! Most have a `quantization_config` in `config.json`. ModelOpt's older exports have only
//! `hf_quant_config.json`, which is restated here as such a block. A declaration is *stale* if the weights
//! were dequantized and it stayed behind.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::{Value, json};

use super::config::{KEY, quantization_of};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::config::{LONGEST_JSON, parse_json};
use crate::error::{AddContext, Result, bail, ensure};
use crate::settings::{Catalog, shown};
use crate::tensor::DType;

pub(super) const MODELOPT_FILE: &str = "hf_quant_config.json";
const PLAIN_WAY_OUT: &str = "start from the unquantized model";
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
}

static CATALOGS: LazyLock<Catalogs> =
    LazyLock::new(|| serde_saphyr::from_str(include_str!("settings.yaml")).expect("valid lists of settings"));

#[derive(Clone, Debug, Default)]
pub struct Declaration {
    /// As a `quantization_config`. Null if there is none, or if it is stale.
    pub(super) block: Value,
    /// What messages call it. Empty if nothing that loaders obey declares a quantization.
    pub(super) subject: &'static str,
    /// The keys that zoo does not know, and a stale declaration.
    pub warnings: Vec<String>,
}

impl Declaration {
    /// Fails on a value of the wrong type.
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        match quantization_of(&checkpoint.config) {
            Some(block) => Self::of_config(block, &checkpoint.tensors),
            None => Self::of_modelopt(checkpoint),
        }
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
        let mut this = Self { block: block.clone(), subject: KEY, warnings: Vec::new() };
        let subject = format!("config.json: {KEY}");
        match method {
            "fp8" | "fbgemm_fp8" | "mxfp8" => this.review(&CATALOGS.fp8, &subject, block)?,
            "mxfp4" => this.review(&CATALOGS.mxfp4, &subject, block)?,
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

    fn of_modelopt(checkpoint: &Checkpoint) -> Result<Self> {
        let Some(file) = checkpoint.side_files.get(MODELOPT_FILE) else { return Ok(Self::default()) };
        ensure!(
            file.bytes() as u64 <= LONGEST_JSON,
            "{MODELOPT_FILE} is larger than the limit of {LONGEST_JSON} bytes"
        );
        let file = parse_json(&file.to_bytes()?).context(MODELOPT_FILE)?;
        // Newer versions write the keys at the top.
        let settings = file.get("quantization").unwrap_or(&file);
        let algorithm = &settings["quant_algo"];
        if are_plain(&checkpoint.tensors) {
            let subject = if algorithm.is_null() { "" } else { MODELOPT_FILE };
            return Ok(Self { subject, ..Self::default() });
        }
        let (method, activations) = match algorithm.as_str() {
            Some("FP8") => ("fp8", "static"),
            Some("FP8_PER_CHANNEL_PER_TOKEN") => ("fbgemm_fp8", "dynamic"),
            _ => {
                bail!("{MODELOPT_FILE}: zoo does not read the quant_algo {}", shown(algorithm); "{PLAIN_WAY_OUT}")
            }
        };
        // Only serving engines read this file, so its list is theirs.
        let block = json!({"quant_method": method, "activation_scheme": activations, "ignored_layers": settings["exclude_modules"]});
        let mut this = Self { block, subject: MODELOPT_FILE, warnings: Vec::new() };
        let mut settings = settings.as_object().cloned().unwrap_or_default();
        settings.retain(|key, _| key != "producer");
        this.review(&CATALOGS.modelopt, MODELOPT_FILE, &settings.into())?;
        Ok(this)
    }
}

/// Whether no tensor holds codes or belongs to a quantizer.
fn are_plain(tensors: &Tensors) -> bool {
    tensors.iter().all(|(name, tensor)| {
        let may_be_codes = tensor.dtype().size() == 1 && tensor.dtype() != DType::Bool;
        !may_be_codes && !QUANTIZER_WORDS.iter().any(|word| name.contains(word))
    })
}
