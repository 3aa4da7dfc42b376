//! One chunk of a tensor. Its archive is opened at the first read, so that opening a checkpoint,
//! or converting a share of it, does not seek to each of 100,000 chunks.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crate::error::{AddContext, Error, Result};
use crate::format::files::Place;
use crate::format::torch_save::{Loaded, View};
use crate::tensor::{ByteSource, DType, Scratch, Tensor, checked_bytes, shared_shape};

/// The elements of a chunk, row-major.
struct Chunk {
    key: Arc<str>,
    place: Place,
    dtype: DType,
    shape: Arc<[usize]>,
    /// Boxed, as most chunks of a run in parts are never opened.
    view: OnceLock<Box<Result<View>>>,
    defers_checks: AtomicBool,
}

/// The tensor that the metadata promises at this place.
pub fn tensor(key: Arc<str>, place: Place, dtype: DType, shape: Vec<usize>) -> Result<Tensor> {
    if checked_bytes(dtype, &shape)? as u64 > place.size() {
        return Err(Error::damaged(format!("a chunk of {dtype} {shape:?} is larger than its place on disk")));
    }
    let chunk = Chunk {
        key,
        place,
        dtype,
        shape: shared_shape(&shape),
        view: OnceLock::new(),
        defers_checks: false.into(),
    };
    Tensor::stored(Arc::new(chunk), 0, dtype, shape)
}

impl Chunk {
    fn open(&self) -> Result<View> {
        let loaded = Loaded::open_archive(self.place.clone())?;
        let view = loaded.view(loaded.root(), &self.key)?;
        if (view.tensor.dtype(), view.tensor.shape()) != (self.dtype, &*self.shape) {
            let (found, dtype, shape) = (&view.tensor, self.dtype, &self.shape);
            return Err(Error::damaged(format!("it is {found:?}, but .metadata says {dtype} {shape:?}"))
                .hint("the files may come from different saves"));
        }
        if self.defers_checks.load(Relaxed) {
            view.source.defer_checks();
        }
        Ok(view)
    }

    fn opened(&self) -> Option<&dyn ByteSource> {
        Some(self.view.get()?.as_ref().as_ref().ok()?.source.as_ref())
    }
}

impl ByteSource for Chunk {
    fn name(&self) -> String {
        self.place.source.name()
    }

    fn size(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype.size()) as u64
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let subject =
            || format!("{}: the chunk of {} at byte {}", self.name(), self.key, self.place.range.start);
        let opened: &Result<View> = self.view.get_or_init(|| Box::new(self.open().with_context(subject)));
        let view = opened.as_ref().map_err(Error::clone)?;
        if view.contiguous {
            return view.source.read_at(view.offset + offset, out);
        }
        let (size, offset) = (self.dtype.size(), offset as usize);
        let mut whole_elements = Scratch::new((offset % size + out.len()).next_multiple_of(size));
        view.tensor.fill_flat(offset / size, &mut whole_elements)?;
        out.copy_from_slice(&whole_elements[offset % size..][..out.len()]);
        Ok(())
    }

    fn version(&self) -> String {
        format!("{} {:?}", self.place.source.version(), self.place.range)
    }

    fn path(&self) -> Option<&Path> {
        self.place.source.path()
    }

    fn is_partly_checked(&self) -> bool {
        self.opened().is_some_and(ByteSource::is_partly_checked)
    }

    fn defer_checks(&self) {
        self.defers_checks.store(true, Relaxed);
        self.opened().inspect(|source| source.defer_checks());
    }

    fn settle(&self) -> Result<()> {
        self.opened().map_or(Ok(()), ByteSource::settle)
    }
}
