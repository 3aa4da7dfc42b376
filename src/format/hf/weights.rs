//! Decides which files are the model, and checks them against the index.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rayon::prelude::*;
use serde::Deserialize;

use super::{Folder, INDEX, SINGLE_FILE};
use crate::checkpoint::Tensors;
use crate::error::{Context, Error, Result, bail, ensure, some_of};
use crate::format::{files, safetensors, torch_save};
use crate::tensor::Source;

#[derive(Default, Deserialize)]
struct Index {
    /// The shard of each tensor.
    weight_map: BTreeMap<String, String>,
}

/// A way to store weights, under the names that transformers gives it.
struct Storage {
    single_file: &'static str,
    index: &'static str,
    read: fn(Arc<dyn Source>) -> Result<Tensors>,
}

/// In order of preference.
const STORAGES: [Storage; 2] = [
    Storage { single_file: SINGLE_FILE, index: INDEX, read: safetensors::read },
    Storage {
        single_file: "pytorch_model.bin",
        index: "pytorch_model.bin.index.json",
        read: torch_save::read_state_dict,
    },
];

impl Storage {
    fn is_in(&self, folder: &Folder) -> bool {
        folder.has(self.index) || self.unlisted_shards(folder).map_or(true, |shards| !shards.is_empty())
    }

    fn of(folder: &Folder) -> &'static Self {
        STORAGES.iter().find(|storage| storage.is_in(folder)).unwrap_or(&STORAGES[0])
    }
}

/// Whether the folder holds a model's weights, whole or not.
pub fn has_weights(folder: &Folder) -> bool {
    Storage::of(folder).is_in(folder)
}

/// The files that hold the weights, be they there or not.
pub fn weight_files(folder: &Folder) -> Result<Vec<String>> {
    Ok(Storage::of(folder).list(folder)?.0)
}

pub(super) fn read(folder: &Folder) -> Result<Tensors> {
    let storage = Storage::of(folder);
    let (shards, index) = storage.list(folder)?;
    ensure!(
        !shards.is_empty(),
        "{folder} has no weights: neither {SINGLE_FILE} nor {INDEX} is there";
        "download the whole model"
    );
    let read = shards.par_iter().map(|shard| Ok((shard.as_str(), (storage.read)(folder.open(shard)?)?)));
    // Collected in order, so that the same fault is reported each time.
    let read: Vec<Result<_>> = read.collect();
    let read =
        read.into_iter().collect::<Result<_>>().map_err(|error| error.hint("copy or download it again"));
    let tensors = join(folder, read?, &index)?;
    let mut absent = index.weight_map.iter().filter(|(name, _)| !tensors.contains_key(*name)).peekable();
    if absent.peek().is_some() {
        let absent = some_of(absent.map(|(name, shard)| format!("{name} ({shard})")));
        let error = Error::damaged(format!("{folder}: the index lists tensors that are missing: {absent}"));
        return Err(error.hint("the index and the shards are from different saves; download them again"));
    }
    Ok(tensors)
}

/// The tensors of the shards that were downloaded, and the names of all.
pub(super) fn read_present(folder: &Folder) -> Result<(Tensors, BTreeSet<String>)> {
    let storage = Storage::of(folder);
    let (shards, index) = storage.list(folder)?;
    let read = shards.par_iter().filter_map(|shard| {
        let source = folder.open(shard).ok()?;
        files::refuse_pointer(source.as_ref()).ok()?;
        Some((storage.read)(source).map(|tensors| (shard.as_str(), tensors)))
    });
    let read: Vec<_> = read.collect::<Result<_>>()?;
    // Some of the names would pass for all of them.
    let known = !index.weight_map.is_empty() || read.len() == shards.len();
    let tensors = if known { join(folder, read, &index)? } else { Tensors::new() };
    let names = tensors.keys().cloned().chain(index.weight_map.into_keys()).collect();
    Ok((tensors, names))
}

impl Storage {
    fn list(&self, folder: &Folder) -> Result<(Vec<String>, Index)> {
        if !folder.has(self.index) {
            return Ok((self.unlisted_shards(folder)?, Index::default()));
        }
        let index = self.read_index(folder);
        let shards: BTreeSet<&String> = index.iter().flat_map(|index| index.weight_map.values()).collect();
        // As in transformers, the single file wins over an index left from an earlier save, unless
        // that index counts it as one shard among others.
        let extended = shards.iter().any(|shard| *shard == self.single_file)
            && shards.len() > 1
            && shards.iter().all(|shard| folder.has(shard));
        if folder.has(self.single_file) && !extended {
            return Ok((vec![self.single_file.into()], Index::default()));
        }
        Ok((shards.into_iter().cloned().collect(), index?))
    }

    fn read_index(&self, folder: &Folder) -> Result<Index> {
        let (text, path) = (folder.read_text(self.index)?, folder.path.join(self.index));
        let index: Index = serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text))
            .map_err(|error| Error::damaged(format!("{} is not a valid index: {error}", path.display())))?;
        for shard in index.weight_map.values().collect::<BTreeSet<_>>() {
            files::inside(&folder.path, shard).context(path.display())?;
        }
        Ok(index)
    }

    /// The weights of a folder with no index: the single file, or a numbered series, gaps included.
    fn unlisted_shards(&self, folder: &Folder) -> Result<Vec<String>> {
        if folder.has(self.single_file) {
            return Ok(vec![self.single_file.into()]);
        }
        let total = |name: &String| {
            let (number, total) = name.split_once('-')?.1.split_once('.')?.0.split_once("-of-")?;
            let total: u16 = total.parse().ok()?;
            (*name == shard_name(self.single_file, number.parse().ok()?, total.into()))
                .then_some(total.into())
        };
        let totals: BTreeSet<usize> = folder.names()?.iter().filter_map(total).collect();
        match totals.iter().collect::<Vec<_>>()[..] {
            [] => Ok(Vec::new()),
            [&total] => Ok((1..=total).map(|number| shard_name(self.single_file, number, total)).collect()),
            _ => {
                bail!("{folder} has shards of several saves and no {}", self.index; "remove the stale shards")
            }
        }
    }
}

/// The name of one shard of what would otherwise be `single_file`.
pub(super) fn shard_name(single_file: &str, number: usize, total: usize) -> String {
    single_file.replacen('.', &format!("-{number:05}-of-{total:05}."), 1)
}

/// A tensor that two shards hold is taken only where the copies are equal.
fn join(folder: &Folder, shards: Vec<(&str, Tensors)>, index: &Index) -> Result<Tensors> {
    let mut all = Tensors::new();
    for (shard, tensors) in shards {
        for (name, tensor) in tensors {
            if let Some(earlier) = all.get(&name)
                && !earlier.same_bytes(&tensor).context(&name)?
            {
                let listed = index.weight_map.get(&name).map_or("none", String::as_str);
                return Err(Error::damaged(format!(
                    "{folder}: {name} is in {shard} and in another shard with other values (the index names {listed})"
                ))
                .hint("loaders disagree on which copy counts; save the model again"));
            }
            all.insert(name, tensor);
        }
    }
    Ok(all)
}
