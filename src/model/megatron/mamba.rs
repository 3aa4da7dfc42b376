//! Megatron-Core's Mamba-2 mixer.

use super::{Reader, unfit};
use crate::config::Settings;
use crate::device::{StateSizes, StateSpace};
use crate::error::Result;
use crate::model::blocks::{Mamba, Projection};
use crate::model::weights::Scope;

/// Megatron has no argument for the convolution's width.
const TAPS: usize = 4;

pub fn state_sizes(args: &Settings) -> Result<StateSizes> {
    let head_size = args.size("mamba_head_dim")?.unwrap_or(64);
    let usual_heads = 2 * args.required_size("hidden_size")? / head_size;
    let heads = args.size("mamba_num_heads")?.unwrap_or(usual_heads);
    let groups = args.size("mamba_num_groups")?.unwrap_or(8);
    if heads == 0 || !heads.is_multiple_of(groups) {
        return Err(unfit(format!("{heads} Mamba heads do not form {groups} groups")));
    }
    Ok(StateSizes { heads, head_size, groups, state_size: args.size("mamba_state_dim")?.unwrap_or(128) })
}

impl Reader<'_> {
    pub(super) fn mamba(&self, scope: &Scope) -> Result<Mamba> {
        self.mamba_with(scope, TAPS, true)
    }

    /// For a model that gives the mixer its other two options.
    pub(super) fn mamba_with(&self, scope: &Scope, width: usize, has_norm: bool) -> Result<Mamba> {
        let sizes = state_sizes(self.args)?;
        let parts = sizes.parts();
        let input = scope.joined("in_proj.weight", &parts, &[self.hidden])?;
        let taps = scope.joined("conv1d.weight", &parts[1..4], &[1, width])?;
        Ok(Mamba {
            input: Projection::new(scope.name("in_proj.weight"), input, None),
            space: StateSpace {
                sizes,
                taps: taps.reshape(vec![sizes.convolved(), width])?,
                taps_bias: Some(scope.joined("conv1d.bias", &parts[1..4], &[])?),
                a_log: scope.tensor("A_log", &[sizes.heads])?,
                dt_bias: scope.tensor("dt_bias", &[sizes.heads])?,
                least_step: 0.0,
                skip: scope.tensor("D", &[sizes.heads])?,
                norm_scale: has_norm.then(|| scope.tensor("norm.weight", &[sizes.inner()])).transpose()?,
                norm_before_gate: false,
                epsilon: self.norms.epsilon,
            },
            has_floor: true,
            output: scope.linear("out_proj", self.hidden, sizes.inner())?,
        })
    }
}
