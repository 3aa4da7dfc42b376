//! Recognises the tensors that together store one quantized weight.

use super::config::Declared;
use super::decode::{Decoder, read_shape};
use super::scheme::MX_GROUP;
use super::stored::Matrices;
use super::{Code, Fp8, Int4, Method, Packed, Scheme, Strategy};
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Error, Result};
use crate::tensor::{DType, Tensor};

/// How a weight's codes are named.
pub(super) enum Form {
    /// A byte each, under the weight's own name.
    Bytes,
    /// compressed-tensors' `weight_packed`.
    Packed,
    /// `_blocks`, of stacked experts in MXFP4.
    Blocks,
}

impl Form {
    /// The weight whose codes this tensor holds, if it does.
    pub fn of(name: &str, tensor: &Tensor, declared: &Declared) -> Option<(String, Self)> {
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

/// The tensors of one weight, and what they stand for.
pub(super) struct Found {
    pub scheme: Option<Scheme>,
    pub parts: Tensors,
    pub matrices: Matrices,
}

/// Takes the tensors of the weight `name` out of `rest`.
pub(super) fn take_weight(name: &str, form: Form, declared: &Declared, rest: &mut Tensors) -> Result<Found> {
    let mut parts = Parts { name, declared, rest, taken: Tensors::new() };
    let (scheme, matrices) = match form {
        Form::Bytes => parts.bytes()?,
        Form::Packed => parts.packed()?,
        Form::Blocks => parts.blocks()?,
    };
    Ok(Found { scheme, parts: parts.taken, matrices })
}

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

    /// The size of the groups that the config declares, or else of those that the number of scales
    /// in a row shows. `None` is a whole row.
    fn group(&self, columns: usize, groups: usize) -> Option<usize> {
        let fits = |group: &usize| columns.div_ceil(*group) == groups;
        let declared = &self.declared.groups;
        match declared.iter().copied().find(fits) {
            None if groups == 1 && (declared.is_empty() || self.declared.by_channel) => None,
            None => Some(declared.first().copied().unwrap_or(columns / groups)),
            group => group,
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
        let group = self.group(shape[1], groups);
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
        let scheme = writable.then_some(Scheme::Int4(Int4 { group, method, asymmetric }));
        Ok((scheme, Matrices::One(decoder.into())))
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
