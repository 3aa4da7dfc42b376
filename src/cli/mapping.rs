//! `zoo mapping`.

use std::path::PathBuf;

use super::output::printable;
use super::{Output, Status};
use crate::describe::mapping::{self, Checked};
use crate::describe::suggest::suggest;
use crate::error::{AddContext, Result, counted};
use crate::hub::Download;
use crate::open::{self, OpenOptions};

#[derive(clap::Subcommand)]
#[command(override_usage = "zoo mapping check <FILE> [OPTIONS]\n       zoo mapping suggest <MODEL>")]
pub enum Command {
    /// Check a mapping file: its syntax, its names, and that each rule lists every element once
    Check {
        /// The .zoo file
        file: PathBuf,
        /// Also expand it for this model or config.json, which finds what depends on the sizes
        #[arg(long, value_name = "MODEL")]
        config: Option<PathBuf>,
    },
    /// Print a first mapping for a model of an unknown family, with what no rule covers yet
    Suggest {
        /// A Hugging Face folder or a Hub id
        model: PathBuf,
    },
}

pub fn run(command: Command, output: &Output) -> Result<Status> {
    match command {
        Command::Check { file, config } => {
            let config = config.map(|model| open::config(&model, None)).transpose()?;
            let checked = mapping::check(&file, config.as_ref())?;
            output.result(&checked, || format!("{} is valid: {}", file.display(), contents(&checked)))
        }
        Command::Suggest { model } => {
            let options = OpenOptions { download: Download::Headers, ..OpenOptions::default() };
            let suggestion = suggest(&open::open(&model, &options)?.checkpoint).context(model.display())?;
            output.result(&suggestion, || printable(suggestion.draft.lines().map(String::from)))
        }
    }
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
