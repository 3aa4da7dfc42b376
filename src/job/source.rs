//! A model, and how to read it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Trainer;
use crate::error::Result;
use crate::hub::Download;
use crate::megatron::accept::Accepted;
use crate::open::{GluRows, OpenOptions, mappings};

/// A checkpoint of any format, and how to read it. A path converts into one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Source {
    /// A folder, or a Hub id such as `org/name@revision`.
    pub path: PathBuf,
    /// The Hugging Face model that a trainer's checkpoint came from. One that zoo wrote needs none.
    pub origin: Option<PathBuf>,
    /// Mapping files, in front of the built-in ones.
    pub mappings: Vec<PathBuf>,
    /// The vocabulary of a trainer's checkpoint, where training added tokens.
    pub vocab_size: Option<usize>,
    /// The settings in which the config holds although the run differs, such as `rotary_base`.
    pub accept: Vec<String>,
    /// How a run with `moe_mlp_glu_interleave_size` saved its experts, where its version does not say.
    pub glu_rows: Option<GluRows>,
    /// Who saved a Megatron checkpoint. Needed only where it fits both slime and miles, and names neither.
    pub trainer: Option<Trainer>,
    /// Read a Hub model over the network, and never store it.
    pub stream: bool,
}

impl<P: Into<PathBuf>> From<P> for Source {
    fn from(path: P) -> Self {
        Self { path: path.into(), ..Self::default() }
    }
}

impl Source {
    /// How to open it, and all the files, folders and Hub ids that opening reads.
    pub(crate) fn resolve(&self) -> Result<(OpenOptions, Vec<PathBuf>)> {
        let (library, mut mapping_files) = mappings::load(&self.mappings)?;
        // The library goes by their names, and not by their order.
        mapping_files.sort_by_cached_key(|file| mappings::name_of(file));
        let options = OpenOptions {
            origin: self.origin.clone(),
            library,
            download: if self.stream { Download::Stream } else { Download::Whole },
            vocab_size: self.vocab_size,
            accepted: Accepted(self.accept.clone()),
            glu_rows: self.glu_rows,
            trainer: self.trainer.map(Trainer::framework),
            ..OpenOptions::default()
        };
        let inputs = [self.path.clone()].into_iter().chain(self.origin.clone()).chain(mapping_files);
        Ok((options, inputs.collect()))
    }

    pub(crate) fn options(&self) -> Result<OpenOptions> {
        Ok(self.resolve()?.0)
    }
}
