//! `quantization_config`: where it stands in a config, and what zoo writes there.

use serde_json::{Value, json};

use super::codec::MX_GROUP;
use super::{Code, Codec, Container, Fp8, Scheme, Strategy};
use crate::config::{Config, text_config_mut};
use crate::tensor::DType;

/// slime's live weight sync looks for this name.
const GROUP: &str = "group_0";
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
        if let Some(text) = text_config_mut(json) {
            text.retain(is_other);
        }
        json.extend(block.map(|block| (KEY.to_owned(), block)));
    })
}

/// The `quantization_config` of a checkpoint written in `scheme`, with nothing skipped yet.
pub fn quantization_config(scheme: &Scheme) -> Value {
    match (scheme.container, scheme.codec) {
        (Container::Blocks, _) => json!({"quant_method": "mxfp4", "modules_to_not_convert": []}),
        (Container::Fp8, Codec::Fp8(fp8)) => fp8_block(scheme, fp8),
        _ => compressed_tensors_block(scheme),
    }
}

/// A block of compressed-tensors with other `input_activations`.
pub fn with_inputs(mut block: Value, inputs: Value) -> Value {
    block["config_groups"][GROUP]["input_activations"] = inputs;
    block
}

fn fp8_block(scheme: &Scheme, fp8: Fp8) -> Value {
    let is_mx = fp8.strategy == Strategy::Block([1, MX_GROUP]) && fp8.scale_dtype == DType::U8;
    let mut block = json!({
        "quant_method": if is_mx { "mxfp8" } else { "fp8" }, "fmt": "e4m3",
        "activation_scheme": if scheme.static_inputs { "static" } else { "dynamic" },
    });
    if let Strategy::Block(size) = fp8.strategy {
        block["weight_block_size"] = json!(size);
    }
    if fp8.power_of_two {
        block["scale_fmt"] = json!("ue8m0");
    }
    if scheme.kv_cache {
        block["kv_cache_scheme"] = json!("static");
    }
    // Older engines read only the second.
    block["modules_to_not_convert"] = json!([]);
    block["ignored_layers"] = json!([]);
    block
}

fn compressed_tensors_block(scheme: &Scheme) -> Value {
    let codec = scheme.codec;
    let format = match codec {
        Codec::Int4(_) => "pack-quantized",
        Codec::Int8 => "int-quantized",
        Codec::Fp8(_) => "float-quantized",
        Codec::Mxfp8 => "mxfp8-quantized",
        Codec::Mxfp4 { .. } => "mxfp4-pack-quantized",
        Codec::Nvfp4 { .. } => "nvfp4-pack-quantized",
    };
    let cache = scheme.kv_cache.then(|| arguments(Code::E4M3, "tensor", false));
    let mut block = json!({
        "quant_method": "compressed-tensors", "format": format, "quantization_status": "compressed",
        "kv_cache_scheme": cache,
        "config_groups": {GROUP: {
            "targets": ["Linear"], "weights": weights(codec), "input_activations": inputs(scheme),
            "output_activations": null,
        }},
        "ignore": [],
    });
    if !matches!(codec, Codec::Int4(_) | Codec::Fp8(_)) {
        // Without it, compressed-tensors guesses the format from the group's arguments.
        block["config_groups"][GROUP]["format"] = json!(format);
    }
    if let Some(method) = codec.method() {
        block["zoo"] = json!({"version": 1, "method": method});
    }
    block
}

/// compressed-tensors' description of one kind of values: weights, inputs or the cache.
fn arguments(code: Code, strategy: &str, dynamic: bool) -> Value {
    let (kind, bits) = code.kind_and_bits();
    json!({
        "type": kind, "num_bits": bits, "strategy": strategy, "group_size": null, "symmetric": true,
        "dynamic": dynamic, "actorder": null, "block_structure": null,
        "observer": if dynamic { None } else { Some("minmax") }, "observer_kwargs": {},
    })
}

/// The same for values in a codec's groups.
fn grouped(codec: Codec, dynamic: bool) -> Value {
    let strategy = if codec.has_tensor_scale() { "tensor_group" } else { "group" };
    let mut arguments = arguments(codec.code(), strategy, dynamic);
    arguments["group_size"] = json!(codec.group());
    match codec {
        Codec::Nvfp4 { .. } => arguments["scale_dtype"] = json!("torch.float8_e4m3fn"),
        Codec::Mxfp8 | Codec::Mxfp4 { .. } => arguments["scale_dtype"] = json!("torch.uint8"),
        _ => {}
    }
    arguments
}

fn weights(codec: Codec) -> Value {
    let mut weights = match codec.strategy() {
        _ if codec.group().is_some() => grouped(codec, false),
        Strategy::Channel => arguments(codec.code(), "channel", false),
        Strategy::Tensor => arguments(codec.code(), "tensor", false),
        Strategy::Block(block) => {
            let mut weights = arguments(codec.code(), "block", false);
            weights["block_structure"] = json!(block);
            weights
        }
    };
    if let Codec::Int4(int4) = codec {
        weights["symmetric"] = json!(!int4.asymmetric);
    }
    weights
}

/// Null where the inputs stay plain.
fn inputs(scheme: &Scheme) -> Value {
    match scheme.codec {
        Codec::Nvfp4 { .. } if scheme.static_inputs => {
            // The global scale is static, and those of the groups are not.
            let mut inputs = grouped(scheme.codec, false);
            inputs["dynamic"] = json!("local");
            inputs
        }
        Codec::Fp8(_) if scheme.static_inputs => arguments(Code::E4M3, "tensor", false),
        Codec::Fp8(Fp8 { strategy: Strategy::Block([_, columns]), .. }) => {
            let mut inputs = arguments(Code::E4M3, "group", true);
            inputs["group_size"] = json!(columns);
            inputs
        }
        Codec::Fp8(Fp8 { strategy: Strategy::Tensor, .. }) => arguments(Code::E4M3, "tensor", true),
        Codec::Fp8(_) | Codec::Int8 => arguments(scheme.codec.code(), "token", true),
        Codec::Mxfp8 => grouped(scheme.codec, true),
        Codec::Int4(_) | Codec::Mxfp4 { .. } | Codec::Nvfp4 { .. } => Value::Null,
    }
}
