//! The Hugging Face model that a sharded checkpoint came from: given, or carried within it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::run::{RUN_CONFIG, parse_run_config};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::error::{AddContext, Error, Result, bail, ensure};
use crate::format::hf::{self, CONFIG, Folder};
use crate::format::{self, Format};
use crate::hub::{self, Download};
use crate::option::ORIGIN;
use crate::quant;
use crate::tensor::{DType, Tensor, checked_bytes};

/// Where a Megatron checkpoint that zoo wrote keeps its origin.
pub const FOLDER: &str = "origin/";
const INVENTORY: &str = "zoo-origin.json";
/// What Automodel leaves beside the config for its own exporter.
const CONSOLIDATION_FILES: [&str; 2] = ["fqn_to_file_index_mapping.json", "fqn_to_dtype_mapping.json"];
const VERSION: u64 = 1;
const LARGEST_INVENTORY: usize = 256 << 20;

/// The names, dtypes and shapes of the origin's tensors.
#[derive(Serialize, Deserialize)]
struct Inventory<Name: Ord, Shape> {
    version: u64,
    tensors: BTreeMap<Name, (DType, Shape)>,
}

/// What an inventory of any version has.
#[derive(Deserialize)]
struct Versioned {
    #[serde(default)]
    version: Value,
}

#[derive(Clone, Debug)]
pub struct Origin {
    /// In plain floats. Its tensors are those whose values can be read.
    pub checkpoint: Checkpoint,
    /// Every tensor that it is known to have. One of which only the name is known is empty.
    pub inventory: Tensors,
    pub left_behind: hf::LeftBehind,
    /// Where it was found, if the user neither gave it nor can see it in the checkpoint's folder. Or what
    /// a pipeline lacks.
    pub note: Option<String>,
}

/// The folder with a config in or beside a checkpoint's weights.
pub fn carried_by(dir: &Path) -> Option<PathBuf> {
    // verl keeps it in `huggingface`, and Automodel in `.hf_metadata`.
    let within = [dir.join(FOLDER), dir.to_owned(), dir.join("huggingface"), dir.join(".hf_metadata")];
    // verl's Megatron backend has a `huggingface` beside its `dist_ckpt`.
    let named = with_its_name(dir);
    let beside = named.ends_with("dist_ckpt").then(|| named.with_file_name("huggingface"));
    let mut places = within.into_iter().chain(beside).chain(trainers_step(dir));
    places.find(|dir| dir.join(CONFIG).exists())
}

/// The path, or for `.` and `..` one that ends in the folder's name.
fn with_its_name(dir: &Path) -> PathBuf {
    match dir.file_name() {
        Some(_) => dir.into(),
        None => dir.canonicalize().unwrap_or_else(|_| dir.into()),
    }
}

/// The folder above the weights, where that is a step of a Trainer, which saves the config there:
/// PaddleFormers' above `model_state`, and transformers' above DeepSpeed's `global_step5`.
pub(super) fn trainers_step(dir: &Path) -> Option<PathBuf> {
    let dir = with_its_name(dir);
    let name = dir.file_name()?.to_str()?;
    let above = dir.parent().filter(|_| name == "model_state" || name.starts_with("global_step"))?;
    Some(if above.as_os_str().is_empty() { ".".into() } else { above.into() })
}

/// The origin as a run of Megatron-Bridge was given it: a path on the run's machine, or a Hub id.
fn named_by_run(dir: &Path) -> Option<PathBuf> {
    #[derive(Deserialize)]
    struct RunConfig {
        model: Named,
    }
    #[derive(Deserialize)]
    struct Named {
        hf_model_id: Option<PathBuf>,
        extra_checkpoint_metadata: Option<Box<Named>>,
    }
    let RunConfig { model } = parse_run_config(&Folder::from(dir).read(RUN_CONFIG).ok()?).ok()?;
    let named = model.hf_model_id.or_else(|| model.extra_checkpoint_metadata?.hf_model_id)?;
    if named.as_os_str().is_empty() {
        return None;
    }
    // A relative path starts where the run did, which is most likely the root or the folder above it.
    let dir = std::path::absolute(dir).ok()?;
    let mut nearby = dir.ancestors().skip(1).take(2).map(|start| start.join(&named));
    Some(nearby.find(|folder| folder.join(CONFIG).exists()).unwrap_or(named))
}

fn name_only() -> Tensor {
    Tensor::zeros(DType::U8, vec![0])
}

impl Origin {
    /// `given` may be a folder, a Hub id, or a sharded checkpoint that carries its own origin.
    pub fn find(given: Option<&Path>, dir: &Path) -> Result<Self> {
        let Some(given) = given else {
            return Self::of_checkpoint(dir);
        };
        let folder = hub::find(given, Download::Headers)?;
        match format::detect(&folder.path) {
            Ok(found) if found.format != Format::HuggingFace && !folder.has(CONFIG) => {
                Self::find(None, &found.dir)
            }
            _ => Self::read(&folder),
        }
        .context("the origin")
    }

    /// The origin that a checkpoint carries, or else the one that it names.
    fn of_checkpoint(dir: &Path) -> Result<Self> {
        if let Some(carried) = carried_by(dir) {
            return Self::read(&Folder::from(&carried));
        }
        let cause = format!("{} carries no config.json", dir.display());
        let way_out =
            format!("give {ORIGIN}, the Hugging Face folder or Hub id of the model that it was made from");
        let Some(named) = named_by_run(dir) else { bail!("{cause}"; "{way_out}") };
        let mut origin = match hub::find(&named, Download::Headers).and_then(|folder| Self::read(&folder)) {
            Ok(origin) => origin,
            Err(error) => {
                bail!("{cause}, and the origin that {RUN_CONFIG} names cannot be read: {error}"; "{way_out}")
            }
        };
        origin.note = Some(format!("the origin is {}, which {RUN_CONFIG} names", named.display()));
        Ok(origin)
    }

    fn read(folder: &Folder) -> Result<Self> {
        let hf::Origin { mut checkpoint, names, left_behind } = hf::read_origin(folder)?;
        checkpoint.side_files.retain(|path, _| !CONSOLIDATION_FILES.contains(&path.as_str()));
        let listed = checkpoint.side_files.remove(INVENTORY);
        let mut inventory: Tensors = match listed {
            Some(file) if names.is_empty() => parse(&file).context(folder.path.join(INVENTORY).display())?,
            _ => names.into_iter().map(|name| (name, name_only())).collect(),
        };
        let is_whole = inventory.keys().all(|name| checkpoint.tensors.contains_key(name));
        checkpoint = match quant::dequantize(checkpoint.clone(), None) {
            Ok(plain) => plain.checkpoint,
            Err(error) if is_whole => return Err(error),
            // Codes whose scales are in a shard that is not there say nothing.
            Err(_) => {
                let config = quant::with_quantization(&checkpoint.config, None);
                Checkpoint { tensors: Tensors::new(), config, ..checkpoint }
            }
        };
        if is_whole {
            inventory = checkpoint.tensors.clone();
        } else {
            inventory.extend(checkpoint.tensors.clone());
        }
        let note = hf::other_components(folder)
            .err()
            .map(|error| format!("the origin is no whole pipeline: {error}"));
        Ok(Self { checkpoint, inventory, left_behind, note })
    }
}

fn parse(file: &Tensor) -> Result<Tensors> {
    ensure!(file.bytes() <= LARGEST_INVENTORY, "it is larger than the limit of {LARGEST_INVENTORY} bytes");
    let bytes = file.to_bytes()?;
    let Versioned { version } = serde_json::from_slice(&bytes).map_err(Error::damaged)?;
    ensure!(
        version == VERSION,
        "it has version {version}, and this zoo reads version {VERSION}";
        "upgrade zoo, or give {ORIGIN}"
    );
    let inventory: Inventory<String, Vec<usize>> = serde_json::from_slice(&bytes).map_err(Error::damaged)?;
    // One blank stands for all tensors of its type and shape.
    let mut blanks = BTreeMap::new();
    let blank = |(name, (dtype, shape)): (String, (DType, Vec<usize>))| {
        checked_bytes(dtype, &shape)?;
        let blank =
            blanks.entry((dtype, shape)).or_insert_with_key(|(_, shape)| Tensor::zeros(dtype, shape.clone()));
        Ok((name, blank.clone()))
    };
    inventory.tensors.into_iter().map(blank).collect()
}

/// The files that let a sharded checkpoint be exported without `--origin`, each path after `prefix`.
pub fn files_to_carry(checkpoint: &Checkpoint, inventory: &Tensors, prefix: &str) -> Result<Tensors> {
    let described = inventory.iter().map(|(name, tensor)| (name, (tensor.dtype(), tensor.shape())));
    let inventory = Inventory { version: VERSION, tensors: described.collect() };
    let mut files = checkpoint.side_files.clone();
    for (path, bytes) in
        [(CONFIG, checkpoint.config.bytes().to_vec()), (INVENTORY, serde_json::to_vec(&inventory)?)]
    {
        files.insert(path.into(), Tensor::from_bytes(DType::U8, vec![bytes.len()], bytes)?);
    }
    Ok(files.into_iter().map(|(path, file)| (format!("{prefix}{path}"), file)).collect())
}
