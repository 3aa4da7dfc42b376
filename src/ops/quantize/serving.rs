//! What serving engines need of a quantized model: its skip list, and slices that fit its blocks.

use serde_json::Value;

use super::select::{Selection, fused_module, leaf_of};
use crate::config::Config;
use crate::error::Result;
use crate::mapping::{Layout, Mark, Role, Section};
use crate::quant::{Fp8, Int4, Scheme, SkipList, Strategy, module_of, quantization_config};

const TP_SIZES: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];

/// The `quantization_config` that describes a selection written in `scheme`.
pub fn describe(scheme: &Scheme, selection: &Selection) -> Result<Value> {
    let block = quantization_config(scheme);
    let mut list = SkipList::of(&block)?;
    if *scheme == Scheme::Mxfp4 {
        let released = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"];
        released.into_iter().try_for_each(|entry| list.add(entry))?;
    }
    // A tied head has no tensor, but is a linear layer to whoever loads it.
    list.add("lm_head")?;
    for (name, tensor) in selection.tensors.iter().filter(|(name, _)| !selection.chosen.contains(*name)) {
        let kind = selection.kinds.get(name);
        let is_expert = kind.is_some_and(|kind| kind.role == Role::Expert) && !name.ends_with("bias");
        let is_matrix = name.ends_with(".weight") && tensor.shape().len() >= 2;
        if is_expert || (is_matrix && *scheme != Scheme::Mxfp4) {
            list.add_tensor(name)?;
        }
        if is_matrix && kind.is_none_or(|kind| kind.section != Section::Mtp) {
            loaded_names(module_of(name)).try_for_each(|module| list.add(&module))?;
        }
    }
    Ok(list.write(&block))
}

/// What transformers calls a module of a multimodal model that is stored under an older name.
fn loaded_names(module: &str) -> impl Iterator<Item = String> {
    const RENAMED: [(&str, &str); 5] = [
        ("visual.", "model.visual."),
        ("vision_tower.", "model.vision_tower."),
        ("vision_tower.vision_model.", "model.vision_tower."),
        ("multi_modal_projector.", "model.multi_modal_projector."),
        ("language_model.model.", "model.language_model."),
    ];
    RENAMED
        .iter()
        .filter_map(move |(stored, loaded)| Some(format!("{loaded}{}", module.strip_prefix(stored)?)))
}

/// The tensor-parallel sizes at which an engine can cut every quantized matrix.
pub struct TpSizes {
    pub sizes: Vec<usize>,
    /// Where routed experts are spread whole over the ranks. `None` if none is quantized.
    pub with_expert_parallelism: Option<Vec<usize>>,
    /// The first matrix that rules a size out, and that size.
    pub limit: Option<(String, usize)>,
}

impl TpSizes {
    pub fn of(scheme: &Scheme, selection: &Selection, layout: &Layout, config: &Config) -> Result<Self> {
        let heads = config.size("num_attention_heads")?.unwrap_or(1);
        let kv_heads = config.size("num_key_value_heads")?.unwrap_or(heads).max(1);
        let [row_unit, column_unit] = match scheme {
            Scheme::Int4(Int4 { group, .. }) => [1, group.unwrap_or(8)],
            Scheme::Fp8(Fp8 { strategy: Strategy::Block(block), .. }) => *block,
            // Engines pad MXFP4 slices.
            Scheme::Fp8(_) | Scheme::Mxfp4 => [1, 1],
        };
        let is_expert = |name: &str| selection.kinds[name].role == Role::Expert;
        let fits = |name: &str, tp: usize| {
            let &[rows, columns] = selection.tensors[name].shape() else { return true };
            let slots =
                layout.rules[selection.kinds[name].rule].sharded.iter().take(1).flat_map(|form| &form.slots);
            let is_cut = |from_end: usize| {
                let axes = slots.clone().filter_map(|slot| slot.axes.iter().rev().nth(from_end));
                axes.flatten().any(|segment| matches!(segment.mark, Some(Mark::Tp | Mark::Etp)))
            };
            // KV heads are repeated, never cut.
            let ways = if matches!(leaf_of(name), "k_proj" | "v_proj") { tp.min(kv_heads) } else { tp };
            let is_followed = fused_module(name).is_some_and(|(parent, parts)| {
                let later = parts.iter().skip_while(|part| **part != leaf_of(name)).skip(1);
                later.into_iter().any(|part| selection.chosen.contains(&format!("{parent}.{part}.weight")))
            });
            // One rule may hold both kinds of matrix; those that engines fuse are cut by rows.
            if ways > 1 && is_cut(0) && fused_module(name).is_none() {
                columns.is_multiple_of(ways * column_unit)
            } else if ways > 1 && is_cut(1) {
                rows.is_multiple_of(ways * row_unit)
            } else {
                !is_followed || rows.is_multiple_of(row_unit)
            }
        };
        let possible = TP_SIZES.into_iter().filter(|&tp| {
            heads.is_multiple_of(tp) && (kv_heads.is_multiple_of(tp) || tp.is_multiple_of(kv_heads))
        });
        let misfit = |tp: usize, expert_tp: usize| {
            selection.chosen.iter().find(|name| !fits(name, if is_expert(name) { expert_tp } else { tp }))
        };
        let has_experts = selection.chosen.iter().any(|name| is_expert(name));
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
            text += "; try a smaller --group-size, or FP8 with --strategy channel";
        }
        if let Some(sizes) = self.with_expert_parallelism.as_ref().filter(|sizes| **sizes != self.sizes) {
            text += &format!("; with expert parallelism, at TP {}", list(sizes));
        }
        text
    }
}
