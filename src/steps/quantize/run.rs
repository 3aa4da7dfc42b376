//! Quantizes a model from start to end: on the CPU, on a GPU, or with calibration.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use super::{QuantizeOptions, Recipe, Report};
use crate::checkpoint::Checkpoint;
use crate::context::Progress;
use crate::device::Device;
use crate::device::cuda::Quantizer;
use crate::error::{AddContext, Result, some_of};
use crate::forward::{Calibration, calibrate};
use crate::gptq::Outcome;
use crate::open::Model;
use crate::option::DEVICE;
use crate::quant::Scheme;

/// What finds the codes.
pub enum Backend<'a> {
    Cpu,
    Gpu,
    /// GPTQ, which runs the model now. The other backends work while the output is written.
    Calibration {
        text: Calibration,
        device: &'a dyn Device,
        progress: &'a Progress<'a>,
    },
}

pub struct Quantized {
    pub checkpoint: Checkpoint,
    pub report: Report,
    pub calibrated: Option<Calibrated>,
}

/// What GPTQ did.
#[derive(Debug, Serialize)]
pub struct Calibrated {
    pub tokens: usize,
    pub weights: usize,
    /// The weights of experts that too few tokens reached.
    pub fallbacks: Vec<String>,
}

/// Quantizes a model that is ready for export.
pub fn quantize(model: &Model, options: &QuantizeOptions, backend: Backend) -> Result<Quantized> {
    let recipe = Recipe::new(model, options)?;
    let (mut known_codes, mut gpu, mut calibrated, mut notes) = (BTreeMap::new(), None, None, Vec::new());
    match (backend, recipe.report.scheme) {
        (Backend::Calibration { text, device, progress }, Scheme::Int4(int4)) => {
            let Outcome { weights, fallbacks, tokens } =
                calibrate(model, &recipe.selection.chosen, int4, &text, device, progress)?;
            let done = Calibrated { tokens, weights: weights.len(), fallbacks };
            notes = [done.notes(recipe.selection.chosen.len()), device.take_notes()].concat();
            (known_codes, calibrated) = (weights, Some(done));
        }
        (Backend::Gpu, scheme) => {
            let opened = Quantizer::open().context(format!("{DEVICE} cuda needs a GPU"));
            gpu = Some(Arc::new(opened.map_err(|error| error.hint(format!("use {DEVICE} cpu")))?));
            if !scheme.has_gpu_kernel() {
                notes.push(
                    "the CPU did the work: the GPU has kernels for FP8, and for rtn and minmax in groups \
                     that are multiples of 8"
                        .into(),
                );
            }
        }
        _ => {}
    }
    let (checkpoint, mut report) = recipe.apply(known_codes, gpu)?;
    report.notes.extend(notes);
    Ok(Quantized { checkpoint, report, calibrated })
}

impl Calibrated {
    /// `chosen` is the number of weights that are quantized.
    fn notes(&self, chosen: usize) -> Vec<String> {
        let Self { tokens, weights, fallbacks } = self;
        let mut notes = vec![format!("calibrated {weights} weights on {tokens} tokens")];
        if !fallbacks.is_empty() {
            let (count, names) = (fallbacks.len(), some_of(fallbacks));
            notes.push(format!(
                "{count} weights of experts that too few tokens reached fell back to mse: {names}"
            ));
        }
        let unreached = chosen - weights - fallbacks.len();
        if unreached > 0 {
            notes.push(format!("{unreached} weights outside the forward pass, such as MTP's, use mse"));
        }
        notes
    }
}

/// Where calibration keeps its files: the nearest folder that exists above the destination, which is
/// likely on the same disk.
pub fn scratch_folder(destination: &Path) -> Result<PathBuf> {
    let absolute = std::path::absolute(destination).context(destination.display())?;
    let folder = absolute.ancestors().skip(1).find(|folder| folder.is_dir());
    folder.map(Path::to_owned).with_context(|| format!("there is no folder above {}", destination.display()))
}
