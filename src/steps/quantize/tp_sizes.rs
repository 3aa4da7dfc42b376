//! The tensor-parallel sizes at which a quantized model can be served.

use super::select::Selection;
use crate::config::Config;
use crate::error::Result;
use crate::mapping::{Layout, Mark};
use crate::option::{GROUP_SIZE, STRATEGY};
use crate::quant::{Codec, Int4, Scheme, Strategy};

const TP_SIZES: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];

/// The sizes at which an engine can cut every quantized matrix.
pub struct TpSizes {
    pub sizes: Vec<usize>,
    /// Where routed experts are spread whole over the ranks. `None` if none is quantized.
    pub with_expert_parallelism: Option<Vec<usize>>,
    /// The first matrix that rules a size out, and that size.
    limit: Option<(String, usize)>,
}

impl TpSizes {
    pub fn of(scheme: &Scheme, selection: &Selection, layout: &Layout, config: &Config) -> Result<Self> {
        let heads = config.size("num_attention_heads")?.unwrap_or(1);
        let kv_heads = config.size("num_key_value_heads")?.unwrap_or(heads).max(1);
        let slicing = Slicing { scheme, selection, layout, kv_heads };
        let possible = TP_SIZES.into_iter().filter(|&tp| {
            heads.is_multiple_of(tp) && (kv_heads.is_multiple_of(tp) || tp.is_multiple_of(kv_heads))
        });
        let misfit = |tp: usize, expert_tp: usize| {
            let ways = |name: &str| if selection.is_expert(name) { expert_tp } else { tp };
            selection.chosen.iter().find(|name| !slicing.fits(name, ways(name)))
        };
        let has_experts = selection.chosen.iter().any(|name| selection.is_expert(name));
        Ok(Self {
            sizes: possible.clone().filter(|&tp| misfit(tp, tp).is_none()).collect(),
            with_expert_parallelism: has_experts
                .then(|| possible.clone().filter(|&tp| misfit(tp, 1).is_none()).collect()),
            limit: possible.clone().find_map(|tp| Some((misfit(tp, tp)?.clone(), tp))),
        })
    }

    pub fn describe(&self) -> String {
        let list = |sizes: &[usize]| sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        let mut text = match self.sizes.as_slice() {
            [] => "vLLM and SGLang, which fuse modules, cannot serve it at any TP size".to_owned(),
            sizes => format!("it can be served at TP {}", list(sizes)),
        };
        if let Some((name, tp)) = &self.limit {
            text += &format!(" (at TP {tp}, {name} does not split into whole groups or blocks)");
        }
        if self.sizes.is_empty() {
            text += &format!("; try INT4 with a smaller {GROUP_SIZE}, or FP8 with {STRATEGY} channel");
        }
        if let Some(sizes) = self.with_expert_parallelism.as_ref().filter(|sizes| **sizes != self.sizes) {
            text += &format!("; with expert parallelism, at TP {}", list(sizes));
        }
        text
    }
}

/// How engines cut the chosen matrices.
struct Slicing<'a> {
    scheme: &'a Scheme,
    selection: &'a Selection,
    layout: &'a Layout,
    kv_heads: usize,
}

impl Slicing<'_> {
    /// Whether each of `tp` ranks gets whole groups or blocks of a matrix.
    fn fits(&self, name: &str, tp: usize) -> bool {
        let Self { scheme, selection, layout, kv_heads } = *self;
        let [row_unit, column_unit] = match (scheme.codec, scheme.codec.strategy()) {
            // Engines pad the slices of stacked experts.
            _ if scheme.is_stacked() => [1, 1],
            (Codec::Int4(Int4 { group: None, .. }), _) => [1, 8],
            (_, Strategy::Block(block)) => block,
            _ => [1, 1],
        };
        let &[rows, columns] = selection.tensors[name].shape() else { return true };
        let slots =
            layout.rules[selection.kinds[name].rule].sharded.iter().take(1).flat_map(|form| &form.slots);
        let is_cut = |from_end: usize| {
            let axes = slots.clone().filter_map(|slot| slot.axes.iter().rev().nth(from_end));
            axes.flatten().any(|segment| matches!(segment.mark, Some(Mark::Tp | Mark::Etp)))
        };
        // KV heads are repeated, never cut.
        let ways = if selection.loaders.is_kv(name) { tp.min(kv_heads) } else { tp };
        let fused = selection.loaders.fused_module(name);
        // One rule may hold both kinds of matrix; those that engines fuse are cut by rows.
        if ways > 1 && is_cut(0) && fused.is_none() {
            columns.is_multiple_of(ways * column_unit)
        } else if ways > 1 && is_cut(1) {
            rows.is_multiple_of(ways * row_unit)
        } else {
            !selection.is_followed(name) || rows.is_multiple_of(row_unit)
        }
    }
}
