//! The command line: the only part of zoo that prints.

mod output;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::output::Output;
use crate::error::Result;

/// Convert, quantize, merge and verify large language model checkpoints.
#[derive(Parser)]
#[command(name = "zoo", version, max_term_width = 100)]
#[command(after_help = "Exit status: 0 success; 1 checked, and it differs or is damaged; 2 could not do it.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Command {}

/// How a command that could do its job ends.
#[derive(Clone, Copy, PartialEq)]
enum Status {
    Success = 0,
    /// Checked, and it differs or is damaged.
    Differs = 1,
}

fn run(command: Command, output: &Output) -> Result<Status> {
    match command {}
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let Cli { command, output } = Cli::parse();
    match run(command, &output) {
        Ok(status) => ExitCode::from(status as u8),
        Err(error) => {
            output.error(&error);
            ExitCode::from(2)
        }
    }
}
