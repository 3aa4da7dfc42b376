//! The MLPs and experts of Megatron checkpoints.

use super::attention::Place;
use super::hybrid::Letter;
use super::positions::Mark;
use super::{Reader, unfit};
use crate::device::{Activation, Glu, Groups, Router, Score};
use crate::error::Result;
use crate::model::blocks::expert_table::ExpertTable;
use crate::model::blocks::{Mlp, Moe, Nonlinearity, Projection};
use crate::model::hf;
use crate::model::layer::Block;
use crate::model::weights::Scope;

impl Reader<'_> {
    pub(super) fn feed_forward(&self, scope: &Scope, place: Place) -> Result<Block> {
        let experts = self.args.size("num_experts|num_moe_experts")?;
        let is_dense = match place.letter {
            Some(Letter::Experts) if experts.is_none() => {
                return Err(unfit("the hybrid pattern has E, which needs num_experts"));
            }
            Some(letter) => letter != Letter::Experts,
            None => matches!(
                self.mark("moe_layer_freq", place.index)?,
                Some(Mark::Listed(false) | Mark::Periodic { first: false, .. })
            ),
        };
        Ok(match experts.filter(|_| !is_dense) {
            Some(experts) => Block::Moe(self.moe(scope, experts, self.expert_table(scope, place)?)?),
            None => Block::Mlp(self.mlp(scope, self.dense_width()?)?),
        })
    }

    pub(super) fn dense_width(&self) -> Result<usize> {
        let usual = if self.args.is_set("swiglu")? { 8 * self.hidden / 3 / 64 * 64 } else { 4 * self.hidden };
        Ok(self.args.size("ffn_hidden_size")?.unwrap_or(usual))
    }

    fn nonlinearity(&self) -> Result<Nonlinearity> {
        if !self.args.is_set("squared_relu")? {
            return self.glu().map(Nonlinearity::Gated);
        }
        if self.args.is_set("swiglu")? || self.args.is_set("quick_geglu")? {
            return self.args.refuse("squared_relu");
        }
        self.args.allow("activation_func_clamp_value", &[])?;
        Ok(Nonlinearity::SquaredRelu)
    }

    fn glu(&self) -> Result<Glu> {
        let args = &self.args;
        if args.is_set("swiglu")? && args.is_set("quick_geglu")? {
            return Err(unfit("swiglu and quick_geglu are both on"));
        }
        let activation = if let Some(named) = hf::activation(args, "zoo_activation")? {
            named
        } else if args.is_set("quick_geglu")? {
            Activation::QuickGelu
        } else if args.is_set("swiglu")? {
            Activation::Silu
        } else {
            // The Hugging Face pass has no plain GELU, so this is never the same model.
            return Err(unfit("neither swiglu nor quick_geglu is on, so linear_fc1 would hold no gate"));
        };
        Ok(Glu {
            activation,
            limit: args.positive("activation_func_clamp_value")?.map_or(f32::INFINITY, |limit| limit as f32),
            offset: args.number("glu_linear_offset")?.unwrap_or(0.0) as f32,
        })
    }

    pub(super) fn mlp(&self, scope: &Scope, width: usize) -> Result<Mlp> {
        let nonlinearity = self.nonlinearity()?;
        Ok(Mlp {
            nonlinearity,
            up: scope.biased("linear_fc1", nonlinearity.inputs(width), self.hidden, self.biased)?,
            down: scope.biased("linear_fc2", self.hidden, width, self.biased)?,
        })
    }

    fn shared_expert(&self, scope: &Scope, width: usize) -> Result<Mlp> {
        let mut mlp = self.mlp(scope, width)?;
        if let Nonlinearity::Gated(glu) = &mut mlp.nonlinearity
            && self.args.flag("activation_func_clamp_shared_expert")? == Some(false)
        {
            glu.limit = f32::INFINITY;
        }
        Ok(mlp)
    }

    pub(super) fn moe(&self, scope: &Scope, count: usize, table: Option<ExpertTable>) -> Result<Moe> {
        let (args, hidden) = (self.args, self.hidden);
        let width = args.size("moe_ffn_hidden_size")?.unwrap_or(self.dense_width()?);
        let experts = |module, outputs, inputs| -> Result<Vec<Projection>> {
            let module = scope.at("experts.experts").at(module);
            let weights = module.tensor("weight", &[count, outputs, inputs])?;
            let biases = self.biased.then(|| module.tensor("bias", &[count, outputs])).transpose()?;
            let expert = |index| {
                let bias = biases.as_ref().map(|biases| biases.select(0, index)).transpose()?;
                Ok(Projection::new(module.name("weight"), weights.select(0, index)?, bias))
            };
            (0..count).map(expert).collect()
        };
        let (shared, shared_width) =
            (scope.at("shared_experts"), args.size("moe_shared_expert_intermediate_size")?);
        let has_gate = shared_width.is_some() && args.is_set("moe_shared_expert_gate")?;
        let gate = has_gate.then(|| shared.tensor("gate_weight", &[1, hidden])).transpose()?;
        let (nonlinearity, latent) = (self.nonlinearity()?, args.size("moe_latent_size")?);
        let projections = |size| -> Result<_> {
            let narrow = scope.biased("fc1_latent_proj", size, hidden, self.biased)?;
            Ok([narrow, scope.biased("fc2_latent_proj", hidden, size, self.biased)?])
        };
        let outer = latent.unwrap_or(hidden);
        Ok(Moe {
            input_norms: None,
            expert_scales: None,
            weighs_inputs: args.is_set("moe_apply_probs_on_input")?,
            nonlinearity,
            latent: latent.map(projections).transpose()?,
            logits: scope.biased("router", count, hidden, self.biased)?,
            router: self.router(scope, count, table.is_some())?,
            table,
            ups: experts("linear_fc1", nonlinearity.inputs(width), outer)?,
            downs: experts("linear_fc2", outer, width)?,
            shared: shared_width.map(|width| self.shared_expert(&shared, width)).transpose()?,
            shared_gate: gate.map(|weight| Projection::new(shared.name("gate_weight"), weight, None)),
        })
    }

    fn router(&self, scope: &Scope, experts: usize, by_table: bool) -> Result<Router> {
        let args = &self.args;
        if args.get("moe_router_load_balancing_type").is_some_and(|kind| kind == "sinkhorn") {
            return args.refuse("moe_router_load_balancing_type");
        }
        let top_k = args.size("moe_router_topk")?.unwrap_or(2);
        let has_bias = args.is_set("moe_router_enable_expert_bias")?;
        let bias =
            (has_bias && !by_table).then(|| scope.tensor("router.expert_bias", &[experts])).transpose()?;
        let kept = args.size("moe_router_group_topk")?;
        let groups = args.size("moe_router_num_groups")?.zip(kept);
        let stated = args.text("moe_router_score_function")?.unwrap_or("softmax");
        if has_bias && stated == "softmax" {
            return Err(unfit(
                "moe_router_enable_expert_bias is on, and moe_router_score_function is softmax",
            ));
        }
        let (score, normalise) = match args.text("zoo_router_score_function")?.unwrap_or(stated) {
            "softmax" if bias.is_some() => (Score::Softmax, true),
            "sigmoid" => (Score::Sigmoid, top_k > 1),
            "sqrtsoftplus" => (Score::SqrtSoftplus, top_k > 1 || self.spec.compressed),
            "softmax" if args.is_set("moe_router_pre_softmax")? => (Score::Softmax, false),
            // A softmax over the chosen logits is the same as one over all, normalised. Only groups
            // would be ranked differently.
            "softmax" if groups.is_none_or(|(count, kept)| count == kept) => (Score::Softmax, true),
            _ => return args.refuse("moe_router_score_function"),
        };
        if args.get("moe_expert_capacity_factor").is_some() {
            let note = "the forward pass drops no tokens, whatever moe_expert_capacity_factor is";
            self.notes.borrow_mut().insert(note);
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
        router.checked().map_err(unfit)
    }
}
