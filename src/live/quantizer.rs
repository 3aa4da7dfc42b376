//! Quantizes weights that a trainer holds, on the host or on their GPU.

#![allow(unsafe_code)]

use serde::Deserialize;
use serde_json::{Value, json};

use super::lazy::dtype_named;
use super::{Batch, Lazy, Model};
use crate::context::Context;
use crate::device::cuda::{BatchEncoders, Encoder};
use crate::error::{AddContext, Result};
use crate::quant::Method;
use crate::steps::quantize::Live;
use crate::tensor::Tensor;

#[derive(Deserialize)]
struct Options {
    config: Value,
    method: Option<Method>,
    /// Round as slime's live converter does, where that is not as `zoo quantize` does.
    as_slime: bool,
}

/// The weights that a `quantization_config` quantizes in a model.
pub struct Quantizer {
    pub(super) live: Live,
    as_slime: bool,
}

/// The kernels for one type of weights on one GPU.
pub struct GpuEncoders(BatchEncoders);

impl GpuEncoders {
    /// `dtype` is as PyTorch calls it.
    pub fn open(ordinal: usize, dtype: &str) -> Result<Self> {
        BatchEncoders::open(ordinal, dtype_named(dtype)?).map(Self)
    }
}

impl Quantizer {
    /// `options` are JSON.
    pub fn new(model: &Model, options: &str, context: &Context) -> Result<Self> {
        let Options { config, method, as_slime } = serde_json::from_str(options)?;
        let method = method.or(as_slime.then_some(Method::Rtn));
        context.enter(|| Ok(Self { live: Live::new(&model.inner, &config, method, !as_slime)?, as_slime }))
    }

    /// The weights in sets that share a scale, and the warnings about the config.
    pub fn sets(&self) -> (Vec<Vec<&str>>, &[String]) {
        (self.live.sets(), &self.live.warnings)
    }

    fn weight(&self, name: &str) -> Result<&Tensor> {
        self.live.tensors().get(name).with_context(|| format!("the model has no tensor {name}"))
    }

    fn encoder(&self, name: &str) -> Result<Option<(Encoder, [usize; 2])>> {
        let &[rows, columns] = self.weight(name)?.shape() else { return Ok(None) };
        let encoder = match self.live.scheme(name).codec.batch_encoder([rows, columns]) {
            Some(Encoder::Fp8 { block, power_of_two: false }) if self.as_slime && block[0] > 1 => {
                Some(Encoder::Fp8ByReciprocal { block })
            }
            usual => usual,
        };
        Ok(encoder.map(|encoder| (encoder, [rows, columns])))
    }

    /// A weight's scheme and kernel, and the name, dtype and shape of each of its parts.
    /// A part has its place among the kernel's results, or else it holds the weight's shape.
    pub fn describe(&self, name: &str) -> Result<Value> {
        let packed = self.live.encode(&[(name, self.weight(name)?)])?.remove(0);
        let has_global_scale = packed.global_scale.is_some();
        let parts = self.live.store(name, packed)?;
        let place = |part: &str| match part.rsplit_once('.').map_or(part, |(_, leaf)| leaf) {
            leaf if leaf.ends_with("_shape") => None,
            leaf if has_global_scale && leaf.ends_with("_global_scale") => Some(2),
            leaf => Some(usize::from(leaf.contains("scale"))),
        };
        let describe = |(name, part): (&String, &Tensor)| {
            json!([name, part.dtype().torch_name(), part.shape(), place(name)])
        };
        let encoder = self.encoder(name)?.map(|(encoder, _)| encoder);
        Ok(json!({
            "dtype": self.weight(name)?.dtype().torch_name(),
            "scheme": self.live.scheme(name).to_string(),
            "kernel": encoder.map(|encoder| format!("{encoder:?}")),
            "takes_amaxes": encoder.is_some_and(Encoder::takes_amaxes),
            "parts": Vec::from_iter(parts.iter().map(describe)),
        }))
    }

    /// The parts of each weight of a set, from its bytes in the model's own dtype.
    pub fn encode(&self, set: Vec<(String, Vec<u8>)>) -> Result<Vec<Vec<(String, Lazy)>>> {
        let tensor = |(name, bytes): (String, Vec<u8>)| {
            let like = self.weight(&name)?;
            Ok((Tensor::from_bytes(like.dtype(), like.shape().into(), bytes)?, name))
        };
        let owned = set.into_iter().map(tensor).collect::<Result<Vec<_>>>()?;
        let set: Vec<(&str, &Tensor)> = owned.iter().map(|(tensor, name)| (name.as_str(), tensor)).collect();
        let lazy = |(name, part): (String, Tensor)| (name.clone(), Lazy::new(&name, part));
        let packed = set.iter().zip(self.live.encode(&set)?);
        packed
            .map(|((name, _), packed)| Ok(self.live.store(name, packed)?.into_iter().map(lazy).collect()))
            .collect()
    }

    /// Queues the kernel of the weight `name`, for a batch of matrices that are quantized as it is.
    ///
    /// # Safety
    /// The weights have its shape and the encoders' dtype, and each result has room for as many of the part
    /// that [`Quantizer::describe`] places there. All lie on the encoders' GPU until the kernel is done.
    pub unsafe fn launch(&self, encoders: &GpuEncoders, name: &str, batch: &Batch) -> Result<()> {
        let (encoder, shape) =
            self.encoder(name)?.with_context(|| format!("the GPU has no kernel for {name}"))?;
        // SAFETY: the encoder was chosen for this shape, and the caller vouches for the memory.
        unsafe { encoders.0.launch(encoder, shape, batch) }
    }
}
