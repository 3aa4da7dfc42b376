//! Which tensors to quantize, by their roles in the mapping.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fancy_regex::Regex;

use super::QuantizeOptions;
use crate::checkpoint::{Tensors, module_of};
use crate::error::{Error, Result, bail, some_of};
use crate::glob;
use crate::mapping::{FormChoice, Kind, Layout, Role};
use crate::option::IGNORE;
use crate::quant::{Loaders, Scheme};

/// The tensors of a model as they will be written, and which of them to quantize.
pub struct Selection {
    /// Experts that are chosen stand one by one; the others are stored as they were.
    pub tensors: Tensors,
    pub kinds: HashMap<String, Kind>,
    pub chosen: BTreeSet<String>,
    /// Entries of `--ignore` that name no tensor.
    pub unmatched: Vec<String>,
    pub loaders: Loaders,
}

impl Selection {
    pub fn new(
        layout: &Layout,
        loaders: Loaders,
        stored: &Tensors,
        options: &QuantizeOptions,
    ) -> Result<Self> {
        // MXFP4 holds stacked experts, and nothing else.
        let stay_stacked = options.scheme == Scheme::Mxfp4;
        let (experts_only, ignore) = (options.experts_only || stay_stacked, &options.ignore);
        let kinds = layout.kinds();
        let restate = |layout: &Layout| {
            if stay_stacked { Ok(stored.clone()) } else { layout.restate(stored, layout, FormChoice::Split) }
        };
        let tensors = restate(layout)?;
        let mut patterns = ignore.iter().map(|entry| Pattern::new(entry)).collect::<Result<Vec<_>>>()?;
        let mut is_ignored =
            |name: &str| patterns.iter_mut().fold(false, |any, pattern| any | pattern.matches(name));

        // Stacked experts can be named as they are stored, too.
        let stacked = stored.keys().filter(|name| !tensors.contains_key(*name) && is_ignored(name));
        let ignored_rules: BTreeSet<usize> = stacked.filter_map(|name| Some(kinds.get(name)?.rule)).collect();
        let mut chosen = BTreeSet::new();
        for (name, tensor) in &tensors {
            let ignored = is_ignored(name);
            let Some(kind) = kinds.get(name).filter(|kind| !kind.section.is_tower()) else { continue };
            let wanted = match kind.role {
                Role::Expert => !name.ends_with("bias"),
                Role::Linear => !experts_only && matches!(tensor.shape(), [rows, _] if *rows > 1),
                _ => false,
            };
            if wanted && !ignored && !ignored_rules.contains(&kind.rule) {
                chosen.insert(name.clone());
            }
        }

        let rules: BTreeSet<usize> = chosen.iter().map(|name| kinds[name].rule).collect();
        let unmatched =
            ignore.iter().zip(patterns).filter(|(_, pattern)| !pattern.used).map(|(entry, _)| entry.clone());
        let unmatched = unmatched.collect();
        let mut selection = Self { tensors, kinds, chosen, unmatched, loaders };
        selection.refuse_splits()?;
        let Self { tensors, chosen, .. } = &mut selection;
        if tensors.keys().any(|name| !stored.contains_key(name) && !chosen.contains(name)) {
            let mut needed = layout.clone();
            needed.rules = rules.iter().map(|&rule| layout.rules[rule].clone()).collect();
            *tensors = restate(&needed)?;
        }
        Ok(selection)
    }

    /// Fails if a module that engines load as one would be partly quantized.
    fn refuse_splits(&self) -> Result<()> {
        let mut modules = BTreeMap::<_, [Vec<&str>; 2]>::new();
        for name in self.tensors.keys().filter(|name| !name.ends_with("bias")) {
            let experts = self.loaders.experts_of(name).filter(|_| self.is_expert(name));
            let module = (experts, self.loaders.fused_module(name).filter(|_| experts.is_none()));
            if module != (None, None) {
                modules.entry(module).or_default()[usize::from(self.chosen.contains(name))].push(name);
            }
        }
        for [kept, quantized] in modules.values() {
            if !kept.is_empty() && !quantized.is_empty() {
                bail!(
                    "{} would stay unquantized while {} would not, but serving engines load them as one fused module",
                    some_of(kept), some_of(quantized);
                    "{IGNORE} all of them, or none"
                );
            }
        }
        Ok(())
    }

    pub fn is_expert(&self, name: &str) -> bool {
        self.kinds.get(name).is_some_and(|kind| kind.role == Role::Expert)
    }

    /// The name and shape of each chosen tensor.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.chosen.iter().map(|name| (name.as_str(), self.tensors[name].shape()))
    }

    /// The chosen tensors, with those that engines join side by side.
    pub fn fused_sets(&self) -> Vec<Vec<&str>> {
        let mut sets = BTreeMap::<_, Vec<&str>>::new();
        for name in &self.chosen {
            sets.entry(self.loaders.fused_module(name).ok_or(name)).or_default().push(name);
        }
        sets.into_values().collect()
    }
}

/// An entry of `--ignore`.
struct Pattern {
    matcher: Matcher,
    used: bool,
}

enum Matcher {
    Regex(Regex),
    /// For a name with a dot at each end, so that `*.layers.1.*` does not match `layers.10`.
    Glob(String),
}

impl Pattern {
    fn new(entry: &str) -> Result<Self> {
        let invalid = |error| Error::new(format!("{IGNORE} {entry} is no regular expression: {error}"));
        let matcher = match entry.strip_prefix("re:") {
            Some(pattern) => Matcher::Regex(Regex::new(&format!("^(?:{pattern})")).map_err(invalid)?),
            None => Matcher::Glob(format!("*.{}.*", entry.trim_matches('.'))),
        };
        Ok(Self { matcher, used: false })
    }

    fn matches(&mut self, name: &str) -> bool {
        let found = match &self.matcher {
            Matcher::Regex(regex) => {
                [name, module_of(name)].iter().any(|text| regex.is_match(text).unwrap_or(false))
            }
            Matcher::Glob(pattern) => glob::matches(pattern, &format!(".{name}.")),
        };
        self.used |= found;
        found
    }
}
