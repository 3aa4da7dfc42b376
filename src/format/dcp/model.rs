//! Finds the model among all that an FSDP run saved.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Index, Metadata};
use crate::error::{AddContext, Result, bail, ensure, some_of};
use crate::format::Saved;
use crate::format::pickle::Item;

/// A tensor of a state dict.
struct Entry<'a> {
    /// In the checkpoint: the path to the dict, then the name in it.
    key: &'a str,
    /// In the state dict.
    name: &'a str,
}

/// The model's tensors, under the names that its own state dict gives them.
pub fn read_model(dir: &Path) -> Result<Saved> {
    let metadata = Metadata::read(dir)?;
    let mut index = metadata.index()?;
    let entries = choose(state_dicts(&index)).context(dir.display())?;
    let mut saved = Saved::default();
    for Entry { key, name } in entries {
        let earlier = saved.tensors.insert(name.into(), index.take_tensor(key)?);
        ensure!(earlier.is_none(), "{}: two entries are both the tensor {name}", dir.display());
    }
    index.finish(saved)
}

/// The dicts of tensors with dotted names, by their place in the saved tree.
fn state_dicts<'a>(index: &Index<'a>) -> BTreeMap<&'a str, Vec<Entry<'a>>> {
    let paths = index.paths();
    let mut dicts = BTreeMap::<&str, Vec<Entry>>::new();
    for key in index.keys().into_iter().filter(|key| index.is_tensor(key)) {
        let last = paths.get(key).and_then(|path| path.elements()?.last()).and_then(Item::name);
        let name = last.unwrap_or(key);
        let place = key.strip_suffix(name).unwrap_or_default().trim_end_matches('.');
        let owner = if place.is_empty() { key.split('.').next().unwrap_or(key) } else { place };
        if name.contains('.') && !name.ends_with("._extra_state") && !is_training_state(owner) {
            dicts.entry(place).or_default().push(Entry { key, name });
        }
    }
    dicts
}

fn is_training_state(place: &str) -> bool {
    let words = ["optim", "lr_scheduler", "scheduler", "dataloader", "train_state", "rng"];
    place.split('.').any(|part| words.iter().any(|word| part.starts_with(word)))
}

/// The only state dict, or the only one that is called the model.
fn choose<T>(mut dicts: BTreeMap<&str, T>) -> Result<T> {
    let places = some_of(dicts.keys().map(|place| format!("{place:?}")));
    if dicts.len() > 1 {
        dicts.retain(|place, _| matches!(place.rsplit('.').next(), Some("" | "model")));
    }
    match (dicts.pop_first(), dicts.is_empty()) {
        (Some((_, model)), true) => Ok(model),
        _ if places.is_empty() => bail!(
            "the checkpoint holds no model weights";
            "if the run saved the model and the optimizer apart, give the model's folder"
        ),
        _ => bail!(
            "the checkpoint holds several state dicts ({places}), and it is not clear which is the model";
            "save the one to convert under the key \"model\""
        ),
    }
}
