//! Matrix products by cuBLAS, stated for row-major matrices.

#![allow(unsafe_code)]

use cudarc::cublas::result::{self as cublas, CublasError};
use cudarc::cublas::sys::{self, cublasOperation_t as Operation, cudaDataType};

use super::driver::{Driver, Memory};
use super::libraries::CUBLAS;
use crate::error::{Error, Result, ensure};
use crate::tensor::DType;

impl From<CublasError> for Error {
    fn from(error: CublasError) -> Self {
        Self::new(format!("cuBLAS: {:?}", error.0))
    }
}

/// A matrix within some memory, or a batch of them. Distances count elements.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub memory: &'a Memory,
    /// bfloat16 or float32.
    pub dtype: DType,
    pub start: usize,
    pub row_step: usize,
    pub batch_step: usize,
    pub transposed: bool,
}

impl<'a> Operand<'a> {
    pub fn new(memory: &'a Memory, dtype: DType, start: usize, row_step: usize) -> Self {
        Self { memory, dtype, start, row_step, batch_step: 0, transposed: false }
    }

    pub fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }

    pub fn batched(self, batch_step: usize) -> Self {
        Self { batch_step, ..self }
    }

    /// The address, once a batch of matrices that act as [rows, columns] is known to lie within the memory.
    fn address(&self, batch: usize, rows: usize, columns: usize) -> Result<u64> {
        let (rows, columns) = if self.transposed { (columns, rows) } else { (rows, columns) };
        let last_matrix = (batch - 1).saturating_mul(self.batch_step);
        let last_row = (rows - 1).saturating_mul(self.row_step);
        let end = [last_matrix, last_row, columns].into_iter().fold(self.start, usize::saturating_add);
        ensure!(matches!(self.dtype, DType::BF16 | DType::F32), "cuBLAS is not given {}", self.dtype);
        ensure!(end <= self.memory.bytes() / self.dtype.size(), "a matrix lies outside its buffer");
        Ok(self.memory.address() + (self.start * self.dtype.size()) as u64)
    }

    fn operation(&self) -> Operation {
        if self.transposed { Operation::CUBLAS_OP_T } else { Operation::CUBLAS_OP_N }
    }

    fn data_type(&self) -> cudaDataType {
        if self.dtype == DType::BF16 { cudaDataType::CUDA_R_16BF } else { cudaDataType::CUDA_R_32F }
    }
}

/// `out [rows, columns] = left [rows, depth] · right [depth, columns]`, `batch` times.
pub struct Product<'a> {
    pub left: Operand<'a>,
    pub right: Operand<'a>,
    pub out: Operand<'a>,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub batch: usize,
    /// Adds to `out` instead of replacing it.
    pub accumulate: bool,
}

/// cudarc's `CudaBlas` has no product of mixed types, and panics if its handle cannot be destroyed.
pub struct Blas {
    driver: &'static Driver,
    handle: sys::cublasHandle_t,
}

impl Blas {
    pub fn new(driver: &'static Driver) -> Result<Self> {
        CUBLAS.load(driver.release)?;
        driver.compute.context().bind_to_thread()?;
        let blas = Self { driver, handle: cublas::create_handle()? };
        // This also leaves TF32 off, so f32 products are f32.
        let f32_sums = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle and the stream are live.
        unsafe {
            cublas::set_stream(blas.handle, driver.compute.cu_stream().cast())?;
            sys::cublasSetMathMode(blas.handle, f32_sums).result()?;
        }
        Ok(blas)
    }

    pub fn multiply(&self, product: Product) -> Result<()> {
        let Product { left, right, out, rows, columns, depth, batch, accumulate } = product;
        if [rows, columns, batch].contains(&0) {
            return Ok(());
        }
        ensure!(depth > 0, "cannot multiply matrices with no columns");
        let int =
            |size: usize| i32::try_from(size).map_err(|_| Error::new("a matrix is too large for cuBLAS"));
        let (alpha, beta) = (1.0f32, f32::from(accumulate));
        self.driver.compute.context().bind_to_thread()?;
        // cuBLAS is column-major, and so computes outᵀ = rightᵀ · leftᵀ on the same bytes.
        // SAFETY: the factors are read before the call returns, and each operand's extent is checked.
        unsafe {
            cublas::gemm_strided_batched_ex(
                self.handle,
                right.operation(),
                left.operation(),
                int(columns)?,
                int(rows)?,
                int(depth)?,
                (&raw const alpha).cast(),
                right.address(batch, depth, columns)? as _,
                right.data_type(),
                int(right.row_step)?,
                right.batch_step as i64,
                left.address(batch, rows, depth)? as _,
                left.data_type(),
                int(left.row_step)?,
                left.batch_step as i64,
                (&raw const beta).cast(),
                out.address(batch, rows, columns)? as _,
                out.data_type(),
                int(out.row_step)?,
                out.batch_step as i64,
                int(batch)?,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )?;
        }
        Ok(())
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        if self.driver.compute.context().bind_to_thread().is_ok() {
            // SAFETY: destroyed once.
            let _ = unsafe { cublas::destroy_handle(self.handle) };
        }
    }
}
