//! Decides which files are the model, and checks them against the index.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;

use super::pipeline::own_folder;
use super::{
    CONFIG, DIFFUSERS_INDEX, DIFFUSERS_SINGLE_FILE, Folder, INDEX, MODEL_INDEX, PICKLED_INDEX,
    PICKLED_SINGLE_FILE, SINGLE_FILE,
};
use crate::checkpoint::Tensors;
use crate::config::Config;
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

type Reader = fn(Arc<dyn ByteSource>) -> Result<Tensors>;

/// A way to store weights, under the names that transformers or diffusers gives it.
struct WeightFiles {
    single_file: String,
    index: String,
    read: Reader,
}

/// The single file, the index and their reader, in order of preference.
const TRANSFORMERS_FILES: [(&str, &str, Reader); 2] = [
    (SINGLE_FILE, INDEX, safetensors::read),
    (PICKLED_SINGLE_FILE, PICKLED_INDEX, torch_save::read_state_dict),
];
const DIFFUSERS_FILES: [(&str, &str, Reader); 2] = [
    (DIFFUSERS_SINGLE_FILE, DIFFUSERS_INDEX, safetensors::read),
    ("diffusion_pytorch_model.bin", "diffusion_pytorch_model.bin.index.json", torch_save::read_state_dict),
];

/// Whether the folder holds a model's weights, whole or not.
pub fn has_weights(folder: &Folder) -> bool {
    let (folder, _) = own_folder(folder);
    !WeightFiles::of(&folder).is_ok_and(|storage| !storage.is_in(&folder))
}

/// The files that hold the weights, be they there or not.
pub fn weight_files(folder: &Folder) -> Result<Vec<String>> {
    let (folder, prefix) = own_folder(folder);
    let shards = WeightFiles::of(&folder)?.list(&folder)?.shards;
    Ok(shards.iter().map(|shard| format!("{prefix}{shard}")).collect())
}

/// The path of the index that would list them.
pub(super) fn index_file(folder: &Folder) -> Result<String> {
    let (folder, prefix) = own_folder(folder);
    Ok(prefix + &WeightFiles::of(&folder)?.index)
}

pub(super) fn read(folder: &Folder) -> Result<Tensors> {
    let storage = WeightFiles::of(folder)?;
    let Listing { shards, index } = storage.list(folder)?;
    ensure!(
        !shards.is_empty(),
        "{folder} has no weights: neither {} nor {} is there", storage.single_file, storage.index;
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
    let storage = WeightFiles::of(folder)?;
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
    /// The usual files, or else the only *variant*, such as `diffusion_pytorch_model.fp16.safetensors`.
    fn of(folder: &Folder) -> Result<Self> {
        let config = folder.read(CONFIG).and_then(|bytes| Config::parse(&bytes));
        let is_diffusers = config.is_ok_and(|config| config.is_diffusers());
        let kinds = if is_diffusers { DIFFUSERS_FILES } else { TRANSFORMERS_FILES };
        let [usual, pickled] =
            kinds.map(|(file, index, read)| Self { single_file: file.into(), index: index.into(), read });
        if usual.is_in(folder) {
            return Ok(usual);
        }
        if pickled.is_in(folder) {
            return Ok(pickled);
        }
        // transformers' models have variants where they are the components of a pipeline.
        let is_component = is_diffusers || folder.path.with_file_name(MODEL_INDEX).exists();
        let names = if is_component { folder.names()? } else { Vec::new() };
        let variants: BTreeSet<&str> = names.iter().filter_map(|name| usual.variant_in(name)).collect();
        ensure!(
            variants.len() < 2,
            "{folder} has its weights only in several variants: {}", some_of(&variants);
            "move all but one of them out of the folder"
        );
        Ok(match variants.first() {
            Some(variant) => Self {
                single_file: usual.single_file.replace(".safetensors", &format!(".{variant}.safetensors")),
                index: usual.index.replace(".json", &format!(".{variant}.json")),
                ..usual
            },
            None => usual,
        })
    }

    /// The `fp16` in the name of a variant's single file or index.
    fn variant_in<'a>(&self, name: &'a str) -> Option<&'a str> {
        let between = |usual: &str| {
            let (start, end) = usual.rsplit_once('.')?;
            name.strip_prefix(start)?.strip_prefix('.')?.strip_suffix(end)?.strip_suffix('.')
        };
        between(&self.single_file).or_else(|| between(&self.index)).filter(|word| !word.contains("-of-"))
    }

    fn is_in(&self, folder: &Folder) -> bool {
        folder.has(&self.index) || !self.unlisted_shards(folder).is_ok_and(|shards| shards.is_empty())
    }

    fn list(&self, folder: &Folder) -> Result<Listing> {
        let unlisted = || Ok(Listing { shards: self.unlisted_shards(folder)?, index: Index::default() });
        if !folder.has(&self.index) {
            return unlisted();
        }
        let listing = self.read_index(folder);
        // As in transformers, the single file wins over an index left from an earlier save, unless
        // that index counts it as one shard among others.
        let extends_single_file = |Listing { shards, .. }: &Listing| {
            shards.len() > 1
                && shards.contains(&self.single_file)
                && shards.iter().all(|shard| folder.has(shard))
        };
        if folder.has(&self.single_file) && !listing.as_ref().is_ok_and(extends_single_file) {
            return unlisted();
        }
        listing
    }

    fn read_index(&self, folder: &Folder) -> Result<Listing> {
        let (text, path) = (folder.read(&self.index)?, folder.path.join(&self.index));
        let index: Index = serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text))
            .map_err(|error| Error::damaged(format!("{} is not a valid index: {error}", path.display())))?;
        let shards: Vec<String> =
            BTreeSet::from_iter(index.weight_map.values()).into_iter().cloned().collect();
        shards.iter().try_for_each(|shard| files::check_inside(shard)).context(path.display())?;
        Ok(Listing { shards, index })
    }

    /// The weights of a folder with no index: the single file, or a numbered series, gaps included.
    fn unlisted_shards(&self, folder: &Folder) -> Result<Vec<String>> {
        if folder.has(&self.single_file) {
            return Ok(vec![self.single_file.clone()]);
        }
        let mut totals: BTreeSet<usize> =
            folder.names()?.iter().filter_map(|name| self.total_in(name)).collect();
        let total = totals.pop_first().unwrap_or(0);
        ensure!(
            totals.is_empty(),
            "{folder} has shards of several saves and no {}", self.index; "remove the stale shards"
        );
        Ok((1..=total).map(|number| shard_name(&self.single_file, number, total)).collect())
    }

    /// How many shards there are, if this is the name of one.
    fn total_in(&self, name: &str) -> Option<usize> {
        let (number, total) = name.split_once('-')?.1.split_once('.')?.0.split_once("-of-")?;
        let total = total.parse::<u16>().ok()?.into();
        (name == shard_name(&self.single_file, number.parse().ok()?, total)).then_some(total)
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
