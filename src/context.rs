//! Where work runs: its threads, its memory budget, its cancellation, and who hears its events.
//!
//! Work starts with [`Context::enter`]. Within it, a thread can ask for its context with the free
//! functions here, as it asks rayon for its pool. That is how a retry deep in a ranged read of the Hub
//! sees that its own job was cancelled, and not the job beside it.

use std::cell::RefCell;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{AddContext, Error, Result, ensure};

const USUAL_BUDGET: u64 = 384 << 20;
/// As much as a main thread has. Work that starts on one thread of the pool parses and plans there.
const STACK_BYTES: usize = 8 << 20;

/// The threads, the memory budget, the cancellation and the listener of a job.
///
/// Each call that takes a context starts threads of its own. Clones are cancelled together.
#[derive(Clone, Default)]
pub struct Context {
    threads: usize,
    max_memory: Option<u64>,
    cancelled: Arc<AtomicBool>,
    listener: Option<Arc<Listener>>,
    takes_caller: bool,
}

type Listener = dyn Fn(Event) + Send + Sync;

/// What a job tells while it runs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A task begins. Not all say so before their first progress.
    Started(Task),
    /// A task has come this far. Several threads report, so `done` may arrive out of order.
    Progress {
        /// What is being done.
        task: Task,
        /// In bytes, or for calibration in layers.
        done: u64,
        /// In the same unit.
        total: u64,
    },
    /// A task is over, whether or not it succeeded.
    Ended(Task),
    /// Something worth knowing now, such as a retry.
    Note(&'a str),
    /// Something that may make the result other than what was meant.
    Warning(&'a str),
}

/// A long stretch of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// Fetching files from the Hub.
    Downloading,
    /// Reading weights, to compare or to digest them.
    Reading,
    /// Running forward passes.
    Running,
    /// Running GPTQ.
    Calibrating,
    /// Writing the output.
    Writing,
}

impl Context {
    /// Work on this many threads. The default, or 0, is one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Keep buffers within this many bytes. The default is 384 MiB.
    pub fn max_memory(self, bytes: u64) -> Self {
        Self { max_memory: Some(bytes), ..self }
    }

    /// Call `listener` with each event, on any of the job's threads.
    pub fn on_event(self, listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Arc::new(listener)), ..self }
    }

    /// Makes the work in this context fail soon. What a job has written is kept, for it to resume from.
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    /// Makes the calling thread one of the pool, for good, which suits a process with a single job.
    /// glibc grows any heap but the main thread's a page at a time, and a large plan then takes 4% longer.
    pub(crate) fn take_caller(self) -> Self {
        Self { takes_caller: true, ..self }
    }

    pub(crate) fn tell(&self, event: Event) {
        if let Some(listener) = &self.listener {
            listener(event);
        }
    }

    /// Runs `work` in this context, on a pool of its own.
    pub(crate) fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let on_pool = Current { context: self.clone(), pool: Weak::new() };
        let mut builder = ThreadPoolBuilder::new().num_threads(self.threads).stack_size(STACK_BYTES);
        if self.takes_caller && rayon::current_thread_index().is_none() {
            builder = builder.use_current_thread();
        }
        let pool = builder.start_handler(move |_| on_pool.adopt()).build();
        let pool = Arc::new(pool.map_err(Error::new).context("cannot start the threads")?);
        pool.install(|| {
            Current { context: self.clone(), pool: Arc::downgrade(&pool) }.adopt();
            check_cancelled()?;
            work()
        })
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { threads, max_memory, .. } = self;
        f.debug_struct("Context")
            .field("threads", threads)
            .field("max_memory", max_memory)
            .finish_non_exhaustive()
    }
}

thread_local! {
    static CURRENT: RefCell<Current> = RefCell::default();
}

/// The context of a thread. Outside [`Context::enter`] it is the default one.
#[derive(Clone, Default)]
pub struct Current {
    context: Context,
    pool: Weak<ThreadPool>,
}

/// This thread's context, for the threads that it starts to [`Current::adopt`].
pub fn current() -> Current {
    CURRENT.with_borrow(Current::clone)
}

impl Current {
    pub fn adopt(&self) {
        CURRENT.set(self.clone());
    }
}

/// Runs rayon's loops on the context's threads, where the caller may be a thread outside its pool.
pub fn on_pool<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    match CURRENT.with_borrow(|current| current.pool.upgrade()) {
        Some(pool) => pool.install(work),
        None => work(),
    }
}

pub fn check_cancelled() -> Result<()> {
    ensure!(!CURRENT.with_borrow(|current| current.context.cancelled.load(Relaxed)), "interrupted");
    Ok(())
}

/// The bytes that buffers may take.
pub fn budget() -> usize {
    CURRENT.with_borrow(|current| current.context.max_memory).unwrap_or(USUAL_BUDGET) as usize
}

pub fn report(event: Event) {
    current().context.tell(event);
}

/// Runs a task, which says how far it is through the function that it is given.
pub fn during<T>(task: Task, work: impl FnOnce(&Progress) -> T) -> T {
    report(Event::Started(task));
    let result = work(&progress(task));
    report(Event::Ended(task));
    result
}

/// Reports how far a task is.
pub fn progress(task: Task) -> impl Fn(u64, u64) {
    move |done, total| report(Event::Progress { task, done, total })
}

/// Hears how much is done, of how much.
pub type Progress<'a> = dyn Fn(u64, u64) + Sync + 'a;
