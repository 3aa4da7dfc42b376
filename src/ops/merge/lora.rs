//! Adapters on an opened model: merged, or left apart for a forward pass.

use std::collections::BTreeMap;

use super::Report;
use crate::error::Result;
use crate::format::Format;
use crate::lora::{Adapted, Adapter, Merged, Unmerged};
use crate::mapping::{Role, Section, Side};
use crate::model::LowRank;
use crate::ops::open::Model;
use crate::tensor::DType;

/// Adds adapters, each with its scale. A changed tensor is rounded once, to `dtype` or else to its own.
/// Every other tensor stays the very same.
pub fn merge_adapters(
    model: &mut Model,
    adapters: &[(Adapter, f32)],
    dtype: Option<DType>,
) -> Result<Report> {
    let adapted = Adapted::new(&model.checkpoint, adapters)?;
    let kinds = model.mapped.as_ref().map(|mapped| mapped.layout.kinds()).unwrap_or_default();
    let is_router_bias = |name: &str| kinds.get(name).is_some_and(|kind| kind.role == Role::RouterBias);
    let Merged { checkpoint, changed, untied } =
        adapted.merged(|name| if is_router_bias(name) { Some(DType::F32) } else { dtype })?;
    let mut report = Report { changed, ..Report::default() };
    if let Some(quantization) = &model.quantization {
        for name in report.changed.iter().filter(|name| quantization.weights.contains_key(*name)) {
            report.exact.insert(name.clone(), adapted.sum(name, DType::F32)?);
        }
    }
    (report.notes, report.warnings) = (adapted.notes, adapted.warnings);
    if let Some(head) = untied {
        report.notes.push(format!(
            "{head} no longer equals the embedding: it is stored, and tie_word_embeddings is false"
        ));
    }
    model.checkpoint = checkpoint;
    // Beside a model, it makes transformers look for an adapter to put on top.
    model.checkpoint.side_files.remove(super::adapter::CONFIG);
    model.remap();

    for alias in model.mapped.iter().flat_map(|mapped| &mapped.layout.aliases) {
        let tensors = &mut model.checkpoint.tensors;
        let is_stale =
            alias.side == Side::Hf && alias.section == Section::Mtp && report.changed.contains(&alias.of);
        if is_stale && tensors.contains_key(&alias.name) {
            tensors.insert(alias.name.clone(), tensors[&alias.of].clone());
            report.changed.insert(alias.name.clone());
        }
    }
    Ok(report)
}

/// The base as it runs under the adapters, and the factors for [`crate::model::Network::adapt`].
/// Those of a vision tower are left out, as no pass runs it.
pub fn unmerged(base: &Model, adapters: &[(Adapter, f32)]) -> Result<(Model, BTreeMap<String, LowRank>)> {
    let Unmerged { checkpoint, factors } = Adapted::new(&base.checkpoint, adapters)?.unmerged()?;
    let mut model = Model { checkpoint, format: Format::HuggingFace, ..base.clone() };
    model.remap();
    let layout = &model.mapped()?.layout;
    let kinds = layout.kinds();
    let is_run = |name: &str| {
        kinds.get(name).map_or(layout.ignores(name).is_none(), |kind| kind.section != Section::Vision)
    };
    let factors = factors.into_iter().filter(|(name, _)| is_run(name));
    let factors = factors.map(|(name, (up, down))| (name, LowRank { up, down })).collect();
    Ok((model, factors))
}
