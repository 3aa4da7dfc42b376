//! MXFP4, for experts stacked as `[experts, in, out]`.

use super::read_bands;
use crate::error::Result;
use crate::quant::Packed;
use crate::quant::input::not_finite;
use crate::quant::kernels::{Float, e2m1, vectorized};
use crate::quant::scheme::MX_GROUP;
use crate::tensor::{DType, Joint, JointOutput, Tensor};

pub(super) fn encode<T: Float>(name: String, weight: &Tensor) -> Result<Packed> {
    let (experts, columns, rows) = (weight.shape()[0], weight.shape()[1], weight.shape()[2]);
    let groups = columns / MX_GROUP;
    let weight = weight.permute(&[0, 2, 1])?.reshape(vec![experts * rows, columns])?;
    // The rows are columns of the source: a band must be wide to be read at any speed.
    let band_rows = (1..=rows.min(512)).rfind(|&len| rows.is_multiple_of(len)).unwrap_or(1);
    let output = |len| JointOutput { dtype: DType::U8, shape: vec![experts * rows, len], band_rows };
    let outputs = vec![output(columns / 2), output(groups)];
    let outputs = Joint::tensors(vec![weight.clone()], outputs, move |bands, outs| {
        let weights = read_bands::<T>(&weight, bands, band_rows)?;
        let (codes, scales) = outs.split_at_mut(1);
        let finite = vectorized(
            #[inline(always)]
            || e2m1::encode(&weights, codes[0], scales[0]),
        );
        if finite { Ok(()) } else { Err(not_finite(&name)) }
    });
    Ok(Packed {
        codes: outputs[0].reshape(vec![experts, rows, groups, MX_GROUP / 2])?,
        scales: outputs[1].reshape(vec![experts, rows, groups])?,
        zero_points: None,
    })
}
