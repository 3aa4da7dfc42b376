//! Finds the folder that a source names, on disk or on the Hub.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Download, Id, fetch};
use crate::error::{AddContext, Result, bail, ensure, some_of};
use crate::format::files::names_in;
use crate::format::hf::{CONFIG, Folder};

/// A local path, which may be any level of a Hub cache, or else `org/name[@revision]`.
pub fn find(source: &Path, download: Download) -> Result<Folder> {
    if source.try_exists().context(source.display())? {
        return Ok(Folder::from(&within_cache(source)?));
    }
    let text = source.to_string_lossy();
    if let Some(id) = Id::parse(&text) {
        return fetch(&id, download);
    }
    if let Some(id) = Id::of_page(&text) {
        bail!("{text} is a web address"; "give the Hub id, {id}");
    }
    ensure!(!text.contains("://"), "{text} is a URL, which zoo does not read"; "download or mount it, and give that folder");
    bail!("{text} does not exist"; "give a folder, or a Hub id such as org/name[@revision]")
}

/// The snapshot that a level of the Hub's cache stands for. Any other path is returned as it is.
fn within_cache(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() || path.join(CONFIG).exists() {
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
    let mut models = names_in(&cache)?;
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
    let mut commits = names_in(&snapshots)?;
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
