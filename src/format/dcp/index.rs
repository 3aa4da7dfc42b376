//! Reads `.metadata`.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::METADATA;
use super::chunk;
use crate::error::{AddContext, Error, Result, ensure};
use crate::format::Saved;
use crate::format::files::{DataFiles, Place, check_length, read_whole};
use crate::format::pickle::{self, Item, Pickle};
use crate::format::torch_save::{Loaded, dtype_of};
use crate::tensor::{FileSource, Tensor};

/// The parsed `.metadata` of a folder.
pub struct Metadata {
    dir: PathBuf,
    pickle: Pickle,
}

/// The entries of a checkpoint, from which a reader takes those that it wants.
pub struct Index<'a> {
    metadata: &'a Metadata,
    entries: BTreeMap<&'a str, Item<'a>>,
    /// The `_StorageInfo` of each item, by its key and the offsets of the chunk.
    stored: HashMap<(&'a str, Box<[usize]>), Item<'a>>,
    files: DataFiles<'a>,
    /// How many more chunks may be listed, which bounds the work that shared lists can cause.
    allowance: usize,
}

/// Whether some key of the checkpoint may hold `text`. It is much cheaper than parsing them.
pub fn mentions(dir: &Path, text: &str) -> Result<bool> {
    let bytes = read_whole(FileSource::open(&dir.join(METADATA))?.as_ref(), pickle::MOST_BYTES)?;
    Ok(bytes.windows(text.len()).any(|window| window == text.as_bytes()))
}

/// The file that a `_StorageInfo` names, and the range of it.
fn stored_at(info: Item<'_>) -> Result<(&str, Range<u64>)> {
    let start = info.field("offset", Item::size)? as u64;
    let end = start + info.field("length", Item::size)? as u64;
    Ok((info.field("relative_path", Item::name)?, start..end))
}

impl Metadata {
    pub fn read(dir: &Path) -> Result<Self> {
        let file = FileSource::open(&dir.join(METADATA)).map_err(|error| {
            error.hint("the save did not finish, or the copy left out this hidden file (`cp DIR/*` does)")
        })?;
        Ok(Self { dir: dir.into(), pickle: Pickle::read_metadata(file.as_ref())? })
    }

    pub fn index(&self) -> Result<Index<'_>> {
        self.build_index().with_context(|| self.name())
    }

    fn name(&self) -> String {
        self.dir.join(METADATA).display().to_string()
    }

    fn build_index(&self) -> Result<Index<'_>> {
        let root = self.pickle.root();
        if !root.made_by("Metadata") {
            return Err(Error::damaged("not the metadata of a PyTorch checkpoint; nothing was executed"));
        }
        let mut entries = BTreeMap::new();
        for (key, entry) in root.field("state_dict_metadata", Item::entries)? {
            entries.insert(key.name().ok_or_else(|| Error::damaged("a key is not a name"))?, entry);
        }
        let storage_data = root.field("storage_data", Item::entries)?;
        let mut stored = HashMap::with_capacity(storage_data.len());
        for (index, info) in storage_data {
            let offsets = index.get("offset").and_then(Item::sizes).unwrap_or_default();
            stored.insert((index.field("fqn", Item::name)?, offsets.as_slice().into()), info);
        }
        let (files, allowance) = (DataFiles::new(&self.dir), self.pickle.objects());
        Ok(Index { metadata: self, entries, stored, files, allowance })
    }
}

impl<'a> Index<'a> {
    /// The keys that are not yet taken.
    pub fn keys(&self) -> Vec<&'a str> {
        self.entries.keys().copied().collect()
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    /// Whether an entry is a tensor rather than a pickled object.
    pub fn is_tensor(&self, key: &str) -> bool {
        self.entries.get(key).is_some_and(|entry| entry.made_by("TensorStorageMetadata"))
    }

    /// Where each chunk of a tensor ends along its first axis.
    pub fn chunk_ends(&self, key: &str) -> Vec<usize> {
        let chunks = self.entries.get(key).and_then(|entry| entry.get("chunks")?.elements());
        let end = |chunk: Item| {
            let first = |field| chunk.get(field)?.sizes()?.first().copied();
            first("offsets")?.checked_add(first("sizes")?)
        };
        chunks.into_iter().flatten().filter_map(end).collect()
    }

    /// The keys of the nested dicts that led to each entry, where the saver flattened them.
    pub fn paths(&self) -> HashMap<&'a str, Item<'a>> {
        let paths = self.metadata.pickle.root().get("planner_data").and_then(Item::entries);
        paths.into_iter().flatten().filter_map(|(key, path)| Some((key.name()?, path))).collect()
    }

    fn place(&mut self, key: &'a str, offsets: Vec<usize>) -> Result<Place> {
        let item = (key, offsets.into());
        let info = self.stored.remove(&item).ok_or_else(|| {
            Error::damaged(format!("no file holds the chunk at {:?}, or it is listed twice", item.1))
        })?;
        let transformed = info.get("transform_descriptors").and_then(|all| all.element(0)).is_some();
        ensure!(!transformed, "it is stored compressed"; "save the checkpoint without stream transforms");
        let (file, range) = stored_at(info)?;
        let source = self.files.open(file)?;
        check_length(source.as_ref(), range.end)?;
        Ok(Place { source, range })
    }

    /// Takes a tensor. Its files must be whole and its chunks must cover it.
    pub fn take_tensor(&mut self, key: &'a str) -> Result<Tensor> {
        self.assemble(key).with_context(|| format!("{}: {key}", self.metadata.name()))
    }

    fn assemble(&mut self, key: &'a str) -> Result<Tensor> {
        let entry = self.entries.remove(key).context("there is no such entry")?;
        // The properties are a tuple, or in old files a dict.
        let dtype = entry.field("properties", |all| all.get("dtype").or_else(|| all.state()?.element(0)))?;
        let (dtype, name) = (dtype_of(dtype)?, Arc::<str>::from(key));
        let mut chunks = Vec::new();
        for listed in entry.field("chunks", Item::elements)? {
            self.allowance = (self.allowance.checked_sub(1))
                .ok_or_else(|| Error::damaged("the same chunks are listed over and over"))?;
            let (offsets, sizes) =
                (listed.field("offsets", Item::sizes)?, listed.field("sizes", Item::sizes)?);
            if !sizes.contains(&0) {
                let place = self.place(key, offsets.clone())?;
                chunks.push((offsets, chunk::tensor(name.clone(), place, dtype, sizes)?));
            }
        }
        Tensor::from_chunks(dtype, entry.field("size", Item::sizes)?, chunks)
    }

    /// Takes a pickled object.
    pub fn take_object(&mut self, key: &'a str) -> Result<Loaded> {
        self.entries.remove(key);
        let place = self.place(key, Vec::new()).context(key)?;
        Loaded::open_archive(place.clone()).with_context(|| format!("{}: {key}", place.source.name()))
    }

    /// Takes an entry whose content does not matter. Its file must still be whole.
    pub fn take_unread(&mut self, key: &'a str) -> Result<()> {
        self.entries.remove(key);
        if self.stored.contains_key(&(key, Box::default())) {
            self.place(key, Vec::new()).with_context(|| format!("{}: {key}", self.metadata.name()))?;
        }
        Ok(())
    }

    /// Completes `saved`, with all that was not taken counted as training state. A file that is
    /// missing or short is an error even there: it shows that the save or the copy broke off.
    pub fn finish(mut self, saved: Saved) -> Result<Saved> {
        let (mut training_state_bytes, mut ends) = (0u64, BTreeMap::<&str, u64>::new());
        for (file, range) in self.stored.values().filter_map(|info| stored_at(*info).ok()) {
            training_state_bytes = training_state_bytes.saturating_add(range.end - range.start);
            let end = ends.entry(file).or_default();
            *end = range.end.max(*end);
        }
        for (file, end) in ends {
            check_length(self.files.open(file)?.as_ref(), end)?;
        }
        Ok(Saved { training_state_bytes, dir: self.metadata.dir.clone(), ..saved })
    }
}
