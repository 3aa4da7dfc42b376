//! Megatron-Bridge's own stack of layers, each with Megatron-Core's Mamba-2 beside its attention.

use serde_json::json;

use super::Reader;
use crate::error::Result;
use crate::model::layer::Layer;
use crate::model::layer::beside_mamba::{Factors, Parts};
use crate::model::weights::Scope;

pub(super) const BESIDE_MAMBA: &str = "zoo_mamba_beside_attention";

impl Reader<'_> {
    pub(super) fn layer_with_mamba(&self, scope: &Scope, index: usize) -> Result<Layer> {
        let args = self.args;
        ["use_mamba", "use_attention", "use_mlp"]
            .iter()
            .try_for_each(|key| args.allow(key, &[json!(true)]))?;
        args.allow("num_experts|num_moe_experts", &[])?;
        // The gate's factor would come after the clamp.
        args.allow("activation_func_clamp_value", &[])?;
        // The mapping's switch sets `rmsnorm`, and only a key that starts with `zoo_` looks among its flags.
        let has_norm = args.flag("zoo_rmsnorm|rmsnorm")?.unwrap_or(true);
        let taps = args.size("zoo_d_conv|d_conv")?.unwrap_or(4);
        let mut mamba = self.mamba_with(&scope.at("mamba_mixer"), taps, has_norm)?;
        mamba.has_floor = false;
        Factors(args).layer(Parts {
            first_norm: self.hidden_norm(scope, &["norm.weight"])?,
            mamba,
            attention: self.grouped_attention(&scope.at("self_attention"), "linear_qkv", index)?,
            second_norm: self.hidden_norm(scope, &["mlp.linear_fc1.layer_norm_weight"])?,
            mlp: self.mlp(&scope.at("mlp"), self.dense_width()?)?,
        })
    }
}
