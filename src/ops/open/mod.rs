//! Opens a source of any format as a [`Model`].

mod export;
mod model;
pub mod origin;

use std::path::{Path, PathBuf};

pub use self::export::{Changes, guard_copies};
pub use self::model::{Mapped, Model, Weight};
use self::origin::Origin;
use super::{legacy, paddle, run_args};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::config::Config;
use crate::error::{Context, Error, Result, bail, ensure};
use crate::format::hf::{self, Folder, Need};
use crate::format::{self, Format, Found, Saved, dcp, torch_dist};
use crate::mapping::{Evidence, Family, Library, Setting, Side, Storage, Target};
use crate::quant;
use crate::tensor::{DType, FileSource, Tensor};

const LARGEST_CONFIG: usize = 64 << 20;

#[derive(Clone)]
pub struct OpenOptions {
    /// The Hugging Face model that a sharded source came from.
    pub origin: Option<PathBuf>,
    pub library: Library,
    pub need: Need,
    /// What a quantized source's values become.
    pub dtype: Option<DType>,
    /// The rows of a sharded source's vocabulary, where training added tokens to the origin's.
    pub vocab_size: Option<usize>,
    /// Whether a run that disagrees with its config still opens, with [`Model::disagreements`].
    pub lenient: bool,
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self {
            origin: None,
            library: Library::default(),
            need: Need::Whole,
            dtype: None,
            vocab_size: None,
            lenient: false,
        }
    }
}

/// A source that was found and not yet read. Finding one on the Hub takes requests, so do it once.
pub struct Located {
    /// As the user named it.
    pub source: PathBuf,
    pub folder: Folder,
    pub format: Format,
    /// The folder that holds the weights, which may lie below `folder`.
    pub dir: PathBuf,
}

pub fn locate(source: &Path, need: Need) -> Result<Located> {
    let folder = Folder::find(source, need)?;
    let Found { format, dir } = format::detect(&folder.path)?;
    Ok(Located { source: source.into(), folder, format, dir })
}

/// Locates a source and opens it.
pub fn open(source: &Path, options: &OpenOptions) -> Result<Model> {
    locate(source, options.need)?.open(options)
}

/// Whether a source has a config of its own, and so needs no origin.
pub fn has_config(source: &Path) -> Result<bool> {
    Ok(locate(source, Need::Headers)?.has_config())
}

/// The config of any source, or of a JSON file, as it is written. No weights are opened.
pub fn config(source: &Path, origin: Option<&Path>) -> Result<Config> {
    if source.is_file() {
        let file = Tensor::from_source(FileSource::open(source)?);
        ensure!(file.bytes() <= LARGEST_CONFIG, "{} is too large to be a config.json", source.display());
        return Config::parse(&file.to_bytes()?).context(source.display());
    }
    locate(source, Need::Headers)?.config(origin)
}

impl Located {
    /// Whether it has a config of its own, and so needs no origin.
    pub fn has_config(&self) -> bool {
        origin::carried_by(&self.dir).is_some()
    }

    /// Its config as it is written. No weights are opened.
    pub fn config(&self, origin: Option<&Path>) -> Result<Config> {
        match self.format {
            Format::HuggingFace => hf::read_config(&self.folder),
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
                let checkpoint = hf::read(&self.folder)?;
                let stored =
                    Saved { tensors: checkpoint.tensors.clone(), dir: dir.clone(), ..Saved::default() };
                named_as_hf(format, checkpoint, stored, options)
            }
            Format::Dcp => from_state_dict(dcp::read_model(dir)?, origin()?, options),
            Format::TorchDist => {
                let saved = torch_dist::read(dir)?;
                from_sharded(format, origin()?, options, |_, _| Ok(saved))
            }
            Format::Legacy => {
                let ranks = format::legacy::read(dir)?;
                from_sharded(format, origin()?, options, |family, config| legacy::join(ranks, family, config))
            }
            Format::Paddle => {
                let flex = format::paddle::read(dir)?;
                from_sharded(format, origin()?, options, |family, config| paddle::join(flex, family, config))
            }
        };
        opened.context(self.source.display())
    }
}

fn named_as_hf(
    format: Format,
    checkpoint: Checkpoint,
    stored: Saved,
    options: &OpenOptions,
) -> Result<Model> {
    let quant::Dequantized { mut checkpoint, quantization } = quant::dequantize(checkpoint, options.dtype)?;
    let mapped = match options.library.find(&checkpoint.config) {
        // The user's own mapping is at fault, and must not be passed over.
        Err(error) if options.library.has_any_own() => return Err(error),
        Err(error) => Err(error),
        Ok(family) => {
            checkpoint.config = family.complete(&checkpoint.config)?;
            Mapped::of_hf(family, &checkpoint)
        }
    };
    Ok(Model { format, checkpoint, stored, quantization, mapped, origin: None, disagreements: Vec::new() })
}

/// FSDP saves the names that a model has in memory, which need not be those of its files.
fn from_state_dict(saved: Saved, origin: Origin, options: &OpenOptions) -> Result<Model> {
    if has_torchtitan_names(&saved.tensors, &origin.checkpoint.config, &options.library) {
        return from_sharded(Format::Dcp, origin, options, |_, _| Ok(saved));
    }
    let checkpoint = Checkpoint { tensors: saved.tensors.clone(), ..origin.checkpoint.clone() };
    let mut model = named_as_hf(Format::Dcp, checkpoint, saved, options)?;
    if let Ok(Mapped { family, setting, layout }) = &mut model.mapped {
        let Checkpoint { tensors, config, .. } = &mut model.checkpoint;
        layout.check(Side::Hf, tensors)?;
        setting.variants = family.detect(config, setting, Evidence::Hf(&origin.inventory))?.0.variants;
        let in_memory = std::mem::replace(layout, family.expand(config, setting)?);
        *tensors = in_memory.restate(tensors, layout, Storage::Like(&origin.inventory))?;
    }
    Ok(Model { origin: Some(origin), ..model })
}

fn has_torchtitan_names(tensors: &Tensors, config: &Config, library: &Library) -> bool {
    let setting = Setting { target: Target::Torchtitan, ..Setting::default() };
    let layout = library.find(config).and_then(|family| family.expand(&family.complete(config)?, &setting));
    layout.is_ok_and(|layout| !layout.sections_in(Side::Sharded, tensors).is_empty())
}

/// `read` gives whole tensors under the trainer's keys, for which it may need the family.
fn from_sharded(
    format: Format,
    origin: Origin,
    options: &OpenOptions,
    read: impl FnOnce(&Family, &Config) -> Result<Saved>,
) -> Result<Model> {
    let family = options.library.find(&origin.checkpoint.config)?;
    let config = with_vocabulary(family.complete(&origin.checkpoint.config)?, options.vocab_size)?;
    let stored = read(&family, &config)?;
    ensure!(
        !stored.tensors.keys().any(|key| key.contains(".adapter.")),
        "it holds a LoRA adapter";
        "merge it into its base with `zoo merge lora`, or export it with `zoo convert dist-to-hf`"
    );
    let targets = match format {
        Format::Paddle => vec![Target::Paddle],
        Format::Dcp => vec![Target::Torchtitan],
        _ => family.trainers(),
    };
    let evidence =
        Evidence::Sharded { tensors: &stored.tensors, targets: &targets, origin: &origin.inventory };
    let (setting, layout) = family.detect(&config, &Setting::default(), evidence)?;

    let mut disagreements = Vec::new();
    if let Some(saved) = &stored.args {
        let expected = run_args::from_flags(&family.flags(&config, &setting)?, &setting.parallelism);
        disagreements = run_args::disagreements(saved, &expected);
    }
    let fits = layout.check(Side::Sharded, &stored.tensors);
    let goes_on = disagreements.is_empty() || (options.lenient && fits.is_ok());
    if !goes_on {
        let list: Vec<String> = disagreements.iter().map(ToString::to_string).collect();
        let error =
            Error::damaged(format!("the origin disagrees with the checkpoint's args: {}", list.join("; ")));
        return Err(
            error.hint("give the origin that the run started from, or a copy with config.json corrected")
        );
    }
    fits?;
    let whole = export::guard_copies(&layout, Side::Sharded, &stored.tensors)?;
    let tensors = layout.to_hf(&whole, &origin.inventory)?;
    let checkpoint = Checkpoint { tensors, config, side_files: origin.checkpoint.side_files.clone() };
    let mapped = Ok(Mapped { family, setting, layout });
    Ok(Model { format, checkpoint, stored, quantization: None, mapped, origin: Some(origin), disagreements })
}

fn with_vocabulary(config: Config, rows: Option<usize>) -> Result<Config> {
    match rows.zip(config.size("vocab_size")?) {
        Some((rows, known)) if rows < known => {
            bail!("--vocab-size {rows} would cut off tokens: config.json has a vocab_size of {known}"; "leave it out")
        }
        Some((rows, known)) if rows > known => Ok(config.set("vocab_size", rows)),
        _ => Ok(config),
    }
}
