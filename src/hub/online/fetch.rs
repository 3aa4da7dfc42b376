//! Turns an id into a folder, downloading no more than the command needs.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use rayon::prelude::*;

use super::cache::Cache;
use super::client::Client;
use super::download::Downloader;
use super::environment;
use super::listing::{Listed, Listing, list};
use super::remote::{Blocks, RemoteFile};
use super::retry::Failure;
use crate::context::{self, Event, Task, report};
use crate::error::{AddContext, Error, Result, bail, ensure};
use crate::format::files::names_in;
use crate::format::hf::{self, Folder};
use crate::hub::{Download, Id};
use crate::option::{DRY_RUN, STREAM};
use crate::tensor::ByteSource;

const PARALLEL_DOWNLOADS: usize = 8;
/// The files that say what a repository is, and which others hold its weights.
const DESCRIPTIONS: [&str; 6] =
    [hf::CONFIG, hf::ADAPTER_CONFIG, hf::INDEX, hf::PICKLED_INDEX, hf::DIFFUSERS_INDEX, hf::MODEL_INDEX];

pub fn fetch(id: &Id, download: Download) -> Result<Folder> {
    let cache = Cache::of(id);
    let cached = cache.commit_of(&id.revision).map(|commit| Folder::from(&cache.snapshot(&commit)));
    // A trainer's checkpoint has no config, and other names for its weights.
    let cached = cached
        .filter(|folder| download == Download::Headers || !folder.has(hf::CONFIG) || holds_weights(folder));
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
        (Ok(Listing { commit, files }), _) => {
            Snapshot { client, cache, commit, files, downloader: OnceLock::new() }.fill(download).context(id)
        }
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
        !is_description(name) && (is_adapters || hf::is_diffusers_weights(name) || !hf::is_side_file(name))
    };
    folder.names().is_ok_and(|names| names.iter().any(is_weights))
}

/// The files of one commit, each in the cache or still on the Hub.
struct Snapshot {
    client: Arc<Client>,
    cache: Cache,
    commit: String,
    files: Vec<Listed>,
    downloader: OnceLock<Result<Downloader>>,
}

impl Snapshot {
    fn lists(&self, wanted: impl Fn(&str) -> bool) -> bool {
        self.files.iter().any(|file| wanted(&file.path))
    }

    fn absent(&self) -> impl Iterator<Item = &Listed> {
        self.files.iter().filter(|file| !self.cache.has(&self.commit, file))
    }

    fn folder(&self) -> Folder {
        let blocks = Arc::new(Blocks::default());
        let remote = |file: &Listed| {
            let source: Arc<dyn ByteSource> =
                Arc::new(RemoteFile::new(self.client.clone(), blocks.clone(), &self.commit, file.clone()));
            (file.path.clone(), source)
        };
        Folder { path: self.cache.snapshot(&self.commit), remote: self.absent().map(remote).collect() }
    }

    fn fill(&self, download: Download) -> Result<Folder> {
        // Beside cached weights, a new index would send offline readers after shards that are not there.
        if download == Download::Whole || !holds_weights(&Folder::from(&self.cache.snapshot(&self.commit))) {
            self.download(is_description)?;
        }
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
                "download it first, with `hf download` or by converting it without {STREAM} or {DRY_RUN}"
            );
        }
        if download == Download::Whole || !self.revision_is_in_use() {
            self.cache.remember(&self.client.id.revision, &self.commit)?;
        }
        Ok(self.folder())
    }

    /// Whether the ref leads to more than a config and an index. Offline readers follow it, so `inspect`
    /// must not move it from last week's whole model to today's config.
    fn revision_is_in_use(&self) -> bool {
        let commit = self.cache.commit_of(&self.client.id.revision);
        let names = commit.and_then(|commit| names_in(&self.cache.snapshot(&commit)).ok());
        names.is_some_and(|names| !names.iter().all(|name| is_description(name)))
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
        let mut files: Vec<&Listed> = self.absent().filter(|file| wanted(&file.path)).collect();
        if files.is_empty() {
            return Ok(());
        }
        let downloader =
            self.downloader.get_or_init(|| Downloader::new(&self.client, &self.cache, &self.commit));
        let downloader = downloader.as_ref().map_err(Clone::clone)?;
        let done = AtomicU64::new(0);
        let total = files.iter().map(|file| file.size).fold(0, u64::saturating_add);
        let current = context::current();
        let threads = rayon::ThreadPoolBuilder::new().num_threads(PARALLEL_DOWNLOADS.min(files.len()));
        let threads = threads.start_handler(move |_| current.adopt()).build().map_err(Error::new)?;
        // Files with the same content share a partial file, so one thread takes them in turn.
        files.sort_by_key(|file| &file.blob);
        let groups = files.chunk_by(|one, other| one.blob == other.blob).collect::<Vec<_>>();
        context::during(Task::Downloading, |progress| {
            let one = |file: &&Listed| {
                let furthest = Cell::new(0);
                let reach = |position: u64| {
                    let gain = position.min(file.size).saturating_sub(furthest.get());
                    furthest.set(furthest.get() + gain);
                    progress(done.fetch_add(gain, Relaxed) + gain, total);
                };
                let added =
                    self.cache.add(&self.commit, file, |partial| downloader.complete(file, partial, &reach));
                added.map(|()| reach(file.size)).context(&file.path)
            };
            threads.install(|| {
                groups.par_iter().with_max_len(1).try_for_each(|group| group.iter().try_for_each(one))
            })
        })
    }
}
