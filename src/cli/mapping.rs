//! `zoo mapping`.

use std::path::PathBuf;

use super::{Output, Status};
use crate::describe::mapping::{self, Checked};
use crate::error::{Result, counted};
use crate::open;

#[derive(clap::Subcommand)]
#[command(override_usage = "zoo mapping check <FILE> [OPTIONS]")]
pub enum Command {
    /// Check a mapping file: its syntax, its names, and that each rule lists every element once
    Check {
        /// The .zoo file
        file: PathBuf,
        /// Also expand it for this model or config.json, which finds what depends on the sizes
        #[arg(long, value_name = "MODEL")]
        config: Option<PathBuf>,
    },
}

pub fn run(Command::Check { file, config }: Command, output: &Output) -> Result<Status> {
    let config = config.map(|model| open::config(&model, None)).transpose()?;
    let checked = mapping::check(&file, config.as_ref())?;
    output.result(&checked, || format!("{} is valid: {}", file.display(), contents(&checked)))
}

fn contents(Checked { model_types, frameworks, rules }: &Checked) -> String {
    if model_types.is_empty() {
        return "definitions for other files to include".into();
    }
    let describe = |framework| match rules {
        Some(rules) => format!("{framework} ({})", counted(rules[framework], "rule")),
        None => format!("{framework}"),
    };
    let frameworks: Vec<String> = frameworks.iter().map(describe).collect();
    format!("{} for {}", model_types.join(", "), frameworks.join(", "))
}
