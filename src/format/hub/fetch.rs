//! Turns an id into a folder, downloading no more than the command needs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;

use super::cache::{Cache, variable};
use super::client::{Client, Failure};
use super::listing::{Listed, list};
use super::remote::RemoteFile;
use super::{Event, Id, report};
use crate::error::{Context, Error, Result, ensure};
use crate::format::hf::{self, Folder, Need};
use crate::tensor::Source;

const PARALLEL_DOWNLOADS: usize = 8;
const DESCRIPTIONS: [&str; 4] =
    ["config.json", "adapter_config.json", "model.safetensors.index.json", "pytorch_model.bin.index.json"];

pub fn fetch(id: &Id, need: Need) -> Result<Folder> {
    let cache = Cache::of(id);
    let cached = cache.commit_of(&id.revision).map(|commit| Folder::from(&cache.snapshot(&commit)));
    let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
    if variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE")).is_some_and(is_on) {
        let cause = format!(
            "{id} does not exist as a folder or in {}, and HF_HUB_OFFLINE is set",
            cache.root.display()
        );
        let usable = cached.filter(|folder| need == Need::Headers || holds_weights(folder));
        return usable.ok_or_else(|| Error::new(cause).hint("unset HF_HUB_OFFLINE to download it"));
    }
    let client = Arc::new(Client::new(id)?);
    match (list(&client), cached.filter(|folder| need == Need::Headers || holds_weights(folder))) {
        (Ok((commit, files)), _) => assemble(&client, &cache, &commit, files, need).context(id),
        (Err(Failure::Unreachable(error) | Failure::Passing(error, _)), Some(folder)) => {
            report(Event::Note(format!("{error}; using the cached {folder}")));
            Ok(folder)
        }
        (Err(Failure::Unreachable(error)), None) => {
            Err(error.context(format!("{id} does not exist as a folder")))
        }
        (Err(failure), _) => Err(Error::from(failure).context(id)),
    }
}

/// Whether a snapshot is more than what an `inspect` left.
fn holds_weights(folder: &Folder) -> bool {
    folder.names().is_ok_and(|names| {
        names.iter().any(|name| !DESCRIPTIONS.contains(&name.as_str()) && !hf::is_side_file(name))
    }) || !folder.has("config.json")
}

fn assemble(
    client: &Arc<Client>,
    cache: &Cache,
    commit: &str,
    files: Vec<Listed>,
    need: Need,
) -> Result<Folder> {
    let files: Vec<_> =
        files.into_iter().map(|file| Arc::new(RemoteFile::new(client.clone(), commit, file))).collect();
    let folder = || {
        let absent = files.iter().filter(|remote| !cache.has(commit, &remote.file));
        let remote: BTreeMap<_, _> =
            absent.map(|remote| (remote.file.path.clone(), remote.clone() as Arc<dyn Source>)).collect();
        Folder { path: cache.snapshot(commit), remote }
    };
    let download = |wanted: &dyn Fn(&str) -> bool| {
        let files = files.iter().map(|remote| &remote.file);
        download(
            client,
            cache,
            commit,
            files.filter(|file| wanted(&file.path) && !cache.has(commit, file)).collect(),
        )
    };
    let has = |wanted: &dyn Fn(&str) -> bool| files.iter().any(|remote| wanted(&remote.file.path));

    download(&|path| DESCRIPTIONS.contains(&path))?;
    let described = has(&|path| DESCRIPTIONS.contains(&path));
    let weights = if described { hf::weight_files(&folder())? } else { Vec::new() };
    if need == Need::Whole {
        // Side files first, so that a snapshot with weights has its tokenizer.
        download(&hf::is_side_file)?;
        let is_adapter = |path: &str| path.starts_with("adapter_model.");
        match () {
            () if !weights.is_empty() => download(&|path| weights.iter().any(|shard| shard == path))?,
            () if has(&is_adapter) => download(&is_adapter)?,
            () => download(&|_| true)?,
        }
    } else if !folder().remote.is_empty() {
        let streamable = !weights.is_empty() && weights.iter().all(|shard| shard.ends_with(".safetensors"));
        ensure!(
            described && (need == Need::Headers || streamable),
            "only a model in safetensors can be read without downloading it";
            "download it first, by converting it without --stream or --dry-run"
        );
    }
    cache.remember(&client.id.revision, commit)?;
    Ok(folder())
}

fn download(client: &Client, cache: &Cache, commit: &str, files: Vec<&Listed>) -> Result<()> {
    if files.is_empty() {
        return Ok(());
    }
    let (done, total) =
        (AtomicU64::new(0), files.iter().fold(0u64, |sum, file| sum.saturating_add(file.size)));
    let advance = |bytes| report(Event::Downloaded { done: done.fetch_add(bytes, Relaxed) + bytes, total });
    let threads = rayon::ThreadPoolBuilder::new().num_threads(PARALLEL_DOWNLOADS.min(files.len())).build();
    let one = |file: &&Listed| cache.download(client, commit, file, &advance).context(&file.path);
    let result = threads.map_err(Error::new)?.install(|| files.par_iter().with_max_len(1).try_for_each(one));
    report(Event::DownloadEnded);
    result
}
