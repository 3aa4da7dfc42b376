//! One weight's 4-bit grids, for a caller that chooses the codes itself, as GPTQ does.

use std::sync::Arc;

use super::codec::{GlobalScale, NV_GROUP};
use super::decode::Decoder;
use super::encode::{global_scale_of, pack_int4};
use super::kernels::{e2m1, e4m3, nvfp4, pack_nibbles, vectorized};
use super::{Codec, Encoding, Grid, Packed};
use crate::error::{Result, bail};
use crate::tensor::{DType, Tensor};

pub struct Rounding {
    codec: Codec,
    dtype: DType,
    shape: [usize; 2],
    /// NVFP4's, and its value.
    global_scale: Option<(GlobalScale, f32)>,
}

impl Rounding {
    pub fn new(codec: Codec, name: &str, weight: &Tensor, encoding: &Encoding) -> Result<Self> {
        let global_scale = match codec {
            Codec::Int4(_) => None,
            Codec::Nvfp4 { method } => {
                let scale = global_scale_of(method, name, weight, encoding)?;
                let divisor = scale.divisor()?;
                Some((scale, divisor))
            }
            _ => bail!("{codec} has no choice of grids"),
        };
        let shape = [weight.shape()[0], weight.shape()[1]];
        Ok(Self { codec, dtype: weight.dtype(), shape, global_scale })
    }

    /// The columns that share a grid.
    pub fn group(&self) -> usize {
        self.codec.group().unwrap_or(self.shape[1])
    }

    /// For each group of a row, the grid of least squared error, each value's weighed by its `importance`.
    pub fn search(&self, row: &[f32], importance: &[f32], grids: &mut [Grid]) {
        let Some((_, global)) = self.global_scale else {
            let asymmetric = matches!(self.codec, Codec::Int4(int4) if int4.asymmetric);
            let groups = row.chunks(self.group()).zip(importance.chunks(self.group()));
            for (grid, (values, importance)) in grids.iter_mut().zip(groups) {
                *grid = Grid::search(values, importance, asymmetric, self.dtype);
            }
            return;
        };
        let scales = vectorized(
            #[inline(always)]
            || nvfp4::closest(row, importance, global),
        );
        for (grid, code) in grids.iter_mut().zip(scales) {
            *grid = Grid { scale: e4m3::value(code) / global, zero: 0.0 };
        }
    }

    /// The nearest code on a grid, and its value.
    #[inline(always)]
    pub fn round(&self, grid: Grid, value: f32) -> (u8, f32) {
        if self.global_scale.is_some() {
            let code = e2m1::code(value / grid.scale);
            return (code, e2m1::value(code) * grid.scale);
        }
        let code = grid.code(value);
        (code, grid.value(code))
    }

    /// Packs all codes and grids, both row-major, in memory.
    pub fn pack(&self, codes: &[u8], grids: &[Grid]) -> Result<Packed> {
        let [rows, columns] = self.shape;
        match (self.codec, &self.global_scale) {
            (Codec::Int4(int4), _) => pack_int4(int4, self.dtype, self.shape, codes, grids),
            (_, Some((global_scale, global))) => {
                let mut bytes = vec![0; codes.len() / 2];
                pack_nibbles(codes, &mut bytes);
                let scales = grids.iter().map(|grid| e4m3::code(grid.scale * global)).collect();
                let codes = Tensor::from_bytes(DType::U8, vec![rows, columns / 2], bytes)?;
                let scales = Tensor::from_bytes(DType::F8E4M3, vec![rows, columns / NV_GROUP], scales)?;
                Ok(Packed { global_scale: Some(global_scale.clone()), ..Packed::new(codes, scales) })
            }
            (codec, None) => bail!("{codec} has no choice of grids"),
        }
    }

    /// The values that packed codes stand for, in the weight's type.
    pub fn decode(&self, name: &str, packed: &Packed) -> Result<Tensor> {
        let block = [1, self.group()];
        Arc::new(Decoder::new(name, self.codec.code(), self.shape, block, packed.clone())?).values(self.dtype)
    }
}
