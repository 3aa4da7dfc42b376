//! Which modules a `quantization_config` tells a loader to quantize.

use std::collections::BTreeSet;

use regex::Regex;
use serde_json::{Value, json};

use super::config::quantization_of;
use super::{Code, Dequantized, dequantize, module_of};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, some_of};

/// The modules that a `quantization_config` tells a loader to leave unquantized.
pub struct SkipList {
    keys: Vec<&'static str>,
    entries: Vec<String>,
    /// The entries that are plain names, and the rest as expressions.
    names: BTreeSet<String>,
    patterns: Vec<Regex>,
    compressed_tensors: bool,
}

impl SkipList {
    pub fn of(block: &Value) -> Result<Self> {
        let compressed_tensors =
            block["quant_method"].as_str().is_some_and(|method| method.starts_with("compressed"));
        let mut keys = vec![if compressed_tensors { "ignore" } else { "modules_to_not_convert" }];
        keys.extend(block.get("ignored_layers").map(|_| "ignored_layers"));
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
            let pattern = Regex::new(&pattern)
                .map_err(|_| Error::new(format!("cannot read the skip list's {entry}")))?;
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
            || self.patterns.iter().any(|pattern| pattern.is_match(module))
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

/// The ways in which a checkpoint's `quantization_config` disagrees with its stored tensors.
/// `is_linear` tells, by a tensor's name, whether a loader would expect it to be quantized.
pub fn disagreements(stored: &Checkpoint, is_linear: impl Fn(&str) -> bool) -> Result<Vec<String>> {
    let Dequantized { checkpoint, quantization } = dequantize(stored.clone(), None)?;
    let (block, quantization) = match (quantization_of(&stored.config), quantization) {
        (Some(block), Some(quantization)) => (block, quantization),
        (None, None) => return Ok(Vec::new()),
        (Some(_), None) => {
            return Ok(vec!["config.json has a quantization_config, but no weight is quantized".into()]);
        }
        (None, Some(_)) => {
            return Ok(vec!["weights are quantized, but config.json has no quantization_config".into()]);
        }
    };
    let (list, targets) = (SkipList::of(block)?, Targets::of(block)?);
    let (only_experts, fp8) = (block["quant_method"] == "mxfp4", block["quant_method"] == "fp8");
    let (mut skipped, mut unlisted, mut foreign) = (Vec::new(), Vec::new(), Vec::new());
    for name in checkpoint.tensors.keys() {
        let module = module_of(name);
        // Stacked experts are loaded one by one.
        let first_expert = || format!("{module}.0.down_proj");
        let is_skipped =
            || list.skips(module) || (module.ends_with("experts") && list.skips(&first_expert()));
        let expected = || !is_skipped() && (targets.include(module) || targets.include(&first_expert()));
        match quantization.weights.get(name) {
            Some(_) if !expected() => skipped.push(name),
            Some(weight)
                if (fp8 && weight.code() != Code::E4M3) || (only_experts && weight.code() != Code::E2M1) =>
            {
                foreign.push(name);
            }
            None if is_linear(name) && expected() && (!only_experts || module.contains("experts")) => {
                unlisted.push(name)
            }
            _ => {}
        }
    }
    let faults = [
        (skipped, "stored quantized, but quantization_config skips them"),
        (unlisted, "stored unquantized, but missing from quantization_config's skip list"),
        (foreign, "stored in another form than quantization_config's quant_method"),
    ];
    let faults = faults.into_iter().filter(|(names, _)| !names.is_empty());
    Ok(faults.map(|(names, fault)| format!("{}: {fault}", some_of(names))).collect())
}
