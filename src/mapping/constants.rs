//! The top-level values of a mapping that zoo itself reads, such as `let has_vision = true`.

use serde_json::Value as Json;

use super::eval::Evaluator;
use super::family::Family;
use super::setting::Setting;
use super::syntax::DefinitionKind;
use super::terms::{Framework, Section};
use crate::checkpoint::MAX_RANKS;
use crate::config::{Config, Object};
use crate::error::{Result, bail};

/// The values that zoo itself reads, where a mapping defines them.
const READ_BY_ZOO: &[&str] = &[
    "per_layer_keys",
    "preferred_form",
    "mtp_key",
    "has_mtp",
    "leaves_out_mtp",
    "has_vision",
    "main_tower",
    "default_etp",
    "fleet",
    "loads_mxfp4",
    "loads_split_experts",
    "loads_stacked_fp8",
    "draft_class",
    "checked_against",
    KNOWN_BY,
    MARKERS,
    "loaders.fused_modules",
    "loaders.sent_together",
    "loaders.kv_modules",
    "loaders.expert_modules",
    "loaders.loaded_prefixes",
    "loaders.engine_names",
    "loaders.expert_probes",
    "loaders.scalar_scales",
    "loaders.unlisted_modules",
    "loaders.block_scale",
    "loaders.expert_dtype_key",
    "loaders.skipped_modules",
    "loaders.mxfp4_skipped_modules",
    "bridge.config_class",
    "bridge.builder_class",
    "bridge.transformer_class",
    "bridge.vision_class",
    "bridge.text_class",
    "bridge.audio_class",
    "bridge.parts_in_transformer",
    "bridge.tokens_in_transformer",
    "bridge.thinker_class",
    "bridge.whole_class",
    "bridge.layer_spec",
    "bridge.block_spec",
    "bridge.stack_spec",
    "bridge.mtp_spec_transform",
    "bridge.leaves_out_mtp",
];
/// Those of `heads.zoo`.
const OF_HEADS: [&str; 9] = [
    "own_heads",
    "classes.sequence",
    "classes.token",
    "classes.generative",
    "classes.custom",
    "classes.backbone",
    "backbone_prefix",
    "classifier_module",
    "token_classifier_has_bias",
];
/// `let run_config.rope_type = "yarn"` sets that field of the model in Megatron-Bridge's `run_config.yaml`.
const RUN_CONFIG: &str = "run_config.";
/// `let text_model.model_type = "…"` sets that key in the config of the language model, taken by itself.
const TEXT_MODEL: &str = "text_model.";
/// These stand in for the config that a single file lacks.
pub(super) const KNOWN_BY: &str = "comfyui.known_by";
pub(super) const MARKERS: &str = "comfyui.markers";
pub(super) const FROM_SHAPES: &str = "from_shapes.";
/// zoo reads every value whose name starts with one of these.
const READ_AFTER: [&str; 5] = [RUN_CONFIG, TEXT_MODEL, FROM_SHAPES, "loaders.limit_", "loaders.keep_"];

pub(super) fn is_read_by_zoo(name: &str) -> bool {
    READ_BY_ZOO.contains(&name)
        || OF_HEADS.contains(&name)
        || READ_AFTER.iter().any(|prefix| name.starts_with(prefix))
}

impl Family {
    /// The value of a top-level `let`; null if there is none.
    pub fn constant(&self, name: &str, config: &Config, setting: &Setting) -> Result<Json> {
        Ok(Evaluator::new(self, config, setting).constant(name)?.to_json())
    }

    /// A top-level list of texts; empty if there is none.
    pub fn texts(&self, name: &str, config: &Config) -> Result<Vec<String>> {
        let value = self.constant(name, config, &Setting::default())?;
        match serde_json::from_value::<Option<Vec<String>>>(value.clone()) {
            Ok(texts) => Ok(texts.unwrap_or_default()),
            Err(_) => bail!("the mapping of {}: {name} must be a list of texts, not {value}", self.name()),
        }
    }

    /// The whole names of the top-level values that start with `prefix`.
    pub fn names_after(&self, prefix: &str) -> impl Iterator<Item = &str> {
        self.assignments(DefinitionKind::Value)
            .map(|(name, _)| name)
            .filter(move |name| name.starts_with(prefix))
    }

    /// The fields that its `run_config.…` values set, without that prefix.
    pub fn run_config_fields(&self, config: &Config, setting: &Setting) -> Result<Object> {
        self.values_after(RUN_CONFIG, config, setting)
    }

    /// The same for its `text_model.…` values.
    pub fn text_model_keys(&self, config: &Config) -> Result<Object> {
        self.values_after(TEXT_MODEL, config, &Setting::default())
    }

    fn values_after(&self, prefix: &str, config: &Config, setting: &Setting) -> Result<Object> {
        let mut fields = Object::new();
        for (name, _) in self.assignments(DefinitionKind::Value) {
            if let Some(field) = name.strip_prefix(prefix) {
                fields.insert(field.into(), self.constant(name, config, setting)?);
            }
        }
        Ok(fields)
    }

    /// Whether a trainer builds no MTP layers unless its run asks for them.
    pub fn leaves_out_mtp(&self, config: &Config, framework: Framework) -> Result<bool> {
        // Bridge reads the file, and knows nothing of the mapping's defaults.
        let as_written = || config.with_defaults(Object::new());
        let its_own = Setting { framework, ..Setting::default() };
        Ok(self.constant("leaves_out_mtp", config, &its_own)? == true
            || (framework == Framework::Bridge && self.holds("bridge.leaves_out_mtp", &as_written())?))
    }

    fn holds(&self, name: &str, config: &Config) -> Result<bool> {
        Ok(Evaluator::new(self, config, &Setting::default()).constant(name)?.is_true())
    }

    pub fn has_vision(&self, config: &Config) -> Result<bool> {
        self.holds("has_vision", config)
    }

    /// The section with which the sharded side is the multimodal model, and without which it is the text model.
    pub fn main_tower(&self, config: &Config) -> Result<Option<Section>> {
        if self.has_vision(config)? {
            return Ok(Some(Section::Vision));
        }
        let name = self.constant("main_tower", config, &Setting::default())?;
        match name.as_str().and_then(Section::from_name).filter(|section| section.is_named()) {
            None if !name.is_null() => {
                bail!("the mapping of {}: main_tower must name a section of its own, not {name}", self.name())
            }
            section => Ok(section),
        }
    }

    pub fn is_multimodal(&self, config: &Config) -> Result<bool> {
        Ok(self.main_tower(config)?.is_some())
    }

    /// Whether its loaders take stacked experts in MXFP4.
    pub fn loads_mxfp4(&self, config: &Config) -> Result<bool> {
        self.holds("loads_mxfp4", config)
    }

    /// Whether its loaders take experts in FP8 blocks as a stack of each matrix.
    pub fn loads_stacked_fp8(&self, config: &Config) -> Result<bool> {
        self.holds("loads_stacked_fp8", config)
    }

    /// Whether transformers loads its experts when they are stored one by one.
    pub fn loads_split_experts(&self, config: &Config) -> Result<bool> {
        Ok(self.constant("loads_split_experts", config, &Setting::default())? != false)
    }

    /// The expert TP where none is given: the mapping's, or else TP.
    pub fn default_etp(&self, config: &Config, setting: &Setting) -> Result<usize> {
        let size = self.constant("default_etp", config, setting)?.as_u64();
        let size = size.and_then(|size| usize::try_from(size).ok());
        Ok(size.filter(|size| (1..=MAX_RANKS).contains(size)).unwrap_or(setting.parallelism.tp))
    }

    /// The config's key for the number of MTP layers.
    pub fn mtp_key(&self, config: &Config) -> Result<Option<String>> {
        Ok(self.constant("mtp_key", config, &Setting::default())?.as_str().map(str::to_owned))
    }

    /// How many MTP layers the config speaks of. Only the tensors say how many there are.
    pub fn announced_mtp_layers(&self, config: &Config) -> Result<usize> {
        let Some(key) = self.mtp_key(config)? else { return Ok(0) };
        Ok(config.size(&key)?.unwrap_or(0))
    }

    /// The config, changed if it speaks of another number of MTP layers.
    pub fn with_mtp_layers(&self, config: &Config, count: usize) -> Result<Config> {
        let Some(key) = self.mtp_key(config)? else { return Ok(config.clone()) };
        let in_file = config.with_defaults(Object::new()).get(&key).is_some();
        let agrees = self.announced_mtp_layers(config)? == count || (count == 0 && !in_file);
        Ok(if agrees { config.clone() } else { config.set(&key, count) })
    }
}
