//! The calls that take the addresses of PyTorch's tensors, which have no buffer protocol.
//!
//! Only `python/zoo` calls them. It takes each address and length from a contiguous tensor that it holds
//! for the length of the call, or on a GPU in the order of the stream.

#![allow(unsafe_code)]

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::slice;

use pyo3::prelude::*;
use zoo::live::{self, Batch};

use super::work::{Resources, raise, run};
use super::{GpuEncoders, Lazy, Quantizer};

/// Each read is a tensor, its first element, and the address and the length of memory of its own.
#[pyfunction]
pub fn fill(
    py: Python<'_>,
    reads: Vec<(PyRef<'_, Lazy>, usize, usize, usize)>,
    resources: Resources,
) -> PyResult<()> {
    let mut buffers = Vec::new();
    for &(ref lazy, first, address, bytes) in reads.iter().filter(|(.., bytes)| *bytes > 0) {
        // SAFETY: see above. No two reads are given the same memory.
        buffers.push((&lazy.0, first, unsafe {
            slice::from_raw_parts_mut(with_exposed_provenance_mut(address), bytes)
        }));
    }
    run(py, resources, |context| live::fill(buffers, context))
}

/// Takes the name, address and length of each weight of a set, and gives the parts of each.
#[pyfunction]
pub fn encode(
    py: Python<'_>,
    quantizer: &Quantizer,
    set: Vec<(String, usize, usize)>,
) -> PyResult<Vec<Vec<(String, Lazy)>>> {
    // SAFETY: see above. No weight is empty.
    let copy = |(name, address, bytes)| {
        (name, unsafe { slice::from_raw_parts(with_exposed_provenance(address), bytes) }.to_vec())
    };
    let parts = py.detach(|| quantizer.0.encode(set.into_iter().map(copy).collect())).map_err(raise)?;
    Ok(parts
        .into_iter()
        .map(|parts| parts.into_iter().map(|(name, part)| (name, Lazy(part))).collect())
        .collect())
}

/// `places` are the amaxes, the flag for weights that are not finite, and the stream.
#[pyfunction]
pub fn launch(
    quantizer: &Quantizer,
    encoders: &GpuEncoders,
    name: &str,
    weights: Vec<u64>,
    results: [u64; 3],
    places: [u64; 3],
    first_number: u32,
) -> PyResult<()> {
    let [amaxes, not_finite, stream] = places;
    let batch = Batch { weights: &weights, results, amaxes, not_finite, first_number, stream };
    // SAFETY: see above. The results are allocated by the quantizer's own description.
    unsafe { quantizer.0.launch(&encoders.0, name, &batch) }.map_err(raise)
}
