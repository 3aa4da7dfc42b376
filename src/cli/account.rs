//! What a command that writes says at its end.

use serde::Serialize;

use super::output::{bytes, printable};
use super::{Output, Status};
use crate::error::{Result, counted, some_of};
use crate::job::{Account, WrittenFile};

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    account: &'a Account,
    next: &'a Option<String>,
}

/// `next` is what to do next, ready to paste.
pub fn print(account: &Account, next: Option<String>, output: &Output) -> Result<Status> {
    output.result(&Json { account, next: &next }, || {
        let Account { tensor_counts: counts, left_out, .. } = account;
        let names = if left_out.is_empty() { String::new() } else { format!(" ({})", some_of(left_out)) };
        let mut lines = outcome(account);
        lines.push(format!(
            "Tensors: {} converted, {} copied, {} left out{names}",
            counts.converted, counts.copied, counts.left_out
        ));
        lines.extend(account.notes[account.announced..].iter().map(|note| format!("Note: {note}")));
        match &next {
            Some(next) if account.dry_run => lines.push(format!("After a real run: {next}")),
            Some(next) if account.committed => lines.push(format!("Next: {next}")),
            _ => {}
        }
        printable(lines)
    })
}

fn outcome(account: &Account) -> Vec<String> {
    let Account { destination, files, .. } = account;
    let whole = format!("{destination}: {}, {}", counted(files.len(), "file"), bytes(account.bytes));
    let Some((seconds, rate)) = account.seconds.zip(account.bytes_per_second) else {
        let closing = format!("Would write {whole}. Nothing was written (--dry-run).");
        return files.iter().map(listing).chain([closing]).collect();
    };
    let pace = format!("in {seconds:.1} s ({}/s)", bytes(rate));
    let mut lines = match account.part.zip(account.parts_done) {
        None => vec![format!("Wrote {whole} {pace}")],
        Some((part, done)) => {
            let state = match account.committed {
                true => format!("All parts are done. Committed {whole}"),
                false => format!(
                    "{done} of {} parts are done. The last to finish commits {destination}",
                    part.count
                ),
            };
            vec![format!("Wrote part {part}: {} {pace}", bytes(account.bytes_written)), state]
        }
    };
    if account.bytes_reused > 0 {
        lines.push(format!("Resumed: {} came from an earlier run", bytes(account.bytes_reused)));
    }
    lines
}

fn listing(file: &WrittenFile) -> String {
    let content = file.tensors.map(|tensors| format!("  ({})", counted(tensors, "tensor")));
    format!("{:>12}  {}{}", bytes(file.bytes), file.path, content.unwrap_or_default())
}
