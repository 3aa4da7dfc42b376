//! The codecs whose rows are encoded one by one, with no zero points: INT8, MXFP4, MXFP8 and NVFP4.

use std::sync::Arc;

use super::{Encoding, packed, read_bands, store_scales};
use crate::error::{Result, ensure};
use crate::quant::codec::{GlobalScale, MX_GROUP, NV_GROUP};
use crate::quant::importance::Importance;
use crate::quant::input::not_finite;
use crate::quant::kernels::{Float, e2m1, e4m3, int8, mx, nvfp4, widely_vectorized, with_float};
use crate::quant::{Exponent, Method, Packed, SharedAmax};
use crate::tensor::{DType, Joint, JointOutput, Tensor};

/// How far a weight may lie beyond the reach of a global scale that it keeps. It is then clipped.
const OUTGROWN: f32 = 1.25;

/// `outputs` has the type and the columns of the codes, then of the scales. `encode` fills both
/// from whole rows, and returns whether every weight was finite.
fn by_rows<T: Float>(
    name: String,
    weight: Tensor,
    encoding: &Encoding,
    outputs: [(DType, usize); 2],
    encode: impl Fn(&[T], &mut [u8], &mut [u8]) -> Result<bool> + Send + Sync + 'static,
) -> Packed {
    let (rows, band_rows) = (weight.shape()[0], encoding.band_rows.unwrap_or(1));
    let outputs =
        outputs.map(|(dtype, columns)| JointOutput { dtype, shape: vec![rows, columns], band_rows });
    packed(&Joint::tensors(vec![weight.clone()], outputs.into(), move |bands, outs| {
        let weights = read_bands::<T>(&weight, bands, band_rows)?;
        let (codes, scales) = outs.split_at_mut(1);
        if encode(&weights, codes[0], scales[0])? { Ok(()) } else { Err(not_finite(&name)) }
    }))
}

pub(super) fn int8<T: Float>(name: String, weight: Tensor, encoding: &Encoding) -> Packed {
    let columns = weight.shape()[1];
    let outputs = [(DType::I8, columns), (T::DTYPE, 1)];
    by_rows::<T>(name, weight, encoding, outputs, move |weights, codes, stored| {
        let mut scales = vec![0.0; weights.len() / columns];
        let finite = widely_vectorized(
            #[inline(always)]
            || int8::encode(weights, columns, codes, &mut scales),
        );
        if finite {
            store_scales(T::DTYPE, &scales, stored)?;
        }
        Ok(finite)
    })
}

pub(super) fn mxfp8<T: Float>(name: String, weight: Tensor, encoding: &Encoding) -> Packed {
    let columns = weight.shape()[1];
    let outputs = [(DType::F8E4M3, columns), (DType::U8, columns / MX_GROUP)];
    by_rows::<T>(name, weight, encoding, outputs, move |weights, codes, scales| {
        Ok(widely_vectorized(
            #[inline(always)]
            || mx::encode_fp8(weights, columns, codes, scales),
        ))
    })
}

pub(super) fn mxfp4<T: Float>(rule: Exponent, name: String, weight: Tensor, encoding: &Encoding) -> Packed {
    let columns = weight.shape()[1];
    let outputs = [(DType::U8, columns / 2), (DType::U8, columns / MX_GROUP)];
    by_rows::<T>(name, weight, encoding, outputs, move |weights, codes, scales| {
        Ok(widely_vectorized(
            #[inline(always)]
            || mx::encode_fp4(rule, weights, columns, codes, scales),
        ))
    })
}

pub(super) fn nvfp4<T: Float>(
    method: Method,
    name: String,
    weight: Tensor,
    encoding: &Encoding,
) -> Result<Packed> {
    let columns = weight.shape()[1];
    let global_scale = global_scale_of(method, &name, &weight, encoding)?;
    let (global, subject) = (global_scale.clone(), name.clone());
    let importance = Importance::of(&weight, method);
    let outputs = [(DType::U8, columns / 2), (DType::F8E4M3, columns / NV_GROUP)];
    let packed = by_rows::<T>(name, weight, encoding, outputs, move |weights, codes, scales| {
        let (global, importance) = (global.divisor()?, importance.get::<T>()?);
        let amax = widely_vectorized(
            #[inline(always)]
            || nvfp4::encode(weights, columns, global, importance, codes, scales),
        );
        ensure!(
            !amax.is_finite() || amax * global <= OUTGROWN * e2m1::LARGEST * e4m3::LARGEST,
            "{subject} has outgrown its global scale, which it shares with the weights that engines fuse it with";
            "run `zoo dequantize` on the model first"
        );
        Ok(amax.is_finite())
    });
    Ok(Packed { global_scale: Some(global_scale), ..packed })
}

/// NVFP4's scale of a whole weight: the one that it is to keep, or else one from its largest magnitude.
pub fn global_scale_of(
    method: Method,
    name: &str,
    weight: &Tensor,
    encoding: &Encoding,
) -> Result<GlobalScale> {
    if let Some(kept) = &encoding.global_scale {
        return Ok(kept.clone());
    }
    let amax = match &encoding.shared {
        Some(shared) => shared.clone(),
        None => Arc::new(SharedAmax::new([(name, weight)])?),
    };
    let top = if matches!(method, Method::Mse | Method::Gptq) { nvfp4::SEARCHED_TOP } else { e4m3::LARGEST };
    let dtype = weight.dtype();
    Ok(GlobalScale::Divisor(Tensor::computed(DType::F32, vec![1], amax.inputs(), move |_, out| {
        let scale = with_float!(dtype, T => nvfp4::global_scale::<T>(amax.get()?, top));
        out.copy_from_slice(&scale.to_le_bytes());
        Ok(())
    })))
}
