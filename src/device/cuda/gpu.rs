//! What every user of the GPU in this process shares: the context, pinned buffers and kernels.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use super::compiler::{Compiler, Source};
use super::driver::{Card, Context, Memory, Module, Stream};
use super::transfer::{Transfers, lock};
use crate::error::{Error, Result};

pub type Macros = Vec<(&'static str, usize)>;

pub struct Gpu {
    pub context: &'static Context,
    pub transfers: Transfers,
    compiler: Compiler,
    modules: Mutex<HashMap<(&'static str, Macros), Arc<Module>>>,
}

impl Gpu {
    /// The first visible GPU. CUDA is not touched before the first call.
    pub fn get() -> Result<&'static Self> {
        static GPU: OnceLock<Result<Gpu>> = OnceLock::new();
        GPU.get_or_init(Self::open).as_ref().map_err(Error::clone)
    }

    fn open() -> Result<Self> {
        let card = Card::find()?;
        let (compiler, context) =
            both(|| Compiler::new(card.capability, card.release), || Context::create(card.clone()))?;
        Ok(Self { context, transfers: Transfers::new(context), compiler, modules: Mutex::default() })
    }

    /// Whether a kernel that uses the tensor cores and this much shared memory can run.
    pub fn runs_tiles(&self, shared_bytes: usize) -> bool {
        self.compiler.architecture >= 80 && shared_bytes <= self.context.card.shared_bytes
    }

    /// The kernels of a source, compiled on first use.
    pub fn module(&self, source: Source, macros: Macros) -> Result<Arc<Module>> {
        let key = (source.name, macros);
        if let Some(module) = lock(&self.modules).get(&key) {
            return Ok(module.clone());
        }
        let module = Arc::new(self.context.load(&self.compiler.image(source, &key.1)?)?);
        Ok(lock(&self.modules).entry(key).or_insert(module).clone())
    }

    /// Memory for a kernel to fill.
    pub fn allocate(&self, bytes: usize) -> Result<Memory> {
        self.context.allocate(bytes, Stream::Compute)
    }
}

/// Two steps of start-up at once. They mostly wait, so they do not go to rayon's threads.
pub fn both<A: Send, B>(
    first: impl FnOnce() -> Result<A> + Send,
    second: impl FnOnce() -> Result<B>,
) -> Result<(A, B)> {
    std::thread::scope(|scope| {
        let first = std::thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, first)?;
        let second = second();
        Ok((first.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?, second?))
    })
}

/// How many threads share a run of `size` elements, eight each: a power of two, at most a warp.
pub fn lanes(size: usize) -> usize {
    size.div_ceil(8).next_power_of_two().min(32)
}
