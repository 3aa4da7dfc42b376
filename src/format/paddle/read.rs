//! Puts the shards that the metadata lists together.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::path::Path;

use super::arrays;
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Error, Result};
use crate::format::files::{DataFiles, names_in};
use crate::format::pickle::{Item, Pickle};
use crate::format::{Saved, safetensors};
use crate::tensor::{ByteSource, DType, FileSource, Region, Tensor, checked_bytes};

/// Global tensors, each with its shards laid side by side.
pub struct Flex {
    pub saved: Saved,
    /// For each tensor and axis, where shards start. A fused tensor's order depends on these.
    pub cuts: BTreeMap<String, Vec<BTreeSet<usize>>>,
}

/// What tells the shards of a tensor apart.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ShardId {
    /// Of its box within the global tensor.
    start: Vec<usize>,
    /// The elements of that box that it holds, unless it holds all.
    flattened: Option<Range<usize>>,
}

/// Tensors, each with where in a larger one it starts.
type Boxes = Vec<(Vec<usize>, Tensor)>;

struct Shards<'a> {
    /// The file that holds each shard. Of replicas, the first counts.
    places: HashMap<(&'a str, ShardId), &'a str>,
    files: DataFiles<'a>,
    contents: HashMap<&'a str, Tensors>,
    /// How many more entries may be listed, which bounds the work that shared lists can cause.
    allowance: usize,
}

/// Reads the newest checkpoint in a folder, as Paddle does.
pub fn read(dir: &Path) -> Result<Flex> {
    let ids = names_in(dir)?.into_iter().filter_map(|name| {
        let (stem, _) = name.split_once('.').filter(|(_, kind)| matches!(*kind, "metadata" | "distcp"))?;
        stem.rsplit('_').next()?.parse::<u64>().ok()
    });
    let file = FileSource::open(&dir.join(format!("{}.metadata", ids.max().unwrap_or(0))))
        .map_err(|error| error.hint("the save did not finish, or the copy is incomplete"))?;
    assemble(dir, &Pickle::read_metadata(file.as_ref())?).with_context(|| file.name())
}

fn assemble(dir: &Path, pickle: &Pickle) -> Result<Flex> {
    let root = pickle.root();
    if !root.made_by("Metadata") {
        return Err(Error::damaged("not the metadata of a Paddle checkpoint; nothing was executed"));
    }
    let mut places = HashMap::new();
    for (index, file) in root.field("storage_metadata", Item::entries)? {
        let file = file.name().ok_or_else(|| Error::damaged("a file name is malformed"))?;
        places.entry((index.field("tensor_key", Item::name)?, shard_id(index)?)).or_insert(file);
    }
    let mut shards =
        Shards { places, files: DataFiles::new(dir), contents: HashMap::new(), allowance: pickle.objects() };
    let mut flex = Flex { saved: Saved { dir: dir.into(), ..Saved::default() }, cuts: BTreeMap::new() };
    for (key, listed) in root.field("state_dict_metadata", Item::entries)? {
        let key = key.name().ok_or_else(|| Error::damaged("a key is not a name"))?;
        let (shape, boxes) = shards.boxes(key, listed).context(key)?;
        let starts = |axis: usize| boxes.iter().filter_map(|(start, _)| start.get(axis).copied()).collect();
        flex.cuts.insert(key.into(), (0..shape.len()).map(starts).collect());
        let dtype = boxes.first().ok_or_else(|| Error::damaged(format!("{key} has no shards")))?.1.dtype();
        flex.saved.tensors.insert(key.into(), Tensor::from_chunks(dtype, shape, boxes).context(key)?);
    }
    Ok(flex)
}

fn shard_id(shard: Item) -> Result<ShardId> {
    let as_range = |range: Item| {
        let bounds = range.call().map_or(range, |(_slice, args)| args);
        Some(bounds.element(0)?.size()?..bounds.element(1)?.size()?)
    };
    let is_flattened = shard.get("is_flattened").is_some_and(Item::is_true);
    let flattened = is_flattened.then(|| shard.field("flattened_range", as_range)).transpose()?;
    Ok(ShardId { start: shard.field("global_offset", Item::sizes)?, flattened })
}

fn dtype_of(shard: Item) -> Result<DType> {
    match shard.field("dtype", Item::name)?.trim_start_matches("paddle.") {
        "uint16" => Ok(DType::BF16),
        name => DType::from_torch_name(name).with_context(|| format!("the dtype {name} is not supported")),
    }
}

/// The smallest shape that holds all boxes.
fn reach(boxes: &Boxes) -> Vec<usize> {
    let mut reach = Vec::new();
    for (start, tensor) in boxes {
        reach.resize(reach.len().max(start.len()), 0);
        for (axis, len) in tensor.shape().iter().enumerate() {
            reach[axis] = reach[axis].max(start[axis] + len);
        }
    }
    reach
}

impl<'a> Shards<'a> {
    /// The global shape of a tensor, and the boxes that its shards form.
    fn boxes(&mut self, key: &'a str, listed: Item) -> Result<(Vec<usize>, Boxes)> {
        let (mut stated, mut seen) = (None, HashSet::new());
        let mut runs = BTreeMap::<(Region, DType), Boxes>::new();
        for shard in listed.elements().ok_or_else(|| Error::damaged("its list of shards is malformed"))? {
            self.allowance = (self.allowance.checked_sub(1))
                .ok_or_else(|| Error::damaged("the same shards are listed over and over"))?;
            let (id, shape) = (shard_id(shard)?, shard.field("local_shape", Item::sizes)?);
            // The global shape is optional in the metadata.
            stated = shard.get("global_shape").and_then(Item::sizes).or(stated);
            if seen.insert(id.clone()) {
                let dtype = dtype_of(shard)?;
                let run = self.elements(key, &id, dtype, &shape)?;
                let first = id.flattened.map_or(0, |range| range.start);
                runs.entry((Region { start: id.start, shape }, dtype)).or_default().push((vec![first], run));
            }
        }
        let mut boxes = Vec::new();
        for ((region, dtype), runs) in runs {
            let flat = Tensor::from_chunks(dtype, vec![region.elements()], runs)?;
            boxes.push((region.start, flat.reshape(region.shape)?));
        }
        Ok((stated.unwrap_or_else(|| reach(&boxes)), boxes))
    }

    /// The elements of a shard in a row, if its file holds what the metadata promises.
    fn elements(&mut self, key: &'a str, id: &ShardId, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        checked_bytes(dtype, shape)?;
        let (file, stored) = self.stored(key, id)?;
        let expected = id.flattened.as_ref().map_or(shape.to_vec(), |range| vec![range.len()]);
        if (stored.dtype(), stored.shape()) != (dtype, &expected) || id.start.len() != shape.len() {
            return Err(Error::damaged(format!("{file} holds {stored:?}, not {dtype} {expected:?}"))
                .hint("the files may come from different saves"));
        }
        stored.reshape(vec![stored.elements()])
    }

    /// The name of the file that holds a shard, and the shard.
    fn stored(&mut self, key: &'a str, id: &ShardId) -> Result<(&'a str, Tensor)> {
        let file = *(self.places.get(&(key, id.clone())))
            .ok_or_else(|| Error::damaged(format!("no file holds the shard at {:?}", id.start)))?;
        let content = match self.contents.entry(file) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let read = if file.ends_with(".safetensors") { safetensors::read } else { arrays::read };
                unknown.insert(read(self.files.open(file)?)?)
            }
        };
        // Taken out, since a file's one shard of this key cannot serve for two places.
        let shard = content.remove(key);
        Ok((file, shard.ok_or_else(|| Error::damaged(format!("{file} lacks the shard at {:?}", id.start)))?))
    }
}
