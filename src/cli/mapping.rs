//! `zoo mapping`.

use std::path::PathBuf;

use clap::Subcommand;

use super::{Output, Status};
use crate::error::Result;
use crate::ops::{mappings, open};

#[derive(clap::Args)]
#[command(override_usage = "zoo mapping check <FILE> [OPTIONS]")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Check a mapping file: its syntax, its names, and that each rule lists every element once
    Check {
        /// The .zoo file
        file: PathBuf,
        /// Also expand it for this model or config.json, which finds what depends on the sizes
        #[arg(long, value_name = "MODEL")]
        config: Option<PathBuf>,
    },
}

pub fn run(Args { command: Command::Check { file, config } }: Args, output: &Output) -> Result<Status> {
    let config = config.map(|model| open::config(&model, None)).transpose()?;
    let checked = mappings::check(&file, config.as_ref())?;
    output.result(&checked, || {
        let target = |target| match &checked.rules {
            Some(rules) => format!("{target} ({} rules)", rules[target]),
            None => format!("{target}"),
        };
        let targets: Vec<String> = checked.targets.iter().map(target).collect();
        match checked.model_types.is_empty() {
            true => format!("{} is valid: definitions for other files to include", file.display()),
            false => format!(
                "{} is valid: {} for {}",
                file.display(),
                checked.model_types.join(", "),
                targets.join(", ")
            ),
        }
    })
}
