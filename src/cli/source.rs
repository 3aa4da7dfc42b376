//! The options of every command that reads a model.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::write::WriteArgs;
use crate::error::Result;
use crate::format::hf::Need;
use crate::mapping::{Library, Target};
use crate::ops::mappings;
use crate::ops::open::OpenOptions;

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Reading")]
pub struct MappingArgs {
    /// A mapping file of your own, in front of the built-in ones
    #[arg(long, value_name = "FILE")]
    mapping: Vec<PathBuf>,
}

impl MappingArgs {
    pub fn library(&self) -> Result<Library> {
        Ok(mappings::load(&self.mapping)?.0)
    }
}

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Reading")]
pub struct SourceArgs {
    /// The Hugging Face model that a Megatron, FSDP or Paddle source came from, for its config and
    /// side files. A checkpoint that zoo wrote needs none
    #[arg(long, alias = "origin-hf-dir", value_name = "HF")]
    pub origin: Option<PathBuf>,
    /// Read a Hub model over the network, and never store it
    #[arg(long)]
    stream: bool,
    #[command(flatten)]
    pub mappings: MappingArgs,
}

impl SourceArgs {
    pub fn options(&self) -> Result<OpenOptions> {
        let need = if self.stream { Need::Stream } else { Need::Whole };
        Ok(OpenOptions {
            origin: self.origin.clone(),
            library: self.mappings.library()?,
            need,
            ..OpenOptions::default()
        })
    }

    /// The options for a command that writes.
    pub fn options_for(&self, write: &WriteArgs) -> Result<OpenOptions> {
        let options = OpenOptions { dtype: write.dtype, ..self.options()? };
        Ok(if write.dry_run { OpenOptions { need: Need::Headers, ..options } } else { options })
    }

    /// The origin and the mapping files, for [`WriteArgs::start`].
    pub fn inputs(&self) -> Result<Vec<PathBuf>> {
        Ok(self.origin.iter().cloned().chain(mappings::load(&self.mappings.mapping)?.1).collect())
    }
}

/// The values of `--trainer`.
pub fn trainer() -> impl TypedValueParser<Value = Target> {
    let by_name = |name: String| if name == "slime" { Target::Slime } else { Target::Megatron };
    PossibleValuesParser::new(["megatron", "slime"]).map(by_name)
}
