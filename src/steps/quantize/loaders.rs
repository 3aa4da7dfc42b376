//! What those who load a quantized model are told of it, and which forms they cannot take.

use serde_json::Value;

use super::QuantizeOptions;
use super::conditions::Output;
use super::limits::{Limit, Rules};
use super::select::Selection;
use crate::checkpoint::{Tensors, module_of};
use crate::config::Config;
use crate::error::{Result, bail, ensure};
use crate::mapping::{Family, Section};
use crate::option::{IGNORE, KV_CACHE, MXFP4, STRATEGY};
use crate::quant::{
    Clash, Codec, Container, Engine, Fp8, Int4, Loaders, Scheme, SkipList, Strategy, quantization_config,
};
use crate::tensor::Tensor;

/// The groups that engines have kernels for, in the order of preference.
const SERVED_GROUPS: [usize; 3] = [128, 64, 32];

/// Settles what the user left open, and keeps plain what engines take only so.
pub fn choose(
    mut scheme: Scheme,
    options: &QuantizeOptions,
    rules: &Rules,
    selection: &mut Selection,
) -> Result<Scheme> {
    match &mut scheme.codec {
        Codec::Int4(int4) if options.open.group => int4.group = Some(largest_group(selection)),
        &mut Codec::Fp8(fp8) => scheme = choose_fp8(scheme, fp8, options, rules, selection),
        _ => {}
    }
    for (reason, names) in rules.kept(&Output::new(&scheme, selection, options.share_scales)) {
        selection.keep(&names, reason)?;
    }
    Ok(scheme)
}

/// The first form that vLLM and SGLang both load: the usual one, the same in compressed-tensors' container,
/// and then scales by channel, which fit any shape.
fn choose_fp8(
    usual: Scheme,
    fp8: Fp8,
    options: &QuantizeOptions,
    rules: &Rules,
    selection: &mut Selection,
) -> Scheme {
    let obstacle = |scheme: &Scheme| {
        let limits = rules.limits(Output::new(scheme, selection, options.share_scales), &[]);
        limits
            .into_iter()
            .find(|it| it.engine != Engine::Transformers && it.cure().is_none() && !it.draft_only)
    };
    let Some(Limit { engine, reason, .. }) = obstacle(&usual) else { return usual };
    let compressed = Scheme { container: Container::CompressedTensors, ..usual };
    let by_channel = Scheme { codec: Codec::Fp8(Fp8 { strategy: Strategy::Channel, ..fp8 }), ..compressed };
    let may_compress = options.open.container || usual == compressed;
    let others = [(compressed, may_compress), (by_channel, may_compress && options.open.strategy)];
    let Some((other, _)) = others.into_iter().find(|(it, is_open)| *is_open && obstacle(it).is_none()) else {
        return usual;
    };
    let form = if other == compressed { "compressed-tensors' container" } else { "a scale for each row" };
    selection.notes.push(format!("it has {form}, as {engine} otherwise {reason}"));
    other
}

/// The largest served group that divides every chosen matrix, or else the smallest, which then fails.
fn largest_group(selection: &Selection) -> usize {
    let divides =
        |group: &usize| selection.shapes().all(|(_, shape)| shape.last().is_some_and(|len| len % group == 0));
    let [.., smallest] = SERVED_GROUPS;
    SERVED_GROUPS.into_iter().find(divides).unwrap_or(smallest)
}

/// Refuses what nothing loads, and returns notes on what is unusual.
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
            "use {MXFP4}"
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
    if let Codec::Int4(Int4 { group: Some(group), .. }) = scheme.codec
        && !SERVED_GROUPS.contains(&group)
    {
        notes.push("the Marlin kernels of vLLM and SGLang take only groups of 32, 64 and 128".into());
    }
    Ok(notes)
}

/// Only SGLang loads a quantized diffusion model, so what it cannot is refused. Returns the note on that.
pub fn check_only_loader(scheme: &Scheme, limits: &[Limit]) -> Result<String> {
    if let Some(Limit { engine, reason, .. }) = limits.iter().find(|limit| limit.cure().is_none()) {
        bail!("nothing would load it as {scheme}: {engine} {reason}"; "use FP8, with {STRATEGY} block or tensor");
    }
    Ok("this form is for SGLang: diffusers does not load it".into())
}

/// The `quantization_config` that describes a selection written in `scheme`, and what its skip list
/// cannot say.
pub fn config_block(scheme: &Scheme, selection: &Selection) -> Result<(Value, Vec<Clash>)> {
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
    let (mut plain, mut loaded) = (Vec::new(), Vec::new());
    for (name, tensor) in selection.tensors.iter().filter(|(name, _)| !selection.chosen.contains(*name)) {
        let kind = selection.kinds.get(name);
        let is_expert = selection.is_expert(name) && !name.ends_with("bias");
        let is_matrix = name.ends_with(".weight") && tensor.shape().len() >= 2;
        if is_expert || (is_matrix && !scheme.is_stacked()) {
            plain.push(name.as_str());
        }
        if is_matrix && kind.is_none_or(|kind| kind.section != Section::Mtp) {
            loaded.extend(loaders.loaded_names(module_of(name)));
        }
    }
    let quantized: Vec<&str> = selection.chosen.iter().map(String::as_str).collect();
    let clashes = list.add_plain(&plain, &quantized, loaders)?;
    loaded.iter().try_for_each(|module| list.add(module))?;
    Ok((list.write(&block, |_| true), clashes))
}

/// The parts of the weight `name`, under the names and in the shapes that loaders want.
/// `is_shared` says whether it has one tensor-wide scale with the weights that engines fuse it with.
pub fn as_loaded(
    parts: Tensors,
    name: &str,
    scheme: &Scheme,
    is_shared: bool,
    loaders: &Loaders,
) -> Result<Tensors> {
    // SGLang takes one scalar for the parts of some fused modules, so they must share it.
    let is_scalar = (is_shared || !scheme.codec.has_tensor_scale()) && loaders.has_scalar_scales(name);
    let shaped =
        |part: Tensor| if is_scalar && part.shape() == [1] { part.reshape(Vec::new()) } else { Ok(part) };
    parts.into_iter().map(|(name, part)| Ok((loaders.part_name(name), shaped(part)?))).collect()
}
