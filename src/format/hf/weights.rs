//! Decides which files are the model, and checks them against the index.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;

use super::{Folder, INDEX, PICKLED_INDEX, PICKLED_SINGLE_FILE, SINGLE_FILE};
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Error, Result, ensure, some_of};
use crate::format::{files, safetensors, torch_save};
use crate::tensor::ByteSource;

#[derive(Default, Deserialize)]
struct Index {
    /// The shard of each tensor.
    weight_map: BTreeMap<String, String>,
}

/// The files that hold the weights, and the index that lists them. That is empty if none does.
struct Listing {
    shards: Vec<String>,
    index: Index,
}

/// A way to store weights, under the names that transformers gives it.
struct WeightFiles {
    single_file: &'static str,
    index: &'static str,
    read: fn(Arc<dyn ByteSource>) -> Result<Tensors>,
}

/// In order of preference.
const WEIGHT_FILES: [WeightFiles; 2] = [
    WeightFiles { single_file: SINGLE_FILE, index: INDEX, read: safetensors::read },
    WeightFiles { single_file: PICKLED_SINGLE_FILE, index: PICKLED_INDEX, read: torch_save::read_state_dict },
];

/// Whether the folder holds a model's weights, whole or not.
pub fn has_weights(folder: &Folder) -> bool {
    WeightFiles::of(folder).is_in(folder)
}

/// The files that hold the weights, be they there or not.
pub fn weight_files(folder: &Folder) -> Result<Vec<String>> {
    Ok(WeightFiles::of(folder).list(folder)?.shards)
}

pub(super) fn read(folder: &Folder) -> Result<Tensors> {
    let storage = WeightFiles::of(folder);
    let Listing { shards, index } = storage.list(folder)?;
    ensure!(
        !shards.is_empty(),
        "{folder} has no weights: neither {SINGLE_FILE} nor {INDEX} is there";
        "download the whole model"
    );
    let read = files::read_each(&shards, |shard| Ok((shard.as_str(), (storage.read)(folder.open(shard)?)?)));
    let tensors = join(folder, read.map_err(|error| error.hint("copy or download it again"))?, &index)?;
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
    let storage = WeightFiles::of(folder);
    let Listing { shards, index } = storage.list(folder)?;
    let read = files::read_each(&shards, |shard| {
        let present = folder.open(shard).ok().filter(|file| files::refuse_pointer(file.as_ref()).is_ok());
        present.map(|file| Ok((shard.as_str(), (storage.read)(file)?))).transpose()
    })?;
    let read: Vec<_> = read.into_iter().flatten().collect();
    // Without an index, the names in some of the shards would pass for all of them.
    let knows_all = !index.weight_map.is_empty() || read.len() == shards.len();
    let tensors = if knows_all { join(folder, read, &index)? } else { Tensors::new() };
    let names = tensors.keys().cloned().chain(index.weight_map.into_keys()).collect();
    Ok((tensors, names))
}

impl WeightFiles {
    fn of(folder: &Folder) -> &'static Self {
        WEIGHT_FILES.iter().find(|storage| storage.is_in(folder)).unwrap_or(&WEIGHT_FILES[0])
    }

    fn is_in(&self, folder: &Folder) -> bool {
        folder.has(self.index) || !self.unlisted_shards(folder).is_ok_and(|shards| shards.is_empty())
    }

    fn list(&self, folder: &Folder) -> Result<Listing> {
        let unlisted = || Ok(Listing { shards: self.unlisted_shards(folder)?, index: Index::default() });
        if !folder.has(self.index) {
            return unlisted();
        }
        let listing = self.read_index(folder);
        // As in transformers, the single file wins over an index left from an earlier save, unless
        // that index counts it as one shard among others.
        let extends_single_file = |Listing { shards, .. }: &Listing| {
            shards.len() > 1
                && shards.iter().any(|shard| shard == self.single_file)
                && shards.iter().all(|shard| folder.has(shard))
        };
        if folder.has(self.single_file) && !listing.as_ref().is_ok_and(extends_single_file) {
            return unlisted();
        }
        listing
    }

    fn read_index(&self, folder: &Folder) -> Result<Listing> {
        let (text, path) = (folder.read(self.index)?, folder.path.join(self.index));
        let index: Index = serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text))
            .map_err(|error| Error::damaged(format!("{} is not a valid index: {error}", path.display())))?;
        let shards: Vec<String> =
            BTreeSet::from_iter(index.weight_map.values()).into_iter().cloned().collect();
        shards.iter().try_for_each(|shard| files::check_inside(shard)).context(path.display())?;
        Ok(Listing { shards, index })
    }

    /// The weights of a folder with no index: the single file, or a numbered series, gaps included.
    fn unlisted_shards(&self, folder: &Folder) -> Result<Vec<String>> {
        if folder.has(self.single_file) {
            return Ok(vec![self.single_file.into()]);
        }
        let mut totals: BTreeSet<usize> =
            folder.names()?.iter().filter_map(|name| self.total_in(name)).collect();
        let total = totals.pop_first().unwrap_or(0);
        ensure!(
            totals.is_empty(),
            "{folder} has shards of several saves and no {}", self.index; "remove the stale shards"
        );
        Ok((1..=total).map(|number| shard_name(self.single_file, number, total)).collect())
    }

    /// How many shards there are, if this is the name of one.
    fn total_in(&self, name: &str) -> Option<usize> {
        let (number, total) = name.split_once('-')?.1.split_once('.')?.0.split_once("-of-")?;
        let total = total.parse::<u16>().ok()?.into();
        (name == shard_name(self.single_file, number.parse().ok()?, total)).then_some(total)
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
