//! Megatron's hyper-connections, which `enable_mhc_connections` puts around each layer of a `HybridModel`.

use super::{Reader, unfit};
use crate::device::StreamWeights;
use crate::error::Result;
use crate::model::MtpLayer;
use crate::model::blocks::{Projection, stack_rows};
use crate::model::streams::{
    Collapse, Connection, HyperConnection, MOST_ITERATIONS, MOST_STREAMS, MtpStreams, Streams,
};
use crate::model::weights::Scope;
use crate::tensor::{DType, Tensor};

const ENABLED: &str = "enable_mhc_connections";
/// Megatron has no argument for it.
const EPSILON: f32 = 1e-6;

impl Reader<'_> {
    fn stream_count(&self) -> Result<Option<usize>> {
        if !self.args.is_set(ENABLED)? {
            return Ok(None);
        }
        if self.pattern.is_none() {
            return self.args.refuse(ENABLED);
        }
        self.bounded("mhc_num_residual_streams", 4, MOST_STREAMS).map(Some)
    }

    pub(super) fn bounded(&self, argument: &str, default: usize, most: usize) -> Result<usize> {
        let value = self.args.size(argument)?.unwrap_or(default);
        if value > most { Err(unfit(format!("{argument} is above {most}"))) } else { Ok(value) }
    }

    /// The streams of the decoder or of an MTP layer, if there are several.
    pub(super) fn streams(&self, scope: &Scope) -> Result<Option<Streams>> {
        if self.spec.compressed {
            return self.spec_streams(scope).map(Some);
        }
        let Some(count) = self.stream_count()? else { return Ok(None) };
        if self.args.flag("mhc_learned_output_contract")? == Some(false) {
            return Ok(Some(Streams { count, collapse: Collapse::Mean }));
        }
        let weight = scope.tensor("hc_head_fn", &[count, count * self.hidden])?;
        let connection = HyperConnection {
            logits: Projection::new(scope.name("hc_head_fn"), weight, None),
            weights: StreamWeights {
                count,
                scales: scope.tensor("hc_head_scale", &[1])?,
                bias: scope.tensor("hc_head_base", &[count])?,
                under_root: self.norms.epsilon,
                beside_root: 0.0,
                // Here alone Megatron adds the norms' epsilon to the weights.
                epsilon: self.norms.epsilon,
                iterations: 0,
            },
        };
        Ok(Some(Streams { count, collapse: Collapse::Weighted(connection) }))
    }

    pub(super) fn mtp_streams(&self, scope: &Scope) -> Result<Option<MtpStreams>> {
        let Some(streams) = self.streams(scope)? else { return Ok(None) };
        Ok(Some(MtpStreams { hidden: scope.linear("h_proj", self.hidden, self.hidden)?, streams }))
    }

    /// Takes the streams out of an MTP layer whose release has none. No weights would make the two equal, and
    /// only so can the layer's other weights be compared with the release's.
    pub(super) fn as_released(&self, mut mtp: MtpLayer) -> Result<MtpLayer> {
        if self.args.is_set("zoo_mtp_one_stream")?
            && let Some(streams) = mtp.streams.take()
        {
            self.notes.borrow_mut().insert(
                "Megatron gives the MTP layer hyper-connections that the release does not have; the forward \
                 pass leaves them out, so a training run's MTP logits differ from these",
            );
            let halves = [&mtp.join, &streams.hidden].map(|half| half.linear.weight.cast(DType::F32));
            let halves = halves.into_iter().collect::<Result<_>>()?;
            mtp.join = Projection::new(mtp.join.parts[0].name.clone(), Tensor::concat(halves, 1)?, None);
            mtp.layer.sublayers.iter_mut().for_each(|sublayer| sublayer.connection = None);
        }
        Ok(mtp)
    }

    /// A layer's connection, if it has one, and the scope of its block.
    pub(super) fn connection<'w>(&self, layer: &Scope<'w>) -> Result<(Option<Connection>, Scope<'w>)> {
        let Some(count) = self.stream_count()? else { return Ok((None, layer.clone())) };
        let (scope, logits) = (layer.at("hyper_connection"), (2 + count) * count);
        let scales = ["alpha_pre", "alpha_post", "alpha_res"].iter().map(|name| scope.tensor(name, &[1]));
        let inside = self.args.is_set("mhc_norm_eps_inside_sqrt")?;
        let connection = HyperConnection {
            logits: scope.linear("mapping_proj", logits, count * self.hidden)?,
            weights: StreamWeights {
                count,
                scales: stack_rows(scales.collect::<Result<_>>()?)?,
                bias: scope.tensor("bias", &[logits])?,
                under_root: if inside { self.norms.epsilon } else { 0.0 },
                beside_root: if inside { 0.0 } else { EPSILON },
                epsilon: self.args.number("zoo_hc_eps")?.map_or(EPSILON, |epsilon| epsilon as f32),
                iterations: self.bounded("mhc_sinkhorn_iterations", 20, MOST_ITERATIONS)?,
            },
        };
        Ok((Some(Connection::Hyper(connection)), layer.at("inner_layer")))
    }
}
