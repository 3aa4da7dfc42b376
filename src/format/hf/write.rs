//! Lays a checkpoint out as shards, an index, the config and the side files.

use serde_json::json;

use super::weights::shard_name;
use super::{
    CONFIG, DIFFUSERS_INDEX, DIFFUSERS_SINGLE_FILE, INDEX, SINGLE_FILE, TRANSFORMER, is_in_pipeline,
};
use crate::checkpoint::{Checkpoint, module_of};
use crate::engine::{Plan, PlannedFile, Span};
use crate::format::packer::Packer;
use crate::format::{files, safetensors};
use crate::tensor::Tensor;

type Named<'a> = (&'a String, &'a Tensor);

/// A tensor larger than `max_shard_size` gets a shard of its own.
pub fn plan(checkpoint: &Checkpoint, max_shard_size: u64) -> Plan {
    let mut tensors: Vec<Named> = checkpoint.tensors.iter().collect();
    tensors.sort_by_cached_key(|(name, _)| natural_order(name));
    let shards = cut(&tensors, max_shard_size);

    let (single_file, index_file) = match checkpoint.config.is_diffusers() {
        true => (DIFFUSERS_SINGLE_FILE, DIFFUSERS_INDEX),
        false => (SINGLE_FILE, INDEX),
    };
    let mut files = Vec::new();
    if let [only] = shards.as_slice() {
        files.push(safetensors::plan_file(single_file, only.iter().copied()));
    } else {
        let paths =
            Vec::from_iter((1..=shards.len()).map(|number| shard_name(single_file, number, shards.len())));
        let planned = paths
            .iter()
            .zip(&shards)
            .map(|(path, shard)| safetensors::plan_file(path, shard.iter().copied()));
        files.extend(planned);
        files.push(PlannedFile { path: index_file.into(), spans: index(&paths, &shards) });
    }
    files.push(PlannedFile::bytes(CONFIG, checkpoint.config.bytes().to_vec()));
    if is_in_pipeline(checkpoint) {
        files.iter_mut().for_each(|file| file.path = format!("{TRANSFORMER}/{}", file.path));
    }
    files.extend(files::copies("", &checkpoint.side_files));
    Plan { files }
}

/// The index of several shards. It is written as text, since a tree of JSON values takes three times the room.
fn index(paths: &[String], shards: &[Vec<Named>]) -> Vec<Span> {
    let total: u64 = shards.iter().map(|shard| size(shard)).sum();
    let mut text = Packer::default();
    text.push(format!("{{\n  \"metadata\": {{\n    \"total_size\": {total}\n  }},\n  \"weight_map\": {{"));
    let mut comma = "";
    for (path, shard) in paths.iter().zip(shards) {
        for (name, _) in shard {
            text.push(format!("{comma}\n    {}: \"{path}\"", json!(name)));
            comma = ",";
        }
    }
    text.push("\n  }\n}\n");
    text.finish()
}

/// A key that puts layer 2 before layer 10.
fn natural_order(name: &str) -> String {
    let is_number = |word: &str| word.bytes().all(|byte| byte.is_ascii_digit());
    let padded = |word| if is_number(word) { format!("{word:0>9} ") } else { format!("{word} ") };
    Vec::from_iter(name.split('.').map(padded)).concat()
}

fn size(tensors: &[Named]) -> u64 {
    tensors.iter().map(|(_, tensor)| tensor.bytes() as u64).sum()
}

/// A module stays in one shard where it fits in one: some loaders look for scales beside their weight.
fn cut<'a>(tensors: &[Named<'a>], limit: u64) -> Vec<Vec<Named<'a>>> {
    let modules = tensors.chunk_by(|a, b| module_of(a.0) == module_of(b.0));
    let groups = modules.flat_map(|all| all.chunks(if size(all) <= limit { all.len() } else { 1 }));
    let (mut shards, mut shard, mut filled) = (Vec::new(), Vec::new(), 0);
    for group in groups {
        if !shard.is_empty() && filled + size(group) > limit {
            shards.push(std::mem::take(&mut shard));
            filled = 0;
        }
        shard.extend(group);
        filled += size(group);
    }
    shards.push(shard);
    shards
}
