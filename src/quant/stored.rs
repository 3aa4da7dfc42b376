//! Finding the quantized weights of a checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::config::{Declared, quantization_of, with_quantization};
use super::decode::read_shape;
use super::scheme::MX_GROUP;
use super::{Code, Decoder, Fp8, Int4, Method, Packed, Scheme, Strategy, module_of};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::error::{Context, Error, Result, ensure};
use crate::tensor::{DType, Tensor};

/// Calibration of activations and caches, which means nothing once the weights are plain.
const ACTIVATION_SCALES: [&str; 11] = [
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
    "output_scale",
    "output_zero_point",
    "q_scale",
    "k_scale",
    "v_scale",
    "k_zero_point",
    "v_zero_point",
];

/// A checkpoint in plain floats, and how it was stored.
#[derive(Clone, Debug)]
pub struct Dequantized {
    pub checkpoint: Checkpoint,
    /// `None` if no weight was quantized.
    pub quantization: Option<Quantization>,
}

/// How a checkpoint was quantized.
#[derive(Clone, Debug)]
pub struct Quantization {
    /// Its `quantization_config`, or null.
    pub config: Value,
    /// By the names that they have when dequantized.
    pub weights: BTreeMap<String, QuantizedWeight>,
    /// Scales of activations and caches.
    pub extras: Tensors,
    /// The names of the tensors that were not quantized.
    pub(super) plain: BTreeSet<String>,
}

/// One weight of a quantized checkpoint.
#[derive(Clone, Debug)]
pub struct QuantizedWeight {
    /// `None` for a form that zoo reads but does not write.
    pub scheme: Option<Scheme>,
    /// The stored tensors, by name.
    pub parts: Tensors,
    /// The tensor that [`dequantize`] put in the checkpoint.
    pub values: Tensor,
    matrices: Matrices,
}

#[derive(Clone, Debug)]
enum Matrices {
    One(Box<Decoder>),
    Stacked(Vec<Decoder>),
    /// Each matrix is stored transposed.
    Transposed(Vec<Decoder>),
}

impl Matrices {
    fn first(&self) -> &Decoder {
        match self {
            Self::One(decoder) => decoder,
            Self::Stacked(decoders) | Self::Transposed(decoders) => &decoders[0],
        }
    }

    fn tensor(&self, matrix: impl Fn(&Decoder) -> Result<Tensor>) -> Result<Tensor> {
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
    pub fn code(&self) -> Code {
        self.matrices.first().code
    }

    /// The rows and columns of a stored matrix that share a scale.
    pub fn block(&self) -> [usize; 2] {
        self.matrices.first().block
    }

    /// The values in a float type; in f32 they are the exact products.
    pub fn decode(&self, dtype: DType) -> Result<Tensor> {
        self.matrices.tensor(|decoder| decoder.values(dtype))
    }

    /// The weight's form, in words.
    pub fn describe(&self) -> String {
        match (self.scheme, self.code()) {
            (Some(scheme), _) => scheme.to_string(),
            (None, Code::Int4) => "INT4 with reordered groups".into(),
            (None, Code::Int8 | Code::PackedInt8) => "INT8".into(),
            (None, Code::E4M3) => "FP8".into(),
            (None, Code::E2M1) if self.matrices.first().global_scale.is_some() => "NVFP4".into(),
            (None, Code::E2M1) => "compressed-tensors' MXFP4".into(),
        }
    }
}

impl Quantization {
    /// The weights' forms, in words.
    pub fn describe(&self) -> String {
        let mut forms: Vec<String> = self.weights.values().map(QuantizedWeight::describe).collect();
        forms.sort();
        forms.dedup();
        forms.join(" and ")
    }

    /// The INT4 method, where zoo wrote the checkpoint.
    pub fn method(&self) -> Option<Method> {
        Declared::method(&self.config)
    }
}

/// Replaces each quantized weight by its values, and takes `quantization_config` out of the config.
///
/// The values get `dtype`, or else that of the largest tensor that is not quantized.
pub fn dequantize(checkpoint: Checkpoint, dtype: Option<DType>) -> Result<Dequantized> {
    let Checkpoint { mut tensors, config, side_files } = checkpoint;
    let block = quantization_of(&config).cloned().unwrap_or_default();
    let declared = Declared::read(&block).context("config.json: quantization_config")?;

    let mut found = Vec::new();
    let forms: Vec<_> =
        tensors.iter().filter_map(|(name, tensor)| Form::of(name, tensor, &declared)).collect();
    for (name, form) in forms {
        let mut parts = Parts { name: &name, declared: &declared, rest: &mut tensors, taken: Tensors::new() };
        let (scheme, matrices) = match form {
            Form::Bytes => parts.bytes()?,
            Form::Packed => parts.packed()?,
            Form::Blocks => parts.blocks()?,
        };
        let taken = parts.taken;
        if tensors.contains_key(&name) {
            return Err(Error::damaged(format!("{name} is stored both quantized and plain")));
        }
        found.push((name, scheme, taken, matrices));
    }
    refuse_leftovers(&tensors)?;
    let config = with_quantization(&config, None);
    if found.is_empty() {
        return Ok(Dequantized {
            checkpoint: Checkpoint { tensors, config, side_files },
            quantization: None,
        });
    }

    let is_extra = |name: &String, _: &mut Tensor| {
        name.rsplit('.').next().is_some_and(|last| ACTIVATION_SCALES.contains(&last))
    };
    let extras = tensors.extract_if(.., is_extra).collect();
    let largest =
        tensors.values().filter(|tensor| tensor.dtype().is_float()).max_by_key(|tensor| tensor.elements());
    let dtype = dtype.or(largest.map(Tensor::dtype)).unwrap_or(DType::BF16);
    let (mut weights, plain) = (BTreeMap::new(), tensors.keys().cloned().collect());
    for (name, scheme, parts, matrices) in found {
        let values = matrices.tensor(|decoder| decoder.values(dtype))?;
        tensors.insert(name.clone(), values.clone());
        weights.insert(name, QuantizedWeight { scheme, parts, values, matrices });
    }
    let quantization = Some(Quantization { config: block, weights, extras, plain });
    Ok(Dequantized { checkpoint: Checkpoint { tensors, config, side_files }, quantization })
}

/// Whatever is left of a quantized weight would be taken for plain values.
fn refuse_leftovers(tensors: &Tensors) -> Result<()> {
    for (name, tensor) in tensors {
        let last = name.rsplit('.').next().unwrap_or(name);
        ensure!(
            !["qweight", "qzeros", "SCB", "weight_scale_2"].contains(&last) && tensor.dtype() != DType::F8E5M2,
            "{name} belongs to a form of quantization that zoo does not read";
            "start from the unquantized model"
        );
        let is_part = |suffix: &&str| {
            last.strip_suffix(suffix).is_some_and(|stem| stem == "weight" || stem.ends_with("_proj"))
        };
        if ["_scale", "_scale_inv", "_scales", "_zero_point", "_shape"].iter().any(is_part) {
            let message = format!("{name} belongs to a quantized weight, but {} has none", module_of(name));
            return Err(Error::damaged(message).hint("copy or download the model again"));
        }
    }
    Ok(())
}

/// How a weight's codes are named.
enum Form {
    /// A byte each, under the weight's own name.
    Bytes,
    /// compressed-tensors' `weight_packed`.
    Packed,
    /// GPT-OSS's `_blocks`.
    Blocks,
}

impl Form {
    /// The weight whose codes this tensor holds, if it does.
    fn of(name: &str, tensor: &Tensor, declared: &Declared) -> Option<(String, Self)> {
        let (weight, form) = match tensor.dtype() {
            _ if name.ends_with(".weight_packed") => (name.strip_suffix("_packed")?, Self::Packed),
            DType::U8 => (name.strip_suffix("_blocks")?, Self::Blocks),
            DType::F8E4M3 if !name.ends_with("_scale") => (name, Self::Bytes),
            DType::I8 if declared.compressed_tensors && name.ends_with(".weight") => (name, Self::Bytes),
            _ => return None,
        };
        Some((weight.to_owned(), form))
    }
}

/// Takes one weight's tensors out of a checkpoint.
struct Parts<'a> {
    name: &'a str,
    declared: &'a Declared,
    rest: &'a mut Tensors,
    taken: Tensors,
}

impl Parts<'_> {
    fn take(&mut self, suffix: &str) -> Option<Tensor> {
        let (name, tensor) = self.rest.remove_entry(&format!("{}{suffix}", self.name))?;
        self.taken.insert(name, tensor.clone());
        Some(tensor)
    }

    fn need(&mut self, suffix: &str) -> Result<Tensor> {
        self.take(suffix).ok_or_else(|| {
            Error::damaged(format!("{0} is quantized, but {0}{suffix} is missing", self.name))
                .hint("copy or download the model again")
        })
    }

    fn misfit(&self, part: &str, tensor: &Tensor) -> Error {
        Error::damaged(format!("{}: {tensor:?} cannot be its {part}", self.name))
    }

    /// The strategy that the config declares, or else the one that the scales' shape shows.
    fn strategy(&self, shape: [usize; 2], scales: &[usize]) -> Strategy {
        let fits = |block: &&[usize; 2]| scales == [shape[0].div_ceil(block[0]), shape[1].div_ceil(block[1])];
        let blocks = &self.declared.blocks;
        match (blocks.iter().find(fits), scales) {
            (Some(block), _) => Strategy::Block(*block),
            _ if !blocks.is_empty() && !self.declared.compressed_tensors => Strategy::Block(blocks[0]),
            (_, [rows, 1] | [rows]) if *rows == shape[0] && *rows > 1 => Strategy::Channel,
            (_, [] | [1] | [1, 1]) => Strategy::Tensor,
            _ => Strategy::Block(blocks.first().copied().unwrap_or([128, 128])),
        }
    }

    fn bytes(&mut self) -> Result<(Option<Scheme>, Matrices)> {
        let codes = self.need("")?;
        let by_block = !self.declared.compressed_tensors && !self.declared.blocks.is_empty();
        let [usual, other] = if by_block { ["_scale_inv", "_scale"] } else { ["_scale", "_scale_inv"] };
        let scales = self.take(other).map_or_else(|| self.need(usual), Ok)?;
        let code = if codes.dtype() == DType::I8 { Code::Int8 } else { Code::E4M3 };
        // Older versions of compressed-tensors save zero points for floats too, all zero.
        let zero_points = self.take("_zero_point").filter(|_| code == Code::Int8);
        let (stack, shape) = match *codes.shape() {
            [rows, columns] => (None, [rows, columns]),
            [count, rows, columns] if count > 0 && zero_points.is_none() => (Some(count), [rows, columns]),
            _ => return Err(self.misfit("codes", &codes)),
        };
        if stack.is_some() && scales.shape().first().copied() != stack {
            return Err(self.misfit("scales", &scales));
        }
        let strategy = self.strategy(shape, &scales.shape()[usize::from(stack.is_some())..]);
        let matrix = |codes, scales: Tensor| {
            let column = |part: Tensor| {
                if part.shape().len() < 2 { part.reshape(vec![part.elements(), 1]) } else { Ok(part) }
            };
            let packed = Packed { codes, scales, zero_points: zero_points.clone() }.try_map(column)?;
            Decoder::new(self.name, code, shape, strategy.block_of(shape), packed)
        };
        let power_of_two = self.declared.power_of_two || !scales.dtype().is_float();
        let fp8 = Fp8 { strategy, power_of_two, scale_dtype: scales.dtype() };
        let scheme = (code == Code::E4M3 && scales.dtype() != DType::F8E4M3).then_some(Scheme::Fp8(fp8));
        let Some(count) = stack else {
            return Ok((scheme, Matrices::One(matrix(codes, scales)?.into())));
        };
        let matrices = (0..count).map(|index| matrix(codes.select(0, index)?, scales.select(0, index)?));
        Ok((scheme, Matrices::Stacked(matrices.collect::<Result<_>>()?)))
    }

    fn packed(&mut self) -> Result<(Option<Scheme>, Matrices)> {
        let (codes, scales) = (self.need("_packed")?, self.need("_scale")?);
        let (&[rows, words], &[_, groups @ (1..)]) = (codes.shape(), scales.shape()) else {
            let (part, tensor) =
                if codes.shape().len() == 2 { ("scales", &scales) } else { ("codes", &codes) };
            return Err(self.misfit(part, tensor));
        };
        let mut stored_shape = None;
        let (code, shape) = match codes.dtype() {
            DType::U8 => (Code::E2M1, [rows, words * 2]),
            DType::I32 => {
                let stored = stored_shape.insert(self.need("_shape")?);
                // Reading it now would cost a request for each weight of a model on the Hub.
                let shape = match self.declared.columns(words, groups) {
                    Some(columns) => [rows, columns],
                    None => read_shape(stored).context(self.name)?,
                };
                (self.declared.integer_code(shape[1], words).context(self.name)?, shape)
            }
            _ => return Err(self.misfit("codes", &codes)),
        };
        let zero_points = match code {
            Code::E2M1 => None,
            _ if self.declared.asymmetric => Some(self.need("_zero_point")?),
            _ => self.take("_zero_point"),
        };
        let fits = |group: &usize| shape[1].div_ceil(*group) == groups;
        let declared = &self.declared.groups;
        let group = match declared.iter().copied().find(fits) {
            None if groups == 1 && (declared.is_empty() || self.declared.by_channel) => None,
            None => Some(declared.first().copied().unwrap_or(shape[1] / groups)),
            group => group,
        };
        let asymmetric = zero_points.is_some();
        let nvfp4 = scales.dtype() == DType::F8E4M3;
        let packed = Packed { codes, scales, zero_points };
        let mut decoder = Decoder::new(self.name, code, shape, [1, group.unwrap_or(shape[1])], packed)?;
        decoder.stored_shape = stored_shape;
        if nvfp4 {
            let global = self.need("_global_scale")?;
            if global.elements() != 1 {
                return Err(self.misfit("global scale", &global));
            }
            decoder.global_scale = Some(global);
        }
        if let Some(index) = self.take("_g_idx") {
            if index.dtype() != DType::I32 || index.shape() != [shape[1]] {
                return Err(self.misfit("group index", &index));
            }
            decoder.group_index = Some(index);
        }
        let method = match self.declared.method {
            Some(Method::Rtn) | None if asymmetric => Method::Minmax,
            method => method.unwrap_or(Method::Rtn),
        };
        let writable = code == Code::Int4 && decoder.group_index.is_none();
        Ok((
            writable.then_some(Scheme::Int4(Int4 { group, method, asymmetric })),
            Matrices::One(decoder.into()),
        ))
    }

    fn blocks(&mut self) -> Result<(Option<Scheme>, Matrices)> {
        let (codes, scales) = (self.need("_blocks")?, self.need("_scales")?);
        let &[experts @ (1..), rows, groups, 16] = codes.shape() else {
            return Err(self.misfit("codes", &codes));
        };
        if scales.shape() != [experts, rows, groups] || !matches!(scales.dtype(), DType::U8 | DType::F8E8M0) {
            return Err(self.misfit("scales", &scales));
        }
        let matrix = |expert| {
            let codes = codes.select(0, expert)?.reshape(vec![rows, groups * MX_GROUP / 2])?;
            let packed = Packed { codes, scales: scales.select(0, expert)?, zero_points: None };
            Decoder::new(self.name, Code::E2M1, [rows, groups * MX_GROUP], [1, MX_GROUP], packed)
        };
        Ok((Some(Scheme::Mxfp4), Matrices::Transposed((0..experts).map(matrix).collect::<Result<_>>()?)))
    }
}
