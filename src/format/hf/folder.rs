//! Finds the folder that a source names, on disk or on the Hub.

use std::collections::BTreeMap;
use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{Context, Result, bail, ensure, some_of};
use crate::format::{files, hub};
use crate::tensor::{FileSource, Source};

/// The largest published index, of a trillion parameters, has 14 MB.
const LONGEST_TEXT: u64 = 64 << 20;

/// How much of a Hub repository a command needs on disk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// Download the model into the cache.
    Whole,
    /// Download the config and index. Anything else is read over the network if it is read at all.
    Headers,
    /// As `Headers`, for a command that will read all the weights.
    Stream,
}

/// A local folder, and those of its files that stay on the Hub.
#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
    pub(in crate::format) remote: BTreeMap<String, Arc<dyn Source>>,
}

impl Folder {
    /// A local path, which may be any level of a Hub cache, or else `org/name[@revision]`.
    pub fn find(source: &Path, need: Need) -> Result<Self> {
        if source.try_exists().context(source.display())? {
            return Ok(Self::from(&within_cache(source)?));
        }
        match source.to_str().and_then(hub::Id::parse) {
            Some(id) => hub::fetch(&id, need),
            None => bail!(
                "{} does not exist", source.display();
                "give a folder, or a Hub id such as org/name[@revision]"
            ),
        }
    }

    /// Whether the folder lists a file, be it only as a broken link.
    pub fn has(&self, name: &str) -> bool {
        self.remote.contains_key(name) || self.path.join(name).symlink_metadata().is_ok()
    }

    pub fn open(&self, name: &str) -> Result<Arc<dyn Source>> {
        match self.remote.get(name) {
            Some(source) => Ok(source.clone()),
            None => Ok(FileSource::open(&self.path.join(name))?),
        }
    }

    /// All of a config or an index.
    pub(super) fn read_text(&self, name: &str) -> Result<Vec<u8>> {
        let source = self.open(name)?;
        files::refuse_pointer(source.as_ref())?;
        ensure!(source.size() <= LONGEST_TEXT, "{} passes the limit of {LONGEST_TEXT} bytes", source.name());
        let mut bytes = vec![0; source.size() as usize];
        source.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// The names at the top of the folder, sorted.
    pub fn names(&self) -> Result<Vec<String>> {
        let mut names = entries(&self.path)?;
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

impl From<&Self> for Folder {
    fn from(folder: &Self) -> Self {
        folder.clone()
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

impl fmt::Debug for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}

/// The names in a local folder, sorted.
pub(super) fn entries(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).context(folder.display())? {
        let entry = entry.context(folder.display())?;
        match entry.file_name().into_string() {
            Ok(name) => names.push(name),
            Err(_) => bail!("the name of {} is not UTF-8", entry.path().display(); "rename it"),
        }
    }
    names.sort();
    Ok(names)
}

/// The snapshot that a level of the Hub's cache stands for. Any other path is returned as it is.
fn within_cache(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() || path.join(super::CONFIG).exists() {
        return Ok(path.into());
    }
    if path.join("snapshots").is_dir() {
        return snapshot(path);
    }
    let real = path.canonicalize().context(path.display())?;
    if ["snapshots", "blobs", "refs"].iter().any(|level| real.ends_with(level))
        && let Some(repository) = real.parent().filter(|parent| parent.join("snapshots").is_dir())
    {
        return snapshot(repository);
    }
    let cache = if path.join("hub").is_dir() { path.join("hub") } else { path.into() };
    let mut models = entries(&cache)?;
    models.retain(|name| name.starts_with("models--") && cache.join(name).join("snapshots").is_dir());
    match models.as_slice() {
        [] => Ok(path.into()),
        [only] => snapshot(&cache.join(only)),
        _ => bail!(
            "{} is a Hub cache with several models: {}", cache.display(), some_of(&models);
            "give one of those folders, or the model's id"
        ),
    }
}

fn snapshot(repository: &Path) -> Result<PathBuf> {
    let snapshots = repository.join("snapshots");
    let mut commits = entries(&snapshots)?;
    commits.retain(|name| snapshots.join(name).is_dir());
    let main = fs::read_to_string(repository.join("refs/main")).unwrap_or_default();
    match (commits.iter().find(|commit| *commit == main.trim()), commits.as_slice()) {
        (Some(commit), _) | (None, [commit]) => Ok(snapshots.join(commit)),
        (None, []) => bail!("{} is empty", snapshots.display(); "download the model again"),
        (None, _) => bail!(
            "{} holds several revisions and none is main: {}", snapshots.display(), some_of(&commits);
            "give one of those folders"
        ),
    }
}
