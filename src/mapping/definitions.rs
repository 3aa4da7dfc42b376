//! A mapping file with all that it includes, and which definition of each name counts.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::memory::Memory;
use super::syntax::{Body, Definition, DefinitionKind, Expr, File};
use super::terms::Framework;
use crate::error::{AddContext, Result, ensure};

pub struct Definitions {
    /// Included files first, the family's own last.
    pub(super) files: Vec<Arc<File>>,
    /// For each kind of definition, the file and the place in it of the one that counts.
    index: [HashMap<String, (usize, usize)>; 7],
    pub(super) memory: Memory,
}

impl Definitions {
    pub(super) fn new(files: Vec<Arc<File>>) -> Result<Self> {
        let mut index: [HashMap<_, _>; 7] = Default::default();
        for (number, file) in files.iter().enumerate() {
            for (place, definition) in file.definitions.iter().enumerate() {
                index[definition.kind as usize].insert(definition.name.as_str().to_owned(), (number, place));
            }
        }
        let mut all = Self { files, index, memory: Memory::default() };
        all.memory = Memory::new(all.definitions())?;
        Ok(all)
    }

    pub(super) fn own_file(&self) -> &File {
        &self.files[self.files.len() - 1]
    }

    pub(super) fn definition(&self, kind: DefinitionKind, name: &str) -> Option<&Definition> {
        let &(file, place) = self.index[kind as usize].get(name)?;
        Some(&self.files[file].definitions[place])
    }

    /// Every definition as written, also those that a later file replaces.
    pub(super) fn written(&self) -> impl Iterator<Item = &Definition> {
        self.files.iter().flat_map(|file| &file.definitions)
    }

    /// The definitions that count, each where its name first stood.
    pub(super) fn definitions(&self) -> impl Iterator<Item = &Definition> {
        let mut seen = HashSet::new();
        let first = self.written().filter(move |it| seen.insert((it.kind, it.name.as_str())));
        first.filter_map(|it| self.definition(it.kind, it.name.as_str()))
    }

    /// The flags or the defaults that count, each with its name.
    pub(super) fn assignments(&self, kind: DefinitionKind) -> impl Iterator<Item = (&str, &Expr)> {
        self.definitions().filter_map(move |definition| match &definition.body {
            Body::Expr(expr) if definition.kind == kind => Some((definition.name.as_str(), expr)),
            _ => None,
        })
    }

    /// The block that a framework's layout starts from: the one of its name, or else `model`.
    pub(super) fn root(&self, framework: Framework) -> Result<&Definition> {
        let block = |name| self.definition(DefinitionKind::Block, name);
        let root =
            block(framework.name()).or_else(|| block(framework.parent().name())).or_else(|| block("model"));
        root.with_context(|| format!("the mapping of {} has no `block model`", self.name()))
    }

    /// The first of its model types.
    pub fn name(&self) -> &str {
        self.model_types().next().unwrap_or_default()
    }

    pub fn model_types(&self) -> impl Iterator<Item = &str> {
        self.own_file().model_types.iter().map(|name| name.as_str())
    }

    pub fn frameworks(&self) -> &[Framework] {
        &self.own_file().frameworks
    }

    /// Its frameworks that are Megatron layouts.
    pub fn all_trainers(&self) -> Vec<Framework> {
        let is_trainer =
            |framework: &Framework| matches!(framework.parent(), Framework::Megatron | Framework::Slime);
        self.frameworks().iter().copied().filter(is_trainer).collect()
    }

    /// The trainers to consider where none is named. Megatron stands for Bridge, and slime for miles.
    pub fn trainers(&self) -> Vec<Framework> {
        let mut trainers = self.all_trainers();
        trainers.retain(|trainer| trainer.parent() == *trainer || !self.has(trainer.parent()));
        trainers
    }

    pub fn has(&self, framework: Framework) -> bool {
        self.frameworks().contains(&framework)
    }

    pub fn check_framework(&self, framework: Framework) -> Result<()> {
        let known: Vec<&str> = self.frameworks().iter().map(|framework| framework.name()).collect();
        ensure!(
            self.frameworks().contains(&framework),
            "{} has no layout for {framework}", self.name();
            "it has one for {}", known.join(" and ")
        );
        Ok(())
    }
}
