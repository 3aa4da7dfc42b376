//! `quantization_config`: reading and writing it.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Code, Fp8, Method, Scheme, Strategy};
use crate::config::{Config, as_integer};
use crate::error::{AddContext, Error, Result, bail, ensure};

pub(super) const KEY: &str = "quantization_config";
/// What compressed-tensors once called it.
const OLD_KEY: &str = "compression_config";

pub(super) fn quantization_of(config: &Config) -> Option<&Value> {
    let places = [config.json().get(KEY), config.get(KEY), config.get(OLD_KEY)];
    places.into_iter().flatten().find(|block| !block.is_null())
}

/// The config with this `quantization_config`, or with none.
pub fn with_quantization(config: &Config, block: Option<Value>) -> Config {
    config.edit(|json| {
        let is_other = |key: &String, value: &mut Value| value.is_null() || (key != KEY && key != OLD_KEY);
        json.retain(is_other);
        if let Some(Value::Object(text)) = json.get_mut("text_config") {
            text.retain(is_other);
        }
        json.extend(block.map(|block| (KEY.to_owned(), block)));
    })
}

/// What a `quantization_config` says that the tensors alone do not.
#[derive(Default)]
pub(super) struct Declared {
    pub compressed_tensors: bool,
    pub blocks: Vec<[usize; 2]>,
    pub groups: Vec<usize>,
    pub by_channel: bool,
    /// Whether every weight has zero points.
    pub asymmetric: bool,
    pub power_of_two: bool,
    pub method: Option<Method>,
    integer_bits: BTreeSet<usize>,
}

impl Declared {
    pub fn read(block: &Value) -> Result<Self> {
        let mut declared = Self { method: Self::method(block), ..Self::default() };
        if block.is_null() {
            return Ok(declared);
        }
        ensure!(block.is_object(), "expected an object, not {block}");
        match block["quant_method"].as_str().unwrap_or("none") {
            "fp8" | "fbgemm_fp8" | "mxfp8" => {
                declared.blocks.extend(block_size(&block["weight_block_size"])?);
                declared.power_of_two = block["scale_fmt"] == "ue8m0";
            }
            "mxfp4" => {}
            "compressed-tensors" | "compressed_tensors" => declared.read_groups(block)?,
            "none" if block.as_object().is_some_and(|block| block.is_empty()) => {}
            other => bail!(
                "zoo does not read the quant_method {other}";
                "it reads fp8, mxfp4 and compressed-tensors; start from the unquantized model"
            ),
        }
        Ok(declared)
    }

    fn read_groups(&mut self, block: &Value) -> Result<()> {
        let is_set = |value: &Value| value.as_object().is_some_and(|object| !object.is_empty());
        let sparse = is_set(&block["sparsity_config"]) && block["sparsity_config"]["format"] != "dense";
        ensure!(
            !sparse && !is_set(&block["transform_config"]) && block["format"] != "marlin-24",
            "zoo does not read sparse or rotated weights"; "start from the unquantized model"
        );
        let groups = block["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        let all: Vec<&Value> =
            groups.map(|group| &group["weights"]).filter(|weights| weights.is_object()).collect();
        self.compressed_tensors = true;
        self.asymmetric = !all.is_empty() && all.iter().all(|weights| weights["symmetric"] == false);
        for weights in all {
            let group = positive(&weights["group_size"]);
            self.by_channel |= weights["strategy"] == "channel";
            self.groups.extend(group);
            self.blocks.extend(block_size(&weights["block_structure"])?.or(group.map(|group| [1, group])));
            if weights["type"] != "float" {
                self.integer_bits.insert(positive(&weights["num_bits"]).unwrap_or(8));
            }
        }
        Ok(())
    }

    pub fn method(block: &Value) -> Option<Method> {
        let all = [Method::Rtn, Method::Minmax, Method::Mse, Method::Gptq];
        all.into_iter().find(|method| block["zoo"]["method"] == method.to_string())
    }

    /// The columns of a matrix of 4-bit integers with so many words and scales in a row, where the
    /// config leaves no doubt.
    pub fn columns(&self, words: usize, scales: usize) -> Option<usize> {
        let fits = |group: &usize| group.checked_mul(scales) == words.checked_mul(8);
        (self.integer_bits.iter().eq([&4]) && self.groups.iter().any(fits)).then_some(words * 8)
    }

    /// The integers of which so many columns fill so many 32-bit words.
    pub fn integer_code(&self, columns: usize, words: usize) -> Result<Code> {
        let declared = |bits: &usize| self.integer_bits.is_empty() || self.integer_bits.contains(bits);
        match [4, 8].into_iter().filter(declared).find(|bits| columns.div_ceil(32 / bits) == words) {
            Some(4) => Ok(Code::Int4),
            Some(_) => Ok(Code::PackedInt8),
            None if !declared(&4) && !declared(&8) => bail!("zoo reads only integers of 4 and 8 bits"),
            None => Err(Error::damaged(format!(
                "weight_shape gives {columns} columns, which do not fill {words} words"
            ))),
        }
    }
}

fn positive(value: &Value) -> Option<usize> {
    usize::try_from(as_integer(value)?).ok().filter(|size| (1..1 << 32).contains(size))
}

fn block_size(value: &Value) -> Result<Option<[usize; 2]>> {
    let sizes = || match value.as_array()?.as_slice() {
        [rows, columns] => Some([positive(rows)?, positive(columns)?]),
        _ => None,
    };
    (!value.is_null()).then(|| sizes().with_context(|| format!("{value} is no block size"))).transpose()
}

/// The `quantization_config` of a checkpoint written in `scheme`, with nothing skipped yet.
pub fn quantization_config(scheme: &Scheme) -> Value {
    let arguments = |kind: &str, bits: usize, strategy: &str, dynamic: bool| {
        json!({
            "type": kind, "num_bits": bits, "strategy": strategy, "group_size": null, "symmetric": true,
            "dynamic": dynamic, "actorder": null, "block_structure": null,
            "observer": if dynamic { None } else { Some("minmax") }, "observer_kwargs": {},
        })
    };
    let compressed = |format: &str, weights: Value, inputs: Value| {
        json!({
            "quant_method": "compressed-tensors", "format": format, "quantization_status": "compressed",
            "kv_cache_scheme": null,
            "config_groups": {"group_0": {
                "targets": ["Linear"], "weights": weights, "input_activations": inputs, "output_activations": null,
            }},
            "ignore": [],
        })
    };
    match scheme {
        Scheme::Int4(int4) => {
            let mut weights =
                arguments("int", 4, if int4.group.is_some() { "group" } else { "channel" }, false);
            (weights["group_size"], weights["symmetric"]) = (json!(int4.group), json!(!int4.asymmetric));
            let mut block = compressed("pack-quantized", weights, Value::Null);
            block["zoo"] = json!({"version": 1, "method": int4.method});
            block
        }
        Scheme::Fp8(Fp8 { strategy: Strategy::Channel, .. }) => compressed(
            "float-quantized",
            arguments("float", 8, "channel", false),
            arguments("float", 8, "token", true),
        ),
        Scheme::Fp8(Fp8 { strategy, power_of_two, .. }) => {
            let mut block = json!({"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"});
            if let Strategy::Block(size) = strategy {
                block["weight_block_size"] = json!(size);
            }
            if *power_of_two {
                block["scale_fmt"] = json!("ue8m0");
            }
            // Older engines read only the second.
            (block["modules_to_not_convert"], block["ignored_layers"]) = (json!([]), json!([]));
            block
        }
        Scheme::Mxfp4 => json!({"quant_method": "mxfp4", "modules_to_not_convert": []}),
    }
}
