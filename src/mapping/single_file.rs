//! What a mapping says of a model in a single file, which has no `config.json`.
//!
//! `comfyui.known_by` lists tensors that tell the family, and each `from_shapes.KEY` gives a key of the config.
//! `comfyui.markers` are empty tensors that stand for a setting.

use serde_json::{Value as Json, json};

use super::eval::Evaluator;
use super::family::Family;
use super::library::Library;
use super::setting::Setting;
use super::syntax::DefinitionKind;
use crate::checkpoint::Tensors;
use crate::config::{CLASS_NAME, Config};
use crate::error::Result;

pub(super) const KNOWN_BY: &str = "comfyui.known_by";
pub(super) const MARKERS: &str = "comfyui.markers";
pub(super) const FROM_SHAPES: &str = "from_shapes.";

/// The config that a file's tensors stand for.
pub struct Inferred {
    pub config: Config,
    /// The keys that no shape shows, and that have their defaults.
    pub assumed: Vec<String>,
}

impl Library {
    /// The family that these tensors belong to, if there is one.
    pub fn recognise(&self, tensors: &Tensors) -> Result<Option<Family>> {
        for family in self.diffusion_families()? {
            let names = family.texts(KNOWN_BY, &family.bare_config()?)?;
            if !names.is_empty() && names.iter().all(|name| tensors.contains_key(name)) {
                return Ok(Some(family));
            }
        }
        Ok(None)
    }
}

impl Family {
    fn bare_config(&self) -> Result<Config> {
        Config::parse(json!({CLASS_NAME: self.name()}).to_string().as_bytes())
    }

    /// Every key is spelled out, since programs differ in their defaults.
    pub fn infer_config(&self, tensors: &Tensors) -> Result<Inferred> {
        let (defaults, setting) = (self.complete(&self.bare_config()?)?, Setting::default());
        let mut assumed = Vec::new();
        let mut json = defaults.json().clone();
        for (key, _) in self.assignments(DefinitionKind::Default) {
            json.insert(key.into(), defaults.get(key).cloned().unwrap_or_default());
            assumed.push(key.to_owned());
        }
        let mut evaluator = Evaluator::new(self, &defaults, &setting);
        evaluator.tensors = Some(tensors);
        for name in self.names_after(FROM_SHAPES) {
            let key = &name[FROM_SHAPES.len()..];
            json.insert(key.into(), evaluator.constant(name)?.to_json());
            assumed.retain(|other| other != key);
        }
        Ok(Inferred { config: Config::parse(format!("{:#}\n", Json::Object(json)).as_bytes())?, assumed })
    }

    pub fn markers(&self, config: &Config) -> Result<Vec<String>> {
        self.texts(MARKERS, config)
    }
}
