//! A mapping's `memory`, `parts` and `stage` lines: what a trainer's modules call a key, which keys are
//! one parameter there, and which end of the pipeline holds them.

use std::cmp::Reverse;

use super::parallel::Depth;
use super::syntax::{Body, Definition, DefinitionKind};
use super::terms::{Framework, Layer, Role, Section};
use crate::error::{Result, bail};

/// These stand in a name for the numbers that a rank gives its expert and its layer.
pub const EXPERT: &str = "[E]";
const LAYER: char = '\0';
/// Keys that end in `query` and `key` side by side are parts, whatever their parameter is called.
pub const QUERY: &str = "query";
const MAX_LINES: usize = 256;
const MAX_NAMES: usize = 16;

#[derive(Debug, Default)]
pub struct Memory {
    /// Of two lines that match, the longer pattern counts first.
    lines: Vec<Line>,
}

#[derive(Clone, Debug)]
struct Line {
    kind: DefinitionKind,
    /// With a dot at each end, so that it matches whole words: `.in_proj.weight.`.
    pattern: String,
    words: Vec<String>,
    /// The framework after `for`.
    only_for: Option<Framework>,
    built_in: bool,
}

/// What ranks call a parameter or a module.
#[derive(Clone, Debug)]
pub struct MemoryName {
    /// The first is written, and any is read.
    spellings: Vec<String>,
    /// The number of its layer in the whole model.
    layer: usize,
    pub depth: Depth,
}

impl MemoryName {
    /// One that is the same on every rank.
    pub fn fixed(name: String, depth: Depth) -> Self {
        Self { spellings: vec![name], layer: 0, depth }
    }

    /// Its spellings with a rank's own numbers. Without one for the layer, that of the whole model holds.
    pub fn spellings(&self, layer: Option<usize>, expert: usize) -> impl Iterator<Item = String> {
        let (layer, expert) = (layer.unwrap_or(self.layer).to_string(), expert.to_string());
        self.spellings.iter().map(move |name| name.replace(LAYER, &layer).replace(EXPERT, &expert))
    }

    /// The spelling that is written.
    pub fn written(&self, layer: Option<usize>, expert: usize) -> String {
        self.spellings(layer, expert).next().unwrap_or_default()
    }

    /// What precedes the layer's number, if each stage counts these layers from 0: `decoder.layers.`.
    pub fn layer_lists(&self) -> impl Iterator<Item = &str> {
        let spellings = self.spellings.iter().filter(|_| matches!(self.depth, Depth::Layer { .. }));
        spellings.filter_map(|name| Some(name.split_once(LAYER)?.0))
    }

    /// An expert's tensor has the number at its end, unless the name has another place for it.
    pub(super) fn number_experts(&mut self) {
        for name in self.spellings.iter_mut().filter(|name| !name.contains(EXPERT)) {
            name.push_str(EXPERT);
        }
    }
}

/// A name without its digits, which is alike in all layers, experts and ranks.
pub fn unnumbered(name: &str) -> String {
    name.replace(|c: char| c.is_ascii_digit(), "")
}

impl Memory {
    pub fn new<'a>(definitions: impl Iterator<Item = &'a Definition>) -> Result<Self> {
        let mut lines = Vec::new();
        for Definition { kind, name, body, .. } in definitions {
            let Body::Words(words) = body else { continue };
            if lines.len() == MAX_LINES {
                return Err(name.error(format!("this passes the limit of {MAX_LINES} such lines")));
            }
            let words = words.iter().map(|word| word.as_str().to_owned()).collect();
            // `NAME`, or `NAME for FRAMEWORK`.
            let mut head = name.as_str().split_whitespace();
            let pattern = format!(".{}.", head.next().unwrap_or_default());
            let only_for =
                head.last().and_then(|word| Framework::ALL.into_iter().find(|it| it.name() == word));
            lines.push(Line { kind: *kind, pattern, words, only_for, built_in: name.text.built_in });
        }
        lines.sort_by_key(|line| Reverse(line.pattern.len()));
        Ok(Self { lines })
    }

    /// Without the built-in lines that have a `for`.
    pub fn without_built_in_exceptions(&self) -> Self {
        let lines = self.lines.iter().filter(|line| !(line.built_in && line.only_for.is_some()));
        Self { lines: lines.cloned().collect() }
    }

    /// The lines that hold for a framework. Of two for the same words, a user's counts, and then the narrower.
    pub fn of(&self, framework: Framework) -> Self {
        let holds =
            |line: &&Line| line.only_for.is_none_or(|only| only == framework || only == framework.parent());
        let rank = |line: &Line| (!line.built_in, line.only_for == Some(framework), line.only_for.is_some());
        let is_outranked = |line: &Line| {
            let mut rivals =
                self.lines(line.kind).filter(holds).filter(|other| other.pattern == line.pattern);
            rivals.any(|other| rank(other) > rank(line))
        };
        Self { lines: self.lines.iter().filter(holds).filter(|line| !is_outranked(line)).cloned().collect() }
    }

    fn lines(&self, kind: DefinitionKind) -> impl Iterator<Item = &Line> {
        self.lines.iter().filter(move |line| line.kind == kind)
    }

    pub fn depth(&self, key: &str, role: Option<Role>, section: Section, layer: Option<Layer>) -> Depth {
        if let Some(Layer { index, count, pipelined: true, .. }) = layer {
            return Depth::Layer { index, count };
        }
        let dotted = format!(".{key}.");
        let is_last = match self.lines(DefinitionKind::Stage).find(|line| dotted.starts_with(&line.pattern)) {
            Some(line) => line.words[0] == "last",
            None => section == Section::Mtp || (section == Section::Language && role == Some(Role::Head)),
        };
        if is_last { Depth::Last } else { Depth::First }
    }

    /// The name in memory of a key, or of a module, in this layer.
    pub fn name(&self, key: &str, layer: Option<Layer>, depth: Depth, has_experts: bool) -> MemoryName {
        let mut spellings =
            vec![format!(".{}.", layer.and_then(|layer| with_layer(key, layer)).as_deref().unwrap_or(key))];
        for Line { pattern, words, .. } in self.lines(DefinitionKind::Memory) {
            let is_for_experts = || words.iter().any(|word| word.contains(EXPERT));
            if spellings[0].contains(pattern) && (has_experts || !is_for_experts()) {
                let pairs = spellings.iter().flat_map(|name| words.iter().map(move |word| (name, word)));
                let renamed = pairs.map(|(name, word)| name.replacen(pattern, &format!(".{word}."), 1));
                spellings = renamed.take(MAX_NAMES).collect();
            }
        }
        let spellings = spellings.iter().map(|name| name.trim_matches('.').to_owned()).collect();
        MemoryName { spellings, layer: layer.map_or(0, |layer| layer.index), depth }
    }

    /// The parameter that a key holds, or holds a part of: `in_proj.weight` for `in_proj.weight.z`.
    pub fn parameter_of<'a>(&self, key: &'a str) -> &'a str {
        let dotted = format!(".{key}.");
        let end = |line: &Line| Some(dotted.rfind(&line.pattern)? + line.pattern.len() - "..".len());
        &key[..self.lines(DefinitionKind::Parts).find_map(end).unwrap_or(key.len())]
    }

    /// Takes the keys of a parameter's parts in the order of their rules, and gives their indices in that of memory.
    pub fn in_order(&self, parameter: &str, keys: &[&str]) -> Result<Vec<usize>> {
        let dotted = format!(".{parameter}.");
        let parts: Vec<&str> = keys.iter().map(|key| key.strip_prefix(&dotted[1..]).unwrap_or(key)).collect();
        let has_query = parts.contains(&QUERY);
        let applies = |line: &&Line| dotted.ends_with(&line.pattern) || (has_query && line.words[0] == QUERY);
        for Line { words, .. } in self.lines(DefinitionKind::Parts).filter(applies) {
            let order = words.iter().filter_map(|word| parts.iter().position(|part| part == word));
            let order: Vec<usize> = order.collect();
            // A line with further parts may be meant for another module: `alpha, beta` need not be those two.
            let is_certain = has_query || words.len() == parts.len() || order.is_sorted();
            if order.len() == parts.len() && is_certain {
                return Ok(order);
            }
        }
        let ending = parameter.rmatch_indices('.').nth(1).map_or(parameter, |(dot, _)| &parameter[dot + 1..]);
        bail!(
            "{parameter} is stored in parts, and the mapping does not say in which order a rank holds them";
            "add the line `parts {ending} = {}`, with the parts in the order that they have in memory", parts.join(", ")
        )
    }
}

/// A key with [`LAYER`] for its layer's number, which a stacked key lacks.
fn with_layer(key: &str, layer: Layer) -> Option<String> {
    let (before, after) = key.split_at_checked(layer.offset)?;
    Some(match layer.stacked {
        true => format!("{before}{LAYER}.{}", after.trim_start_matches('.')),
        false => format!("{before}{LAYER}{}", after.strip_prefix(&layer.index.to_string())?),
    })
}
