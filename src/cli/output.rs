//! Where text goes: data to stdout, messages to stderr.

use std::fmt::Display;
use std::io::{ErrorKind, Write, stderr, stdout};
use std::path::Path;

use serde::Serialize;

use super::{Status, bar};
use crate::error::{AddContext, Error, Result};
use crate::verify::Verdict;

#[derive(clap::Args, Clone, Copy, Default)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Print only the result, warnings and errors
    #[arg(long, short, global = true)]
    pub quiet: bool,
}

impl Output {
    /// Prints a command's result: `data` under `--json`, and otherwise `text`.
    pub fn result(&self, data: &impl Serialize, text: impl FnOnce() -> String) -> Result<Status> {
        print(&if self.json { serde_json::to_string_pretty(data)? } else { text() })?;
        Ok(Status::Success)
    }

    /// Prints the result of a check, whose JSON starts with the verdict.
    pub fn verdict(
        &self,
        passed: bool,
        data: &impl Serialize,
        text: impl FnOnce() -> String,
    ) -> Result<Status> {
        #[derive(Serialize)]
        struct Judged<T> {
            verdict: Verdict,
            #[serde(flatten)]
            data: T,
        }
        let (verdict, status) =
            if passed { (Verdict::Pass, Status::Success) } else { (Verdict::Fail, Status::Differs) };
        self.result(&Judged { verdict, data }, text)?;
        Ok(status)
    }

    pub fn note(&self, message: impl Display) {
        if !self.quiet {
            say(format_args!("note: {message}"));
        }
    }

    pub fn notes(&self, messages: impl IntoIterator<Item = impl Display>) {
        messages.into_iter().for_each(|message| self.note(message));
    }

    pub fn warning(&self, message: impl Display) {
        say(format_args!("warning: {message}"));
    }

    pub fn warnings(&self, messages: impl IntoIterator<Item = impl Display>) {
        messages.into_iter().for_each(|message| self.warning(message));
    }

    pub fn error(&self, error: &Error) -> Status {
        say(format_args!("error: {error}"));
        if let Some(way_out) = error.way_out() {
            say(format_args!("hint: {way_out}"));
        }
        Status::Failed
    }
}

/// Writes to stdout. A closed pipe is the reader's choice, and no error.
pub fn print(text: &str) -> Result<()> {
    match bar::aside(|| writeln!(stdout(), "{}", text.trim_end())) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("standard output"),
    }
}

fn say(line: impl Display) {
    // With stderr closed there is nobody left to tell.
    let _ = bar::aside(|| writeln!(stderr(), "{line}"));
}

/// Lines of text, in which a name from a file can neither move the cursor nor start another line.
pub fn printable(lines: impl IntoIterator<Item = String>) -> String {
    let mut text = String::new();
    for line in lines {
        for c in line.chars() {
            if c.is_control() { text.extend(c.escape_default()) } else { text.push(c) }
        }
        text.push('\n');
    }
    text
}

/// A size in decimal units, such as `16.4 GB`.
pub fn bytes(count: u64) -> String {
    indicatif::DecimalBytes(count).to_string()
}

/// A path as a shell must be given it, for commands that the user is meant to paste.
pub fn quoted(path: &Path) -> String {
    let word = path.to_string_lossy();
    let plain = |c: char| c.is_alphanumeric() || "/._-+=:@,%".contains(c);
    if word.chars().all(plain) { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
