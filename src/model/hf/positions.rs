//! RoPE and sliding windows, as config.json gives them.

use std::collections::BTreeSet;

use serde_json::Value;

use super::ConfigView;
use super::conventions::Windows;
use super::gated_attention::CHUNKED;
use crate::config::{Settings, as_flag};
use crate::error::{AddContext, Result};
use crate::model::blocks::query_scale::QueryScale;
use crate::model::blocks::rope::{Rotary, Scaling, yarn_gain};

const SUBJECT: &str = "config.json: rope_parameters";
/// The kinds of layers that the pass computes, in the spellings of all versions of transformers.
/// Apart from the window, the tensors tell them apart.
const LAYER_TYPES: [&str; 13] = [
    "full_attention",
    "attention",
    "sliding_attention",
    "linear_attention",
    "mamba",
    "conv",
    "indexed_attention",
    "deepseek_sparse_attention",
    "qwen_sparse_attention",
    "minimax_m3_sparse",
    "moe",
    "sparse",
    "dense",
];
/// Kinds in which a token sees other tokens than the pass would let it.
const FOREIGN_LAYER_TYPES: [&str; 7] = [
    "chunked_attention",
    "window_attention",
    "reference_sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
    "hybrid",
    "hybrid_sliding",
];

impl<'a> ConfigView<'a> {
    /// The RoPE settings of the layers with a window, or of those without.
    fn rope(&self, sliding: bool) -> Settings<'a> {
        let all = self.settings.get("rope_parameters").and_then(Value::as_object);
        let kind = if sliding { "sliding_attention" } else { "full_attention" };
        let own = all.and_then(|all| all.get(kind)?.as_object());
        let apart = (sliding && self.has_local_rope()) || (own.is_some() && self.conventions.scaled_layers);
        Settings::new(SUBJECT, own.into_iter().chain(all.filter(|_| !apart)))
    }

    fn rope_base(&self, sliding: bool) -> Result<f64> {
        let local = self.settings.positive("rope_local_base_freq")?.filter(|_| sliding);
        if sliding && self.conventions.windows == Windows::Inner {
            let keys = "rope_parameters.sliding_attention.rope_theta|swa_rope_theta|rope_local_base_freq";
            return self.settings.required(keys, Settings::positive);
        }
        Ok(self.rope(sliding).positive("rope_theta")?.or(local).unwrap_or(10_000.0))
    }

    /// The rotation of heads of this size, with pairs that are halves apart.
    pub fn rotary(&self, head_size: usize, sliding: bool) -> Result<Rotary> {
        let rope = self.rope(sliding);
        if rope.text("rope_type|type")? == Some("proportional") {
            let share = rope.number("partial_rotary_factor")?.unwrap_or(1.0);
            let factor = rope.positive("factor")?.unwrap_or(1.0);
            return Rotary::proportional(head_size, self.rope_base(sliding)?, share, factor)
                .context("config.json");
        }
        let size = match rope.number("partial_rotary_factor")? {
            _ if self.conventions.scaled_layers && self.rope_scaling(sliding)? == Scaling::None => head_size,
            Some(share) => (head_size as f64 * share) as usize,
            None => self.settings.whole("rotary_dim")?.unwrap_or(head_size),
        };
        Rotary::new(size, head_size, self.rope_base(sliding)?, self.rope_scaling(sliding)?)
            .context("config.json")
    }

    pub fn rope_scaling(&self, sliding: bool) -> Result<Scaling> {
        let rope = self.rope(sliding);
        let need = |key| rope.required(key, Settings::positive);
        Ok(match rope.text("rope_type|type")?.unwrap_or("default") {
            // On text, the three positions of M-RoPE are one.
            "default" | "mrope" => Scaling::None,
            "linear" => Scaling::Linear { factor: need("factor")? },
            "dynamic" => Scaling::Dynamic { factor: need("factor")?, original: self.context()? },
            "llama3" => Scaling::Llama3 {
                factor: need("factor")?,
                low: need("low_freq_factor")?,
                high: need("high_freq_factor")?,
                original: self.original_context(&rope)?,
            },
            "yarn" if !self.conventions.yarn_is_long => self.yarn(&rope)?,
            "longrope" | "su" | "yarn" => self.long_rope(&rope)?,
            _ => return rope.refuse("rope_type|type"),
        })
    }

    fn context(&self) -> Result<f64> {
        self.settings.required("max_position_embeddings", Settings::positive)
    }

    /// The context length before RoPE was stretched.
    fn original_context(&self, rope: &Settings) -> Result<f64> {
        const KEY: &str = "original_max_position_embeddings";
        self.settings.positive(KEY)?.or(rope.positive(KEY)?).map_or_else(|| self.context(), Ok)
    }

    fn stretch(&self, rope: &Settings) -> Result<f64> {
        match rope.positive("factor")? {
            Some(factor) => Ok(factor),
            None => Ok(self.context()? / self.original_context(rope)?),
        }
    }

    fn yarn(&self, rope: &Settings) -> Result<Scaling> {
        let nonzero = |key| rope.number(key).map(|value| value.filter(|value| *value != 0.0));
        let factor = self.stretch(rope)?;
        let gain = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(rotated), Some(all)) => yarn_gain(factor, rotated) / yarn_gain(factor, all),
            _ => yarn_gain(factor, 1.0),
        };
        Ok(Scaling::Yarn {
            factor,
            original: self.original_context(rope)?,
            fast: nonzero("beta_fast")?.unwrap_or(32.0),
            slow: nonzero("beta_slow")?.unwrap_or(1.0),
            truncate: rope.flag("truncate")?.unwrap_or(true),
            gain: rope.number("attention_factor")?.unwrap_or(gain),
        })
    }

    fn long_rope(&self, rope: &Settings) -> Result<Scaling> {
        let positives = |list: &Value| {
            list.as_array()?.iter().map(|each| each.as_f64().filter(|factor| *factor > 0.0)).collect()
        };
        let factors = |key| rope.read(key, "a list of numbers above 0", positives);
        let original = self.original_context(rope)?;
        let gain = (1.0 + self.stretch(rope)?.max(1.0).ln() / original.ln()).sqrt();
        Ok(Scaling::Long {
            short: factors("short_factor")?.unwrap_or_default(),
            long: factors("long_factor")?.unwrap_or_default(),
            original,
            gain: rope.number("attention_factor")?.unwrap_or(gain),
        })
    }

    pub(super) fn query_scale(&self) -> Result<Option<QueryScale>> {
        let Some(strength) = &self.conventions.query_scale_key else {
            return Ok(self.conventions.flagged_query_scale);
        };
        QueryScale::read(&self.rope(false), [strength, "original_max_position_embeddings"], 0)
    }

    /// What YaRN multiplies the scores of latent attention by.
    pub(super) fn latent_gain(&self) -> Result<f64> {
        let rope = self.rope(false);
        if self.rope_scaling(false)? == Scaling::None {
            return Ok(1.0);
        }
        let (factor, strength) = (rope.number("factor")?, rope.number("mscale_all_dim")?);
        Ok(yarn_gain(factor.unwrap_or(1.0), strength.unwrap_or(0.0)).powi(2))
    }

    /// The layer's entry in `layer_types`, if the config has that list.
    pub(super) fn layer_type(&self, layer: usize) -> Result<Option<&'a str>> {
        let Some(kinds) = self.settings.read("layer_types", "a list", Value::as_array)? else {
            return Ok(None);
        };
        match kinds.get(layer).and_then(Value::as_str) {
            Some(CHUNKED) if self.conventions.chunks => Ok(Some(CHUNKED)),
            Some(kind) if !FOREIGN_LAYER_TYPES.contains(&kind) => Ok(Some(kind)),
            _ => self.settings.refuse("layer_types"),
        }
    }

    /// The entries of `layer_types` that are new to zoo. The tensors choose the blocks of such layers.
    pub(super) fn new_layer_types(&self) -> BTreeSet<&'a str> {
        let kinds = self.settings.get("layer_types").and_then(Value::as_array).into_iter().flatten();
        // Compressed attention refuses any other kind than its own.
        let is_new =
            |kind: &&str| !LAYER_TYPES.contains(kind) && *kind != CHUNKED && !self.has_compressed_attention();
        kinds.filter_map(Value::as_str).filter(is_new).collect()
    }

    pub fn has_linear_attention(&self, layer: usize) -> Result<bool> {
        let interval = self.settings.size("full_attention_interval")?.unwrap_or(4);
        Ok(match self.layer_type(layer)? {
            Some(kind) => matches!(kind, "linear_attention" | "mamba" | "conv"),
            None => !(layer + 1).is_multiple_of(interval),
        })
    }

    /// Whether the config gives a layer RoPE, if it lists the layers or has an interval.
    fn is_listed_with_rope(&self, layer: usize) -> Result<Option<bool>> {
        // Despite its name, this has a 1 for each layer that has RoPE.
        let listed = |list: &Value| as_flag(list.as_array()?.get(layer)?);
        let is_empty = |list: &Value| list.as_array().is_some_and(Vec::is_empty);
        if self.settings.get("no_rope_layers").is_some_and(|list| !is_empty(list)) {
            return self.settings.read("no_rope_layers", "a list with 0 or 1 for each layer", listed);
        }
        Ok(self
            .settings
            .size("no_rope_layer_interval")?
            .map(|interval| !(layer + 1).is_multiple_of(interval)))
    }

    pub(super) fn has_rope(&self, layer: usize, window: Option<usize>) -> Result<bool> {
        let by_window =
            self.conventions.rope_only_with_window && self.settings.get("sliding_window").is_some();
        let usual = window.is_some() || !by_window;
        Ok(self.is_listed_with_rope(layer)?.unwrap_or(usual) && !self.conventions.no_rope)
    }

    /// The window of an MTP layer that does not take the last decoder layer's.
    pub(super) fn mtp_window(&self, depth: usize) -> Result<Option<usize>> {
        if let Some(size) = self.settings.whole_at("mtp_sliding_windows", depth)? {
            return Ok(Some(size).filter(|size| *size > 0));
        }
        let kind = |kinds: &'a Value| kinds.get(depth)?.as_str();
        match self.settings.read("mtp_layer_types", "a list with a name for each MTP layer", kind)? {
            Some("sliding_attention") => self.settings.size("sliding_window"),
            Some("full_attention") | None => Ok(None),
            Some(_) => self.settings.refuse("mtp_layer_types"),
        }
    }

    /// The one of the decoder's `layers` whose settings an MTP layer has.
    pub(super) fn layer_like_mtp(&self, layers: usize) -> Result<usize> {
        if self.conventions.windows != Windows::Inner {
            return Ok(layers - 1);
        }
        let windows = (0..layers).map(|layer| self.window(layer)).collect::<Result<Vec<_>>>()?;
        let first = windows.iter().position(Option::is_some);
        first.context("config.json: the MTP layers have the sliding window, and no layer of the decoder has")
    }

    /// The last layer is such a one.
    pub(super) fn is_fourth_from_last(&self, layer: usize) -> Result<bool> {
        Ok(self.settings.required_size("num_hidden_layers")?.saturating_sub(layer + 1).is_multiple_of(4))
    }

    /// How many tokens a layer sees, if it has a sliding window.
    pub(super) fn window(&self, layer: usize) -> Result<Option<usize>> {
        let (settings, conventions) = (&self.settings, &self.conventions);
        let (size, border) = (settings.whole("sliding_window")?, settings.whole("max_window_layers")?);
        let switched_on = match settings.flag("use_sliding_window")? {
            Some(on) if conventions.windows_are_opt_in || conventions.inferred => on,
            _ => !conventions.windows_are_opt_in,
        };
        let sliding = match (conventions.windows, self.layer_type(layer)?) {
            _ if !switched_on => false,
            _ if conventions.scaled_layers && Some(layer + 1) == settings.size("num_hidden_layers")? => false,
            (Windows::Always, _) | (Windows::Listed, None) => true,
            (Windows::Never, _) if !conventions.inferred => false,
            (_, Some(kind)) => kind == "sliding_attention",
            (Windows::Never, None) => false,
            (Windows::Inner, None) => {
                match settings.read("hybrid_layer_pattern", "a list", Value::as_array)? {
                    Some(kinds) => kinds
                        .get(layer)
                        .map_or_else(|| settings.refuse("hybrid_layer_pattern"), |kind| Ok(kind == 1))?,
                    None => layer > 0 && !(layer + 1).is_multiple_of(6),
                }
            }
            (Windows::Late, None) => layer >= border.unwrap_or(0),
            (Windows::Alternate, None) => {
                layer.is_multiple_of(2) && border.is_none_or(|border| layer < border)
            }
            (Windows::FromLast, None) => !self.is_fourth_from_last(layer)?,
            (Windows::WithoutRope, None) => {
                settings.is_set("use_sliding_window")? && self.is_listed_with_rope(layer)? == Some(false)
            }
            (Windows::Periodic, None) if size.is_none() => false,
            (Windows::Periodic | Windows::Local, None) => {
                !(layer + 1).is_multiple_of(settings.size("sliding_window_pattern")?.unwrap_or(6))
            }
        };
        let window = size.filter(|size| sliding && *size > 0);
        // Engines read this list where a config has it, and transformers does not.
        if settings.whole_at("sliding_windows", layer)?.is_some_and(|own| own != window.unwrap_or(0)) {
            return settings.refuse("sliding_windows");
        }
        Ok(window)
    }
}
