//! compressed-tensors' uncompressed form: floats beside their scales, which each pass rounds anew.

use super::Code;
use super::kernels::row::Row;
use super::kernels::{Float, e2m1, e4m3};

/// Replaces a row's values with the nearest ones of its grids. Each step is rounded to `T`, as in PyTorch.
pub(super) fn round_row<T: Float>(code: Code, row: &Row, values: &mut [f32]) {
    for (run, group) in row.runs {
        let (scale, zero) = (row.scales[*group], row.zeros[*group] as f32);
        for value in &mut values[run.clone()] {
            let steps = T::round(T::round(*value / scale) + zero);
            let rounded = match code {
                // Rounding would hide a NaN, which `verify` must find.
                _ if !value.is_finite() => *value,
                Code::Int4 => steps.clamp(-8.0, 7.0).round_ties_even(),
                Code::Int8 | Code::PackedInt8 => steps.clamp(-128.0, 127.0).round_ties_even(),
                Code::E4M3 => e4m3::value(e4m3::code(steps)),
                Code::E2M1 => e2m1::value(e2m1::code(steps)),
            };
            *value = (rounded - zero) * scale;
        }
    }
}
