//! Adapters on an opened model: merged, or left apart for a forward pass.

use std::collections::BTreeSet;

use super::Report;
use super::classifier::fit_head;
use super::requantization::lost_in_rounding;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::format::Format;
use crate::lora::{Adapted, Adapter, Merged, Unmerged};
use crate::mapping::{Section, Side, is_router_bias};
use crate::model::{Factors, LowRank};
use crate::open::{Mapped, Model};
use crate::tensor::DType;

/// Adds adapters, each with its scale. A changed tensor is rounded once, to `dtype` or else to its own.
/// Every other tensor stays the very same.
pub fn merge_adapters(
    model: &mut Model,
    adapters: &[(Adapter, f32)],
    dtype: Option<DType>,
) -> Result<Report> {
    let mut report = fit_head(model, adapters)?;
    let base = with_embedding(model);
    let unstored: Vec<&String> =
        base.tensors.keys().filter(|name| !model.checkpoint.tensors.contains_key(*name)).collect();
    let adapted = adapt(model, &base, adapters)?;
    let kinds = model.mapped.as_ref().map(|mapped| mapped.layout.kinds_in(&base.tensors)).unwrap_or_default();
    let dtype_of = |name: &str| if is_router_bias(name, kinds.get(name)) { Some(DType::F32) } else { dtype };
    let Merged { checkpoint, changed, untied } = adapted.merged(dtype_of)?;
    report.changed = changed;
    if let Some(quantization) = &model.quantization {
        for name in report.changed.iter().filter(|name| quantization.weights.contains_key(*name)) {
            report.exact.insert(name.clone(), adapted.sum(name, DType::F32)?);
        }
    }
    let rounded = report.changed.iter().filter(|name| !report.exact.contains_key(*name));
    let mut lost = lost_in_rounding(&adapted, rounded, &checkpoint.tensors)?;
    if lost.is_none() && adapted.is_silently_the_base(&report.changed)? {
        lost = Some("the adapter changes no value, so the result equals the base".into());
    }
    report.notes.extend(adapted.notes);
    report.warnings.extend(adapted.warnings.into_iter().chain(lost));
    if let Some(head) = &untied {
        report.notes.push(format!(
            "{head} no longer equals the embedding: it is stored, and tie_word_embeddings is false"
        ));
    }
    model.checkpoint = checkpoint;
    model.remap();
    refresh_mtp_copies(model, &mut report.changed);
    if untied.is_none() {
        for name in unstored {
            model.checkpoint.tensors.remove(name);
            report.changed.remove(name);
        }
    }
    Ok(report)
}

/// Lays adapters over `base`, the tensors of `model`, with what its mapping knows of their names.
fn adapt(model: &Model, base: &Checkpoint, adapters: &[(Adapter, f32)]) -> Result<Adapted> {
    let Ok(Mapped { family, setting, layout }) = &model.mapped else {
        return Adapted::new(base, None, &[], adapters);
    };
    let mut others = family.variants_of(setting.clone())?;
    others.retain(|other| other.variants != setting.variants);
    let variants: Vec<_> =
        others.iter().filter_map(|other| family.expand(&base.config, other).ok()).collect();
    Adapted::new(base, Some(layout), &variants, adapters)
}

/// The model with an embedding of its own, if it is tied and stores only the head.
fn with_embedding(model: &Model) -> Checkpoint {
    let mut checkpoint = model.checkpoint.clone();
    if let Ok(mapped) = &model.mapped {
        checkpoint.tensors = mapped.layout.with_originals(Side::Hf, &checkpoint.tensors);
    }
    checkpoint
}

/// Lets the MTP layers' copies of the embedding and the head follow their originals.
fn refresh_mtp_copies(model: &mut Model, changed: &mut BTreeSet<String>) {
    let tensors = &mut model.checkpoint.tensors;
    for copy in model.mapped.iter().flat_map(|mapped| mapped.layout.aliases_on(Side::Hf)) {
        let is_stale = copy.section == Section::Mtp && changed.contains(&copy.of);
        if is_stale && tensors.contains_key(&copy.name) {
            let original = tensors[&copy.of].clone();
            tensors.insert(copy.name.clone(), original);
            changed.insert(copy.name.clone());
        }
    }
}

/// The base as it runs under the adapters, and their factors: those of the language model or the diffusion
/// transformer, and those of the vision tower. No pass runs any other section.
pub fn unmerged(base: &Model, adapters: &[(Adapter, f32)]) -> Result<(Model, [Factors; 2])> {
    let mut base = base.clone();
    fit_head(&mut base, adapters)?;
    let Unmerged { checkpoint, deltas } = adapt(&base, &with_embedding(&base), adapters)?.unmerged()?;
    let mut model = Model { checkpoint, format: Format::HuggingFace, ..base };
    model.remap();
    let layout = &model.mapped()?.layout;
    let kinds = layout.kinds();
    let mut factors = [Factors::new(), Factors::new()];
    for (name, delta) in deltas {
        let own = match kinds.get(name.as_str()).map(|kind| kind.section) {
            Some(Section::Vision) => &mut factors[1],
            Some(section) if section.is_tower() => continue,
            None if layout.ignores(&name).is_some() => continue,
            _ => &mut factors[0],
        };
        own.insert(name, LowRank { up: delta.left, down: delta.right });
    }
    Ok((model, factors))
}
