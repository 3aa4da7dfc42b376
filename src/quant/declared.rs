//! What a `quantization_config` says that the tensors alone do not.

use std::collections::BTreeSet;

use serde_json::Value;

use super::skip::{LINEAR, Targets};
use super::{Code, Container, Method, PLAIN_WAY_OUT};
use crate::config::as_integer;
use crate::error::{AddContext, Error, Result, bail, ensure};
use crate::settings::shown;

#[derive(Default)]
pub(super) struct Declared {
    pub container: Container,
    pub blocks: Vec<[usize; 2]>,
    pub groups: Vec<usize>,
    pub by_channel: bool,
    /// Whether every weight has zero points.
    pub asymmetric: bool,
    pub power_of_two: bool,
    pub method: Option<Method>,
    /// Whether GPTQ's groups are runs of columns, and alike in every layer.
    pub has_plain_groups: bool,
    /// Whether scales of inputs or of the cache may stand beside weights that are all plain.
    pub allows_plain_weights: bool,
    integer_bits: BTreeSet<usize>,
    /// In compressed-tensors' uncompressed form: which group each module is in, and the groups.
    uncompressed: Option<(Targets, Value)>,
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
            "mxfp4" => declared.container = Container::Blocks,
            "modelopt" => {
                declared.container = Container::Modelopt;
                declared.allows_plain_weights = block["quant_algo"].is_null();
            }
            "awq" => declared.read_awq(block)?,
            "gptq" => declared.read_gptq(block)?,
            "compressed-tensors" | "compressed_tensors" => declared.read_groups(block)?,
            "none" if block.as_object().is_some_and(|block| block.is_empty()) => {}
            other => bail!(
                "zoo does not read the quant_method {other}";
                "it reads fp8, mxfp4, compressed-tensors, modelopt, awq and gptq; {PLAIN_WAY_OUT}"
            ),
        }
        Ok(declared)
    }

    pub fn is_compressed_tensors(&self) -> bool {
        self.container == Container::CompressedTensors
    }

    fn read_awq(&mut self, block: &Value) -> Result<()> {
        for key in ["version", "format", "checkpoint_format"] {
            let packing = block[key].as_str().unwrap_or("gemm");
            ensure!(
                packing.eq_ignore_ascii_case("gemm"),
                "zoo reads AWQ only as gemm, not as {}", shown(&block[key]); "{PLAIN_WAY_OUT}"
            );
        }
        self.container = Container::Awq;
        self.asymmetric = true;
        self.has_plain_groups = true;
        self.groups.extend(positive(&block["group_size"]).or(positive(&block["q_group_size"])));
        self.by_channel = self.groups.is_empty();
        Ok(())
    }

    fn read_gptq(&mut self, block: &Value) -> Result<()> {
        let format = [&block["checkpoint_format"], &block["format"]].into_iter().find(|it| !it.is_null());
        self.container = match format {
            _ if block["is_marlin_format"] == true => {
                bail!("zoo does not read Marlin's packing"; "{PLAIN_WAY_OUT}")
            }
            Some(format) if format == "gptq_v2" => Container::GptqV2,
            Some(format) if format != "gptq" => {
                bail!("zoo does not read GPTQ in the format {}", shown(format); "{PLAIN_WAY_OUT}")
            }
            _ => Container::Gptq,
        };
        // An entry of `dynamic` that starts with `-:` only leaves modules out. Others change their settings.
        let mut overrides = block["dynamic"].as_object().into_iter().flat_map(|entries| entries.keys());
        let is_uniform = overrides.all(|pattern| pattern.starts_with("-:"));
        self.groups.extend(positive(&block["group_size"]).filter(|_| is_uniform));
        self.by_channel = self.groups.is_empty();
        self.has_plain_groups = is_uniform && (block["desc_act"] != true || self.by_channel);
        self.asymmetric = block["sym"] == false;
        Ok(())
    }

    /// What a module's float weight is rounded to, in compressed-tensors' uncompressed form.
    pub fn simulated_code(&self, module: &str) -> Option<Result<Code>> {
        let (targets, groups) = self.uncompressed.as_ref()?;
        let group = [LINEAR, "Embedding"].into_iter().find_map(|class| targets.group_of(module, class))?;
        let weights = groups[group].get("weights").filter(|weights| weights.is_object())?;
        let stated = (weights["type"].as_str().unwrap_or("int"), positive(&weights["num_bits"]).unwrap_or(8));
        let known = [Code::Int4, Code::Int8, Code::E4M3, Code::E2M1];
        let code = known.into_iter().find(|code| code.kind_and_bits() == stated);
        Some(code.with_context(|| format!("{module}: zoo reads only codes of 4 and 8 bits")))
    }

    fn read_groups(&mut self, block: &Value) -> Result<()> {
        let is_set = |value: &Value| value.as_object().is_some_and(|object| !object.is_empty());
        let sparse = is_set(&block["sparsity_config"]) && block["sparsity_config"]["format"] != "dense";
        ensure!(
            !sparse && !is_set(&block["transform_config"]) && block["format"] != "marlin-24",
            "zoo does not read sparse or rotated weights"; "{PLAIN_WAY_OUT}"
        );
        let groups = block["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        let all: Vec<&Value> =
            groups.map(|group| &group["weights"]).filter(|weights| weights.is_object()).collect();
        self.container = Container::CompressedTensors;
        self.allows_plain_weights = all.is_empty();
        if block["quantization_status"] != "compressed" || block["format"] == "dense" {
            self.uncompressed = Some((Targets::of(block)?, block["config_groups"].clone()));
        }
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
