//! `zoo quantize`: from a model to a quantized checkpoint, and an account of it.
//!
//! The [`Selection`] is the tensors to quantize. A [`Recipe`] checks it against the scheme, and a
//! [`Backend`] finds the codes.

mod conditions;
mod limits;
mod live;
mod loaders;
mod run;
mod select;
mod stacks;
mod template;
mod tp_sizes;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use self::conditions::Output;
use self::limits::{Limit, Rules};
pub use self::live::Live;
pub use self::run::{Backend, Calibrated, Quantized, quantize};
use self::select::Selection;
pub use self::template::Template;
use self::tp_sizes::TpSizes;
use crate::calibrate::Outcome;
use crate::checkpoint::{Checkpoint, Tensors};
use crate::device::cuda::Quantizer;
use crate::error::{AddContext, Result, bail, ensure, some_of};
use crate::mapping::{Layout, Role, Side};
use crate::open::Model;
use crate::option::{IGNORE, NOT_ONLY_EXPERTS, REQUANTIZE};
use crate::quant::{
    Container, Encoding, Loaders, Scheme, SharedAmax, checked_finite, with_inputs, with_quantization,
};

#[derive(Clone, Debug)]
pub struct QuantizeOptions {
    pub scheme: Scheme,
    pub open: Open,
    pub experts_only: bool,
    pub ignore: Vec<String>,
    /// How many layers stay plain at the decoder's start, and at its end.
    pub keep: [usize; 2],
    /// The release whose choice of tensors is followed.
    pub template: Option<Template>,
    /// Whether modules that engines fuse get one per-tensor scale.
    pub share_scales: bool,
    pub requantize: bool,
}

/// The parts of a scheme that the user left to be chosen for the model.
#[derive(Clone, Copy, Debug, Default)]
pub struct Open {
    /// INT4's.
    pub group: bool,
    /// FP8's.
    pub strategy: bool,
    /// FP8's or MXFP4's.
    pub container: bool,
}

/// What is quantized and how, checked before any weight is read.
struct Recipe {
    selection: Selection,
    /// The scheme of the routed experts, if that is not the report's.
    experts: Option<Scheme>,
    /// One for each chosen weight.
    encodings: BTreeMap<String, Encoding>,
    /// The `quantization_config`.
    block: Value,
    /// The experts that are written stacked, if they all come out in FP8 blocks.
    stacks: Vec<(String, Vec<String>)>,
    source: Checkpoint,
    report: Report,
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub scheme: Scheme,
    /// Weights, counting experts one by one where they are written so.
    pub quantized: usize,
    pub kept: usize,
    /// Tensors that the mapping does not know, which are copied.
    pub unknown: Vec<String>,
    pub tp_sizes: Vec<usize>,
    pub tp_sizes_with_expert_parallelism: Option<Vec<usize>>,
    /// What engines need to load it, or why they cannot.
    pub serving: Vec<Limit>,
    #[serde(skip)]
    pub notes: Vec<String>,
}

impl Recipe {
    fn new(model: &Model, options: &QuantizeOptions) -> Result<Self> {
        let quantization = model.quantization.as_ref().filter(|it| !it.weights.is_empty());
        if let Some(quantization) = quantization.filter(|_| !options.requantize) {
            bail!(
                "the source is already quantized, as {}", quantization.describe();
                "start from the unquantized model, or add {REQUANTIZE} to accept the errors of both roundings"
            );
        }
        let (mapped, source) = (model.mapped()?, model.checkpoint.clone());
        let unknown = check_known(&mapped.layout, &source.tensors)?;
        let loaders = Loaders::new(Some(&mapped.family), &source.config)?;
        let mut scheme = options.scheme;
        if options.open.container && mapped.family.loads_mxfp4(&source.config)? {
            scheme = scheme.for_stacked_experts();
        }
        let mut selection = Selection::new(&mapped.layout, loaders, &source.tensors, &scheme, options)?;
        let rules = Rules::new(&mapped.family, &source.config)?;
        let scheme = loaders::choose(scheme, options, &rules, &mut selection)?;
        let caveats = loaders::check(&scheme, &selection, &mapped.family, &source.config)?;
        check_not_empty(&selection, options, source.config.model_type()?)?;
        let experts = options.template.as_ref().and_then(|template| template.experts);
        selection.shapes().try_for_each(|(name, shape)| {
            experts.filter(|_| selection.is_expert(name)).unwrap_or(scheme).check(name, shape)
        })?;

        let quantized = selection.chosen.len();
        let method = scheme.codec.method().map(|method| format!(" ({method})")).unwrap_or_default();
        let tp = TpSizes::of(&scheme, &selection, &mapped.layout, &source.config)?;
        let mut notes = vec![format!("{quantized} weights become {scheme}{method}"), tp.describe()];
        let (mut block, clashes) = loaders::config_block(&scheme, &selection)?;
        let serving = rules.limits(Output::new(&scheme, &selection, options.share_scales), &clashes);
        notes.extend(serving.iter().map(Limit::to_string));
        if source.config.is_diffusers() {
            notes.push(loaders::check_only_loader(&scheme, &serving)?);
        }
        notes.extend(caveats);
        if !unknown.is_empty() {
            notes.push(format!("copied, as the mapping does not know them: {}", some_of(&unknown)));
        }
        notes.extend(selection.notes.iter().cloned());
        if model.quantization.as_ref().is_some_and(|it| !it.extras.is_empty()) {
            notes.push("the source's scales of inputs and caches are left out".into());
        }
        if let Some(template) = &options.template {
            notes.extend(template.notes.iter().cloned());
            if let Some(inputs) = template.inputs.clone() {
                block = with_inputs(block, inputs);
            }
        }
        let report = Report {
            scheme,
            quantized,
            kept: selection.tensors.len() - quantized,
            unknown,
            tp_sizes: tp.sizes,
            tp_sizes_with_expert_parallelism: tp.with_expert_parallelism,
            serving,
            notes,
        };
        let encodings = encodings(&selection, options.share_scales && scheme.codec.has_tensor_scale())?;
        let is_stacked = mapped.family.loads_stacked_fp8(&source.config)?;
        let stacks = if is_stacked { stacks::stacks(&mapped.layout) } else { Vec::new() };
        Ok(Self { selection, experts, encodings, block, stacks, source, report })
    }

    /// The lazy quantized checkpoint, with the codes and scales that calibration has `learned`.
    fn apply(self, mut learned: Outcome, gpu: Option<Arc<Quantizer>>) -> Result<(Checkpoint, Report)> {
        let (scheme, selection) = (&self.report.scheme, &self.selection);
        let mut tensors = Tensors::new();
        for (name, tensor) in selection.tensors.iter().filter(|(name, _)| !selection.chosen.contains(*name)) {
            // An unknown tensor may be a mask, with infinities on purpose.
            let is_known = selection.kinds.contains_key(name);
            tensors
                .insert(name.clone(), if is_known { checked_finite(name, tensor) } else { tensor.clone() });
        }
        for (name, encoding) in self.encodings {
            let weight = &selection.tensors[&name];
            let scheme = self.experts.as_ref().filter(|_| selection.is_expert(&name)).unwrap_or(scheme);
            let is_shared = encoding.shared.is_some();
            let packed = match learned.weights.remove(&name) {
                Some(packed) => packed,
                None => scheme.encode(&name, weight, &Encoding { gpu: gpu.clone(), ..encoding })?,
            };
            let mut parts = scheme.store(&name, weight.shape(), packed)?;
            if scheme.static_inputs {
                let unreached =
                    || format!("{name}: the forward pass does not use it, so its inputs have no scale");
                let range = learned.ranges.inputs.get(&name).with_context(unreached);
                let range = range.map_err(|error| error.hint(format!("leave it out with {IGNORE}")))?;
                parts.extend([scheme.input_scale(&name, *range)?]);
            }
            tensors.extend(loaders::as_loaded(parts, &name, scheme, is_shared, &selection.loaders)?);
        }
        stacks::join(&mut tensors, &self.stacks)?;
        for (attention, ranges) in learned.ranges.caches {
            tensors.extend(scheme.cache_scales(&attention, ranges)?);
        }
        let mut config = with_quantization(&self.source.config, Some(self.block));
        if let Some(key) =
            selection.loaders.expert_dtype_key.clone().filter(|_| scheme.container == Container::Fp8)
        {
            let stated = if self.experts.is_some() { "fp4" } else { "fp8" };
            config = config.edit(|json| json.extend([(key, stated.into())]));
        }
        Ok((Checkpoint { tensors, config, ..self.source }, self.report))
    }
}

/// With `shares`, the weights that engines fuse get one tensor-wide scale.
fn encodings(selection: &Selection, shares: bool) -> Result<BTreeMap<String, Encoding>> {
    let mut encodings = BTreeMap::new();
    for set in selection.fused_sets() {
        let weights = set.iter().map(|&name| (name, &selection.tensors[name]));
        let shared = shares.then(|| SharedAmax::new(weights)).transpose()?.map(Arc::new);
        let encoding = Encoding { shared, ..Encoding::default() };
        encodings.extend(set.into_iter().map(|name| (name.to_owned(), encoding.clone())));
    }
    Ok(encodings)
}

/// Checks that the tensors which the mapping knows are the whole model, and lists the others.
fn check_known(layout: &Layout, tensors: &Tensors) -> Result<Vec<String>> {
    let (kinds, mut known) = (layout.kinds_in(tensors), tensors.clone());
    let unknown = known.take_if(|name| !kinds.contains_key(name) && layout.ignores(name).is_none());
    layout.check(Side::Hf, &known)?;
    Ok(unknown.into_keys().collect())
}

fn check_not_empty(selection: &Selection, options: &QuantizeOptions, model_type: &str) -> Result<()> {
    let has_experts = selection.kinds.values().any(|kind| kind.role == Role::Expert);
    ensure!(
        has_experts || !options.experts_only,
        "nothing would be quantized: {model_type} has no routed experts";
        "{NOT_ONLY_EXPERTS}"
    );
    ensure!(
        !selection.chosen.is_empty(),
        "nothing would be quantized: every linear layer that was chosen is ignored or kept";
        "make {IGNORE} match fewer tensors, or keep fewer layers"
    );
    Ok(())
}
