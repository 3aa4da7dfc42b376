//! Reference forward passes.
//!
//! A [`Network`] describes a language model as shared [`blocks`] over lazy tensors. They make up
//! each [`layer`], which adds to one hidden state or to several [`streams`].
//!
//! Two readers build a network: [`hf`] takes tensors as transformers does, and [`megatron`] as Megatron
//! does. Neither knows the mappings, so where their results agree, the conversion between them is right.
//!
//! [`pass`] computes a layer on a device, and [`run`] whole networks side by side. Neither holds weights.
//!
//! A vision [`tower`] is built and run apart, on named [`inputs`], and its result takes the place of tokens.
//! [`diffusion`] makes a diffusion transformer of the same blocks.

mod adapter;
pub mod blocks;
pub mod diffusion;
mod disagreements;
pub mod hf;
pub mod inputs;
pub mod layer;
pub mod megatron;
mod multipliers;
pub mod pass;
mod run;
pub mod streams;
mod summary;
mod tokens;
pub mod tower;
mod unsupported;
mod weights;

pub use self::adapter::{Factors, LowRank};
use self::blocks::{Embedding, Projection};
use self::layer::Layer;
pub use self::run::{Observation, Stage, Wanted, run, run_with_images};
use self::streams::{MtpStreams, Streams};
pub use self::summary::Summary;
pub use self::tokens::{Tokens, split_mix};
use crate::device::Norm;
use crate::mapping::Head;

/// A language model, ready to run. Building one reads no weights.
pub struct Network {
    pub embedding: Embedding,
    pub layers: Vec<Layer>,
    /// Present if there are several residual streams.
    streams: Option<Streams>,
    /// Gated streams have norms of their own in its place.
    norm: Option<Norm>,
    pub head: Head,
    /// The head's linear layer, in pieces of its rows. A backbone has none.
    output_layer: Vec<Projection>,
    /// The factor on the output layer's results, before any cap.
    logit_scale: f32,
    /// Logits become `cap * tanh(logit / cap)`.
    logit_cap: Option<f32>,
    pub mtp: Vec<MtpLayer>,
    notes: Vec<String>,
    /// What its agreement with another network would not show: in a few words, and why.
    pub unproved: Vec<(&'static str, String)>,
}

/// A multi-token-prediction layer. It reads the next token and what went into the previous logits.
pub struct MtpLayer {
    embedding_norm: Norm,
    hidden_norm: Norm,
    /// Whether `join` takes `hidden + embedding`, and not the usual `embedding + hidden`.
    hidden_first: bool,
    join: Projection,
    streams: Option<MtpStreams>,
    layer: Layer,
    norm: Option<Norm>,
}

impl Network {
    pub fn vocab(&self) -> usize {
        self.embedding.table.shape()[0]
    }

    /// How many values it gives for each token: logits, scores, or the last hidden state.
    pub fn outputs(&self) -> usize {
        match self.head {
            Head::Vocabulary => self.vocab(),
            Head::Scores { labels, .. } => labels,
            Head::Absent => self.hidden_size(),
        }
    }

    /// What those values are called.
    pub fn output_name(&self) -> &'static str {
        match self.head {
            Head::Vocabulary => "logits",
            Head::Scores { .. } => "scores",
            Head::Absent => "last hidden states",
        }
    }

    pub fn hidden_size(&self) -> usize {
        self.embedding.table.shape()[1]
    }

    /// How many residual streams a stage gives, each of the hidden size.
    pub fn stream_count(&self, stage: Stage) -> usize {
        let streams = match stage {
            Stage::Embedding => None,
            Stage::Layer(_) => self.streams.as_ref(),
            Stage::Mtp(index) => self.mtp[index].streams.as_ref().map(|mtp| &mtp.streams),
        };
        streams.map_or(1, |streams| streams.count)
    }

    /// How many values a stage gives for each token.
    pub fn width(&self, stage: Stage) -> usize {
        self.stream_count(stage) * self.hidden_size()
    }

    /// What the user should know about how it is computed.
    pub fn notes(&self) -> Vec<String> {
        let reasons = self.unproved.iter().map(|(_, why)| why);
        self.notes.iter().chain(reasons).cloned().chain(self.disagreement()).collect()
    }
}
