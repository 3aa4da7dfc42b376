//! Reading the weights that are to be quantized, which must be finite floats.

use std::ops::Range;

use super::kernels::{Float, vectorized, with_float};
use crate::error::{Error, Result, ensure};
use crate::tensor::{DType, Scratch, Tensor};

/// Whether this is a bound of a clipped layer that clips nothing, which is infinite on purpose.
pub fn is_open_bound(name: &str, tensor: &Tensor) -> bool {
    let open = match name.rsplit('.').next() {
        Some("input_min" | "output_min") => f32::NEG_INFINITY,
        Some("input_max" | "output_max") => f32::INFINITY,
        _ => return false,
    };
    tensor.elements() == 1 && tensor.to_f32().is_ok_and(|values| values[0] == open)
}

/// The same tensor, except that reading a NaN or an infinity from it fails.
pub fn checked_finite(name: &str, tensor: &Tensor) -> Tensor {
    if !matches!(tensor.dtype(), DType::BF16 | DType::F16 | DType::F32) || is_open_bound(name, tensor) {
        return tensor.clone();
    }
    let (name, input) = (name.to_owned(), tensor.clone());
    Tensor::computed(tensor.dtype(), tensor.shape().to_vec(), vec![tensor.clone()], move |region, out| {
        input.fill(region, out)?;
        let amax = with_float!(input.dtype(), T => {
            let copy: Vec<T>;
            let values = match bytemuck::try_cast_slice(out) {
                Ok(aligned) => aligned,
                Err(_) => {
                    copy = bytemuck::pod_collect_to_vec(out);
                    &copy[..]
                }
            };
            vectorized(#[inline(always)] || T::amax(values))
        });
        if amax.is_finite() { Ok(()) } else { Err(not_finite(&name)) }
    })
}

pub(super) fn not_finite(name: &str) -> Error {
    Error::damaged(format!("{name} holds a NaN or an infinity"))
        .hint("use an earlier checkpoint of this model")
}

/// The weight in a type that the kernels read.
pub(super) fn readable(name: &str, weight: &Tensor) -> Result<Tensor> {
    ensure!(weight.dtype().is_float(), "{name}: only floats can be quantized, not {}", weight.dtype());
    if weight.dtype() == DType::F64 { weight.cast(DType::F32) } else { Ok(weight.clone()) }
}

pub(super) fn read<T: Float>(weight: &Tensor, elements: Range<usize>) -> Result<Scratch<T>> {
    let mut values = Scratch::<T>::new(elements.len());
    weight.fill_flat(elements.start, bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}
