//! What a model type's code in transformers fixes, and neither its config nor its tensors show.

use crate::error::Result;
use crate::model::settings::Settings;

#[derive(Clone, Copy, Default)]
pub struct Conventions {
    /// Whether these are the model type's own, rather than inferred.
    pub known: bool,
    pub zero_centred_norms: bool,
    pub interleaved_rope: bool,
    pub interleaved_indexer: bool,
    /// Embeddings are multiplied by the root of their width.
    pub scaled_embedding: bool,
    /// GPT-OSS's experts: clamped, offset, and with gate and up interleaved where they are fused.
    pub clamped_experts: bool,
    /// `norm_topk_prob` is false where the config has none.
    pub raw_router_weights: bool,
    /// `norm_topk_prob` is not read.
    pub always_normalised_router: bool,
    /// `yarn` is an old name of LongRoPE.
    pub yarn_is_long: bool,
    pub windows: Windows,
    /// Configs give a window's size even where there is none: only `use_sliding_window` turns it on.
    pub windows_are_opt_in: bool,
}

/// Which layers have the sliding window, unless `layer_types` says.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Windows {
    #[default]
    Never,
    /// Every layer, whatever `layer_types` says.
    Always,
    /// From `max_window_layers` on, or else from this layer.
    From(usize),
    /// Every other layer, until `max_window_layers`.
    Alternate,
    /// All but the last of every `sliding_window_pattern`, and with a RoPE base of their own.
    Local,
}

impl Conventions {
    /// For a model type that is not listed here, the mapping's Megatron `flags` say the same things.
    pub fn of(model_type: &str, flags: &Settings) -> Result<Self> {
        let usual = Self { known: true, ..Self::default() };
        let normalised = Self { always_normalised_router: true, ..usual };
        let opt_in = Self { windows_are_opt_in: true, ..usual };
        Ok(match model_type.trim_end_matches("_text") {
            "llama" | "qwen3_vl" | "glm4_moe" | "glm4_moe_lite" => usual,
            "deepseek_v3" | "deepseek_v32" | "kimi_k2" => usual,
            "glm_moe_dsa" => Self { interleaved_indexer: true, ..usual },
            "mistral" | "mixtral" => Self { windows: Windows::Always, ..normalised },
            "phi3" => Self { windows: Windows::Always, yarn_is_long: true, ..usual },
            "qwen2" | "qwen3" | "mimo" => Self { windows: Windows::From(28), ..opt_in },
            "qwen2_5_vl" => Self { windows: Windows::From(80), ..opt_in },
            "qwen2_moe" => Self { windows: Windows::Alternate, raw_router_weights: true, ..opt_in },
            "qwen3_moe" => Self { windows: Windows::Always, raw_router_weights: true, ..opt_in },
            "qwen3_vl_moe" | "minimax_m2" => normalised,
            "qwen3_next" => Self { zero_centred_norms: true, ..usual },
            "qwen3_5" | "qwen3_5_moe" => Self { zero_centred_norms: true, ..normalised },
            "glm4" | "ernie4_5" | "ernie4_5_moe" => Self { interleaved_rope: true, ..normalised },
            "gpt_oss" => Self { windows: Windows::Alternate, clamped_experts: true, ..normalised },
            "gemma3" => {
                Self { windows: Windows::Local, zero_centred_norms: true, scaled_embedding: true, ..usual }
            }
            _ => Self::from_flags(flags)?,
        })
    }

    fn from_flags(flags: &Settings) -> Result<Self> {
        Ok(Self {
            zero_centred_norms: flags.is_set("layernorm_zero_centered_gamma|apply_layernorm_1p")?,
            interleaved_rope: flags.is_set("rotary_interleaved")?,
            interleaved_indexer: flags.is_set("dsa_indexer_rope_interleaved")?,
            clamped_experts: flags.is_set("quick_geglu")?,
            raw_router_weights: flags.is_set("moe_router_pre_softmax")?
                && flags.text("moe_router_score_function")? != Some("sigmoid"),
            scaled_embedding: flags.is_set("zoo_scale_embedding")?,
            windows: match flags.get("window_size") {
                None => Windows::Never,
                Some(_) if flags.is_set("zoo_post_layernorms")? => Windows::Local,
                Some(_) => Windows::From(0),
            },
            ..Self::default()
        })
    }
}
