//! Quantizes a model from start to end: on the CPU, on a GPU, or with calibration.

use std::sync::Arc;

use serde::Serialize;

use super::{QuantizeOptions, Recipe, Report};
use crate::calibrate::Outcome;
use crate::checkpoint::Checkpoint;
use crate::context::Progress;
use crate::device::Device;
use crate::device::cuda::Quantizer;
use crate::error::{AddContext, Result, counted, some_of};
use crate::forward::{CalibrationText, calibrate};
use crate::open::Model;
use crate::option::DEVICE;
use crate::quant::Method;

/// What finds the codes.
pub enum Backend<'a> {
    Cpu,
    Gpu,
    /// Runs the model now. The other backends work while the output is written.
    Calibration {
        text: CalibrationText,
        device: &'a dyn Device,
        progress: &'a Progress<'a>,
    },
}

pub struct Quantized {
    pub checkpoint: Checkpoint,
    pub report: Report,
    pub calibrated: Option<Calibrated>,
}

/// What calibration did.
#[derive(Debug, Serialize)]
pub struct Calibrated {
    pub tokens: usize,
    /// Those that GPTQ rounded.
    pub weights: usize,
    /// The weights of experts that too few tokens reached.
    pub fallbacks: Vec<String>,
    pub input_scales: usize,
    /// The attentions that have scales for their cache.
    pub cache_scales: usize,
}

/// Quantizes a model that is ready for export.
pub fn quantize(model: &Model, options: &QuantizeOptions, backend: Backend) -> Result<Quantized> {
    let recipe = Recipe::new(model, options)?;
    let scheme = recipe.report.scheme;
    let (mut outcome, mut gpu, mut calibrated, mut notes) = (Outcome::default(), None, None, Vec::new());
    match backend {
        Backend::Calibration { text, device, progress } => {
            outcome = calibrate(model, &recipe.encodings, scheme, &text, device, progress)?;
            // A dry run has seen no tokens.
            calibrated = (outcome.tokens > 0).then(|| Calibrated::of(&outcome, &recipe));
            notes.extend(calibrated.iter().flat_map(|done| done.notes(&recipe.report)));
            notes.extend(note_on_short_text(model, &outcome));
            notes.extend(device.take_notes());
        }
        Backend::Gpu => {
            let opened = Quantizer::open().context(format!("{DEVICE} cuda needs a GPU"));
            gpu = Some(Arc::new(opened.map_err(|error| error.hint(format!("use {DEVICE} cpu")))?));
            if !scheme.codec.has_gpu_kernel() {
                notes.push(
                    "the CPU did the work: the GPU has kernels for FP8, and for INT4's rtn and minmax in \
                     groups that are multiples of 8"
                        .into(),
                );
            }
        }
        Backend::Cpu => {}
    }
    let (checkpoint, mut report) = recipe.apply(outcome, gpu)?;
    report.notes.extend(notes);
    Ok(Quantized { checkpoint, report, calibrated })
}

/// With so few tokens, GPTQ fits the text and not the language.
fn note_on_short_text(model: &Model, outcome: &Outcome) -> Option<String> {
    let rounded = outcome.weights.keys().filter_map(|name| model.checkpoint.tensors.get(name));
    let (inputs, tokens) = (*rounded.filter_map(|weight| weight.shape().last()).max()?, outcome.tokens);
    (tokens < 2 * inputs).then(|| {
        format!(
            "{tokens} tokens are few for weights with {inputs} inputs, and may give a worse model than mse"
        )
    })
}

impl Calibrated {
    fn of(outcome: &Outcome, Recipe { report, .. }: &Recipe) -> Self {
        Self {
            tokens: outcome.tokens,
            weights: outcome.weights.len(),
            fallbacks: outcome.fallbacks.clone(),
            input_scales: if report.scheme.static_inputs { report.quantized } else { 0 },
            cache_scales: outcome.ranges.caches.len(),
        }
    }

    fn notes(&self, report: &Report) -> Vec<String> {
        let Self { tokens, weights, fallbacks, input_scales, cache_scales } = self;
        let is_gptq = report.scheme.codec.method() == Some(Method::Gptq);
        let learned = [
            is_gptq.then(|| format!("{weights} weights")),
            (*input_scales > 0).then(|| format!("the inputs of {input_scales} weights")),
            (*cache_scales > 0).then(|| format!("the caches of {}", counted(*cache_scales, "layer"))),
        ];
        let learned: Vec<String> = learned.into_iter().flatten().collect();
        let mut notes = vec![format!("calibrated {} on {tokens} tokens", learned.join(", "))];
        if !fallbacks.is_empty() {
            let (count, names) = (fallbacks.len(), some_of(fallbacks));
            notes.push(format!(
                "{count} weights of experts that too few tokens reached fell back to mse: {names}"
            ));
        }
        let unreached = report.quantized - weights - fallbacks.len();
        if is_gptq && unreached > 0 {
            notes.push(format!("{unreached} weights outside the forward pass, such as MTP's, use mse"));
        }
        notes
    }
}
