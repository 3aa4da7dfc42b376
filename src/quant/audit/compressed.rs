//! The fields of compressed-tensors, in which each weight follows the group that targets it.

use serde_json::Value;

use super::Faults;
use super::lists::{Module, Modules, class_of, targeted_names};
use crate::checkpoint::module_of;
use crate::config::as_integer;
use crate::error::Result;
use crate::quant::skip::Targets;
use crate::quant::{Code, Quantization, QuantizedWeight};
use crate::settings::shown;
use crate::tensor::{DType, Tensor};

/// How many of a weight's codes are read to see whether they need their whole byte.
const SAMPLED_CODES: usize = 4096;

/// Compares the fields of one object of the config with one weight.
struct Fields<'a> {
    weight: &'a str,
    /// Where the object stands in the config, such as `group_0.weights.`.
    path: String,
    object: &'a Value,
    faults: &'a mut Faults,
}

impl Fields<'_> {
    fn differs(&mut self, stored: &str, key: &str) {
        let stated = if key.is_empty() { self.object } else { &self.object[key] };
        let path = format!("{}{key}", self.path);
        let path = path.trim_end_matches('.').escape_debug();
        let fault = format!("stored {stored}, but quantization_config has {path} = {}", shown(stated));
        self.faults.add(self.weight, fault);
    }

    fn size(&self, key: &str) -> Option<usize> {
        usize::try_from(as_integer(&self.object[key])?).ok().filter(|size| *size > 0)
    }

    /// The one that is stated, or else the one that `group_size` implies.
    fn strategy(&self) -> &str {
        self.object["strategy"].as_str().unwrap_or(match as_integer(&self.object["group_size"]) {
            None => "tensor",
            Some(-1) => "channel",
            Some(_) => "group",
        })
    }

    /// The combinations that compressed-tensors refuses to load.
    fn check_consistency(&mut self) {
        let strategy = self.strategy().to_owned();
        let stored = format!("under the strategy {strategy}");
        if strategy.ends_with("group") != self.size("group_size").is_some() {
            self.differs(&stored, "group_size");
        }
        if (strategy == "block") == self.object["block_structure"].is_null() {
            self.differs(&stored, "block_structure");
        }
        let fits = match &self.object["dynamic"] {
            Value::Bool(true) => !["channel", "block", "attn_head"].contains(&strategy.as_str()),
            Value::String(_) => strategy == "tensor_group",
            _ => strategy != "token",
        };
        if !fits {
            self.differs(&stored, "dynamic");
        }
    }
}

pub fn check(quantization: &Quantization, modules: &Modules, faults: &mut Faults) -> Result<()> {
    let block = &quantization.declaration.block;
    let targets = Targets::of(block)?;
    let has_cache = block["kv_cache_scheme"].is_object();
    for (name, weight) in quantization.declared_weights() {
        let mut top = Fields { weight: name, path: String::new(), object: block, faults };
        if block["quantization_status"] != "compressed" && !weight.decoder().is_simulated() {
            top.differs("compressed", "quantization_status");
        }
        check_format(&mut top, weight);
        let class = class_of(name, modules);
        let Some(group_name) = targeted_names(module_of(name), &quantization.loaders)
            .find_map(|module| targets.group_of(&module, class))
        else {
            continue;
        };
        let group = &block["config_groups"][group_name];
        // A preset, or a group that the lists have reported.
        if !group["weights"].is_object() {
            continue;
        }
        let mut fields = Fields { weight: name, path: format!("{group_name}."), object: group, faults };
        check_format(&mut fields, weight);
        let path = |key: &str| format!("{group_name}.{key}.");
        let mut fields = Fields { weight: name, path: path("weights"), object: &group["weights"], faults };
        check_weight(&mut fields, weight)?;
        for (key, side) in [("input_activations", "input"), ("output_activations", "output")] {
            // Older versions kept the cache's scales as those of the outputs of K and V.
            if side == "output" && has_cache && group[key].is_null() {
                continue;
            }
            let mut fields = Fields { weight: name, path: path(key), object: &group[key], faults };
            check_activations(&mut fields, &format!("{}.{side}", module_of(name)), quantization);
        }
    }
    check_cache(quantization, modules, faults);
    Ok(())
}

fn check_format(fields: &mut Fields, weight: &QuantizedWeight) {
    // Loaders go by the status then.
    if weight.decoder().is_simulated() {
        return;
    }
    let formats: &[&str] = match weight.code() {
        Code::Int4 | Code::PackedInt8 => &["pack-quantized"],
        Code::Int8 => &["int-quantized", "naive-quantized"],
        Code::E4M3 if weight.scale_dtype().is_float() => &["float-quantized", "naive-quantized"],
        Code::E4M3 => &["mxfp8-quantized"],
        Code::E2M1 if weight.has_global_scale() => &["nvfp4-pack-quantized"],
        Code::E2M1 => &["mxfp4-pack-quantized"],
    };
    // At the top, this word leaves the format to each group.
    let fits =
        |format: &str| formats.contains(&format) || (format == "mixed-precision" && fields.path.is_empty());
    if !fields.object["format"].as_str().is_none_or(fits) {
        fields.differs(&format!("as {}", formats[0]), "format");
    }
}

fn check_weight(fields: &mut Fields, weight: &QuantizedWeight) -> Result<()> {
    let (arguments, decoder) = (fields.object, weight.decoder());
    let form = format!("as {}", weight.describe());
    let (kind, bits) = weight.code().kind_and_bits();
    if arguments["type"].as_str().unwrap_or("int") != kind {
        fields.differs(&form, "type");
    }
    let stated_bits = fields.size("num_bits").unwrap_or(8);
    // Narrower integers may be stored a byte each.
    let may_be_narrower = weight.code() == Code::Int8 && stated_bits < 8;
    if stated_bits != bits && !(may_be_narrower && codes_fit(&decoder.packed.codes, stated_bits)?) {
        fields.differs(&form, "num_bits");
    }
    fields.check_consistency();
    check_scales(fields, weight);

    let zero_points = weight.part("_zero_point");
    match zero_points {
        Some(points) if arguments["symmetric"] != false && !are_zero(points, decoder.zero_code())? => {
            fields.differs("with zero points", "symmetric");
        }
        None if arguments["symmetric"] == false => fields.differs("without zero points", "symmetric"),
        _ => {}
    }
    let is_reordered =
        arguments["actorder"] == true || matches!(arguments["actorder"].as_str(), Some("group" | "dynamic"));
    if is_reordered != decoder.group_index.is_some() {
        fields
            .differs(if is_reordered { "without a weight_g_idx" } else { "with a weight_g_idx" }, "actorder");
    }
    if !arguments["dynamic"].is_null() && arguments["dynamic"] != false {
        fields.differs("with fixed scales", "dynamic");
    }
    Ok(())
}

fn check_scales(fields: &mut Fields, weight: &QuantizedWeight) {
    let [rows, columns] = weight.shape();
    let side = |index: usize| usize::try_from(as_integer(&fields.object["block_structure"][index])?).ok();
    let (block, key) = match fields.strategy() {
        "tensor" => (Some([rows, columns]), "strategy"),
        "channel" => (Some([1, columns]), "strategy"),
        "group" | "tensor_group" => (fields.size("group_size").map(|size| [1, size]), "group_size"),
        "block" => (side(0).zip(side(1)).map(Into::into), "block_structure"),
        _ => (None, "strategy"),
    };
    // A block that is larger than the matrix covers the same values as one that just fits.
    let clipped = |block: [usize; 2]| [block[0].min(rows), block[1].min(columns)];
    let is_ragged =
        key == "group_size" && block.is_some_and(|block| block[1] < columns && columns % block[1] != 0);
    if block.map(clipped) != Some(clipped(weight.block())) || is_ragged {
        let key = if block.is_none() { "strategy" } else { key };
        let [high, wide] = weight.scale_shape();
        fields.differs(&format!("with {high} x {wide} scales for {rows} x {columns} values"), key);
    }
    let has_global_scale = weight.has_global_scale();
    if has_global_scale != (fields.strategy() == "tensor_group") {
        let stored = if has_global_scale { "with a global scale" } else { "without a global scale" };
        fields.differs(stored, "strategy");
    }
    if weight.part("_scale_inv").is_some() {
        let fault = "stored with a weight_scale_inv, but compressed-tensors reads weight_scale";
        fields.faults.add(fields.weight, fault);
    }
    // Loaders cast between the wider floats, but not to or from a byte.
    let stored = weight.scale_dtype();
    let stated = fields.object["scale_dtype"]
        .as_str()
        .map(|name| DType::from_torch_name(name.trim_start_matches("torch.")));
    let fits = |stated: DType| {
        stated == stored || (stored.is_float() && (stated.is_float() || weight.decoder().is_simulated()))
    };
    if stated.is_some_and(|stated| !stated.is_some_and(fits)) {
        fields.differs(&format!("with scales of {}", stored.torch_name()), "scale_dtype");
    }
}

/// `prefix` is a module's name with `.input` or `.output`.
fn check_activations(fields: &mut Fields, prefix: &str, quantization: &Quantization) {
    let arguments = fields.object;
    let is_static =
        arguments.is_object() && (arguments["dynamic"].is_null() || arguments["dynamic"] == false);
    let has_global_scale = fields.strategy() == "tensor_group" && arguments["dynamic"] != true;
    let side = prefix.rsplit('.').next().unwrap_or_default();
    let has = |suffix: &str| quantization.extras.contains_key(&format!("{prefix}{suffix}"));
    for (suffix, is_needed) in [("_scale", is_static), ("_global_scale", has_global_scale)] {
        if is_needed != has(suffix) {
            let stored = format!("{} an {side}{suffix}", if is_needed { "without" } else { "with" });
            let key = if suffix == "_scale" || arguments["dynamic"] == true { "dynamic" } else { "strategy" };
            fields.differs(&stored, if arguments.is_object() { key } else { "" });
        }
    }
    if is_static && arguments["symmetric"] == false && !has("_zero_point") {
        fields.differs(&format!("without an {side}_zero_point"), "symmetric");
    }
    // Older versions save zero points of zero for symmetric activations too.
    let zero_point = quantization.extras.get(&format!("{prefix}_zero_point"));
    let is_shifted = zero_point.is_some_and(|point| !are_zero(point, Code::Int8).unwrap_or(false));
    if is_static && arguments["symmetric"] != false && is_shifted {
        fields.differs(&format!("with an {side}_zero_point"), "symmetric");
    }
    if arguments.is_object() {
        fields.check_consistency();
    }
}

fn check_cache(quantization: &Quantization, modules: &Modules, faults: &mut Faults) {
    let block = &quantization.declaration.block;
    let scheme = &block["kv_cache_scheme"];
    let is_static = scheme.is_object() && scheme["dynamic"] != true;
    // A group without weights quantizes attention itself, and has scales of the same names.
    let mut groups = block["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let quantizes_attention = groups.any(|group| group["weights"].is_null());
    for (name, _) in modules.iter().filter(|(_, module)| **module == Module::Keys) {
        let (keys, attention) = (module_of(name), module_of(module_of(name)));
        let has = |module: &str, last: &str| quantization.extras.contains_key(&format!("{module}.{last}"));
        let mut fields = Fields { weight: attention, path: String::new(), object: block, faults };
        let is_stored = has(attention, "k_scale") && has(attention, "v_scale");
        if is_static && !is_stored && !has(keys, "output_scale") {
            fields.differs("without a k_scale and a v_scale", "kv_cache_scheme");
        } else if !is_static && is_stored && !quantizes_attention {
            fields.differs("with a k_scale and a v_scale", "kv_cache_scheme");
        }
    }
}

/// Whether the first codes, a byte each, are integers of so many bits.
fn codes_fit(codes: &Tensor, bits: usize) -> Result<bool> {
    let mut bytes = vec![0; codes.elements().min(SAMPLED_CODES)];
    codes.fill_flat(0, &mut bytes)?;
    let limit = 1i16 << (bits - 1);
    Ok(bytes.into_iter().all(|byte| (-limit..limit).contains(&i16::from(byte.cast_signed()))))
}

/// Whether zero points shift nothing. Packed ones are stored with half their range added.
fn are_zero(points: &Tensor, code: Code) -> Result<bool> {
    let zero = match code {
        Code::Int4 => 0x88,
        Code::PackedInt8 => 0x80,
        _ => 0,
    };
    Ok(points.to_bytes()?.iter().all(|byte| *byte == zero))
}
