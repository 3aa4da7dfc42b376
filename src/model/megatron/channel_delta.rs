//! Megatron-Core's KDA, the letter `K` of a `HybridModel`.
//!
//! Its `kda_…` settings are fields of a config class and have no flags, so a mapping states them with `zoo_`.

use super::attention::DeltaSizes;
use super::{Reader, unfit};
use crate::device::ChannelDeltaRule;
use crate::error::Result;
use crate::model::blocks::Projection;
use crate::model::blocks::channel_delta::{ChannelDeltaNet, Factored, read_floor};
use crate::model::weights::Scope;

pub(super) const LOW_RANK_GATES: &str = "zoo_kda_two_stage_gates|kda_two_stage_gates";

impl Reader<'_> {
    pub(super) fn channel_delta_net(&self, scope: &Scope) -> Result<ChannelDeltaNet> {
        let (args, hidden) = (self.args, self.hidden);
        let DeltaSizes { key_heads: heads, key_size: size, value_heads, value_size } = DeltaSizes::of(args)?;
        if (heads, size) != (value_heads, value_size) {
            return Err(unfit("KDA needs key and value heads of one number and one size"));
        }
        if !args.is_set(LOW_RANK_GATES)? {
            return Err(unfit("the forward pass computes KDA only with kda_two_stage_gates"));
        }
        let (width, taps) = (heads * size, args.size("linear_conv_kernel_dim")?.unwrap_or(4));
        let parts = ["query", "key", "value"].map(|part| (part, width));
        let factored = |letter: &str| -> Result<Factored> {
            let down = scope.linear(&format!("{letter}_a_proj"), size, hidden)?;
            Ok(Factored { down: Some(down), up: scope.linear(&format!("{letter}_b_proj"), width, size)? })
        };
        Ok(ChannelDeltaNet {
            qkv: Projection::new(
                scope.name("in_proj.weight"),
                scope.joined("in_proj.weight", &parts, &[hidden])?,
                None,
            ),
            beta: scope.linear("beta_proj", heads, hidden)?,
            alpha: factored("f")?,
            gate: factored("g")?,
            taps: scope.joined("conv1d.weight", &parts, &[1, taps])?.reshape(vec![3 * width, taps])?,
            rule: ChannelDeltaRule {
                heads,
                size,
                a_log: scope.tensor("A_log", &[heads])?,
                dt_bias: scope.tensor("dt_bias", &[width])?,
                floor: read_floor(args, "zoo_kda_lower_bound|kda_lower_bound")?,
            },
            norm: scope.norm("out_norm.weight", size, self.norms)?,
            output: scope.linear("out_proj", hidden, width)?,
        })
    }
}
