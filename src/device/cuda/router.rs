//! Chooses experts on the GPU, which would otherwise stand idle while the host did.

use super::Cuda;
use super::compiler::KernelFile;
use super::kernel::{LaunchShape, Tail};
use crate::device::{Groups, Matrix, Router};
use crate::error::Result;

impl Cuda {
    pub(super) fn route(&self, logits: &Matrix, router: &Router) -> Result<(Vec<u32>, Vec<f32>)> {
        let Groups { count, kept, best } = router.groups.unwrap_or(Groups { count: 0, kept: 0, best: 0 });
        let pairs = logits.rows * router.top_k;
        // The experts and then their weights, for one download.
        let results = self.gpu.driver.allocate(2 * 4 * pairs)?;
        self.module(KernelFile::ROUTER, [])?.launch(
            "choose_experts",
            LaunchShape {
                blocks: [logits.rows, 1],
                threads: 32,
                shared_bytes: 4 * (3 * router.experts + count),
            },
            &[
                logits,
                &router.experts,
                &(router.score as usize),
                &self.optional_floats(router.bias.as_ref())?,
                &count,
                &kept,
                &best,
                &router.top_k,
                &router.normalise,
                &router.scale,
                &results,
                &Tail(&results, 4 * pairs),
            ],
        )?;
        let mut chosen = vec![0u32; 2 * pairs];
        self.gpu.transfers.download_slice(&results, &mut chosen)?;
        let weights = bytemuck::cast_vec(chosen.split_off(pairs));
        Ok((chosen, weights))
    }
}
