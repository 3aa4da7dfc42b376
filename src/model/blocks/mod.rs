//! The parts that language models are made of. A [`super::layer`] puts them together, and [`super::pass`] computes them.
//!
//! This file describes the common ones. The others have files of their own:
//!
//! - Options of attention: [`rope`], [`axial_rope`], [`query_scale`], [`chunks`], [`keys_values`], [`block_indexer`], [`key_pools`].
//! - In attention's place: [`compressed`], [`channel_delta`].
//! - An option of linear layers: [`bounds`].
//! - Options of MLPs and experts: [`limits`], [`expert_table`].
//! - Further inputs of a layer: [`layer_inputs`], [`ngrams`].
//! - Blocks side by side: [`branches`].

pub(super) mod axial_rope;
pub(super) mod block_indexer;
pub(super) mod bounds;
pub mod branches;
pub(super) mod channel_delta;
pub(super) mod chunks;
pub(super) mod compressed;
pub(super) mod expert_table;
pub(super) mod key_pools;
pub mod keys_values;
pub(super) mod layer_inputs;
pub(super) mod limits;
pub(super) mod ngrams;
pub(super) mod query_scale;
pub(super) mod rope;

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rayon::prelude::*;

use self::block_indexer::BlockIndexer;
use self::bounds::Bounds;
use self::expert_table::ExpertTable;
use self::key_pools::KeyPooling;
use self::keys_values::{Sharing, Values};
use self::query_scale::QueryScale;
use self::rope::Rotary;
use super::LowRank;
use crate::device::{
    Activation, DeltaRule, Device, Glu, HeadLayout, Linear, Matrix, Norm, Router, StateSpace,
};
use crate::error::Result;
use crate::tensor::{DType, Region, Tensor};

/// Rows of the output layer that are computed at a time.
const HEAD_PIECE: usize = 8192;

pub struct Embedding {
    pub name: String,
    pub table: Tensor,
    pub scale: f32,
    /// That of an RMSNorm without weights on each row, if there is one.
    pub norm_epsilon: Option<f32>,
    pub low_rank: Option<LowRank>,
    /// The rows last looked up. Fresh memory would cost a GPU's pass milliseconds of page faults.
    rows: Mutex<Vec<f32>>,
}

impl Embedding {
    pub fn new(name: String, table: Tensor, scale: f32) -> Self {
        Self { name, table, scale, norm_epsilon: None, low_rank: None, rows: Mutex::default() }
    }

    /// The rows of these tokens, and no others, read from the table.
    pub fn look_up(&self, ids: &[u32]) -> Result<MutexGuard<'_, Vec<f32>>> {
        let row = |table: &Tensor, id: u32, out: &mut [f32]| {
            table.read_f32(&Region::rows(table.shape(), id as usize..id as usize + 1), out)
        };
        let width = self.table.shape()[1];
        let adapter =
            self.low_rank.as_ref().map(|factors| factors.down.to_f32().map(|down| (&factors.up, down)));
        let adapter = adapter.transpose()?;
        let mut rows = self.rows.lock().unwrap_or_else(PoisonError::into_inner);
        rows.resize(ids.len() * width, 0.0);
        rows.par_chunks_mut(width).zip(ids).try_for_each(|(out, &id)| -> Result<()> {
            row(&self.table, id, out)?;
            if let Some((up, down)) = &adapter {
                let mut shares = vec![0.0; up.shape()[1]];
                row(up, id, &mut shares)?;
                for (share, basis) in shares.iter().zip(down.chunks(width)) {
                    out.iter_mut().zip(basis).for_each(|(value, basis)| *value += share * basis);
                }
            }
            if let Some(epsilon) = self.norm_epsilon {
                let squares: f64 = out.iter().map(|value| f64::from(*value).powi(2)).sum();
                let root = ((squares / width as f64) as f32 + epsilon).sqrt();
                out.iter_mut().for_each(|value| *value /= root);
            }
            if self.scale != 1.0 {
                out.iter_mut().for_each(|value| *value *= self.scale);
            }
            Ok(())
        })?;
        Ok(rows)
    }
}

/// A linear layer, which may pack several of the checkpoint's into one product.
#[derive(Clone)]
pub struct Projection {
    pub linear: Linear,
    /// Where its rows come from, in order.
    pub parts: Vec<WeightRows>,
    pub bypass: Option<Bypass>,
    /// Constants by which its outputs are multiplied last. Routed experts have none.
    pub factors: Option<Vec<f32>>,
    /// One for each part, or none at all.
    pub bounds: Vec<Bounds>,
}

/// An unmerged adapter: a projection's output gains `up(down(x))`.
#[derive(Clone)]
pub struct Bypass {
    pub down: Linear,
    pub up: Linear,
}

/// Some rows of a named weight.
#[derive(Clone)]
pub struct WeightRows {
    pub name: String,
    pub rows: Range<usize>,
    /// Those rows, in their own type.
    pub weight: Tensor,
}

impl Projection {
    pub fn new(name: String, weight: Tensor, bias: Option<Tensor>) -> Self {
        let parts = vec![WeightRows { name, rows: 0..weight.shape()[0], weight: weight.clone() }];
        Self { linear: Linear { weight, bias }, parts, bypass: None, factors: None, bounds: Vec::new() }
    }

    pub fn outputs(&self) -> usize {
        self.linear.weight.shape()[0]
    }

    pub fn inputs(&self) -> usize {
        self.linear.weight.shape()[1]
    }

    /// Gives each output a factor.
    pub fn multiply(&mut self, factors: Vec<f32>) {
        self.factors = factors.iter().any(|factor| *factor != 1.0).then_some(factors);
    }

    /// One projection whose outputs are those of all, side by side.
    pub fn packed(all: &[Self]) -> Result<Self> {
        let weight = stack_rows(all.iter().map(|each| each.linear.weight.clone()).collect())?;
        let bias = |each: &Self| {
            each.linear.bias.clone().unwrap_or_else(|| Tensor::zeros(DType::F32, vec![each.outputs()]))
        };
        let biased = all.iter().any(|each| each.linear.bias.is_some());
        let bias = biased.then(|| stack_rows(all.iter().map(bias).collect())).transpose()?;
        let parts = all.iter().flat_map(|each| each.parts.clone()).collect();
        let bounds = all.iter().flat_map(|each| each.bounds.clone()).collect();
        Ok(Self { linear: Linear { weight, bias }, parts, bypass: None, factors: None, bounds })
    }

    /// An output layer, cut so that neither it nor the logits are ever whole in memory.
    pub fn head(name: &str, weight: &Tensor, bias: Option<Tensor>) -> Result<Vec<Self>> {
        let vocab = weight.shape()[0];
        let piece = |first: usize| {
            let rows = first..vocab.min(first + HEAD_PIECE);
            let bias = bias.as_ref().map(|bias| bias.slice(0, rows.clone())).transpose()?;
            let mut piece = Self::new(name.into(), weight.slice(0, rows.clone())?, bias);
            piece.parts[0].rows = rows;
            Ok(piece)
        };
        (0..vocab).step_by(HEAD_PIECE).map(piece).collect()
    }
}

/// Joins tensors along their first axis, in f32 if their types differ.
pub fn stack_rows(mut parts: Vec<Tensor>) -> Result<Tensor> {
    if parts.iter().any(|part| part.dtype() != parts[0].dtype()) {
        parts = parts.iter().map(|part| part.cast(DType::F32)).collect::<Result<_>>()?;
    }
    Tensor::concat(parts, 0)
}

/// The start of each of `count` items, `step` apart.
pub fn starts(first: usize, count: usize, step: usize) -> Vec<u32> {
    (0..count).map(|index| (first + index * step) as u32).collect()
}

/// The `size` columns from each start on.
pub fn spans(starts: &[u32], size: usize) -> Vec<u32> {
    starts.iter().flat_map(|&start| start..start + size as u32).collect()
}

pub struct GroupedAttention {
    pub qkv: Projection,
    pub layout: HeadLayout,
    /// Norms over all query heads together, and over all key heads.
    pub wide_norms: Option<[Norm; 2]>,
    /// Where the output's gates start in `qkv`, in runs of equal length: one for each head, or for each value.
    pub gates: Option<Vec<u32>>,
    pub values: Values,
    pub sharing: Sharing,
    pub query_scale: Option<QueryScale>,
    pub rotary: Rotary,
    pub scale: f32,
    /// Scores become `cap * tanh(score / cap)`.
    pub score_cap: Option<f32>,
    pub window: Option<usize>,
    /// A token sees only those in its own run of so many.
    pub chunk: Option<usize>,
    pub sinks: Option<Tensor>,
    pub indexer: Option<BlockIndexer>,
    pub output: Projection,
}

impl GroupedAttention {
    /// With the usual scale and none of the options. A [`Placement`](super::pass::Placement) gives it RoPE.
    pub fn plain(qkv: Projection, layout: HeadLayout, output: Projection) -> Self {
        Self {
            scale: (layout.key_size as f64).powf(-0.5) as f32,
            qkv,
            layout,
            wide_norms: None,
            gates: None,
            values: Values::Plain,
            sharing: Sharing::Own,
            query_scale: None,
            rotary: Rotary::none(),
            score_cap: None,
            window: None,
            chunk: None,
            sinks: None,
            indexer: None,
            output,
        }
    }
}

/// Multi-head latent attention.
pub struct LatentAttention {
    pub sizes: LatentSizes,
    pub query_down: Option<Projection>,
    pub query_norm: Option<Norm>,
    /// Gives `heads * (plain + rotated)`.
    pub query: Projection,
    /// Gives `latent + rotated`; the second is shared by all key heads.
    pub kv_down: Projection,
    pub kv_norm: Norm,
    /// Whether transformers gives these two norms an epsilon of its own.
    pub has_fixed_epsilon: bool,
    /// Gives `heads * (plain + value)`.
    pub kv_up: Projection,
    pub rotary: Rotary,
    pub scale: f32,
    pub keys: Keys,
    pub output: Projection,
}

#[derive(Clone, Copy)]
pub struct LatentSizes {
    pub heads: usize,
    /// The compressed keys and values of all heads.
    pub latent: usize,
    /// The part of a query or key that RoPE leaves alone, and the part that it turns.
    pub plain: usize,
    pub rotated: usize,
    pub value: usize,
}

/// Which earlier tokens a query attends to.
#[allow(clippy::large_enum_variant)]
pub enum Keys {
    All,
    Chosen(Indexer),
    /// Those that the last indexer chose.
    ChosenEarlier,
}

/// Scores the earlier tokens for each query, and chooses the best `keep` of them.
pub struct Indexer {
    /// Reads the normalised query latent.
    pub query: Projection,
    pub key: Projection,
    pub key_norm: Norm,
    /// One for each head.
    pub weights: Projection,
    pub rotary: Rotary,
    pub keep: usize,
    /// Present if it chooses pools of tokens. Its heads are then not rotated.
    pub pooling: Option<KeyPooling>,
}

/// Gated DeltaNet.
pub struct DeltaNet {
    pub input: Projection,
    /// The columns of `input` that hold `query + key + value`, `beta + alpha`, and the output gate.
    pub qkv: Vec<u32>,
    pub rates: Vec<u32>,
    pub gate: Vec<u32>,
    pub gate_activation: Activation,
    pub taps: Tensor,
    pub rule: DeltaRule,
    pub norm: Norm,
    pub output: Projection,
}

/// Mamba-2.
pub struct Mamba {
    pub input: Projection,
    pub space: StateSpace,
    /// Whether transformers puts a floor under the time step, which Megatron never does.
    pub has_floor: bool,
    pub output: Projection,
}

/// What stands between an MLP's two linear layers.
#[derive(Clone, Copy)]
pub enum Nonlinearity {
    Gated(Glu),
    /// Gated SiLU with a limit that holds after the activation.
    ClampedSwiglu(f32),
    SquaredRelu,
    Plain(Activation),
}

impl Nonlinearity {
    /// `activation(gate) * up`, with nothing clamped.
    pub fn gated(activation: Activation) -> Self {
        Self::Gated(Glu { activation, limit: f32::INFINITY, offset: 0.0 })
    }

    /// How many values it reads to give `width`.
    pub fn inputs(self, width: usize) -> usize {
        if matches!(self, Self::Gated(_) | Self::ClampedSwiglu(_)) { 2 * width } else { width }
    }

    pub fn apply(self, device: &dyn Device, x: &Matrix) -> Result<Matrix> {
        match self {
            Self::Gated(glu) => device.glu(x, glu),
            Self::ClampedSwiglu(limit) => device.clamped_swiglu(x, limit),
            Self::Plain(activation) => device.activate(x, activation),
            Self::SquaredRelu => device.squared_relu(x),
        }
    }
}

pub struct Mlp {
    /// Gives `gate + up`, if there is a gate.
    pub up: Projection,
    pub nonlinearity: Nonlinearity,
    pub down: Projection,
}

pub struct Moe {
    /// The norms of what the router reads and of what the routed experts read, where these differ.
    pub input_norms: Option<[Norm; 2]>,
    pub logits: Projection,
    pub router: Router,
    /// Chooses in the router's place.
    pub table: Option<ExpertTable>,
    /// A factor on each expert's weight, applied after the router's own.
    pub expert_scales: Option<Tensor>,
    /// Whether an expert's weight multiplies its input, and not its output.
    pub weighs_inputs: bool,
    /// For each expert, as in [`Mlp`].
    pub ups: Vec<Projection>,
    pub nonlinearity: Nonlinearity,
    pub downs: Vec<Projection>,
    /// Into the narrower space in which the routed experts work, and out of it.
    pub latent: Option<[Projection; 2]>,
    pub shared: Option<Mlp>,
    pub shared_gate: Option<Projection>,
}
