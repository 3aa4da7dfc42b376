//! The command line: the only part of zoo that prints.
//!
//! Each command turns its `Args` into a value of the library, such as a `Job`, runs it, and gives the
//! result to [`Output`].

mod account;
mod args;
mod bar;
mod compute;
mod convert;
mod cut;
mod delta;
mod dequantize;
mod diff;
mod digest;
mod forward;
mod inspect;
mod layout;
mod mapping;
mod megatron_words;
mod merge;
mod merge_models;
mod models;
mod output;
mod page;
mod quantize;
#[cfg(test)]
mod reference;
mod signals;
mod source;
mod values;
mod verify;
mod write;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::output::Output;
use crate::error::Result;
use crate::option::{self, Spelling};

/// Convert, quantize, merge and verify large language model checkpoints.
#[derive(Parser)]
#[command(name = "zoo", version, max_term_width = 100)]
#[command(after_help = "Examples:\n  \
    zoo convert hf-to-dist Qwen/Qwen3-0.6B qwen3-megatron\n  \
    zoo verify Qwen/Qwen3-0.6B qwen3-megatron\n  \
    zoo convert dist-to-hf qwen3-megatron qwen3-int4 --int4\n\n\
    Exit status: 0 success; 1 checked, and it differs or is damaged; 2 could not do it.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one per process")]
enum Command {
    /// Convert between Hugging Face, Megatron and Paddle checkpoints
    #[command(subcommand)]
    Convert(convert::Command),
    /// Write a model in INT4, FP8 or MXFP4
    Quantize(quantize::Args),
    /// Write a quantized model in plain floating point
    Dequantize(dequantize::Args),
    /// Average or merge models, or merge a LoRA adapter or MTP layers into one
    #[command(subcommand)]
    Merge(merge::Command),
    /// Write or apply what changed between two versions of a model, for a running engine
    #[command(subcommand)]
    Delta(delta::Command),
    /// Check that a checkpoint is sound, or that two are the same model
    Verify(verify::Args),
    /// Show what moved between two versions of a model
    Diff(diff::Args),
    /// Run a model on some tokens and write its logits
    Forward(forward::Args),
    /// Print digests of the weights, the same in any format
    Digest(digest::Args),
    /// Describe a checkpoint or a config
    Inspect(inspect::Args),
    /// Print or check the Megatron flags for a model
    Args(args::Args),
    /// List the model families
    Models(models::Args),
    /// Work with mapping files
    #[command(subcommand)]
    Mapping(mapping::Command),
    /// Print a completion script for a shell
    Completions {
        /// The shell that will read the script
        shell: clap_complete::Shell,
    },
}

/// The exit status.
enum Status {
    Success = 0,
    /// Checked, and it differs or is damaged.
    Differs = 1,
    /// Could not do it. clap ends with the same for a wrong command line.
    Failed = 2,
}

fn run(command: Command, output: &Output) -> Result<Status> {
    match command {
        Command::Convert(args) => convert::run(args, output),
        Command::Quantize(args) => quantize::run(args, output),
        Command::Dequantize(args) => dequantize::run(args, output),
        Command::Merge(args) => merge::run(args, output),
        Command::Delta(args) => delta::run(args, output),
        Command::Verify(args) => verify::run(args, output),
        Command::Diff(args) => diff::run(args, output),
        Command::Forward(args) => forward::run(args, output),
        Command::Digest(args) => digest::run(args, output),
        Command::Inspect(args) => bar::showing(output).enter(|| inspect::run(args, output)),
        Command::Args(args) => bar::showing(output).enter(|| args::run(args, output)),
        Command::Models(args) => models::run(args, output),
        Command::Mapping(args) => bar::showing(output).enter(|| mapping::run(args, output)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "zoo", &mut script);
            output::print(&String::from_utf8_lossy(&script))?;
            Ok(Status::Success)
        }
    }
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    ExitCode::from(main_with(std::env::args_os().collect()))
}

/// Runs a command line, the program's name first, and gives its exit status.
pub fn main_with(words: Vec<OsString>) -> u8 {
    grow_file_table();
    let words = megatron_words::sort(words, &Cli::command());
    let Cli { command, output } = Cli::parse_from(words);
    option::spell_as(Spelling::Flags);
    run(command, &output).unwrap_or_else(|error| output.error(&error)) as u8
}

/// Once a process has threads, Linux stalls it for 20 ms each time that its table of open files must grow.
/// A descriptor with a high number makes it grow now.
fn grow_file_table() {
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), 255);
}

#[test]
fn the_options_do_not_clash() {
    Cli::command().debug_assert();
}
