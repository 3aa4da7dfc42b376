//! Mamba-2: a convolution, a scan over the tokens, and a gated norm.

use super::Cuda;
use super::compiler::KernelFile;
use super::kernel::LaunchShape;
use crate::device::{Matrix, StateSizes, StateSpace};
use crate::error::Result;

impl Cuda {
    pub(super) fn scan(&self, x: &Matrix, space: &StateSpace, length: usize) -> Result<Matrix> {
        let StateSizes { heads, head_size, groups, state_size } = space.sizes;
        let (inner, columns) = (space.sizes.inner(), space.sizes.convolved());
        let module = self.module(KernelFile::STATE_SPACE, [("STATE_SIZE", state_size)])?;
        let floats = |columns: usize| self.gpu.driver.allocate(4 * x.rows * columns);

        let (taps, bias) = (self.floats(&space.taps)?, self.optional_floats(space.taps_bias.as_ref())?);
        let (convolved, width) = (floats(columns)?, space.taps.elements() / columns);
        module.launch(
            "convolve",
            LaunchShape::covering(x.rows * columns),
            &[x, &convolved, &x.rows, &x.columns, &inner, &columns, &taps, &bias, &width, &length],
        )?;

        // A block has 16 columns of a head's state, and room for 32 of the kernel's `Token`s.
        let blocks = [x.rows / length * heads, head_size.div_ceil(16)];
        let shared_bytes = 32 * 4 * (2 * state_size.next_multiple_of(8) + 18);
        let y = floats(inner)?;
        module.launch(
            "scan",
            LaunchShape { blocks, threads: 128, shared_bytes },
            &[
                x,
                &convolved,
                &y,
                &x.columns,
                &heads,
                &head_size,
                &groups,
                &length,
                &self.floats(&space.a_log)?,
                &self.floats(&space.dt_bias)?,
                &self.floats(&space.skip)?,
                &space.least_step,
            ],
        )?;

        let (out, scale) = (self.matrix(x.rows, inner)?, self.optional_floats(space.norm_scale.as_ref())?);
        module.launch(
            "gated_norm",
            LaunchShape::of([x.rows * groups, 1], 128),
            &[
                x,
                &y,
                &out,
                &x.columns,
                &groups,
                &(inner / groups),
                &scale,
                &space.norm_before_gate,
                &space.epsilon,
            ],
        )?;
        Ok(out)
    }
}
