//! Reads `.metadata`.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::METADATA;
use super::chunk::{self, Place};
use crate::error::{Context, Error, Result, ensure};
use crate::format::files::{DataFiles, check_length};
use crate::format::pickle::{Item, Pickle};
use crate::format::torch_save::{Loaded, dtype_of};
use crate::format::{Saved, SetApart};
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
    stored: HashMap<(&'a str, Vec<usize>), Item<'a>>,
    files: DataFiles<'a>,
    chunks: usize,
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
        let mut stored = HashMap::new();
        for (index, info) in storage_data {
            let offsets = index.get("offset").and_then(Item::sizes).unwrap_or_default();
            stored.insert((index.field("fqn", Item::name)?, offsets), info);
        }
        Ok(Index { metadata: self, entries, stored, files: DataFiles::new(&self.dir), chunks: 0 })
    }
}

impl<'a> Index<'a> {
    /// Each key that is not yet taken, and whether it is a tensor rather than a pickled object.
    pub fn keys(&self) -> Vec<(&'a str, bool)> {
        self.entries.iter().map(|(key, entry)| (*key, entry.made_by("TensorStorageMetadata"))).collect()
    }

    /// The keys of the nested dicts that led to each entry, where the saver flattened them.
    pub fn paths(&self) -> HashMap<&'a str, Item<'a>> {
        let paths = self.metadata.pickle.root().get("planner_data").and_then(Item::entries);
        paths.into_iter().flatten().filter_map(|(key, path)| Some((key.name()?, path))).collect()
    }

    fn place(&mut self, key: &'a str, offsets: Vec<usize>) -> Result<Place> {
        let item = (key, offsets);
        let info = self.stored.remove(&item).ok_or_else(|| {
            Error::damaged(format!("no file holds the chunk at {:?}, or it is listed twice", item.1))
        })?;
        let transformed = info.get("transform_descriptors").and_then(|all| all.element(0)).is_some();
        ensure!(!transformed, "it is stored compressed"; "save the checkpoint without stream transforms");
        let file = self.files.open(info.field("relative_path", Item::name)?)?;
        let start = info.field("offset", Item::size)? as u64;
        let end = start + info.field("length", Item::size)? as u64;
        check_length(file.as_ref(), end)?;
        Ok(Place { file, range: start..end })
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
            self.chunks += 1;
            if self.chunks > self.metadata.pickle.objects() {
                return Err(Error::damaged("the same chunks are listed over and over"));
            }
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
        let Place { file, range } = self.place(key, Vec::new()).context(key)?;
        Loaded::open_archive(file.clone(), range).with_context(|| format!("{}: {key}", file.name()))
    }

    /// Takes an entry whose content does not matter. Its file must still be whole.
    pub fn take_unread(&mut self, key: &'a str) -> Result<()> {
        self.entries.remove(key);
        if self.stored.contains_key(&(key, Vec::new())) {
            self.place(key, Vec::new()).with_context(|| format!("{}: {key}", self.metadata.name()))?;
        }
        Ok(())
    }

    /// Completes `saved`, with all that was not taken counted as set apart. A file that is missing
    /// or short is an error even there: it shows that the save or the copy broke off.
    pub fn finish(mut self, saved: Saved) -> Result<Saved> {
        let mut set_apart = SetApart { entries: self.entries.len(), bytes: 0 };
        let mut needed = BTreeMap::<&str, u64>::new();
        for info in self.stored.values() {
            let [start, len] = ["offset", "length"].map(|name| info.get(name).and_then(Item::size));
            if let (Some(name), Some(start), Some(len)) =
                (info.get("relative_path").and_then(Item::name), start, len)
            {
                set_apart.bytes = set_apart.bytes.saturating_add(len as u64);
                let end = needed.entry(name).or_default();
                *end = (*end).max(start as u64 + len as u64);
            }
        }
        for (name, end) in needed {
            check_length(self.files.open(name)?.as_ref(), end)?;
        }
        Ok(Saved { set_apart, chunks: self.chunks, dir: self.metadata.dir.clone(), ..saved })
    }
}
