//! A mapping file with all that it includes, and what it says of a config.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use serde_json::Value as Json;

use super::eval::Evaluator;
use super::expand::expand;
use super::layout::Layout;
use super::setting::{Setting, Target};
use super::syntax::{Body, Definition, DefinitionKind, Expr, File};
use crate::config::{Config, Object};
use crate::error::{AddContext, Result, ensure};
use crate::settings;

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

    /// The flags or the defaults that count, each with its name.
    fn assignments(&self, kind: DefinitionKind) -> impl Iterator<Item = (&str, &Expr)> {
        self.definitions().filter_map(move |definition| match &definition.body {
            Body::Expr(expr) if definition.kind == kind => Some((definition.name.as_str(), expr)),
            _ => None,
        })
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
        let is_trainer = |target: &Target| matches!(target, Target::Megatron | Target::Slime);
        self.targets().iter().copied().filter(is_trainer).collect()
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
        settings::config::check_types(config, &self.reads())?;
        let (setting, mut defaults, mut config) = (Setting::default(), Object::new(), config.clone());
        for (key, expr) in self.assignments(DefinitionKind::Default) {
            // A default that cannot be computed is missed only if something asks for it.
            let Ok(value) = Evaluator::new(self, &config, &setting).eval(expr, &mut Vec::new()) else {
                continue;
            };
            if let Some((outer, inner)) = key.split_once('.') {
                if let Json::Object(object) = defaults.entry(outer).or_insert(Object::new().into()) {
                    object.insert(inner.to_owned(), value.to_json());
                }
            } else {
                defaults.insert(key.to_owned(), value.to_json());
            }
            // A later default may read an earlier one.
            config = config.with_defaults(defaults.clone());
        }
        Ok(config)
    }

    /// Names the settings of a config that this family does not know.
    pub fn warnings(&self, config: &Config) -> Result<Vec<String>> {
        let mut reads = self.reads();
        reads.built_in.extend(self.mtp_key(config)?);
        Ok(settings::config::warnings(config, &reads))
    }

    pub fn flags(&self, config: &Config, setting: &Setting) -> Result<Flags> {
        let (mut evaluator, mut flags) = (Evaluator::new(self, config, setting), Flags::new());
        for (flag, expr) in self.assignments(DefinitionKind::Flag) {
            let value = evaluator.eval(expr, &mut Vec::new())?.to_json();
            if !matches!(value, Json::Null | Json::Bool(false)) {
                flags.insert(flag.to_owned(), value);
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
