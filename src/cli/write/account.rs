//! What a command that writes says at its end.

use std::borrow::Cow;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use crate::cli::output::{bytes, printable};
use crate::cli::{Output, Status};
use crate::engine::{Outcome, Part, Plan, PlannedFile, Span};
use crate::error::{Result, counted, some_of};
use crate::format::Format;
use crate::mapping::{LayerKeys, Parallelism, Target};
use crate::open::{Changes, Model};
use crate::steps::merge::{self, Requantization};
use crate::steps::quantize::{self, Calibrated};

/// A command's own part of the account. `docs/json.md` describes the fields.
#[derive(Default, Serialize)]
pub struct Account {
    pub model_type: Option<String>,
    pub source_format: String,
    pub source_quantized_as: Option<String>,
    pub format: String,
    /// Tensors that were rearranged or computed.
    #[serde(skip)]
    pub converted: usize,
    /// Tensors that kept their bytes.
    #[serde(skip)]
    pub copied: usize,
    pub left_out: Vec<String>,
    pub added: Vec<String>,
    pub narrowed: Vec<String>,
    pub layout: Option<ShardedLayout>,
    pub quantization: Option<quantize::Report>,
    pub calibration: Option<Calibrated>,
    pub requantization: Option<Requantization>,
    /// What to do next, ready to paste.
    pub next: Option<String>,
    /// Printed when they arose.
    pub warnings: Vec<String>,
    /// The notes that were printed when they arose.
    #[serde(skip)]
    pub announced: Vec<String>,
    /// The notes for the end.
    #[serde(skip)]
    pub notes: Vec<String>,
}

/// How a Megatron or Paddle checkpoint is laid out.
#[derive(Serialize)]
pub struct ShardedLayout {
    pub trainer: Target,
    pub layer_keys: Option<LayerKeys>,
    pub mtp_layers: usize,
    pub vision: bool,
    pub parallelism: Parallelism,
    /// For Megatron's `--load`.
    pub load: Option<String>,
}

/// How the writing went.
pub(super) struct Run<'a> {
    pub destination: &'a Path,
    pub plan: &'a Plan,
    pub part: Option<Part>,
    /// None for a dry run.
    pub outcome: Option<Outcome>,
    pub time: Duration,
}

#[derive(Serialize)]
struct Json<'a> {
    destination: Cow<'a, str>,
    dry_run: bool,
    committed: bool,
    part: Option<Part>,
    parts_done: Option<usize>,
    tensor_counts: TensorCounts,
    bytes: u64,
    bytes_written: u64,
    bytes_reused: u64,
    /// A dry run has no timings, so that two plans can be compared.
    seconds: Option<f64>,
    bytes_per_second: Option<u64>,
    #[serde(flatten)]
    account: &'a Account,
    notes: Vec<&'a String>,
    files: Vec<File<'a>>,
}

#[derive(Serialize)]
struct TensorCounts {
    converted: usize,
    copied: usize,
    left_out: usize,
}

#[derive(Serialize)]
struct File<'a> {
    path: &'a str,
    bytes: u64,
}

impl Account {
    /// The start of the account of a model that has just been opened. Its warnings are printed at once.
    pub fn new(source: &Model, format: Format, output: &Output) -> Self {
        output.warnings(&source.warnings);
        Self {
            model_type: source.checkpoint.config.model_type().ok().map(str::to_owned),
            source_format: source.format.to_string(),
            source_quantized_as: source.quantization.as_ref().map(|quantization| quantization.describe()),
            format: format.to_string(),
            warnings: source.warnings.clone(),
            ..Self::default()
        }
    }

    pub fn add_changes(&mut self, changes: Changes) {
        self.notes.extend(changes.mtp_notes.into_iter().chain(changes.notes));
        self.narrowed.extend(changes.narrowed);
        self.added.extend(changes.added);
    }

    /// Says at once what a merge found, so that the user can stop a long run.
    pub fn announce(&mut self, report: merge::Report, output: &Output) {
        output.notes(&report.notes);
        self.announced.extend(report.notes);
        report.warnings.into_iter().for_each(|warning| self.warn(warning, output));
    }

    pub fn warn(&mut self, warning: String, output: &Output) {
        output.warning(&warning);
        self.warnings.push(warning);
    }

    pub(super) fn print(&self, run: &Run, output: &Output) -> Result<Status> {
        output.result(&self.json(run), || self.text(run))
    }

    fn json<'a>(&'a self, run: &Run<'a>) -> Json<'a> {
        let outcome = run.outcome.unwrap_or_default();
        let Self { converted, copied, .. } = *self;
        Json {
            destination: run.destination.to_string_lossy(),
            dry_run: run.outcome.is_none(),
            committed: outcome.committed,
            part: run.part,
            parts_done: run.part.and(run.outcome).map(|outcome| outcome.parts_done),
            tensor_counts: TensorCounts { converted, copied, left_out: self.left_out.len() },
            bytes: run.plan.size(),
            bytes_written: outcome.written,
            bytes_reused: outcome.reused,
            seconds: run.outcome.map(|_| run.time.as_secs_f64()),
            bytes_per_second: run.outcome.map(|outcome| run.rate(&outcome)),
            account: self,
            notes: self.announced.iter().chain(&self.notes).collect(),
            files: run.plan.files.iter().map(|file| File { path: &file.path, bytes: file.size() }).collect(),
        }
    }

    fn text(&self, run: &Run) -> String {
        let Self { converted, copied, left_out, .. } = self;
        let names = if left_out.is_empty() { String::new() } else { format!(" ({})", some_of(left_out)) };
        let mut lines = run.lines();
        lines.push(format!(
            "Tensors: {converted} converted, {copied} copied, {} left out{names}",
            left_out.len()
        ));
        lines.extend(self.notes.iter().map(|note| format!("Note: {note}")));
        match (&self.next, run.outcome) {
            (Some(next), None) => lines.push(format!("After a real run: {next}")),
            (Some(next), Some(outcome)) if outcome.committed => lines.push(format!("Next: {next}")),
            _ => {}
        }
        printable(lines)
    }
}

impl Run<'_> {
    fn rate(&self, outcome: &Outcome) -> u64 {
        (outcome.written as f64 / self.time.as_secs_f64()) as u64
    }

    fn lines(&self) -> Vec<String> {
        let (destination, files) = (self.destination.display(), &self.plan.files);
        let whole = format!("{destination}: {}, {}", counted(files.len(), "file"), bytes(self.plan.size()));
        let Some(outcome) = self.outcome else {
            let closing = format!("Would write {whole}. Nothing was written (--dry-run).");
            return files.iter().map(listing).chain([closing]).collect();
        };
        let pace = format!("in {:.1} s ({}/s)", self.time.as_secs_f64(), bytes(self.rate(&outcome)));
        let mut lines = match self.part {
            None => vec![format!("Wrote {whole} {pace}")],
            Some(part) => {
                let (done, all) = (outcome.parts_done, part.count);
                let state = match outcome.committed {
                    true => format!("All parts are done. Committed {whole}"),
                    false => {
                        format!("{done} of {all} parts are done. The last to finish commits {destination}")
                    }
                };
                vec![format!("Wrote part {part}: {} {pace}", bytes(outcome.written)), state]
            }
        };
        if outcome.reused > 0 {
            lines.push(format!("Resumed: {} came from an earlier run", bytes(outcome.reused)));
        }
        lines
    }
}

fn listing(file: &PlannedFile) -> String {
    let tensors = file.spans.iter().filter(|span| matches!(span, Span::Tensor { .. })).count();
    let content =
        if file.spans.len() > 1 { format!("  ({})", counted(tensors, "tensor")) } else { String::new() };
    format!("{:>12}  {}{content}", bytes(file.size()), file.path)
}
