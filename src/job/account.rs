//! What a job did, as data. `docs/json.md` describes the fields.

use std::time::Duration;

use serde::Serialize;

use crate::config::Object;
use crate::context::{self, Event};
use crate::engine::{Destination, Outcome, Part, Plan, PlannedFile, Span};
use crate::error::Result;
use crate::mapping::{Framework, LayerKeys, Parallelism};
use crate::open::{Changes, Model};
use crate::steps::merge::{self, Requantization};
use crate::steps::quantize::{self, Calibrated};

/// What a job did, or in a dry run would do. Serialized, it has all the fields of the command's JSON.
#[derive(Debug, Default, Serialize)]
pub struct Account {
    pub(crate) destination: String,
    pub(crate) dry_run: bool,
    /// Whether the output is in place. It is not after a dry run, or while other parts are unfinished.
    pub committed: bool,
    pub(crate) part: Option<Part>,
    pub(crate) parts_done: Option<usize>,
    pub(crate) tensor_counts: TensorCounts,
    /// The size of the whole output.
    pub bytes: u64,
    /// The bytes of tensors that this run wrote.
    pub bytes_written: u64,
    /// Those that an earlier run had finished.
    pub bytes_reused: u64,
    /// A dry run has no timings, so that two plans can be compared.
    pub(crate) seconds: Option<f64>,
    pub(crate) bytes_per_second: Option<u64>,
    pub(crate) model_type: Option<String>,
    pub(crate) source_format: String,
    pub(crate) source_quantized_as: Option<String>,
    pub(crate) format: String,
    /// The source's tensors that the output lacks.
    pub left_out: Vec<String>,
    pub(crate) added: Vec<String>,
    pub(crate) narrowed: Vec<String>,
    pub(crate) layout: Option<ShardedLayout>,
    pub(crate) quantization: Option<quantize::Report>,
    pub(crate) calibration: Option<Calibrated>,
    pub(crate) requantization: Option<Requantization>,
    /// What may make the output other than what was meant, such as a setting that zoo does not know.
    pub warnings: Vec<String>,
    /// What else its user should hear of, such as what was narrowed.
    pub notes: Vec<String>,
    pub(crate) files: Vec<WrittenFile>,
    /// How many of the notes, from the first on, were also events.
    #[serde(skip)]
    pub(crate) announced: usize,
    /// The adapters' configs as they were read. They decide the arithmetic, wherever their files lie.
    #[serde(skip)]
    pub(super) adapter_configs: Vec<Object>,
    /// Whether zoo has a mapping for the source. Merging an adapter needs none.
    #[serde(skip)]
    pub(crate) is_mapped: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct TensorCounts {
    /// Rearranged or computed.
    pub converted: usize,
    /// With the bytes that they had.
    pub copied: usize,
    pub left_out: usize,
}

/// How a Megatron or Paddle checkpoint is laid out.
#[derive(Clone, Debug, Serialize)]
pub struct ShardedLayout {
    pub trainer: Framework,
    pub layer_keys: Option<LayerKeys>,
    pub mtp_layers: usize,
    pub vision: bool,
    pub parallelism: Parallelism,
    /// The path that Megatron is to load.
    pub load: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct WrittenFile {
    pub path: String,
    pub bytes: u64,
    /// Absent for a file that is copied or made whole, such as a config.
    #[serde(skip)]
    pub tensors: Option<usize>,
}

impl Account {
    pub(super) fn describe_source(&mut self, source: &Model) {
        self.model_type = source.checkpoint.config.model_type().ok().map(str::to_owned);
        self.source_format = source.format.to_string();
        self.source_quantized_as = source.quantization.as_ref().map(|quantization| quantization.describe());
        self.is_mapped = source.mapped.is_ok();
        self.warn(source.warnings.clone());
    }

    /// Warnings are events too, so that the user can stop a long run.
    pub(super) fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings {
            context::report(Event::Warning(&warning));
            self.warnings.push(warning);
        }
    }

    /// Takes a merge's notes and warnings, and tells them at once.
    pub(super) fn announce(&mut self, merged: &mut merge::Report) {
        for note in merged.notes.drain(..) {
            context::report(Event::Note(&note));
            self.notes.insert(self.announced, note);
            self.announced += 1;
        }
        self.warn(merged.warnings.drain(..));
    }

    pub(super) fn count(&mut self, converted: usize, all: usize) {
        self.tensor_counts.converted = converted;
        self.tensor_counts.copied = all.saturating_sub(converted);
    }

    pub(super) fn add_changes(&mut self, changes: Changes) {
        self.notes.extend(changes.mtp_notes.into_iter().chain(changes.notes));
        self.narrowed.extend(changes.narrowed);
        self.added.extend(changes.added);
    }

    pub(super) fn add_quantization(&mut self, report: quantize::Report, calibrated: Option<Calibrated>) {
        self.count(report.quantized, report.quantized + report.kept);
        self.notes.extend(report.notes.iter().cloned());
        self.quantization = Some(report);
        self.calibration = calibrated;
    }

    pub(super) fn add_plan(&mut self, plan: &Plan, destination: &Destination) -> Result<()> {
        let describe = |file: &PlannedFile| {
            let tensors = file.spans.iter().filter(|span| matches!(span, Span::Tensor { .. })).count();
            WrittenFile {
                path: file.path.clone(),
                bytes: file.size(),
                tensors: (tensors > 0 && file.spans.len() > 1).then_some(tensors),
            }
        };
        self.files = plan.files.iter().map(describe).collect();
        self.bytes = self.files.iter().map(|file| file.bytes).sum();
        self.tensor_counts.left_out = self.left_out.len();
        self.notes.extend(destination.replacement(plan)?.notes());
        if destination.is_working_folder() {
            self.notes
                .push("a new folder takes the place of the current one: `cd \"$PWD\"` enters it".into());
        }
        Ok(())
    }

    pub(super) fn add_outcome(&mut self, outcome: Outcome, time: Duration) {
        self.committed = outcome.committed;
        self.parts_done = self.part.map(|_| outcome.parts_done);
        self.bytes_written = outcome.written;
        self.bytes_reused = outcome.reused;
        self.seconds = Some(time.as_secs_f64());
        self.bytes_per_second = Some((outcome.written as f64 / time.as_secs_f64()) as u64);
        self.warn(
            outcome.discarded.then(|| "unfinished work for other options or input was discarded".into()),
        );
    }
}
