//! Codes and scales to values, lazily, multiplying in f32.

use std::ops::Range;
use std::sync::Arc;

use super::kernels::row::{Row, Run};
use super::kernels::{e4m3, power_of_two, unpack_nibbles, vectorized, with_float};
use super::{Code, Packed, simulated};
use crate::error::{AddContext, Error, Result, ensure};
use crate::tensor::{DType, Region, Scratch, Tensor, from_f32};

/// One quantized matrix.
#[derive(Clone, Debug)]
pub(super) struct Decoder {
    pub name: String,
    pub code: Code,
    pub shape: [usize; 2],
    /// The rows and columns that share a scale.
    pub block: [usize; 2],
    /// Every part is a matrix. The codes are floats in the uncompressed form.
    pub packed: Packed,
    /// Each column's group, where groups are not runs of columns.
    pub group_index: Option<Tensor>,
    /// The shape as the checkpoint states it, which is checked when the first row is read.
    pub stored_shape: Option<Tensor>,
}

impl Decoder {
    /// Checks that the parts fit the shape.
    pub fn new(name: &str, code: Code, shape: [usize; 2], block: [usize; 2], packed: Packed) -> Result<Self> {
        let ([rows, columns], Packed { codes, scales, zero_points, global_scale }) = (shape, &packed);
        let is_simulated = codes.dtype().is_float();
        let expect = |part: &str, tensor: &Tensor, fits: bool, shape: [usize; 2]| {
            if fits && tensor.shape() == shape {
                return Ok(());
            }
            let block = format!("blocks of {} x {}", block[0], block[1]);
            let found =
                format!("its {part} are {tensor:?}, but {rows} x {columns} values in {block} need {shape:?}");
            Err(Error::damaged(found).context(name).hint("check quantization_config in config.json"))
        };
        ensure!(!shape.contains(&0) && !block.contains(&0), "{name} is quantized but empty");
        let per_word = if is_simulated { 1 } else { code.per_byte() * codes.dtype().size() };
        expect("codes", codes, true, [rows, columns.div_ceil(per_word)])?;
        let blocks = [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
        let known =
            scales.dtype().is_float() || matches!(scales.dtype(), DType::U8 | DType::F8E8M0 | DType::F8E4M3);
        expect("scales", scales, known, blocks)?;
        if let Some(zeros) = zero_points {
            let (dtype, per_word) = if code == Code::Int8 || is_simulated {
                (DType::I8, 1)
            } else {
                (DType::I32, 4 * code.per_byte())
            };
            expect("zero points", zeros, zeros.dtype() == dtype, [blocks[0].div_ceil(per_word), blocks[1]])?;
        }
        if let Some(global) = global_scale.as_ref().map(|scale| scale.tensor())
            && (global.elements() != 1 || !global.dtype().is_float())
        {
            return Err(Error::damaged(format!("{name}: {global:?} cannot be its global scale")));
        }
        Ok(Self { name: name.to_owned(), code, shape, block, packed, group_index: None, stored_shape: None })
    }

    /// Whether it holds floats, which are rounded as they are read.
    pub fn is_simulated(&self) -> bool {
        self.packed.codes.dtype().is_float()
    }

    /// How its zero points are stored.
    pub fn zero_code(&self) -> Code {
        if self.is_simulated() { Code::Int8 } else { self.code }
    }

    pub fn values(self: &Arc<Self>, dtype: DType) -> Result<Tensor> {
        ensure!(dtype.is_float(), "{}: cannot be dequantized to {dtype}", self.name);
        let Packed { codes, scales, zero_points, global_scale } = self.packed.clone();
        let global_scale = global_scale.map(|scale| scale.tensor().clone());
        let optional = [zero_points, global_scale, self.group_index.clone(), self.stored_shape.clone()];
        let (inputs, this) =
            ([codes, scales].into_iter().chain(optional.into_iter().flatten()), self.clone());
        Ok(Tensor::computed(dtype, self.shape.into(), inputs.collect(), move |region, out| {
            this.fill(dtype, region, out).context(&this.name)
        }))
    }

    fn bands(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start / self.block[0]..rows.end.div_ceil(self.block[0])
    }

    /// The columns of scales that some columns use, and the runs of those that use one, all from 0.
    fn runs(&self, columns: Range<usize>) -> Result<(Range<usize>, Vec<Run>)> {
        let Some(index) = &self.group_index else {
            let width = self.block[1];
            let groups = columns.start / width..columns.end.div_ceil(width);
            let at = |group: usize| (group * width).clamp(columns.start, columns.end) - columns.start;
            let runs = groups.clone().map(|group| (at(group)..at(group + 1), group - groups.start)).collect();
            return Ok((groups, runs));
        };
        let (groups, mut index_of) = (self.packed.scales.shape()[1], Scratch::<u32>::new(columns.len()));
        index.fill_flat(columns.start, bytemuck::cast_slice_mut(&mut index_of))?;
        if index_of.iter().any(|&group| group as usize >= groups) {
            return Err(Error::damaged("its g_idx names a group that has no scale"));
        }
        let mut end = 0;
        let runs = index_of.chunk_by(|a, b| a == b).map(|run| {
            end += run.len();
            (end - run.len()..end, run[0] as usize)
        });
        Ok((0..groups, runs.collect()))
    }

    fn read_scales(&self, bands: Range<usize>, groups: Range<usize>) -> Result<Scratch<f32>> {
        let (region, stored) = (Region::from_ranges([bands, groups]), &self.packed.scales);
        let mut scales = Scratch::<f32>::new(region.elements());
        if stored.dtype().is_float() {
            stored.read_f32(&region, &mut scales)?;
        } else {
            let mut bytes = Scratch::<u8>::new(region.elements());
            stored.fill(&region, &mut bytes)?;
            for (scale, &byte) in scales.iter_mut().zip(&*bytes) {
                *scale = match (stored.dtype(), byte) {
                    (DType::F8E4M3, 0x7f | 0xff) => f32::NAN,
                    (DType::F8E4M3, _) => e4m3::value(byte),
                    (_, 0) => f32::MIN_POSITIVE / 2.0,
                    _ => power_of_two(i32::from(byte) - 127),
                };
            }
        }
        if let Some(global) = &self.packed.global_scale {
            global.apply(&mut scales)?;
        }
        if !scales.iter().fold(true, |finite, scale| finite & scale.is_finite()) {
            return Err(Error::damaged("a scale is a NaN or an infinity"));
        }
        Ok(scales)
    }

    /// What is taken from each group's integer codes: the zero point and the offset of storage.
    fn read_zeros(&self, bands: Range<usize>, groups: Range<usize>) -> Result<Scratch<i32>> {
        let mut zeros = Scratch::<i32>::new(bands.len() * groups.len());
        let Some(stored) = &self.packed.zero_points else {
            zeros.fill(match self.zero_code() {
                Code::Int4 => 8,
                Code::PackedInt8 => 128,
                _ => 0,
            });
            return Ok(zeros);
        };
        let size = stored.dtype().size();
        let per_word = size * self.zero_code().per_byte();
        let words = bands.start / per_word..bands.end.div_ceil(per_word);
        let mut bytes = Scratch::<u8>::new(words.len() * groups.len() * size);
        stored.fill(&Region::from_ranges([words.clone(), groups.clone()]), &mut bytes)?;
        for (band, zeros) in bands.zip(zeros.chunks_exact_mut(groups.len())) {
            let (words, place) =
                (&bytes[(band / per_word - words.start) * groups.len() * size..], band % per_word);
            for (zero, word) in zeros.iter_mut().zip(words.chunks_exact(size)) {
                *zero = match self.zero_code() {
                    Code::Int4 => i32::from(word[place / 2] >> (place % 2 * 4) & 15),
                    Code::Int8 => i32::from(word[0] as i8),
                    _ => i32::from(word[place]),
                };
            }
        }
        Ok(zeros)
    }

    fn check_stored_shape(&self) -> Result<()> {
        match self.stored_shape.as_ref().map(read_shape).transpose()? {
            Some(stated) if stated != self.shape => Err(Error::damaged(format!(
                "weight_shape is {stated:?}, but the codes and scales make {:?}",
                self.shape
            ))),
            _ => Ok(()),
        }
    }

    fn fill(&self, dtype: DType, region: &Region, out: &mut [u8]) -> Result<()> {
        if region.start == [0, 0] {
            self.check_stored_shape()?;
        }
        let (rows, columns) = (region.range(0), region.range(1));
        let (bands, (groups, runs)) = (self.bands(&rows), self.runs(columns.clone())?);
        let scales = self.read_scales(bands.clone(), groups.clone())?;
        let zeros = self.read_zeros(bands.clone(), groups.clone())?;
        let row_at = |row: usize| {
            let first = (row / self.block[0] - bands.start) * groups.len();
            Row { runs: &runs, scales: &scales[first..], zeros: &zeros[first..] }
        };
        if self.is_simulated() {
            let Packed { codes: floats, scales, global_scale, .. } = &self.packed;
            let mut values = Scratch::<f32>::new(region.elements());
            floats.read_f32(region, &mut values)?;
            let is_narrow = global_scale.is_none() && scales.dtype() == floats.dtype();
            for (row, values) in rows.zip(values.chunks_exact_mut(columns.len())) {
                with_float!(if is_narrow { floats.dtype() } else { DType::F32 }, T => {
                    simulated::round_row::<T>(self.code, &row_at(row), values)
                });
            }
            return from_f32(dtype, &values, out);
        }

        let size = self.packed.codes.dtype().size();
        let per_word = size * self.code.per_byte();
        let words = columns.start / per_word..columns.end.div_ceil(per_word);
        let mut stored = Scratch::<u8>::new(rows.len() * words.len() * size);
        self.packed.codes.fill(&Region::from_ranges([rows.clone(), words.clone()]), &mut stored)?;

        let (mut nibbles, mut values) =
            (Scratch::<u8>::new(words.len() * per_word), Scratch::new(columns.len()));
        let (nibbles, values) = (&mut *nibbles, &mut *values);
        let is_even = |run: &Range<usize>| (columns.start | run.start | run.end).is_multiple_of(2);
        let in_pairs = dtype == DType::BF16
            && matches!(self.code, Code::Int4 | Code::E4M3 | Code::E2M1)
            && runs.iter().all(|(run, _)| is_even(run));
        let outputs = out.chunks_exact_mut(columns.len() * dtype.size());
        vectorized(
            #[inline(always)]
            || {
                if self.code == Code::E4M3 && e4m3::has_nan(&stored) {
                    return Err(Error::damaged("a code is a NaN"));
                }
                for ((row, mut codes), out) in rows.zip(stored.chunks_exact(words.len() * size)).zip(outputs)
                {
                    let row = row_at(row);
                    if in_pairs {
                        let codes = &codes[columns.start % per_word / self.code.per_byte()..];
                        row.decode_pairs(self.code, codes, out);
                        continue;
                    }
                    if self.code.per_byte() == 2 {
                        unpack_nibbles(codes, nibbles);
                        codes = nibbles;
                    }
                    row.decode(self.code, &codes[columns.start % per_word..], values);
                    from_f32(dtype, values, out)?;
                }
                Ok(())
            },
        )
    }
}

pub(super) fn read_shape(stored: &Tensor) -> Result<[usize; 2]> {
    if stored.shape() != [2] || !matches!(stored.dtype(), DType::I32 | DType::I64) {
        return Err(Error::damaged(format!("{stored:?} cannot be its weight_shape")));
    }
    let bytes = stored.to_bytes()?;
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |number, byte| number << 8 | usize::from(*byte));
    let (rows, columns) = bytes.split_at(bytes.len() / 2);
    Ok([number(rows), number(columns)])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Megatron's shards cut a matrix anywhere, through blocks and through bytes.
    #[test]
    fn any_box_has_the_values_that_the_whole_has() {
        let mut random = fastrand::Rng::with_seed(5);
        let shape @ [rows, columns] = [21usize, 48];
        let cases: [(Code, [usize; 2], DType); 4] = [
            (Code::Int4, [1, 16], DType::I32),
            (Code::PackedInt8, [1, 12], DType::I32),
            (Code::E4M3, [8, 10], DType::F8E4M3),
            (Code::E2M1, [1, 16], DType::U8),
        ];
        for (code, block, storage) in cases {
            let mut noise = |dtype: DType, shape: [usize; 2], bytes: Range<u8>| {
                let bytes = (0..shape[0] * shape[1] * dtype.size()).map(|_| random.u8(bytes.clone()));
                Tensor::from_bytes(dtype, shape.into(), bytes.collect()).unwrap()
            };
            let (per_word, groups) = (code.per_byte() * storage.size(), columns.div_ceil(block[1]));
            let packed = Packed {
                codes: noise(storage, [rows, columns / per_word], 0..0x7f),
                scales: noise(DType::BF16, [rows.div_ceil(block[0]), groups], 0x30..0x40),
                zero_points: (storage == DType::I32)
                    .then(|| noise(storage, [rows.div_ceil(per_word), groups], 0..0xff)),
                global_scale: None,
            };
            let decoder = Arc::new(Decoder::new("weight", code, shape, block, packed).unwrap());
            let whole = decoder.values(DType::F32).unwrap().cast(DType::BF16).unwrap().to_bytes().unwrap();
            let whole = Tensor::from_bytes(DType::BF16, shape.into(), whole).unwrap();
            let lazy = decoder.values(DType::BF16).unwrap();
            for _ in 0..200 {
                let region = Region::from_ranges(shape.map(|len| {
                    let start = random.usize(..len);
                    start..random.usize(start + 1..=len)
                }));
                let bytes = |tensor: &Tensor| tensor.crop(&region).unwrap().to_bytes().unwrap();
                assert_eq!(bytes(&lazy), bytes(&whole), "{code:?} {region}");
            }
        }
    }
}
