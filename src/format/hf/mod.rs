//! Hugging Face folders: a config, safetensors shards, and the files that travel with them.
//!
//! A [`Folder`] is local or on the Hub. It holds the *weights*, the *side files* that every output gets,
//! such as the tokenizer, and files that are [`LeftBehind`], such as an optimizer's state. A
//! folder of diffusers' has other names for its weights, and may be a [`pipeline`] of several models.

mod file_kinds;
mod folder;
mod pipeline;
mod side_files;
mod weights;
mod write;

use std::collections::BTreeSet;

use serde_json::Value;

#[cfg(feature = "hub")]
pub use self::file_kinds::is_side_file;
pub use self::file_kinds::{is_diffusers_weights, is_other_weights};
pub use self::folder::Folder;
pub use self::pipeline::{
    MODEL_INDEX, TRANSFORMER, components, is_in_pipeline, is_pipeline, other_components,
};
pub use self::side_files::{
    LeftBehind, note_on_other_weights, read_side_files, remove_merged_adapter, remove_quantization_files,
};
pub use self::weights::{has_weights, weight_files};
pub use self::write::plan;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::error::{AddContext, Result, ensure, some_of};

pub const CONFIG: &str = "config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub const PICKLED_ADAPTER_WEIGHTS: &str = "adapter_model.bin";
pub const INDEX: &str = "model.safetensors.index.json";
pub const PICKLED_INDEX: &str = "pytorch_model.bin.index.json";
pub const DIFFUSERS_INDEX: &str = "diffusion_pytorch_model.safetensors.index.json";
const DIFFUSERS_SINGLE_FILE: &str = "diffusion_pytorch_model.safetensors";
const SINGLE_FILE: &str = "model.safetensors";
const PICKLED_SINGLE_FILE: &str = "pytorch_model.bin";
/// The key by which a config sends transformers to another file than the usual ones.
const OTHER_WEIGHTS: &str = "transformers_weights";

/// The model that a checkpoint came from. Its weights may be absent, wholly or in part.
#[derive(Clone, Debug)]
pub struct Origin {
    /// With the tensors of the shards that are there.
    pub checkpoint: Checkpoint,
    /// Every tensor, also those that only the index names. Empty where nothing says.
    pub names: BTreeSet<String>,
    pub left_behind: LeftBehind,
}

/// A model, and the files of its folder that are no part of it. Every shard's header is checked; no value is read.
pub fn read(folder: &Folder) -> Result<(Checkpoint, LeftBehind)> {
    let config = read_config(folder)?;
    ensure!(
        config.json().get(OTHER_WEIGHTS).is_none_or(Value::is_null),
        "{folder}: {CONFIG} names a file of weights in {OTHER_WEIGHTS}, which zoo does not follow";
        "rename that file to {SINGLE_FILE} or {INDEX}, and remove the key"
    );
    let tensors = weights::read(&pipeline::own_folder(folder).0)?;
    let (side_files, left_behind) = side_files::survey(folder, &config, |name| tensors.contains_key(name))?;
    Ok((Checkpoint { tensors, config, side_files }, left_behind))
}

pub fn read_origin(folder: &Folder) -> Result<Origin> {
    let config = read_config(folder)?;
    let (tensors, names) = weights::read_present(&pipeline::own_folder(folder).0)?;
    let (side_files, left_behind) = side_files::survey(folder, &config, |name| names.contains(name))?;
    let checkpoint = Checkpoint { tensors, config, side_files };
    Ok(Origin { checkpoint, names, left_behind: left_behind.of_an_origin() })
}

pub fn read_config(folder: &Folder) -> Result<Config> {
    if is_pipeline(folder) {
        let (components, own) = (components(folder)?, folder.within(TRANSFORMER));
        ensure!(
            components.contains_key(TRANSFORMER),
            "{folder} is a pipeline without a {TRANSFORMER}";
            "give the folder of one of its components: {}", some_of(components.keys())
        );
        ensure!(own.has(CONFIG), "{own} has no {CONFIG}"; "download the whole pipeline");
        return read_config(&own);
    }
    let way_out = match folder.has(ADAPTER_CONFIG) {
        true => "this is an adapter: give its base model, or merge the two with `zoo merge lora`",
        false => "give the folder that holds the model's config.json and weights",
    };
    ensure!(folder.has(CONFIG), "{folder} has no {CONFIG}"; "{way_out}");
    Config::parse(&folder.read(CONFIG)?).context(folder.path.join(CONFIG).display())
}
