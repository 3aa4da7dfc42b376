//! RoPE and sliding windows, as Megatron's arguments give them.

use serde_json::{Value, json};

use super::local_heads::rotaries_by_kind;
use super::{Reader, SUBJECT, unfit};
use crate::config::Settings;
use crate::error::{AddContext, Result};
use crate::model::blocks::query_scale::QueryScale;
use crate::model::blocks::rope::{Rotaries, Rotary, Scaling, yarn_gain};
use crate::model::hf::ConfigView;

pub fn head_size(args: &Settings) -> Result<usize> {
    Ok(args
        .size("kv_channels")?
        .unwrap_or(args.required_size("hidden_size")? / args.required_size("num_attention_heads")?))
}

/// The part of a head that latent attention rotates, which may be none.
pub fn rotated_size(args: &Settings) -> Result<usize> {
    const KEY: &str = "qk_pos_emb_head_dim";
    Ok(if args.whole(KEY)? == Some(0) { 0 } else { args.size(KEY)?.unwrap_or(64) })
}

pub fn rotaries(args: &Settings, config: &ConfigView) -> Result<Rotaries> {
    let latent = args.is_set("multi_latent_attention")?;
    let head = if latent { rotated_size(args)? } else { head_size(args)? };
    let mut size = (head as f64 * args.number("rotary_percent")?.unwrap_or(1.0).min(1.0)) as usize;
    if args.text("position_embedding_type")? == Some("none") && !latent {
        size = 0;
    } else if !latent && !args.is_set("use_rotary_position_embeddings")? {
        // Learned positions are refused later, once the keys have been looked at.
        let kinds = ["rope", "mrope", "yarn", "learned_absolute"];
        args.allow("position_embedding_type", &kinds.map(Value::from))?;
    }
    let from_config = args.is_set("zoo_rope_from_config")?;
    let scaling = if from_config { config.rope_scaling(false)? } else { scaling(args, latent)? };
    let full = Rotary::new(size, head, args.positive("rotary_base")?.unwrap_or(10_000.0), scaling)
        .context(SUBJECT)?;
    if from_config && config.has_local_rope() {
        return Ok(Rotaries { full, sliding: config.rotary(head, true)? });
    }
    rotaries_by_kind(args, full)
}

fn scaling(args: &Settings, latent: bool) -> Result<Scaling> {
    args.allow("rope_type", &[json!("rope"), json!("yarn")])?;
    let is_yarn = match latent {
        true => args.text("rope_type")? != Some("rope"),
        false => args.text("position_embedding_type")? == Some("yarn"),
    };
    if is_yarn {
        return yarn(args);
    }
    let interpolation = args.positive("rotary_seq_len_interpolation_factor")?;
    if !args.is_set("use_rope_scaling")? {
        return Ok(interpolation.map_or(Scaling::None, |factor| Scaling::Linear { factor }));
    }
    args.allow("rotary_seq_len_interpolation_factor", &[json!(1)])?;
    let factor = args.positive("rope_scaling_factor")?.unwrap_or(8.0);
    // Megatron has no arguments for the other three.
    Ok(Scaling::Llama3 { factor, low: 1.0, high: 4.0, original: 8192.0 })
}

fn yarn(args: &Settings) -> Result<Scaling> {
    let or = |key, usual| args.positive(key).map(|value| value.unwrap_or(usual));
    let factor = or("yarn_rotary_scaling_factor|rotary_scaling_factor", 1.0)?;
    let gain = |key, usual| args.number(key).map(|strength| yarn_gain(factor, strength.unwrap_or(usual)));
    let truncate = args.flag("yarn_correction_range_round_to_int")?;
    Ok(Scaling::Yarn {
        factor,
        original: or("yarn_original_max_position_embeddings|original_max_position_embeddings", 4096.0)?,
        fast: or("yarn_beta_fast|beta_fast", 32.0)?,
        slow: or("yarn_beta_slow|beta_slow", 1.0)?,
        truncate: truncate.unwrap_or(!args.is_set("no_yarn_correction_range_round_to_int")?),
        gain: gain("yarn_mscale|mscale", 1.0)? / gain("yarn_mscale_all_dim|mscale_all_dim", 0.0)?,
    })
}

/// What an argument that is a list of the layers, or a period, says of one layer.
pub(super) enum Mark {
    Listed(bool),
    Periodic { first: bool, last: bool },
}

impl Reader<'_> {
    pub(super) fn mark(&self, key: &'static str, layer: usize) -> Result<Option<Mark>> {
        if layer >= self.layers {
            return Ok(None);
        }
        if let Some(Value::Array(listed)) = self.args.get(key)
            && listed.len() != self.layers
        {
            return Err(unfit(format!(
                "{key} lists {} layers, and num_layers is {}",
                listed.len(),
                self.layers
            )));
        }
        self.args.read(key, "a period or a list of the layers", |value| match value {
            Value::Array(layers) => Some(Mark::Listed(layers[layer].as_u64()? != 0)),
            period => {
                let period = usize::try_from(period.as_u64()?).ok()?;
                let (first, last) = (layer.is_multiple_of(period), (layer + 1).is_multiple_of(period));
                Some(Mark::Periodic { first, last })
            }
        })
    }

    /// How many tokens a layer sees, if it has a sliding window.
    pub(super) fn window(&self, layer: usize) -> Result<Option<usize>> {
        if let Some(depth) = layer.checked_sub(self.layers) {
            return Ok(self.args.whole_at("zoo_dense_mtp_windows", depth)?.filter(|size| *size > 0));
        }
        // A pair, or its spelling on the command line.
        let earlier = |value: &Value| {
            let spelled =
                value.as_str().and_then(|text| serde_json::from_str::<Value>(&format!("[{text}]")).ok());
            match spelled.as_ref().unwrap_or(value).as_array()?.as_slice() {
                [before, after] if after.as_i64()? <= 0 => before.as_i64(),
                _ => None,
            }
        };
        let Some(earlier) = self.args.read("window_size", "the tokens before, and 0", earlier)? else {
            return Ok(None);
        };
        let mark = self.mark("window_attn_skip_freq", layer)?;
        let sliding = !matches!(mark, Some(Mark::Listed(false) | Mark::Periodic { last: true, .. }));
        // -1 stands for no limit.
        Ok(usize::try_from(earlier).ok().filter(|_| sliding).map(|earlier| earlier + 1))
    }

    /// Megatron has no arguments for it: a trainer's own attention reads config.json.
    pub(super) fn query_scale(&self) -> Result<Option<QueryScale>> {
        QueryScale::of_flags(self.args)
    }

    pub(super) fn rotary(&self, layer: usize, window: Option<usize>) -> Result<Rotary> {
        let rotary = self.rotaries.for_window(window);
        if let Some(Mark::Listed(true) | Mark::Periodic { last: true, .. }) =
            self.mark("no_rope_freq", layer)?
        {
            return Ok(rotary.still());
        }
        Ok(rotary.placed(0, self.args.is_set("rotary_interleaved")?))
    }
}
