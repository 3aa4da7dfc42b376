//! The MLPs and experts of Hugging Face checkpoints.

use serde_json::json;

use super::Reader;
use crate::config::Settings;
use crate::device::{Activation, Glu, Groups, Router, Score};
use crate::error::{AddContext, Result};
use crate::model::blocks::{Mlp, Moe, Nonlinearity, Projection};
use crate::model::layer::Block;
use crate::model::weights::Scope;
use crate::tensor::Tensor;

const ROUTER_BIASES: &[&str] = &[
    "gate.e_score_correction_bias",
    "e_score_correction_bias",
    "expert_bias",
    "router_bias",
    "moe_statics.e_score_correction_bias",
    "gate.moe_statics.e_score_correction_bias",
];

/// All experts' gate and up, and their down, where these lie beside the router.
const STACKED_LINEARS: [&str; 2] = ["input_linear.weight", "output_linear.weight"];

/// The activation that a setting names, in transformers' words.
pub fn activation(settings: &Settings, key: &str) -> Result<Option<Activation>> {
    let named = |name| match name {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" | "gelu_python" => Ok(Activation::Gelu),
        "gelu_pytorch_tanh" | "gelu_python_tanh" | "gelu_new" | "gelu_fast" => Ok(Activation::GeluTanh),
        "quick_gelu" => Ok(Activation::QuickGelu),
        "sigmoid" => Ok(Activation::Sigmoid),
        _ => settings.refuse(key),
    };
    settings.text(key)?.map(named).transpose()
}

/// One of `count` experts without a gate, which read and write `outer` values, of tensors that hold them all.
fn fused_ungated_expert(
    experts: &Scope,
    [count, outer]: [usize; 2],
    index: usize,
) -> Result<(Projection, Projection)> {
    let width = experts.of_rank("up_proj", 3)?.shape()[1];
    let matrix = |module: &str, outputs, inputs| -> Result<Projection> {
        let weight = experts.tensor(module, &[count, outputs, inputs])?.select(0, index)?;
        Ok(Projection::new(experts.name(&format!("{index}.{module}.weight")), weight, None))
    };
    Ok((matrix("up_proj", width, outer)?, matrix("down_proj", outer, width)?))
}

/// One of `count` gated experts, which read and write `outer` values, of three stacks of matrices.
fn stacked_expert(
    stacks: &Scope,
    [count, outer]: [usize; 2],
    index: usize,
) -> Result<(Projection, Projection)> {
    let width = stacks.of_rank("up_proj.weight", 3)?.shape()[1];
    let matrix = |module: &str, outputs, inputs| -> Result<Projection> {
        let weight = stacks.at(module).tensor("weight", &[count, outputs, inputs])?.select(0, index)?;
        Ok(Projection::new(stacks.name(&format!("experts.{index}.{module}.weight")), weight, None))
    };
    let up = Projection::packed(&[matrix("gate_proj", width, outer)?, matrix("up_proj", width, outer)?])?;
    Ok((up, matrix("down_proj", outer, width)?))
}

impl Reader<'_> {
    fn nonlinearity(&self) -> Result<Nonlinearity> {
        if !self.config.conventions.ungated_mlps {
            return self.glu().map(Nonlinearity::Gated);
        }
        self.config.settings.allow("mlp_hidden_act|hidden_act", &[json!("relu2")])?;
        Ok(Nonlinearity::SquaredRelu)
    }

    fn glu(&self) -> Result<Glu> {
        let settings = &self.config.settings;
        let activation = activation(settings, "hidden_activation|hidden_act")?;
        let is_tanh = activation == Some(Activation::Gelu) && self.config.conventions.gelu_is_tanh;
        let activation = if is_tanh { Some(Activation::GeluTanh) } else { activation };
        if self.config.conventions.clamped_experts {
            // The kernels have this one slope built in, as Megatron has.
            settings.allow("swiglu_alpha", &[json!(1.702)])?;
            let limit = settings.positive("swiglu_limit")?.unwrap_or(7.0) as f32;
            return Ok(Glu { activation: Activation::QuickGelu, limit, offset: 1.0 });
        }
        settings.allow("swiglu_alpha", &[])?;
        if self.config.conventions.clamped_mlps {
            // The experts have SiLU, whatever the config says.
            settings.allow("hidden_act", &[json!("silu"), json!("swish")])?;
            let limit = settings.required("swiglu_limit", Settings::positive)? as f32;
            return Ok(Glu { activation: Activation::Silu, limit, offset: 0.0 });
        }
        settings.allow("swiglu_limit", &[])?;
        Ok(Glu { activation: activation.unwrap_or(Activation::Silu), limit: f32::INFINITY, offset: 0.0 })
    }

    pub(super) fn feed_forward(&self, layer: &Scope) -> Result<Block> {
        let scope =
            layer.any(&["block_sparse_moe", "feed_forward", "moe"]).unwrap_or_else(|| layer.at("mlp"));
        let mut block = self.mlp_or_experts(&scope)?;
        // This shared expert stands beside the module of the routed ones.
        if let (Block::Moe(Moe { shared: shared @ None, .. }), Some(scope)) =
            (&mut block, layer.any(&["share_expert"]))
        {
            *shared = Some(self.mlp(&scope, self.hidden, None)?);
        }
        Ok(block)
    }

    pub(super) fn mlp_or_experts(&self, scope: &Scope) -> Result<Block> {
        let beside_router = scope.has(STACKED_LINEARS[0]).then(|| scope.at("experts"));
        Ok(match scope.any(&["experts"]).or(beside_router) {
            Some(experts) => Block::Moe(self.moe(scope, &experts)?),
            // Each of the three matrices is a stack of all experts'.
            None if scope.has("gate.weight") => Block::Moe(self.moe(scope, scope)?),
            None => Block::Mlp(self.mlp(scope, self.hidden, None)?),
        })
    }

    /// An MLP of the given inner width, or else of the one that its tensors have.
    pub(super) fn mlp(&self, scope: &Scope, hidden: usize, width: Option<usize>) -> Result<Mlp> {
        let [gate, up, down] =
            if scope.has("w2.weight") { ["w1", "w3", "w2"] } else { ["gate_proj", "up_proj", "down_proj"] };
        let width = width.unwrap_or(scope.linear_shape(down)?[1]);
        let up = if self.config.conventions.ungated_mlps {
            scope.linear(up, width, hidden)?
        } else if scope.has("gate_up_proj.weight") {
            scope.linear("gate_up_proj", 2 * width, hidden)?
        } else {
            Projection::packed(&[scope.linear(gate, width, hidden)?, scope.linear(up, width, hidden)?])?
        };
        Ok(Mlp { up, nonlinearity: self.nonlinearity()?, down: scope.linear(down, hidden, width)? })
    }

    pub(super) fn moe(&self, scope: &Scope, experts: &Scope) -> Result<Moe> {
        let has_weight = |module: &&str| scope.has(&format!("{module}.weight"));
        let gate = ["router", "router.gate", "router.layer", "router.proj"]
            .into_iter()
            .find(has_weight)
            .unwrap_or("gate");
        let [count, _] = scope.linear_shape(gate)?;
        let latent = self.latent_projections(scope)?;
        let outer = latent.as_ref().map_or(self.hidden, |[narrow, _]| narrow.outputs());
        let (mut ups, mut downs) = (Vec::new(), Vec::<Projection>::new());
        for index in 0..count {
            let (up, down) = if self.config.conventions.ungated_mlps && experts.has("up_proj") {
                fused_ungated_expert(experts, [count, outer], index)?
            } else if experts.has("gate_up_proj") && !self.config.conventions.ungated_mlps && latent.is_none()
            {
                self.fused_expert(experts, experts, ["gate_up_proj", "down_proj"], count, index)?
            } else if scope.has(STACKED_LINEARS[0]) && latent.is_none() {
                self.fused_expert(experts, scope, STACKED_LINEARS, count, index)?
            } else if experts.has("down_proj.weight") {
                stacked_expert(experts, [count, outer], index)?
            } else {
                let mlp = self.mlp(&experts.at(index), outer, downs.first().map(Projection::inputs))?;
                (mlp.up, mlp.down)
            };
            ups.push(up);
            downs.push(down);
        }
        let shared = scope.any(&["shared_experts", "shared_expert", "shared_mlp"]);
        let gated = scope.has("shared_expert_gate.weight");
        Ok(Moe {
            input_norms: None,
            table: None,
            expert_scales: None,
            weighs_inputs: self.config.conventions.weighted_expert_inputs,
            logits: scope.linear(gate, count, self.hidden)?,
            router: self.router(scope, count)?,
            ups,
            nonlinearity: self.nonlinearity()?,
            downs,
            latent,
            shared: shared.map(|shared| self.mlp(&shared, self.hidden, None)).transpose()?,
            shared_gate: gated.then(|| scope.linear("shared_expert_gate", 1, self.hidden)).transpose()?,
        })
    }

    fn latent_projections(&self, scope: &Scope) -> Result<Option<[Projection; 2]>> {
        let Some(size) = self.config.settings.size("moe_latent_size")? else { return Ok(None) };
        let narrow = scope.linear("fc1_latent_proj", size, self.hidden)?;
        Ok(Some([narrow, scope.linear("fc2_latent_proj", self.hidden, size)?]))
    }

    /// One expert of tensors that hold them all, `up` and `down` of `stacks`, under the names that it
    /// would have alone among `experts`.
    fn fused_expert(
        &self,
        experts: &Scope,
        stacks: &Scope,
        [up, down]: [&'static str; 2],
        count: usize,
        index: usize,
    ) -> Result<(Projection, Projection)> {
        let (hidden, conventions) = (self.hidden, &self.config.conventions);
        let stored = stacks.of_rank(down, 3)?.shape();
        let width = stored[1] * stored[2] / hidden;
        // Some checkpoints store each expert's matrices transposed.
        let upright = stored[1] == hidden && stacks.of_rank(up, 3)?.shape()[1..] == [2 * width, hidden];
        let matrix = |name, outputs, inputs| match upright {
            true => stacks.tensor(name, &[count, outputs, inputs])?.select(0, index),
            false => stacks.tensor(name, &[count, inputs, outputs])?.select(0, index)?.permute(&[1, 0]),
        };
        let bias =
            |name, size| experts.optional(name, &[count, size])?.map(|all| all.select(0, index)).transpose();
        let name = |module: &str| experts.name(&format!("{index}.{module}.weight"));

        let (weight, biases) = (matrix(up, 2 * width, hidden)?, bias("gate_up_proj_bias", 2 * width)?);
        let half = |module, half: usize| -> Result<Projection> {
            let rows = |both: &Tensor| match conventions.clamped_experts && !conventions.gate_before_up {
                true => both.reshape([&[width, 2], &both.shape()[1..]].concat())?.select(1, half),
                false => both.slice(0, half * width..(half + 1) * width),
            };
            Ok(Projection::new(name(module), rows(&weight)?, biases.as_ref().map(rows).transpose()?))
        };
        let down =
            Projection::new(name("down_proj"), matrix(down, hidden, width)?, bias("down_proj_bias", hidden)?);
        Ok((Projection::packed(&[half("gate_proj", 0)?, half("up_proj", 1)?])?, down))
    }

    fn router(&self, scope: &Scope, experts: usize) -> Result<Router> {
        let (settings, conventions) = (&self.config.settings, &self.config.conventions);
        let bias_name = scope.either(ROUTER_BIASES);
        let bias = scope.optional(bias_name, &[experts])?;
        let score = match settings.text("scoring_func")? {
            Some("sigmoid") => Score::Sigmoid,
            Some("sqrtsoftplus") => Score::SqrtSoftplus,
            None if conventions.weighted_expert_inputs => Score::Sigmoid,
            // A selection bias means sigmoid scores, except one under `moe_statics`, which is added to softmax.
            None if bias.is_some() && !bias_name.contains("moe_statics") => Score::Sigmoid,
            Some("softmax") | None => Score::Softmax,
            Some(_) => return settings.refuse("scoring_func"),
        };
        // How many of a group's scores decide whether it is kept.
        let best = match settings.text("topk_method")?.unwrap_or("noaux_tc") {
            "noaux_tc" => Some(2),
            "group_limited_greedy" => Some(1),
            "greedy" => None,
            _ => return settings.refuse("topk_method"),
        };
        let groups = settings.size("n_group")?.zip(settings.size("topk_group")?).zip(best);
        let normalise = settings.flag("norm_topk_prob")?.unwrap_or(conventions.usually_normalised_router);
        let router = Router {
            experts,
            score,
            bias,
            groups: groups.map(|((count, kept), best)| Groups { count, kept, best }),
            top_k: settings.required_size("num_experts_per_tok|moe_k|experts_per_token|top_k_experts")?,
            normalise: normalise || conventions.always_normalised_router,
            scale: settings.number("router_scaling_factor|routed_scaling_factor")?.unwrap_or(1.0) as f32,
        };
        router.checked().context("config.json")
    }
}
