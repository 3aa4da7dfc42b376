//! Making and applying [deltas](crate::format::delta).
//!
//! A delta's size is not known before the weights are read, and a wrong one must be refused before anything
//! is written. So unlike other steps these two read the model first, each tensor from start to end, and keep
//! what they found in scratch files. The output is then planned as any other.

mod apply;
mod make;
mod patcher;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub use self::apply::Chain;
pub use self::make::{check_alike, make};
use crate::engine::Spill;
use crate::error::Result;
use crate::tensor::Tensor;

/// Two tiles stay in a core's cache while they are compared, summed and compressed.
const TILE: usize = 512 << 10;
/// The level at which slime compresses.
const ZSTD_LEVEL: i32 = 1;

/// The bytes of a tensor's tiles. Quantized and transposed ones are slow to compute in small pieces.
fn tile_bytes(tensor: &Tensor) -> usize {
    let bands = tensor.joint().map_or(0, |(joint, output)| 4 * joint.byte_range(output, 0..1).len());
    TILE.max(tensor.tile_bytes()).max(bands).next_multiple_of(8)
}

fn tiles(bytes: usize, tile: usize) -> impl Iterator<Item = Range<usize>> {
    (0..bytes).step_by(tile).map(move |start| start..bytes.min(start + tile))
}

/// Makes `old` the XOR of the two.
fn xor(old: &mut [u8], new: &[u8]) {
    old.iter_mut().zip(new).for_each(|(old, new)| *old ^= new);
}

/// Several scratch files, since the threads that write one file wait for each other.
struct Spills(Vec<Arc<Spill>>);

impl Spills {
    fn new(folder: &Path) -> Result<Self> {
        let files = (0..rayon::current_num_threads().min(32)).map(|_| Spill::new(folder).map(Arc::new));
        files.collect::<Result<_>>().map(Self)
    }

    fn of(&self, tensor: usize) -> &Arc<Spill> {
        // Tensors of one size lie a layer apart, and are worked on at the same time.
        &self.0[crc32fast::hash(&tensor.to_le_bytes()) as usize % self.0.len()]
    }
}
