//! Where text goes: data to stdout, messages to stderr.

use std::fmt::Display;
use std::io::{ErrorKind, Write, stderr, stdout};

use clap::Args;
use serde::Serialize;

use crate::error::{Context, Error, Result};

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Print no progress bars or notes
    #[arg(long, short, global = true)]
    pub quiet: bool,
}

impl Output {
    /// Prints a command's result: `data` under `--json`, and otherwise `text`.
    pub fn result(&self, data: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(data)? } else { text() };
        match writeln!(stdout(), "{}", text.trim_end()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            result => result.context("standard output"),
        }
    }

    pub fn note(&self, message: impl Display) {
        if !self.quiet {
            say(format_args!("note: {message}"));
        }
    }

    pub fn warning(&self, message: impl Display) {
        say(format_args!("warning: {message}"));
    }

    pub fn error(&self, error: &Error) {
        say(format_args!("error: {error}"));
        if let Some(way_out) = error.way_out() {
            say(format_args!("hint: {way_out}"));
        }
    }
}

fn say(line: impl Display) {
    // With stderr closed there is nobody left to tell.
    let _ = writeln!(stderr(), "{line}");
}

/// A size in decimal units, such as `16.4 GB`.
pub fn bytes(count: u64) -> String {
    indicatif::DecimalBytes(count).to_string()
}

/// A word as a shell must be given it, for commands that the user is meant to paste.
pub fn quoted(word: impl Display) -> String {
    let word = word.to_string();
    let plain = |c: char| c.is_alphanumeric() || "/._-+=:@,%".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        word
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
