//! `zoo convert`: a model, as a plan for a sharded checkpoint.
//!
//! A [`Request`] names the format, the trainer and the parallel sizes. [`shard`] makes a [`Conversion`] of
//! it: [`choose`] settles the layout, [`notes`] says what to know about that, and [`files`] plans the output.

mod choose;
mod files;
mod notes;
mod single_file;

pub use self::choose::{Request, choose};
use self::files::{Contents, Description};
pub use self::single_file::plan_single_file;
use crate::checkpoint::Tensors;
use crate::engine::Plan;
use crate::error::{Result, ensure};
use crate::format::Format;
use crate::mapping::{Framework, Layout, Setting, Side};
use crate::open::{Changes, Model, guard_copies, origin};
use crate::option::TRAINER;
use crate::tensor::{DType, Tensor};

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
    model.forget_quantization(&mut changes);
    let (setting, mut layout) = choose(&model, request)?;
    ensure!(
        setting.framework != Framework::Bridge || request.format == Format::TorchDist,
        "Megatron-Bridge does not load per-rank files";
        "write torch_dist, or give {TRAINER} megatron"
    );
    // Scripts for slime have always been able to leave the trainer out.
    if request.trainer.is_none() && notes::names_depend_on_version(request, &setting) {
        model.mapped()?.family.name_for_any_trainer(&mut layout);
    }
    let (kept, left_out) = known_and_others(&layout, &model.checkpoint.tensors);
    changes.notes.extend(notes::all(&model, request, &setting, &layout, &left_out)?);

    // What follows needs the memory that this takes.
    model.quantization = None;
    layout.check(Side::Hf, &kept)?;
    let origin_folder = if request.format == Format::Paddle { "" } else { origin::FOLDER };
    let mut tensors = layout.to_sharded(&guard_copies(&layout, Side::Hf, &kept)?)?;
    layout.keep_trained(&mut tensors, &model.stored.tensors);
    let contents = Contents {
        tensors,
        carried: origin::files_to_carry(&model.checkpoint, &inventory(&model, dtype), origin_folder)?,
        description: Description::of(&model, &kept, request, &setting)?,
    };
    let converted = kept.len();
    let setting = Setting { layer_keys: Some(layout.layer_keys()), ..setting };
    // The plan of a large model needs the memory that these take.
    drop((model, kept));
    let plan = files::plan(request.format, contents, layout, setting.parallelism)?;
    Ok(Conversion { plan, setting, converted, left_out: left_out.into_keys().collect(), changes })
}

/// The tensors that a layout has a place for, and the rest.
fn known_and_others(layout: &Layout, tensors: &Tensors) -> (Tensors, Tensors) {
    let (kinds, mut known) = (layout.kinds_in(tensors), tensors.clone());
    let others = known.take_if(|name| !kinds.contains_key(name));
    (known, others)
}

/// The names and dtypes that a later export restores. They are the origin's: a norm that Megatron widened
/// to f32 returns as bf16. Only a `dtype` that was asked for overrules them.
fn inventory(model: &Model, dtype: Option<DType>) -> Tensors {
    let ours = &model.checkpoint.tensors;
    let Some(origin) = model.origin.as_ref().filter(|origin| !origin.inventory.is_empty()) else {
        return ours.clone();
    };
    if dtype.is_none() {
        return origin.inventory.clone();
    }
    let entry =
        |(name, original): (&String, &Tensor)| (name.clone(), ours.get(name).unwrap_or(original).clone());
    origin.inventory.iter().map(entry).collect()
}
