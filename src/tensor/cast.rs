//! Conversions between float types, through f32.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{DType, Region, Scratch, Tensor, vectorized};
use crate::error::{Result, bail, ensure};

/// Elements converted at a time, so that the f32 values stay in the cache.
const BATCH: usize = 4096;

impl Tensor {
    /// The elements of `region` of a float tensor, as f32.
    pub fn read_f32(&self, region: &Region, out: &mut [f32]) -> Result<()> {
        if self.dtype() == DType::F32 {
            return self.fill(region, bytemuck::cast_slice_mut(out));
        }
        let mut bytes = Scratch::new(out.len() * self.dtype().size());
        self.fill(region, &mut bytes)?;
        to_f32(self.dtype(), &bytes, out)
    }

    /// All of a small float tensor, as f32.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.elements()];
        self.read_f32(&Region::whole(self.shape()), &mut values)?;
        Ok(values)
    }

    /// The values in another float type, rounded to nearest even. Reading one that overflows fails.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() { Ok(self.clone()) } else { self.map(dtype, |_| {}) }
    }

    /// The values after `change`, which sees them as f32 in batches of any length.
    pub fn map(&self, dtype: DType, change: impl Fn(&mut [f32]) + Send + Sync + 'static) -> Result<Self> {
        ensure!(self.dtype().is_float() && dtype.is_float(), "cannot convert {} to {dtype}", self.dtype());
        let input = self.clone();
        Ok(Self::computed(dtype, self.shape().to_vec(), vec![self.clone()], move |region, out| {
            let size = input.dtype().size();
            let mut bytes = Scratch::new(region.elements() * size);
            input.fill(region, &mut bytes)?;
            let mut values = [0.0; BATCH];
            for (from, to) in bytes.chunks(BATCH * size).zip(out.chunks_mut(BATCH * dtype.size())) {
                let values = &mut values[..from.len() / size];
                to_f32(input.dtype(), from, values)?;
                change(values);
                from_f32(dtype, values, to)?;
            }
            Ok(())
        }))
    }
}

/// Widens little-endian floats, which need not be aligned.
pub fn to_f32(dtype: DType, bytes: &[u8], out: &mut [f32]) -> Result<()> {
    vectorized(
        #[inline(always)]
        move || {
            match dtype {
                DType::BF16 => {
                    for (value, bits) in out.iter_mut().zip(bytes.as_chunks().0) {
                        *value = f32::from_bits(u32::from(u16::from_le_bytes(*bits)) << 16);
                    }
                }
                DType::F16 => {
                    let mut halves = Scratch::<f16>::new(out.len());
                    bytemuck::cast_slice_mut(&mut halves).copy_from_slice(bytes);
                    halves.convert_to_f32_slice(out);
                }
                DType::F32 => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
                DType::F64 => {
                    for (value, bits) in out.iter_mut().zip(bytes.as_chunks().0) {
                        *value = f64::from_le_bytes(*bits) as f32;
                    }
                }
                _ => bail!("expected floats, found {dtype}"),
            }
            Ok(())
        },
    )
}

/// Rounds to nearest even and stores little-endian. A finite value too large for float16 fails.
pub fn from_f32(dtype: DType, values: &[f32], out: &mut [u8]) -> Result<()> {
    vectorized(
        #[inline(always)]
        move || {
            match dtype {
                DType::BF16 => {
                    for (bytes, value) in out.as_chunks_mut().0.iter_mut().zip(values) {
                        let bits = value.to_bits();
                        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
                        *bytes = ((if value.is_nan() { bits | 0x40_0000 } else { rounded } >> 16) as u16)
                            .to_le_bytes();
                    }
                }
                DType::F16 => {
                    let overflows = |value: &f32| value.abs() >= 65520.0 && value.is_finite();
                    ensure!(
                        !values.iter().fold(false, |any, value| any | overflows(value)),
                        "a value is too large for float16"; "use bfloat16 or float32"
                    );
                    let mut halves = Scratch::<f16>::new(values.len());
                    halves.convert_from_f32_slice(values);
                    out.copy_from_slice(bytemuck::cast_slice(&halves));
                }
                DType::F32 => out.copy_from_slice(bytemuck::cast_slice(values)),
                DType::F64 => {
                    for (bytes, value) in out.as_chunks_mut().0.iter_mut().zip(values) {
                        *bytes = f64::from(*value).to_le_bytes();
                    }
                }
                _ => bail!("cannot store floats as {dtype}"),
            }
            Ok(())
        },
    )
}
