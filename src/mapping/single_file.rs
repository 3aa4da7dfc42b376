//! What a mapping says of a model in a single file, which has no `config.json`.
//!
//! `comfyui.known_by` lists tensors that tell the family, and each `from_shapes.KEY` gives a key of the config.
//! `comfyui.markers` are empty tensors that stand for a setting.

use std::ops::Range;

use serde_json::{Value as Json, json};

use super::constants::{FROM_SHAPES, KNOWN_BY, MARKERS};
use super::eval::Evaluator;
use super::family::Family;
use super::layout::{Layout, Rule};
use super::library::Library;
use super::setting::Setting;
use super::syntax::DefinitionKind;
use crate::checkpoint::Tensors;
use crate::config::{CLASS_NAME, Config};
use crate::error::{Error, Result};
use crate::tensor::Lattice;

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

/// A matrix of the file, and the model's matrices that lie in it end to end, each with its rows.
type Fused = (String, Vec<(String, Range<usize>)>);

impl Layout {
    pub fn fused_by_rows(&self) -> impl Iterator<Item = Fused> {
        self.rules.iter().filter(|rule| rule.hf[0].slots.len() > 1).filter_map(Rule::fused_by_rows)
    }
}

impl Rule {
    fn fused_by_rows(&self) -> Option<Fused> {
        let (parts, file) = (&self.hf[0], &self.sharded[0]);
        let [whole] = file.slots.as_slice() else { return None };
        let place = |(index, _, moved): (usize, usize, Lattice)| {
            let keeps_order =
                moved.factors.iter().all(|it| (it.from.axis, it.from.by) == (it.to.axis, it.to.by));
            let (&[rows, _], &[start, 0]) = (&parts.slots[index].shape()[..], &moved.to[..]) else {
                return None;
            };
            (keeps_order && moved.from == [0, 0]).then(|| (parts.slots[index].name(0), start..start + rows))
        };
        Some((whole.name(0), parts.lattices(file).map(place).collect::<Option<_>>()?))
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
            let value = evaluator.constant(name).map_err(|error| match evaluator.absent_tensor.take() {
                Some(tensor) => Error::damaged(format!("a tensor is missing: {tensor}")),
                None => Error::damaged(format!("its shapes give no {key} ({error})")),
            })?;
            json.insert(key.into(), value.to_json());
            assumed.retain(|other| other != key);
        }
        Ok(Inferred { config: Config::parse(format!("{:#}\n", Json::Object(json)).as_bytes())?, assumed })
    }

    pub fn markers(&self, config: &Config) -> Result<Vec<String>> {
        self.texts(MARKERS, config)
    }
}
