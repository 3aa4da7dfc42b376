//! The options that ask for quantization, for `quantize` and the conversions to Hugging Face.

use std::path::PathBuf;

use super::calibration::CalibrationArgs;
use super::fp8::Fp8Args;
use super::int4::Int4Args;
use crate::cli::values::{self, first_given, one_of};
use crate::error::{Result, bail};
use crate::job::{DeviceChoice, Method, NumberFormat, Quantize, Step};

pub(super) const SLIME: &str = "slime's spellings (for INT4 they mean routed experts only, in groups of 32)";

pub(super) const ADD_A_FORMAT: &str = "add --int4, --fp8, --nvfp4, --mxfp4, --mxfp8, --int8 or --like MODEL";
const OTHER_THAN_INT4: [&str; 6] = ["fp8", "nvfp4", "mxfp4", "mxfp8", "int8", "like"];
const METHODS: [(&str, Method); 4] =
    [("rtn", Method::Rtn), ("minmax", Method::Minmax), ("mse", Method::Mse), ("gptq", Method::Gptq)];

#[derive(clap::Args)]
#[command(next_help_heading = "Quantizing", group = clap::ArgGroup::new("number_format"))]
pub struct QuantArgs {
    /// INT4 weights, as compressed-tensors' pack-quantized
    #[arg(long, group = "number_format")]
    int4: bool,
    /// FP8 E4M3 weights
    #[arg(long, group = "number_format")]
    fp8: bool,
    /// NVFP4 weights, and with --calibration NVFP4 inputs too
    #[arg(long, group = "number_format")]
    nvfp4: bool,
    /// MXFP4 for the routed experts
    #[arg(long, group = "number_format")]
    mxfp4: bool,
    /// MXFP8 weights and inputs
    #[arg(long, group = "number_format")]
    mxfp8: bool,
    /// INT8 weights and inputs (W8A8)
    #[arg(long, group = "number_format")]
    int8: bool,
    /// The scheme and the choice of tensors of this quantized release: a folder or a Hub id
    #[arg(long, value_name = "MODEL", group = "number_format")]
    like: Option<PathBuf>,
    /// For a model from slime's INT4 training: rtn on the routed experts. Needs --group-size
    #[arg(long, conflicts_with_all = OTHER_THAN_INT4, conflicts_with = "asymmetric")]
    qat: bool,
    /// How each group of INT4 or NVFP4 gets its grid: as slime does (rtn), as compressed-tensors does
    /// (minmax), by a search without data (mse), or by running the model on --calibration (gptq)
    /// [default: rtn; for NVFP4 minmax]
    #[arg(long, value_parser = one_of(METHODS))]
    method: Option<Method>,
    /// Quantize the routed experts alone
    #[arg(long)]
    experts_only: bool,
    /// Leave these unquantized: whole parts of names (o_proj, layers.0), or re:PATTERN
    #[arg(long, value_name = "NAME", num_args = 1..)]
    ignore: Vec<String>,
    /// Leave the first N layers unquantized
    #[arg(long, value_name = "N")]
    keep_first: Option<usize>,
    /// Leave the last N layers unquantized
    #[arg(long, value_name = "N")]
    keep_last: Option<usize>,
    /// Accept a source that is quantized already
    #[arg(long)]
    requantize: bool,
    /// Where to compute; auto is the CPU, and for --calibration a GPU if there is one [default: auto]
    #[arg(long, value_parser = values::device())]
    device: Option<DeviceChoice>,
    #[command(flatten)]
    for_int4: Int4Args,
    #[command(flatten)]
    for_fp8: Fp8Args,
    #[command(flatten)]
    calibration: CalibrationArgs,
    /// As --ignore, in place of the choice of experts alone
    #[arg(long, value_name = "NAME", num_args = 0.., help_heading = SLIME)]
    ignore_rules: Option<Vec<String>>,
    /// Symmetric INT4, which zoo writes without this too
    #[arg(long, conflicts_with = "asymmetric", help_heading = SLIME)]
    is_symmetric: bool,
}

impl QuantArgs {
    /// The step, if one is asked for, and a note on it. `slime_paths` is whether SRC or DST has the
    /// spelling of slime's quantizers.
    pub fn step(&self, slime_paths: bool) -> Result<Option<(Step, Option<String>)>> {
        let from_slime = slime_paths || self.ignore_rules.is_some() || self.is_symmetric;
        let Some(format) = self.format(from_slime)? else { return Ok(None) };
        let slime_int4 = from_slime && matches!(format, NumberFormat::Int4(_));
        let quantize = Quantize {
            format,
            experts_only: self.experts_only || self.qat || (slime_int4 && self.ignore_rules.is_none()),
            ignore: self.ignored(),
            keep_first: self.keep_first.unwrap_or(0),
            keep_last: self.keep_last.unwrap_or(0),
            calibration: self.calibration.options()?,
            kv_cache: self.calibration.kv_cache.is_some(),
            no_input_scales: self.calibration.no_input_scales,
            requantize: self.requantize,
            device: self.device.unwrap_or_default(),
        };
        let note = (slime_int4 && !self.is_symmetric && !self.for_int4.asymmetric).then(|| {
            "the grid is symmetric: slime's default, its asymmetric mode, writes faulty files".into()
        });
        Ok(Some((Step::Quantize(quantize), note)))
    }

    /// The format that was chosen, unless an option belongs to another.
    fn format(&self, from_slime: bool) -> Result<Option<NumberFormat>> {
        let int4_option = self.for_int4.first_given().or(self.is_symmetric.then_some("--is-symmetric"));
        let fp8_option = self.for_fp8.first_given();
        let (mut int4, mut fp8) = (self.int4 || self.qat, self.fp8);
        let method = self.method;
        let other = [
            self.nvfp4.then(|| NumberFormat::Nvfp4 { method: method.unwrap_or(Method::Minmax) }),
            self.mxfp4.then_some(NumberFormat::Mxfp4),
            self.mxfp8.then_some(NumberFormat::Mxfp8),
            self.int8.then_some(NumberFormat::Int8),
            self.like.clone().map(|release| NumberFormat::Like { release, method }),
        ];
        let other = other.into_iter().flatten().next();
        if from_slime && !(int4 || fp8 || other.is_some()) {
            // slime has a script for each format, so its command lines name none.
            fp8 = fp8_option.is_some();
            int4 = !fp8 && (int4_option.is_some() || method.is_some() || self.ignore_rules.is_some());
        }
        let owners = [
            (int4_option, "--int4", int4),
            (fp8_option, "--fp8", fp8),
            (method.map(|_| "--method"), "--int4 or --nvfp4", int4 || self.nvfp4 || self.like.is_some()),
        ];
        for (option, format, chosen) in owners {
            if let (Some(option), false) = (option, chosen) {
                bail!("{option} belongs to {format}"; "leave it out, or use {format}");
            }
        }
        if int4 {
            Ok(Some(NumberFormat::Int4(self.for_int4.options(method, self.qat, from_slime)?)))
        } else if fp8 {
            Ok(Some(NumberFormat::Fp8(self.for_fp8.options(from_slime)?)))
        } else if let (None, Some(option)) = (&other, self.first_for_any_format()) {
            bail!("{option} needs a format"; "{ADD_A_FORMAT}")
        } else {
            Ok(other)
        }
    }

    fn first_for_any_format(&self) -> Option<&'static str> {
        first_given([
            ("--experts-only", self.experts_only),
            ("--ignore", !self.ignore.is_empty()),
            ("--keep-first", self.keep_first.is_some()),
            ("--keep-last", self.keep_last.is_some()),
            ("--requantize", self.requantize),
            ("--device", self.device.is_some()),
        ])
        .or(self.calibration.first_given())
    }

    /// Commas separate names, but not within a pattern.
    fn ignored(&self) -> Vec<String> {
        let entries = self.ignore.iter().chain(self.ignore_rules.iter().flatten());
        let names = entries.flat_map(|entry| entry.split(|c| c == ',' && !entry.starts_with("re:")));
        names.filter(|name| !name.is_empty()).map(str::to_owned).collect()
    }
}
