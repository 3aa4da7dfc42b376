//! A base with adapters laid over it, and the sum of the two.

use std::collections::{BTreeSet, HashMap};

use super::config::{self, AdapterConfig};
use super::delta::{Deltas, as_matrix};
use super::experts::Experts;
use super::keys::{self, AdaptedModule};
use super::paths::Paths;
use super::renames::renames;
use super::vocabulary::{self, Vocabulary, same_values};
use super::{Adapter, agreement, art, bind, kernel, replace, tokenizer};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::error::{AddContext, Result, ensure, some_of};
use crate::mapping::{Head, Layout};
use crate::tensor::{DType, Tensor};

/// A model that runs its adapters unmerged.
pub struct Adapted {
    /// The base with the tensors that adapters replace. The head is untied if they touch either side.
    pub(super) checkpoint: Checkpoint,
    /// What is still to be added to it.
    pub(super) deltas: Deltas,
    /// Choices that zoo made, such as moving the adapter's prefix `model.` to `language_model.`.
    pub notes: Vec<String>,
    /// Likely mistakes, such as a `rank_pattern` that matches no module.
    pub warnings: Vec<String>,
    /// A warning already says that an adapter's factors change nothing.
    is_idle: bool,
    base: Checkpoint,
    pub(super) experts: Experts,
    /// The base's name of each module that its mapping also knows by another.
    renames: HashMap<String, String>,
    pub(super) vocabulary: Option<Vocabulary>,
    /// The tensors of `checkpoint` that are no longer the base's.
    pub(super) replaced: BTreeSet<String>,
    /// The base ties its head, and `checkpoint` has a copy of the embedding in its place.
    pub(super) split_head: bool,
}

/// A model with its adapters added.
pub struct Merged {
    pub checkpoint: Checkpoint,
    /// The tensors that are not the base's. All others are the very same.
    pub changed: BTreeSet<String>,
    /// The head, if it was tied and no longer equals the embedding.
    pub untied: Option<String>,
}

impl Adapted {
    /// Lays adapters over a base in order, each with a factor on its low-rank part. If the base has a
    /// mapping, `layout` is the one that its tensors fit, and `variants` are the same under other names.
    pub fn new(
        base: &Checkpoint,
        layout: Option<&Layout>,
        variants: &[Layout],
        adapters: &[(Adapter, f32)],
    ) -> Result<Self> {
        let mut vocabulary = Vocabulary::find(base)?;
        if layout.is_some_and(|layout| layout.head != Head::Vocabulary) {
            vocabulary = vocabulary.map(Vocabulary::without_head);
        }
        let mut adapted = Self {
            checkpoint: base.clone(),
            deltas: Deltas::default(),
            notes: Vec::new(),
            warnings: Vec::new(),
            is_idle: false,
            base: base.clone(),
            experts: Experts::new(&base.tensors, layout)?,
            renames: layout.map(|layout| renames(&base.tensors, layout, variants)).unwrap_or_default(),
            vocabulary,
            replaced: BTreeSet::new(),
            split_head: false,
        };
        for (adapter, scale) in adapters {
            adapted.lay_over(adapter.clone(), *scale).context(&adapter.name)?;
        }
        if adapted.split_head {
            adapted.checkpoint.config = vocabulary::untied(&adapted.checkpoint.config);
        }
        Ok(adapted)
    }

    fn lay_over(&mut self, mut adapter: Adapter, scale: f32) -> Result<()> {
        let mut warnings = Vec::from_iter(config::review(&adapter.config)?);
        art::restate(&mut adapter, &self.base.config)?;
        let adapter = &adapter;
        let settings = AdapterConfig::new(&adapter.config)?;
        self.notes.extend(adapter.notes.iter().map(|note| format!("{}: {note}", adapter.name)));
        let targets = self.all_targets(adapter)?;
        if let Some(head) = vocabulary::lone_head(&self.base)? {
            ensure!(
                AdaptedModule::of_weight(&targets, &head).is_none(),
                "it changes {head}, which the base also uses as its embedding, under a name that zoo does not know";
                "load the base with transformers and save it again, so that it stores the embedding"
            );
        }
        let is_touched = |names: &Vocabulary| {
            [&names.embedding, &names.head]
                .iter()
                .any(|weight| AdaptedModule::of_weight(&targets, weight).is_some())
        };
        let touched = self.vocabulary.clone().filter(is_touched);
        if let Some(names) = &touched {
            self.split_tied_head(names)?;
        }
        replace::replace(self, &settings, &targets)?;
        match &touched {
            Some(names) => self.follow_vocabulary(adapter, names)?,
            None if !adapter.tokenizer.is_empty() => self.notes.push(format!(
                "{}: it trains no embedding, so the base keeps its tokenizer and chat template",
                adapter.name
            )),
            None => {}
        }
        warnings.extend(bind::bind(self, &settings, &targets, scale)?);
        warnings.extend(agreement::check(self, &settings, &targets)?);
        let is_untrained = is_untrained(&targets)?;
        if is_untrained {
            warnings.push("every low-rank product is zero, as before training".into());
        }
        self.is_idle |= is_untrained || scale == 0.0;
        let warnings = adapter.warnings.iter().chain(&warnings);
        self.warnings.extend(warnings.map(|warning| format!("{}: {warning}", adapter.name)));
        if !adapter.carried.is_empty() {
            self.checkpoint.side_files.extend(adapter.carried.clone());
            let files = some_of(adapter.carried.keys());
            self.notes.push(format!("{}: these files are carried unchanged: {files}", adapter.name));
        }
        Ok(())
    }

    /// The modules of an adapter's own file, and of the files beside it.
    fn all_targets(&mut self, adapter: &Adapter) -> Result<Vec<AdaptedModule>> {
        let mut targets = self.targets_of(&adapter.name, &adapter.tensors)?;
        for (file, tensors) in adapter.beside.iter().filter(|(_, tensors)| !tensors.is_empty()) {
            let whole = self.targets_of(&adapter.name, tensors).context(file)?;
            keys::add_whole(&mut targets, whole).context(file)?;
            self.notes.push(format!("{}: the tensors of its {file} replace the base's", adapter.name));
        }
        Ok(targets)
    }

    /// Finds each module of an adapter's file in the base.
    fn targets_of(&mut self, adapter: &str, tensors: &Tensors) -> Result<Vec<AdaptedModule>> {
        let modules = keys::modules(tensors)?;
        let head = self.vocabulary.as_ref().map(|vocabulary| &vocabulary.head);
        let paths = Paths::new(self.checkpoint.tensors.keys().chain(head), &self.experts, &self.renames);
        let mut resolved =
            paths.resolve(modules.iter().map(|(path, module)| (path.as_str(), module.key.as_str())))?;
        for (ours, theirs) in &resolved.moved {
            self.notes.push(format!("{adapter}: its prefix {ours:?} is {theirs:?} in the base"));
        }
        let mut targets = Vec::new();
        for (path, mut module) in modules {
            let name = resolved.names.remove(&path);
            module.name = name.with_context(|| format!("nothing in the base matches {}", module.key))?;
            targets.push(module);
        }
        Ok(targets)
    }

    /// PEFT adapts a tied head and embedding apart, so each needs a tensor of its own.
    fn split_tied_head(&mut self, names: &Vocabulary) -> Result<()> {
        if !self.split_head && names.is_tied(&self.base.tensors)? {
            let embedding = self.base.tensors[&names.embedding].clone();
            self.checkpoint.tensors.entry(names.head.clone()).or_insert(embedding);
            self.split_head = true;
        }
        Ok(())
    }

    /// Keeps `vocab_size` and the tokenizer true after an adapter that changes the embedding or the head.
    fn follow_vocabulary(&mut self, adapter: &Adapter, names: &Vocabulary) -> Result<()> {
        let (name, has_tokenizer) = (&adapter.name, tokenizer::is_in(&adapter.tokenizer));
        let rows = |tensor: &Tensor| tensor.shape().first().copied().unwrap_or(0);
        let is_resized = |name: &String| {
            self.checkpoint.tensors.get(name).is_some_and(|tensor| rows(tensor) != rows(self.original(name)))
        };
        if is_resized(&names.embedding) || is_resized(&names.head) {
            let (before, size) =
                (rows(self.original(&names.embedding)), names.size(&self.checkpoint.tensors)?);
            self.checkpoint.config = self.checkpoint.config.set("vocab_size", size);
            self.notes.push(format!("{name}: the vocabulary goes from {before} to {size} tokens"));
            if !has_tokenizer {
                self.warnings.push(format!(
                    "{name}: it has no tokenizer, and the base's may not fit the resized vocabulary"
                ));
            }
        }
        if has_tokenizer {
            tokenizer::replace(&mut self.checkpoint.side_files, &adapter.tokenizer)?;
            self.notes.push(format!("{name}: its tokenizer takes the place of the base's"));
        } else if !adapter.tokenizer.is_empty() {
            let files = some_of(adapter.tokenizer.keys());
            self.notes
                .push(format!("{name}: it has no whole tokenizer, so the base's holds, and not {files}"));
        }
        Ok(())
    }

    pub(super) fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.checkpoint.tensors.get(name).with_context(|| format!("the base has no {name}"))
    }

    /// The names of a module's own tensors, without its path.
    pub(super) fn parameters_of(&self, module: &str) -> impl Iterator<Item = &str> {
        let start = format!("{module}.");
        let names = self.checkpoint.tensors.range(start.clone()..).map(|(name, _)| name);
        names.map_while(move |name| name.strip_prefix(&start)).filter(|name| !name.contains('.'))
    }

    /// Whether the merge changes no value, and no warning says so yet. It reads only up to the first change.
    pub fn is_silently_the_base(&self, changed: &BTreeSet<String>) -> Result<bool> {
        if self.is_idle {
            return Ok(false);
        }
        for name in changed {
            let original = self.original(name);
            if !original.dtype().is_float() || !same_values(&self.sum(name, DType::F32)?, original)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(super) fn set(&mut self, name: &str, tensor: Tensor) {
        self.checkpoint.tensors.insert(name.into(), tensor);
        self.replaced.insert(name.into());
    }

    /// The base's tensor of a name in `checkpoint`; for a head that it does not store, its embedding.
    pub fn original(&self, name: &str) -> &Tensor {
        match &self.vocabulary {
            Some(vocabulary) if !self.base.tensors.contains_key(name) => {
                &self.base.tensors[&vocabulary.embedding]
            }
            _ => &self.base.tensors[name],
        }
    }

    /// The sum, lazily. A changed tensor is rounded once: to the dtype that `dtype` gives for its name,
    /// or else to the base's.
    pub fn merged(&self, dtype: impl Fn(&str) -> Option<DType>) -> Result<Merged> {
        let changed = self.replaced.iter().chain(self.deltas.names()).cloned().collect();
        let mut merged = Merged { checkpoint: self.checkpoint.clone(), changed, untied: None };
        if let Some(names) = self.vocabulary.as_ref().filter(|_| self.split_head) {
            self.settle_head(names, &mut merged)?;
        }
        for name in &merged.changed {
            let stored = self.original(name).dtype();
            if stored.is_float() {
                let sum = self.sum(name, dtype(name).unwrap_or(stored)).context(name)?;
                merged.checkpoint.tensors.insert(name.clone(), sum);
            }
        }
        Ok(merged)
    }

    /// Ties a split head again if it still equals the embedding.
    fn settle_head(&self, names: &Vocabulary, merged: &mut Merged) -> Result<()> {
        let Vocabulary { embedding, head, .. } = names;
        if !self.sum(embedding, DType::F32)?.same_bytes(&self.sum(head, DType::F32)?)? {
            merged.changed.insert(head.clone());
            merged.untied = Some(head.clone());
            return Ok(());
        }
        let tied = &self.base.config;
        merged.checkpoint.config = match self.checkpoint.config.size("vocab_size")? {
            Some(size) if Some(size) != tied.size("vocab_size")? => tied.set("vocab_size", size),
            _ => tied.clone(),
        };
        if !self.base.tensors.contains_key(head) {
            merged.checkpoint.tensors.remove(head);
            merged.changed.remove(head);
        }
        Ok(())
    }

    /// One tensor of the sum.
    pub fn sum(&self, name: &str, dtype: DType) -> Result<Tensor> {
        let tensor = self.tensor(name)?;
        if !self.deltas.has(name) {
            return tensor.cast(dtype);
        }
        if let deltas @ [_, ..] = self.deltas.of(name, None) {
            return kernel::merged(name, &as_matrix(tensor)?, deltas, dtype)?
                .reshape(tensor.shape().to_vec());
        }
        let expert =
            |index| kernel::merged(name, &tensor.select(0, index)?, self.deltas.of(name, Some(index)), dtype);
        Tensor::stack((0..tensor.shape()[0]).map(expert).collect::<Result<Vec<_>>>()?)
    }
}

/// Whether there are pairs of factors, and all multiply to zero.
fn is_untrained(targets: &[AdaptedModule]) -> Result<bool> {
    let mut pairs = targets.iter().flat_map(|target| &target.pairs).peekable();
    let has_pairs = pairs.peek().is_some();
    for pair in pairs {
        if !pair.is_zero()? {
            return Ok(false);
        }
    }
    Ok(has_pairs)
}
