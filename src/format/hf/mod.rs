//! Hugging Face folders: a config, safetensors shards, and the files that travel with them.

mod folder;
mod side_files;
mod weights;
mod write;

use std::collections::BTreeSet;

pub use self::folder::{Folder, Need};
pub use self::side_files::is_side_file;
pub use self::weights::{has_weights, weight_files};
pub use self::write::plan;
use crate::checkpoint::{Checkpoint, Tensors};
use crate::config::Config;
use crate::error::{Context, Result, ensure};

const CONFIG: &str = "config.json";
const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The model that a checkpoint came from. Its weights may be absent, wholly or in part.
#[derive(Clone, Debug)]
pub struct Origin {
    /// With the tensors of the shards that are there.
    pub checkpoint: Checkpoint,
    /// Every tensor, also those that only the index names. Empty where nothing says.
    pub names: BTreeSet<String>,
}

/// A model. Every shard's header is checked; no value is read.
pub fn read(folder: impl Into<Folder>) -> Result<Checkpoint> {
    let folder = folder.into();
    let checkpoint = read_without_weights(&folder)?;
    Ok(Checkpoint { tensors: weights::read(&folder)?, ..checkpoint })
}

/// The config and side files, for a folder whose weights are in another format.
pub fn read_without_weights(folder: impl Into<Folder>) -> Result<Checkpoint> {
    let folder = folder.into();
    let config = read_config(&folder)?;
    Ok(Checkpoint { tensors: Tensors::new(), config, side_files: side_files::read(&folder)? })
}

pub fn read_origin(folder: impl Into<Folder>) -> Result<Origin> {
    let folder = folder.into();
    let checkpoint = read_without_weights(&folder)?;
    let (tensors, names) = weights::read_present(&folder)?;
    Ok(Origin { checkpoint: Checkpoint { tensors, ..checkpoint }, names })
}

pub fn read_config(folder: impl Into<Folder>) -> Result<Config> {
    let folder = folder.into();
    let way_out = match folder.has("adapter_config.json") {
        true => "this is an adapter: give its base model, or merge the two with `zoo merge lora`",
        false => "give the folder that holds the model's config.json and weights",
    };
    ensure!(folder.has(CONFIG), "{folder} has no {CONFIG}"; "{way_out}");
    Config::parse(&folder.read_text(CONFIG)?).context(folder.path.join(CONFIG).display())
}
