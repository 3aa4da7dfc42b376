//! What every user of the GPU in this process shares: the driver, pinned buffers and kernels.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use super::compiler::{Compiler, KernelFile, Macros, Nvrtc};
use super::driver::{self, Driver};
use super::kernel::Module;
use super::transfer::{Transfers, lock};
use crate::error::{Error, Result};

pub struct Gpu {
    pub driver: &'static Driver,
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
        let release = driver::release()?;
        let (nvrtc, driver) = both(|| Nvrtc::load(release), || Driver::open(release))?;
        let compiler = Compiler::new(nvrtc, driver.capability)?;
        Ok(Self { driver, transfers: Transfers::new(driver), compiler, modules: Mutex::default() })
    }

    /// Whether a kernel that uses the tensor cores and this much shared memory can run.
    pub fn runs_tiles(&self, shared_bytes: usize) -> bool {
        self.compiler.architecture >= 80 && shared_bytes <= self.driver.shared_bytes
    }

    /// The kernels of a source, compiled on first use.
    pub fn module(&self, source: KernelFile, macros: Macros) -> Result<Arc<Module>> {
        let key = (source.name, macros);
        if let Some(module) = lock(&self.modules).get(&key) {
            return Ok(module.clone());
        }
        let module = Arc::new(Module::load(self.driver, &self.compiler, source, key.1.clone())?);
        Ok(lock(&self.modules).entry(key).or_insert(module).clone())
    }
}

/// Two steps of start-up at once. They mostly wait and read no tensor, so they need no job's threads.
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
