//! Writes a checkpoint that resumes at other parallel sizes: the optimizer as `fully_reshardable`.
//!
//! Only the form changes. Weights and states keep their keys, types and bits, with the rows that pad the
//! vocabulary. The run's settings, its iteration and its scheduler are copied.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::groups::{Settings, rechain};
use super::listing::{CONTENT, FORMAT, FULLY_RESHARDABLE, NOT_DISTRIBUTED};
use super::states::{States, held_layout, key_of, tree_of};
use crate::checkpoint::Tensors;
use crate::engine::Plan;
use crate::error::{AddContext, Result, ensure, some_of};
use crate::format::dcp::Chunked;
use crate::format::files::names_in;
use crate::format::hf::Folder;
use crate::format::pickle::Tree;
use crate::format::torch_dist::{self, TRAIN_STATE};
use crate::mapping::{Layout, Parallelism, Role, Stored};
use crate::open::{Model, RUN_CONFIG, origin, parse_run_config};
use crate::option::{EP, ETP, OPTIMIZER};
use crate::tensor::{DType, Region, Tensor};

/// The plan for a run with this `layout` and these `sizes`, and the notes on it. If the sizes are only the
/// defaults, and not `asked` for, the experts keep an optimizer of their own if they had one.
pub fn plan_resumable(
    model: &Model,
    layout: &Layout,
    sizes: &Parallelism,
    asked: bool,
) -> Result<(Plan, Vec<String>)> {
    let states = States::needed_by(OPTIMIZER, model)?;
    ensure!(
        states.format != NOT_DISTRIBUTED,
        "the run had no distributed optimizer, whose format is the one that {OPTIMIZER} writes";
        "resume from the checkpoint as it is: it loads at other sizes"
    );
    ensure!(
        layout.writes_as(&held_layout(model)?),
        "{OPTIMIZER} keeps the checkpoint's keys, and the other options ask for different ones";
        "change only the parallel sizes, or leave {OPTIMIZER} out"
    );
    let loaded = states.common.as_ref().context("the checkpoint lacks the dict with the run's state")?;
    let mut common = tree_of(loaded, torch_dist::common_dict(loaded)).context("the run's state")?;
    let chain = match common.get("optimizer") {
        Some(entry) if states.chain.is_empty() => Settings::of_chain(entry),
        _ => states.chain.clone(),
    };
    let has_experts = layout.rules.iter().any(|rule| rule.role == Role::Expert);
    let experts_apart = match asked {
        true => has_experts && (sizes.ep > 1 || sizes.etp != sizes.tp),
        false => chain.iter().any(Settings::is_for_experts),
    };
    common.set("optimizer", rechain(&chain, experts_apart)?);
    restate(&mut common);

    let dir = &model.stored.dir;
    let iteration =
        model.stored.iteration.or_else(|| dir.file_name()?.to_str()?.strip_prefix("iter_")?.parse().ok());
    let iteration = iteration.context("the checkpoint does not say at which iteration it was saved")?;

    let mut notes = model.notes_on_source()?;
    notes.push(format!("the optimizer is written as {FULLY_RESHARDABLE}, at iteration {iteration}"));
    notes.extend(states.note_on_frozen(model)?);
    if common.get("opt_param_scheduler").or(common.get("lr_scheduler")).is_none() {
        notes.push("the checkpoint holds no state of a scheduler".into());
    }
    if has_experts {
        let runs = if experts_apart {
            "EP above 1, or an expert TP other than TP"
        } else {
            "EP 1 and an expert TP of TP"
        };
        notes.push(format!("its parameter groups are for a run with {runs}; {EP} and {ETP} choose that"));
    }
    let files = side_files(model)?;
    notes.extend(note_on_left_behind(dir, &states, &files)?);

    let objects = Vec::from_iter(model.stored.objects.iter().cloned());
    let tensors = chunked(&model.stored.tensors, &states, &layout.stored()?, sizes)?;
    Ok((torch_dist::plan_iteration(iteration, tensors, &objects, &common, &files)?, notes))
}

/// Makes the saved dict name the new format, and say that the state of single ranks is not there.
fn restate(common: &mut Tree) {
    let mut content = Tree::Dict(common.get(CONTENT).map(Tree::entries).unwrap_or_default().into());
    content.set(FORMAT, Tree::Text(FULLY_RESHARDABLE.into()));
    content.set("distrib_optim_fully_reshardable_mem_efficient", Tree::Bool(false));
    content.set("chained_optim_avoid_prefix", Tree::Bool(true));
    common.set(CONTENT, content);

    common.remove("rng_state");
    common.remove("rerun_state_machine");
    if let Some(args) = common.get_mut("args") {
        args.set("no_save_rng", Tree::Bool(true));
    }
}

/// The origin's files, and those in which Megatron-Bridge keeps its settings and counters.
fn side_files(model: &Model) -> Result<Tensors> {
    let inventory = model.origin.as_ref().map(|origin| &origin.inventory).filter(|it| !it.is_empty());
    let inventory = inventory.unwrap_or(&model.checkpoint.tensors);
    let mut files = origin::files_to_carry(&model.checkpoint, inventory, origin::FOLDER)?;
    let folder = Folder::from(model.stored.dir.as_path());
    for name in [RUN_CONFIG, TRAIN_STATE].into_iter().filter(|name| folder.has(name)) {
        let mut bytes = folder.read(name)?;
        if name == RUN_CONFIG {
            bytes = without_rng(&bytes).context(RUN_CONFIG)?;
        }
        files.insert(name.into(), Tensor::from_bytes(DType::U8, vec![bytes.len()], bytes)?);
    }
    Ok(files)
}

/// Says that no RNG state was saved, or a run at the old sizes would ask for it. All else stays as it is.
fn without_rng(run_config: &[u8]) -> Result<Vec<u8>> {
    let text = String::from_utf8_lossy(run_config).replace(" save_rng: true", " save_rng: false");
    let parsed: Value = parse_run_config(text.as_bytes())?;
    ensure!(parsed["checkpoint"]["save_rng"] != true, "it is not written as Megatron-Bridge writes it");
    Ok(text.into_bytes())
}

fn note_on_left_behind(dir: &Path, states: &States, carried: &Tensors) -> Result<Option<String>> {
    let mut names = names_in(dir)?;
    names.retain(|name| {
        !torch_dist::is_own_file(name) && !carried.contains_key(name) && format!("{name}/") != origin::FOLDER
    });
    names.extend(states.other_objects.iter().cloned());
    Ok((!names.is_empty()).then(|| format!("left behind: {}", some_of(names))))
}

/// The weights and their states, each cut as the ranks will read it.
fn chunked(
    weights: &Tensors,
    states: &States,
    stored: &BTreeMap<String, Stored>,
    sizes: &Parallelism,
) -> Result<Vec<Chunked>> {
    let mut all = Vec::new();
    for (key, weight) in weights {
        let chunks = match stored.get(key) {
            Some(stored) => with_padding(stored.chunks(key, sizes)?, weight.shape()),
            None => vec![(Region::whole(weight.shape()), 0)],
        };
        let of_states = states.each().filter_map(|(state, all)| Some((key_of(state, key), all.get(key)?)));
        for (key, tensor) in [(key.clone(), weight)].into_iter().chain(of_states) {
            all.push(Chunked { key, tensor: tensor.clone(), chunks: chunks.clone() });
        }
    }
    Ok(all)
}

/// A mapping's chunks end with the vocabulary. This lets the last ones take in the rows that pad it.
fn with_padding(mut chunks: Vec<(Region, usize)>, shape: &[usize]) -> Vec<(Region, usize)> {
    for (axis, &len) in shape.iter().enumerate() {
        let end = chunks.iter().map(|(region, _)| region.range(axis).end).max();
        for (region, _) in chunks.iter_mut().filter(|(region, _)| Some(region.range(axis).end) == end) {
            region.shape[axis] = len.saturating_sub(region.start[axis]);
        }
    }
    chunks
}
