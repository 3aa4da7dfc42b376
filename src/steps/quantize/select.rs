//! Which tensors to quantize, by their roles in the mapping.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Display;

use fancy_regex::Regex;

use super::QuantizeOptions;
use crate::checkpoint::{Tensors, module_of};
use crate::error::{Error, Result, bail, some_of};
use crate::glob;
use crate::mapping::{FormChoice, Kind, Layout, Role, Section};
use crate::option::IGNORE;
use crate::quant::{Loaders, Scheme};

/// The tensors of a model as they will be written, and which of them to quantize.
pub struct Selection {
    /// If any expert is chosen, all stand one by one: SGLang loses those that follow a stacked layer.
    pub tensors: Tensors,
    pub kinds: HashMap<String, Kind>,
    pub chosen: BTreeSet<String>,
    /// On what was asked for and is not chosen.
    pub notes: Vec<String>,
    pub loaders: Loaders,
}

impl Selection {
    pub fn new(
        layout: &Layout,
        loaders: Loaders,
        stored: &Tensors,
        scheme: &Scheme,
        options: &QuantizeOptions,
    ) -> Result<Self> {
        let (stay_stacked, ignore) = (scheme.is_stacked(), &options.ignore);
        let experts_only = options.experts_only || stay_stacked;
        let kinds = layout.kinds();
        let tensors =
            if stay_stacked { stored.clone() } else { layout.restate(stored, layout, FormChoice::Split)? };
        let mut patterns = ignore.iter().map(|entry| Pattern::new(entry)).collect::<Result<Vec<_>>>()?;
        let mut is_ignored =
            |name: &str| patterns.iter_mut().fold(false, |any, pattern| any | pattern.matches(name));

        // Stacked experts can be named as they are stored, too.
        let stacked = stored.keys().filter(|name| !tensors.contains_key(*name) && is_ignored(name));
        let ignored_rules: BTreeSet<usize> = stacked.filter_map(|name| Some(kinds.get(name)?.rule)).collect();
        let mut chosen = BTreeSet::new();
        let mut passed_over = BTreeMap::<&str, Vec<&str>>::new();
        for (name, tensor) in &tensors {
            let ignored = is_ignored(name);
            let Some(kind) = kinds.get(name) else { continue };
            if ignored || ignored_rules.contains(&kind.rule) || is_kept(layout, name, kind, options.keep) {
                continue;
            }
            let is_matrix = !experts_only && matches!(tensor.shape(), [rows, _] if *rows > 1);
            let is_possible = match kind.role {
                Role::Expert => !name.ends_with("bias"),
                Role::Linear | Role::Precise => is_matrix,
                _ => false,
            };
            let is_usual = is_possible && kind.role != Role::Precise && !kind.section.is_tower();
            let is_wanted = match &options.template {
                Some(template) => template.quantizes(kind.section, name),
                None => Some(is_usual),
            };
            let reason = match is_wanted {
                Some(true) if is_matrix && !is_possible => "zoo quantizes no embedding, head or router",
                Some(true) if !is_possible => continue,
                Some(true) if scheme.static_inputs && !kind.section.is_of_the_decoder() => {
                    "calibration does not reach their inputs"
                }
                Some(true) => {
                    chosen.insert(name.clone());
                    continue;
                }
                None if is_usual => "the release has nothing like them",
                _ => continue,
            };
            passed_over.entry(reason).or_default().push(name);
        }

        let unmatched = ignore.iter().zip(patterns).filter(|(_, pattern)| !pattern.used);
        let mut notes =
            Vec::from_iter(unmatched.map(|(entry, _)| format!("{IGNORE} {entry} matches no tensor")));
        notes.extend(passed_over.iter().map(|(reason, names)| kept_note(reason, names)));
        let layers = layout.pipeline_layers();
        if let Some(template) = options.template.as_ref().filter(|template| template.layers != layers) {
            notes.push(format!("the release has {} layers, and the model {layers}: each is quantized like the release's layer of the same number, or like most of its layers if there is none", template.layers));
        }
        let mut selection = Self { tensors, kinds, chosen, notes, loaders };
        selection.refuse_splits()?;
        selection.restack(layout, stored)?;
        Ok(selection)
    }

    /// Gives back their stored form to the tensors that need no other.
    fn restack(&mut self, layout: &Layout, stored: &Tensors) -> Result<()> {
        let splits_experts = self.chosen.iter().any(|name| self.is_expert(name));
        let is_needed =
            |name: &String| self.chosen.contains(name) || (splits_experts && self.is_expert(name));
        if self.tensors.keys().any(|name| !stored.contains_key(name) && !is_needed(name)) {
            let names = self.tensors.keys().filter(|name| is_needed(name));
            let rules: BTreeSet<usize> = names.map(|name| self.kinds[name].rule).collect();
            let mut needed = layout.clone();
            needed.rules = rules.iter().map(|&rule| layout.rules[rule].clone()).collect();
            self.tensors = needed.restate(stored, &needed, FormChoice::Split)?;
        }
        Ok(())
    }

    /// Leaves chosen weights plain after all, and says why.
    pub fn keep(&mut self, names: &[String], reason: &str) -> Result<()> {
        if !names.is_empty() {
            names.iter().for_each(|name| _ = self.chosen.remove(name));
            self.notes.push(kept_note(reason, names));
        }
        self.refuse_splits()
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

    /// Whether engines put the rows of another chosen weight after those of this one.
    pub fn is_followed(&self, name: &str) -> bool {
        let fused = self.loaders.fused_module(name);
        fused.is_some_and(|fused| fused.weights_after(name).any(|later| self.chosen.contains(&later)))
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

fn kept_note(reason: &str, names: &[impl Display]) -> String {
    format!("kept plain, as {reason}: {}", some_of(names))
}

/// Whether a tensor lies in the `first` or the `last` layers of the decoder.
fn is_kept(layout: &Layout, name: &str, kind: &Kind, [first, last]: [usize; 2]) -> bool {
    let place = match kind.section {
        Section::Language => layout.rules[kind.rule].layer.map(|layer| (layer.index, layer.count)),
        // Its rules lie outside the decoder's loop, so only the name has the layer.
        Section::Indexer => {
            name.split('.').find_map(|word| word.parse().ok()).zip(Some(layout.pipeline_layers()))
        }
        _ => None,
    };
    place.is_some_and(|(index, count)| index < first || count <= index.saturating_add(last))
}

/// An entry of `--ignore`.
struct Pattern {
    matcher: Matcher,
    used: bool,
}

enum Matcher {
    Regex(Regex),
    Parts(Box<dyn Fn(&str) -> bool>),
}

impl Pattern {
    fn new(entry: &str) -> Result<Self> {
        let invalid = |error| Error::new(format!("{IGNORE} {entry} is no regular expression: {error}"));
        let matcher = match entry.strip_prefix("re:") {
            Some(pattern) => Matcher::Regex(Regex::new(&format!("^(?:{pattern})")).map_err(invalid)?),
            None => Matcher::Parts(Box::new(glob::has_parts(entry.trim_matches('.')))),
        };
        Ok(Self { matcher, used: false })
    }

    fn matches(&mut self, name: &str) -> bool {
        let found = match &self.matcher {
            Matcher::Regex(regex) => {
                [name, module_of(name)].iter().any(|text| regex.is_match(text).unwrap_or(false))
            }
            Matcher::Parts(has_parts) => has_parts(name),
        };
        self.used |= found;
        found
    }
}
