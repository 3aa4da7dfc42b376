//! FP8 by block, by channel or by tensor.

use std::sync::Arc;

use super::{Encoding, packed, read_bands, store_scales};
use crate::device::cuda::Fp8Scale;
use crate::error::{AddContext, Error, Result};
use crate::quant::input::not_finite;
use crate::quant::kernels::{Float, e4m3, power_of_two, widely_vectorized};
use crate::quant::{Fp8, Packed, SharedAmax};
use crate::tensor::{DType, Joint, JointOutput, Scratch, Tensor};

/// A channel is a block of one row.
pub(super) fn encode_blocks<T: Float>(fp8: Fp8, name: String, weight: Tensor, encoding: Encoding) -> Packed {
    let (rows, columns) = (weight.shape()[0], weight.shape()[1]);
    let [height, width] = fp8.strategy.block_of([rows, columns]);
    let block = [height.min(rows), width.min(columns)];
    let grid = vec![rows.div_ceil(height), columns.div_ceil(width)];
    let outputs = vec![
        JointOutput { dtype: DType::F8E4M3, shape: vec![rows, columns], band_rows: block[0] },
        JointOutput { dtype: fp8.scale_dtype, shape: grid, band_rows: 1 },
    ];
    packed(&Joint::tensors(vec![weight.clone()], outputs, move |bands, outs| {
        let weights = read_bands::<T>(&weight, bands, block[0])?;
        let mut scales = vec![0.0; outs[1].len() / fp8.scale_dtype.size()];
        let rule = if fp8.power_of_two { Fp8Scale::PowerOfTwo } else { Fp8Scale::Amax };
        let finite = match &encoding.gpu {
            Some(gpu) => {
                gpu.fp8(T::DTYPE, bytemuck::cast_slice(&weights), columns, block, rule, outs[0], &mut scales)?
            }
            None => widely_vectorized(
                #[inline(always)]
                || e4m3::encode_blocks(fp8, &weights, columns, block, outs[0], &mut scales),
            ),
        };
        if !finite {
            return Err(not_finite(&name));
        }
        store_scales(fp8.scale_dtype, &scales, outs[1]).context(&name)
    }))
}

pub(super) fn encode_tensor<T: Float>(
    fp8: Fp8,
    name: String,
    weight: Tensor,
    encoding: Encoding,
) -> Result<Packed> {
    let amax = match &encoding.shared {
        Some(shared) => shared.clone(),
        None => Arc::new(SharedAmax::new([(name.as_str(), &weight)])?),
    };
    let (inputs, shape) = (amax.inputs(), weight.shape().to_vec());
    let scale = move || Ok::<_, Error>(e4m3::scale::<T>(fp8, amax.get()?));
    let stored = scale.clone();
    let scales = Tensor::computed(fp8.scale_dtype, vec![1], inputs.clone(), move |_, out| {
        store_scales(fp8.scale_dtype, &[stored()?], out)
    });
    let codes = Tensor::computed(DType::F8E4M3, shape, inputs, move |region, out| {
        let scale = scale()?;
        let mut weights = Scratch::<T>::new(out.len());
        weight.fill(region, bytemuck::cast_slice_mut(&mut weights))?;
        // slime divides in the weight's own type, which float16 can only do for a scale that it holds.
        let narrow = fp8.scale_dtype == DType::F32 && (T::DTYPE == DType::BF16 || scale >= power_of_two(-14));
        let divisor = if narrow { T::round(scale) } else { scale };
        if let Some(gpu) = &encoding.gpu {
            let (weights, columns) = (bytemuck::cast_slice(&weights), region.shape[1]);
            let rule = Fp8Scale::Given { divisor, rounded: narrow };
            return gpu.fp8(T::DTYPE, weights, columns, [1, columns], rule, out, &mut []).map(drop);
        }
        widely_vectorized(
            #[inline(always)]
            || match narrow {
                true => e4m3::encode_scaled::<T, T>(&weights, divisor, out),
                false => e4m3::encode_scaled::<T, f32>(&weights, divisor, out),
            },
        );
        Ok(())
    });
    Ok(Packed::new(codes, scales))
}
