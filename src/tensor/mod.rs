//! Lazy tensors.
//!
//! A [`Tensor`] is a dtype, a shape and a recipe that can produce any [`Region`] of it. Leaves are
//! byte ranges of a [`ByteSource`]. Layout steps only compose; arithmetic works on the region asked
//! for. Nothing is read until [`Tensor::fill`], and no step holds a whole tensor.

mod cast;
mod chunks;
mod compact;
mod copy;
mod crc;
mod describe;
mod dtype;
mod gather;
mod integers;
mod joint;
mod layout;
mod reader;
mod region;
mod runs;
mod scratch;
mod simd;
mod source;
mod stored;
#[cfg(test)]
mod tests;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod transpose;

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use rayon::prelude::*;

pub use self::cast::{from_f32, to_f32};
use self::compact::Inputs;
pub use self::compact::shared_shape;
pub use self::crc::{CrcChecked, crc_join};
pub use self::describe::describe;
pub use self::dtype::DType;
pub use self::gather::{Factor, Lattice, Step, Strided};
pub use self::joint::{Joint, JointOutput};
pub use self::region::{Region, strides};
pub use self::runs::{BLOCK, LONG_RUN};
pub use self::scratch::Scratch;
#[cfg(test)]
pub use self::simd::on_each_target;
pub use self::simd::{Target, sum_over, vectorized, widely_vectorized, with_target};
pub use self::source::{ByteSource, FileSource};
use crate::context::on_pool;
use crate::error::{Error, Result, ensure};

/// A tile of this size stays in a core's cache between the read and the write.
const CACHED_TILE: usize = 512 << 10;
const LARGEST_TILE: usize = 1 << 31;

/// A tensor that is computed on demand. Clones share the recipe.
#[derive(Clone)]
pub struct Tensor(Arc<Node>);

struct Node {
    dtype: DType,
    shape: Arc<[usize]>,
    tile_bytes: u32,
    inputs: Inputs,
    recipe: Recipe,
}

type Fill = dyn Fn(&Region, &mut [u8]) -> Result<()> + Send + Sync;

enum Recipe {
    Stored {
        source: Arc<dyn ByteSource>,
        offset: u64,
    },
    Slice {
        start: Vec<usize>,
    },
    Reshape,
    /// Input `i` ends at `ends[i]`.
    Concat {
        axis: usize,
        ends: Box<[usize]>,
    },
    /// One lattice for each input.
    Gather(Vec<Lattice>),
    Computed(Box<Fill>),
    Joint(Arc<Joint>, usize),
}

impl Tensor {
    fn new(dtype: DType, shape: Vec<usize>, inputs: Vec<Tensor>, recipe: Recipe) -> Self {
        let tile_bytes = inputs.iter().map(|input| input.0.tile_bytes).max().unwrap_or(CACHED_TILE as u32);
        Self(Arc::new(Node { dtype, shape: shared_shape(&shape), tile_bytes, inputs: inputs.into(), recipe }))
    }

    /// A tensor whose regions `fill` computes. `inputs` must list every tensor that it reads.
    /// The bytes handed to `fill` need not be aligned, and are never empty.
    pub fn computed(
        dtype: DType,
        shape: Vec<usize>,
        inputs: Vec<Tensor>,
        fill: impl Fn(&Region, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::new(dtype, shape, inputs, Recipe::Computed(Box::new(fill)))
    }

    pub fn zeros(dtype: DType, shape: Vec<usize>) -> Self {
        Self::computed(dtype, shape, Vec::new(), |_, out| {
            out.fill(0);
            Ok(())
        })
    }

    /// The first of some copies. Reading it fails with `differs(index)` where another has other bytes.
    pub fn first_of_equal(
        copies: Vec<Self>,
        differs: impl Fn(usize) -> Error + Send + Sync + 'static,
    ) -> Self {
        Self::computed(copies[0].dtype(), copies[0].shape().into(), copies.clone(), move |region, out| {
            copies[0].fill(region, out)?;
            let mut theirs = Scratch::new(out.len());
            for (index, copy) in copies.iter().enumerate().skip(1) {
                copy.fill(region, &mut theirs)?;
                if *theirs != *out {
                    return Err(differs(index));
                }
            }
            Ok(())
        })
    }

    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    pub fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype().size()
    }

    /// How many consecutive bytes to ask for at a time, memory permitting.
    pub fn tile_bytes(&self) -> usize {
        self.0.tile_bytes as usize
    }

    fn wants_large_tiles(&self) -> bool {
        self.tile_bytes() > CACHED_TILE
    }

    /// The same tensor with another [`Tensor::tile_bytes`].
    pub fn with_tile_bytes(mut self, tile_bytes: usize) -> Self {
        if Arc::get_mut(&mut self.0).is_none() {
            self = Self::new(self.dtype(), self.shape().to_vec(), vec![self], Recipe::Reshape);
        }
        if let Some(node) = Arc::get_mut(&mut self.0) {
            node.tile_bytes = tile_bytes.min(LARGEST_TILE) as u32;
        }
        self
    }

    /// Whether the two are clones of one tensor, which says that they are equal without a read.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// A key that two tensors share only if one [`Tensor::is`] the other, while both live.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Writes the elements of `region` to `out`, row-major and little-endian.
    pub fn fill(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        ensure!(
            region.lies_within(self.shape()) && out.len() == region.elements() * self.dtype().size(),
            "cannot read {region:?} of {self:?} into {} bytes",
            out.len()
        );
        if out.is_empty() {
            return Ok(());
        }
        let inputs = &self.0.inputs;
        match &self.0.recipe {
            Recipe::Stored { source, offset } => self.fill_stored(source.as_ref(), *offset, region, out),
            Recipe::Slice { start } => inputs[0].fill(&layout::shifted(region, start), out),
            Recipe::Reshape => self.fill_reshaped(region, out),
            Recipe::Concat { axis, ends } => self.fill_joined(*axis, ends, region, out),
            Recipe::Gather(lattices) => lattices
                .iter()
                .zip(inputs.iter())
                .try_for_each(|(lattice, input)| lattice.fill(input, region, out)),
            Recipe::Computed(fill) => fill(region, out),
            Recipe::Joint(joint, output) => joint.fill_one(*output, region, out),
        }
    }

    /// Fills `out` with consecutive elements in row-major order, from number `first` on.
    pub fn fill_flat(&self, first: usize, mut out: &mut [u8]) -> Result<()> {
        let size = self.dtype().size();
        let end = first + out.len() / size;
        ensure!(
            end <= self.elements() && out.len().is_multiple_of(size),
            "cannot read {first}..{end} of {self:?}"
        );
        for region in Region::covering(self.shape(), first..end) {
            let (head, rest) = out.split_at_mut(region.elements() * size);
            self.fill(&region, head)?;
            out = rest;
        }
        Ok(())
    }

    /// All of a small tensor.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.bytes()];
        self.fill(&Region::whole(self.shape()), &mut bytes)?;
        Ok(bytes)
    }

    /// Whether the two hold the same bytes, read a tile at a time.
    pub fn same_bytes(&self, other: &Self) -> Result<bool> {
        if self.is(other) || (self.dtype(), self.shape()) != (other.dtype(), other.shape()) {
            return Ok(self.is(other));
        }
        let (size, tile) = (self.dtype().size(), self.tile_bytes().max(other.tile_bytes()) / 8 * 8);
        let differs = (0..self.bytes().div_ceil(tile)).into_par_iter().map(|index| {
            let len = tile.min(self.bytes() - index * tile);
            let (mut ours, mut theirs) = (Scratch::new(len), Scratch::new(len));
            self.fill_flat(index * tile / size, &mut ours)?;
            other.fill_flat(index * tile / size, &mut theirs)?;
            Ok(*ours == *theirs)
        });
        on_pool(|| differs.find_any(|same| !matches!(same, Ok(true)))).unwrap_or(Ok(true))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype(), self.shape())
    }
}

/// The bytes of a tensor, or an error where a shape from a file is too large to count them.
pub fn checked_bytes(dtype: DType, shape: &[usize]) -> Result<usize> {
    let bound = shape.iter().try_fold(dtype.size(), |bytes, &len| bytes.checked_mul(len.max(1)));
    match bound {
        Some(bytes) if bytes < 1 << 56 => Ok(if shape.contains(&0) { 0 } else { bytes }),
        _ => Err(Error::damaged(format!("the shape {shape:?} is impossibly large"))),
    }
}

/// Every source that the tensors read, once each, in an order that only the recipes decide.
pub fn sources<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<&'a Arc<dyn ByteSource>> {
    let mut waiting: Vec<&Tensor> = tensors.into_iter().collect();
    let (mut seen, mut found) = (HashSet::new(), Vec::new());
    while let Some(Tensor(node)) = waiting.pop() {
        if let Recipe::Stored { source, .. } = &node.recipe {
            if seen.insert(Arc::as_ptr(source).cast::<()>()) {
                found.push(source);
            }
        } else if seen.insert(Arc::as_ptr(node).cast()) {
            waiting.extend(node.inputs.iter());
        }
    }
    found
}

/// Finishes the checks on all that was read for these tensors. No result counts before this.
pub fn settle<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    let sources = sources(tensors);
    on_pool(|| sources.par_iter().try_for_each(|source| source.settle()))
}
