//! The words with which a mapping says when one of its rules for loaders holds.
//!
//! A [`Condition`] is words that must all hold for an [`Output`]: `fp8 !block quantized:experts` is FP8 by
//! channel or by tensor, with routed experts among the weights. `a|b` is either word.

use std::collections::BTreeMap;

use super::select::Selection;
use crate::checkpoint::{leaf_of, parents_of};
use crate::error::{Result, bail};
use crate::glob::has_parts;
use crate::mapping::{Role, Section};
use crate::quant::{Codec, Container, Fp8, Int4, Scheme, Strategy};
use crate::tensor::DType;

/// A quantized model, or its MTP layers, as an engine meets it.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub scheme: &'a Scheme,
    pub selection: &'a Selection,
    pub shares_scales: bool,
    /// Whether the MTP layers are meant, and not the others.
    pub is_draft: bool,
    /// Whether the engine has one name for a plain module and for a quantized one.
    pub has_clash: bool,
}

type Test = fn(&Output) -> bool;

const WORDS: [(&str, Test); 21] = [
    ("int4", |it| matches!(it.scheme.codec, Codec::Int4(_))),
    ("int8", |it| it.scheme.codec == Codec::Int8),
    ("fp8", |it| it.fp8_strategy().is_some()),
    ("mxfp8", |it| it.scheme.codec == Codec::Mxfp8),
    ("mxfp4", |it| matches!(it.scheme.codec, Codec::Mxfp4 { .. })),
    ("nvfp4", |it| matches!(it.scheme.codec, Codec::Nvfp4 { .. })),
    ("block", |it| it.block().is_some()),
    ("byte_scales", |it| matches!(it.scheme.codec, Codec::Fp8(Fp8 { scale_dtype: DType::U8, .. }))),
    ("channel", |it| it.scheme.codec.strategy() == Strategy::Channel),
    ("tensor", |it| it.fp8_strategy() == Some(Strategy::Tensor)),
    ("asymmetric", |it| matches!(it.scheme.codec, Codec::Int4(Int4 { asymmetric: true, .. }))),
    ("compressed", |it| it.scheme.container == Container::CompressedTensors),
    ("stacked", |it| it.scheme.is_stacked()),
    ("static", |it| it.scheme.static_inputs),
    ("cache", |it| it.scheme.kv_cache),
    ("unshared", |it| !it.shares_scales),
    ("draft", |it| it.is_draft),
    ("clash", |it| it.has_clash),
    ("ragged_rows", |it| it.ragged(0).next().is_some()),
    ("ragged_columns", |it| it.ragged(1).next().is_some()),
    ("straddling", |it| it.ragged(0).any(|name| it.selection.is_followed(name))),
];

impl<'a> Output<'a> {
    pub fn new(scheme: &'a Scheme, selection: &'a Selection, shares_scales: bool) -> Self {
        Self { scheme, selection, shares_scales, is_draft: false, has_clash: false }
    }

    fn fp8_strategy(&self) -> Option<Strategy> {
        let Codec::Fp8(Fp8 { strategy, .. }) = self.scheme.codec else { return None };
        Some(strategy)
    }

    fn block(&self) -> Option<[usize; 2]> {
        let Strategy::Block(block) = self.fp8_strategy()? else { return None };
        Some(block)
    }

    /// The weights that could be quantized, and whether they are.
    pub(super) fn weights(&self) -> impl Iterator<Item = (&str, bool)> {
        let Selection { tensors, kinds, chosen, .. } = self.selection;
        tensors.keys().filter_map(|name| {
            let kind = kinds.get(name).filter(|kind| (kind.section == Section::Mtp) == self.is_draft)?;
            let is_weight = matches!(kind.role, Role::Linear | Role::Expert) && !name.ends_with("bias");
            let is_chosen = chosen.contains(name);
            (is_weight || is_chosen).then_some((name.as_str(), is_chosen))
        })
    }

    /// The quantized weights that end within a block along an axis.
    fn ragged(&self, axis: usize) -> impl Iterator<Item = &str> {
        self.block().into_iter().flat_map(move |block| {
            let is_ragged = move |shape: &[usize]| shape.get(axis).is_some_and(|len| len % block[axis] != 0);
            let is_meant = |name: &str| (self.selection.kinds[name].section == Section::Mtp) == self.is_draft;
            let ragged = self.selection.tensors.iter().filter(move |(_, tensor)| is_ragged(tensor.shape()));
            let names = ragged.map(|(name, _)| name.as_str());
            names.filter(move |name| self.selection.chosen.contains(*name) && is_meant(name))
        })
    }

    /// Whether some module has both quantized and plain weights in its children of these names.
    fn mixes(&self, children: &[String]) -> bool {
        let mut first_seen = BTreeMap::new();
        self.weights().any(|(name, is_chosen)| {
            let child = parents_of(name).find(|module| children.iter().any(|it| it == leaf_of(module)));
            let parent = child.map(|child| &child[..child.len() - leaf_of(child).len()]);
            parent.is_some_and(|parent| *first_seen.entry(parent).or_insert(is_chosen) != is_chosen)
        })
    }
}

/// Each entry is the words of which one must hold.
pub struct Condition(Vec<Vec<Word>>);

enum Word {
    Plain(Test),
    Not(Box<Word>),
    /// Some weight under this pattern is quantized, or is not.
    Has {
        pattern: String,
        quantized: bool,
    },
    Mixed(Vec<String>),
}

impl Condition {
    pub fn parse(text: &str) -> Result<Self> {
        let either = |words: &str| words.split('|').map(Word::parse).collect();
        text.split_whitespace().map(either).collect::<Result<_>>().map(Self)
    }

    pub fn holds(&self, output: &Output) -> bool {
        self.0.iter().all(|either| either.iter().any(|word| word.holds(output)))
    }
}

impl Word {
    fn parse(text: &str) -> Result<Self> {
        let word = text.strip_prefix('!').unwrap_or(text);
        let known = WORDS.iter().find(|(name, _)| *name == word);
        let parsed = match (word.split_once(':'), known) {
            (_, Some((_, test))) => Self::Plain(*test),
            (Some((kind @ ("quantized" | "plain"), parts)), _) if !parts.is_empty() => {
                Self::Has { pattern: parts.to_owned(), quantized: kind == "quantized" }
            }
            (Some(("mixed", names)), _) => Self::Mixed(names.split(',').map(String::from).collect()),
            _ => bail!(
                "{text:?} is no condition";
                "use {}, quantized:NAME, plain:NAME or mixed:NAME,NAME", WORDS.map(|(name, _)| name).join(", ")
            ),
        };
        Ok(if word == text { parsed } else { Self::Not(Box::new(parsed)) })
    }

    fn holds(&self, output: &Output) -> bool {
        match self {
            Self::Plain(test) => test(output),
            Self::Not(word) => !word.holds(output),
            Self::Has { pattern, quantized } => {
                let has_parts = has_parts(pattern);
                // A family may have another name for the module of its experts.
                let is_meant = |name: &str| {
                    has_parts(name) || (pattern == "experts" && output.selection.is_expert(name))
                };
                output.weights().any(|(name, is_chosen)| is_chosen == *quantized && is_meant(name))
            }
            Self::Mixed(children) => output.mixes(children),
        }
    }
}
