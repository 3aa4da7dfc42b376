//! From the options of quantizing to a scheme, and to the quantized model.

use std::path::Path;

use serde_json::{Value, json};

use super::{Calibration, Fp8Container, Fp8Options, Group, Int4Options, NumberFormat, Quantize};
use crate::context::{self, Task};
use crate::device::{self, DeviceChoice, Precision};
use crate::engine::{Part, scratch_folder};
use crate::error::{AddContext, Result, bail, ensure};
use crate::forward::CalibrationText;
use crate::hub::Download;
use crate::open::{self, Model, OpenOptions};
use crate::option::{
    ASYMMETRIC, CALIBRATION, CONTAINER, GPTQ, KV_CACHE, LIKE, METHOD, NO_INPUT_SCALES, PART, STRATEGY,
};
use crate::quant::{Codec, Container, Exponent, Fp8, Int4, Method, Scheme, Strategy};
use crate::steps::quantize::{Backend, Open, QuantizeOptions, Quantized, Template, quantize};
use crate::tensor::DType;

const LARGEST_BLOCK: usize = u16::MAX as usize;
const KINDS_OF_TEXT: &str = "give text, JSON or CSV";

impl Quantize {
    /// Finds what is wrong before any model is opened.
    pub(in crate::job) fn check(&self, part: Option<Part>) -> Result<()> {
        if !matches!(self.format, NumberFormat::Like { .. }) {
            self.resolve(&OpenOptions::default())?;
        }
        let Some(Calibration { file, samples, seq_len }) = &self.calibration else { return Ok(()) };
        ensure!(file.is_file(), "{CALIBRATION} {} is not a file", file.display(); "{KINDS_OF_TEXT}");
        ensure!(*samples > 0 && *seq_len > 0, "calibration needs a sequence with a token at least");
        ensure!(
            part.is_none(),
            "{CALIBRATION} goes layer by layer, and cannot be split with {PART}";
            "leave {PART} out, or use {METHOD} mse, which needs no data"
        );
        Ok(())
    }

    /// `opening` is how the source was opened.
    fn resolve(&self, opening: &OpenOptions) -> Result<QuantizeOptions> {
        let has_input_scales = self.calibration.is_some() && !self.no_input_scales;
        let (mut open, mut template) = (Open::default(), None);
        let usual = |codec: Codec| Scheme::new(codec, Container::CompressedTensors);
        let mut scheme = match &self.format {
            NumberFormat::Int4(int4) => {
                open.group = int4.group == Group::Auto;
                usual(int4.codec()?)
            }
            NumberFormat::Fp8(fp8) => {
                // What is calibrated is written as llm-compressor writes it, whatever the model.
                open.strategy = fp8.strategy.is_none() && !has_input_scales;
                open.container = fp8.container.is_none() && self.calibration.is_none();
                fp8.scheme(has_input_scales, self.calibration.is_some())?
            }
            NumberFormat::Nvfp4 { method } => usual(Codec::nvfp4(*method)),
            NumberFormat::Mxfp4 => {
                open.container = true;
                usual(Codec::Mxfp4 { exponent: Exponent::Nearest })
            }
            NumberFormat::Mxfp8 => usual(Codec::Mxfp8),
            NumberFormat::Int8 => usual(Codec::Int8),
            NumberFormat::Like { release, method } => {
                let read = self.template(release, *method, opening);
                template.insert(read.context(format!("{LIKE} {}", release.display()))?).scheme
            }
        };
        if template.is_none() {
            scheme.static_inputs = has_input_scales && scheme.takes_static_inputs();
        }
        scheme.kv_cache |= self.kv_cache;
        self.check_calibration(&scheme)?;
        Ok(QuantizeOptions {
            scheme,
            open,
            experts_only: self.experts_only || self.format == NumberFormat::Mxfp4,
            ignore: self.ignore.clone(),
            keep: [self.keep_first, self.keep_last],
            template,
            share_scales: self.shares_scales(),
            requantize: self.requantize,
        })
    }

    fn shares_scales(&self) -> bool {
        !matches!(self.format, NumberFormat::Fp8(Fp8Options { share_scales: false, .. }))
    }

    /// A release's scheme, as far as the other options change it.
    fn template(&self, release: &Path, method: Option<Method>, opening: &OpenOptions) -> Result<Template> {
        let library = opening.library.clone();
        let opening = OpenOptions { library, download: Download::Headers, ..OpenOptions::default() };
        let mut template = Template::of(&open::open(release, &opening)?)?;
        let (scheme, has_text) = (&mut template.scheme, self.calibration.is_some());
        if let Some(method) = method {
            let Some(codec) = scheme.codec.with_method(method) else {
                bail!("{scheme} has no choice of method"; "leave out {METHOD}");
            };
            if let Codec::Int4(int4) = codec {
                check_grid(int4.method, int4.asymmetric)?;
            }
            scheme.codec = codec;
        }
        scheme.static_inputs &= !self.no_input_scales;
        ensure!(
            !scheme.static_inputs || scheme.takes_static_inputs(),
            "zoo writes no static scales of inputs beside {scheme}"; "add {NO_INPUT_SCALES}"
        );
        ensure!(
            !scheme.static_inputs || has_text,
            "it has static scales of its inputs, which need {CALIBRATION}"; "{KINDS_OF_TEXT}, or add {NO_INPUT_SCALES}"
        );
        if scheme.kv_cache && !has_text {
            scheme.kv_cache = false;
            template.notes.push(format!(
                "the release has scales for its cache, which need {CALIBRATION}: this has none"
            ));
        }
        Ok(template)
    }

    /// Fails unless there is text to calibrate on just where the scheme needs it.
    fn check_calibration(&self, scheme: &Scheme) -> Result<()> {
        let is_gptq = scheme.codec.method() == Some(Method::Gptq);
        if self.calibration.is_none() {
            ensure!(!is_gptq, "{GPTQ} needs {CALIBRATION}"; "{KINDS_OF_TEXT}, or use {METHOD} mse, which needs no data");
            ensure!(!scheme.kv_cache, "{KV_CACHE} needs {CALIBRATION}"; "{KINDS_OF_TEXT}");
        } else if !is_gptq && !scheme.has_static_scales() {
            ensure!(
                scheme.codec.method().is_none(),
                "{CALIBRATION} would have no effect on {scheme}"; "add {GPTQ} or {KV_CACHE}, which learn from it, or leave it out"
            );
            ensure!(
                !matches!(scheme.codec, Codec::Fp8(_)) || scheme.takes_static_inputs() || self.no_input_scales,
                "engines take no static scales of inputs beside {scheme}";
                "use {STRATEGY} tensor or channel, or leave out {CALIBRATION}"
            );
            bail!("{CALIBRATION} would have no effect on {scheme}"; "add {KV_CACHE}, which learns from it, or leave it out");
        }
        Ok(())
    }

    /// Calibration runs the model now, with scratch files near `folder`, unless it is a dry run.
    pub(in crate::job) fn apply(
        &self,
        model: &Model,
        opening: &OpenOptions,
        folder: &Path,
        dry_run: bool,
    ) -> Result<Quantized> {
        let options = self.resolve(opening)?;
        let quantize = |backend: Backend| quantize(model, &options, backend);
        let Some(Calibration { file, samples, seq_len }) = &self.calibration else {
            return quantize(if self.device == DeviceChoice::Cuda { Backend::Gpu } else { Backend::Cpu });
        };
        let device = device::open(self.device, Precision::F32)?;
        if dry_run && !options.scheme.has_static_scales() {
            return quantize(Backend::Cpu);
        }
        let text = CalibrationText {
            file: file.clone(),
            samples: if dry_run { 0 } else { *samples as usize },
            seq_len: *seq_len as usize,
            scratch: if dry_run { std::env::temp_dir() } else { scratch_folder(folder)? },
        };
        context::during(Task::Calibrating, |progress| {
            quantize(Backend::Calibration { text, device: device.as_ref(), progress })
        })
    }

    /// What decides the bytes beside the plan, which shows the chosen weights. `scheme` is as it came out
    /// for the model, so a group that was given equals one that was chosen.
    pub(in crate::job) fn identity(&self, scheme: Scheme) -> Value {
        // Only calibrated bytes depend on the device.
        let calibration = self.calibration.as_ref().map(|text| (text.samples, text.seq_len, self.device));
        json!([scheme, self.shares_scales(), calibration])
    }
}

impl Int4Options {
    fn codec(&self) -> Result<Codec> {
        let Self { method, group, asymmetric } = *self;
        check_grid(method, asymmetric)?;
        let group = match group {
            Group::Columns(0) => bail!("a group cannot have 0 columns"),
            // The smallest stands until the model's shapes choose.
            Group::Auto => Some(32),
            Group::Columns(columns) => Some(columns),
            Group::WholeRow => None,
        };
        Ok(Codec::Int4(Int4 { group, method, asymmetric }))
    }
}

fn check_grid(method: Method, asymmetric: bool) -> Result<()> {
    ensure!(
        !asymmetric || method != Method::Rtn,
        "{ASYMMETRIC} does not go with rtn, whose grid is symmetric"; "use {METHOD} minmax, mse or gptq"
    );
    Ok(())
}

impl Fp8Options {
    fn scheme(&self, has_input_scales: bool, is_calibrated: bool) -> Result<Scheme> {
        let usual = if has_input_scales { Strategy::Tensor } else { Strategy::Block([128, 128]) };
        let strategy = self.strategy.unwrap_or(usual);
        if let Strategy::Block(sides) = strategy {
            let fits = |side: &usize| (1..=LARGEST_BLOCK).contains(side);
            ensure!(
                sides.iter().all(fits),
                "a block's sides must be from 1 to {LARGEST_BLOCK}, not {sides:?}"
            );
        }
        let container = match (self.container, strategy) {
            (Some(Fp8Container::Fp8), Strategy::Channel) => {
                bail!("the container fp8 has no scales by channel"; "leave out {CONTAINER}")
            }
            (Some(Fp8Container::Fp8), _) => Container::Fp8,
            (None, Strategy::Block(_) | Strategy::Tensor) if !is_calibrated => Container::Fp8,
            _ => Container::CompressedTensors,
        };
        let fp8 = Fp8 { strategy, power_of_two: self.ue8m0, scale_dtype: DType::F32 };
        Ok(Scheme::new(Codec::Fp8(fp8), container))
    }
}
