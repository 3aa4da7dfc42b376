//! Tables of indices, which Hugging Face stores as I64 and trainers often as I32.

use super::{DType, Scratch, Tensor};
use crate::error::{AddContext, Result, ensure};

impl DType {
    /// Whether PyTorch indexes with it.
    pub fn is_index(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }
}

fn integers(dtype: DType, bytes: &[u8]) -> impl Iterator<Item = i64> {
    bytes.chunks_exact(dtype.size()).map(|bytes| {
        // The last byte has the sign.
        let sign = i64::from(bytes[bytes.len() - 1].cast_signed() >> 7);
        bytes.iter().rfold(sign, |number, byte| number << 8 | i64::from(*byte))
    })
}

impl Tensor {
    /// All of a small table.
    pub fn to_indices(&self) -> Result<Vec<i64>> {
        ensure!(self.dtype().is_index(), "{self:?} holds no indices");
        Ok(integers(self.dtype(), &self.to_bytes()?).collect())
    }

    /// The same indices in the other type. Reading one that does not fit fails.
    pub fn cast_indices(&self, dtype: DType) -> Result<Self> {
        ensure!(self.dtype().is_index() && dtype.is_index(), "cannot convert {} to {dtype}", self.dtype());
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        let input = self.clone();
        Ok(Self::computed(dtype, self.shape().to_vec(), vec![self.clone()], move |region, out| {
            let mut bytes = Scratch::new(region.elements() * input.dtype().size());
            input.fill(region, &mut bytes)?;
            for (index, out) in integers(input.dtype(), &bytes).zip(out.chunks_exact_mut(dtype.size())) {
                if dtype == DType::I32 {
                    i32::try_from(index).ok().with_context(|| format!("{index} does not fit {dtype}"))?;
                }
                out.copy_from_slice(&index.to_le_bytes()[..out.len()]);
            }
            Ok(())
        }))
    }
}
