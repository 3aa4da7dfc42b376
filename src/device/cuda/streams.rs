//! Several residual streams.

use super::compiler::KernelFile;
use super::kernel::LaunchShape;
use super::{Cuda, memory};
use crate::device::{Matrix, StreamWeights};
use crate::error::Result;

impl Cuda {
    pub(super) fn weigh(&self, x: &Matrix, logits: &Matrix, weights: &StreamWeights) -> Result<Matrix> {
        let (out, count) = (self.matrix(logits.rows, logits.columns)?, weights.count);
        self.module(KernelFile::STREAMS, [])?.launch(
            "stream_weights",
            LaunchShape { blocks: [x.rows, 1], threads: 128, shared_bytes: 4 * count * count },
            &[
                x,
                logits,
                &out,
                &x.columns,
                &logits.columns,
                &count,
                &self.floats(&weights.scales)?,
                &self.floats(&weights.bias)?,
                &weights.under_root,
                &weights.beside_root,
                &weights.epsilon,
                &weights.iterations,
            ],
        )?;
        Ok(out)
    }

    pub(super) fn sum_streams(&self, x: &Matrix, weights: &Matrix) -> Result<Matrix> {
        let out = self.matrix(x.rows, x.columns / weights.columns)?;
        self.module(KernelFile::STREAMS, [])?.launch(
            "read_streams",
            LaunchShape::by_eights(out.rows, out.columns),
            &[x, weights, &out, &out.rows, &weights.columns, &out.columns],
        )?;
        Ok(out)
    }

    pub(super) fn mix_streams(
        &self,
        x: &Matrix,
        change: &Matrix,
        gains: &Matrix,
        mixing: Option<&Matrix>,
    ) -> Result<Matrix> {
        let (out, streams) = (self.matrix(x.rows, x.columns)?, x.rows * gains.columns);
        let mixing = mixing.map(memory).transpose()?;
        self.module(KernelFile::STREAMS, [])?.launch(
            "write_streams",
            LaunchShape::by_eights(streams, change.columns),
            &[x, change, gains, &mixing, &out, &streams, &gains.columns, &change.columns],
        )?;
        Ok(out)
    }
}
