//! Recognises the tensors that together store one quantized weight.

use std::sync::Arc;

use super::PLAIN_WAY_OUT;
use super::codec::{GlobalScale, MX_GROUP, NV_GROUP};
use super::declared::Declared;
use super::decode::{Decoder, read_shape};
use super::stored::{Matrices, Suffixed, TABLE_SCALE, part_name};
use super::{Code, Codec, Container, Exponent, Fp8, Int4, Method, Packed, Scheme, Strategy, repack};
use crate::checkpoint::{Tensors, module_of};
use crate::error::{AddContext, Error, Result, ensure};
use crate::tensor::{DType, Tensor};

/// The usual name of the scales of blocks, and that of some releases.
pub(super) const BLOCK_SCALES: [&str; 2] = ["_scale_inv", ".scale"];

/// How a weight's codes are named.
pub(super) enum Form {
    /// A byte each, under the weight's own name.
    Bytes,
    /// The same, in a part of a table whose parts all have this one scale.
    TablePart(Tensor),
    /// compressed-tensors' `weight_packed`.
    Packed,
    /// `_blocks`, of stacked experts in MXFP4.
    Blocks,
    /// Two to a byte, under the weight's own name: ModelOpt's NVFP4.
    Nibbles,
    /// The same in MXFP4, which some FP8 models have for their experts.
    Microscaled,
    /// AWQ's and GPTQ's `qweight`.
    Transposed,
    /// No codes but floats, to be rounded to these.
    Uncompressed(Result<Code>),
}

impl Form {
    /// The weight whose codes the tensor `name` holds, if it does.
    pub fn of(name: &str, tensors: &Tensors, declared: &Declared) -> Option<(String, Self)> {
        if let Some(module) = name.strip_suffix(".qweight").filter(|_| declared.container.is_transposed()) {
            return Some((format!("{module}.weight"), Self::Transposed));
        }
        if let Some(scale) = scale_of_table(name, tensors) {
            return Some((name.to_owned(), Self::TablePart(scale.clone())));
        }
        let is_weight = name.ends_with(".weight");
        let has_block_scale = || BLOCK_SCALES.iter().any(|end| tensors.contains_key(&part_name(name, end)));
        let (weight, form) = match tensors[name].dtype() {
            _ if name.ends_with(".weight_packed") => (name.strip_suffix("_packed")?, Self::Packed),
            DType::U8 if declared.container == Container::Modelopt && is_weight => (name, Self::Nibbles),
            DType::I8 | DType::U8
                if is_weight && declared.container == Container::Fp8 && has_block_scale() =>
            {
                (name, Self::Microscaled)
            }
            DType::U8 => (name.strip_suffix("_blocks")?, Self::Blocks),
            DType::F8E4M3 if !name.ends_with("_scale") && !name.ends_with("_zero_point") => {
                (name, Self::Bytes)
            }
            DType::I8 if declared.is_compressed_tensors() && is_weight => (name, Self::Bytes),
            dtype if dtype.is_float() && is_weight && declared.is_compressed_tensors() => {
                tensors.get(&format!("{name}_scale"))?;
                (name, Self::Uncompressed(declared.simulated_code(module_of(name))?))
            }
            _ => return None,
        };
        Some((weight.to_owned(), form))
    }
}

/// For FP8 codes under `table.shard_3.weight`, the tensor `table.weight_scale`.
fn scale_of_table<'a>(name: &str, tensors: &'a Tensors) -> Option<&'a Tensor> {
    let (table, part) = name.strip_suffix(".weight")?.rsplit_once(".shard_")?;
    let is_part = tensors[name].dtype() == DType::F8E4M3 && part.parse::<usize>().is_ok();
    tensors.get(&format!("{table}.weight_scale")).filter(|_| is_part)
}

/// The tensors of one weight, and what they stand for.
pub(super) struct Found {
    pub scheme: Option<Scheme>,
    pub parts: Suffixed,
    pub matrices: Matrices,
}

/// Takes the tensors of the weight `name` out of `rest`.
pub(super) fn take_weight(name: &str, form: Form, declared: &Declared, rest: &mut Tensors) -> Result<Found> {
    let mut parts = Parts { name, declared, rest, taken: Vec::new() };
    let (scheme, matrices) = match form {
        Form::Bytes => parts.bytes()?,
        Form::TablePart(scale) => (None, parts.table_part(scale)?),
        Form::Packed => parts.packed()?,
        Form::Blocks => parts.blocks()?,
        Form::Nibbles => parts.nibbles()?,
        Form::Microscaled => parts.microscaled()?,
        Form::Transposed => parts.transposed()?,
        Form::Uncompressed(code) => (None, parts.uncompressed(code?)?),
    };
    Ok(Found { scheme, parts: parts.taken.as_slice().into(), matrices })
}

struct Parts<'a> {
    name: &'a str,
    declared: &'a Declared,
    rest: &'a mut Tensors,
    taken: Vec<(&'static str, Tensor)>,
}

impl Parts<'_> {
    fn name_of(&self, suffix: &str) -> String {
        part_name(self.name, suffix)
    }

    fn take(&mut self, suffix: &'static str) -> Option<Tensor> {
        let (_, tensor) = self.rest.remove_entry(&part_name(self.name, suffix))?;
        self.taken.push((suffix, tensor.clone()));
        Some(tensor)
    }

    fn need(&mut self, suffix: &'static str) -> Result<Tensor> {
        self.take(suffix).ok_or_else(|| {
            Error::damaged(format!("{} is quantized, but {} is missing", self.name, self.name_of(suffix)))
                .hint("copy or download the model again")
        })
    }

    /// The group of each column, if that is stored.
    fn group_index(&mut self, suffix: &'static str, columns: usize) -> Result<Option<Tensor>> {
        match self.take(suffix) {
            Some(index) if index.dtype() != DType::I32 || index.shape() != [columns] => {
                Err(self.misfit("group index", &index))
            }
            index => Ok(index),
        }
    }

    fn int4(&self, group: Option<usize>, asymmetric: bool) -> Codec {
        let method = match self.declared.method {
            Some(Method::Rtn) | None if asymmetric => Method::Minmax,
            method => method.unwrap_or(Method::Rtn),
        };
        Codec::Int4(Int4 { group, method, asymmetric })
    }

    fn nvfp4(&self) -> Codec {
        Codec::Nvfp4 { method: self.declared.method.unwrap_or(Method::Minmax) }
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
            _ if !blocks.is_empty() && !self.declared.is_compressed_tensors() => Strategy::Block(blocks[0]),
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
        let by_block = !self.declared.is_compressed_tensors() && !self.declared.blocks.is_empty();
        let [usual, other] = if by_block { ["_scale_inv", "_scale"] } else { ["_scale", "_scale_inv"] };
        let scales = self.take(other).or_else(|| self.take(usual)).or_else(|| self.take(BLOCK_SCALES[1]));
        let scales = scales.map_or_else(|| self.need(usual), Ok)?;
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
            let packed = Packed { zero_points: zero_points.clone(), ..Packed::new(codes, scales) };
            let packed = packed.try_map(as_matrix)?;
            Decoder::new(self.name, code, shape, strategy.block_of(shape), packed).map(Arc::new)
        };
        let power_of_two = self.declared.power_of_two || !scales.dtype().is_float();
        let fp8 = Fp8 { strategy, power_of_two, scale_dtype: scales.dtype() };
        let is_mx = strategy == Strategy::Block([1, MX_GROUP]) && scales.dtype() == DType::U8;
        let codec = match code {
            Code::Int8 => (strategy == Strategy::Channel && !self.declared.asymmetric).then_some(Codec::Int8),
            _ if is_mx && self.declared.is_compressed_tensors() => Some(Codec::Mxfp8),
            _ => (scales.dtype() != DType::F8E4M3).then_some(Codec::Fp8(fp8)),
        };
        let scheme = codec.map(|codec| Scheme::new(codec, self.declared.container));
        let Some(count) = stack else {
            return Ok((scheme, Matrices::One(matrix(codes, scales)?)));
        };
        let matrices = (0..count).map(|index| matrix(codes.select(0, index)?, scales.select(0, index)?));
        Ok((scheme, Matrices::Stacked(matrices.collect::<Result<_>>()?)))
    }

    fn table_part(&mut self, scale: Tensor) -> Result<Matrices> {
        let codes = self.need("")?;
        let &[rows, columns] = codes.shape() else { return Err(self.misfit("codes", &codes)) };
        self.rest.remove(&part_name(self.name, TABLE_SCALE));
        self.taken.push((TABLE_SCALE, scale.clone()));
        let packed = Packed::new(codes, as_matrix(scale)?);
        Ok(Matrices::One(
            Decoder::new(self.name, Code::E4M3, [rows, columns], [rows, columns], packed)?.into(),
        ))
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
        let scale_dtype = scales.dtype();
        let global_scale = (scale_dtype == DType::F8E4M3).then(|| self.need("_global_scale")).transpose()?;
        let packed =
            Packed { codes, scales, zero_points, global_scale: global_scale.map(GlobalScale::Divisor) };
        let mut decoder = Decoder::new(self.name, code, shape, [1, group.unwrap_or(shape[1])], packed)?;
        decoder.stored_shape = stored_shape;
        decoder.group_index = self.group_index("_g_idx", shape[1])?;
        let codec = match (code, scale_dtype, group) {
            _ if decoder.group_index.is_some() => None,
            (Code::Int4, ..) => Some(self.int4(group, asymmetric)),
            (Code::E2M1, DType::F8E4M3, Some(NV_GROUP)) => Some(self.nvfp4()),
            (Code::E2M1, DType::U8, Some(MX_GROUP)) => Some(Codec::Mxfp4 { exponent: Exponent::Nearest }),
            _ => None,
        };
        let scheme = codec.map(|codec| Scheme::new(codec, Container::CompressedTensors));
        Ok((scheme, Matrices::One(decoder.into())))
    }

    fn nibbles(&mut self) -> Result<(Option<Scheme>, Matrices)> {
        let (codes, scales) = (self.need("")?, self.need("_scale")?);
        let &[rows, bytes] = codes.shape() else { return Err(self.misfit("codes", &codes)) };
        ensure!(
            scales.dtype() == DType::F8E4M3,
            "{}: of ModelOpt's 4-bit forms, zoo reads only NVFP4", self.name; "{PLAIN_WAY_OUT}"
        );
        let global_scale = Some(GlobalScale::Factor(self.need("_scale_2")?));
        let packed = Packed { global_scale, ..Packed::new(codes, scales) };
        let decoder = Decoder::new(self.name, Code::E2M1, [rows, bytes * 2], [1, NV_GROUP], packed)?;
        Ok((Some(Scheme::new(self.nvfp4(), Container::Modelopt)), Matrices::One(decoder.into())))
    }

    fn microscaled(&mut self) -> Result<(Option<Scheme>, Matrices)> {
        let [usual, other] = BLOCK_SCALES;
        let (codes, scales) = (self.need("")?, self.take(usual).map_or_else(|| self.need(other), Ok)?);
        let &[rows, bytes] = codes.shape() else { return Err(self.misfit("codes", &codes)) };
        let scheme = Scheme::new(Codec::Mxfp4 { exponent: Exponent::Covering }, Container::Fp8);
        let scheme = matches!(scales.dtype(), DType::U8 | DType::F8E8M0).then_some(scheme);
        let packed = Packed::new(codes, scales);
        let decoder = Decoder::new(self.name, Code::E2M1, [rows, bytes * 2], [1, MX_GROUP], packed)?;
        Ok((scheme, Matrices::One(decoder.into())))
    }

    fn transposed(&mut self) -> Result<(Option<Scheme>, Matrices)> {
        let (codes, zeros, scales) = (self.need(".qweight")?, self.need(".qzeros")?, self.need(".scales")?);
        let container = self.declared.container;
        let &[groups @ (1..), rows] = scales.shape() else { return Err(self.misfit("scales", &scales)) };
        let (&[_, words], DType::I32) = (zeros.shape(), zeros.dtype()) else {
            return Err(self.misfit("zero points", &zeros));
        };
        let (code, per_word) = if rows == words * 8 { (Code::Int4, 8) } else { (Code::PackedInt8, 4) };
        ensure!(
            rows == words * per_word && (code == Code::Int4 || container != Container::Awq),
            "{}: its zero points are {zeros:?} for {rows} rows, but zoo reads only AWQ of 4 bits and GPTQ of 4 or 8",
            self.name
        );
        let columns = match (container, codes.shape(), codes.dtype()) {
            (Container::Awq, &[columns, across], DType::I32) if across == words && columns % 8 == 0 => {
                columns
            }
            (Container::Gptq | Container::GptqV2, &[down, _], DType::I32) => down * per_word,
            _ => return Err(self.misfit("codes", &codes)),
        };
        let group = self.group(columns, groups);
        let packed = repack::read(container, code, [codes, zeros, scales])?;
        let mut decoder =
            Decoder::new(self.name, code, [rows, columns], [1, group.unwrap_or(columns)], packed)?;
        decoder.group_index = self.group_index(".g_idx", columns)?;
        let is_writable = code == Code::Int4 && self.declared.has_plain_groups;
        // No training was fitted to a grid here, so a changed weight gets the best one.
        let int4 = Int4 { group, method: Method::Mse, asymmetric: self.declared.asymmetric };
        let scheme = is_writable.then(|| Scheme::new(Codec::Int4(int4), container));
        Ok((scheme, Matrices::One(decoder.into())))
    }

    fn uncompressed(&mut self, code: Code) -> Result<Matrices> {
        let (floats, scales) = (self.need("")?, self.need("_scale")?);
        let &[rows, columns] = floats.shape() else { return Err(self.misfit("values", &floats)) };
        let block = self.strategy([rows, columns], scales.shape()).block_of([rows, columns]);
        let zero_points = self.take("_zero_point").filter(|_| matches!(code, Code::Int4 | Code::Int8));
        let global_scale = self.take("_global_scale").map(GlobalScale::Divisor);
        let packed = Packed { codes: floats, scales, zero_points, global_scale }.try_map(as_matrix)?;
        let mut decoder = Decoder::new(self.name, code, [rows, columns], block, packed)?;
        decoder.group_index = self.group_index("_g_idx", columns)?;
        Ok(Matrices::One(decoder.into()))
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
            let packed = Packed::new(codes, scales.select(0, expert)?);
            Decoder::new(self.name, Code::E2M1, [rows, groups * MX_GROUP], [1, MX_GROUP], packed)
                .map(Arc::new)
        };
        let scheme = Scheme::new(Codec::Mxfp4 { exponent: Exponent::Covering }, Container::Blocks);
        Ok((Some(scheme), Matrices::Transposed((0..experts).map(matrix).collect::<Result<_>>()?)))
    }
}

/// A number, or a vector with one for each row, as a column.
fn as_matrix(part: Tensor) -> Result<Tensor> {
    if part.shape().len() < 2 { part.reshape(vec![part.elements(), 1]) } else { Ok(part) }
}
