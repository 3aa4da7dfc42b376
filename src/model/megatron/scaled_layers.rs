//! [Scaled layers](crate::model::layer::scaled_layers), as Megatron-Bridge builds them.
//!
//! It has two kinds. Those with experts are made of Transformer Engine's modules, and the dense ones of
//! Megatron's own. Both store attention under one name for layers with a window, and another for the rest.

use super::{Reader, unfit};
use crate::checkpoint::Tensors;
use crate::device::{Activation, Norm};
use crate::error::{AddContext, Error, Result};
use crate::model::blocks::GroupedAttention;
use crate::model::blocks::keys_values::Values;
use crate::model::blocks::layer_inputs::LayerInputs;
use crate::model::layer::scaled_layers::{mlp_beside_experts, share_keys};
use crate::model::layer::{Block, Layer, Sublayer};
use crate::model::weights::Scope;

/// Only a model of such layers has this argument.
pub const GLOBAL_HEAD_SIZE: &str = "zoo_global_kv_channels";
/// Attention's names in `torch_dist`, without a window and with one.
const ATTENTION: [&str; 2] = ["self_attention_global", "self_attention_sliding"];
/// The dense layers' norm of values has no argument.
const VALUE_EPSILON: f32 = 1e-6;

/// Whether a key is that of one kind of attention, and so, if stacked, not of all layers.
pub fn is_of_one_kind(key: &str) -> bool {
    ATTENTION.iter().any(|name| key.contains(name))
}

/// Tells, among these tensors, the modules of scaled layers that are plain PyTorch and have no `_extra_state`.
pub fn plain_modules(tensors: &Tensors) -> impl Fn(&str) -> bool {
    let has = |end: &str| tensors.keys().any(|key| key.ends_with(end));
    let ends: &[&str] = match (has(".layer_scalar"), has(".router.per_expert_scale")) {
        (false, _) => &[],
        (true, true) => &["post_ffn_layernorm", "post_moe_layernorm", "shared_expert_layernorm"],
        (true, false) => &["norm", "per_layer_embedding", "per_layer_input_gate", "per_layer_projection"],
    };
    move |module| ends.iter().any(|end| module.ends_with(end)) && !module.ends_with("final_layernorm")
}

impl Reader<'_> {
    /// The tensors, with the stacks of one kind of attention as keys for each layer of that kind.
    pub(super) fn unstack_attention(&self, tensors: &Tensors) -> Result<Tensors> {
        let mut all = tensors.clone();
        for (name, sliding) in ATTENTION.into_iter().zip([false, true]) {
            let stacked = format!("layers.{name}.");
            for (key, stack) in tensors.iter().filter(|(key, _)| key.contains(&stacked)) {
                let windows = (0..self.layers).map(|layer| self.window(layer)).collect::<Result<Vec<_>>>()?;
                let layers =
                    Vec::from_iter((0..self.layers).filter(|&layer| windows[layer].is_some() == sliding));
                if stack.shape().first() != Some(&layers.len()) {
                    let count = layers.len();
                    return Err(Error::damaged(format!(
                        "{key} is {stack:?}, but {count} layers are of its kind"
                    )));
                }
                all.remove(key);
                for (place, layer) in layers.into_iter().enumerate() {
                    all.insert(
                        key.replace(&stacked, &format!("layers.{layer}.{name}.")),
                        stack.select(0, place)?,
                    );
                }
            }
        }
        Ok(all)
    }

    pub(super) fn scaled_layers(&self, root: &Scope) -> Result<Vec<Layer>> {
        let experts = self.args.size("num_experts|num_moe_experts")?;
        // The layers with experts know neither of these.
        let of_dense = |key| Ok::<_, Error>(self.args.whole(key)?.filter(|_| experts.is_none()).unwrap_or(0));
        let shared = of_dense("zoo_kv_shared_layers")?;
        let inputs = (of_dense("zoo_layer_input_size")? > 0).then(|| self.layer_inputs(root)).transpose()?;
        let layer = |index: usize| {
            let scope = root.at(format_args!("decoder.layers.{index}"));
            let mut sublayers = Vec::from(match experts {
                Some(experts) => self.with_experts(&scope, index, experts)?,
                None => self.dense(&scope, index, self.layers - index <= shared)?,
            });
            sublayers.extend(inputs.as_ref().map(|inputs| inputs.sublayer(&scope, index)).transpose()?);
            let scale = scope.tensor("layer_scalar", &[1])?;
            self.check_keys(&scope)?;
            Ok(Layer { scale: Some(scale), ..Layer::new(sublayers) })
        };
        let mut layers = (0..self.layers).map(layer).collect::<Result<Vec<_>>>()?;
        share_keys(&mut layers, shared).map_err(unfit)?;
        Ok(layers)
    }

    fn layer_inputs(&self, root: &Scope) -> Result<LayerInputs> {
        let vocab = self
            .args
            .whole("zoo_layer_input_vocab_size")?
            .context("per-layer embeddings need a vocabulary")?;
        let sizes = [vocab, self.layers, self.args.required_size("zoo_layer_input_size")?, self.hidden];
        let names = ["per_layer_embedding", "per_layer_model_proj", "per_layer_proj_norm"];
        LayerInputs::read(root, names, sizes, Activation::GeluTanh, self.norms)
    }

    /// A layer's attention, and its scope. `epsilon` is that of the norm of its values.
    fn attention_of_kind<'w>(
        &self,
        layer: &Scope<'w>,
        index: usize,
        epsilon: f32,
    ) -> Result<(GroupedAttention, Scope<'w>)> {
        let (sliding, in_memory) = (self.window(index)?.is_some(), layer.at("self_attention"));
        let is_in_memory = self.source.per_rank || (!self.source.usual_names && in_memory.exists());
        let scope = if is_in_memory { in_memory } else { layer.at(ATTENTION[usize::from(sliding)]) };
        let mut block = self.grouped_attention(&scope, "linear_qkv", index)?;
        block.scale = self.args.positive("softmax_scale")?.unwrap_or(1.0) as f32;
        block.values = Values::Normalised(Norm::weightless(block.layout.value_size, epsilon)?);
        if !sliding && self.args.is_set("zoo_keys_as_values")? {
            block.layout.values.clone_from(&block.layout.keys);
        }
        Ok((block, scope))
    }

    fn between(&self, scope: &Scope, before: Option<&str>, block: Block, after: &str) -> Result<Sublayer> {
        let norm = |name| self.hidden_norm(scope, &[name]);
        Ok(Sublayer {
            connection: None,
            before: before.map(norm).transpose()?,
            block,
            after: Some(norm(after)?),
        })
    }

    fn dense(&self, layer: &Scope, index: usize, shares: bool) -> Result<[Sublayer; 2]> {
        let attention = Block::Grouped(self.attention_of_kind(layer, index, VALUE_EPSILON)?.0);
        let times = if shares && self.args.is_set("zoo_double_wide_mlp")? { 2 } else { 1 };
        let mlp = Block::Mlp(self.mlp(&layer.at("mlp"), times * self.dense_width()?)?);
        Ok([
            self.between(
                layer,
                Some("input_layernorm.weight"),
                attention,
                "post_self_attn_layernorm.weight",
            )?,
            self.between(layer, Some("pre_mlp_layernorm.weight"), mlp, "post_mlp_layernorm.weight")?,
        ])
    }

    fn with_experts(&self, layer: &Scope, index: usize, experts: usize) -> Result<[Sublayer; 2]> {
        let (attention, scope) = self.attention_of_kind(layer, index, self.norms.epsilon)?;
        let (before, after) = ("linear_qkv.layer_norm_weight", "linear_proj.post_layernorm.weight");
        let norm = |name| self.hidden_norm(layer, &[name]);
        let mut moe = self.moe(&layer.at("mlp"), experts, None)?;
        // This router normalises the weights that Megatron's gives it.
        (moe.router.normalise, moe.router.scale) = (true, 1.0);
        moe.expert_scales = Some(layer.tensor("mlp.router.per_expert_scale", &[experts])?);
        let mlp = moe.shared.take().filter(|_| moe.shared_gate.is_none());
        let mlp = mlp.ok_or_else(|| unfit("these layers need a shared expert without a gate"))?;
        let both = mlp_beside_experts(
            (
                mlp,
                [
                    norm("pre_shared_expert_layernorm.weight")?,
                    norm("mlp.post_shared_expert_layernorm.weight")?,
                ],
            ),
            (moe, [norm("pre_mlp_layernorm.weight")?, norm("mlp.post_moe_layernorm.weight")?]),
            norm("mlp.router.scale")?,
        )?;
        Ok([
            self.between(&scope, Some(before), Block::Grouped(attention), after)?,
            self.between(layer, None, both, "post_ffn_layernorm.weight")?,
        ])
    }
}
