//! The options of every command that reads a model.

use std::path::{Path, PathBuf};

use super::output::quoted;
use super::values::{one_of, trainer};
use crate::error::Result;
use crate::job::{GluRows, Source, Trainer};
use crate::mapping::Library;
use crate::open::mappings;

#[derive(clap::Args)]
#[command(next_help_heading = "Reading")]
pub struct MappingArgs {
    /// A mapping file of your own, in front of the built-in ones; may be repeated
    #[arg(long, value_name = "FILE")]
    mapping: Vec<PathBuf>,
}

impl MappingArgs {
    pub fn library(&self) -> Result<Library> {
        Ok(mappings::load(&self.mapping)?.0)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Reading")]
pub struct AcceptArgs {
    /// Go on with config.json's value where a run's differs in these settings, such as rotary_base
    #[arg(long, value_name = "SETTING,…", value_delimiter = ',', allow_hyphen_values = true)]
    pub accept: Vec<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Reading")]
pub struct SourceArgs {
    /// The Hugging Face model that a Megatron, FSDP or Paddle source came from, for its config and
    /// side files. A checkpoint that zoo wrote needs none
    #[arg(long, alias = "origin-hf-dir", value_name = "HF")]
    origin: Option<PathBuf>,
    /// The vocabulary of a trainer's checkpoint, where training added tokens [default: the config's]
    #[arg(long, value_name = "N")]
    vocab_size: Option<usize>,
    #[command(flatten)]
    accept: AcceptArgs,
    /// How a run with moe_mlp_glu_interleave_size saved its experts [default: by its Megatron's version]
    #[arg(long, value_name = "ORDER", value_parser = one_of([("plain", GluRows::Plain), ("interleaved", GluRows::Interleaved)]))]
    glu_rows: Option<GluRows>,
    /// Who saved a Megatron source that fits both slime and miles [default: by its keys and its spec]
    #[arg(long, value_name = "TRAINER", value_parser = trainer())]
    source_trainer: Option<Trainer>,
    /// Read a Hub model over the network, and never store it
    #[arg(long)]
    stream: bool,
    #[command(flatten)]
    mappings: MappingArgs,
}

impl SourceArgs {
    pub fn of(&self, path: &Path) -> Source {
        Source {
            path: path.into(),
            origin: self.origin.clone(),
            mappings: self.mappings.mapping.clone(),
            vocab_size: self.vocab_size,
            accept: self.accept.accept.clone(),
            glu_rows: self.glu_rows,
            trainer: self.source_trainer,
            stream: self.stream,
        }
    }

    /// The command that checks a checkpoint which zoo wrote.
    pub fn verify_alone(&self, written: &Path) -> String {
        format!("zoo verify {}{}", quoted(written), self.mapping_options())
    }

    /// The command that compares a source with what was made of it.
    pub fn verify_pair(&self, source: &Path, written: &Path) -> String {
        format!("zoo verify {} {}{}", quoted(source), quoted(written), self.reading_options())
    }

    /// The command that shows how far a merge is from a source.
    pub fn diff_command(&self, source: &Path, written: &Path) -> String {
        format!("zoo diff {} {}{}", quoted(source), quoted(written), self.reading_options())
    }

    /// These options, each after a space, for another command that is to read the same source.
    pub fn reading_options(&self) -> String {
        let origin = self.origin.as_ref().map(|origin| format!(" --origin {}", quoted(origin)));
        let vocab_size = self.vocab_size.map(|rows| format!(" --vocab-size {rows}"));
        let stream = self.stream.then(|| " --stream".to_owned());
        let accept = self.accept.accept.join(",");
        let accept = (!accept.is_empty()).then(|| format!(" --accept {}", quoted(Path::new(&accept))));
        let glu_rows = self.glu_rows.map(|order| format!(" --glu-rows {order:?}").to_lowercase());
        let trainer = self.source_trainer.map(|it| format!(" --source-trainer {}", it.framework()));
        [origin, vocab_size, accept, glu_rows, trainer, stream, Some(self.mapping_options())]
            .into_iter()
            .flatten()
            .collect()
    }

    fn mapping_options(&self) -> String {
        self.mappings.mapping.iter().map(|file| format!(" --mapping {}", quoted(file))).collect()
    }
}
