//! Which modules a `quantization_config` tells a loader to quantize.

use std::collections::BTreeSet;

use fancy_regex::Regex;
use serde_json::{Value, json};

use crate::checkpoint::module_of;
use crate::error::{Error, Result};

/// Where a config keeps the list: compressed-tensors, the other methods, and those for older engines.
pub(super) const KEYS: [&str; 3] = ["ignore", "modules_to_not_convert", "ignored_layers"];

/// The modules that a `quantization_config` tells a loader to leave unquantized.
pub struct SkipList {
    keys: Vec<&'static str>,
    entries: Vec<String>,
    /// The entries that are plain names, and the rest as expressions, which are Python's.
    names: BTreeSet<String>,
    patterns: Vec<Regex>,
    compressed_tensors: bool,
}

impl SkipList {
    pub fn of(block: &Value) -> Result<Self> {
        let compressed_tensors =
            block["quant_method"].as_str().is_some_and(|method| method.starts_with("compressed"));
        let [of_compressed_tensors, usual, older] = KEYS;
        let mut keys = vec![if compressed_tensors { of_compressed_tensors } else { usual }];
        keys.extend(block.get(older).map(|_| older));
        let lists = keys.iter().filter_map(|key| block[key].as_array());
        let entries: Vec<&str> = lists.flatten().filter_map(Value::as_str).collect();
        let mut list = Self {
            keys,
            entries: Vec::new(),
            names: BTreeSet::new(),
            patterns: Vec::new(),
            compressed_tensors,
        };
        entries.into_iter().try_for_each(|entry| list.add(entry))?;
        Ok(list)
    }

    pub fn entries(&self) -> &[String] {
        &self.entries
    }

    /// Skips the module that holds an unquantized tensor.
    pub fn add_tensor(&mut self, name: &str) -> Result<()> {
        let module = module_of(name);
        let Some(at) = name.find(".experts.") else { return self.add(module) };
        // Loaders know a layer's experts both as one module and one by one, however they are stored.
        let experts = &name[..at + ".experts".len()];
        self.add(experts)?;
        match (module == experts, self.compressed_tensors) {
            (true, true) => self.add(&format!(r"re:{}\..*", regex::escape(experts))),
            _ => self.add(module),
        }
    }

    pub fn add(&mut self, entry: &str) -> Result<()> {
        if !self.names.insert(entry.to_owned()) {
            return Ok(());
        }
        let pattern = match entry.strip_prefix("re:") {
            Some(pattern) => Some(format!("^(?:{pattern})")),
            None if entry.contains('*') => {
                Some(format!(r"^{}(\.|$)", regex::escape(entry).replace(r"\*", ".*")))
            }
            None => None,
        };
        if let Some(pattern) = pattern {
            let pattern = Regex::new(&pattern).map_err(|error| {
                Error::new(format!("quantization_config: {entry} is no regular expression: {error}"))
            })?;
            self.patterns.push(pattern);
        }
        self.entries.push(entry.to_owned());
        Ok(())
    }

    /// Whether a module is skipped. compressed-tensors wants its whole name; the other methods also
    /// take a parent's name, or the name's last parts.
    pub fn skips(&self, module: &str) -> bool {
        let named = |(dot, _)| self.names.contains(&module[..dot]) || self.names.contains(&module[dot + 1..]);
        self.names.contains(module)
            || self.patterns.iter().any(|pattern| pattern.is_match(module).unwrap_or(false))
            || (!self.compressed_tensors && module.match_indices('.').any(named))
    }

    /// The `quantization_config` with this list in it.
    pub fn write(&self, block: &Value) -> Value {
        self.write_only(block, |_| true)
    }

    pub(super) fn write_only(&self, block: &Value, keep: impl Fn(&str) -> bool) -> Value {
        let entries: Vec<&String> = self.entries.iter().filter(|entry| keep(entry)).collect();
        let mut block = block.clone();
        for key in &self.keys {
            block[key] = json!(entries);
        }
        block
    }
}

/// The modules that compressed-tensors' groups aim at; for the other methods, all.
pub(super) struct Targets(Option<SkipList>);

impl Targets {
    pub fn of(block: &Value) -> Result<Self> {
        let groups = block["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        let targets: Vec<&Value> = groups.filter_map(|group| group["targets"].as_array()).flatten().collect();
        let is_class =
            |target: &&Value| target.as_str().is_some_and(|name| name.starts_with(char::is_uppercase));
        if targets.is_empty() || targets.iter().any(is_class) {
            return Ok(Self(None));
        }
        Ok(Self(Some(SkipList::of(&json!({"quant_method": "compressed-tensors", "ignore": targets}))?)))
    }

    pub fn include(&self, module: &str) -> bool {
        self.0.as_ref().is_none_or(|names| names.skips(module))
    }
}
