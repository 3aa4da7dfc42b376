//! What a command that writes says at its end.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use crate::cli::Output;
use crate::cli::output::bytes;
use crate::config::Object;
use crate::engine::{Outcome, Part, Plan, PlannedFile, Span};
use crate::error::{Result, some_of};

/// A command's own contribution to the account.
#[derive(Clone, Debug, Default)]
pub struct Account {
    /// Tensors that were rearranged or computed.
    pub converted: usize,
    /// Tensors that kept their bytes.
    pub copied: usize,
    pub left_out: Vec<String>,
    pub notes: Vec<String>,
    /// The command or flag to use next, ready to paste.
    pub next: Option<String>,
    /// More fields for `--json`.
    pub details: Object,
}

pub(super) struct Run<'a> {
    pub destination: &'a Path,
    pub plan: &'a Plan,
    pub part: Option<Part>,
    /// None for a dry run.
    pub outcome: Option<Outcome>,
    pub time: Duration,
}

impl Run<'_> {
    fn rate(&self) -> u64 {
        (self.outcome.unwrap_or_default().written as f64 / self.time.as_secs_f64()) as u64
    }
}

impl Account {
    pub(super) fn print(&self, run: &Run, output: &Output) -> Result<()> {
        output.result(&output.json.then(|| self.json(run)), || self.text(run))
    }

    fn json(&self, run: &Run) -> Value {
        let outcome = run.outcome.unwrap_or_default();
        let file = |file: &PlannedFile| json!({"path": file.path, "bytes": file.size()});
        let mut account = json!({
            "destination": run.destination.to_string_lossy(),
            "dry_run": run.outcome.is_none(),
            "committed": outcome.committed,
            "tensors": {"converted": self.converted, "copied": self.copied, "left_out": self.left_out.len()},
            "left_out": self.left_out,
            "bytes": run.plan.size(),
            "bytes_written": outcome.written,
            "bytes_reused": outcome.reused,
            "seconds": run.time.as_secs_f64(),
            "bytes_per_second": run.rate(),
            "part": run.part.map(|part| json!({"index": part.index, "count": part.count, "done": outcome.parts_done})),
            "files": run.plan.files.iter().map(file).collect::<Vec<_>>(),
            "notes": self.notes,
            "next": self.next,
        });
        if run.outcome.is_none() {
            // A plan is the same each time, and can be compared.
            (account["seconds"], account["bytes_per_second"]) = (Value::Null, Value::Null);
        }
        for (key, value) in &self.details {
            account[key] = value.clone();
        }
        account
    }

    fn text(&self, run: &Run) -> String {
        let (destination, size) = (run.destination.display(), bytes(run.plan.size()));
        let whole = format!("{destination}: {}, {size}", counted(run.plan.files.len(), "file"));
        let pace = format!("in {:.1} s ({}/s)", run.time.as_secs_f64(), bytes(run.rate()));
        let mut lines = Vec::new();
        match (run.outcome, run.part) {
            (None, _) => {
                lines.extend(run.plan.files.iter().map(listing));
                lines.push(format!("Would write {whole}. Nothing was written (--dry-run)."));
            }
            (Some(_), None) => lines.push(format!("Wrote {whole} {pace}")),
            (Some(outcome), Some(part)) => {
                lines.push(format!("Wrote part {part}: {} {pace}", bytes(outcome.written)));
                lines.push(match outcome.committed {
                    true => format!("All parts are done. Committed {whole}"),
                    false => format!(
                        "{} of {} parts are done. The last to finish commits {destination}",
                        outcome.parts_done, part.count
                    ),
                });
            }
        }
        if let Some(Outcome { reused: reused @ 1.., .. }) = run.outcome {
            lines.push(format!("Resumed: {} came from an earlier run", bytes(reused)));
        }
        let names =
            if self.left_out.is_empty() { String::new() } else { format!(" ({})", some_of(&self.left_out)) };
        let Self { converted, copied, left_out, .. } = self;
        lines.push(format!(
            "Tensors: {converted} converted, {copied} copied, {} left out{names}",
            left_out.len()
        ));
        lines.extend(self.notes.iter().map(|note| format!("Note: {note}")));
        if run.outcome.is_none_or(|outcome| outcome.committed) {
            lines.extend(self.next.iter().map(|next| format!("Next: {next}")));
        }
        lines.join("\n")
    }
}

fn listing(file: &PlannedFile) -> String {
    let tensors = file.spans.iter().filter(|span| matches!(span, Span::Tensor { .. })).count();
    let content =
        if file.spans.len() > 1 { format!("  ({})", counted(tensors, "tensor")) } else { String::new() };
    format!("{:>12}  {}{content}", bytes(file.size()), file.path)
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
