//! slime's deltas: a folder of safetensors files, with a zstd frame under the name of each changed tensor.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::json;

use super::{Change, Checksum, Seal, Version};
use crate::config::{Object, parse_json};
use crate::engine::{Plan, PlannedFile};
use crate::error::{AddContext, Error, Result, bail, ensure, some_of};
use crate::format::files::check_inside;
use crate::format::hf::Folder;
pub(super) use crate::format::hf::INDEX;
use crate::format::safetensors;
use crate::tensor::{DType, FileSource, Tensor};

/// Where the receiver notes the version of the checkpoint that it has patched.
const STATE_FILE: &str = ".weight_sync/state.json";

#[derive(Deserialize)]
struct Index {
    metadata: Metadata,
    weight_map: BTreeMap<String, String>,
    zoo: Option<Seal>,
}

#[derive(Deserialize)]
struct Metadata {
    version: String,
    base_version: String,
    delta_encoding: String,
    compression_format: String,
    checksum_format: String,
}

fn number(text: &str) -> Result<u64> {
    text.parse().ok().with_context(|| format!("{text:?} is no version"))
}

pub(super) fn read(path: &Path) -> Result<Version> {
    let index = parse_json(&Folder::from(path).read(INDEX)?).context(path.join(INDEX).display())?;
    ensure!(
        index["metadata"].get("delta_encoding").is_some(),
        "{} is a whole checkpoint, and no delta", path.display();
        "give it as the base, with the deltas that follow it"
    );
    let index = serde_json::from_value(index).context(path.join(INDEX).display())?;
    read_listed(path, index).context(path.display())
}

fn read_listed(path: &Path, Index { metadata, weight_map, zoo }: Index) -> Result<Version> {
    let (version, base) = (number(&metadata.version)?, number(&metadata.base_version)?);
    ensure!(version.checked_sub(1) == Some(base), "version {version} cannot build on version {base}");
    ensure!(metadata.compression_format == "zstd", "zoo does not read {:?}", metadata.compression_format);
    let checksum = Checksum::named(&metadata.checksum_format);
    let checksum = checksum.with_context(|| format!("zoo has no checksum {:?}", metadata.checksum_format))?;
    let change = match metadata.delta_encoding.as_str() {
        "xor" => Change::Xor,
        "overwrite" => Change::Overwrite,
        other => bail!("zoo does not read the encoding {other:?}"),
    };

    let mut files = BTreeMap::<&String, Vec<&String>>::new();
    weight_map.iter().for_each(|(name, file)| files.entry(file).or_default().push(name));
    let (mut changes, mut sums) = (BTreeMap::new(), BTreeMap::new());
    for (file, listed) in files {
        check_inside(file)?;
        let source = FileSource::open(&path.join(file))?;
        let (mut stated, frames) = (safetensors::all_metadata(source.as_ref())?, safetensors::read(source)?);
        if !frames.keys().eq(listed.iter().copied()) {
            return Err(Error::damaged(format!(
                "{file} does not hold just {}, as the index says",
                some_of(listed)
            )));
        }
        for (name, frame) in frames {
            ensure!(frame.dtype() == DType::U8, "{file}: {name} is {frame:?}, and not compressed bytes");
            let sum = stated.remove(&name).with_context(|| format!("{file} has no checksum for {name}"))?;
            sums.insert(name.clone(), sum);
            changes.insert(name, change(frame));
        }
    }
    let seal = zoo.map(Seal::checked).transpose()?;
    Ok(Version { path: path.into(), number: version, changes, checksums: Some((checksum, sums)), seal })
}

/// A changed tensor: its name, the frame of its bytes XOR the old ones, and the checksum of its new bytes.
pub type Entry = (String, Tensor, String);

/// The folder of one version.
pub fn plan(version: u64, entries: &[Entry], seal: &Seal, max_shard_size: u64) -> Plan {
    let mut filled = 0;
    let shards: Vec<&[Entry]> = entries
        .chunk_by(|(_, last, _), (_, next, _)| {
            filled += last.bytes() as u64;
            let fits = filled + next.bytes() as u64 <= max_shard_size;
            filled *= u64::from(fits);
            fits
        })
        .collect();
    let (mut files, mut weight_map) = (Vec::new(), Object::new());
    for (number, shard) in shards.iter().enumerate() {
        let file = format!("model-{number:05}-of-{:05}.safetensors", shards.len());
        weight_map.extend(shard.iter().map(|(name, ..)| (name.clone(), file.as_str().into())));
        let sums = shard.iter().map(|(name, _, sum)| (name, sum.as_str())).collect();
        files.push(safetensors::plan_file_with(
            &file,
            shard.iter().map(|(name, frame, _)| (name, frame)),
            &sums,
        ));
    }
    let metadata = json!({
        "version": format!("{version:06}"), "base_version": format!("{:06}", version - 1),
        "delta_encoding": "xor", "compression_format": "zstd", "checksum_format": Checksum::DEFAULT,
    });
    let index = json!({"metadata": metadata, "weight_map": weight_map, "zoo": seal});
    files.push(PlannedFile::bytes(INDEX, format!("{index:#}\n").into_bytes()));
    Plan { files }
}

/// The version that a patched checkpoint has noted, if it has.
pub fn read_state(folder: &Path) -> Result<Option<u64>> {
    let path = folder.join(STATE_FILE);
    if !path.exists() {
        return Ok(None);
    }
    let state = parse_json(&Folder::from(folder).read(STATE_FILE)?).context(path.display())?;
    number(state["version"].as_str().unwrap_or_default()).map(Some).context(path.display())
}

/// The side file that notes a version.
pub fn state_file(version: u64) -> Result<(String, Tensor)> {
    let text = json!({"version": format!("{version:06}")}).to_string();
    Ok((STATE_FILE.into(), Tensor::from_bytes(DType::U8, vec![text.len()], text.into_bytes())?))
}
