//! verl's FSDP checkpoints: each rank saves its own state dict with `torch.save`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::dtensor::{self, Share};
use super::rank_files::{self, number_between};
use crate::config::parse_json;
use crate::error::{AddContext, Error, Result, ensure, some_of};
use crate::format::Saved;
use crate::format::files::{names_in, read_short_text};
use crate::format::torch_save::Loaded;

const MODEL: &str = "model_world_size_";
const TRAINING_STATE: [&str; 2] = ["optim_world_size_", "extra_state_world_size_"];
const SETTINGS: &str = "fsdp_config.json";

/// Whether this is `model_world_size_8_rank_0.pt` or the like.
pub fn is_verl_file(name: &str) -> bool {
    name.starts_with(MODEL) && name.ends_with(".pt")
}

pub fn read(dir: &Path) -> Result<Saved> {
    let names = names_in(dir)?;
    let world_size = world_size(dir, &names)?;
    let files = rank_files::list(dir, world_size, |rank| format!("{MODEL}{world_size}_rank_{rank}.pt"))?;
    let mut ranks = rank_files::read(dir, &files, shares_in)?;
    if let Some(rank) = ranks.iter().position(|shares| !shares.keys().eq(ranks[0].keys())) {
        let cause = format!("{}: {} and {} hold different tensors", dir.display(), files[0], files[rank]);
        return Err(Error::damaged(cause).hint("they may come from different saves"));
    }

    let mut saved = Saved::default();
    for name in ranks[0].keys().cloned().collect::<Vec<_>>() {
        let shares = ranks.iter_mut().filter_map(|shares| shares.remove(&name)).collect();
        let whole = dtensor::join(&name, shares).with_context(|| format!("{}: {name}", dir.display()))?;
        saved.tensors.insert(name, whole);
    }
    let is_state = |name: &&String| TRAINING_STATE.iter().any(|start| name.starts_with(start));
    saved.training_state_bytes = rank_files::bytes_of(dir, names.iter().filter(is_state));
    saved.iteration = step_of(dir);
    if dir.ends_with("actor") && dir.with_file_name("critic").is_dir() {
        saved.notes.push("this is the actor; to read the critic, give the folder `critic` beside it".into());
    }
    Ok(saved)
}

/// The size in the files' names. Where two runs saved to one folder, the later one's settings decide.
fn world_size(dir: &Path, names: &[String]) -> Result<usize> {
    let settings = dir.join(SETTINGS);
    if settings.exists() {
        let json = parse_json(read_short_text(&settings)?.as_bytes());
        let json = json.map_err(Error::into_damaged).context(settings.display())?;
        if let Some(size) = json["world_size"].as_u64() {
            return Ok(size as usize);
        }
    }
    let files = names.iter().filter(|name| is_verl_file(name));
    let sizes: BTreeSet<usize> = files.filter_map(|name| number_between(name, MODEL, "_rank_")).collect();
    ensure!(
        sizes.len() < 2,
        "{} has the files of several runs, with {} ranks", dir.display(), some_of(&sizes);
        "remove the stale ones"
    );
    sizes.first().copied().with_context(|| format!("{} has no {MODEL}N_rank_R.pt", dir.display()))
}

fn shares_in(file: &Loaded) -> Result<BTreeMap<String, Share>> {
    let mut shares = BTreeMap::new();
    for (key, value) in file.root().entries().context("it holds no state dict; nothing was executed")? {
        let name = key.name().context("it holds no state dict: a key is not a name")?;
        if !name.ends_with("._extra_state") {
            shares.insert(name.to_owned(), Share::read(file, value, name).context(name)?);
        }
    }
    Ok(shares)
}

/// 7 for `global_step_7/actor`.
fn step_of(dir: &Path) -> Option<u64> {
    let step = |folder: &Path| folder.file_name()?.to_str()?.strip_prefix("global_step_")?.parse().ok();
    dir.ancestors().take(2).find_map(step)
}
