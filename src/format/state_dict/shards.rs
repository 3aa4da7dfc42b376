//! PyTorch's distributed checkpoints in safetensors, which NeMo Automodel saves.
//!
//! Each rank writes `shard-RANK-model-N-of-M.safetensors`, counting from 1. A header says where each of its
//! tensors starts in the whole. Nothing records the whole shapes or the number of ranks.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use serde::Deserialize;

use super::rank_files::number_between;
use crate::checkpoint::MAX_RANKS;
use crate::error::{AddContext, Error, Result, ensure, some_of};
use crate::format::files::{names_in, read_each};
use crate::format::{Saved, safetensors};
use crate::tensor::{FileSource, Tensor};

const SHARDING_INFO: &str = "DCP_SHARDING_INFO";

/// A box of a tensor, and its start in the whole.
type Chunk = (Vec<usize>, Tensor);

#[derive(Deserialize)]
struct Placed {
    saved_offsets: Vec<usize>,
}

pub fn is_shard(name: &str) -> bool {
    rank_of(name).is_some()
}

fn rank_of(name: &str) -> Option<usize> {
    let is_named_so = name.starts_with("shard-") && name.ends_with(".safetensors");
    number_between(name, "shard-", "-model-").filter(|rank| is_named_so && *rank <= MAX_RANKS)
}

fn files_in(dir: &Path) -> Result<Vec<String>> {
    Ok(names_in(dir)?.into_iter().filter(|name| is_shard(name)).collect())
}

pub fn read(dir: &Path) -> Result<Saved> {
    let files = files_in(dir)?;
    let totals: BTreeSet<_> = files.iter().map(|name| number_between(name, "-of-", ".")).collect();
    ensure!(totals.len() == 1, "{} has shards of several saves", dir.display(); "remove the stale shards");
    let mut chunks = BTreeMap::<String, Vec<Chunk>>::new();
    for (name, chunk) in read_each(&files, |file| chunks_in(&dir.join(file)))?.into_iter().flatten() {
        chunks.entry(name).or_default().push(chunk);
    }
    let mut saved = Saved::default();
    for (name, chunks) in chunks {
        let whole = join(chunks).context(&name).map_err(|error| error.context(missing_shards(dir)));
        saved.tensors.insert(name, whole.context(dir.display())?);
    }
    Ok(saved)
}

fn chunks_in(path: &Path) -> Result<Vec<(String, Chunk)>> {
    let source = FileSource::open(path)?;
    let tensors = safetensors::read(source.clone())?;
    let damaged = |cause: String| Error::damaged(cause).context(path.display());
    let info = safetensors::metadata(source.as_ref(), SHARDING_INFO)?;
    let info = info.ok_or_else(|| damaged(format!("its header has no {SHARDING_INFO}")))?;
    let mut places: HashMap<String, Placed> =
        serde_json::from_str(&info).map_err(|error| damaged(format!("bad {SHARDING_INFO}: {error}")))?;
    let place = |(name, tensor): (String, Tensor)| match places.remove(&name) {
        Some(Placed { saved_offsets }) if saved_offsets.len() == tensor.shape().len() => {
            Ok((name, (saved_offsets, tensor)))
        }
        _ => Err(damaged(format!("{SHARDING_INFO} does not say where {name} lies"))),
    };
    tensors.into_iter().map(place).collect()
}

/// The tensor that reaches as far as its chunks do.
fn join(chunks: Vec<Chunk>) -> Result<Tensor> {
    let first = &chunks[0].1;
    let mut shape = first.shape().to_vec();
    // An empty chunk counts too: it starts where the tensor ends.
    for (start, chunk) in &chunks {
        for (whole, (start, len)) in shape.iter_mut().zip(start.iter().zip(chunk.shape())) {
            *whole = start.saturating_add(*len).max(*whole);
        }
    }
    Tensor::from_chunks(first.dtype(), shape, chunks)
}

/// Names the files that may be absent, for a checkpoint whose tensors turned out to be incomplete.
/// A gap in the numbers alone is no fault, since a rank that only repeats another writes nothing.
pub fn missing_shards(dir: &Path) -> String {
    let files = files_in(dir).unwrap_or_default();
    let last = files.iter().filter_map(|name| rank_of(name)).max().unwrap_or(0);
    let endings: BTreeSet<&str> =
        files.iter().filter_map(|name| Some(name.split_once("-model-")?.1)).collect();
    let file = |number: usize, ending: &str| format!("shard-{number:05}-model-{ending}");
    let all = (1..=last).flat_map(|number| endings.iter().map(move |ending| (number, file(number, ending))));
    let absent = all.filter(|(_, name)| files.binary_search(name).is_err());
    let absent: Vec<_> =
        absent.take(64).map(|(number, name)| format!("rank {} ({name})", number - 1)).collect();
    if !absent.is_empty() {
        return format!("these are missing: {}", some_of(absent));
    }
    let next = file(last + 1, endings.first().unwrap_or(&""));
    format!("if the run had a rank {last}, its {next} is missing")
}
