//! `zoo mapping suggest`: a first draft of the mapping for a model of an unknown family.
//!
//! There is a draft for each built-in family, which only includes that family. Each is expanded with the
//! model's config and held against its tensors, and the one with the fewest gaps is the suggestion.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rayon::prelude::*;
use serde::Serialize;

use crate::checkpoint::{Checkpoint, Tensors, module_of};
use crate::error::{AddContext, Result, ensure};
use crate::mapping::{Family, Form, Layout, Library, Section, Side};
use crate::open::Mapped;

/// The name under which a draft is loaded.
const DRAFT: &str = "draft";
const RUNNERS_UP: usize = 3;

#[derive(Serialize)]
pub struct Suggestion {
    pub model_type: String,
    /// The built-in file that the draft includes.
    pub nearest: String,
    pub runners_up: Vec<String>,
    /// A mapping file, with the gaps as comments.
    pub draft: String,
    #[serde(flatten)]
    pub gaps: Gaps,
}

/// Where a draft does not fit. Tensors that differ only in their numbers stand once, with `*` for those.
#[derive(Default, Serialize)]
pub struct Gaps {
    /// The model's tensors that no rule knows.
    pub uncovered: Vec<Gap>,
    /// Those to which a rule gives another shape.
    pub misshapen: Vec<Gap>,
    /// What a rule wants and the model lacks.
    pub missing: Vec<Gap>,
    /// About settings that the draft does not read.
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct Gap {
    pub name: String,
    pub count: usize,
    /// That of the first in the model, or for a missing one in the rule.
    pub shape: Vec<usize>,
    /// The rule's, for a misshapen one.
    pub expected: Option<Vec<usize>>,
}

struct Candidate {
    include: String,
    /// How many frameworks its family has, which is most for the common ones.
    frameworks: usize,
    text: String,
    gaps: Gaps,
}

pub fn suggest(checkpoint: &Checkpoint) -> Result<Suggestion> {
    let model_type = checkpoint.config.model_type()?;
    ensure!(is_name(model_type), "the model_type {model_type:?} cannot be written in a mapping");
    let (mut drafts, prefixes) = (Vec::new(), prefixes(&checkpoint.tensors));
    for (include, family) in Library::default().families_by_file()? {
        let start = opening(model_type, &include, &family);
        let frameworks = family.frameworks().len();
        drafts.extend(prefixes.iter().map(|lines| (include.clone(), frameworks, format!("{start}{lines}"))));
    }
    let tried = drafts.into_par_iter().filter_map(|(include, frameworks, text)| {
        // A family that needs settings which this config lacks is not the nearest.
        let gaps = gaps_of(&text, checkpoint).ok()?;
        let uncovered: usize = gaps.uncovered.iter().map(|gap| gap.count).sum();
        (uncovered < checkpoint.tensors.len()).then_some(Candidate { include, frameworks, text, gaps })
    });
    let mut candidates: Vec<Candidate> = tried.collect();
    candidates.sort_by_key(|Candidate { include, frameworks, text, gaps }| {
        (
            gaps.rules_to_write(),
            !gaps.warnings.is_empty(),
            include != model_type,
            Reverse(*frameworks),
            text.len(),
        )
    });
    let mut seen = BTreeSet::new();
    candidates.retain(|candidate| seen.insert(candidate.include.clone()));

    let runners_up = candidates.iter().skip(1).take(RUNNERS_UP).map(|it| it.include.clone()).collect();
    let nearest =
        candidates.into_iter().next().context("no built-in family fits its config and any of its tensors");
    let Candidate { include, text, gaps, .. } = nearest.map_err(|error| {
        error.hint("they all want keys such as hidden_size, and names such as layers.0.self_attn")
    })?;
    let draft = text + &gaps.comments();
    Ok(Suggestion { model_type: model_type.into(), nearest: include, runners_up, draft, gaps })
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}

fn opening(model_type: &str, include: &str, family: &Family) -> String {
    let trainer = family.frameworks()[0];
    format!("zoo 1\nfamily {model_type} for {trainer}\ninclude {include}\n\nlet checked_against = []\n")
}

/// No lines, for the family's own prefixes, and then those that say where this model has its decoder and head.
fn prefixes(tensors: &Tensors) -> Vec<String> {
    let mut bytes = BTreeMap::<&str, usize>::new();
    for (name, tensor) in tensors {
        if let Some((prefix, _)) = name.split_once(".layers.") {
            *bytes.entry(prefix).or_default() += tensor.bytes();
        }
    }
    let decoder = bytes.into_iter().max_by_key(|(_, bytes)| *bytes).map(|(prefix, _)| prefix);
    let head = tensors.keys().find(|name| name.ends_with("lm_head.weight")).map(|name| module_of(name));
    let line = |(value, prefix): (&str, Option<&str>)| {
        Some(format!("let {value} = \"{}\"\n", prefix.filter(|prefix| is_name(prefix))?))
    };
    vec![String::new(), [("hf_decoder", decoder), ("hf_head", head)].into_iter().filter_map(line).collect()]
}

fn gaps_of(text: &str, checkpoint: &Checkpoint) -> Result<Gaps> {
    let mut library = Library::default();
    library.add(DRAFT, DRAFT, text)?;
    let family = library.load(DRAFT)?;
    let checkpoint = Checkpoint { config: family.complete(&checkpoint.config)?, ..checkpoint.clone() };
    let warnings = family.warnings(&checkpoint.config)?;
    let layout = Mapped::of_hf(family, &checkpoint)?.layout;
    Ok(Gaps { warnings, ..Gaps::between(&layout, &checkpoint.tensors) })
}

/// Gaps by their names without numbers.
#[derive(Default)]
struct Gathered(BTreeMap<String, Gap>);

impl Gathered {
    fn add(&mut self, name: &str, shape: &[usize], expected: Option<Vec<usize>>) {
        let parts = name.split('.').map(|part| if part.parse::<usize>().is_ok() { "*" } else { part });
        let name = Vec::from_iter(parts).join(".");
        self.0.entry(name.clone()).or_insert(Gap { name, count: 0, shape: shape.into(), expected }).count +=
            1;
    }

    fn into_list(self) -> Vec<Gap> {
        self.0.into_values().collect()
    }
}

impl Gaps {
    fn between(layout: &Layout, tensors: &Tensors) -> Self {
        let [mut uncovered, mut misshapen, mut missing] = <[Gathered; 3]>::default();
        let kinds = layout.kinds();
        for (name, tensor) in tensors {
            if !kinds.contains_key(name) && layout.ignores(name).is_none() {
                uncovered.add(name, tensor.shape(), None);
            }
        }
        let present = layout.sections_in(Side::Hf, tensors);
        let is_expected = |section| section == Section::Language || present.contains(&section);
        for rule in layout.rules.iter().filter(|rule| is_expected(rule.section)) {
            let form = rule.hf.iter().rev().max_by_key(|form| fit(form, tensors));
            for slot in form.into_iter().flat_map(|form| &form.slots) {
                let expected = slot.shape();
                for name in slot.names() {
                    match tensors.get(&name) {
                        None => missing.add(&name, &expected, None),
                        Some(tensor) if tensor.shape() == expected => {}
                        Some(tensor) => misshapen.add(&name, tensor.shape(), Some(expected.clone())),
                    }
                }
            }
        }
        let [uncovered, misshapen, missing] = [uncovered, misshapen, missing].map(Gathered::into_list);
        Self { uncovered, misshapen, missing, warnings: Vec::new() }
    }

    /// A tensor under another name is both uncovered and missing, and takes one rule.
    fn rules_to_write(&self) -> usize {
        self.uncovered.len().max(self.missing.len()) + self.misshapen.len()
    }

    fn comments(&self) -> String {
        let lists = [
            ("No rule covers these tensors:", &self.uncovered),
            ("The rules give these another shape:", &self.misshapen),
            ("The rules want these, which the model lacks:", &self.missing),
        ];
        let mut text = String::new();
        for (heading, gaps) in lists.into_iter().filter(|(_, gaps)| !gaps.is_empty()) {
            text += &format!("\n# {heading}\n");
            for Gap { name, count, shape, expected } in gaps {
                let expected = expected.as_ref().map(|shape| format!(", not {shape:?}")).unwrap_or_default();
                let count = if *count > 1 { format!(" ({count} of them)") } else { String::new() };
                text += &format!("#   {} {shape:?}{expected}{count}\n", name.escape_debug());
            }
        }
        if text.is_empty() {
            text += "\n# Every name and shape fits. That does not show that the model computes the same.\n";
        }
        for line in self.warnings.iter().flat_map(|warning| warning.lines()) {
            text += &format!("# {line}\n");
        }
        text
    }
}

/// How many of a form's tensors are there, and how many of those with its shape, going by the first of each slot.
fn fit(form: &Form, tensors: &Tensors) -> (usize, usize) {
    let found = || form.slots.iter().filter_map(|slot| Some((slot, tensors.get(&slot.name(0))?)));
    (found().count(), found().filter(|(slot, tensor)| tensor.shape() == slot.shape()).count())
}
