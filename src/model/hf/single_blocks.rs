//! Hugging Face checkpoints in which a layer is one `norm` and one `mixer`: Mamba-2, attention, an MLP or
//! experts.

use serde_json::{Value, json};

use super::{ConfigView, Reader};
use crate::config::Settings;
use crate::device::{StateSizes, StateSpace};
use crate::error::{Result, ensure};
use crate::model::MtpLayer;
use crate::model::blocks::Mamba;
use crate::model::layer::{Block, Layer, Sublayer};
use crate::model::weights::Scope;

impl ConfigView<'_> {
    /// How many layers there are, if the config lists one block for each.
    pub fn single_blocks(&self) -> Result<Option<usize>> {
        let listed = self.settings.read("layers_block_type", "a list", Value::as_array)?.map(Vec::len);
        let count = listed.or(self.settings.text("hybrid_override_pattern")?.map(str::len));
        ensure!(count != Some(0), "config.json lists no layers");
        Ok(count)
    }
}

impl Reader<'_> {
    pub(super) fn single_block(&self, layer: &Scope, index: usize) -> Result<Sublayer> {
        let mixer = layer.at("mixer");
        let block = if mixer.has("A_log") {
            Block::Mamba(self.mamba(&mixer)?)
        } else if mixer.has("o_proj.weight") {
            Block::Grouped(self.grouped_attention(&mixer, index, None)?)
        } else {
            self.mlp_or_experts(&mixer)?
        };
        Ok(Sublayer {
            connection: None,
            before: Some(layer.norm("norm.weight", self.hidden, self.norms)?),
            block,
            after: None,
        })
    }

    /// Each depth is a run of `mtp.layers`, from one with `eh_proj` to one with `final_layernorm`.
    pub(super) fn mtp_of_single_blocks(&self, root: &Scope) -> Result<Vec<MtpLayer>> {
        let norm = |scope: &Scope, name| scope.norm(name, self.hidden, self.norms);
        let mut scopes = (0..).map(|place| root.at(format_args!("mtp.layers.{place}")));
        let mut depths = Vec::new();
        while let Some(first) = scopes.next().filter(Scope::exists) {
            let (mut sublayers, mut last) = (vec![self.single_block(&first, 0)?], first.clone());
            while !last.has("final_layernorm.weight")
                && let Some(next) = scopes.next().filter(Scope::exists)
            {
                sublayers.push(self.single_block(&next, 0)?);
                last = next;
            }
            depths.push(MtpLayer {
                embedding_norm: norm(&first, "enorm.weight")?,
                hidden_norm: norm(&first, "hnorm.weight")?,
                hidden_first: false,
                join: first.linear("eh_proj", self.hidden, 2 * self.hidden)?,
                streams: None,
                layer: Layer::new(sublayers),
                norm: Some(norm(&last, "final_layernorm.weight")?),
            });
        }
        Ok(depths)
    }

    fn mamba(&self, scope: &Scope) -> Result<Mamba> {
        let settings = &self.config.settings;
        settings.allow("mamba_hidden_act", &[json!("silu"), json!("swish")])?;
        let sizes @ StateSizes { heads, groups, .. } = StateSizes {
            heads: settings.required_size("mamba_num_heads")?,
            head_size: settings.required_size("mamba_head_dim")?,
            groups: settings.required_size("mamba_n_groups|n_groups")?,
            state_size: settings.required_size("ssm_state_size")?,
        };
        ensure!(heads.is_multiple_of(groups), "config.json: {heads} Mamba heads do not form {groups} groups");
        let (convolved, width) = (sizes.convolved(), settings.required_size("mamba_d_conv|conv_kernel")?);
        let least_step = settings.required("mamba_dt_min|time_step_min", Settings::number)?;
        Ok(Mamba {
            input: scope.linear("in_proj", sizes.inputs(), self.hidden)?,
            space: StateSpace {
                sizes,
                taps: scope.tensor("conv1d.weight", &[convolved, width])?,
                taps_bias: scope.optional("conv1d.bias", &[convolved])?,
                a_log: scope.tensor("A_log", &[heads])?,
                dt_bias: scope.tensor("dt_bias", &[heads])?,
                least_step: least_step as f32,
                skip: scope.tensor("D", &[heads])?,
                norm_scale: Some(scope.tensor("norm.weight", &[sizes.inner()])?),
                norm_before_gate: false,
                epsilon: self.norms.epsilon,
            },
            has_floor: true,
            output: scope.linear("out_proj", self.hidden, sizes.inner())?,
        })
    }
}
