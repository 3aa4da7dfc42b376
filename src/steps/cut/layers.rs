//! Keeps some of the decoder's layers, in any order.

use regex::Regex;

use super::layer_keys::Kept;
use super::rename::rename;
use crate::error::{Error, Result, counted, ensure};
use crate::forward::hf_network;
use crate::glob::any_matches;
use crate::mapping::Slot;
use crate::model::Network;
use crate::open::{Layers, Model, OpenOptions};
use crate::steps::merge::Report;
use crate::tensor::Tensor;

pub const MOST_LAYERS: usize = 4096;
const OTHER_LAYERS: &str =
    "choose layers that keep their places in the model's pattern, such as the first ones";

pub fn keep_layers(model: &mut Model, layers: &[usize], options: &OpenOptions) -> Result<Report> {
    let (all, mut report) = (Layers::of(model), Report::default());
    ensure!((1..=MOST_LAYERS).contains(&layers.len()), "a model must have from 1 to {MOST_LAYERS} layers");
    let last = layers.iter().max().unwrap_or(&0);
    ensure!(
        *last < all.count,
        "there is no layer {last}: the model has {}, counted from 0",
        counted(all.count, "layer")
    );
    if layers.iter().copied().eq(0..all.count) {
        return Ok(report);
    }
    model.mapped()?;
    let (kept, before) = (Kept { layers, depth: all.count }, hf_network(model));
    let new_names = |name: &str| match all.of_tensor(name) {
        Some(layer) => kept.numbers_of(layer).into_iter().map(|new| all.renumbered(name, new)).collect(),
        None => vec![name.to_owned()],
    };
    report.left_out =
        model.checkpoint.tensors.keys().filter(|name| new_names(name).is_empty()).cloned().collect();
    report.warnings.extend(kept.warnings(&model.checkpoint.config));
    model.checkpoint.config = kept.config(&model.checkpoint.config);

    let in_entry = Regex::new(r"^(.*?layers\\?\.)(\d+)($|[.\\$*].*)").map_err(Error::new)?;
    rename(model, options, new_names, |entry| {
        let found = in_entry.captures(entry).filter(|it| !any_matches("*vis* *audio* *mtp*", &it[1]));
        let Some((found, layer)) = found.and_then(|it| it[2].parse().ok().map(|layer| (it, layer))) else {
            return vec![entry.to_owned()];
        };
        kept.numbers_of(layer).into_iter().map(|new| format!("{}{new}{}", &found[1], &found[3])).collect()
    })?;
    let refusal = |error: Error| {
        Error::new(format!("the config cannot describe these layers: {error}")).hint(OTHER_LAYERS)
    };
    cut_tables(model, &kept).and_then(|()| model.check()).map_err(refusal)?;
    match before {
        Ok(before) => {
            hf_network(model).and_then(|after| check_settings(&before, &after, layers)).map_err(refusal)?
        }
        Err(error) => {
            report.warnings.push(format!("zoo cannot check that each layer keeps its settings: {error}"))
        }
    }
    report.notes.push(format!("took {} of the model's {}", counted(layers.len(), "layer"), all.count));
    Ok(report)
}

/// A tensor outside the layers may have a block for each of them, as per-layer embeddings do.
fn cut_tables(model: &mut Model, kept: &Kept) -> Result<()> {
    let (rules, layers) = (&model.mapped.as_ref().map_err(Error::clone)?.layout.rules, Layers::of(model));
    let slots = rules.iter().filter(|rule| rule.hf.len() == 1).flat_map(|rule| &rule.hf[0].slots);
    for slot in slots.filter(|slot: &&Slot| layers.of_tensor(&slot.name(0)).is_none()) {
        let Some(tensor) = model.checkpoint.tensors.get_mut(&slot.name(0)) else { continue };
        for (axis, (have, want)) in tensor.shape().to_vec().into_iter().zip(slot.shape()).enumerate() {
            let block = have / kept.depth;
            // With as many layers as before, only the name tells such a table from any other.
            let is_table = have != want
                || (slot.name(0).contains("per_layer")
                    && axis == blocks_axis(&slot.name(0))
                    && tensor.shape().len() == 2);
            if is_table && have == block * kept.depth && want == block * kept.layers.len() {
                let blocks =
                    kept.layers.iter().map(|layer| tensor.slice(axis, layer * block..(layer + 1) * block));
                *tensor = Tensor::concat(blocks.collect::<Result<_>>()?, axis)?;
            }
        }
    }
    Ok(())
}

/// An embedding has its outputs along its columns, and a linear layer along its rows.
fn blocks_axis(name: &str) -> usize {
    usize::from(name.contains("embed"))
}

/// Windows and RoPE show in no shape, so each layer is compared as the forward pass reads it.
fn check_settings(before: &Network, after: &Network, layers: &[usize]) -> Result<()> {
    for (new, &old) in layers.iter().enumerate() {
        let (was, is) = (before.settings_of(old), after.settings_of(new));
        let changed = is.iter().find(|it| !was.contains(it)).or(was.iter().find(|it| !is.contains(it)));
        ensure!(
            changed.is_none(),
            "as layer {new}, layer {old} would have another {}",
            changed.map_or("", |it| it.0)
        );
    }
    Ok(())
}
