//! RoPE and sliding windows, as config.json gives them.

use serde_json::Value;

use super::Config;
use super::conventions::Windows;
use crate::config::Object;
use crate::error::{Context, Result};
use crate::model::rope::{Rotary, Scaling, yarn_gain};
use crate::model::settings::Settings;

const SUBJECT: &str = "config.json: rope_parameters";
const LAYER_TYPES: [&str; 7] = [
    "full_attention",
    "sliding_attention",
    "linear_attention",
    "deepseek_sparse_attention",
    "attention",
    "mamba",
    "conv",
];

impl<'a> Config<'a> {
    /// The RoPE settings of the layers with a window, or of those without.
    fn rope(&self, sliding: bool) -> Settings<'a> {
        let all = self.settings.get("rope_parameters").and_then(Value::as_object);
        let kind = if sliding { "sliding_attention" } else { "full_attention" };
        let own = all.and_then(|all| all.get(kind)?.as_object());
        let apart = sliding && self.conventions.windows == Windows::Local;
        Settings::new(SUBJECT, own.into_iter().chain(all.filter(|_| !apart)).collect::<Vec<&Object>>())
    }

    fn rope_base(&self, sliding: bool) -> Result<f64> {
        let local = self.settings.positive("rope_local_base_freq")?.filter(|_| sliding);
        Ok(self.rope(sliding).positive("rope_theta")?.or(local).unwrap_or(10_000.0))
    }

    /// The rotation of heads of this size, with pairs that are halves apart.
    pub fn rotary(&self, head_size: usize, sliding: bool) -> Result<Rotary> {
        let size = match self.rope(sliding).number("partial_rotary_factor")? {
            Some(share) => (head_size as f64 * share) as usize,
            None => self.settings.whole("rotary_dim")?.unwrap_or(head_size),
        };
        Rotary::new(size, head_size, self.rope_base(sliding)?, self.rope_scaling(sliding)?)
            .context("config.json")
    }

    pub fn rope_scaling(&self, sliding: bool) -> Result<Scaling> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let (top, rope) = (&self.settings, self.rope(sliding));
        let longest = || top.required("max_position_embeddings", Settings::positive);
        let original = || top.positive(ORIGINAL)?.or(rope.positive(ORIGINAL)?).map_or_else(longest, Ok);
        let factor =
            || rope.positive("factor")?.map_or_else(|| -> Result<f64> { Ok(longest()? / original()?) }, Ok);
        let need = |key| rope.required(key, Settings::positive);
        let nonzero = |key| rope.number(key).map(|value| value.filter(|value| *value != 0.0));
        let factors = |key| {
            let read = |value: &Value| {
                value.as_array()?.iter().map(|each| each.as_f64().filter(|x| *x > 0.0)).collect()
            };
            rope.read(key, "a list of numbers above 0", read).map(Option::unwrap_or_default)
        };
        Ok(match rope.text("rope_type|type")?.unwrap_or("default") {
            // On text, the three positions of M-RoPE are one.
            "default" | "mrope" => Scaling::None,
            "linear" => Scaling::Linear { factor: need("factor")? },
            "dynamic" => Scaling::Dynamic { factor: need("factor")?, original: longest()? },
            "llama3" => Scaling::Llama3 {
                factor: need("factor")?,
                low: need("low_freq_factor")?,
                high: need("high_freq_factor")?,
                original: original()?,
            },
            "yarn" if !self.conventions.yarn_is_long => {
                let factor = factor()?;
                let gain = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
                    (Some(rotated), Some(all)) => yarn_gain(factor, rotated) / yarn_gain(factor, all),
                    _ => yarn_gain(factor, 1.0),
                };
                Scaling::Yarn {
                    factor,
                    original: original()?,
                    fast: nonzero("beta_fast")?.unwrap_or(32.0),
                    slow: nonzero("beta_slow")?.unwrap_or(1.0),
                    truncate: rope.flag("truncate")?.unwrap_or(true),
                    gain: rope.number("attention_factor")?.unwrap_or(gain),
                }
            }
            "longrope" | "su" | "yarn" => {
                let gain = (1.0 + factor()?.max(1.0).ln() / original()?.ln()).sqrt();
                Scaling::Long {
                    short: factors("short_factor")?,
                    long: factors("long_factor")?,
                    original: original()?,
                    gain: rope.number("attention_factor")?.unwrap_or(gain),
                }
            }
            _ => return rope.refuse("rope_type|type"),
        })
    }

    /// What YaRN multiplies the scores of latent attention by.
    pub(super) fn latent_gain(&self) -> Result<f64> {
        let rope = self.rope(false);
        if self.rope_scaling(false)? == Scaling::None {
            return Ok(1.0);
        }
        Ok(yarn_gain(rope.number("factor")?.unwrap_or(1.0), rope.number("mscale_all_dim")?.unwrap_or(0.0))
            .powi(2))
    }

    pub(super) fn window(&self, layer: usize) -> Result<Option<usize>> {
        let (settings, windows) = (&self.settings, self.conventions.windows);
        let kinds = settings.read("layer_types", "a list", Value::as_array)?;
        let kind = kinds
            .map(|kinds| kinds.get(layer).and_then(Value::as_str).filter(|kind| LAYER_TYPES.contains(kind)));
        if kind == Some(None) {
            return settings.refuse("layer_types");
        }
        // Qwen's configs give a size even where the window is off, which is their default.
        let switched = ["qwen", "mimo"].iter().any(|maker| self.model_type.starts_with(maker));
        let (size, border) = (settings.whole("sliding_window")?, settings.whole("max_window_layers")?);
        let sliding = match (windows, kind.flatten()) {
            _ if !settings.flag("use_sliding_window")?.unwrap_or(!switched) => false,
            (Windows::Always, _) => true,
            (Windows::Never, _) if self.conventions.known => false,
            (_, Some(kind)) => kind == "sliding_attention",
            (Windows::Never, None) => false,
            (Windows::Late, None) => layer >= border.unwrap_or(if switched { 28 } else { 0 }),
            (Windows::Alternate, None) => {
                layer.is_multiple_of(2) && border.is_none_or(|border| layer < border)
            }
            (Windows::Local, None) => {
                !(layer + 1).is_multiple_of(settings.size("sliding_window_pattern")?.unwrap_or(6))
            }
        };
        Ok(size.filter(|size| sliding && *size > 0))
    }
}
