//! Loads and launches kernels. Each launch is first checked against the kernel's [`Signature`].

#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as SHARED_LIMIT;
use cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use super::compiler::{Compiler, KernelFile, Macros};
use super::driver::{Driver, Memory};
use super::signature::{Signature, Value};
use super::transfer::{Transfers, lock};
use crate::device::Matrix;
use crate::error::{AddContext, Result, ensure};

/// Memory from a byte offset on.
#[derive(Clone, Copy)]
pub struct Tail<'a>(pub &'a Memory, pub usize);

/// Indices on the GPU, whose largest is known. Kernels only read them.
pub struct Table {
    memory: Memory,
    value: Value,
}

impl Table {
    pub fn of_indices(transfers: &Transfers, indices: &[u32]) -> Result<Self> {
        let max = indices.iter().copied().fold(0, u32::max);
        // SAFETY: `unsigned` is u32, and `max` is the largest.
        unsafe { Self::new(transfers, "const unsigned*", indices, max as usize) }
    }

    /// # Safety
    /// `kind` is a pointer to `T` as a kernel spells it. No entry leads to an index above `max`, and any
    /// address in one is good for the launches that get this table.
    pub unsafe fn new<T: Pod>(
        transfers: &Transfers,
        kind: &'static str,
        all: &[T],
        max: usize,
    ) -> Result<Self> {
        Ok(Self { memory: transfers.upload_slice(all)?, value: Value::Table { kind, count: all.len(), max } })
    }
}

/// What a kernel takes as a parameter.
///
/// # Safety
/// The value must describe the word truly.
pub unsafe trait Argument {
    /// The word whose low bytes the kernel gets, and what it is.
    fn word(&self) -> (u64, Value);
}

macro_rules! arguments {
    ($($type:ty: |$value:ident| $word:expr;)*) => {
        // SAFETY: a pointer is described by the size of the memory that it was taken from.
        $(unsafe impl Argument for $type {
            fn word(&self) -> (u64, Value) {
                let $value = self;
                $word
            }
        })*
    };
}

arguments! {
    usize: |size| (*size as u64, Value::Integer(*size));
    bool: |flag| usize::from(*flag).word();
    f32: |number| (number.to_bits().into(), Value::Float);
    Memory: |memory| Tail(memory, 0).word();
    Tail<'_>: |tail| {
        let offset = tail.1.min(tail.0.bytes());
        (tail.0.address() + offset as u64, Value::Buffer { bytes: tail.0.bytes() - offset })
    };
    Table: |table| (table.memory.address(), table.value);
    Matrix: |matrix| matrix.storage.get::<Memory>().ok().word();
    Arc<Memory>: |memory| Memory::word(memory);
    Option<&Memory>: |memory| memory.map_or((0, Value::Null), Memory::word);
    Option<Arc<Memory>>: |memory| memory.as_deref().word();
    Option<Arc<Table>>: |table| table.as_deref().map_or((0, Value::Null), Table::word);
    Option<Tail<'_>>: |tail| tail.map_or((0, Value::Null), |tail| tail.word());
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

/// The kernels of one source under some macros.
pub struct Module {
    driver: &'static Driver,
    macros: Macros,
    kernels: Vec<Kernel>,
}

struct Kernel {
    signature: Signature,
    function: CudaFunction,
    /// The shared memory that it may have. This only grows, since another job may be about to launch.
    shared_limit: Mutex<usize>,
}

impl Module {
    pub fn load(
        driver: &'static Driver,
        compiler: &Compiler,
        source: KernelFile,
        macros: Macros,
    ) -> Result<Self> {
        let image = Ptx::from_binary(compiler.image(source, &macros)?);
        let module = driver.compute.context().load_module(image)?;
        let mut kernels = Vec::new();
        for signature in Signature::all_in(source.text())? {
            let function = module.load_function(signature.name)?;
            kernels.push(Kernel { signature, function, shared_limit: Mutex::new(0) });
        }
        Ok(Self { driver, macros, kernels })
    }

    /// Queues a kernel. An empty grid does nothing.
    pub fn launch(&self, name: &str, shape: LaunchShape, arguments: &[&dyn Argument]) -> Result<()> {
        if shape.blocks.contains(&0) {
            return Ok(());
        }
        let kernel = self.kernels.iter().find(|kernel| kernel.signature.name == name);
        let kernel = kernel.with_context(|| format!("there is no kernel {name}"))?;
        self.queue(kernel, shape, arguments).with_context(|| format!("the kernel {name}"))
    }

    fn queue(&self, kernel: &Kernel, shape: LaunchShape, arguments: &[&dyn Argument]) -> Result<()> {
        let LaunchShape { blocks: [x, y], threads, shared_bytes } = shape;
        ensure!(
            x <= i32::MAX as usize && y <= u16::MAX.into() && threads <= 1024,
            "{x} by {y} blocks of {threads} threads are too many"
        );
        let (words, values): (Vec<u64>, Vec<Value>) = arguments.iter().map(|each| each.word()).unzip();
        let grid = [("gridDim.x", x), ("gridDim.y", y), ("blockDim.x", threads)];
        kernel.signature.check(&values, &[&grid, &self.macros[..]].concat())?;
        self.allow_shared(kernel, shared_bytes)?;

        let mut launch = self.driver.compute.launch_builder(&kernel.function);
        for word in &words {
            launch.arg(word);
        }
        let config = LaunchConfig {
            grid_dim: (x as u32, y as u32, 1),
            block_dim: (threads as u32, 1, 1),
            shared_mem_bytes: shared_bytes as u32,
        };
        // SAFETY: the arguments have the kernel's number and types, and each buffer holds all that the
        // kernel declares that it touches. A buffer is released only behind the kernel, on its stream.
        unsafe { launch.launch(config) }?;
        Ok(())
    }

    fn allow_shared(&self, kernel: &Kernel, bytes: usize) -> Result<()> {
        let mut limit = lock(&kernel.shared_limit);
        if bytes > *limit {
            ensure!(bytes <= self.driver.shared_bytes, "the GPU has no {bytes} bytes of shared memory");
            self.driver.compute.context().bind_to_thread()?;
            kernel.function.set_attribute(SHARED_LIMIT, bytes as i32)?;
            *limit = bytes;
        }
        Ok(())
    }
}
