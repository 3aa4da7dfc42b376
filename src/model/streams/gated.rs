//! Residual streams that are read and written through gates, and never mix.
//!
//! With `n` the streams, each under a norm of its own, a block reads the mean of
//! `n * sigmoid(up(silu(down(n) / count)))` over the streams. Its output is added to each stream times
//! `2 * sigmoid(inject(n) / count)`. The gates' norm takes the place of the block's, and of the final one.

use crate::device::{Activation, Matrix, Norm};
use crate::error::Result;
use crate::model::blocks::{Projection, starts};
use crate::model::pass::Pass;
use crate::model::weights::{NormStyle, Scope};
use crate::tensor::DType;

/// A norm for each stream.
pub struct StreamNorm(Vec<Norm>);

/// Makes one input of the streams.
pub struct StreamMixer {
    /// Also divides by the number of streams, as the gates and the mean all would.
    norm: StreamNorm,
    pub down: Projection,
    pub up: Projection,
}

pub struct Gates {
    pub mixer: StreamMixer,
    pub inject: Projection,
}

#[derive(Clone, Copy)]
pub(in crate::model) struct GateSizes {
    pub count: usize,
    pub hidden: usize,
    pub rank: usize,
    pub epsilon: f32,
}

/// transformers and Megatron-Bridge have the same names within these modules.
impl GateSizes {
    pub fn width(&self) -> usize {
        self.count * self.hidden
    }

    /// These norms are always zero-centred. `factor` multiplies what they give.
    pub fn norm(&self, scope: &Scope, name: &str, factor: f32) -> Result<StreamNorm> {
        let whole =
            scope.norm(name, self.width(), NormStyle { epsilon: self.epsilon, zero_centred: true })?;
        let scale = whole.scale.map(DType::F32, move |all| all.iter_mut().for_each(|one| *one *= factor))?;
        let stream = |index: usize| {
            Ok(Norm {
                scale: scale.slice(0, index * self.hidden..(index + 1) * self.hidden)?,
                ..whole.clone()
            })
        };
        (0..self.count).map(stream).collect::<Result<_>>().map(StreamNorm)
    }

    pub fn mixer(&self, scope: &Scope) -> Result<StreamMixer> {
        Ok(StreamMixer {
            norm: self.norm(scope, "hc_norm.weight", 1.0 / self.count as f32)?,
            down: scope.biased("input_mix_weight_down", self.rank, self.width(), false)?,
            up: scope.biased("input_mix_weight_up", self.width(), self.rank, false)?,
        })
    }

    pub fn gates(&self, scope: &Scope) -> Result<Gates> {
        let mixer = self.mixer(scope)?;
        Ok(Gates { mixer, inject: scope.biased("block_inject_weight", self.count, self.width(), false)? })
    }
}

impl Gates {
    /// For [`crate::model::Network::settings`].
    pub(in crate::model) fn settings(&self) -> Vec<(&'static str, String)> {
        let StreamNorm(norms) = &self.mixer.norm;
        vec![("hc_count", norms.len().to_string()), ("rms_norm_eps", format!("{:e}", norms[0].epsilon))]
    }
}

impl Pass<'_> {
    pub(in crate::model) fn normalise_streams(
        &self,
        StreamNorm(norms): &StreamNorm,
        x: &Matrix,
    ) -> Result<Matrix> {
        let size = x.columns / norms.len();
        let stream = |index: usize| {
            self.device
                .norm(&self.device.pick_columns(x, None, &starts(index * size, size, 1))?, &norms[index])
        };
        (1..norms.len()).try_fold(stream(0)?, |all, index| self.beside(&all, &stream(index)?))
    }

    pub(in crate::model) fn mix_streams(&self, mixer: &StreamMixer, x: &Matrix) -> Result<Matrix> {
        let normalised = self.normalise_streams(&mixer.norm, x)?;
        let gates = self.reading_gates(mixer, &normalised)?;
        self.gated_sum(normalised, &gates, mixer)
    }

    /// A block's input, and the gain with which each stream takes its output.
    pub(in crate::model) fn read_gated_streams(&self, gates: &Gates, x: &Matrix) -> Result<(Matrix, Matrix)> {
        let normalised = self.normalise_streams(&gates.mixer.norm, x)?;
        let reading = self.reading_gates(&gates.mixer, &normalised)?;
        let writing = self.project(&gates.inject, &normalised)?;
        let mut gains = self.device.upload(&vec![2.0; writing.rows * writing.columns], writing.columns)?;
        self.device.gate(&mut gains, &writing, Activation::Sigmoid)?;
        Ok((self.gated_sum(normalised, &reading, &gates.mixer)?, gains))
    }

    /// Before their sigmoid.
    fn reading_gates(&self, mixer: &StreamMixer, normalised: &Matrix) -> Result<Matrix> {
        let narrow = self.project(&mixer.down, normalised)?;
        let mut active = self.device.upload(&vec![1.0; narrow.rows * narrow.columns], narrow.columns)?;
        self.device.gate(&mut active, &narrow, Activation::Silu)?;
        self.project(&mixer.up, &active)
    }

    fn gated_sum(&self, mut normalised: Matrix, gates: &Matrix, mixer: &StreamMixer) -> Result<Matrix> {
        self.device.gate(&mut normalised, gates, Activation::Sigmoid)?;
        let count = mixer.norm.0.len();
        let size = normalised.columns / count;
        let streams = normalised.with_columns(size);
        self.device.mix_rows(&streams, &starts(0, streams.rows, 1), &vec![1.0; streams.rows], count)
    }
}
