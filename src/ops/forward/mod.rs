//! `zoo forward`, and the way from an opened model to its forward pass.

mod calibration;
mod file;
mod result;
mod text;

use serde::Serialize;

pub use self::calibration::{Calibration, calibrate};
pub use self::file::check_destination;
pub use self::result::{Account, Options, forward};
pub use self::text::{has_tokenizer, tokenize};
use super::open::Model;
use crate::error::{Result, some_of};
use crate::format::Format;
use crate::mapping::Section;
use crate::model::{self, Network};
use crate::tensor::Tensor;

/// A tensor's type and shape, as reports give them.
#[derive(Debug, Serialize)]
pub struct Form {
    pub dtype: &'static str,
    pub shape: Vec<usize>,
}

impl Form {
    pub fn of(tensor: &Tensor) -> Self {
        Self { dtype: tensor.dtype().torch_name(), shape: tensor.shape().to_vec() }
    }
}

/// Whether a model runs on Megatron's tensors, rather than on its Hugging Face view.
pub fn is_megatron(model: &Model) -> bool {
    matches!(model.format, Format::TorchDist | Format::Legacy)
}

/// The pass for the layout in which a model is stored.
pub fn network(model: &Model) -> Result<Network> {
    if !is_megatron(model) {
        return hf_network(model);
    }
    let (saved, flags) = (model.stored.args.as_ref(), model.expected_args()?);
    model::megatron::read(&model.stored.tensors, saved, &flags, &model.checkpoint.config)
}

/// The Hugging Face pass, whatever the model is stored as.
pub fn hf_network(model: &Model) -> Result<Network> {
    let mapped = model.mapped()?;
    let mut tensors = model.checkpoint.tensors.clone();
    // What the mapping ignores within a layer may still count in transformers, so the pass decides on that.
    let mut apart = model.check()?;
    apart.retain(|name| !name.contains("layers.") && !name.ends_with(".inv_freq"));
    let tower = mapped.layout.tensors_of(Section::Vision, &model.checkpoint.tensors).map(|(name, _)| name);
    for name in apart.iter().chain(tower) {
        tensors.remove(name);
    }
    let mut network = model::hf::read(&tensors, &model.checkpoint.config, &model.expected_args()?)?;
    if !apart.is_empty() {
        network.add_note(format!("the forward pass leaves out {}, as the mapping does", some_of(&apart)));
    }
    Ok(network)
}
