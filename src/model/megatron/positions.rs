//! RoPE and sliding windows, as Megatron's arguments give them.

use serde_json::{Value, json};

use super::{Reader, SUBJECT, marks};
use crate::error::{Context, Result};
use crate::model::hf::Config;
use crate::model::rope::{Rotary, Scaling, yarn_gain};
use crate::model::settings::Settings;

pub fn head_size(args: &Settings) -> Result<usize> {
    Ok(args.size("kv_channels")?.unwrap_or(args.need("hidden_size")? / args.need("num_attention_heads")?))
}

/// The rotations of layers without a window and with one. `flags` are the mapping's alone.
pub fn rotaries(
    args: &Settings,
    flags: &Settings,
    config: &Config,
    notes: &mut Vec<String>,
) -> Result<[Rotary; 2]> {
    let latent = args.is_set("multi_latent_attention")?;
    let head = if latent { args.size("qk_pos_emb_head_dim")?.unwrap_or(64) } else { head_size(args)? };
    let mut size = (head as f64 * args.number("rotary_percent")?.unwrap_or(1.0).min(1.0)) as usize;
    if args.text("position_embedding_type")? == Some("none") && !latent {
        size = 0;
    } else if !latent && !args.is_set("use_rotary_position_embeddings")? {
        args.allow("position_embedding_type", &[json!("rope"), json!("mrope"), json!("yarn")])?;
    }
    let configured = config.rope_scaling(false)?;
    let mut scaling = stated_scaling(args, &configured)?;
    // Where even the mapping has no flag for the config's scaling, Megatron has no argument for it.
    if scaling == Scaling::None
        && configured != Scaling::None
        && stated_scaling(flags, &configured)? == Scaling::None
    {
        notes.push(format!(
            "no Megatron argument gives config.json's RoPE scaling ({}); the forward pass applies it, \
             but a training run must be given it in some other way",
            configured.name()
        ));
        scaling = configured;
    } else if let Scaling::Llama3 { low, high, original, .. } = scaling
        && [low, high, original] != [1.0, 4.0, 8192.0]
    {
        notes.push("the forward pass takes Llama 3's RoPE bands from config.json; Megatron fixes them at 1, 4 and 8192".into());
    }
    let full = Rotary::new(size, head, args.positive("rotary_base")?.unwrap_or(10_000.0), scaling)
        .context(SUBJECT)?;
    let sliding = if config.has_local_rope() { config.rotary(head, true)? } else { full.clone() };
    Ok([full, sliding])
}

/// The scaling that the arguments ask for. Details that they lack are those of the `configured` one.
fn stated_scaling(args: &Settings, configured: &Scaling) -> Result<Scaling> {
    let latent = args.is_set("multi_latent_attention")?;
    args.allow("rope_type", &[json!("rope"), json!("yarn")])?;
    if args.text("position_embedding_type")? == Some("yarn")
        || (latent && args.text("rope_type")? != Some("rope"))
    {
        let (original, fast, slow, truncate) = match *configured {
            Scaling::Yarn { original, fast, slow, truncate, .. } => (original, fast, slow, truncate),
            _ => (4096.0, 32.0, 1.0, true),
        };
        let factor = args.positive("yarn_rotary_scaling_factor|rotary_scaling_factor")?.unwrap_or(1.0);
        let gain = |key, usual| args.number(key).map(|strength| yarn_gain(factor, strength.unwrap_or(usual)));
        let yarn = Scaling::Yarn {
            factor,
            original: args
                .positive("yarn_original_max_position_embeddings|original_max_position_embeddings")?
                .unwrap_or(original),
            fast: args.positive("yarn_beta_fast|beta_fast")?.unwrap_or(fast),
            slow: args.positive("yarn_beta_slow|beta_slow")?.unwrap_or(slow),
            truncate: args.flag("yarn_correction_range_round_to_int")?.unwrap_or(truncate),
            gain: gain("yarn_mscale|mscale", 1.0)? / gain("yarn_mscale_all_dim|mscale_all_dim", 0.0)?,
        };
        return Ok(if factor == 1.0 { Scaling::None } else { yarn });
    }
    let interpolation = args.positive("rotary_seq_len_interpolation_factor")?;
    if !args.is_set("use_rope_scaling")? {
        return Ok(interpolation.map_or(Scaling::None, |factor| Scaling::Linear { factor }));
    }
    args.allow("rotary_seq_len_interpolation_factor", &[json!(1)])?;
    let factor = args.positive("rope_scaling_factor")?.unwrap_or(8.0);
    Ok(match *configured {
        Scaling::Llama3 { low, high, original, .. } => Scaling::Llama3 { factor, low, high, original },
        _ => Scaling::Llama3 { factor, low: 1.0, high: 4.0, original: 8192.0 },
    })
}

impl Reader<'_> {
    pub(super) fn window(&self, layer: usize) -> Result<Option<usize>> {
        let earlier = |value: &Value| match value.as_array()?.as_slice() {
            [before, after] if after.as_i64()? <= 0 => before.as_i64(),
            _ => None,
        };
        let Some(earlier) = self.args.read("window_size", "the tokens before, and 0", earlier)? else {
            return if self.config.has_local_rope() { self.config.window(layer) } else { Ok(None) };
        };
        let sliding = marks(&self.args, "window_attn_skip_freq", layer)?.unwrap_or(true);
        Ok(usize::try_from(earlier).ok().filter(|_| sliding).map(|earlier| earlier + 1))
    }

    pub(super) fn rotary(&self, layer: usize, window: Option<usize>) -> Result<Rotary> {
        const KEY: &str = "no_rope_freq";
        // A list marks the layers without RoPE; a period leaves out every n-th.
        let listed = self.args.get(KEY).is_some_and(Value::is_array);
        let rotary = &self.rotaries[usize::from(window.is_some())];
        if marks(&self.args, KEY, layer)? == Some(listed) {
            return Ok(rotary.still());
        }
        Ok(rotary.placed(0, self.args.is_set("rotary_interleaved")?))
    }
}
