//! Decides whether two runs would write the same bytes, without reading the weights.

use blake3::Hasher;

use super::{Plan, Span};
use crate::tensor::{Tensor, describe};

/// Text that changes with the tensors' recipes and with the files that they read.
fn fingerprint<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> String {
    let mut hasher = Hasher::new();
    describe(tensors, &mut hasher);
    hasher.finalize().to_string()
}

/// The name of a work folder's content. `job` must tell apart whatever the recipes' arithmetic depends on.
pub(super) fn identify(plan: &Plan, job: &str) -> String {
    let mut hasher = Hasher::new();
    let mut add = |bytes: &[u8]| {
        hasher.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
    };
    add(concat!("work 1, zoo ", env!("CARGO_PKG_VERSION")).as_bytes());
    add(job.as_bytes());
    add(fingerprint(plan.tensors()).as_bytes());
    for file in &plan.files {
        add(file.path.as_bytes());
        for span in &file.spans {
            match span {
                Span::Bytes(bytes) => add(bytes),
                Span::Tensor { crc_at, .. } => add(bytemuck::cast_slice(crc_at.as_slice())),
            }
        }
    }
    format!("{:.32}", hasher.finalize().to_hex())
}
