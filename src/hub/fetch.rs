//! Turns an id into a folder, downloading no more than the command needs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;

use super::cache::Cache;
use super::client::Client;
use super::listing::{Listed, Listing, list};
use super::remote::RemoteFile;
use super::retry::Failure;
use super::{Id, environment};
use crate::context::{self, Event, Task, report};
use crate::error::{AddContext, Error, Result, bail, ensure};
use crate::format::hf::{self, Folder};
use crate::hub::Download;
use crate::tensor::Source;

const PARALLEL_DOWNLOADS: usize = 8;
/// The files that say what a repository is, and which others hold its weights.
const DESCRIPTIONS: [&str; 4] = [hf::CONFIG, hf::ADAPTER_CONFIG, hf::INDEX, hf::PICKLED_INDEX];

pub fn fetch(id: &Id, download: Download) -> Result<Folder> {
    let cache = Cache::of(id);
    let cached = cache.commit_of(&id.revision).map(|commit| Folder::from(&cache.snapshot(&commit)));
    let cached = cached.filter(|folder| download == Download::Headers || holds_weights(folder));
    if environment::is_offline() {
        let Some(folder) = cached else {
            bail!(
                "{id} does not exist as a folder or in {}, and HF_HUB_OFFLINE is set", cache.root.display();
                "unset HF_HUB_OFFLINE to download it"
            );
        };
        return Ok(folder);
    }
    let client = Arc::new(Client::new(id).map_err(|error| neither_folder_nor_id(id, &error))?);
    match (list(&client), cached) {
        (Ok(listing), _) => Snapshot::new(client, cache, listing).fill(download).context(id),
        (Err(Failure::Unreachable(error) | Failure::Passing(error, _)), Some(folder)) => {
            report(Event::Note(&format!("{error}; using the cached {folder}")));
            Ok(folder)
        }
        (Err(failure), _) => Err(neither_folder_nor_id(id, &Error::from(failure))),
    }
}

/// A mistyped `out/dist` has the form of an id, and the Hub's answer alone would send its user after a token.
fn neither_folder_nor_id(id: &Id, refusal: &Error) -> Error {
    let as_id = refusal.way_out().map_or(String::new(), |way_out| format!("; if it is a Hub id, {way_out}"));
    Error::new(format!("{id} does not exist: there is no such folder, and as a Hub id: {refusal}"))
        .hint(format!("if it is a path, check it against the current folder{as_id}"))
}

fn is_description(path: &str) -> bool {
    DESCRIPTIONS.contains(&path)
}

/// Whether a snapshot is more than what an `inspect` left.
fn holds_weights(folder: &Folder) -> bool {
    let is_weights = |name: &String| {
        let is_adapters = [hf::ADAPTER_WEIGHTS, hf::PICKLED_ADAPTER_WEIGHTS].contains(&name.as_str());
        !is_description(name) && (is_adapters || !hf::is_side_file(name))
    };
    !folder.has(hf::CONFIG) || folder.names().is_ok_and(|names| names.iter().any(is_weights))
}

/// The files of one commit, each in the cache or still on the Hub.
struct Snapshot {
    client: Arc<Client>,
    cache: Cache,
    commit: String,
    files: Vec<Listed>,
}

impl Snapshot {
    fn new(client: Arc<Client>, cache: Cache, Listing { commit, files }: Listing) -> Self {
        Self { client, cache, commit, files }
    }

    fn lists(&self, wanted: impl Fn(&str) -> bool) -> bool {
        self.files.iter().any(|file| wanted(&file.path))
    }

    fn absent(&self) -> impl Iterator<Item = &Listed> {
        self.files.iter().filter(|file| !self.cache.has(&self.commit, file))
    }

    fn folder(&self) -> Folder {
        let remote = |file: &Listed| {
            let source: Arc<dyn Source> =
                Arc::new(RemoteFile::new(self.client.clone(), &self.commit, file.clone()));
            (file.path.clone(), source)
        };
        Folder { path: self.cache.snapshot(&self.commit), remote: self.absent().map(remote).collect() }
    }

    fn fill(&self, download: Download) -> Result<Folder> {
        self.download(is_description)?;
        let described = self.lists(is_description);
        let weights = if described { hf::weight_files(&self.folder())? } else { Vec::new() };
        if download == Download::Whole {
            // Side files first, so that a snapshot with weights has its tokenizer.
            self.download(hf::is_side_file)?;
            self.download_weights(&weights)?;
        } else {
            let streamable =
                !weights.is_empty() && weights.iter().all(|shard| shard.ends_with(".safetensors"));
            ensure!(
                self.absent().next().is_none() || described && (download == Download::Headers || streamable),
                "only a model in safetensors can be read without downloading it";
                "download it first, with `hf download` or by converting it without --stream or --dry-run"
            );
        }
        self.cache.remember(&self.client.id.revision, &self.commit)?;
        Ok(self.folder())
    }

    /// A model's shards, or else an adapter's file, or else all of what must be a trainer's checkpoint.
    fn download_weights(&self, shards: &[String]) -> Result<()> {
        let is_adapter = |path: &str| [hf::ADAPTER_WEIGHTS, hf::PICKLED_ADAPTER_WEIGHTS].contains(&path);
        if !shards.is_empty() {
            self.download(|path| shards.iter().any(|shard| shard == path))
        } else if self.lists(is_adapter) {
            self.download(is_adapter)
        } else {
            self.download(|_| true)
        }
    }

    fn download(&self, wanted: impl Fn(&str) -> bool) -> Result<()> {
        let files: Vec<&Listed> = self.absent().filter(|file| wanted(&file.path)).collect();
        if files.is_empty() {
            return Ok(());
        }
        let (done, total) =
            (AtomicU64::new(0), files.iter().map(|file| file.size).fold(0, u64::saturating_add));
        let current = context::current();
        let threads = rayon::ThreadPoolBuilder::new().num_threads(PARALLEL_DOWNLOADS.min(files.len()));
        let threads = threads.start_handler(move |_| current.adopt()).build().map_err(Error::new)?;
        context::during(Task::Downloading, |progress| {
            let advance = |bytes| progress(done.fetch_add(bytes, Relaxed) + bytes, total);
            let one = |file: &&Listed| {
                self.cache.download(&self.client, &self.commit, file, &advance).context(&file.path)
            };
            threads.install(|| files.par_iter().with_max_len(1).try_for_each(one))
        })
    }
}
