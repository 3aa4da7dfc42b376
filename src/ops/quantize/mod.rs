//! `zoo quantize`: from a model to a quantized checkpoint, and an account of it.

mod run;
mod select;
mod serving;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;

pub use self::run::{Calibrated, Means, Quantized, quantize, scratch_folder};
use self::select::Selection;
use self::serving::TpSizes;
use super::open::Model;
use crate::checkpoint::{Checkpoint, Tensors};
use crate::device::cuda::Quantizer;
use crate::error::{Result, bail, ensure, some_of};
use crate::mapping::{Layout, Role, Side};
use crate::quant::{Encoding, Fp8, Packed, Scheme, SharedAmax, Strategy, checked_finite, with_quantization};

/// The groups that engines have kernels for, in the order of preference.
const SERVED_GROUPS: [usize; 3] = [128, 64, 32];

#[derive(Clone, Debug)]
pub struct Options {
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
pub struct Recipe {
    pub scheme: Scheme,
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
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        if let Some(quantization) = model.quantization.as_ref().filter(|_| !options.requantize) {
            bail!(
                "the source is already quantized, as {}", quantization.describe();
                "start from the unquantized model, or add --requantize to accept the errors of both roundings"
            );
        }
        let (layout, source) = (&model.mapped()?.layout, model.checkpoint.clone());
        let unknown = check_known(layout, &source.tensors)?;
        let stacked = options.scheme == Scheme::Mxfp4;
        let model_type = source.config.model_type()?;
        ensure!(
            !stacked || model.mapped()?.family.loads_mxfp4(&source.config)?,
            "--mxfp4 writes GPT-OSS's form, which nothing loads for {model_type}"; "use --int4 or --fp8"
        );
        let selection = Selection::new(
            layout,
            &source.tensors,
            options.experts_only || stacked,
            &options.ignore,
            !stacked,
        )?;
        if selection.chosen.is_empty() {
            let has_experts = selection.kinds.values().any(|kind| kind.role == Role::Expert);
            ensure!(
                has_experts || !options.experts_only,
                "nothing would be quantized: {model_type} has no routed experts";
                "--experts-only, --qat and slime's options all choose them alone; try `zoo quantize SRC DST --int4`"
            );
            bail!("nothing would be quantized: every linear layer that was chosen is ignored"; "give --ignore less");
        }
        let shapes = || selection.chosen.iter().map(|name| (name, selection.tensors[name].shape()));
        if let Some((name, _)) = shapes().find(|(_, shape)| !stacked && shape.len() == 3) {
            bail!(
                "{name}: loaders of {model_type} take these experts only stacked, and quantized only as MXFP4";
                "use --mxfp4, or quantize the rest with --ignore experts"
            );
        }

        let (mut scheme, mut notes) = (options.scheme, Vec::new());
        if let Scheme::Int4(int4) = &mut scheme {
            if options.choose_group {
                let divides = |group: &usize| {
                    shapes().all(|(_, shape)| shape.last().is_some_and(|len| len % group == 0))
                };
                int4.group = SERVED_GROUPS.into_iter().find(divides).or(SERVED_GROUPS.last().copied());
            }
            if int4.group.is_some_and(|group| !SERVED_GROUPS.contains(&group)) {
                notes.push("the Marlin kernels of vLLM and SGLang take only groups of 32, 64 and 128".into());
            }
            if int4.asymmetric
                && selection.chosen.iter().any(|name| selection.kinds[name].role == Role::Expert)
            {
                notes.push("many versions of vLLM and SGLang refuse asymmetric experts".into());
            }
        }
        shapes().try_for_each(|(name, shape)| scheme.check(name, shape))?;

        let quantized = selection.chosen.len();
        let method =
            if let Scheme::Int4(int4) = scheme { format!(" ({})", int4.method) } else { String::new() };
        let tp = TpSizes::of(&scheme, &selection, layout, &source.config)?;
        notes.splice(0..0, [format!("{quantized} weights become {scheme}{method}"), tp.describe()]);
        if !unknown.is_empty() {
            notes.push(format!("copied, as the mapping does not know them: {}", some_of(&unknown)));
        }
        if !selection.unmatched.is_empty() {
            notes.push(format!("--ignore matches no tensor with {}", selection.unmatched.join(", ")));
        }
        let report = Report {
            scheme,
            quantized,
            kept: selection.tensors.len() - quantized,
            unknown,
            tp_sizes: tp.sizes,
            tp_sizes_with_expert_parallelism: tp.with_expert_parallelism,
            notes,
        };
        Ok(Self { scheme, share_scales: options.share_scales, selection, source, report })
    }

    /// The weights to quantize, with experts one by one.
    pub fn chosen(&self) -> &BTreeSet<String> {
        &self.selection.chosen
    }

    /// The lazy quantized checkpoint. `calibrated` holds weights whose codes are known already.
    pub fn apply(
        self,
        mut calibrated: BTreeMap<String, Packed>,
        gpu: Option<Arc<Quantizer>>,
    ) -> Result<(Checkpoint, Report)> {
        let Self { scheme, selection, .. } = &self;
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
        let config = with_quantization(&self.source.config, Some(serving::describe(scheme, selection)?));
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
