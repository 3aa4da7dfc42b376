//! The CUDA driver: one context for the life of the process, its two streams, memory and launches.

#![allow(unsafe_code)]

use std::ffi::{CString, c_void};

use cudarc::driver::result::{self as cu, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::libraries;
use crate::error::{AddContext as _, Error, Result, ensure};

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let cause = error.error_string().map(|text| text.to_string_lossy());
        let failure = Self::new(format!("CUDA: {} ({:?})", cause.unwrap_or("failure".into()), error.0));
        match error.0 {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                failure.hint("free the GPU, choose another with CUDA_VISIBLE_DEVICES, or pass --device cpu")
            }
            _ => failure,
        }
    }
}

/// What the driver says of the first visible GPU, before any context exists.
#[derive(Clone)]
pub struct Card {
    device: sys::CUdevice,
    pub name: String,
    /// The compute capability: 90 for an H100.
    pub capability: i32,
    /// The newest CUDA release that the driver runs.
    pub release: i32,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    pub memory_bytes: usize,
    pooled: bool,
}

impl Card {
    pub fn find() -> Result<Self> {
        libraries::load_driver()?;
        cu::init().map_err(|error| Error::from(error).context("no usable GPU"))?;
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuDriverGetVersion(&raw mut version) }.result()?;
        let release = version / 1000;
        ensure!(release >= 12, "the NVIDIA driver is for CUDA {release}"; "install one for CUDA 12 or later");
        ensure!(cu::device::get_count()? > 0, "no GPU is visible");
        let device = cu::device::get(0)?;
        // SAFETY: the driver has just named this device.
        let ask = |attribute| unsafe { cu::device::get_attribute(device, attribute) };
        Ok(Self {
            device,
            name: cu::device::get_name(device)?,
            capability: 10 * ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            release,
            shared_bytes: ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            // SAFETY: as above.
            memory_bytes: unsafe { cu::device::total_mem(device) }?,
            pooled: ask(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
        })
    }
}

/// A queue of work. Uploads have their own, so that they overlap with arithmetic.
#[derive(Clone, Copy)]
pub enum Stream {
    Compute,
    Upload,
}

pub struct Context {
    pub card: Card,
    raw: sys::CUcontext,
    streams: [sys::CUstream; 2],
}

// SAFETY: the driver's handles may be used from any thread on which the context is current, and
// every function here that takes one makes it so.
unsafe impl Send for Context {}
unsafe impl Sync for Context {}
unsafe impl Send for Event {}
unsafe impl Send for Pinned {}
unsafe impl Send for Module {}
unsafe impl Sync for Module {}

impl Context {
    pub fn create(card: Card) -> Result<&'static Self> {
        // SAFETY: the device is valid, the context is never released, and the threshold is a u64.
        let raw = unsafe {
            let raw = cu::primary_ctx::retain(card.device)?;
            cu::ctx::set_current(raw)?;
            if card.pooled {
                // By default the pool returns its memory at every wait, and mapping it again is slow.
                let mut keep_all = u64::MAX;
                let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
                let pool = cu::device::get_default_mem_pool(card.device)?;
                cu::mem_pool::set_attribute(pool, threshold, (&raw mut keep_all).cast())?;
            }
            raw
        };
        let stream = || cu::stream::create(cu::stream::StreamKind::NonBlocking);
        Ok(Box::leak(Box::new(Self { card, raw, streams: [stream()?, stream()?] })))
    }

    /// Makes the context current on this thread, and gives the stream's handle.
    pub fn enter(&self, stream: Stream) -> Result<sys::CUstream> {
        // SAFETY: the context lives as long as the process.
        unsafe { cu::ctx::set_current(self.raw) }?;
        Ok(self.streams[stream as usize])
    }

    /// Waits for all queued arithmetic.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: streams are never destroyed.
        Ok(unsafe { cu::stream::synchronize(self.enter(Stream::Compute)?) }?)
    }

    /// Memory with arbitrary content, usable by the work queued on `stream` from now on.
    pub fn allocate(&'static self, bytes: usize, stream: Stream) -> Result<Memory> {
        let (stream, size) = (self.enter(stream)?, bytes.max(1));
        // SAFETY: device memory is never read as a Rust value.
        let address =
            unsafe { if self.card.pooled { cu::malloc_async(stream, size) } else { cu::malloc_sync(size) } }?;
        Ok(Memory { context: self, address, bytes })
    }

    /// The point that `stream` has been filled to.
    pub fn mark(&'static self, stream: Stream) -> Result<Event> {
        let stream = self.enter(stream)?;
        let event =
            Event { context: self, raw: cu::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)? };
        // SAFETY: both handles are live.
        unsafe { cu::event::record(event.raw, stream) }?;
        Ok(event)
    }

    pub fn pin(&'static self, bytes: usize) -> Result<Pinned> {
        self.enter(Stream::Upload)?;
        // SAFETY: the allocation has `bytes` bytes, which are set before any slice of them exists.
        let start = unsafe {
            let start = cu::malloc_host(bytes, 0)?.cast::<u8>();
            start.write_bytes(0, bytes);
            start
        };
        Ok(Pinned { context: self, start, bytes, busy: None })
    }

    /// Loads machine code, or PTX with its final zero, as NVRTC wrote it.
    pub fn load(&'static self, image: &[u8]) -> Result<Module> {
        self.enter(Stream::Compute)?;
        // SAFETY: an image from NVRTC carries its own length.
        Ok(Module { context: self, raw: unsafe { cu::module::load_data(image.as_ptr().cast()) }? })
    }
}

pub struct Event {
    context: &'static Context,
    raw: sys::CUevent,
}

impl Event {
    pub fn wait(&self) -> Result<()> {
        self.context.enter(Stream::Compute)?;
        // SAFETY: the event is live.
        Ok(unsafe { cu::event::synchronize(self.raw) }?)
    }

    /// Makes later work on `stream` wait for this point, without blocking the caller.
    pub fn hold_back(&self, stream: Stream) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both handles are live.
        Ok(unsafe { cu::stream::wait_event(self.context.enter(stream)?, self.raw, flags) }?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.context.enter(Stream::Compute).is_ok() {
            // SAFETY: the driver defers this until the work that waits for the event is done.
            let _ = unsafe { cu::event::destroy(self.raw) };
        }
    }
}

/// Device memory. It is released once the arithmetic queued before its drop is done.
pub struct Memory {
    context: &'static Context,
    address: u64,
    bytes: usize,
}

impl Memory {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // A failure here has broken the context, and the next call reports it.
        let Ok(stream) = self.context.enter(Stream::Compute) else { return };
        // SAFETY: freed once, and after the queued work that uses it.
        let _ = unsafe {
            if self.context.card.pooled {
                cu::free_async(self.address, stream)
            } else {
                cu::ctx::synchronize().and_then(|()| cu::free_sync(self.address))
            }
        };
    }
}

/// Page-locked host memory, which the GPU copies from and to while the host goes on.
pub struct Pinned {
    context: &'static Context,
    start: *mut u8,
    bytes: usize,
    /// The end of the copy that uses this memory.
    busy: Option<Event>,
}

impl Pinned {
    /// The content, once the last copy is done.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        self.busy.as_ref().map(Event::wait).transpose()?;
        self.busy = None;
        // SAFETY: the memory is ours, initialized, and no copy uses it.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start, self.bytes) })
    }

    /// Starts to copy the first `len` bytes to `offset` of `memory`.
    pub fn send(&mut self, len: usize, memory: &Memory, offset: usize) -> Result<()> {
        ensure!(len <= self.bytes && offset + len <= memory.bytes, "an upload lies outside its buffer");
        let (stream, to) = (self.context.enter(Stream::Upload)?, memory.address + offset as u64);
        // SAFETY: both ranges were checked, and `busy` keeps the host away until the copy is done.
        unsafe { sys::cuMemcpyHtoDAsync_v2(to, self.start.cast(), len, stream) }.result()?;
        self.busy = Some(self.context.mark(Stream::Upload)?);
        Ok(())
    }

    /// Copies `len` bytes from `offset` of `memory`, after all queued arithmetic.
    pub fn fetch(&mut self, len: usize, memory: &Memory, offset: usize) -> Result<&[u8]> {
        ensure!(
            len <= self.bytes()?.len() && offset + len <= memory.bytes,
            "a download lies outside its buffer"
        );
        let (stream, from) = (self.context.enter(Stream::Compute)?, memory.address + offset as u64);
        // SAFETY: as in `send`.
        unsafe { sys::cuMemcpyDtoHAsync_v2(self.start.cast(), from, len, stream) }.result()?;
        self.busy = Some(self.context.mark(Stream::Compute)?);
        Ok(&self.bytes()?[..len])
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.bytes().is_ok() && self.context.enter(Stream::Upload).is_ok() {
            // SAFETY: freed once, with no copy under way.
            let _ = unsafe { cu::free_host(self.start.cast()) };
        }
    }
}

/// A value that a kernel takes as a parameter.
pub trait Argument {
    /// Its bytes from the low end, or nothing if it is too large for the kernel's type.
    fn word(&self) -> Option<u64>;
}

macro_rules! arguments {
    ($($type:ty: |$value:ident| $word:expr;)*) => {
        $(impl Argument for $type {
            fn word(&self) -> Option<u64> {
                let $value = self;
                $word
            }
        })*
    };
}

// In a kernel: int, Index, int, float, a pointer, a pointer that may be null.
arguments! {
    usize: |size| i32::try_from(*size).is_ok().then_some(*size as u64);
    u64: |index| Some(*index);
    bool: |flag| Some((*flag).into());
    f32: |value| Some(value.to_bits().into());
    Memory: |memory| Some(memory.address);
    Option<&Memory>: |memory| Some(memory.map_or(0, Memory::address));
}

/// How many blocks a launch has, and what each of them gets.
#[derive(Clone, Copy)]
pub struct LaunchShape {
    pub blocks: [usize; 2],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl LaunchShape {
    pub fn of(blocks: [usize; 2], threads: usize) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }

    /// At least `count` threads, in one dimension.
    pub fn covering(count: usize) -> Self {
        Self::of([count.div_ceil(256), 1], 256)
    }

    /// A thread for each eight columns of each row.
    pub fn by_eights(rows: usize, columns: usize) -> Self {
        Self::covering(rows * columns.div_ceil(8))
    }
}

/// Loaded kernels, which stay for the life of the process.
pub struct Module {
    context: &'static Context,
    raw: sys::CUmodule,
}

impl Module {
    /// Queues a kernel, whose signature the arguments must match. An empty grid does nothing.
    pub fn launch(&self, name: &str, grid: LaunchShape, arguments: &[&dyn Argument]) -> Result<()> {
        let LaunchShape { blocks: [x, y], threads, shared_bytes } = grid;
        if x == 0 || y == 0 {
            return Ok(());
        }
        ensure!(x <= i32::MAX as usize && y <= u16::MAX.into(), "{x} by {y} blocks are too many for {name}");
        let stream = self.context.enter(Stream::Compute)?;
        let symbol = CString::new(name).map_err(Error::new)?;
        let words: Option<Vec<u64>> = arguments.iter().map(|argument| argument.word()).collect();
        let mut words = words.with_context(|| format!("a size is too large for the kernel {name}"))?;
        let mut pointers: Vec<*mut c_void> = words.iter_mut().map(|word| (&raw mut *word).cast()).collect();
        // SAFETY: the driver copies the arguments before it returns, and a kernel is given device
        // addresses only, so a fault in one ends as an error of the context.
        let launch = || unsafe {
            let function = cu::module::get_function(self.raw, symbol)?;
            if shared_bytes > 0 {
                let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                cu::function::set_function_attribute(function, limit, shared_bytes as i32)?;
            }
            let (blocks, threads) = ((x as u32, y as u32, 1), (threads as u32, 1, 1));
            cu::launch_kernel(function, blocks, threads, shared_bytes as u32, stream, &mut pointers)
        };
        launch().map_err(|error| Error::from(error).context(format!("the kernel {name}")))
    }
}
