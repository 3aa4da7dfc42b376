//! The encoders, for matrices that a trainer holds on a GPU.
//!
//! The device, the stream and all memory are PyTorch's. So nothing here goes through [`super::gpu::Gpu`],
//! which would open the first GPU from every rank. One launch takes many matrices of a shape, since an
//! expert's takes less time to encode than a launch does.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::Arc;

use cudarc::driver::{CudaContext, result, sys};

use super::compiler::{Compiler, KernelFile, Nvrtc};
use super::driver;
use super::gpu::lanes;
use super::quantize::Int4Grid;
use crate::error::{Error, Result, ensure};
use crate::tensor::DType;

/// What `Batch` of the kernels has room for.
const MOST_MATRICES: usize = 64;
const THREADS: usize = 256;

/// A kernel, with what it must know beside the shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoder {
    Int4 {
        group: usize,
        grid: Int4Grid,
    },
    Fp8 {
        block: [usize; 2],
        power_of_two: bool,
    },
    /// As slime's live kernel rounds: it multiplies by a rough reciprocal of the scale.
    Fp8ByReciprocal {
        block: [usize; 2],
    },
    Fp8Tensor {
        power_of_two: bool,
    },
    Mxfp8,
    /// With the least power of two that clips nothing.
    CoveringMxfp8,
    Mxfp4,
    Nvfp4,
}

impl Encoder {
    /// Whether it is given the largest magnitude of each matrix.
    pub fn takes_amaxes(self) -> bool {
        matches!(self, Self::Fp8Tensor { .. } | Self::Nvfp4)
    }
}

/// Row-major matrices of one shape, and where their results go, each kind end to end. All are addresses.
pub struct Batch<'a> {
    /// At most 64.
    pub weights: &'a [u64],
    /// The codes, the scales and any global scales.
    pub results: [u64; 3],
    /// An f32 for each matrix, if the encoder [takes them](Encoder::takes_amaxes).
    pub amaxes: u64,
    /// A u32. A matrix that is not finite leaves its number there.
    pub not_finite: u64,
    /// That of the first matrix. The others count on.
    pub first_number: u32,
    /// A `CUstream`.
    pub stream: u64,
}

/// `Batch` of `quantize.cu`.
#[repr(C)]
struct Parameters {
    weights: [u64; MOST_MATRICES],
    results: [u64; 3],
    amaxes: u64,
    not_finite: u64,
    first_number: usize,
    shape: [usize; 2],
    block: [usize; 2],
    lanes: usize,
    kind: usize,
}

/// The kernels for one type of weights on one GPU. They stay loaded for the life of the process.
pub struct BatchEncoders {
    context: Arc<CudaContext>,
    /// Each is a `CUfunction`.
    functions: HashMap<&'static str, usize>,
}

impl BatchEncoders {
    /// Makes that GPU the thread's current one.
    pub fn open(ordinal: usize, dtype: DType) -> Result<Self> {
        ensure!(matches!(dtype, DType::BF16 | DType::F16 | DType::F32), "the GPU does not quantize {dtype}");
        let nvrtc = Nvrtc::load(driver::release()?)?;
        let context = CudaContext::new(ordinal)?;
        let (major, minor) = context.compute_capability()?;
        let macros = [("BF16", (dtype == DType::BF16).into()), ("F16", (dtype == DType::F16).into())];
        let image = Compiler::new(nvrtc, 10 * major + minor)?.image(KernelFile::QUANTIZE, &macros)?;
        // SAFETY: the image is NVRTC's output, and the context is current.
        let module = unsafe { result::module::load_data(image.as_ptr().cast()) }?;
        let mut functions = HashMap::new();
        for name in ["batch_int4", "batch_fp8", "batch_fp8_tensor", "batch_mx", "batch_nvfp4"] {
            // SAFETY: the module is never unloaded.
            let function =
                unsafe { result::module::get_function(module, CString::new(name).map_err(Error::new)?) }?;
            functions.insert(name, function.expose_provenance());
        }
        Ok(Self { context, functions })
    }

    /// Queues one kernel on the batch's stream.
    ///
    /// # Safety
    /// The encoder fits the shape. Each address leads to memory of this GPU, of the size that the shape and
    /// the encoder call for, which stays allocated in the stream's order until the kernel is done.
    pub unsafe fn launch(&self, encoder: Encoder, shape: [usize; 2], batch: &Batch) -> Result<()> {
        let count = batch.weights.len();
        ensure!((1..=MOST_MATRICES).contains(&count), "a batch cannot have {count} matrices");
        let ([rows, columns], by_eights) = (shape, (shape[0] * shape[1]).div_ceil(8 * THREADS));
        let of_blocks = |name, block: [usize; 2], kind| {
            let block = [block[0].min(rows), block[1].min(columns)];
            (name, rows.div_ceil(block[0]) * columns.div_ceil(block[1]), block, kind)
        };
        // The kinds are those of the enums in `quantize.cu`.
        let (name, blocks, block, kind) = match encoder {
            Encoder::Int4 { group, grid } => (
                "batch_int4",
                (rows * columns / group * lanes(group)).div_ceil(THREADS),
                [1, group],
                grid as usize,
            ),
            Encoder::Fp8 { block, power_of_two } => of_blocks("batch_fp8", block, power_of_two.into()),
            Encoder::Fp8ByReciprocal { block } => of_blocks("batch_fp8", block, 3),
            Encoder::Fp8Tensor { power_of_two } => {
                of_blocks("batch_fp8_tensor", [128, 128], power_of_two.into())
            }
            Encoder::Mxfp8 => ("batch_mx", by_eights, shape, 0),
            Encoder::Mxfp4 => ("batch_mx", by_eights, shape, 1),
            Encoder::CoveringMxfp8 => ("batch_mx", by_eights, shape, 2),
            Encoder::Nvfp4 => ("batch_nvfp4", by_eights, shape, 0),
        };
        ensure!(blocks <= i32::MAX as usize, "a matrix of the shape {shape:?} is too large for the GPU");
        let mut parameters = Parameters {
            weights: [0; MOST_MATRICES],
            results: batch.results,
            amaxes: batch.amaxes,
            not_finite: batch.not_finite,
            first_number: batch.first_number as usize,
            shape,
            block,
            lanes: lanes(block[1]),
            kind,
        };
        parameters.weights[..count].copy_from_slice(batch.weights);
        self.context.bind_to_thread()?;
        let function: sys::CUfunction = std::ptr::with_exposed_provenance_mut(self.functions[name]);
        let stream: sys::CUstream = std::ptr::with_exposed_provenance_mut(batch.stream as usize);
        let (grid, threads) = ((blocks as u32, count as u32, 1), (THREADS as u32, 1, 1));
        // SAFETY: each of these kernels takes one `Batch`, which the driver copies. The caller vouches for the rest.
        Ok(unsafe {
            result::launch_kernel(function, grid, threads, 0, stream, &mut [(&raw mut parameters).cast()])
        }?)
    }
}
