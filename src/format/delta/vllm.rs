//! vLLM's deltas: one safetensors file, with the indices and the values of each dtype joined into a group.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Change, DeltaFormat, Seal, Version};
use crate::checkpoint::Tensors;
use crate::engine::Plan;
use crate::error::{AddContext, Error, Result, ensure};
use crate::format::safetensors;
use crate::tensor::{DType, FileSource, Tensor};

const FORMAT: &str = "sparse_disk/1";

#[derive(Serialize, Deserialize)]
struct Patch {
    name: String,
    shape: Vec<usize>,
    group: usize,
    count: usize,
}

/// The type of a group's indices, by the elements of its largest tensor.
pub fn index_type(elements: usize) -> DType {
    if elements > 1 << 31 { DType::I64 } else { DType::I32 }
}

pub(super) fn read(path: &Path) -> Result<Version> {
    let source = FileSource::open(path)?;
    let (metadata, groups) = (safetensors::all_metadata(source.as_ref())?, safetensors::read(source)?);
    let stated = |key: &str| metadata.get(key).map(String::as_str);
    ensure!(stated("format") == Some(FORMAT), "{} is no delta of the format {FORMAT}", path.display());
    // The name is all that states its version.
    let number = DeltaFormat::Vllm.version_of(path).filter(|number| *number > 0);
    let number = number.with_context(|| format!("the name of {} gives no version", path.display()));
    let number = number.map_err(|error| error.hint(format!("name it as {}", DeltaFormat::Vllm.name(1))))?;
    let read = || {
        let changes = changes(serde_json::from_str(stated("patches").unwrap_or_default())?, &groups)?;
        let seal = stated("zoo").map(|text| serde_json::from_str::<Seal>(text)?.checked()).transpose()?;
        Ok::<_, Error>(Version { path: path.into(), number, changes, checksums: None, seal })
    };
    read().context(path.display())
}

fn changes(patches: Vec<Patch>, groups: &Tensors) -> Result<BTreeMap<String, Change>> {
    let (mut changes, mut taken) = (BTreeMap::new(), BTreeMap::<String, usize>::new());
    for Patch { name, shape, group, count } in patches {
        let mut take = |part: &str| {
            let key = format!("{group}.{part}");
            let all = groups.get(&key).filter(|all| all.shape().len() == 1);
            let all = all.with_context(|| format!("it has no list {key}"))?;
            let end = taken.entry(key).or_default();
            let start = std::mem::replace(end, end.saturating_add(count));
            all.slice(0, start..*end).context(&name)
        };
        let (indices, values) = (take("indices")?, take("values")?);
        ensure!(matches!(indices.dtype(), DType::I32 | DType::I64), "its indices are {}", indices.dtype());
        ensure!(!changes.contains_key(&name), "it patches {name} twice");
        changes.insert(name, Change::Sparse { shape, indices, values });
    }
    match groups.iter().find(|(key, all)| taken.get(*key).copied().unwrap_or(0) != all.elements()) {
        Some((key, _)) => Err(Error::damaged(format!("its patches do not account for all of {key}"))),
        None => Ok(changes),
    }
}

/// A changed tensor: its name, its shape, and the indices and new values of the elements that differ.
pub type Entry = (String, Vec<usize>, [Tensor; 2]);

/// A plan of the one file.
pub fn plan(version: u64, entries: &[Entry], seal: &Seal) -> Result<Plan> {
    let mut by_dtype = BTreeMap::<DType, Vec<&Entry>>::new();
    entries
        .iter()
        .for_each(|entry @ (.., [_, values])| by_dtype.entry(values.dtype()).or_default().push(entry));
    let (mut tensors, mut patches) = (Tensors::new(), Vec::new());
    for (group, entries) in by_dtype.into_values().enumerate() {
        for (index, part) in ["indices", "values"].into_iter().enumerate() {
            let lists = entries.iter().map(|(.., lists)| lists[index].clone());
            tensors.insert(format!("{group}.{part}"), Tensor::concat(lists.collect(), 0)?);
        }
        for (name, shape, [indices, _]) in entries {
            patches.push(Patch {
                name: name.clone(),
                shape: shape.clone(),
                group,
                count: indices.elements(),
            });
        }
    }
    let (patches, seal) = (serde_json::to_string(&patches)?, serde_json::to_string(seal)?);
    let metadata = json!({"format": FORMAT, "patches": patches, "zoo": seal});
    Ok(Plan {
        files: vec![safetensors::plan_file_with(&DeltaFormat::Vllm.name(version), &tensors, &metadata)],
    })
}
