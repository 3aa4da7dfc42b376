//! Tensors that are read into the caller's memory.

use std::sync::{Arc, Mutex, PoisonError};

use crate::context::Context;
use crate::engine::visit_each;
use crate::error::{AddContext, Result, ensure};
use crate::tensor::{DType, Region, Tensor, settle};

/// Nothing passes through a buffer of ours, so a tile need only be small enough to share the work out.
const TILE: usize = 2 << 20;

/// A tensor that has not been read, with its name for messages.
#[derive(Clone)]
pub struct Lazy {
    name: Arc<str>,
    pub(super) tensor: Tensor,
}

pub(super) fn dtype_named(name: &str) -> Result<DType> {
    DType::from_torch_name(name).with_context(|| format!("zoo has no dtype {name}"))
}

impl Lazy {
    pub(super) fn new(name: &str, tensor: Tensor) -> Self {
        Self { name: name.into(), tensor }
    }

    /// As PyTorch calls it.
    pub fn dtype(&self) -> &'static str {
        self.tensor.dtype().torch_name()
    }

    /// Its length on each axis.
    pub fn shape(&self) -> &[usize] {
        self.tensor.shape()
    }

    /// The box from a start to an end on each axis.
    pub fn crop(&self, bounds: &[(usize, usize)]) -> Result<Self> {
        let region = Region::from_ranges(bounds.iter().map(|&(start, end)| start..end));
        Ok(Self::new(&self.name, self.tensor.crop(&region).context(&self.name)?))
    }

    /// Floats in another float type, or integers in another of theirs.
    pub fn cast(&self, dtype: &str) -> Result<Self> {
        let (tensor, dtype) = (&self.tensor, dtype_named(dtype)?);
        let are_indices = dtype.is_index() && tensor.dtype().is_index();
        let cast = if are_indices { tensor.cast_indices(dtype) } else { tensor.cast(dtype) };
        Ok(Self::new(&self.name, cast.context(&self.name)?))
    }
}

/// Fills each buffer with a tensor's elements, from the one of the given number on.
pub fn fill(reads: Vec<(&Lazy, usize, &mut [u8])>, context: &Context) -> Result<()> {
    let tensors: Vec<&Tensor> = reads.iter().map(|(lazy, ..)| &lazy.tensor).collect();
    let (mut tiles, mut sizes) = (Vec::new(), Vec::new());
    for (lazy, first, out) in reads {
        let (size, tile) =
            (lazy.tensor.dtype().size(), TILE.max(lazy.tensor.tile_bytes()).next_multiple_of(8));
        ensure!(out.len().is_multiple_of(size), "{} bytes are no elements of {}", out.len(), lazy.name);
        for (index, out) in out.chunks_mut(tile).enumerate() {
            sizes.push(out.len());
            tiles.push((lazy, first + index * tile / size, Mutex::new(out)));
        }
    }
    // A small read does not repay a thread for each core.
    let context = if tiles.len() == 1 { &context.clone().threads(1) } else { context };
    context.enter(|| {
        visit_each(&sizes, &|_, _| {}, |index| {
            let (lazy, first, out) = &tiles[index];
            lazy.tensor
                .fill_flat(*first, &mut out.lock().unwrap_or_else(PoisonError::into_inner))
                .context(&lazy.name)
        })?;
        settle(tensors)
    })
}
