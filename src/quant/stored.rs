//! How a checkpoint stores its quantized weights.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value;

use super::declared::Declared;
use super::decode::Decoder;
use super::{Code, Container, Declaration, Loaders, Method, Scheme, skip};
use crate::checkpoint::{Tensors, module_of};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// How a checkpoint was quantized.
#[derive(Clone, Debug)]
pub struct Quantization {
    /// Its `quantization_config`, or null.
    pub config: Value,
    pub(super) declaration: Declaration,
    /// The usual ones, unless a caller that knows the family has put its own here.
    pub loaders: Loaders,
    /// By the names that they have when dequantized.
    pub weights: BTreeMap<String, QuantizedWeight>,
    /// What goes with the weights only while they are quantized, such as scales of activations and caches.
    pub extras: Tensors,
    /// The names of the tensors that were not quantized.
    pub(super) plain: BTreeSet<String>,
}

/// One weight of a quantized checkpoint.
#[derive(Clone, Debug)]
pub struct QuantizedWeight {
    /// `None` for a form that zoo reads but does not write.
    pub scheme: Option<Scheme>,
    pub(super) parts: Suffixed,
    /// The tensor that [`super::dequantize`] put in the checkpoint.
    pub values: Tensor,
    pub(super) matrices: Matrices,
}

/// A weight's stored tensors, each with its suffix for [`part_name`]. Whole names would take far more room.
pub(super) type Suffixed = Box<[(&'static str, Tensor)]>;

/// The suffix of the scale that all parts of a table share.
pub(super) const TABLE_SCALE: &str = "..weight_scale";

/// Each dot at the start of a suffix takes one level off the weight's name: `.scale` follows its module.
pub(super) fn part_name(weight: &str, suffix: &str) -> String {
    match suffix.strip_prefix('.') {
        Some(rest) if rest.starts_with('.') => part_name(module_of(weight), rest),
        Some(_) => [module_of(weight), suffix].concat(),
        None => [weight, suffix].concat(),
    }
}

#[derive(Clone, Debug)]
pub(super) enum Matrices {
    One(Arc<Decoder>),
    Stacked(Box<[Arc<Decoder>]>),
    /// Each matrix is stored transposed.
    Transposed(Box<[Arc<Decoder>]>),
}

impl Matrices {
    pub fn values(&self, dtype: DType) -> Result<Tensor> {
        let matrix = |decoder: &Arc<Decoder>| decoder.values(dtype);
        let stack = |parts: Result<Vec<Tensor>>| Tensor::stack(parts?);
        match self {
            Self::One(decoder) => matrix(decoder),
            Self::Stacked(decoders) => stack(decoders.iter().map(matrix).collect()),
            Self::Transposed(decoders) => {
                stack(decoders.iter().map(|one| matrix(one)?.permute(&[1, 0])).collect())
            }
        }
    }
}

impl QuantizedWeight {
    /// The stored tensors, by name.
    pub fn parts(&self) -> Tensors {
        let name = &self.decoder().name;
        self.parts.iter().map(|(suffix, part)| (part_name(name, suffix), part.clone())).collect()
    }

    /// The stored tensor with this suffix.
    pub(super) fn part(&self, suffix: &str) -> Option<&Tensor> {
        self.parts.iter().find(|(own, _)| *own == suffix).map(|(_, part)| part)
    }

    pub fn code(&self) -> Code {
        self.decoder().code
    }

    /// The rows and columns of a stored matrix that share a scale.
    pub fn block(&self) -> [usize; 2] {
        self.decoder().block
    }

    /// The decoder of its first matrix. Any others have the same form.
    pub(super) fn decoder(&self) -> &Decoder {
        match &self.matrices {
            Matrices::One(decoder) => decoder,
            Matrices::Stacked(decoders) | Matrices::Transposed(decoders) => &decoders[0],
        }
    }

    /// The rows and columns of a stored matrix.
    pub(super) fn shape(&self) -> [usize; 2] {
        self.decoder().shape
    }

    /// The rows and columns of its scales.
    pub(super) fn scale_shape(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.shape()[axis].div_ceil(self.block()[axis]))
    }

    pub(super) fn scale_dtype(&self) -> DType {
        self.decoder().packed.scales.dtype()
    }

    /// The values in a float type; in f32 they are the exact products.
    pub fn decode(&self, dtype: DType) -> Result<Tensor> {
        self.matrices.values(dtype)
    }

    /// Whether its groups may be other than runs of columns.
    pub fn is_reordered(&self) -> bool {
        self.scheme.is_none() && self.decoder().group_index.is_some()
    }

    /// Whether it is stored as AWQ and GPTQ do.
    pub fn has_qweight(&self) -> bool {
        self.part(".qweight").is_some()
    }

    /// Whether it is a part of a table, with the whole table's scale.
    fn is_table_part(&self) -> bool {
        self.part(TABLE_SCALE).is_some()
    }

    pub(super) fn has_global_scale(&self) -> bool {
        self.decoder().packed.global_scale.is_some()
    }

    /// The weight's form, in words.
    pub fn describe(&self) -> String {
        let form = match (self.scheme, self.code()) {
            (Some(scheme), _) => &scheme.to_string(),
            (None, Code::Int4) if self.is_reordered() => "INT4 with reordered groups",
            (None, Code::Int4) => "INT4",
            (None, Code::Int8 | Code::PackedInt8) => "INT8",
            (None, Code::E4M3) => "FP8",
            (None, Code::E2M1) if self.has_global_scale() => "NVFP4",
            (None, Code::E2M1) => "MXFP4",
        };
        let maker = match self.scheme.map(|scheme| scheme.container) {
            _ if self.decoder().is_simulated() => "uncompressed ",
            Some(Container::Awq) => "AWQ's ",
            Some(Container::Gptq | Container::GptqV2) => "GPTQ's ",
            Some(Container::Modelopt) => "ModelOpt's ",
            _ => "",
        };
        format!("{maker}{form}")
    }
}

impl Quantization {
    /// Its `quantization_config`, or else what a quantizer's own file says, in that form.
    pub fn declared(&self) -> &Value {
        if self.config.is_null() { &self.declaration.block } else { &self.config }
    }

    /// The weights that the config speaks of. Engines tell a table in FP8 by its tensors.
    pub fn declared_weights(&self) -> impl Iterator<Item = (&String, &QuantizedWeight)> {
        self.weights.iter().filter(|(_, weight)| !weight.is_table_part())
    }

    /// The weights' forms, in words.
    pub fn describe(&self) -> String {
        if self.weights.is_empty() {
            return "plain weights with scales for the cache or the activations".into();
        }
        let forms: BTreeSet<String> = self.weights.values().map(QuantizedWeight::describe).collect();
        Vec::from_iter(forms).join(" and ")
    }

    /// Whether the two configs say the same, but for their skip lists.
    pub fn has_scheme_of(&self, other: &Self) -> bool {
        let scheme = |config: &Value| {
            let mut config = config.as_object().cloned().unwrap_or_default();
            config.retain(|key, _| !skip::KEYS.contains(&key.as_str()));
            config
        };
        scheme(&self.config) == scheme(&other.config)
    }

    /// Whether the two have one method, and weights of the same forms.
    pub fn has_weights_like(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|side| &side.declaration.block["quant_method"]);
        ours == theirs && self.describe() == other.describe()
    }

    /// How loaders are told to quantize activations and the cache, in words, with the defaults written out.
    pub fn activations(&self) -> BTreeSet<String> {
        let block = &self.declaration.block;
        let describe = |key: &str, arguments: &Value| {
            let or = |key: &str, default: Value| {
                arguments.get(key).filter(|it| !it.is_null()).cloned().unwrap_or(default)
            };
            let fields = [
                ("type", "int".into()),
                ("num_bits", 8.into()),
                ("strategy", "tensor".into()),
                ("group_size", Value::Null),
                ("symmetric", true.into()),
                ("dynamic", false.into()),
            ];
            let fields = fields.map(|(key, default)| format!("{key} {}", or(key, default)).replace('"', ""));
            arguments.is_object().then(|| format!("{key}: {}", fields.join(", ")))
        };
        let groups = block["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        let mut all: BTreeSet<String> = groups
            .flat_map(|group| {
                ["input_activations", "output_activations"].map(|key| describe(key, &group[key]))
            })
            .chain([describe("kv_cache_scheme", &block["kv_cache_scheme"])])
            .flatten()
            .collect();
        all.extend((block["activation_scheme"] == "static").then(|| "activation_scheme: static".to_owned()));
        all.extend(block.get("activation_scale_ub").map(|most| format!("activation_scale_ub: {most}")));
        all
    }

    /// The `input_activations` of compressed-tensors' groups that have weights.
    pub fn declared_inputs(&self) -> Vec<&Value> {
        let groups = self.declaration.block["config_groups"].as_object().into_iter().flatten();
        let with_weights = groups.filter(|(_, group)| group["weights"].is_object());
        with_weights.map(|(_, group)| &group["input_activations"]).collect()
    }

    /// The method of its 4-bit codes, where zoo wrote the checkpoint.
    pub fn method(&self) -> Option<Method> {
        Declared::method(&self.config)
    }
}
