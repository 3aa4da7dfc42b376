//! Puts a tensor together from boxes, and proves that they cover it.

use super::{DType, Region, Tensor, checked_bytes};
use crate::error::{Error, Result};

/// A chunk, and where in the whole it starts.
type Chunk = (Vec<usize>, Tensor);

impl Tensor {
    /// The tensor that chunks form, in any order and arrangement. A gap or an overlap is an error.
    pub fn from_chunks(dtype: DType, shape: Vec<usize>, mut chunks: Vec<Chunk>) -> Result<Self> {
        if checked_bytes(dtype, &shape)? == 0 {
            return Ok(Self::zeros(dtype, shape));
        }
        chunks.retain(|(_, chunk)| chunk.elements() > 0);
        for (start, chunk) in &chunks {
            let place = Region { start: start.clone(), shape: chunk.shape().to_vec() };
            if chunk.dtype() != dtype || !place.lies_within(&shape) {
                return Err(Error::damaged(format!(
                    "a chunk of {chunk:?} at {start:?} is no part of {dtype} {shape:?}"
                )));
            }
        }
        assemble(&Region::whole(&shape), 0, chunks)
    }
}

/// Cuts `region` along `axis` wherever a chunk starts or ends. The chunks span it on earlier axes.
fn assemble(region: &Region, axis: usize, mut chunks: Vec<Chunk>) -> Result<Tensor> {
    if chunks.is_empty() {
        let error = Error::damaged(format!("no chunk covers the region {region}"));
        return Err(error.hint("the checkpoint is incomplete; a rank may have failed to save"));
    }
    if axis == region.shape.len() {
        return match chunks.pop() {
            Some((_, chunk)) if chunks.is_empty() => Ok(chunk),
            _ => Err(Error::damaged(format!("several chunks cover the region {region}"))),
        };
    }
    let span = |(start, chunk): &Chunk| [start[axis], start[axis] + chunk.shape()[axis]];
    let mut cuts: Vec<usize> = chunks.iter().flat_map(span).chain([0, region.shape[axis]]).collect();
    cuts.sort_unstable();
    cuts.dedup();
    let mut slabs: Vec<Vec<Chunk>> = vec![Vec::new(); cuts.len() - 1];
    for chunk in &chunks {
        let [start, end] = span(chunk);
        for slab in cuts.partition_point(|&cut| cut < start)..cuts.partition_point(|&cut| cut < end) {
            slabs[slab]
                .push((chunk.0.clone(), chunk.1.slice(axis, cuts[slab] - start..cuts[slab + 1] - start)?));
        }
    }
    let join =
        |(slab, cut): (_, &[usize])| assemble(&region.clone().with(axis, cut[0]..cut[1]), axis + 1, slab);
    Tensor::concat(slabs.into_iter().zip(cuts.windows(2)).map(join).collect::<Result<_>>()?, axis)
}
