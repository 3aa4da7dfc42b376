//! Brings weights to the GPU ahead of their use, within a fixed budget.
//!
//! A weight is announced by [`Weights::schedule`], arriving while the reader threads send its pieces,
//! and then taken for a product, or skipped.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use cudarc::driver::CudaEvent;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::driver::{Driver, Incoming, Memory};
use super::gpu::Gpu;
use super::transfer::PIECE;
use crate::context;
use crate::error::{AddContext, Error, Result};
use crate::tensor::{DType, Tensor};

/// A weight on the GPU, in bfloat16, float16 or float32 as it is stored.
#[derive(Clone)]
pub struct GpuWeight {
    pub memory: Arc<Memory>,
    pub dtype: DType,
}

/// A weight whose pieces the readers are sending. Dropping it skips those that are left.
pub struct Arrival {
    tensor: Tensor,
    memory: Arc<Incoming>,
    dtype: DType,
    reports: mpsc::Receiver<Result<()>>,
    unwanted: Arc<AtomicBool>,
}

impl Arrival {
    /// The next piece's result, or nothing once all readers have let go.
    fn next_report(&self) -> Option<Result<()>> {
        loop {
            match self.reports.recv_timeout(Duration::from_millis(5)) {
                // A reader may be waiting in `context::on_pool`, and this may be the pool's only thread.
                Err(RecvTimeoutError::Timeout) => _ = rayon::yield_now(),
                report => return report.ok(),
            }
        }
    }

    fn finish(self, driver: &Driver) -> Result<GpuWeight> {
        while self.next_report().transpose()?.is_some() {}
        let (memory, dtype) = (self.memory.clone(), self.dtype);
        drop(self);
        let memory = Arc::into_inner(memory).context("a weight is still being sent")?;
        Ok(GpuWeight { memory: Arc::new(driver.deliver(memory)?), dtype })
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        self.unwanted.store(true, Relaxed);
        while self.next_report().is_some() {}
    }
}

pub struct Weights {
    gpu: &'static Gpu,
    /// Apart from rayon's own threads, where work for the pass would queue behind the reads.
    readers: ThreadPool,
    /// The bytes that may be on their way, and again those that may wait for queued arithmetic.
    pub budget: usize,
    pub arriving: VecDeque<Arrival>,
    announced: VecDeque<Tensor>,
    /// Where the arithmetic stood when each recent weight was handed out, and the weight's size.
    recent: VecDeque<(CudaEvent, usize)>,
    /// By [`Tensor::id`], which the clone keeps from being reused.
    kept: Option<HashMap<usize, (Tensor, GpuWeight)>>,
}

impl Weights {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let current = context::current();
        let readers = ThreadPoolBuilder::new().num_threads(rayon::current_num_threads());
        Ok(Self {
            gpu,
            readers: readers.start_handler(move |_| current.adopt()).build().map_err(Error::new)?,
            budget: (gpu.driver.memory_bytes / 16).min(512 << 20),
            arriving: VecDeque::new(),
            announced: VecDeque::new(),
            recent: VecDeque::new(),
            kept: None,
        })
    }

    pub fn schedule(&mut self, mut tensors: Vec<Tensor>) {
        self.skip(self.arriving.len());
        // After a pass that kept its weights, the only others are experts that no token reached.
        if self.kept.as_ref().is_some_and(|kept| !kept.is_empty()) {
            tensors.clear();
        }
        self.announced = tensors.into();
        self.read_ahead();
    }

    pub fn keep(&mut self) {
        self.kept.get_or_insert_default();
    }

    /// Whether a caller who holds so many bytes of weights should use them before it takes more.
    pub fn too_much_to_hold(&self, bytes: usize) -> bool {
        self.kept.is_none() && bytes >= self.budget
    }

    /// A weight, ready for the arithmetic queued from now on. Those announced before it are skipped.
    pub fn take(&mut self, tensor: &Tensor) -> Result<GpuWeight> {
        if let Some(weight) = self.find_kept(tensor) {
            return Ok(weight.clone());
        }
        let arrival = if let Some(index) = self.arriving.iter().position(|next| next.tensor.is(tensor)) {
            self.skip(index);
            self.arriving.pop_front()
        } else {
            if let Some(index) = self.announced.iter().position(|next| next.is(tensor)) {
                self.skip(self.arriving.len());
                self.announced.drain(..=index);
            }
            None
        };
        let arrival = arrival.map_or_else(|| self.start(tensor), Ok)?;
        self.keep_pace(tensor.bytes())?;
        self.read_ahead();
        let weight = arrival.finish(self.gpu.driver)?;
        Ok(self.remember(tensor, weight))
    }

    /// A small tensor as f32.
    pub fn floats(&mut self, tensor: &Tensor) -> Result<Arc<Memory>> {
        if let Some(weight) = self.find_kept(tensor).filter(|weight| weight.dtype == DType::F32) {
            return Ok(weight.memory.clone());
        }
        let memory = Arc::new(self.gpu.transfers.upload_slice(&tensor.to_f32()?)?);
        Ok(self.remember(tensor, GpuWeight { memory, dtype: DType::F32 }).memory)
    }

    fn find_kept(&self, tensor: &Tensor) -> Option<&GpuWeight> {
        Some(&self.kept.as_ref()?.get(&tensor.id())?.1)
    }

    fn remember(&mut self, tensor: &Tensor, weight: GpuWeight) -> GpuWeight {
        if let Some(kept) = &mut self.kept {
            kept.insert(tensor.id(), (tensor.clone(), weight.clone()));
        }
        weight
    }

    fn skip(&mut self, count: usize) {
        // All are stopped before the first is waited for.
        self.arriving.iter().take(count).for_each(|arrival| arrival.unwanted.store(true, Relaxed));
        self.arriving.drain(..count);
    }

    fn read_ahead(&mut self) {
        let mut ahead: usize = self.arriving.iter().map(|arrival| arrival.tensor.bytes()).sum();
        while let Some(next) = self.announced.front()
            && ahead < self.budget
        {
            // If this weight is ever needed, `take` tries again and reports the failure.
            let Ok(arrival) = self.start(next) else { return };
            ahead += next.bytes();
            self.arriving.push_back(arrival);
            self.announced.pop_front();
        }
    }

    fn start(&self, tensor: &Tensor) -> Result<Arrival> {
        let as_stored = matches!(tensor.dtype(), DType::BF16 | DType::F16);
        let sent = if as_stored { tensor.clone() } else { tensor.cast(DType::F32)? };
        let (gpu, dtype) = (self.gpu, sent.dtype());
        let memory = Arc::new(gpu.driver.allocate_incoming(sent.bytes())?);
        let (report, reports) = mpsc::channel();
        let unwanted = Arc::new(AtomicBool::new(false));
        for piece in 0..sent.bytes().div_ceil(PIECE) {
            let (sent, memory, report, unwanted) =
                (sent.clone(), memory.clone(), report.clone(), unwanted.clone());
            self.readers.spawn_fifo(move || {
                if !unwanted.load(Relaxed) {
                    let read = |offset, out: &mut [u8]| sent.fill_flat(offset / dtype.size(), out);
                    let _ = report.send(gpu.transfers.send(&memory, piece, read));
                }
                // In this order, so that whoever waits for the reports holds the memory last.
                drop((memory, report));
            });
        }
        Ok(Arrival { tensor: tensor.clone(), memory, dtype, reports, unwanted })
    }

    /// Waits for a GPU that has fallen behind. A weight's memory is free only once its product is
    /// done, so running ahead of that without bound would take memory in proportion to the model.
    fn keep_pace(&mut self, bytes: usize) -> Result<()> {
        let mut behind: usize = self.recent.iter().map(|(_, bytes)| bytes).sum();
        while behind > self.budget
            && let Some((event, bytes)) = self.recent.pop_front()
        {
            event.synchronize()?;
            behind -= bytes;
        }
        self.recent.push_back((self.gpu.driver.compute.record_event(None)?, bytes));
        Ok(())
    }
}

impl Drop for Weights {
    fn drop(&mut self) {
        self.skip(self.arriving.len());
    }
}
