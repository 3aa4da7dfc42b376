//! Merges LoRA adapters and MTP layers into an opened model.
//!
//! An [`Adapter`] is added to the *base*. MTP layers are *grafted* on from a *donor*, stripped off, or
//! extracted as a *draft* model. Each gives a [`Report`] of what changed.

mod adapter;
mod beside;
mod bridge;
mod classifier;
mod diffusion;
mod donor;
mod draft;
mod lora;
mod mtp;
mod paddle;
mod peft_folder;
mod requantization;
mod run_config;
mod state_dict;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use self::adapter::read_adapter;
use self::donor::open_donor;
pub use self::draft::extract_mtp;
pub use self::lora::{merge_adapters, unmerged};
use self::mtp::graft_mtp;
pub use self::mtp::strip_mtp;
pub use self::requantization::{Requantization, requantization};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::engine::Plan;
use crate::error::{AddContext, Result, ensure};
use crate::format::hf;
use crate::hub;
use crate::lora::Adapter;
use crate::open::{Located, Model, OpenOptions};

/// What a merge did to a model.
#[derive(Debug, Default)]
pub struct Report {
    /// The tensors that are new or have new values.
    pub changed: BTreeSet<String>,
    pub left_out: Vec<String>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    /// The changed weights of a quantized model, before any rounding.
    pub exact: Tensors,
}

impl Report {
    pub fn extend(&mut self, later: Self) {
        self.changed.extend(later.changed);
        self.left_out.extend(later.left_out);
        self.notes.extend(later.notes);
        self.warnings.extend(later.warnings);
        self.exact.extend(later.exact);
    }

    /// After a graft into a model that stays quantized.
    pub fn note_plain_mtp(&mut self, model: &Model) {
        let is_quantized = |name| model.quantization.as_ref().is_some_and(|it| it.weights.contains_key(name));
        if !self.changed.iter().any(is_quantized) {
            self.notes.push("the MTP layers are stored unquantized, and are on the skip list".into());
        }
    }
}

/// Gives a model, which was opened from `base`, the MTP layers of a donor.
pub fn graft(model: &mut Model, base: &Path, donor: &Path, options: &OpenOptions) -> Result<Report> {
    model.mapped().context(base.display())?;
    let opened = open_donor(donor, model, base, options)?;
    graft_mtp(model, &opened).with_context(|| format!("the donor {}", donor.display()))
}

/// Whether a trainer saved an adapter without its base.
pub fn holds_only_an_adapter(found: &Located) -> bool {
    bridge::is_bridge_adapter(&found.folder.path) || state_dict::holds_only_an_adapter(found)
}

/// The plan of a PEFT folder with a trainer's adapter, the number of its tensors, and the warnings.
pub fn export_adapter(found: &Located, options: &OpenOptions) -> Result<(Plan, usize, Vec<String>)> {
    let path = &found.folder.path;
    if bridge::is_bridge_adapter(path) {
        bridge::export(path, options)
    } else {
        state_dict::export(path, options)
    }
}

/// Reads the adapters at some paths, each with its scale.
pub fn read_adapters(
    scaled: &[(PathBuf, f32)],
    base: &Model,
    options: &OpenOptions,
) -> Result<Vec<(Adapter, f32)>> {
    let paths: Vec<PathBuf> = scaled.iter().map(|(path, _)| path.clone()).collect();
    let read = |(path, scale): &(PathBuf, f32)| {
        ensure!(scale.is_finite(), "the scale of {} is {scale}", path.display());
        Ok((read_adapter(path, &paths, base, options)?, *scale))
    };
    scaled.iter().map(read).collect()
}

/// An adapter that lies beside the base's weights travels with them, unless it is merged into them.
pub fn drop_merged_adapters(
    model: &mut Model,
    scaled: &[(PathBuf, f32)],
    options: &OpenOptions,
) -> Result<()> {
    for (adapter, _) in scaled {
        if model.checkpoint.side_files.contains_key(hf::ADAPTER_CONFIG) {
            let folder = hub::find(adapter, options.download)?;
            hf::remove_merged_adapter(&mut model.checkpoint.side_files, &folder)?;
        }
    }
    Ok(())
}

/// The model in the form that it came in. A quantized weight that was not changed keeps its bytes.
pub fn as_stored(model: &Model) -> Result<Checkpoint> {
    as_stored_with_warnings(model, &mut Vec::new())
}

pub fn as_stored_with_warnings(model: &Model, warnings: &mut Vec<String>) -> Result<Checkpoint> {
    match &model.quantization {
        Some(quantization) => quantization.restore(model.checkpoint.clone(), warnings),
        None => Ok(model.checkpoint.clone()),
    }
}
