//! A folder whose files may be on disk or on the Hub.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::config::LONGEST_JSON;
use crate::error::Result;
use crate::format::files::{names_in, read_whole};
use crate::tensor::{ByteSource, FileSource};

/// A local folder, and those of its files that stay on the Hub.
#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
    pub remote: BTreeMap<String, Arc<dyn ByteSource>>,
}

impl Folder {
    /// Whether the folder lists a file, be it only as a broken link.
    pub fn has(&self, name: &str) -> bool {
        self.remote.contains_key(name) || self.path.join(name).symlink_metadata().is_ok()
    }

    pub fn open(&self, name: &str) -> Result<Arc<dyn ByteSource>> {
        match self.remote.get(name) {
            Some(source) => Ok(source.clone()),
            None => Ok(FileSource::open(&self.path.join(name))?),
        }
    }

    /// All of a config or an index.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        read_whole(self.open(name)?.as_ref(), LONGEST_JSON)
    }

    /// One of its subfolders, which need not exist.
    pub fn within(&self, name: &str) -> Self {
        let inner = |(path, file): (&String, &Arc<dyn ByteSource>)| {
            Some((path.strip_prefix(name)?.strip_prefix('/')?.to_owned(), file.clone()))
        };
        Self { path: self.path.join(name), remote: self.remote.iter().filter_map(inner).collect() }
    }

    /// The names at the top of the folder, sorted.
    pub fn names(&self) -> Result<Vec<String>> {
        // A subfolder may be wholly on the Hub.
        let mut names = if self.path.exists() { names_in(&self.path)? } else { Vec::new() };
        names.extend(self.remote.keys().filter(|name| !name.contains('/')).cloned());
        names.sort();
        names.dedup();
        Ok(names)
    }
}

impl<P: AsRef<Path> + ?Sized> From<&P> for Folder {
    fn from(path: &P) -> Self {
        Self { path: path.as_ref().into(), remote: BTreeMap::new() }
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}
