//! An opened checkpoint.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use crate::context::Context;
use crate::error::{AddContext, Result, ensure};
use crate::job::{Input, Job, Mode, OutputFormat, Sharding, Source, Trainer};
use crate::open;
use crate::tensor::{Region, Tensor, settle};

/// A checkpoint of any format, seen under its Hugging Face names. Opening it reads no weights.
pub struct Model {
    inner: open::Model,
    source: Source,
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

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("source", &self.source).finish_non_exhaustive()
    }
}

impl Model {
    /// Opens a folder or a Hub id that has a config: Hugging Face's, or any that zoo wrote.
    pub fn open(source: impl AsRef<Path>) -> Result<Self> {
        Self::open_in(source.as_ref(), &Context::default())
    }

    /// Opens a trainer's checkpoint, with the Hugging Face model that it came from.
    pub fn open_with_origin(source: impl AsRef<Path>, origin: impl AsRef<Path>) -> Result<Self> {
        let source = Source { origin: Some(origin.as_ref().into()), ..source.as_ref().into() };
        Self::open_in(source, &Context::default())
    }

    /// Opens a source with any of its options. `context` hears of a download, and can cancel it.
    pub fn open_in(source: impl Into<Source>, context: &Context) -> Result<Self> {
        let source = source.into();
        let inner = context.enter(|| open::open(&source.path, &source.options()?))?;
        Ok(Self { inner, source })
    }

    /// What its user should hear of, such as settings that zoo does not know.
    pub fn warnings(&self) -> &[String] {
        &self.inner.warnings
    }

    /// Each tensor's name and shape, in the order of the names.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.inner.checkpoint.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.shape()))
    }

    /// All the values of a tensor, row-major. Those of a quantized one are dequantized.
    pub fn read_f32(&self, name: &str) -> Result<Vec<f32>> {
        self.read_box_f32(name, &[])
    }

    /// The values in a box of a tensor, row-major: `&[2..4, 0..8]` is the first 8 columns of two rows.
    /// Axes beyond the ranges are read whole.
    pub fn read_box_f32(&self, name: &str, ranges: &[Range<usize>]) -> Result<Vec<f32>> {
        self.read(name, ranges, Tensor::to_f32)
    }

    /// The same box in the tensor's own [type](Model::dtype), little-endian. That need not be a float.
    pub fn read_box(&self, name: &str, ranges: &[Range<usize>]) -> Result<Vec<u8>> {
        self.read(name, ranges, Tensor::to_bytes)
    }

    /// A tensor's type as PyTorch calls it, such as `bfloat16`. A quantized one has that of its values.
    pub fn dtype(&self, name: &str) -> Result<&'static str> {
        Ok(self.tensor(name)?.dtype().torch_name())
    }

    fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.inner.checkpoint.tensors.get(name).with_context(|| format!("the model has no tensor {name}"))
    }

    fn read<T>(&self, name: &str, ranges: &[Range<usize>], read: fn(&Tensor) -> Result<T>) -> Result<T> {
        let tensor = self.tensor(name)?;
        let shape = tensor.shape();
        let fits = |(range, size): (&Range<usize>, &usize)| range.start <= range.end && range.end <= *size;
        ensure!(
            ranges.len() <= shape.len() && ranges.iter().zip(shape).all(fits),
            "{name} has the shape {shape:?}, in which {ranges:?} does not lie"
        );
        let whole_axes = shape[ranges.len()..].iter().map(|&size| 0..size);
        let part = tensor.crop(&Region::from_ranges(ranges.iter().cloned().chain(whole_axes)))?;
        let values = read(&part).context(name)?;
        settle([&part])?;
        Ok(values)
    }

    /// Writes a Hugging Face folder in plain floats. `destination` must be new or empty.
    pub fn write_hf(&self, destination: impl AsRef<Path>) -> Result<Written> {
        self.write(destination.as_ref(), OutputFormat::HuggingFace)
    }

    /// Writes a `torch_dist` checkpoint. `destination` must be new or empty.
    pub fn write_megatron(
        &self,
        destination: impl AsRef<Path>,
        options: &MegatronOptions,
    ) -> Result<Written> {
        let MegatronOptions { trainer, tp, pp, ep } = *options;
        let sharding = Sharding { trainer, tp: Some(tp), pp: Some(pp), ep: Some(ep), ..Sharding::default() };
        self.write(destination.as_ref(), OutputFormat::Megatron(sharding))
    }

    fn write(&self, destination: &Path, output: OutputFormat) -> Result<Written> {
        let mut job = Job::new(self.source.clone(), destination).to(output);
        job.target.keep_quantization = false;
        let opened = Input::Opened(Box::new(self.inner.clone()));
        let account = job.execute(&Context::default(), Mode::Write, |_, _| Ok(opened))?;
        Ok(Written { notes: [account.warnings, account.notes].concat() })
    }
}
