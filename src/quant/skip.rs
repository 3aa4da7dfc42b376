//! Which modules a `quantization_config` tells a loader to quantize.

use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;

use fancy_regex::Regex;
use indexmap::IndexSet;
use serde_json::{Value, json};

use super::{Engine, Loaders};
use crate::checkpoint::module_of;
use crate::error::{Error, Result};
use crate::glob;

/// Where a config keeps the list: compressed-tensors, the other methods, and those for older engines.
pub(super) const KEYS: [&str; 3] = ["ignore", "modules_to_not_convert", "ignored_layers"];

/// The class of linear layers, as compressed-tensors' targets name it.
pub(super) const LINEAR: &str = "Linear";

pub(super) fn is_compressed_tensors(block: &Value) -> bool {
    block["quant_method"].as_str().is_some_and(|method| method.starts_with("compressed"))
}

/// An engine calls a tensor's module what it also calls another, and only one of them is quantized.
pub struct Clash {
    pub engine: Engine,
    pub tensor: String,
}

/// The modules that a `quantization_config` tells a loader to leave unquantized.
pub struct SkipList {
    keys: Vec<&'static str>,
    pub(super) entries: IndexSet<String, ahash::RandomState>,
    /// Those that start with `re:`, which are Python's expressions.
    patterns: Vec<Regex>,
    /// Those with a `*`, each also for the modules below it.
    globs: Vec<String>,
    compressed_tensors: bool,
}

impl SkipList {
    pub fn of(block: &Value) -> Result<Self> {
        let [of_compressed_tensors, usual, older] = KEYS;
        let mut keys = vec![if is_compressed_tensors(block) { of_compressed_tensors } else { usual }];
        keys.extend(block.get(older).map(|_| older));
        Self::of_keys(block, keys)
    }

    /// The entries under these keys alone.
    pub(super) fn of_keys(block: &Value, keys: Vec<&'static str>) -> Result<Self> {
        let compressed_tensors = is_compressed_tensors(block);
        let lists = keys.iter().filter_map(|key| block[key].as_array());
        let entries: Vec<&str> = lists.flatten().filter_map(Value::as_str).collect();
        let mut list = Self {
            keys,
            entries: IndexSet::default(),
            patterns: Vec::new(),
            globs: Vec::new(),
            compressed_tensors,
        };
        entries.into_iter().try_for_each(|entry| list.add(entry))?;
        Ok(list)
    }

    /// Skips the modules of `plain` tensors, under their stored names and under those of each engine. A name
    /// that would also skip one of the `quantized` weights is left out.
    pub fn add_plain(&mut self, plain: &[&str], quantized: &[&str], loaders: &Loaders) -> Result<Vec<Clash>> {
        plain.iter().try_for_each(|name| self.add_tensor(name, loaders))?;
        let (plain, quantized) = (by_module(plain, loaders), by_module(quantized, loaders));
        let names_of = |module| Engine::ALL.map(|engine| (engine, loaders.engine_name(engine, module)));

        // SGLang also takes the last parts of a name for the whole.
        let mut taken = HashSet::new();
        let mut clashes = Vec::new();
        for (module, tensor) in quantized {
            for (engine, name) in names_of(module) {
                // Outside compressed-tensors, SGLang drops the `model.` of an entry.
                let drops_root = engine == Engine::Sglang && !self.compressed_tensors;
                let is_listed = |end: &str| self.entries.contains(&format!("model.{end}"));
                let by_its_end = || drops_root && ends_of(&name).any(is_listed);
                if (name != module && self.entries.contains(&name)) || by_its_end() {
                    clashes.push(Clash { engine, tensor: tensor.to_owned() });
                }
            }
            taken.extend(ends_of(module).chain([module]));
        }
        for (module, tensor) in plain {
            let is_probed = self.compressed_tensors && loaders.experts_of(tensor).is_some();
            for (engine, name) in names_of(module) {
                if name != module && taken.contains(name.as_str()) {
                    clashes.push(Clash { engine, tensor: tensor.to_owned() });
                    continue;
                }
                self.add(&name)?;
                if is_probed {
                    loaders
                        .expert_probes
                        .iter()
                        .try_for_each(|probe| self.add(&format!("{name}.{probe}")))?;
                }
            }
        }
        Ok(clashes)
    }

    fn add_tensor(&mut self, name: &str, loaders: &Loaders) -> Result<()> {
        let module = module_of(name);
        let Some(experts) = loaders.experts_of(name) else { return self.add(module) };
        // Loaders know a layer's experts both as one module and one by one, however they are stored.
        self.add(experts)?;
        match (module == experts, self.compressed_tensors) {
            (true, true) => self.add(&format!(r"re:{}\..*", regex::escape(experts))),
            _ => self.add(module),
        }
    }

    pub fn add(&mut self, entry: &str) -> Result<()> {
        if !self.entries.insert(entry.to_owned()) {
            return Ok(());
        }
        if let Some(pattern) = entry.strip_prefix("re:") {
            let pattern = Regex::new(&format!("^(?:{pattern})")).map_err(|error| {
                Error::new(format!("quantization_config: {entry} is no regular expression: {error}"))
            })?;
            self.patterns.push(pattern);
        } else if entry.contains('*') && !self.compressed_tensors {
            self.globs.extend([entry.to_owned(), format!("{entry}.*")]);
        }
        Ok(())
    }

    /// Whether a module is skipped. compressed-tensors wants its whole name; the other methods also
    /// take a parent's name, or the name's last parts.
    pub fn skips(&self, module: &str) -> bool {
        let named =
            |(dot, _)| self.entries.contains(&module[..dot]) || self.entries.contains(&module[dot + 1..]);
        self.entries.contains(module)
            || self.patterns.iter().any(|pattern| pattern.is_match(module).unwrap_or(false))
            || self.globs.iter().any(|pattern| glob::matches(pattern, module))
            || (!self.compressed_tensors && module.match_indices('.').any(named))
    }

    /// Whether transformers skips a module because an entry starts or ends its name, be it within a word.
    /// So `layers.0.mlp.gate` also catches `layers.0.mlp.gate_proj`.
    pub(super) fn skips_loosely(&self, module: &str) -> bool {
        let is_entry = |(at, _)| self.entries.contains(&module[..at]) || self.entries.contains(&module[at..]);
        !self.compressed_tensors && module.char_indices().any(is_entry)
    }

    /// The `quantization_config` with those entries of this list that `keep` picks.
    pub fn write(&self, block: &Value, keep: impl Fn(&str) -> bool) -> Value {
        let entries: Vec<&String> = self.entries.iter().filter(|entry| keep(entry)).collect();
        let mut block = block.clone();
        for key in &self.keys {
            block[key] = json!(entries);
        }
        block
    }
}

/// `b.c` and `c` for `a.b.c`.
fn ends_of(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(dot, _)| &name[dot + 1..])
}

/// One tensor of each module, where a layer's experts are one module.
fn by_module<'a>(tensors: &[&'a str], loaders: &Loaders) -> BTreeMap<&'a str, &'a str> {
    tensors.iter().map(|&name| (loaders.experts_of(name).unwrap_or(module_of(name)), name)).collect()
}

/// The `targets` of compressed-tensors' groups: names, classes or `re:` patterns. Other methods target all.
pub(super) struct Targets(Option<BTreeMap<String, Selector>>);

struct Selector {
    matcher: SkipList,
    group: String,
    has_weights: bool,
}

impl Targets {
    pub fn of(block: &Value) -> Result<Self> {
        if !is_compressed_tensors(block) {
            return Ok(Self(None));
        }
        // A later group takes a target over from an earlier one.
        let mut targets = BTreeMap::new();
        for (name, group) in block["config_groups"].as_object().into_iter().flatten() {
            // A preset is only its list of targets.
            let entries = group.as_array().or(group["targets"].as_array());
            for entry in entries.into_iter().flatten().filter_map(Value::as_str) {
                let target = Selector {
                    matcher: SkipList::of(&json!({"quant_method": "compressed-tensors", "ignore": [entry]}))?,
                    group: name.clone(),
                    has_weights: group.is_array() || group["weights"].is_object(),
                };
                targets.insert(entry.to_owned(), target);
            }
        }
        Ok(Self(Some(targets)))
    }

    /// As compressed-tensors chooses: by the module's name, then by an expression, then by its class.
    fn find(&self, module: &str, class: &str) -> Option<&Selector> {
        let targets = self.0.as_ref()?;
        let from_patterns = targets.range::<str, _>((Bound::Included("re:"), Bound::Unbounded));
        let patterns = from_patterns.take_while(|(entry, _)| entry.starts_with("re:"));
        let by_pattern = || patterns.map(|(_, target)| target).find(|target| target.matcher.skips(module));
        targets.get(module).or_else(by_pattern).or_else(|| targets.get(class))
    }

    pub fn group_of(&self, module: &str, class: &str) -> Option<&str> {
        self.find(module, class).map(|target| target.group.as_str())
    }

    /// Whether the weight of a module of this class is to be quantized.
    pub fn include(&self, module: &str, class: &str) -> bool {
        self.0.is_none() || self.find(module, class).is_some_and(|target| target.has_weights)
    }
}
