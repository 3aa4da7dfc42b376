//! DeepSpeed's checkpoints, of ZeRO stages 1 to 3 or of none.
//!
//! A *model file* names the parameters and their shapes, group by group. A rank's *optimizer file* holds
//! its part of the fp32 *master weights*, flat and without names. Frozen parameters and buffers have no
//! masters, and lie in the model files.
//!
//! | Stage | Model files | A rank's part of the masters |
//! |---|---|---|
//! | 1, 2 | one, with whole weights | a stretch of each group, whose parameters lie end to end |
//! | 3 | one for each rank | an equal piece of each parameter, one after another |

use std::path::Path;

use super::rank_files::{self, number_between};
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Error, Result, bail, ensure};
use crate::format::Saved;
use crate::format::files::names_in;
use crate::format::pickle::Item;
use crate::format::torch_save::Loaded;
use crate::tensor::{DType, Tensor, checked_bytes};

const WHOLE_MODEL: &str = "mp_rank_00_model_states.pt";
const MODEL_END: &str = "model_states.pt";
const OPTIMIZER_END: &str = "_optim_states.pt";
const RANK: &str = "zero_pp_rank_";
const AUTO_EP: &str = "it is of a run with DeepSpeed's expert parallelism (AutoEP), which zoo does not read";
/// How many values a pickle's lists may repeat. Real ones name each parameter once.
const MOST_PARAMETERS: usize = 1 << 20;

/// Parameters' names and shapes, in the order in which they were flattened.
type Shapes = Vec<(String, Vec<usize>)>;

struct ModelFile {
    /// The module's state dict. In stage 3 its parameters are empty.
    module: Tensors,
    groups: Vec<Shapes>,
    frozen_shapes: Shapes,
    /// Whole before stage 3, and this rank's piece in it.
    frozen: Tensors,
    buffers: Vec<String>,
    /// Tied names, each with the name that holds the values.
    shared: Vec<(String, String)>,
    world_size: Option<usize>,
    step: Option<usize>,
}

struct OptimizerFile {
    masters: Vec<Tensor>,
    world_size: usize,
    /// For each group, the unused elements after each parameter.
    paddings: Option<Vec<Vec<usize>>>,
    /// How many steps the optimizer has taken, if it counts them.
    steps: Option<u64>,
}

/// Whether this is `mp_rank_00_model_states.pt`, `bf16_zero_pp_rank_3_mp_rank_00_optim_states.pt` or the like.
pub fn is_zero_file(name: &str) -> bool {
    name.contains("mp_rank_") && (name.ends_with(MODEL_END) || name.ends_with(OPTIMIZER_END))
}

pub fn read(dir: &Path) -> Result<Saved> {
    let names = names_in(dir)?;
    refuse_other_layouts(&names).context(dir.display())?;
    let is_stage_3 = names.iter().any(|name| name.starts_with(RANK) && name.ends_with(MODEL_END));
    let models = read_model_files(dir, &names, is_stage_3)?;
    let optimizer_files: Vec<&String> =
        names.iter().filter(|name| name.contains(RANK) && name.ends_with(OPTIMIZER_END)).collect();
    let mut saved = Saved { iteration: models[0].step.map(|step| step as u64), ..Saved::default() };
    if optimizer_files.is_empty() && !is_stage_3 {
        saved.tensors = models[0].module.clone();
        let note = format!("there are no ZeRO optimizer files, so the weights are those of {WHOLE_MODEL}");
        saved.notes.push(note);
        return Ok(saved);
    }

    let optimizers = read_optimizer_files(dir, &optimizer_files, &models, is_stage_3)?;
    let masters = optimizers.iter().flat_map(|file| &file.masters).map(|flat| flat.bytes() as u64);
    saved.training_state_bytes = rank_files::bytes_of(dir, optimizer_files).saturating_sub(masters.sum());
    let tensors = if is_stage_3 { stage_3(&models, &optimizers) } else { stage_2(&models[0], &optimizers) };
    saved.tensors = tensors.context(dir.display())?;
    for (name, original) in &models[0].shared {
        if let Some(tensor) = saved.tensors.get(original).cloned() {
            saved.tensors.insert(name.clone(), tensor);
        }
    }
    Ok(saved)
}

fn refuse_other_layouts(names: &[String]) -> Result<()> {
    for name in names {
        let is_state = name.ends_with(MODEL_END) || name.ends_with(OPTIMIZER_END);
        let kind = match name.as_str() {
            "zero" => "the universal format",
            _ if !is_state => continue,
            _ if name.contains("expert_") || name.starts_with("expp_") => "expert parallelism",
            _ if name.starts_with("layer_") => "pipeline parallelism",
            _ if !name.contains("mp_rank_00_") => "tensor or pipeline parallelism",
            _ => continue,
        };
        bail!(
            "it is a DeepSpeed checkpoint with {kind} ({name}), which zoo does not read";
            "load it in its trainer, and save the model for Hugging Face"
        );
    }
    Ok(())
}

fn read_model_files(dir: &Path, names: &[String], is_stage_3: bool) -> Result<Vec<ModelFile>> {
    if !is_stage_3 {
        // Only optimizer files are left, which do not show the stage.
        if !names.iter().any(|name| name == WHOLE_MODEL) {
            let cause = format!("{WHOLE_MODEL} is missing, or in stage 3 {RANK}R_{WHOLE_MODEL} of each rank");
            return Err(Error::damaged(cause).context(dir.display()).hint("copy all files of the save"));
        }
        return rank_files::read(dir, &[WHOLE_MODEL.into()], ModelFile::read);
    }
    ensure!(
        !names.iter().any(|name| name == WHOLE_MODEL),
        "{} has the model files of stage 3, and also {WHOLE_MODEL}", dir.display();
        "remove the stale ones"
    );
    let present: Vec<String> = names.iter().filter(|name| name.ends_with(MODEL_END)).cloned().collect();
    let first = rank_files::read(dir, &present[..1], ModelFile::read)?;
    let world_size = first[0].world_size.unwrap_or(present.len());
    // With sequence parallelism, more ranks share the parameters than the data.
    let highest = names.iter().filter_map(|name| number_between(name, RANK, "_")).max().unwrap_or(0);
    let count = world_size.max(highest.saturating_add(1));
    let files = rank_files::list(dir, count, |rank| format!("{RANK}{rank}_{WHOLE_MODEL}"))?;
    let models = rank_files::read(dir, &files, ModelFile::read)?;
    let is_unlike = |model: &ModelFile| model.step != models[0].step || model.groups != models[0].groups;
    match models.iter().position(is_unlike) {
        Some(rank) => Err(misfit(format!("{} and {} are not of one step of one run", files[0], files[rank]))),
        None => Ok(models),
    }
}

fn read_optimizer_files(
    dir: &Path,
    present: &[&String],
    models: &[ModelFile],
    is_stage_3: bool,
) -> Result<Vec<OptimizerFile>> {
    let read = |file: &Loaded| OptimizerFile::read(file, is_stage_3);
    let is_bf16 = |name: &&String| name.starts_with("bf16_");
    ensure!(
        present.iter().all(is_bf16) || !present.iter().any(is_bf16),
        "{} has the optimizer files of a run in bf16, and of another", dir.display();
        "remove the stale ones"
    );
    let prefix = if present.iter().any(is_bf16) { "bf16_" } else { "" };
    let world_size = match present.first() {
        Some(&name) => rank_files::read(dir, std::slice::from_ref(name), read)?[0].world_size,
        None => models.len(),
    };
    let files =
        rank_files::list(dir, world_size, |rank| format!("{prefix}{RANK}{rank}_mp_rank_00{OPTIMIZER_END}"))?;
    if present.len() != world_size || (is_stage_3 && models.len() != world_size) {
        return Err(misfit(format!(
            "{}: the run had {world_size} ranks, and more have files",
            dir.display()
        )));
    }
    let optimizers = rank_files::read(dir, &files, read)?;
    let is_unlike = |file: &OptimizerFile| {
        let first = &optimizers[0];
        file.world_size != world_size
            || file.masters.len() != first.masters.len()
            || file.steps != first.steps
    };
    match optimizers.iter().position(is_unlike) {
        Some(rank) => Err(misfit(format!("{} and {} are not of one step of one run", files[0], files[rank]))),
        None => Ok(optimizers),
    }
}

fn misfit(cause: String) -> Error {
    Error::damaged(cause).hint("the files may come from different saves")
}

impl ModelFile {
    fn read(file: &Loaded) -> Result<Self> {
        let root = file.root();
        let has_experts = ["ds_autoep_layers", "autoep_layers"].iter().any(|key| has_items(root.get(key)));
        ensure!(!has_experts, "{AUTO_EP}");
        let module = root.field("module", Some).map_err(|error| error.hint("DeepSpeed did not write it"))?;
        let mut groups = Vec::<Shapes>::new();
        let mut count = 0;
        for group in root.get("param_shapes").and_then(Item::elements).into_iter().flatten() {
            let shapes = shapes_in(Some(group))?;
            count += shapes.len();
            ensure!(count <= MOST_PARAMETERS, "it passes the limit of {MOST_PARAMETERS} parameters");
            groups.push(shapes);
        }
        let buffers = root.get("buffer_names").and_then(Item::elements).into_iter().flatten();
        Ok(Self {
            module: tensors_in(file, Some(module))?,
            groups,
            frozen_shapes: shapes_in(root.get("frozen_param_shapes"))?,
            frozen: tensors_in(file, root.get("frozen_param_fragments"))?,
            buffers: buffers.filter_map(Item::name).map(String::from).collect(),
            shared: named(root.get("shared_params"), |_, name| Ok(name_of(name)?.into()))?,
            world_size: root.get("dp_world_size").and_then(Item::size),
            step: root.get("global_steps").and_then(Item::size),
        })
    }
}

fn has_items(list: Option<Item>) -> bool {
    list.and_then(|list| list.element(0)).is_some()
}

fn name_of(item: Item<'_>) -> Result<&str> {
    item.name().ok_or_else(|| Error::damaged("a parameter's name is malformed"))
}

/// The values of a dict, if there is one, each with its name.
fn named<T>(dict: Option<Item>, read: impl Fn(&str, Item) -> Result<T>) -> Result<Vec<(String, T)>> {
    let Some(dict) = dict else { return Ok(Vec::new()) };
    let entries = dict.entries().ok_or_else(|| Error::damaged("a dict of parameters is malformed"))?;
    let mut values = Vec::new();
    for (key, value) in entries {
        let name = name_of(key)?;
        if !name.ends_with("._extra_state") {
            values.push((name.into(), read(name, value).context(name)?));
        }
    }
    Ok(values)
}

fn shapes_in(dict: Option<Item>) -> Result<Shapes> {
    named(dict, |_, shape| shape.sizes().ok_or_else(|| Error::damaged("its shape is malformed")))
}

fn tensors_in(file: &Loaded, dict: Option<Item>) -> Result<Tensors> {
    named(dict, |name, tensor| Ok(file.view(tensor, name)?.tensor)).map(Tensors::from_iter)
}

impl OptimizerFile {
    fn read(file: &Loaded, is_stage_3: bool) -> Result<Self> {
        let state = file.root().field("optimizer_state_dict", Some)?;
        ensure!(state.get("ds_zero_partition_groups").is_none(), "{AUTO_EP}");
        let key = if is_stage_3 { "fp32_flat_groups" } else { "single_partition_of_fp32_groups" };
        let flat = |group: Item| {
            let tensor = file.view(group, "the master weights")?.tensor;
            tensor.reshape(vec![tensor.elements()])
        };
        let masters = state.field(key, Item::elements)?.map(flat).collect::<Result<_>>()?;
        // Stages 1 and 2 have a count for each group.
        let largest = |counts: Item| counts.elements()?.filter_map(Item::size).max();
        let world_size = state.field("partition_count", |count| count.size().or_else(|| largest(count)))?;
        let paddings = match state.get("param_alignment_paddings") {
            Some(_) => Some(state.field("param_alignment_paddings", lists_of_sizes)?),
            None => None,
        };
        let inner = state.get(if is_stage_3 { "optimizer_state_dict" } else { "base_optimizer_state" });
        let steps = inner.and_then(|inner| steps_of(file, inner));
        Ok(Self { masters, world_size, paddings, steps })
    }
}

/// Adam's count, in its first state or group. DeepSpeed's Adams keep an integer, and PyTorch's an f32 tensor.
fn steps_of(file: &Loaded, optimizer: Item) -> Option<u64> {
    let in_state = || optimizer.get("state")?.entries()?.next()?.1.get("step");
    let count = in_state().or_else(|| optimizer.get("param_groups")?.element(0)?.get("step"))?;
    if let Some(count) = count.size() {
        return Some(count as u64);
    }
    let tensor = file.view(count, "the step count").ok()?.tensor;
    let is_a_number = tensor.dtype() == DType::F32 && tensor.elements() == 1;
    let bytes = is_a_number.then(|| tensor.to_bytes())?.ok()?;
    Some(f32::from_le_bytes(bytes.try_into().ok()?) as u64)
}

fn lists_of_sizes(lists: Item) -> Option<Vec<Vec<usize>>> {
    let mut allowance = MOST_PARAMETERS;
    let sizes = |list: Item| {
        allowance = allowance.checked_sub(list.elements()?.len())?;
        list.elements()?.map(Item::size).collect()
    };
    lists.elements()?.map(sizes).collect()
}

fn elements_of(shape: &[usize]) -> Result<usize> {
    checked_bytes(DType::U8, shape)
}

/// Stages 1 and 2. What has no master, such as a frozen parameter, is as the module had it.
fn stage_2(model: &ModelFile, optimizers: &[OptimizerFile]) -> Result<Tensors> {
    let first = &optimizers[0];
    if model.groups.len() != first.masters.len() {
        let (named, held) = (model.groups.len(), first.masters.len());
        return Err(misfit(format!("the model has {named} groups of parameters, and the optimizer {held}")));
    }
    let mut tensors = model.frozen.clone();
    tensors.extend(model.module.clone());
    for (group, shapes) in model.groups.iter().enumerate() {
        let flat = Tensor::concat(optimizers.iter().map(|file| file.masters[group].clone()).collect(), 0)?;
        let too = |what: &str| {
            misfit(format!("the ranks hold {} values of group {group}, which is too {what}", flat.elements()))
        };
        let paddings = match &first.paddings {
            Some(all) => all.get(group).filter(|paddings| paddings.len() == shapes.len()).cloned(),
            None => Some(vec![0; shapes.len()]),
        };
        let paddings = paddings.ok_or_else(|| misfit(format!("the paddings do not fit group {group}")))?;
        let mut at = 0usize;
        for ((name, shape), padding) in shapes.iter().zip(paddings) {
            let end = at.saturating_add(elements_of(shape)?);
            let values = flat.slice(0, at..end).map_err(|_| too("few"))?;
            tensors.insert(name.clone(), values.reshape(shape.clone())?);
            at = end.saturating_add(padding);
        }
        // A group is padded to a multiple of this, and the padding may or may not be saved.
        let multiple = 2 * optimizers.len();
        if at.div_ceil(multiple) < flat.elements().div_ceil(multiple) {
            return Err(too("many"));
        }
    }
    Ok(tensors)
}

fn stage_3(models: &[ModelFile], optimizers: &[OptimizerFile]) -> Result<Tensors> {
    let model = &models[0];
    let buffer = |name: &String| Some((name.clone(), model.module.get(name)?.clone()));
    let mut tensors: Tensors = model.buffers.iter().filter_map(buffer).collect();
    for (name, shape) in &model.frozen_shapes {
        let pieces = models.iter().map(|model| model.frozen.get(name).cloned()).collect::<Option<_>>();
        let pieces = pieces.ok_or_else(|| misfit(format!("a rank lacks its piece of {name}")))?;
        tensors.insert(name.clone(), from_pieces(pieces, shape).context(name)?);
    }

    // The optimizer cuts large groups into smaller ones, so only the order of the parameters counts.
    let flats = optimizers.iter().map(|file| Tensor::concat(file.masters.clone(), 0));
    let flats = flats.collect::<Result<Vec<_>>>()?;
    let piece_len = |shape: &[usize]| Ok(elements_of(shape)?.div_ceil(flats.len()));
    let lens = model.groups.iter().flatten().map(|(_, shape)| piece_len(shape));
    let lens = lens.collect::<Result<Vec<usize>>>()?;
    let needed = lens.iter().fold(0usize, |sum, len| sum.saturating_add(*len));
    if let Some(rank) = flats.iter().position(|flat| flat.elements() != needed) {
        let held = flats[rank].elements();
        return Err(misfit(format!("rank {rank} holds {held} values, and the parameters need {needed}")));
    }
    let mut at = 0;
    for ((name, shape), len) in model.groups.iter().flatten().zip(lens) {
        let pieces = flats.iter().map(|flat| flat.slice(0, at..at + len)).collect::<Result<_>>()?;
        tensors.insert(name.clone(), from_pieces(pieces, shape).context(name)?);
        at += len;
    }
    Ok(tensors)
}

/// A parameter from each rank's flat piece of it. The last pieces end in padding.
fn from_pieces(pieces: Vec<Tensor>, shape: &[usize]) -> Result<Tensor> {
    let elements = elements_of(shape)?;
    let len = elements.div_ceil(pieces.len());
    if let Some(rank) = pieces.iter().position(|piece| piece.shape() != [len]) {
        return Err(misfit(format!("rank {rank} holds {:?} of it, and not {len} values", pieces[rank])));
    }
    Tensor::concat(pieces, 0)?.slice(0, 0..elements)?.reshape(shape.to_vec())
}
