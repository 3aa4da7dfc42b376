//! Decides whether two runs would write the same bytes, without reading the weights.

use blake3::Hasher;

use super::{Plan, Span};
use crate::tensor::describe;

/// A hash of the plan and of its sources' versions. A plan does not show arithmetic, such as an adapter's
/// scale, so `job` must hold the options that decide it.
pub(super) fn identify(plan: &Plan, job: &str) -> String {
    let mut recipes = Hasher::new();
    describe(plan.tensors(), &mut recipes);
    let mut hasher = Hasher::new();
    let mut add = |bytes: &[u8]| {
        hasher.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
    };
    add(concat!("work 1, zoo ", env!("CARGO_PKG_VERSION")).as_bytes());
    add(job.as_bytes());
    add(recipes.finalize().to_hex().as_bytes());
    for file in &plan.files {
        add(file.path.as_bytes());
        for span in &file.spans {
            match span {
                Span::Bytes(bytes) => add(bytes),
                Span::Packed(packed) => add(&packed.compressed),
                Span::Gap(length) => add(&length.to_le_bytes()),
                Span::Tensor { crc_at, .. } => add(bytemuck::cast_slice(crc_at.as_slice())),
            }
        }
    }
    format!("{:.32}", hasher.finalize().to_hex())
}
