//! The library's public interface.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::checkpoint::MAX_RANKS;
use crate::engine::{self, Destination, Part, Plan, RunOptions};
use crate::error::{AddContext, Result, ensure};
use crate::format::{Format, hf};
use crate::mapping::{Parallelism, Target};
use crate::open::{self, OpenOptions};
use crate::steps::convert::{self, Request};

/// As on the command line.
const SHARD_BYTES: u64 = 5_000_000_000;

/// A checkpoint of any format, seen under its Hugging Face names. Opening it reads no weights.
pub struct Model {
    inner: open::Model,
    inputs: Vec<PathBuf>,
}

/// Who will load a Megatron checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trainer {
    /// Megatron-LM or Megatron-Bridge.
    Megatron,
    /// slime.
    Slime,
}

/// How to write a Megatron checkpoint. The default is for one rank.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MegatronOptions {
    /// Needed for a family whose keys differ between the trainers.
    pub trainer: Option<Trainer>,
    /// The tensor parallel size.
    pub tp: usize,
    /// The pipeline parallel size.
    pub pp: usize,
    /// The expert parallel size.
    pub ep: usize,
}

impl Default for MegatronOptions {
    fn default() -> Self {
        Self { trainer: None, tp: 1, pp: 1, ep: 1 }
    }
}

/// What a finished write has to tell.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Written {
    /// The warnings and notes that the command line would print, such as on what was left out.
    pub notes: Vec<String>,
}

impl Trainer {
    fn target(self) -> Target {
        match self {
            Self::Megatron => Target::Megatron,
            Self::Slime => Target::Slime,
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("inputs", &self.inputs).finish_non_exhaustive()
    }
}

impl Model {
    /// Opens a folder or a Hub id that has a config: Hugging Face's, or any that zoo wrote.
    pub fn open(source: impl AsRef<Path>) -> Result<Self> {
        Self::new(source.as_ref(), None)
    }

    /// Opens a trainer's checkpoint, with the Hugging Face model that it came from.
    pub fn open_with_origin(source: impl AsRef<Path>, origin: impl AsRef<Path>) -> Result<Self> {
        Self::new(source.as_ref(), Some(origin.as_ref().into()))
    }

    fn new(source: &Path, origin: Option<PathBuf>) -> Result<Self> {
        let inputs = [source.into()].into_iter().chain(origin.clone()).collect();
        Ok(Self { inner: open::open(source, &OpenOptions { origin, ..OpenOptions::default() })?, inputs })
    }

    /// Each tensor's name and shape, in the order of the names.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.inner.checkpoint.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.shape()))
    }

    /// All the values of a tensor, row-major. Those of a quantized one are dequantized.
    pub fn read_f32(&self, name: &str) -> Result<Vec<f32>> {
        let tensor = self.inner.checkpoint.tensors.get(name);
        let tensor = tensor.with_context(|| format!("the model has no tensor {name}"))?;
        let values = tensor.to_f32().context(name)?;
        crate::tensor::settle([tensor])?;
        Ok(values)
    }

    /// Writes a Hugging Face folder in plain floats. `destination` must be new or empty.
    pub fn write_hf(&self, destination: impl AsRef<Path>) -> Result<Written> {
        let mut model = self.inner.clone();
        let mut changes = model.export(false, None)?;
        model.forget_quantization(&mut changes);
        self.write(&hf::plan(&model.checkpoint, SHARD_BYTES), destination.as_ref(), String::new())?;
        Ok(Written { notes: [model.warnings, changes.mtp_notes, changes.notes].concat() })
    }

    /// Writes a `torch_dist` checkpoint. `destination` must be new or empty.
    pub fn write_megatron(
        &self,
        destination: impl AsRef<Path>,
        options: &MegatronOptions,
    ) -> Result<Written> {
        let MegatronOptions { trainer, tp, pp, ep } = *options;
        ensure!(
            [tp, pp, ep].iter().all(|size| (1..=MAX_RANKS).contains(size)),
            "TP {tp}, PP {pp} and EP {ep} must each be from 1 to {MAX_RANKS}"
        );
        let request = Request {
            trainer: trainer.map(Trainer::target),
            parallelism: Parallelism { tp, pp, ep, ..Parallelism::default() },
            ..Request::new(Format::TorchDist)
        };
        let conversion = convert::shard(self.inner.clone(), &request, None)?;
        self.write(&conversion.plan, destination.as_ref(), format!("{options:?}"))?;
        Ok(Written { notes: [self.inner.warnings.clone(), conversion.changes.notes].concat() })
    }

    fn write(&self, plan: &Plan, destination: &Path, options: String) -> Result<()> {
        let destination = Destination::new(destination, false, &self.inputs)?;
        let stamps = self.inputs.iter().map(|input| engine::stamp(input)).collect::<Result<Vec<_>>>()?;
        let options = RunOptions { sync: true, part: Part::WHOLE, settings: format!("{options} {stamps:?}") };
        engine::run(plan, &destination, &options, &|_, _| {}).map(drop)
    }
}
