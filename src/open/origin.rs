//! The Hugging Face model that a sharded checkpoint came from: given, or carried within it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::checkpoint::{Checkpoint, Tensors};
use crate::config::parse_json;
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
const VERSION: u64 = 1;
const LARGEST_INVENTORY: usize = 256 << 20;

/// The names, dtypes and shapes of the origin's tensors.
#[derive(Serialize, Deserialize)]
struct Inventory {
    version: u64,
    tensors: BTreeMap<String, (DType, Vec<usize>)>,
}

#[derive(Clone, Debug)]
pub struct Origin {
    /// In plain floats. Its tensors are those whose values can be read.
    pub checkpoint: Checkpoint,
    /// Every tensor that it is known to have. One of which only the name is known is empty.
    pub inventory: Tensors,
    pub left_behind: hf::LeftBehind,
}

/// The folder with a config in or beside a checkpoint's weights.
pub fn carried_by(dir: &Path) -> Option<PathBuf> {
    // PaddleFormers' trainer keeps the config above its weights, and verl in a folder beside them.
    let above = dir.parent().filter(|_| dir.ends_with("model_state")).map(Path::to_owned);
    let places = [dir.join(FOLDER), dir.to_owned(), dir.join("huggingface")].into_iter().chain(above);
    places.into_iter().find(|dir| dir.join(CONFIG).exists())
}

fn name_only() -> Tensor {
    Tensor::zeros(DType::U8, vec![0])
}

impl Origin {
    /// `given` may be a folder, a Hub id, or a sharded checkpoint that carries its own origin.
    pub fn find(given: Option<&Path>, dir: &Path) -> Result<Self> {
        let Some(given) = given else {
            let Some(carried) = carried_by(dir) else {
                bail!(
                    "{} carries no config.json", dir.display();
                    "give {ORIGIN}, the Hugging Face folder or Hub id of the model that it was made from"
                );
            };
            return Self::read(&Folder::from(&carried));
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

    fn read(folder: &Folder) -> Result<Self> {
        let hf::Origin { mut checkpoint, names, left_behind } = hf::read_origin(folder)?;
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
            inventory.clear();
        }
        inventory.extend(checkpoint.tensors.clone());
        Ok(Self { checkpoint, inventory, left_behind })
    }
}

fn parse(file: &Tensor) -> Result<Tensors> {
    ensure!(file.bytes() <= LARGEST_INVENTORY, "it is larger than the limit of {LARGEST_INVENTORY} bytes");
    let json = parse_json(&file.to_bytes()?).map_err(Error::into_damaged)?;
    ensure!(
        json["version"] == VERSION,
        "it has version {}, and this zoo reads version {VERSION}", json["version"];
        "upgrade zoo, or give {ORIGIN}"
    );
    let inventory: Inventory = serde_json::from_value(json).map_err(Error::damaged)?;
    let blank = |(name, (dtype, shape)): (String, (DType, Vec<usize>))| {
        checked_bytes(dtype, &shape)?;
        Ok((name, Tensor::zeros(dtype, shape)))
    };
    inventory.tensors.into_iter().map(blank).collect()
}

/// The files that let a sharded checkpoint be exported without `--origin`, each path after `prefix`.
pub fn files_to_carry(checkpoint: &Checkpoint, inventory: &Tensors, prefix: &str) -> Result<Tensors> {
    let described =
        |(name, tensor): (&String, &Tensor)| (name.clone(), (tensor.dtype(), tensor.shape().to_vec()));
    let inventory = Inventory { version: VERSION, tensors: inventory.iter().map(described).collect() };
    let mut files = checkpoint.side_files.clone();
    for (path, bytes) in
        [(CONFIG, checkpoint.config.bytes().to_vec()), (INVENTORY, serde_json::to_vec(&inventory)?)]
    {
        files.insert(path.into(), Tensor::from_bytes(DType::U8, vec![bytes.len()], bytes)?);
    }
    Ok(files.into_iter().map(|(path, file)| (format!("{prefix}{path}"), file)).collect())
}
