//! Files that a checkpoint names, and files laid out for a plan.

use std::collections::HashMap;
use std::ffi::OsString;
use std::ops::Range;
use std::path::{Component, Path};
use std::sync::Arc;

use rayon::prelude::*;

use crate::checkpoint::Tensors;
use crate::engine::{PlannedFile, Span};
use crate::error::{AddContext, Error, Result};
use crate::tensor::{ByteSource, FileSource, Tensor};

const LONGEST_SHORT_TEXT: u64 = 1 << 20;
/// git-lfs's own limit.
const LONGEST_POINTER: u64 = 1024;

/// A range of a source.
#[derive(Clone)]
pub struct Place {
    pub source: Arc<dyn ByteSource>,
    pub range: Range<u64>,
}

impl Place {
    pub fn whole(source: Arc<dyn ByteSource>) -> Self {
        Self { range: 0..source.size(), source }
    }

    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }
}

/// Fails if a file name that a checkpoint gives would lead out of its folder.
pub fn check_inside(name: &str) -> Result<()> {
    let plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if name.is_empty() || name.contains('\0') || !Path::new(name).components().all(plain) {
        return Err(Error::damaged(format!("the file name {name:?} leads outside the checkpoint")));
    }
    Ok(())
}

/// Fails if git-lfs has left a pointer in place of the content.
pub fn refuse_pointer(source: &dyn ByteSource) -> Result<()> {
    const POINTER: &[u8] = b"version https://git-lfs";
    let mut start = [0; POINTER.len()];
    if source.size() < LONGEST_POINTER && source.read_at(0, &mut start).is_ok() && start == POINTER {
        let error = Error::damaged(format!("{} is a git-lfs pointer, not the file itself", source.name()));
        return Err(error.hint("run `git lfs pull` in that repository"));
    }
    Ok(())
}

/// Fails unless the source has `needed` bytes.
pub fn check_length(source: &dyn ByteSource, needed: u64) -> Result<()> {
    if source.size() >= needed {
        return Ok(());
    }
    refuse_pointer(source)?;
    let (name, size) = (source.name(), source.size());
    Err(Error::damaged(format!("{name} is truncated: it has {size} bytes and needs at least {needed}"))
        .hint("copy or download it again"))
}

/// All of a file of at most `most` bytes.
pub fn read_whole(source: &dyn ByteSource, most: u64) -> Result<Vec<u8>> {
    refuse_pointer(source)?;
    if source.size() > most {
        return Err(Error::damaged(format!("{} is larger than the limit of {most} bytes", source.name())));
    }
    let mut bytes = vec![0; source.size() as usize];
    source.read_at(0, &mut bytes)?;
    Ok(bytes)
}

/// All of a text file of a few lines, trimmed.
pub fn read_short_text(path: &Path) -> Result<String> {
    let bytes = read_whole(FileSource::open(path)?.as_ref(), LONGEST_SHORT_TEXT)?;
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').trim().into())
}

/// Reads files in parallel. Of several failures it is always the first file's that is returned.
pub fn read_each<'a, F: Sync, T: Send>(
    files: &'a [F],
    read: impl Fn(&'a F) -> Result<T> + Send + Sync,
) -> Result<Vec<T>> {
    files.par_iter().map(read).collect::<Vec<_>>().into_iter().collect()
}

/// The names in a folder, sorted. One that is not UTF-8 is no name that a format knows, and is left out.
pub fn names_in(dir: &Path) -> Result<Vec<String>> {
    Ok(entries_in(dir)?.into_iter().filter_map(|name| name.into_string().ok()).collect())
}

/// As [`names_in`], where no file may be passed over.
pub fn all_names_in(dir: &Path) -> Result<Vec<String>> {
    let refuse =
        |name| Error::new(format!("the name of {} is not UTF-8", dir.join(name).display())).hint("rename it");
    entries_in(dir)?.into_iter().map(|name| name.into_string().map_err(refuse)).collect()
}

fn entries_in(dir: &Path) -> Result<Vec<OsString>> {
    let names = dir.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let mut names: Vec<OsString> = names.context(dir.display())?;
    names.sort();
    Ok(names)
}

/// The data files of one checkpoint, each opened once.
pub struct DataFiles<'a> {
    dir: &'a Path,
    opened: HashMap<&'a str, Arc<dyn ByteSource>>,
}

impl<'a> DataFiles<'a> {
    pub fn new(dir: &'a Path) -> Self {
        Self { dir, opened: HashMap::new() }
    }

    pub fn open(&mut self, name: &'a str) -> Result<Arc<dyn ByteSource>> {
        if let Some(file) = self.opened.get(name) {
            return Ok(file.clone());
        }
        check_inside(name)?;
        let file: Arc<dyn ByteSource> = FileSource::open(&self.dir.join(name))
            .map_err(|error| error.hint("the checkpoint is incomplete; copy all of its files"))?;
        self.opened.insert(name, file.clone());
        Ok(file)
    }
}

/// An output file that grows at its end.
pub struct FileBuilder {
    file: PlannedFile,
    size: u64,
}

impl FileBuilder {
    pub fn new(path: impl Into<String>) -> Self {
        Self::with_capacity(path, 0)
    }

    pub fn with_capacity(path: impl Into<String>, spans: usize) -> Self {
        Self { file: PlannedFile { path: path.into(), spans: Vec::with_capacity(spans) }, size: 0 }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn bytes(&mut self, bytes: impl Into<Arc<Vec<u8>>>) {
        let bytes = bytes.into();
        self.size += bytes.len() as u64;
        self.file.spans.push(Span::Bytes(bytes));
    }

    pub fn spans(&mut self, spans: Vec<Span>) {
        self.size += spans.iter().map(Span::size).sum::<u64>();
        self.file.spans.extend(spans);
    }

    /// Zeros up to this offset.
    pub fn skip_to(&mut self, offset: u64) {
        if offset > self.size {
            self.file.spans.push(Span::Gap(offset - self.size));
            self.size = offset;
        }
    }

    /// The tensor's bytes, whose CRC-32 goes to the offsets `crc_at`. `name` is for messages.
    pub fn tensor(&mut self, name: Arc<str>, tensor: Tensor, crc_at: Option<[u64; 2]>) {
        if tensor.bytes() > 0 {
            self.size += tensor.bytes() as u64;
            self.file.spans.push(Span::Tensor { name, tensor, crc_at });
        }
    }

    pub fn finish(mut self) -> PlannedFile {
        self.file.spans.shrink_to_fit();
        self.file
    }
}

/// Copies of side files, under `folder`, which is empty or ends in a slash.
pub fn copies(folder: &str, files: &Tensors) -> impl Iterator<Item = PlannedFile> {
    files.iter().map(move |(name, bytes)| {
        let mut file = FileBuilder::new(format!("{folder}{name}"));
        file.tensor(name.as_str().into(), bytes.clone(), None);
        file.finish()
    })
}
