//! A diffusion model to the one file that ComfyUI loads.

use crate::checkpoint::{Checkpoint, Tensors};
use crate::engine::Plan;
use crate::error::{Result, many_of};
use crate::format::comfyui;
use crate::mapping::Framework;
use crate::open::{Mapped, Model};
use crate::settings::same;
use crate::tensor::{DType, Tensor};

/// The plan of the file, and the warnings.
pub fn plan_single_file(model: &Model) -> Result<(Plan, Vec<String>)> {
    let Mapped { family, layout, .. } = model.mapped()?;
    let Checkpoint { tensors, config, .. } = &model.checkpoint;
    family.check_framework(Framework::Comfyui)?;
    model.check()?;
    layout.admissible()?;
    let mut file: Tensors = layout.to_sharded(tensors)?;
    file.extend(family.markers(config)?.into_iter().map(|name| (name, Tensor::zeros(DType::F32, vec![0]))));

    // Only zoo reads the config in the header. Other programs take what the shapes suggest.
    let suggested = family.infer_config(&file)?.config;
    let unlike = suggested.json().iter().filter_map(|(key, theirs)| {
        let ours = config.get(key).filter(|ours| !same(ours, theirs))?;
        Some(format!("{key} = {ours}"))
    });
    let unlike = many_of(unlike);
    let warning = (!unlike.is_empty()).then(|| {
        format!("a loader that goes by the file's tensors will not know that the config has {unlike}")
    });
    let known = Some(config).filter(|_| !model.stored.has_assumed_config);
    Ok((comfyui::plan(&file, known), Vec::from_iter(warning)))
}
