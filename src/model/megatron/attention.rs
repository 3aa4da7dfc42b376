//! The attention blocks of Megatron checkpoints: Megatron-Core's own, and slime's.

use serde_json::json;

use super::positions::head_size;
use super::{Reader, SUBJECT};
use crate::device::{DeltaRule, HeadLayout};
use crate::error::{Result, ensure};
use crate::model::blocks::{
    DeltaNet, GroupedAttention, Indexer, Keys, LatentAttention, LatentSizes, Mixer, Projection, stack_rows,
    starts,
};
use crate::model::epsilon::FIXED_EPSILON;
use crate::model::hf;
use crate::model::rope::yarn_gain;
use crate::model::weights::Scope;
use crate::tensor::{DType, Tensor};

impl Reader<'_> {
    pub(super) fn mixer(&self, scope: &Scope, index: usize) -> Result<Mixer> {
        Ok(if let Some(slime) = scope.any(&["linear_attn"]) {
            Mixer::Delta(hf::delta_net(&slime, &self.config, self.hidden)?)
        } else if scope.has("A_log") {
            Mixer::Delta(self.delta_net(scope)?)
        } else if self.args.is_set("multi_latent_attention")? {
            Mixer::Latent(self.latent_attention(scope)?)
        } else {
            Mixer::Grouped(self.grouped_attention(scope, index)?)
        })
    }

    fn grouped_attention(&self, scope: &Scope, index: usize) -> Result<GroupedAttention> {
        let (args, size) = (&self.args, head_size(&self.args)?);
        let heads = args.need("num_attention_heads")?;
        let grouped = args.flag("group_query_attention")? != Some(false);
        let groups = args.size("num_query_groups")?.filter(|_| grouped).unwrap_or(heads);
        ensure!(heads.is_multiple_of(groups), "{SUBJECT}: {heads} heads do not form {groups} query groups");
        let (share, gated) =
            (heads / groups, args.is_set("attention_output_gate")? || args.is_set("use_gated_attention")?);

        // Each group holds its queries, their gates, its key and its value.
        let group = (share * (1 + usize::from(gated)) + 2) * size;
        let module = if scope.has("linear_qgkv.weight") { "linear_qgkv" } else { "linear_qkv" };
        let qkv = scope.linear(module, groups * group, self.hidden)?;
        let per_query =
            |first| (0..groups).flat_map(|index| starts(index * group + first, share, size)).collect();
        let names = [
            scope.either(&["q_layernorm.weight", "q_norm.weight"]),
            scope.either(&["k_layernorm.weight", "k_norm.weight"]),
        ];
        let norms = scope.head_norms(names, [heads, groups, size], self.norms)?;
        let layout = HeadLayout {
            queries: per_query(0),
            keys: starts(group - 2 * size, groups, group),
            values: starts(group - size, groups, group),
            key_size: size,
            value_size: size,
            norms: norms.each_head,
        };
        let sinks = match args.text("softmax_type")? {
            Some("learnable") => Some(scope.tensor("core_attention.softmax_offset", &[heads])?),
            Some("off-by-one") => Some(Tensor::zeros(DType::F32, vec![heads])),
            Some("vanilla") | None => None,
            Some(_) => return args.refuse("softmax_type"),
        };
        let usual_scale = args.positive("zoo_query_pre_attn_scalar")?.unwrap_or(size as f64).powf(-0.5);
        let window = self.window(index)?;
        Ok(GroupedAttention {
            qkv,
            layout,
            wide_norms: norms.across_heads,
            gates: gated.then(|| per_query(share * size)),
            rotary: self.rotary(index, window)?,
            scale: args.positive("softmax_scale")?.unwrap_or(usual_scale) as f32,
            window,
            sinks,
            output: scope.linear("linear_proj", self.hidden, heads * size)?,
        })
    }

    fn latent_attention(&self, scope: &Scope) -> Result<LatentAttention> {
        let (args, hidden) = (&self.args, self.hidden);
        args.allow("rotary_interleaved", &[json!(false)])?;
        args.allow("window_size", &[])?;
        args.allow("softmax_type", &[json!("vanilla")])?;
        let sizes = LatentSizes {
            heads: args.need("num_attention_heads")?,
            latent: args.size("kv_lora_rank")?.unwrap_or(32),
            plain: args.size("qk_head_dim")?.unwrap_or(128),
            rotated: args.size("qk_pos_emb_head_dim")?.unwrap_or(64),
            value: args.size("v_head_dim")?.unwrap_or(128),
        };
        let LatentSizes { heads, latent, plain, rotated, value } = sizes;
        let rank = args.size("q_lora_rank")?;
        let norm = |names: &[&str], size| scope.norm(scope.either(names), size, self.norms);
        let query_norm = |rank| norm(&["linear_q_up_proj.layer_norm_weight", "q_layernorm.weight"], rank);
        let query = if rank.is_some() { "linear_q_up_proj" } else { "linear_q_proj" };
        let factor = args.positive("rotary_scaling_factor")?.unwrap_or(1.0);
        let gain = yarn_gain(factor, args.number("mscale_all_dim")?.unwrap_or(0.0)).powi(2);
        Ok(LatentAttention {
            sizes,
            query_down: rank.map(|rank| scope.linear("linear_q_down_proj", rank, hidden)).transpose()?,
            query_norm: rank.map(query_norm).transpose()?,
            query: scope.linear(query, heads * (plain + rotated), rank.unwrap_or(hidden))?,
            kv_down: scope.linear("linear_kv_down_proj", latent + rotated, hidden)?,
            kv_norm: norm(&["linear_kv_up_proj.layer_norm_weight", "kv_layernorm.weight"], latent)?,
            kv_up: scope.linear("linear_kv_up_proj", heads * (plain + value), latent)?,
            rotary: self.rotaries.full.placed(plain, true),
            scale: (gain / ((plain + rotated) as f64).sqrt()) as f32,
            keys: self.keys(scope, rank.unwrap_or(hidden), rotated)?,
            output: scope.linear("linear_proj", hidden, heads * value)?,
        })
    }

    fn keys(&self, attention: &Scope, query_inputs: usize, rotated: usize) -> Result<Keys> {
        let indexer = if attention.has("wq_b.weight") {
            self.slime_indexer(attention, query_inputs, rotated)?
        } else if let Some(scope) = attention.any(&["core_attention.indexer"]) {
            self.native_indexer(&scope, query_inputs, rotated)?
        } else {
            let topk = self.args.get("dsa_indexer_topk").or(self.config.settings.get("index_topk"));
            return Ok(if topk.is_some() { Keys::ChosenEarlier } else { Keys::All });
        };
        self.args.allow("dsa_indexer_scoring_relu", &[json!(true)])?;
        Ok(Keys::Chosen(indexer))
    }

    /// Versions that lack one of the arguments follow config.json.
    fn native_indexer(&self, scope: &Scope, query_inputs: usize, rotated: usize) -> Result<Indexer> {
        let (args, config) = (&self.args, &self.config.settings);
        let size_of = |argument, setting| args.size(argument)?.map_or_else(|| config.need(setting), Ok);
        let heads = size_of("dsa_indexer_n_heads", "index_n_heads")?;
        let size = size_of("dsa_indexer_head_dim", "index_head_dim")?;
        ensure!(rotated <= size, "{SUBJECT}: the indexer's heads are smaller than their rotated part");
        let epsilon = args.number("dsa_indexer_k_norm_epsilon")?.map_or(self.norms.epsilon, |own| own as f32);
        let interleaved = args.flag("dsa_indexer_rope_interleaved")?;
        Ok(Indexer {
            query: scope.linear("linear_wq_b", heads * size, query_inputs)?,
            key: scope.linear("linear_wk", size, self.hidden)?,
            key_norm: scope.layer_norm("k_norm", size, epsilon)?,
            weights: scope.linear("linear_weights_proj", heads, self.hidden)?,
            rotary: self.rotaries.full.placed(0, interleaved.unwrap_or(self.config.interleaves_indexer()?)),
            keep: size_of("dsa_indexer_topk", "index_topk")?,
        })
    }

    /// It has no arguments, and keeps the rotated part of a head last.
    fn slime_indexer(&self, scope: &Scope, query_inputs: usize, rotated: usize) -> Result<Indexer> {
        let config = &self.config.settings;
        let (heads, size) = (config.need("index_n_heads")?, config.need("index_head_dim")?);
        ensure!(rotated <= size, "config.json: index_head_dim is below the rotated part of a head");
        Ok(Indexer {
            query: scope.linear("wq_b", heads * size, query_inputs)?,
            key: scope.linear("wk", size, self.hidden)?,
            key_norm: scope.layer_norm("k_norm", size, FIXED_EPSILON)?,
            weights: scope.linear("weights_proj", heads, self.hidden)?,
            rotary: self.rotaries.full.placed(size - rotated, self.config.interleaves_indexer()?),
            keep: config.need("index_topk")?,
        })
    }

    fn delta_net(&self, scope: &Scope) -> Result<DeltaNet> {
        let size = |key, usual| self.args.size(key).map(|size| size.unwrap_or(usual));
        let (key_heads, key_size) = (size("linear_num_key_heads", 16)?, size("linear_key_head_dim", 128)?);
        let (value_heads, value_size) =
            (size("linear_num_value_heads", 32)?, size("linear_value_head_dim", 128)?);
        ensure!(
            value_heads.is_multiple_of(key_heads),
            "{SUBJECT}: {value_heads} value heads cannot share {key_heads} key heads"
        );
        let (keys, values, width) =
            (key_heads * key_size, value_heads * value_size, size("linear_conv_kernel_dim", 4)?);
        let parts = [
            ("query", keys),
            ("key", keys),
            ("value", values),
            ("z", values),
            ("beta", value_heads),
            ("alpha", value_heads),
        ];
        let joined = |name: &str, parts: &[(&str, usize)], columns| {
            let part = |&(part, rows): &(&str, usize)| scope.at(name).tensor(part, &[rows, columns]);
            stack_rows(parts.iter().map(part).collect::<Result<_>>()?)
        };
        let (mixed, input) = (2 * keys + values, joined("in_proj.weight", &parts, self.hidden)?);
        let (a_log, dt_bias) =
            (scope.tensor("A_log", &[value_heads])?, scope.tensor("dt_bias", &[value_heads])?);
        Ok(DeltaNet {
            input: Projection::new(scope.name("in_proj.weight"), input, None),
            qkv: starts(0, mixed, 1),
            gate: starts(mixed, values, 1),
            rates: starts(mixed + values, 2 * value_heads, 1),
            taps: joined("conv1d.weight", &parts[..3], width)?,
            rule: DeltaRule { key_heads, value_heads, key_size, value_size, a_log, dt_bias },
            norm: scope.norm("out_norm.weight", value_size, self.norms)?,
            output: scope.linear("out_proj", self.hidden, values)?,
        })
    }
}
