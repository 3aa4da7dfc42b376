//! The CUDA driver, through cudarc: one context for the life of the process, two streams, and memory.
//!
//! Arithmetic is queued on one stream and uploads on the other, so that they overlap. cudarc would order
//! the two with events on every buffer and launch. Here the types order them: only the upload stream
//! touches an [`Incoming`], only the compute stream touches a [`Memory`], and [`Driver::deliver`] turns
//! the one into the other. Each is released in the order of its own stream.

#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{
    CudaContext, CudaEvent, CudaSlice, CudaStream, DevicePtr, DriverError, PinnedHostSlice, result,
};

use super::libraries;
use crate::error::{AddContext, Error, Result, ensure};
use crate::option::DEVICE;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let cause = error.error_string().map(|text| text.to_string_lossy());
        let failure = Self::new(format!("CUDA: {} ({:?})", cause.unwrap_or("failure".into()), error.0));
        match error.0 {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => failure.hint(format!(
                "free the GPU, choose another with CUDA_VISIBLE_DEVICES, or pass {DEVICE} cpu"
            )),
            _ => failure,
        }
    }
}

/// The newest CUDA release that the driver runs, such as 13. Fails if there is no driver or no GPU.
pub fn release() -> Result<i32> {
    libraries::load_driver()?;
    let count = CudaContext::device_count().context("no usable GPU")?;
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuDriverGetVersion(&raw mut version) }.result()?;
    let release = version / 1000;
    ensure!(release >= 12, "the NVIDIA driver is for CUDA {release}"; "install one for CUDA 12 or later");
    ensure!(count > 0, "no GPU is visible");
    Ok(release)
}

/// The first visible GPU.
pub struct Driver {
    pub name: String,
    /// The compute capability: 90 for an H100.
    pub capability: i32,
    /// What [`release`] gave.
    pub release: i32,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    pub memory_bytes: usize,
    pub compute: Arc<CudaStream>,
    upload: Arc<CudaStream>,
}

impl Driver {
    pub fn open(release: i32) -> Result<&'static Self> {
        let context = CudaContext::new(0)?;
        // SAFETY: no buffer exists yet, and the types of this module keep each to one stream at a time.
        unsafe { context.disable_event_tracking() };
        if context.has_async_alloc() {
            // By default the pool returns its memory at every wait, and mapping it again is slow.
            let mut keep_all = u64::MAX;
            let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            // SAFETY: the device is the context's, and the threshold is a u64.
            unsafe {
                let pool = result::device::get_default_mem_pool(context.cu_device())?;
                result::mem_pool::set_attribute(pool, threshold, (&raw mut keep_all).cast())?;
            }
        }
        let (major, minor) = context.compute_capability()?;
        let shared = context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        Ok(Box::leak(Box::new(Self {
            name: context.name()?,
            capability: 10 * major + minor,
            release,
            shared_bytes: shared as usize,
            memory_bytes: context.total_mem()?,
            compute: context.new_stream()?,
            upload: context.new_stream()?,
        })))
    }

    /// Memory with arbitrary content, for a kernel to fill.
    pub fn allocate(&self, bytes: usize) -> Result<Memory> {
        Memory::on(&self.compute, bytes)
    }

    /// Memory with arbitrary content, for uploads to fill.
    pub fn allocate_incoming(&self, bytes: usize) -> Result<Incoming> {
        Memory::on(&self.upload, bytes).map(Incoming)
    }

    /// Makes later arithmetic wait for what was sent, without blocking the caller.
    pub fn deliver(&self, Incoming(Memory { slice, bytes }): Incoming) -> Result<Memory> {
        self.compute.join(slice.stream())?;
        let len = slice.len();
        // SAFETY: the same allocation gets a new owner, which now runs behind the old one's work.
        Ok(Memory { slice: unsafe { self.compute.upgrade_device_ptr(slice.leak(), len) }, bytes })
    }

    pub fn pin(&self, bytes: usize) -> Result<Pinned> {
        let context = self.upload.context();
        // No flags: cudarc's default is write-combined memory, which the host reads very slowly.
        // SAFETY: the bytes are set before any slice of them exists.
        let buffer = unsafe {
            let mut buffer = context.alloc_pinned_with_flags::<u8>(bytes, 0)?;
            buffer.as_mut_ptr()?.write_bytes(0, bytes);
            buffer
        };
        Ok(Pinned { buffer, copied: context.new_event(None)? })
    }
}

/// Device memory for arithmetic. It is released once the arithmetic queued before its drop is done.
pub struct Memory {
    /// Never empty, since the driver refuses that.
    slice: CudaSlice<u8>,
    bytes: usize,
}

impl Memory {
    fn on(stream: &Arc<CudaStream>, bytes: usize) -> Result<Self> {
        // SAFETY: what the GPU leaves in its memory reaches the host only as plain bytes.
        Ok(Self { slice: unsafe { stream.alloc(bytes.max(1)) }?, bytes })
    }

    pub fn address(&self) -> u64 {
        self.slice.device_ptr(self.slice.stream()).0
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn holds(&self, offset: usize, len: usize) -> bool {
        offset.saturating_add(len) <= self.bytes
    }
}

/// Device memory that uploads are filling, from any number of threads.
pub struct Incoming(Memory);

impl Incoming {
    pub fn bytes(&self) -> usize {
        self.0.bytes
    }
}

/// Page-locked host memory, which the GPU copies from and to while the host goes on.
pub struct Pinned {
    buffer: PinnedHostSlice<u8>,
    /// The end of the last copy. cudarc records its own event only while it tracks all buffers.
    copied: CudaEvent,
}

impl Pinned {
    /// The content, once the last copy is done.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        self.copied.synchronize()?;
        Ok(self.buffer.as_mut_slice()?)
    }

    /// Starts to copy the first `len` bytes to `offset` of `to`.
    pub fn send(&mut self, len: usize, Incoming(to): &Incoming, offset: usize) -> Result<()> {
        ensure!(len <= self.buffer.len() && to.holds(offset, len), "an upload lies outside its buffer");
        let (from, stream) = (&self.bytes()?[..len], to.slice.stream());
        // SAFETY: both ranges were checked, and `copied` keeps the host away until the copy is done.
        unsafe { result::memcpy_htod_async(to.address() + offset as u64, from, stream.cu_stream()) }?;
        self.mark_copy(stream)
    }

    /// Copies `len` bytes from `offset` of `from`, after all queued arithmetic.
    pub fn fetch(&mut self, len: usize, from: &Memory, offset: usize) -> Result<&[u8]> {
        ensure!(len <= self.buffer.len() && from.holds(offset, len), "a download lies outside its buffer");
        let stream = from.slice.stream();
        stream.memcpy_dtoh(&from.slice.slice(offset..offset + len), &mut self.bytes()?[..len])?;
        self.mark_copy(stream)?;
        Ok(&self.bytes()?[..len])
    }

    /// Makes [`Self::bytes`] wait for the copy just queued, or failing that, waits now.
    fn mark_copy(&self, stream: &CudaStream) -> Result<()> {
        Ok(self.copied.record(stream).or_else(|_| stream.synchronize())?)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // A failure here has broken the context, which then copies nothing more.
        let _ = self.copied.synchronize();
    }
}
