//! One denoising step of a diffusion transformer that has a single stream for text and images.
//!
//! Text vectors and the latents of images make one [`sequence`], which ends in the *target* image. Its
//! blocks are a language model's attention and MLP, but *modulated*: the time step scales what each reads,
//! and gates what it adds. This file reads the weights as diffusers does, and [`step`] computes.

mod sequence;
mod step;

pub use self::sequence::Batch;
pub use self::step::{StepStage, run};
use super::adapter::{Factors, attach_all};
use super::blocks::axial_rope::{AXES, AxialRope};
use super::blocks::{GroupedAttention, Mlp, Nonlinearity, Projection};
use super::weights::{NormStyle, Scope, WeightLoader};
use crate::checkpoint::Tensors;
use crate::config::{Config, Settings, as_integer};
use crate::device::{Activation, HeadLayout, Norm};
use crate::error::{Result, ensure};

/// How many sines and cosines stand for the time step.
const TIME_FEATURES: usize = 256;
const ROPE_BASE: f64 = 10_000.0;

/// A transformer, ready to run. Building one reads no weights.
pub struct Transformer {
    latents_in: Projection,
    text_norm: Norm,
    text_in: Mlp,
    time: Mlp,
    /// Gives the scale and the gate of attention, and then those of the MLP. All blocks share them.
    modulation: Projection,
    blocks: Vec<(GroupedAttention, Mlp)>,
    /// Gives the scale of the last norm.
    last_modulation: Projection,
    output: Projection,
    rope: AxialRope,
    epsilon: f32,
    /// Whether all but the target image is modulated as at time 0.
    timeless_conditions: bool,
}

/// `tensors` have diffusers' names or ComfyUI's.
pub fn read(tensors: &Tensors, config: &Config) -> Result<Transformer> {
    let weights = WeightLoader::new(tensors);
    let (root, settings) = (weights.root(), config.reader());
    ensure!(
        root.has("modulation.1.weight"),
        "the forward pass cannot compute a {}", config.model_type()?;
        "it runs the diffusion transformers that have one stream for text and images"
    );
    let size = |key, usual| settings.size(key).map(|size| size.unwrap_or(usual));
    let (heads, head_size) = (size("num_attention_heads", 32)?, size("attention_head_dim", 128)?);
    let (width, context) = (heads * head_size, size("context_in_dim", 4096)?);
    let (area, channels) = (size("patch_size", 1)?.pow(2), size("in_channels", 64)?);
    let epsilon = settings.positive("eps")?.unwrap_or(1e-6) as f32;
    let two_layers = |scope: Scope, [first, second]: [&str; 2], inputs, activation| -> Result<Mlp> {
        let (up, down) =
            (scope.biased(first, width, inputs, false)?, scope.biased(second, width, width, false)?);
        Ok(Mlp { up, nonlinearity: Nonlinearity::Plain(activation), down })
    };
    let inner = width * size("mlp_ratio", 3)?;
    let block = |index| block(&root.at("transformer_blocks").at(index), [heads, head_size, inner], epsilon);
    let time = root.at("time_text_embed.timestep_embedder");
    let transformer = Transformer {
        latents_in: root.biased("img_in", width, area * channels, false)?,
        text_norm: root.norm(
            "txt_in.text_norm.weight",
            context,
            NormStyle { epsilon, zero_centred: true },
        )?,
        text_in: two_layers(root.at("txt_in"), ["in_layer", "out_layer"], context, Activation::GeluTanh)?,
        time: two_layers(time, ["linear_1", "linear_2"], TIME_FEATURES, Activation::Silu)?,
        modulation: root.biased("modulation.1", 4 * width, width, false)?,
        blocks: (0..size("num_layers", 32)?).map(block).collect::<Result<_>>()?,
        last_modulation: root.biased("norm_out.linear", width, width, false)?,
        output: root.biased("proj_out", root.linear_shape("proj_out")?[0], width, false)?,
        rope: rope(&settings, head_size)?,
        epsilon,
        timeless_conditions: settings.flag("causal_condition")?.unwrap_or(true),
    };
    weights.check_all_used(|_| false)?;
    Ok(transformer)
}

fn block(scope: &Scope, [heads, size, inner]: [usize; 3], epsilon: f32) -> Result<(GroupedAttention, Mlp)> {
    let (attention, mlp, width) = (scope.at("attn"), scope.at("img_mlp"), heads * size);
    let packed = |scope: &Scope, modules: &[&str], outputs| {
        let all = modules.iter().map(|module| scope.biased(module, outputs, width, false));
        Projection::packed(&all.collect::<Result<Vec<_>>>()?)
    };
    let style = NormStyle { epsilon, zero_centred: false };
    let norms =
        attention.head_norms(["norm_q.weight", "norm_k.weight"], [heads, heads, size], false, style)?;
    let layout = HeadLayout { norms: norms.each_head, ..HeadLayout::end_to_end(heads, heads, size, size) };
    let qkv = packed(&attention, &["to_q", "to_k", "to_v"], width)?;
    let mlp = Mlp {
        up: match mlp.has("gate_up.weight") {
            true => mlp.biased("gate_up", 2 * inner, width, false)?,
            false => packed(&mlp, &["gate_layer", "proj"], inner)?,
        },
        nonlinearity: Nonlinearity::gated(Activation::Silu),
        down: mlp.biased("out", width, inner, false)?,
    };
    Ok((GroupedAttention::plain(qkv, layout, attention.biased("to_out.0", width, width, false)?), mlp))
}

fn rope(settings: &Settings, head_size: usize) -> Result<AxialRope> {
    const KEY: &str = "axes_dims_rope";
    let sizes = |list: &serde_json::Value| -> Option<Vec<usize>> {
        let size = |item| usize::try_from(as_integer(item)?).ok().filter(|size| *size <= head_size);
        list.as_array().filter(|list| list.len() == AXES.len())?.iter().map(size).collect()
    };
    let sizes = settings.read(KEY, "three parts of a head", sizes)?.unwrap_or(vec![16, 56, 56]);
    if sizes.iter().sum::<usize>() != head_size {
        return settings.refuse(KEY);
    }
    AxialRope::by_axis(&Vec::from_iter(AXES.into_iter().zip(sizes)), ROPE_BASE, true)
}

impl Transformer {
    fn width(&self) -> usize {
        self.latents_in.outputs()
    }

    /// Runs adapters beside the weights.
    pub fn adapt(&mut self, adapters: &Factors) -> Result<()> {
        let mut all =
            vec![&mut self.latents_in, &mut self.modulation, &mut self.last_modulation, &mut self.output];
        let mut mlps = vec![&mut self.text_in, &mut self.time];
        for (attention, mlp) in &mut self.blocks {
            all.extend([&mut attention.qkv, &mut attention.output]);
            mlps.push(mlp);
        }
        attach_all(
            all.into_iter().chain(mlps.into_iter().flat_map(|mlp| [&mut mlp.up, &mut mlp.down])),
            adapters,
        )
    }

    /// Each stage, and how many values it gives for a token.
    pub fn stages(&self) -> Vec<(StepStage, usize)> {
        let inner = [StepStage::Embedding].into_iter().chain((0..self.blocks.len()).map(StepStage::Block));
        inner.map(|stage| (stage, self.width())).chain([(StepStage::Output, self.output.outputs())]).collect()
    }

    /// Whether the two can run side by side.
    pub fn is_sized_like(&self, other: &Self) -> bool {
        let sizes = |one: &Self| (one.stages(), one.latents_in.inputs(), one.text_in.up.inputs());
        sizes(self) == sizes(other)
    }
}
