//! Hyper-connections in Hugging Face checkpoints.
//!
//! Each has three tensors whose names end in `fn`, `base` and `scale`. Releases have `hc_attn_fn`, and
//! transformers holds the same as `attn_hc.fn`.

use super::Reader;
use crate::config::Settings;
use crate::device::StreamWeights;
use crate::error::{Result, ensure};
use crate::model::blocks::Projection;
use crate::model::streams::{Collapse, Connection, HyperConnection, MOST_ITERATIONS, MOST_STREAMS, Streams};
use crate::model::weights::Scope;

impl Reader<'_> {
    /// The streams of a decoder or an MTP layer, if the model has several. `scope` may hold a learned collapse.
    pub(super) fn streams(&self, scope: &Scope) -> Result<Option<Streams>> {
        let Some(count) = self.stream_count()? else { return Ok(None) };
        let learned = self.hyper_connection(scope, ["hc_head_", "hc_head.hc_"], count, 1)?;
        Ok(Some(Streams { count, collapse: learned.map_or(Collapse::Mean, Collapse::Weighted) }))
    }

    /// That of a layer's `attn` or `ffn`, if it has one.
    pub(super) fn connection(&self, layer: &Scope, sublayer: &str) -> Result<Option<Connection>> {
        let Some(count) = self.stream_count()? else { return Ok(None) };
        let stems = [format!("hc_{sublayer}_"), format!("{sublayer}_hc.")];
        Ok(self.hyper_connection(layer, [&stems[0], &stems[1]], count, 3)?.map(Connection::Hyper))
    }

    fn stream_count(&self) -> Result<Option<usize>> {
        let count = self.config.settings.size("hc_mult")?;
        ensure!(count <= Some(MOST_STREAMS), "config.json: hc_mult is above {MOST_STREAMS}");
        Ok(count)
    }

    /// `parts` is as in [`StreamWeights`].
    fn hyper_connection(
        &self,
        scope: &Scope,
        stems: [&str; 2],
        count: usize,
        parts: usize,
    ) -> Result<Option<HyperConnection>> {
        let Some(stem) = stems.into_iter().find(|stem| scope.has(&format!("{stem}fn"))) else {
            return Ok(None);
        };
        let (settings, name) = (&self.config.settings, format!("{stem}fn"));
        let logits = if parts == 1 { count } else { (2 + count) * count };
        let iterations = settings.required_size("hc_sinkhorn_iters")?;
        ensure!(iterations <= MOST_ITERATIONS, "config.json: hc_sinkhorn_iters is above {MOST_ITERATIONS}");
        let weight = scope.tensor(&name, &[logits, count * self.hidden])?;
        Ok(Some(HyperConnection {
            logits: Projection::new(scope.name(&name), weight, None),
            weights: StreamWeights {
                count,
                scales: scope.tensor(&format!("{stem}scale"), &[parts])?,
                bias: scope.tensor(&format!("{stem}base"), &[logits])?,
                under_root: self.norms.epsilon,
                beside_root: 0.0,
                epsilon: settings.required("hc_eps", Settings::number)? as f32,
                iterations,
            },
        }))
    }
}
