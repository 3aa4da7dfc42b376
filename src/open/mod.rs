//! Opens a source of any format as a [`Model`].
//!
//! A source is first [`Located`], and then opened under Hugging Face names with plain floats. [`Mapped`] is
//! its family and layout. A trainer's checkpoint takes its config and tokenizer from an [`Origin`].

mod copies;
mod export;
mod glu_rows;
mod layers;
pub mod mappings;
mod model;
pub mod origin;
mod peft;
mod quantized;
mod rename;
mod run;
mod single_file;
mod state_dict;
mod trainer;

use std::path::{Path, PathBuf};

pub use self::copies::guard_copies;
pub use self::export::Changes;
pub use self::glu_rows::GluRows;
pub use self::layers::Layers;
pub use self::model::{Mapped, Model, Weight};
use self::origin::Origin;
pub use self::peft::{Wrapped, adapter_settings};
use self::rename::{from_sharded, named_as_hf};
pub use self::run::{ACCEPTED, RUN_CONFIG, UNCONFIRMED, check_adapters_run, parse_run_config};
use crate::config::Config;
use crate::error::{AddContext, Result, ensure};
use crate::format::hf::{self, Folder};
use crate::format::{self, Format, Found, Saved, comfyui, fsdp_dtensor, torch_dist};
use crate::hub::{self, Download};
use crate::mapping::{Framework, Library};
use crate::megatron::accept::Accepted;
use crate::option::VOCAB_SIZE;
use crate::ranks::{legacy, paddle};
use crate::tensor::DType;

#[derive(Clone, Default)]
pub struct OpenOptions {
    /// The Hugging Face model that a sharded source came from.
    pub origin: Option<PathBuf>,
    pub library: Library,
    pub download: Download,
    /// What a quantized source's values become.
    pub dtype: Option<DType>,
    /// The rows of a sharded source's vocabulary, where training added tokens to the origin's.
    pub vocab_size: Option<usize>,
    /// Whether a run that disagrees with its config still opens, with [`Model::disagreements`].
    pub lenient: bool,
    /// Settings, such as `rotary_base`, in which the config may differ from the run.
    pub accepted: Accepted,
    pub glu_rows: Option<GluRows>,
    /// Who saved a Megatron source, where that does not say.
    pub trainer: Option<Framework>,
}

/// A source that was found and not yet read. Finding one on the Hub takes requests, so do it once.
pub struct Located {
    /// As the user named it.
    pub source: PathBuf,
    pub folder: Folder,
    pub format: Format,
    /// The folder that holds the weights, which may lie below `folder`. Or the single file.
    pub dir: PathBuf,
}

pub fn locate(source: &Path, download: Download) -> Result<Located> {
    let folder = hub::find(source, download)?;
    let Found { format, dir } = format::detect(&folder.path)?;
    // A trainer's root may hold a Hugging Face folder, such as `checkpoint-500`.
    let folder =
        if format == Format::HuggingFace && dir != folder.path { Folder::from(&dir) } else { folder };
    Ok(Located { source: source.into(), folder, format, dir })
}

/// Locates a source and opens it.
pub fn open(source: &Path, options: &OpenOptions) -> Result<Model> {
    locate(source, options.download)?.open(options)
}

/// The config of any source, or of a JSON file, as it is written. No weights are opened.
pub fn config(source: &Path, origin: Option<&Path>) -> Result<Config> {
    let Some((folder, name)) = source.parent().zip(source.file_name()).filter(|_| is_config_file(source))
    else {
        return locate(source, Download::Headers)?.config(origin);
    };
    let bytes = Folder::from(folder).read(&name.to_string_lossy());
    let config = bytes.and_then(|bytes| Config::parse(&bytes).context(source.display()));
    ensure!(
        config.is_ok() || source.extension().is_some_and(|extension| extension == "json"),
        "{} is not a config.json", source.display();
        "give the folder that holds it"
    );
    config
}

/// Whether a source is a file, and not one of weights.
pub fn is_config_file(source: &Path) -> bool {
    source.is_file() && !comfyui::is_single_file(source)
}

impl Located {
    /// Whether it has a config of its own, and so needs no origin.
    pub fn has_config(&self) -> bool {
        origin::carried_by(&self.dir).is_some()
    }

    /// Whether it is a trainer's checkpoint without a config.
    pub fn needs_origin(&self) -> bool {
        !matches!(self.format, Format::HuggingFace | Format::Comfyui) && !self.has_config()
    }

    /// The options to open it with. If it has no config, one of the models that it is used with is its origin.
    pub fn among<'a>(
        &self,
        others: impl IntoIterator<Item = &'a Path>,
        mut options: OpenOptions,
    ) -> OpenOptions {
        if self.needs_origin() && options.origin.is_none() {
            let located =
                others.into_iter().filter_map(|path| Some((path, locate(path, options.download).ok()?)));
            let lenders = located.filter(|(_, other)| !other.needs_origin());
            let lender = lenders.min_by_key(|(_, other)| other.format != Format::HuggingFace);
            options.origin = lender.map(|(path, _)| path.into());
        }
        options
    }

    /// Its config as it is written. No weights are opened.
    pub fn config(&self, origin: Option<&Path>) -> Result<Config> {
        match self.format {
            Format::HuggingFace => hf::read_config(&self.folder),
            Format::Comfyui if origin.is_none() => {
                single_file::config(&self.dir).context(self.source.display())
            }
            _ => Ok(Origin::find(origin, &self.dir)?.checkpoint.config),
        }
    }

    /// The model under its Hugging Face names. A sharded source is checked against its mapping here,
    /// since it could not be read otherwise; a Hugging Face one is by [`Model::check`].
    pub fn open(&self, options: &OpenOptions) -> Result<Model> {
        let (format, dir) = (self.format, &self.dir);
        let origin = || Origin::find(options.origin.as_deref(), dir);
        // Damage to the files is named before a missing origin is.
        let opened = match format {
            Format::HuggingFace => {
                let (checkpoint, left_behind) = hf::read(&self.folder)?;
                check_vocabulary(&checkpoint.config, options.vocab_size).context(self.source.display())?;
                let stored = Saved {
                    tensors: checkpoint.tensors.clone(),
                    left_behind,
                    dir: dir.clone(),
                    ..Saved::default()
                };
                named_as_hf(format, checkpoint, stored, options)
            }
            Format::Dcp | Format::DcpSafetensors | Format::Verl | Format::DeepSpeed | Format::FsdpDtensor => {
                let saved = format::state_dict::read(format, dir)?;
                if format == Format::Dcp && fsdp_dtensor::is_megatrons(&saved.tensors) {
                    from_sharded(Format::FsdpDtensor, origin()?, options, |family, config, origin| {
                        let run_config = run::read_run_config(dir).context(RUN_CONFIG)?;
                        legacy::join(fsdp_dtensor::as_one_rank(saved, run_config)?, family, config, origin)
                    })
                } else {
                    state_dict::open(format, saved, origin()?, options)
                }
            }
            Format::Comfyui => single_file::open(dir, options),
            Format::TorchDist => {
                let saved = torch_dist::read(dir)?;
                from_sharded(format, origin()?, options, |_, _, _| Ok(saved))
            }
            Format::Legacy => {
                let ranks = format::legacy::read(dir)?;
                from_sharded(format, origin()?, options, |family, config, origin| {
                    legacy::join(ranks, family, config, origin)
                })
            }
            Format::Paddle => {
                let flex = format::paddle::read(dir)?;
                from_sharded(format, origin()?, options, |family, config, _| {
                    paddle::join(flex, family, config)
                })
            }
        };
        let model = opened.context(self.source.display())?;
        run::check_accepted(model.mapped.as_ref().ok(), &model.checkpoint.config, options)?;
        Ok(model)
    }
}

/// A Hugging Face model has no padding that could turn out to be tokens.
fn check_vocabulary(config: &Config, given: Option<usize>) -> Result<()> {
    let Some(given) = given else { return Ok(()) };
    ensure!(
        config.size("vocab_size")?.is_none_or(|known| known == given),
        "{VOCAB_SIZE} {given} is not the vocab_size in config.json";
        "leave it out: it is for a trainer's checkpoint"
    );
    Ok(())
}
