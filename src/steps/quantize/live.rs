//! Quantizing for a running engine, whose `quantization_config` is given and whose weights come one by one.

use std::sync::Arc;

use serde_json::Value;

use super::select::Selection;
use super::{Open, QuantizeOptions, Template, loaders};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::error::{AddContext, Result, ensure};
use crate::open::Model;
use crate::quant::{
    Asked, Codec, Container, Declaration, Encoding, Loaders, Method, Packed, Scheme, SharedAmax,
    with_quantization,
};
use crate::tensor::Tensor;

const SUBJECT: &str = "quantization_config";

/// Which of a model's weights an engine has quantized, and how.
pub struct Live {
    selection: Selection,
    template: Template,
    shares_scales: bool,
    pub warnings: Vec<String>,
}

impl Live {
    /// If `block` is the model's own, its tensors show more than that says, and are followed.
    pub fn new(model: &Model, block: &Value, method: Option<Method>, shares_scales: bool) -> Result<Self> {
        let (mapped, Checkpoint { tensors, config, .. }) = (model.mapped()?, &model.checkpoint);
        let loaders = Loaders::new(Some(&mapped.family), config)?;
        let asked = Asked::of(block).context(SUBJECT)?;
        let declaring =
            Checkpoint { config: with_quantization(config, Some(block.clone())), ..model.checkpoint.clone() };
        let warnings = Declaration::of(&declaring)?.warnings;
        let mut template = match &model.quantization {
            Some(own) if own.config == *block => Template::of(model).context(SUBJECT)?,
            _ => Template::of_config(&asked, &mapped.layout, &loaders),
        };
        // Scales of inputs are no weights, and the engine keeps its own.
        let codec = template.scheme.codec;
        let is_asymmetric = matches!(codec, Codec::Int4(int4) if int4.asymmetric);
        let method =
            method.map(|method| if is_asymmetric && method == Method::Rtn { Method::Minmax } else { method });
        let codec = method.and_then(|method| codec.with_method(method)).unwrap_or(codec);
        let scheme = Scheme::new(codec, asked.scheme.container);
        template.scheme = scheme;
        let options = QuantizeOptions {
            scheme,
            open: Open::default(),
            experts_only: false,
            ignore: Vec::new(),
            keep: [0, 0],
            template: Some(template.clone()),
            share_scales: shares_scales,
            requantize: true,
        };
        let selection =
            Selection::new(&mapped.layout, loaders, tensors, &scheme, &options).context(SUBJECT)?;
        let this =
            Self { selection, template, shares_scales: shares_scales && codec.has_tensor_scale(), warnings };
        this.selection.shapes().try_for_each(|(name, shape)| this.scheme(name).check(name, shape))?;
        let has_experts = this.selection.chosen.iter().any(|name| this.selection.is_expert(name));
        ensure!(
            !(has_experts && scheme.container == Container::Fp8 && mapped.family.loads_stacked_fp8(config)?),
            "engines take this family's FP8 experts only as stacks, which zoo makes only in files";
            "send a delta, or use compressed-tensors"
        );
        Ok(this)
    }

    /// The model's tensors in the forms that are quantized, or sent as they are.
    pub fn tensors(&self) -> &Tensors {
        &self.selection.tensors
    }

    /// The weights to quantize, in sets that share a scale.
    pub fn sets(&self) -> Vec<Vec<&str>> {
        match self.shares_scales {
            true => self.selection.fused_sets(),
            false => self.selection.chosen.iter().map(|name| vec![name.as_str()]).collect(),
        }
    }

    pub fn scheme(&self, name: &str) -> Scheme {
        self.template.experts.filter(|_| self.selection.is_expert(name)).unwrap_or(self.template.scheme)
    }

    /// The lazy codes and scales of each weight of a set.
    pub fn encode(&self, set: &[(&str, &Tensor)]) -> Result<Vec<Packed>> {
        let shared = self.shares_scales.then(|| SharedAmax::new(set.iter().copied())).transpose()?;
        let encoding = Encoding { shared: shared.map(Arc::new), ..Encoding::default() };
        set.iter().map(|(name, weight)| self.scheme(name).encode(name, weight, &encoding)).collect()
    }

    /// Those as an engine takes them.
    pub fn store(&self, name: &str, packed: Packed) -> Result<Tensors> {
        let scheme = self.scheme(name);
        let parts = scheme.store(name, self.tensors()[name].shape(), packed)?;
        loaders::as_loaded(parts, name, &scheme, self.shares_scales, &self.selection.loaders)
    }
}
