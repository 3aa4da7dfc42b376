//! diffusers' folder of a whole *pipeline*.
//!
//! `model_index.json` names its *components*, and each has a subfolder. zoo's model is the transformer. The
//! files of the others are its side files, so an output that has those is a pipeline again.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{CONFIG, Folder, has_weights, weights};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::config::parse_json;
use crate::error::{AddContext, Error, Result, bail};
use crate::format::files::check_inside;

pub const MODEL_INDEX: &str = "model_index.json";
pub const TRANSFORMER: &str = "transformer";

pub fn is_pipeline(folder: &Folder) -> bool {
    folder.has(MODEL_INDEX) && !folder.has(CONFIG)
}

/// Whether a model has a pipeline's other files with it.
pub fn is_in_pipeline(checkpoint: &Checkpoint) -> bool {
    checkpoint.config.is_diffusers() && checkpoint.side_files.contains_key(MODEL_INDEX)
}

/// The folder with the model's own config and weights, and the start of their paths.
pub(super) fn own_folder(folder: &Folder) -> (Folder, String) {
    match is_pipeline(folder) {
        true => (folder.within(TRANSFORMER), format!("{TRANSFORMER}/")),
        false => (folder.clone(), String::new()),
    }
}

/// The class of each component, by its name. Empty unless the folder is a pipeline.
pub fn components(folder: &Folder) -> Result<BTreeMap<String, String>> {
    if !is_pipeline(folder) {
        return Ok(BTreeMap::new());
    }
    let path = folder.path.join(MODEL_INDEX);
    let index = parse_json(&folder.read(MODEL_INDEX)?).map_err(Error::into_damaged);
    let Value::Object(index) = index.context(path.display())? else {
        bail!("{}: expected a JSON object", path.display());
    };
    let mut components = BTreeMap::new();
    // A component is a library and a class. Both are null where the pipeline goes without it.
    for (name, entry) in index.iter().filter(|(name, _)| !name.starts_with('_')) {
        if let Some(class) = entry.get(1).and_then(Value::as_str) {
            check_inside(name).context(path.display())?;
            components.insert(name.clone(), class.to_owned());
        }
    }
    Ok(components)
}

/// The tensors of each component that has weights, but for the transformer. Fails if one is not whole.
pub fn other_components(folder: &Folder) -> Result<BTreeMap<String, Tensors>> {
    let mut all = BTreeMap::new();
    for name in components(folder)?.into_keys().filter(|name| name != TRANSFORMER) {
        let inner = folder.within(&name);
        if inner.names()?.is_empty() {
            let error = Error::damaged(format!("{folder} lacks the {name} that its {MODEL_INDEX} names"));
            return Err(error.hint(format!("download the whole pipeline, or give its folder {TRANSFORMER}")));
        }
        // A tokenizer or a scheduler has neither.
        if has_weights(&inner) || inner.has(CONFIG) {
            all.insert(name, weights::read(&inner).map_err(Error::into_damaged)?);
        }
    }
    Ok(all)
}
