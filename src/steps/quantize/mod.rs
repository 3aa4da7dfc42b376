//! `zoo quantize`: from a model to a quantized checkpoint, and an account of it.
//!
//! The [`Selection`] is the tensors to quantize. A [`Recipe`] checks it against the scheme, and a
//! [`Backend`] finds the codes.

mod loaders;
mod run;
mod select;
mod tp_sizes;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use self::loaders::SERVED_GROUPS;
pub use self::run::{Backend, Calibrated, Quantized, quantize, scratch_folder};
use self::select::Selection;
use self::tp_sizes::TpSizes;
use crate::checkpoint::{Checkpoint, Tensors};
use crate::device::cuda::Quantizer;
use crate::error::{Result, bail, ensure, some_of};
use crate::mapping::{Layout, Role, Side};
use crate::open::Model;
use crate::option::{IGNORE, NOT_ONLY_EXPERTS, REQUANTIZE};
use crate::quant::{
    Encoding, Fp8, Loaders, Packed, Scheme, SharedAmax, Strategy, checked_finite, with_quantization,
};

#[derive(Clone, Debug)]
pub struct QuantizeOptions {
    pub scheme: Scheme,
    /// Whether an INT4 scheme's group is still to be chosen.
    pub choose_group: bool,
    pub experts_only: bool,
    pub ignore: Vec<String>,
    /// Whether modules that engines fuse get one per-tensor scale.
    pub share_scales: bool,
    pub requantize: bool,
}

/// What is quantized and how, checked before any weight is read.
struct Recipe {
    share_scales: bool,
    selection: Selection,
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
    #[serde(skip)]
    pub notes: Vec<String>,
}

impl Recipe {
    fn new(model: &Model, options: &QuantizeOptions) -> Result<Self> {
        if let Some(quantization) = model.quantization.as_ref().filter(|_| !options.requantize) {
            bail!(
                "the source is already quantized, as {}", quantization.describe();
                "start from the unquantized model, or add {REQUANTIZE} to accept the errors of both roundings"
            );
        }
        let (mapped, source) = (model.mapped()?, model.checkpoint.clone());
        let unknown = check_known(&mapped.layout, &source.tensors)?;
        let loaders = Loaders::new(Some(&mapped.family), &source.config)?;
        let selection = Selection::new(&mapped.layout, loaders, &source.tensors, options)?;
        let mut scheme = options.scheme;
        if let Scheme::Int4(int4) = &mut scheme
            && options.choose_group
        {
            int4.group = Some(largest_group(&selection));
        }
        let caveats = loaders::check(&scheme, &selection, &mapped.family, &source.config)?;
        check_not_empty(&selection, options, source.config.model_type()?)?;
        selection.shapes().try_for_each(|(name, shape)| scheme.check(name, shape))?;

        let quantized = selection.chosen.len();
        let method =
            if let Scheme::Int4(int4) = scheme { format!(" ({})", int4.method) } else { String::new() };
        let tp = TpSizes::of(&scheme, &selection, &mapped.layout, &source.config)?;
        let mut notes = vec![format!("{quantized} weights become {scheme}{method}"), tp.describe()];
        notes.extend(caveats);
        if !unknown.is_empty() {
            notes.push(format!("copied, as the mapping does not know them: {}", some_of(&unknown)));
        }
        notes.extend(selection.unmatched.iter().map(|entry| format!("{IGNORE} {entry} matches no tensor")));
        let report = Report {
            scheme,
            quantized,
            kept: selection.tensors.len() - quantized,
            unknown,
            tp_sizes: tp.sizes,
            tp_sizes_with_expert_parallelism: tp.with_expert_parallelism,
            notes,
        };
        Ok(Self { share_scales: options.share_scales, selection, source, report })
    }

    /// The lazy quantized checkpoint. `calibrated` holds weights whose codes are known already.
    fn apply(
        self,
        mut calibrated: BTreeMap<String, Packed>,
        gpu: Option<Arc<Quantizer>>,
    ) -> Result<(Checkpoint, Report)> {
        let (scheme, selection) = (&self.report.scheme, &self.selection);
        let mut tensors = Tensors::new();
        for (name, tensor) in selection.tensors.iter().filter(|(name, _)| !selection.chosen.contains(*name)) {
            // An unknown tensor may be a mask, with infinities on purpose.
            let is_known = selection.kinds.contains_key(name);
            tensors
                .insert(name.clone(), if is_known { checked_finite(name, tensor) } else { tensor.clone() });
        }
        let shares =
            self.share_scales && matches!(scheme, Scheme::Fp8(Fp8 { strategy: Strategy::Tensor, .. }));
        for set in selection.fused_sets() {
            let weights = set.iter().map(|&name| (name, &selection.tensors[name]));
            let shared = shares.then(|| SharedAmax::new(weights.clone())).transpose()?.map(Arc::new);
            for (name, weight) in weights {
                let encoding = Encoding { shared: shared.clone(), gpu: gpu.clone() };
                let packed = match calibrated.remove(name) {
                    Some(packed) => packed,
                    None => scheme.encode_with(name, weight, &encoding)?,
                };
                tensors.extend(scheme.store(name, weight.shape(), packed)?);
            }
        }
        let config = with_quantization(&self.source.config, Some(loaders::config_block(scheme, selection)?));
        Ok((Checkpoint { tensors, config, ..self.source }, self.report))
    }
}

/// Checks that the tensors which the mapping knows are the whole model, and lists the others.
fn check_known(layout: &Layout, tensors: &Tensors) -> Result<Vec<String>> {
    let (kinds, mut known) = (layout.kinds(), tensors.clone());
    let unknown = known.extract_if(.., |name, _| !kinds.contains_key(name) && layout.ignores(name).is_none());
    let unknown = unknown.map(|(name, _)| name).collect();
    layout.check(Side::Hf, &known)?;
    Ok(unknown)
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
        "nothing would be quantized: every linear layer that was chosen is ignored";
        "make {IGNORE} match fewer tensors"
    );
    Ok(())
}

/// The largest served group that divides every chosen matrix, or else the smallest, which then fails.
fn largest_group(selection: &Selection) -> usize {
    let divides =
        |group: &usize| selection.shapes().all(|(_, shape)| shape.last().is_some_and(|len| len % group == 0));
    let [.., smallest] = SERVED_GROUPS;
    SERVED_GROUPS.into_iter().find(divides).unwrap_or(smallest)
}
