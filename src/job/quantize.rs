//! The options of the step that quantizes.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::context::{self, Task};
use crate::device::{self, DeviceChoice, Precision};
use crate::engine::Part;
use crate::error::{Result, bail, ensure};
use crate::forward::Calibration;
use crate::open::Model;
use crate::option::{ASYMMETRIC, CALIBRATION, GPTQ, METHOD, PART};
use crate::quant::{Fp8, Int4, Method, Scheme, Strategy};
use crate::steps::quantize::{Backend, QuantizeOptions, Quantized, quantize, scratch_folder};
use crate::tensor::DType;

const LARGEST_BLOCK: usize = u16::MAX as usize;

/// Which weights to quantize, and into what.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Quantize {
    /// What the weights become.
    pub format: NumberFormat,
    /// Quantize the routed experts alone.
    #[serde(default)]
    pub experts_only: bool,
    /// Leave these as they are: whole parts of names (`o_proj`, `layers.0`), or `re:PATTERN`.
    #[serde(default)]
    pub ignore: Vec<String>,
    /// Accept a source that is quantized already.
    #[serde(default)]
    pub requantize: bool,
    /// `Auto` is the CPU, and for GPTQ a GPU if there is one.
    #[serde(default)]
    pub device: DeviceChoice,
}

/// What quantized weights are stored as.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NumberFormat {
    /// compressed-tensors' `pack-quantized`.
    Int4(Int4Options),
    /// E4M3.
    Fp8(Fp8Options),
    /// MXFP4, for stacked experts.
    Mxfp4,
}

/// The default is round-to-nearest on a symmetric grid.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Int4Options {
    /// How each group's grid is chosen.
    pub method: Method,
    /// The columns that share a scale.
    pub group: Group,
    /// Give each group a zero point.
    pub asymmetric: bool,
    /// Text, JSON, JSON Lines or CSV, which GPTQ needs.
    pub calibration: Option<PathBuf>,
    /// The most sequences to calibrate on. The default is 128.
    pub samples: u32,
    /// The tokens in each of them. The default is 512.
    pub seq_len: u32,
}

/// The columns of a row that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Group {
    /// The largest of 128, 64 and 32 that fits every weight.
    Auto,
    /// This many.
    Columns(usize),
    /// All of them.
    WholeRow,
}

/// The default is blocks of 128 by 128.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Fp8Options {
    /// What shares a scale.
    pub strategy: Strategy,
    /// Make every scale a power of two.
    pub ue8m0: bool,
    /// Per tensor: give the modules that engines fuse one scale. The default is true.
    pub share_scales: bool,
}

impl Default for Int4Options {
    fn default() -> Self {
        Self {
            method: Method::Rtn,
            group: Group::Auto,
            asymmetric: false,
            calibration: None,
            samples: 128,
            seq_len: 512,
        }
    }
}

impl Default for Fp8Options {
    fn default() -> Self {
        Self { strategy: Strategy::Block([128, 128]), ue8m0: false, share_scales: true }
    }
}

impl Int4Options {
    fn check(&self, part: Option<Part>) -> Result<()> {
        ensure!(self.group != Group::Columns(0), "a group cannot have 0 columns");
        ensure!(
            !self.asymmetric || self.method != Method::Rtn,
            "{ASYMMETRIC} does not go with rtn, whose grid is symmetric"; "use {METHOD} minmax, mse or gptq"
        );
        let file = match (self.method, &self.calibration) {
            (Method::Gptq, Some(file)) => file,
            (Method::Gptq, None) => {
                bail!("{GPTQ} needs {CALIBRATION}"; "give text, JSON or CSV, or use {METHOD} mse, which needs no data")
            }
            (_, Some(_)) => bail!("{CALIBRATION} belongs to {GPTQ}"; "add that, or leave it out"),
            (_, None) => return Ok(()),
        };
        ensure!(file.is_file(), "{CALIBRATION} {} is not a file", file.display(); "give text, JSON or CSV");
        ensure!(self.samples > 0 && self.seq_len > 0, "calibration needs a sequence with a token at least");
        ensure!(
            part.is_none(),
            "{GPTQ} goes layer by layer, and cannot be split with {PART}"; "leave {PART} out, or use {METHOD} mse"
        );
        Ok(())
    }
}

impl Quantize {
    /// Quantizes every weight that engines take in this format.
    pub fn new(format: NumberFormat) -> Self {
        Self {
            format,
            experts_only: false,
            ignore: Vec::new(),
            requantize: false,
            device: DeviceChoice::Auto,
        }
    }

    pub(super) fn calibration(&mut self) -> Option<&mut PathBuf> {
        let NumberFormat::Int4(int4) = &mut self.format else { return None };
        int4.calibration.as_mut()
    }

    pub(super) fn check(&self, part: Option<Part>) -> Result<()> {
        match &self.format {
            NumberFormat::Int4(int4) => int4.check(part),
            NumberFormat::Fp8(Fp8Options { strategy: Strategy::Block(sides), .. }) => {
                let fits = |side: &usize| (1..=LARGEST_BLOCK).contains(side);
                ensure!(
                    sides.iter().all(fits),
                    "a block's sides must be from 1 to {LARGEST_BLOCK}, not {sides:?}"
                );
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn options(&self) -> QuantizeOptions {
        let (scheme, choose_group, share_scales) = match self.format {
            NumberFormat::Int4(Int4Options { method, group, asymmetric, .. }) => {
                let columns = match group {
                    // The smallest stands until the model's shapes choose.
                    Group::Auto => Some(32),
                    Group::Columns(columns) => Some(columns),
                    Group::WholeRow => None,
                };
                (Scheme::Int4(Int4 { group: columns, method, asymmetric }), group == Group::Auto, true)
            }
            NumberFormat::Fp8(Fp8Options { strategy, ue8m0, share_scales }) => (
                Scheme::Fp8(Fp8 { strategy, power_of_two: ue8m0, scale_dtype: DType::F32 }),
                false,
                share_scales,
            ),
            NumberFormat::Mxfp4 => (Scheme::Mxfp4, false, true),
        };
        let Self { experts_only, requantize, .. } = *self;
        QuantizeOptions {
            scheme,
            choose_group,
            experts_only,
            ignore: self.ignore.clone(),
            share_scales,
            requantize,
        }
    }

    /// GPTQ runs the model now, with scratch files near `folder`, unless it is a dry run.
    pub(super) fn apply(&self, model: &Model, folder: &Path, dry_run: bool) -> Result<Quantized> {
        let quantize = |backend: Backend| quantize(model, &self.options(), backend);
        let NumberFormat::Int4(Int4Options { calibration: Some(file), samples, seq_len, .. }) = &self.format
        else {
            return quantize(if self.device == DeviceChoice::Cuda { Backend::Gpu } else { Backend::Cpu });
        };
        let device = device::open(self.device, Precision::F32)?;
        if dry_run {
            return quantize(Backend::Cpu);
        }
        let (samples, seq_len) = (*samples as usize, *seq_len as usize);
        let text = Calibration { file: file.clone(), samples, seq_len, scratch: scratch_folder(folder)? };
        context::during(Task::Calibrating, |progress| {
            quantize(Backend::Calibration { text, device: device.as_ref(), progress })
        })
    }

    /// Makes equal what gives equal output, such as `Group::Auto` and the 128 columns in the model's `scheme`.
    pub(super) fn normalize(&mut self, scheme: Scheme) {
        // The plan shows which weights were chosen.
        self.ignore.clear();
        self.experts_only = false;
        self.requantize = true;
        // Only GPTQ's bytes depend on the device.
        if self.calibration().is_none() {
            self.device = DeviceChoice::Auto;
        }
        if let (NumberFormat::Int4(options), Scheme::Int4(int4)) = (&mut self.format, scheme) {
            options.group = int4.group.map_or(Group::WholeRow, Group::Columns);
        }
    }
}
