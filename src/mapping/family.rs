//! A mapping file with all that it includes, and the choices under which it is expanded.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value as Json;

use super::eval::Evaluator;
use super::expand::expand;
use super::layout::{LayerKeys, Layout};
use super::parallel::Parallelism;
use super::syntax::{Body, Definition, DefinitionKind, File};
use crate::config::{Config, Object};
use crate::error::{Context, Result, ensure};

/// Whose layout the sharded side is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    #[default]
    Megatron,
    Slime,
    Paddle,
    /// Only read.
    Torchtitan,
}

impl Target {
    pub const ALL: [Self; 4] = [Self::Megatron, Self::Slime, Self::Paddle, Self::Torchtitan];

    pub fn name(self) -> &'static str {
        ["megatron", "slime", "paddle", "torchtitan"][self as usize]
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What a layout depends on besides the config.
#[derive(Clone, Debug, Default)]
pub struct Setting {
    pub target: Target,
    /// If absent, as the mapping's `per_layer_keys` says.
    pub layer_keys: Option<LayerKeys>,
    pub mtp_layers: usize,
    /// Whether the sharded side is the multimodal model. The tower's rules are there either way.
    pub vision: bool,
    pub parallelism: Parallelism,
    /// Which value each `variant` has. The first, if absent.
    pub variants: BTreeMap<String, usize>,
}

/// Megatron's flags by their names, dashes and all, in the mapping's order. A switch is `true`.
pub type Flags = Object;

#[derive(Clone)]
pub struct Family(Arc<Definitions>);

struct Definitions {
    /// Included files first, the family's own last.
    files: Vec<Arc<File>>,
    /// For each kind of definition, the file and the place in it of the one that counts.
    index: [HashMap<String, (usize, usize)>; 4],
}

impl Family {
    pub(super) fn new(files: Vec<Arc<File>>) -> Self {
        let mut index: [HashMap<_, _>; 4] = Default::default();
        for (number, file) in files.iter().enumerate() {
            for (place, definition) in file.definitions.iter().enumerate() {
                index[definition.kind as usize].insert(definition.name.as_str().to_owned(), (number, place));
            }
        }
        Self(Arc::new(Definitions { files, index }))
    }

    pub(super) fn own_file(&self) -> &File {
        &self.0.files[self.0.files.len() - 1]
    }

    pub(super) fn includes(&self, file: &Arc<File>) -> bool {
        self.0.files.iter().any(|other| Arc::ptr_eq(other, file))
    }

    pub(super) fn definition(&self, kind: DefinitionKind, name: &str) -> Option<&Definition> {
        let &(file, place) = self.0.index[kind as usize].get(name)?;
        Some(&self.0.files[file].definitions[place])
    }

    /// Every definition as written, also those that a later file replaces.
    pub(super) fn written(&self) -> impl Iterator<Item = &Definition> {
        self.0.files.iter().flat_map(|file| &file.definitions)
    }

    /// The definitions that count, each where its name first stood.
    pub(super) fn definitions(&self) -> impl Iterator<Item = &Definition> {
        let mut seen = HashSet::new();
        let first = self.written().filter(move |it| seen.insert((it.kind, it.name.as_str())));
        first.filter_map(|it| self.definition(it.kind, it.name.as_str()))
    }

    /// The block that a target's layout starts from: the one of its name, or else `model`.
    pub(super) fn root(&self, target: Target) -> Result<&Definition> {
        let block = |name| self.definition(DefinitionKind::Block, name);
        let root = block(target.name()).or_else(|| block("model"));
        root.with_context(|| format!("the mapping of {} has no `block model`", self.name()))
    }

    /// The first of its model types.
    pub fn name(&self) -> &str {
        self.model_types().next().unwrap_or_default()
    }

    pub fn model_types(&self) -> impl Iterator<Item = &str> {
        self.own_file().model_types.iter().map(|name| name.as_str())
    }

    pub fn targets(&self) -> &[Target] {
        &self.own_file().targets
    }

    /// Its targets that are Megatron layouts.
    pub fn trainers(&self) -> Vec<Target> {
        self.targets()
            .iter()
            .copied()
            .filter(|target| matches!(target, Target::Megatron | Target::Slime))
            .collect()
    }

    pub fn check_target(&self, target: Target) -> Result<()> {
        let known: Vec<&str> = self.targets().iter().map(|target| target.name()).collect();
        ensure!(
            self.targets().contains(&target),
            "{} has no layout for {target}", self.name();
            "it has one for {}", known.join(" and ")
        );
        Ok(())
    }

    /// The config with the family's defaults behind it. The other methods expect such a one.
    pub fn complete(&self, config: &Config) -> Result<Config> {
        let (setting, mut defaults, mut config) = (Setting::default(), Object::new(), config.clone());
        for definition in self.definitions().filter(|it| it.kind == DefinitionKind::Default) {
            let key = definition.name.as_str();
            if let Body::Expr(expr) = &definition.body {
                // A default that cannot be computed is missed only if something asks for it.
                let value = Evaluator::new(self, &config, &setting).eval(expr, &mut Vec::new());
                let Ok(value) = value else { continue };
                match key.split_once('.') {
                    Some((outer, inner)) => {
                        if let Json::Object(object) = defaults.entry(outer).or_insert(Object::new().into()) {
                            object.insert(inner.to_owned(), value.to_json());
                        }
                    }
                    None => _ = defaults.insert(key.to_owned(), value.to_json()),
                }
                config = config.with_defaults(defaults.clone());
            }
        }
        Ok(config)
    }

    /// The value of a top-level `let`; null if there is none.
    pub fn constant(&self, name: &str, config: &Config, setting: &Setting) -> Result<Json> {
        Ok(Evaluator::new(self, config, setting).constant(name)?.to_json())
    }

    pub fn has_vision(&self, config: &Config) -> Result<bool> {
        Ok(Evaluator::new(self, config, &Setting::default()).constant("has_vision")?.is_true())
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
        let is_true = self.announced_mtp_layers(config)? == count || (count == 0 && !in_file);
        Ok(if is_true { config.clone() } else { config.set(&key, count) })
    }

    pub fn flags(&self, config: &Config, setting: &Setting) -> Result<Flags> {
        let (mut evaluator, mut flags) = (Evaluator::new(self, config, setting), Flags::new());
        for definition in self.definitions().filter(|it| it.kind == DefinitionKind::Flag) {
            if let Body::Expr(expr) = &definition.body {
                let value = evaluator.eval(expr, &mut Vec::new())?.to_json();
                if !matches!(value, Json::Null | Json::Bool(false)) {
                    flags.insert(definition.name.as_str().to_owned(), value);
                }
            }
        }
        Ok(flags)
    }

    pub fn expand(&self, config: &Config, setting: &Setting) -> Result<Layout> {
        self.check_target(setting.target)?;
        expand(Evaluator::new(self, config, setting))
    }
}

impl fmt::Debug for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
