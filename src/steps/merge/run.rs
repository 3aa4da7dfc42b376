//! Merges from start to end: on the way of another command, or as `zoo merge` does them.

use std::path::{Path, PathBuf};

use super::adapter::read_adapter;
use super::donor::open_donor;
use super::draft::extract_mtp;
use super::lora::merge_adapters;
use super::mtp::{graft_mtp, strip_mtp};
use super::requantization::{Requantization, requantization};
use super::{Report, as_stored};
use crate::checkpoint::Checkpoint;
use crate::error::{AddContext, Result, bail, counted};
use crate::format::hf;
use crate::hub;
use crate::lora::Adapter;
use crate::open::{Changes, Model, OpenOptions};

/// What to merge into a model: first the donor's MTP layers, then the adapters in their order.
pub struct Request<'a> {
    /// Where the model was opened from, and how. Sums are rounded to `options.dtype`.
    pub base: &'a Path,
    pub options: &'a OpenOptions,
    pub donor: Option<&'a Path>,
    pub adapters: &'a [PathBuf],
    /// None, one for all adapters, or one for each.
    pub scales: &'a [f32],
}

/// The part of a model that `zoo merge` writes.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    All,
    AllButMtp,
    OnlyMtp,
}

/// The result of `zoo merge`, quantized as its base was.
pub struct Merged {
    pub checkpoint: Checkpoint,
    /// How many tensors it has, not counting scales.
    pub tensors: usize,
    pub report: Report,
    pub changes: Changes,
    pub requantization: Option<Requantization>,
}

impl Request<'_> {
    pub fn apply(&self, model: &mut Model) -> Result<Report> {
        self.drop_merged_adapter(model)?;
        let mut report = self.donor.map(|donor| self.graft(model, donor)).transpose()?.unwrap_or_default();
        if !self.adapters.is_empty() {
            let adapters = read_adapters(self.adapters, self.scales, model, self.options)?;
            let Report { changed, left_out, notes, warnings, exact } =
                merge_adapters(model, &adapters, self.options.dtype)?;
            report.changed.extend(changed);
            report.left_out.extend(left_out);
            report.notes.extend(notes);
            report.warnings.extend(warnings);
            report.exact.extend(exact);
        }
        Ok(report)
    }

    /// [`Model::export`] with the merges in their place, for a command that writes a Hugging Face folder.
    pub fn export(&self, model: &mut Model, add_missing: bool) -> Result<(Changes, Report)> {
        let mut changes = self.prepare(model, add_missing)?;
        let report = self.apply(model)?;
        model.cast(self.options.dtype, &mut changes)?;
        model.forget_quantization(&mut changes);
        Ok((changes, report))
    }

    /// All of `zoo merge`, but for the writing.
    pub fn run(&self, mut model: Model, add_missing: bool, keep: Keep) -> Result<Merged> {
        let base = self.base.display();
        let mut changes = self.prepare(&mut model, add_missing).context(&base)?;
        let mut report = match keep {
            Keep::AllButMtp => strip_mtp(&mut model).context(&base)?,
            Keep::All | Keep::OnlyMtp => self.apply(&mut model)?,
        };
        if let (Some(_), Some(quantization)) = (self.donor, &model.quantization)
            && !report.changed.iter().any(|name| quantization.weights.contains_key(name))
        {
            report.notes.push("the MTP layers are stored unquantized, and are on the skip list".into());
        }
        model.cast(self.options.dtype, &mut changes)?;
        if model.quantization.is_none() || keep == Keep::OnlyMtp {
            model.forget_quantization(&mut changes);
        }

        let tensors = model.checkpoint.tensors.len();
        if keep == Keep::OnlyMtp {
            let (checkpoint, extracted) = extract_mtp(model).context(&base)?;
            let report = Report { warnings: report.warnings, ..extracted };
            let tensors = tensors - report.left_out.len();
            return Ok(Merged { checkpoint, tensors, report, changes, requantization: None });
        }
        let checkpoint = as_stored(&model)?;
        let requantization = requantization(&model, &report, &checkpoint)?;
        report.warnings.extend(requantization.as_ref().and_then(Requantization::warning));
        Ok(Merged { checkpoint, tensors, report, changes, requantization })
    }

    /// A sharded base is merged as its export would be. Any other is cast only after the sum.
    fn prepare(&self, model: &mut Model, add_missing: bool) -> Result<Changes> {
        self.drop_merged_adapter(model)?;
        let mut changes = model.export(add_missing, self.options.dtype.filter(|_| model.origin.is_some()))?;
        if self.donor.is_some() {
            changes.mtp_notes.clear();
        }
        Ok(changes)
    }

    /// An adapter that lies beside the base's weights travels with them, unless it is merged into them.
    fn drop_merged_adapter(&self, model: &mut Model) -> Result<()> {
        for adapter in self.adapters {
            if model.checkpoint.side_files.contains_key(hf::ADAPTER_CONFIG) {
                let folder = hub::find(adapter, self.options.download)?;
                hf::remove_merged_adapter(&mut model.checkpoint.side_files, &folder)?;
            }
        }
        Ok(())
    }

    fn graft(&self, model: &mut Model, donor: &Path) -> Result<Report> {
        model.mapped().context(self.base.display())?;
        let opened = open_donor(donor, model, self.base, self.options)?;
        graft_mtp(model, &opened).with_context(|| format!("the donor {}", donor.display()))
    }
}

/// Adapters with their scales, of which there are none, one for all, or one for each.
pub fn read_adapters(
    paths: &[PathBuf],
    scales: &[f32],
    base: &Model,
    options: &OpenOptions,
) -> Result<Vec<(Adapter, f32)>> {
    let scales = match scales {
        [] => vec![1.0; paths.len()],
        [scale] => vec![*scale; paths.len()],
        _ if scales.len() == paths.len() => scales.to_vec(),
        _ => bail!(
            "there are {} scales for {}", scales.len(), counted(paths.len(), "adapter");
            "give one for all, or one for each"
        ),
    };
    let read = |(path, scale): (&PathBuf, f32)| Ok((read_adapter(path, paths, base, options)?, scale));
    paths.iter().zip(scales).map(read).collect()
}
