//! Lays the sharded tensors out in the files of the target format.

use std::collections::BTreeMap;

use super::choose::Request;
use crate::checkpoint::Tensors;
use crate::config::Object;
use crate::engine::Plan;
use crate::error::Result;
use crate::format::dcp::Chunked;
use crate::format::{Format, bridge, torch_dist};
use crate::mapping::{Framework, Layout, Parallelism, Setting, Stored};
use crate::megatron::{bridge_model, saved, table};
use crate::open::Model;
use crate::ranks::{Spread, legacy, paddle};
use crate::tensor::{DType, Tensor};

/// All that a sharded checkpoint holds.
pub struct Contents {
    /// Under the trainer's keys.
    pub tensors: Tensors,
    /// The origin's files.
    pub carried: Tensors,
    pub description: Description,
}

/// What a checkpoint says of its model. Paddle's says nothing.
#[derive(Default)]
pub struct Description {
    args: Object,
    /// The `model` of Megatron-Bridge's `run_config.yaml`.
    run_config: Option<Object>,
}

impl Description {
    /// For the `kept` tensors of a model.
    pub fn of(model: &Model, kept: &Tensors, request: &Request, setting: &Setting) -> Result<Self> {
        if request.format == Format::Paddle {
            return Ok(Self::default());
        }
        let (family, config) = (&model.mapped()?.family, &model.checkpoint.config);
        let mut flags = family.flags(config, setting)?;
        table::ask_for(setting.layer_keys.filter(|_| request.format == Format::TorchDist), &mut flags);
        let for_bridge = || bridge_model::model(family, config, setting, &flags, main_dtype(kept));
        let run_config = (setting.framework == Framework::Bridge).then(for_bridge).transpose()?;
        let mut args = saved::to_save(flags, &setting.parallelism);
        args.extend(request.pipeline.clone());
        Ok(Self { args, run_config })
    }
}

/// The layout is dropped as early as can be, since the plan of a large model needs its memory.
pub fn plan(format: Format, contents: Contents, layout: Layout, sizes: Parallelism) -> Result<Plan> {
    let Contents { tensors, carried, description: Description { args, run_config } } = contents;
    let stored = layout.stored()?;
    match format {
        Format::Paddle => {
            let spread = Spread::new(&layout, sizes, 1)?;
            drop((layout, stored));
            paddle::plan(&spread, &tensors, &carried)
        }
        Format::Legacy => {
            let spread = Spread::new(&layout, sizes, legacy::virtual_stages(&layout, &sizes, &args)?)?;
            drop((layout, stored));
            legacy::plan(&spread, &tensors, args, &carried)
        }
        _ => {
            let states = Vec::from_iter(layout.extra_states());
            drop(layout);
            let plan = torch_dist::plan(chunked(stored, &tensors, &sizes)?, &states, &args, &carried)?;
            Ok(match run_config {
                Some(model) => bridge::from_release(plan, model),
                None => plan,
            })
        }
    }
}

/// The dtype of a model's weights, which is that of its largest tensor.
fn main_dtype(tensors: &Tensors) -> DType {
    let largest = tensors.values().max_by_key(|tensor| tensor.elements());
    largest.map_or(DType::BF16, Tensor::dtype)
}

fn chunked(stored: BTreeMap<String, Stored>, sharded: &Tensors, sizes: &Parallelism) -> Result<Vec<Chunked>> {
    let cut = |(key, stored): (String, Stored)| {
        Ok(Chunked { tensor: sharded[&key].clone(), chunks: stored.chunks(&key, sizes)?, key })
    };
    stored.into_iter().map(cut).collect()
}
