//! What those who load a quantized model are told of it, and which forms they cannot take.

use serde_json::Value;

use super::Open;
use super::select::Selection;
use crate::checkpoint::module_of;
use crate::config::Config;
use crate::error::{Result, bail, ensure};
use crate::mapping::{Family, Section};
use crate::option::{IGNORE, KV_CACHE, MXFP4};
use crate::quant::{Codec, Container, Fp8, Int4, Scheme, SkipList, Strategy, quantization_config};

/// The groups that engines have kernels for, in the order of preference.
const SERVED_GROUPS: [usize; 3] = [128, 64, 32];

/// Settles what the user left open, so that engines can serve the selection.
pub fn choose(mut scheme: Scheme, open: Open, selection: &Selection) -> Scheme {
    if let Codec::Int4(int4) = &mut scheme.codec
        && open.group
    {
        int4.group = Some(largest_group(selection));
    }
    let _ = open.strategy;
    scheme
}

/// The largest served group that divides every chosen matrix, or else the smallest, which then fails.
fn largest_group(selection: &Selection) -> usize {
    let divides =
        |group: &usize| selection.shapes().all(|(_, shape)| shape.last().is_some_and(|len| len % group == 0));
    let [.., smallest] = SERVED_GROUPS;
    SERVED_GROUPS.into_iter().find(divides).unwrap_or(smallest)
}

/// Refuses what nothing loads, and returns a note for each thing that only some loaders take.
pub fn check(
    scheme: &Scheme,
    selection: &Selection,
    family: &Family,
    config: &Config,
) -> Result<Vec<String>> {
    let (model_type, only_mxfp4) = (config.model_type()?, family.loads_mxfp4(config)?);
    if scheme.is_stacked() {
        let owners = selection.loaders.mxfp4_owners.join(" and ");
        ensure!(only_mxfp4, "nothing loads {owners}'s form of MXFP4 for {model_type}"; "use {MXFP4}");
        ensure!(!scheme.kv_cache, "{owners}'s form of MXFP4 has no scales for the cache"; "leave out {KV_CACHE}");
        return Ok(Vec::new());
    }
    let expert = selection.chosen.iter().find(|name| selection.is_expert(name));
    if let Some(name) = expert.filter(|_| only_mxfp4) {
        bail!(
            "{name}: loaders of {model_type} take its experts quantized only as MXFP4";
            "use {MXFP4}, or quantize the rest with {IGNORE} experts"
        );
    }

    let mut notes = Vec::new();
    for part in
        family.texts("loaders.fused_modules", config)?.iter().flat_map(|entry| entry.split_whitespace())
    {
        let ending = format!(".{part}.weight");
        if !selection.tensors.keys().any(|name| name.ends_with(&ending)) {
            notes.push(format!("the mapping's fused_modules has {part}, which matches no module"));
        }
    }
    match scheme.codec {
        Codec::Int4(Int4 { group, asymmetric, .. }) => {
            if group.is_some_and(|group| !SERVED_GROUPS.contains(&group)) {
                notes.push("the Marlin kernels of vLLM and SGLang take only groups of 32, 64 and 128".into());
            }
            if asymmetric && expert.is_some() {
                notes.push("many versions of vLLM and SGLang refuse asymmetric experts".into());
            }
        }
        Codec::Fp8(Fp8 { strategy: Strategy::Tensor, .. }) if scheme.container == Container::Fp8 => {
            notes.push("do not load it in transformers, which passes over per-tensor scales".into());
        }
        _ => {}
    }
    if expert.is_some() && !family.loads_split_experts(config)? {
        notes.push(format!(
            "do not load it in transformers, which passes over {model_type}'s experts when they are stored one by one"
        ));
    }
    Ok(notes)
}

/// The `quantization_config` that describes a selection written in `scheme`.
pub fn config_block(scheme: &Scheme, selection: &Selection) -> Result<Value> {
    let block = quantization_config(scheme);
    let mut list = SkipList::of(&block)?;
    let loaders = &selection.loaders;
    let of_scheme = loaders.mxfp4_skipped.iter().filter(|_| scheme.is_stacked());
    of_scheme.chain(&loaders.skipped).try_for_each(|entry| list.add(entry))?;
    if let Some(name) = selection.chosen.iter().find(|name| list.skips(module_of(name))) {
        bail!(
            "the mapping has loaders skip {}, which would be quantized", module_of(name);
            "take it out of the mapping's skipped modules, or leave it out with {IGNORE}"
        );
    }
    for (name, tensor) in selection.tensors.iter().filter(|(name, _)| !selection.chosen.contains(*name)) {
        let kind = selection.kinds.get(name);
        let is_expert = selection.is_expert(name) && !name.ends_with("bias");
        let is_matrix = name.ends_with(".weight") && tensor.shape().len() >= 2;
        if is_expert || (is_matrix && !scheme.is_stacked()) {
            list.add_tensor(name, loaders)?;
        }
        if is_matrix && kind.is_none_or(|kind| kind.section != Section::Mtp) {
            loaders.loaded_names(module_of(name)).try_for_each(|module| list.add(&module))?;
        }
    }
    Ok(list.write(&block, |_| true))
}
