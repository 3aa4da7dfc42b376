//! The options of the step that quantizes. [`resolve`] turns them into a scheme for a model.

mod resolve;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::device::DeviceChoice;
use crate::quant::{Method, Strategy};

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
    /// Leave so many layers as they are at the start of the decoder.
    #[serde(default)]
    pub keep_first: usize,
    /// The same at its end.
    #[serde(default)]
    pub keep_last: usize,
    /// What to run the model on. GPTQ and `kv_cache` need it. With it, FP8 and NVFP4 get static scales of inputs.
    #[serde(default)]
    pub calibration: Option<Calibration>,
    /// Store scales for an FP8 KV cache.
    #[serde(default)]
    pub kv_cache: bool,
    /// Store no scales of inputs: FP8's are then dynamic, and NVFP4's inputs stay in 16 bits.
    #[serde(default)]
    pub no_input_scales: bool,
    /// Accept a source that is quantized already.
    #[serde(default)]
    pub requantize: bool,
    /// `Auto` is the CPU, and for calibration a GPU if there is one.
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
    /// E2M1 in groups of 16, with E4M3 scales.
    Nvfp4 {
        /// How each group's scale is chosen.
        method: Method,
    },
    /// E2M1 in groups of 32, for the routed experts alone.
    Mxfp4,
    /// E4M3 in groups of 32.
    Mxfp8,
    /// A scale for each row, with inputs in INT8 too.
    Int8,
    /// The scheme and the choice of tensors of a quantized model.
    Like {
        /// A folder or a Hub id.
        release: PathBuf,
        /// In place of the release's, for INT4 and NVFP4.
        method: Option<Method>,
    },
}

/// The text that the model is run on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Calibration {
    /// Text, JSON, JSON Lines or CSV.
    pub file: PathBuf,
    /// The most sequences to take from it.
    pub samples: u32,
    /// The tokens in each of them.
    pub seq_len: u32,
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

/// By default, the strategy and the container are chosen for the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Fp8Options {
    /// What shares a scale. The usual choice is blocks of 128 by 128, or with scales of inputs the tensor.
    pub strategy: Option<Strategy>,
    /// Make every scale a power of two.
    pub ue8m0: bool,
    /// Per tensor: give the modules that engines fuse one scale. The default is true.
    pub share_scales: bool,
    /// The `quant_method` to write.
    pub container: Option<Fp8Container>,
}

/// The names and the config under which FP8 weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Fp8Container {
    /// As slime writes it. It has no scales by channel.
    Fp8,
    /// As llm-compressor does.
    CompressedTensors,
}

impl Default for Int4Options {
    fn default() -> Self {
        Self { method: Method::Rtn, group: Group::Auto, asymmetric: false }
    }
}

impl Default for Fp8Options {
    fn default() -> Self {
        Self { strategy: None, ue8m0: false, share_scales: true, container: None }
    }
}

impl Calibration {
    /// At most 128 sequences of 512 tokens from `file`.
    pub fn new(file: impl Into<PathBuf>) -> Self {
        Self { file: file.into(), samples: 128, seq_len: 512 }
    }
}

impl Quantize {
    /// Quantizes every weight that engines take in this format.
    pub fn new(format: NumberFormat) -> Self {
        Self {
            format,
            experts_only: false,
            ignore: Vec::new(),
            keep_first: 0,
            keep_last: 0,
            calibration: None,
            kv_cache: false,
            no_input_scales: false,
            requantize: false,
            device: DeviceChoice::Auto,
        }
    }

    /// The files, folders and Hub ids that it reads.
    pub(super) fn inputs(&mut self) -> Vec<&mut PathBuf> {
        let mut inputs = Vec::from_iter(self.calibration.as_mut().map(|text| &mut text.file));
        if let NumberFormat::Like { release, .. } = &mut self.format {
            inputs.push(release);
        }
        inputs
    }
}
