//! `zoo forward`, and the way from an opened model to its forward pass.
//!
//! [`network`], [`tower`] and [`transformer`] pick the pass for a model's layout. [`text`] makes tokens, and
//! [`prompt`] reads a processor's tensors. [`result`] writes a language model's logits to a [`file`], and
//! [`step`] a diffusion model's sample. [`calibration`] feeds quantizing.

mod calibration;
mod file;
mod prompt;
mod report;
mod result;
mod step;
mod text;

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use serde::Serialize;

pub use self::calibration::{CalibrationText, calibrate};
pub use self::file::check_destination;
pub use self::report::ForwardReport;
pub use self::text::{Tokenizer, has_tokenizer, tokenize};
use crate::checkpoint::Tensors;
use crate::config::Object;
use crate::device::Device;
use crate::error::{AddContext, Result, ensure, some_of};
use crate::format::{Format, Saved, comfyui, hf};
use crate::mapping::{Section, Side, unnumbered};
use crate::model::diffusion::{self, Transformer};
use crate::model::megatron::{Run, RunArguments};
use crate::model::tower::{Stored, Tower};
use crate::model::{self, Network};
use crate::open::{Mapped, Model, origin};
use crate::ranks::legacy;
use crate::tensor::Tensor;

/// A tensor's type and shape, as reports give them.
#[derive(Debug, Serialize)]
pub struct TensorType {
    pub dtype: &'static str,
    pub shape: Vec<usize>,
}

impl TensorType {
    pub fn of(tensor: &Tensor) -> Self {
        Self { dtype: tensor.dtype().torch_name(), shape: tensor.shape().to_vec() }
    }
}

/// What a model is run on.
pub enum Input {
    Tokens(Vec<u32>),
    /// Named as the model's processor or its `forward` names them.
    Tensors(Tensors),
}

/// What `zoo forward` is to do.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub device: &'a dyn Device,
    pub out: &'a Path,
    /// Whether each layer's output is written too.
    pub hidden: bool,
    /// How many more passes are timed.
    pub repeat: u16,
}

pub fn forward(model: &Model, input: Input, request: &Request) -> Result<ForwardReport> {
    if request.repeat > 0 {
        request.device.keep_weights();
    }
    if model.checkpoint.config.is_diffusers() {
        step::run(model, input, request)
    } else {
        result::run(model, input, request)
    }
}

/// Whether a model runs on Megatron's tensors, rather than on its Hugging Face view.
pub fn is_megatron(model: &Model) -> bool {
    matches!(model.format, Format::TorchDist | Format::Legacy | Format::FsdpDtensor)
}

/// The pass for the layout in which a model is stored.
pub fn network(model: &Model) -> Result<Network> {
    if !is_megatron(model) {
        return hf_network(model);
    }
    megatron_network(model, source_of(model, &model.expected_args()?))
}

/// The vision tower in the layout in which a model is stored, if it has one that the passes know.
pub fn tower(model: &Model) -> Result<Option<Tower>> {
    if !is_megatron(model) {
        return hf_tower(model);
    }
    let flags = model.expected_args()?;
    let run = Run::new(source_of(model, &flags));
    match &model.stored.ranks {
        Some(ranks) => run.read_tower(&legacy::rejoin_tower(ranks).context("with its ranks joined")?),
        None => run.read_tower(&model.stored.tensors),
    }
}

/// The same of its Hugging Face view.
pub fn hf_tower(model: &Model) -> Result<Option<Tower>> {
    let checkpoint = &model.checkpoint;
    model::tower::read(&checkpoint.tensors, &checkpoint.config, &Object::new(), Stored::HuggingFace)
}

/// A diffusion transformer in the layout in which it is stored.
pub fn transformer(model: &Model) -> Result<Transformer> {
    if model.format != Format::Comfyui {
        return diffusers_transformer(model);
    }
    let mut tensors = comfyui::unwrapped(&model.stored.tensors)?;
    for marker in model.mapped()?.family.markers(&model.checkpoint.config)? {
        tensors.remove(&marker);
    }
    diffusion::read(&tensors, &model.checkpoint.config)
}

/// The same under diffusers' names.
pub fn diffusers_transformer(model: &Model) -> Result<Transformer> {
    diffusion::read(&model.checkpoint.tensors, &model.checkpoint.config)
}

/// A Megatron checkpoint's saved arguments, with the mapping's `flags` behind them.
pub fn source_of<'a>(model: &'a Model, flags: &'a Object) -> RunArguments<'a> {
    let (config, is_own) = (&model.checkpoint.config, is_written_by_zoo(model));
    // zoo saves every flag that is set. Under another config, the user may have overruled some.
    let carried = || hf::read_config(&(&model.stored.dir.join(origin::FOLDER)).into());
    RunArguments {
        saved: model.stored.args.as_ref(),
        saved_all: is_own && carried().is_ok_and(|carried| carried.json() == config.json()),
        flags,
        config,
        head: model.head(),
        usual_names: is_own,
        per_rank: model.stored.ranks.is_some(),
    }
}

/// zoo leaves the origin's config in a checkpoint, and saves only the arguments that shape the model.
pub fn is_written_by_zoo(model: &Model) -> bool {
    let is_of_a_run = model.stored.args.as_ref().is_none_or(|args| args.contains_key("transformer_impl"));
    !is_of_a_run && model.stored.dir.join(origin::FOLDER).is_dir()
}

/// The Megatron pass. It joins per-rank files again, since the mapping joined the stored tensors.
pub fn megatron_network(model: &Model, source: RunArguments) -> Result<Network> {
    let run = Run::new(source);
    let stored = without_named_sections(model);
    let Some(ranks) = &stored.ranks else { return run.read(&text_model(model, &stored.tensors)) };
    let read = || {
        let mut tensors = legacy::rejoin(ranks, &run)?;
        model.interleaved.restore_order(&mut tensors)?;
        run.read(&text_model(model, &tensors))
    };
    read().context("with its ranks joined")
}

/// What a Megatron checkpoint stores, less the towers that only the mapping knows. No pass runs those.
pub fn without_named_sections(model: &Model) -> Cow<'_, Saved> {
    let mapped = model.mapped.as_ref().ok().filter(|mapped| mapped.layout.has_named_section());
    let Some(Mapped { layout, .. }) = mapped else { return Cow::Borrowed(&model.stored) };
    let outlines = layout.outlines(Section::is_named);
    let mut stored = model.stored.clone();
    let ranks = stored.ranks.iter_mut().flat_map(|ranks| &mut Arc::make_mut(ranks).ranks);
    let chunks = ranks.flat_map(|rank| &mut rank.chunks).map(|chunk| &mut chunk.tensors);
    for tensors in chunks.chain([&mut stored.tensors]) {
        tensors.retain(|name, _| !outlines.contains(&unnumbered(name)));
    }
    Cow::Owned(stored)
}

/// Strips `language_model.` from the keys of a model with, say, an audio tower and no vision tower.
fn text_model<'a>(model: &Model, tensors: &'a Tensors) -> Cow<'a, Tensors> {
    if !model.mapped.as_ref().is_ok_and(|mapped| mapped.layout.has_named_section() && !mapped.setting.vision)
    {
        return Cow::Borrowed(tensors);
    }
    let bare = |key: &str| key.strip_prefix("language_model.").unwrap_or(key).to_owned();
    Cow::Owned(tensors.iter().map(|(key, tensor)| (bare(key), tensor.clone())).collect())
}

/// The Hugging Face pass, whatever the model is stored as.
pub fn hf_network(model: &Model) -> Result<Network> {
    ensure!(!model.checkpoint.config.is_diffusers(), "a diffusion model reads no tokens and gives no logits");
    let mapped = model.mapped()?;
    // A tied model may store its head and no embedding.
    let mut tensors = mapped.layout.with_originals(Side::Hf, &model.checkpoint.tensors);
    // What the mapping ignores within a layer may still count in transformers, so the pass decides on that.
    let mut apart = model.check()?;
    apart.retain(|name| !name.contains("layers.") && !name.ends_with(".inv_freq"));
    let towers = mapped.layout.optional_sections().into_iter().filter(|section| section.is_tower());
    let in_towers = towers.flat_map(|tower| mapped.layout.tensors_of(tower, &model.checkpoint.tensors));
    for name in apart.iter().chain(in_towers.map(|(name, _)| name)) {
        tensors.remove(name);
    }
    let mut network =
        model::hf::read(&tensors, &model.checkpoint.config, &model.expected_args()?, model.head())?;
    if !apart.is_empty() {
        let why = format!("the forward pass leaves out {}, as the mapping does", some_of(&apart));
        network.unproved.push(("the tensors that the mapping ignores", why));
    }
    Ok(network)
}
