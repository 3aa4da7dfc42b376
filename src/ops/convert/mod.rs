//! `zoo convert`: a model, as a plan for a sharded checkpoint.

mod choose;

pub use self::choose::{Request, choose};
use super::open::{Changes, Mapped, Model, guard_copies, origin};
use super::{legacy, paddle, run_args};
use crate::checkpoint::Tensors;
use crate::config::Object;
use crate::engine::Plan;
use crate::error::Result;
use crate::format::dcp::Chunked;
use crate::format::{Format, torch_dist};
use crate::mapping::{Layout, Section, Setting, Side};
use crate::tensor::DType;

/// A sharded checkpoint that is ready to be written.
pub struct Conversion {
    pub plan: Plan,
    pub setting: Setting,
    /// How many of the model's tensors it holds, and the names of the others.
    pub converted: usize,
    pub left_out: Vec<String>,
    pub changes: Changes,
}

/// Plans a model as a Megatron or Paddle checkpoint.
pub fn shard(mut model: Model, request: &Request, dtype: Option<DType>) -> Result<Conversion> {
    let mut changes = Changes::default();
    model.check()?;
    model.cast(dtype, &mut changes)?;
    let (setting, layout) = choose(&model, request)?;
    let Mapped { family, layout: whole, .. } = model.mapped()?;
    let checkpoint = &model.checkpoint;

    let kinds = layout.kinds();
    let (kept, left_out): (Tensors, Tensors) =
        checkpoint.tensors.clone().into_iter().partition(|(name, _)| kinds.contains_key(name));
    let absent = |section| whole.tensors_of(section, &left_out).next().is_some();
    for section in [Section::Mtp, Section::Vision].into_iter().filter(|section| absent(*section)) {
        let what = section.describe();
        changes
            .notes
            .push(format!("left out the {what}; an export takes that from --origin with --add-missing"));
    }
    changes.notes.extend(model.trimmed_tokens());
    changes.notes.extend(layout.notes.iter().cloned());
    changes.notes.extend(uneven_stages(&layout, &setting)?);
    layout.check(Side::Hf, &kept)?;
    let sharded = layout.to_sharded(&guard_copies(&layout, Side::Hf, &kept)?)?;

    // A later export should give what the first origin was, not what a trainer made of it.
    let mut inventory = checkpoint.tensors.clone();
    if let Some(origin) = model.origin.as_ref().filter(|origin| !origin.inventory.is_empty()) {
        let recast = |name: &String| dtype.and(checkpoint.tensors.get(name));
        inventory = origin
            .inventory
            .iter()
            .map(|(name, was)| (name.clone(), recast(name).unwrap_or(was).clone()))
            .collect();
    }
    let prefix = if request.format == Format::Paddle { "" } else { origin::FOLDER };
    let carried = origin::files_to_carry(checkpoint, &inventory, prefix)?;
    let sizes = &setting.parallelism;
    let args = || -> Result<Object> {
        let mut args = run_args::to_save(&family.flags(&checkpoint.config, &setting)?, sizes);
        args.extend(request.pipeline.clone());
        Ok(args)
    };
    let plan = match request.format {
        Format::Legacy => legacy::plan(&layout, &sharded, sizes, &args()?, &carried)?,
        Format::Paddle => paddle::plan(&layout, &sharded, sizes, &carried)?,
        _ => {
            let mut chunked = Vec::new();
            for (key, stored) in layout.stored()? {
                let (tensor, chunks) = (sharded[&key].clone(), stored.chunks(&key, sizes)?);
                chunked.push(Chunked { key, tensor, chunks });
            }
            torch_dist::plan(chunked, &Vec::from_iter(layout.extra_states()), &args()?, &carried)?
        }
    };
    let setting = Setting { layer_keys: Some(layout.layer_keys()), ..setting };
    Ok(Conversion { plan, setting, converted: kept.len(), left_out: left_out.into_keys().collect(), changes })
}

/// Megatron must be told of stages that zoo made uneven by itself.
fn uneven_stages(layout: &Layout, setting: &Setting) -> Result<Option<String>> {
    let stages = setting.parallelism.stages(layout.pipeline_layers())?;
    let last = stages[stages.len() - 1];
    let by_zoo = setting.parallelism.first_stage_layers.or(setting.parallelism.last_stage_layers).is_none();
    Ok((by_zoo && stages[0] != last).then(|| {
        format!("the stages have {stages:?} layers, as with --decoder-last-pipeline-num-layers {last}")
    }))
}
