//! Files that a checkpoint names, and files laid out for a plan.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::engine::{PlannedFile, Span};
use crate::error::{Context, Error, Result};
use crate::tensor::{FileSource, Source, Tensor};

/// Where a file that a checkpoint names lies. The name cannot lead out of the folder.
pub fn inside(dir: &Path, name: &str) -> Result<PathBuf> {
    let plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if name.is_empty() || name.contains('\0') || !Path::new(name).components().all(plain) {
        return Err(Error::damaged(format!("the file name {name:?} leads outside the checkpoint")));
    }
    Ok(dir.join(name))
}

/// Fails if git-lfs has left a pointer in place of the content.
pub fn refuse_pointer(source: &dyn Source) -> Result<()> {
    const POINTER: &[u8] = b"version https://git-lfs";
    let mut start = [0; POINTER.len()];
    if source.size() < 1024 && source.read_at(0, &mut start).is_ok() && start == POINTER {
        let error = Error::damaged(format!("{} is a git-lfs pointer, not the file itself", source.name()));
        return Err(error.hint("run `git lfs pull` in that repository"));
    }
    Ok(())
}

/// Fails unless the source has `needed` bytes.
pub fn check_length(source: &dyn Source, needed: u64) -> Result<()> {
    if source.size() >= needed {
        return Ok(());
    }
    refuse_pointer(source)?;
    let (name, size) = (source.name(), source.size());
    Err(Error::damaged(format!("{name} is truncated: it has {size} bytes and needs at least {needed}"))
        .hint("copy or download it again"))
}

/// All of a text file of a few lines.
pub fn read_short_text(path: &Path) -> Result<String> {
    let file = FileSource::open(path)?;
    if file.size() > 1 << 20 {
        return Err(Error::damaged(format!("{} is larger than the limit of 1 MiB", path.display())));
    }
    let bytes = Tensor::from_source(file).to_bytes()?;
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').trim().into())
}

/// The names in a folder, sorted.
pub fn names_in(dir: &Path) -> Result<Vec<String>> {
    let entries = dir.read_dir().context(dir.display())?;
    let name = |entry: std::io::Result<std::fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
    let mut names = entries.map(name).collect::<Result<Vec<String>>>().context(dir.display())?;
    names.sort();
    Ok(names)
}

/// The data files of one checkpoint, each opened once.
pub struct DataFiles<'a> {
    dir: &'a Path,
    opened: HashMap<&'a str, Arc<dyn Source>>,
}

impl<'a> DataFiles<'a> {
    pub fn new(dir: &'a Path) -> Self {
        Self { dir, opened: HashMap::new() }
    }

    pub fn open(&mut self, name: &'a str) -> Result<Arc<dyn Source>> {
        if let Some(file) = self.opened.get(name) {
            return Ok(file.clone());
        }
        let file: Arc<dyn Source> = FileSource::open(&inside(self.dir, name)?)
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
        Self { file: PlannedFile { path: path.into(), spans: Vec::new() }, size: 0 }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.size += bytes.len() as u64;
        match self.file.spans.last_mut() {
            Some(Span::Bytes(last)) => {
                // There are two of these calls for each of 100,000 chunks: keep no spare room.
                last.reserve_exact(bytes.len());
                last.extend(bytes);
            }
            _ => self.file.spans.push(Span::Bytes(bytes.into())),
        }
    }

    /// The tensor's bytes, whose CRC-32 goes to the offsets `crc_at`.
    pub fn tensor(&mut self, name: String, tensor: Tensor, crc_at: Vec<u64>) {
        if tensor.bytes() > 0 {
            self.size += tensor.bytes() as u64;
            self.file.spans.push(Span::Tensor { name, tensor, crc_at });
        }
    }

    pub fn finish(self) -> PlannedFile {
        self.file
    }
}

/// Copies of side files, under `folder`, which is empty or ends in a slash.
pub fn copies<'a>(
    folder: &str,
    files: impl IntoIterator<Item = (&'a String, &'a Tensor)>,
) -> impl Iterator<Item = PlannedFile> {
    files.into_iter().map(move |(name, bytes)| {
        let mut file = FileBuilder::new(format!("{folder}{name}"));
        file.tensor(name.clone(), bytes.clone(), Vec::new());
        file.finish()
    })
}
