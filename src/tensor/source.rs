//! Where stored bytes come from.
//!
//! Files are read with positioned reads rather than mapped: a mapped file that shrinks kills the
//! process, and mapped pages count as resident memory.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use crate::error::{AddContext, Error, Result, ensure};

/// Bytes that many threads can read at any offset.
pub trait ByteSource: Send + Sync {
    /// What messages call it.
    fn name(&self) -> String;

    fn size(&self) -> u64;

    /// Fills all of `out`, or fails.
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()>;

    /// Text that changes when the content does, so that a resumed run can tell.
    fn version(&self) -> String;

    /// The local file that holds the bytes, if one does.
    fn path(&self) -> Option<&Path> {
        None
    }

    /// Whether its bytes and offsets are just those of a file, here or elsewhere, with no check to be made.
    fn is_whole_file(&self) -> bool {
        false
    }

    /// That file, if it is here.
    fn local_file(&self) -> Result<Option<Arc<File>>> {
        Ok(None)
    }

    /// Whether bytes were handed out that only [`ByteSource::settle`] or later reads will vouch for.
    fn is_partly_checked(&self) -> bool {
        false
    }

    /// Lets reads hand out bytes that are known to be bad. Only [`ByteSource::settle`] fails then.
    fn defer_checks(&self) {}

    /// Finishes the checks on what was read so far.
    fn settle(&self) -> Result<()> {
        Ok(())
    }
}

impl ByteSource for Vec<u8> {
    fn name(&self) -> String {
        "bytes in memory".into()
    }

    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let bytes = self.get(offset as usize..).and_then(|rest| rest.get(..out.len()));
        out.copy_from_slice(bytes.ok_or_else(|| Error::damaged("the data ends early"))?);
        Ok(())
    }

    fn version(&self) -> String {
        blake3::hash(self).to_string()
    }
}

/// A checkpoint can have thousands of files and a process only 256 open, so old ones are closed.
const MOST_OPEN: usize = 96;
static OPEN: Mutex<VecDeque<Arc<File>>> = Mutex::new(VecDeque::new());

/// A transpose makes millions of short reads. Threads that share a handle would spend more time on its counters
/// than on the bytes, so a thread opens its own after so many such reads of one file in a row.
const LONG_STREAK: usize = 64;
const SHORT_READ: usize = 16 << 10;

#[derive(Default)]
struct Streak {
    /// The file's [`FileSource::number`].
    file: u64,
    reads: usize,
    handle: Weak<File>,
}

thread_local! {
    static STREAK: RefCell<Streak> = RefCell::default();
}

/// A file, opened again whenever it is needed and must then still be the same.
pub struct FileSource {
    /// No other has the same.
    number: u64,
    path: PathBuf,
    stamp: Stamp,
    /// When the inode last changed. Unlike the time of modification, no program can set it back.
    changed: (i64, i64),
    handle: RwLock<Weak<File>>,
}

#[derive(PartialEq)]
struct Stamp {
    size: u64,
    modified: (i64, i64),
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self { size: metadata.len(), modified: (metadata.mtime(), metadata.mtime_nsec()) }
    }
}

impl FileSource {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let metadata = path.metadata().map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::damaged(format!("{} is missing", path.display())),
            _ => Error::from(error).context(path.display()),
        })?;
        // Opening a pipe would block.
        ensure!(metadata.is_file(), "{} is not a regular file", path.display());
        let changed = (metadata.ctime(), metadata.ctime_nsec());
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let number = OPENED.fetch_add(1, Relaxed);
        Ok(Arc::new(Self {
            number,
            path: path.into(),
            stamp: metadata.into(),
            changed,
            handle: RwLock::default(),
        }))
    }

    fn file(&self) -> Result<Arc<File>> {
        if let Some(file) = self.handle.read().unwrap_or_else(PoisonError::into_inner).upgrade() {
            return Ok(file);
        }
        let file = self.new_handle()?;
        *self.handle.write().unwrap_or_else(PoisonError::into_inner) = Arc::downgrade(&file);
        Ok(file)
    }

    fn file_for_short_read(&self, streak: &mut Streak) -> Result<Arc<File>> {
        if streak.file != self.number {
            *streak = Streak { file: self.number, ..Streak::default() };
        }
        if let Some(own) = streak.handle.upgrade() {
            return Ok(own);
        }
        streak.reads += 1;
        if !streak.reads.is_multiple_of(LONG_STREAK) {
            return self.file();
        }
        self.new_handle().inspect(|own| streak.handle = Arc::downgrade(own))
    }

    fn new_handle(&self) -> Result<Arc<File>> {
        let file = Arc::new(File::open(&self.path).context(self.path.display())?);
        self.check_unchanged(file.metadata())?;
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if open.len() == MOST_OPEN {
            open.pop_front();
        }
        open.push_back(file.clone());
        Ok(file)
    }

    fn check_unchanged(&self, now: std::io::Result<Metadata>) -> Result<()> {
        let now = Stamp::from(now.context(self.path.display())?);
        let change = if now.size < self.stamp.size { "was truncated" } else { "changed" };
        ensure!(
            now == self.stamp,
            "{} {change} while it was being read", self.path.display();
            "wait until whatever writes it has finished"
        );
        Ok(())
    }
}

impl ByteSource for FileSource {
    fn name(&self) -> String {
        self.path.display().to_string()
    }

    fn size(&self) -> u64 {
        self.stamp.size
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let file = match out.len() < SHORT_READ {
            true => STREAK.with_borrow_mut(|streak| self.file_for_short_read(streak))?,
            false => self.file()?,
        };
        file.read_exact_at(out, offset).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => truncated(self, offset.saturating_add(out.len() as u64)),
            _ => Error::from(error).context(self.path.display()),
        })
    }

    fn version(&self) -> String {
        let Stamp { size, modified } = self.stamp;
        // The Hub's cache names a file by its content, so each machine may have its own copy.
        let target = self.path.read_link().ok();
        let blob = target.filter(|target| target.parent().is_some_and(|folder| folder.ends_with("../blobs")));
        let name = blob.as_ref().unwrap_or(&self.path).file_name().unwrap_or_default().display();
        match blob {
            Some(_) => format!("{name} {size}"),
            None => format!("{name} {size} {modified:?} {:?}", self.changed),
        }
    }

    fn path(&self) -> Option<&Path> {
        Some(&self.path)
    }

    fn is_whole_file(&self) -> bool {
        true
    }

    fn local_file(&self) -> Result<Option<Arc<File>>> {
        self.file().map(Some)
    }

    fn settle(&self) -> Result<()> {
        self.check_unchanged(self.path.metadata())
    }
}

pub(super) fn truncated(source: &dyn ByteSource, needed: u64) -> Error {
    Error::damaged(format!("{} is truncated: it ends before byte {needed}", source.name()))
        .hint("copy or download it again")
}
