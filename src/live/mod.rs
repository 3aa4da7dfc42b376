//! What the Python module needs beyond the library. It is no stable interface.
//!
//! Inside a training job, tensors are PyTorch's and may lie on a GPU. So this module hands out descriptions,
//! as JSON, which `python/zoo` applies with PyTorch. A [`Layout`] says what each rank holds and where that
//! lies in Hugging Face's tensors. A [`Lazy`] tensor is read into the caller's memory. A [`Quantizer`]
//! encodes weights as an engine's config asks.

mod layout;
mod lazy;
mod quantizer;

pub use self::layout::Layout;
pub use self::lazy::{Lazy, fill};
pub use self::quantizer::{GpuEncoders, Quantizer};
use crate::context::Context;
pub use crate::device::cuda::Batch;
use crate::error::Result;
use crate::job::Source;
use crate::megatron::accept::Accepted;
use crate::open;
use crate::option::{self, Spelling};

/// Makes hints name Python's keywords.
pub fn spell_as_keywords() {
    option::spell_as(Spelling::Keywords);
}

/// A checkpoint under its Hugging Face names.
pub struct Model {
    inner: open::Model,
    accepted: Accepted,
}

impl Model {
    /// Reads no weights.
    pub fn open(source: &Source, context: &Context) -> Result<Self> {
        let options = source.options()?;
        let inner = context.enter(|| open::open(&source.path, &options))?;
        Ok(Self { inner, accepted: options.accepted })
    }

    /// The bytes of its config.json, and its `quantization_config` as JSON.
    pub fn config(&self) -> (&[u8], Option<String>) {
        let block = self.inner.quantization.as_ref().map(|it| &it.config).filter(|block| !block.is_null());
        (self.inner.checkpoint.config.bytes(), block.map(ToString::to_string))
    }

    /// What its user must hear of.
    pub fn warnings(&self) -> &[String] {
        &self.inner.warnings
    }

    /// In the order of the names.
    pub fn tensors(&self) -> impl Iterator<Item = (&String, Lazy)> {
        self.inner.checkpoint.tensors.iter().map(|(name, tensor)| (name, Lazy::new(name, tensor.clone())))
    }
}
