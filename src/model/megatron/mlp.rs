//! The MLPs and experts of Megatron checkpoints.

use super::{Reader, SUBJECT};
use crate::device::{Activation, Glu, Groups, Router, Score};
use crate::error::{Context, Result, ensure};
use crate::model::blocks::{FeedForward, Mlp, Moe, Projection};
use crate::model::hf;
use crate::model::weights::Scope;

impl Reader<'_> {
    pub(super) fn feed_forward(&self, scope: &Scope) -> Result<FeedForward> {
        Ok(match scope.has("router.weight") {
            true => FeedForward::Sparse(self.moe(scope)?),
            false => FeedForward::Dense(self.mlp(scope)?),
        })
    }

    fn glu(&self) -> Result<Glu> {
        let args = &self.args;
        let activation = if let Some(named) = hf::activation(args, "zoo_activation")? {
            named
        } else if args.is_set("quick_geglu")? {
            Activation::QuickGelu
        } else {
            ensure!(
                args.is_set("swiglu")?,
                "{SUBJECT}: the forward pass needs gated MLPs, and swiglu is off"
            );
            Activation::Silu
        };
        Ok(Glu {
            activation,
            limit: args.positive("activation_func_clamp_value")?.map_or(f32::INFINITY, |limit| limit as f32),
            offset: args.number("glu_linear_offset")?.unwrap_or(0.0) as f32,
        })
    }

    fn mlp(&self, scope: &Scope) -> Result<Mlp> {
        let [_, width] = scope.linear_shape("linear_fc2")?;
        Ok(Mlp {
            up: scope.linear("linear_fc1", 2 * width, self.hidden)?,
            glu: self.glu()?,
            down: scope.linear("linear_fc2", self.hidden, width)?,
        })
    }

    fn moe(&self, scope: &Scope) -> Result<Moe> {
        let (hidden, count) = (self.hidden, self.args.need("num_experts|num_moe_experts")?);
        let stack = scope.at("experts.experts");
        let width = stack.of_rank("linear_fc2.weight", 3)?.shape()[2];
        let experts = |module, outputs, inputs| -> Result<Vec<Projection>> {
            let module = stack.at(module);
            let weights = module.tensor("weight", &[count, outputs, inputs])?;
            let biases = module.optional("bias", &[count, outputs])?;
            let expert = |index| {
                let bias = biases.as_ref().map(|biases| biases.select(0, index)).transpose()?;
                Ok(Projection::new(module.name("weight"), weights.select(0, index)?, bias))
            };
            (0..count).map(expert).collect()
        };
        let shared = scope.at("shared_experts");
        let gate = shared.optional("gate_weight", &[1, hidden])?;
        Ok(Moe {
            logits: scope.linear("router", count, hidden)?,
            router: self.router(scope, count)?,
            ups: experts("linear_fc1", 2 * width, hidden)?,
            glu: self.glu()?,
            downs: experts("linear_fc2", hidden, width)?,
            shared: shared.exists().then(|| self.mlp(&shared)).transpose()?,
            shared_gate: gate.map(|weight| Projection::new(shared.name("gate_weight"), weight, None)),
        })
    }

    fn router(&self, scope: &Scope, experts: usize) -> Result<Router> {
        let args = &self.args;
        let top_k = args.size("moe_router_topk")?.unwrap_or(2);
        let bias = scope.optional("router.expert_bias", &[experts])?;
        let kept = args.size("moe_router_group_topk")?;
        let groups = args.size("moe_router_num_groups")?.zip(kept);
        let score = args.text("zoo_router_score_function")?.or(args.text("moe_router_score_function")?);
        let (score, normalise) = match score.unwrap_or("softmax") {
            "softmax" if bias.is_some() => (Score::Softmax, true),
            "sigmoid" => (Score::Sigmoid, top_k > 1),
            "softmax" if args.is_set("moe_router_pre_softmax")? => (Score::Softmax, false),
            // A softmax over the chosen logits is the same as one over all, normalised. Only groups
            // would be ranked differently.
            "softmax" if groups.is_none_or(|(count, kept)| count == kept) => (Score::Softmax, true),
            _ => return args.refuse("moe_router_score_function"),
        };
        if args.get("moe_expert_capacity_factor").is_some() {
            self.note("the forward pass drops no tokens, whatever moe_expert_capacity_factor is");
        }
        let best = args.size("zoo_router_group_best")?;
        let router = Router {
            experts,
            score,
            bias,
            groups: groups.map(|(count, kept)| Groups { count, kept, best: best.unwrap_or(top_k / kept) }),
            top_k,
            normalise: args.text("zoo_router_weights")?.map_or(normalise, |weights| weights != "raw"),
            scale: args.number("moe_router_topk_scaling_factor")?.filter(|scale| *scale != 0.0).unwrap_or(1.0)
                as f32,
        };
        router.checked().context(SUBJECT)
    }
}
