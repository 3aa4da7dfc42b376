//! The options that ask for quantization, for `quantize` and the conversions to Hugging Face.

use super::fp8::Fp8Args;
use super::int4::Int4Args;
use crate::cli::values::{self, first_given};
use crate::error::{Result, bail};
use crate::job::{DeviceChoice, NumberFormat, Quantize, Step};

pub(super) const SLIME: &str = "slime's spellings (for INT4 they mean routed experts only, in groups of 32)";

#[derive(clap::Args)]
#[command(next_help_heading = "Quantizing")]
pub struct QuantArgs {
    /// INT4 weights, as compressed-tensors' pack-quantized
    #[arg(long, conflicts_with_all = ["fp8", "mxfp4"])]
    int4: bool,
    /// FP8 E4M3 weights
    #[arg(long, conflicts_with = "mxfp4")]
    fp8: bool,
    /// MXFP4 experts, as GPT-OSS was released
    #[arg(long)]
    mxfp4: bool,
    /// For a model from slime's INT4 training: rtn on the routed experts. Needs --group-size
    #[arg(long, conflicts_with_all = ["fp8", "mxfp4", "asymmetric"])]
    qat: bool,
    /// Quantize the routed experts alone
    #[arg(long)]
    experts_only: bool,
    /// Leave these unquantized: whole parts of names (o_proj, layers.0), or re:PATTERN
    #[arg(long, value_name = "NAME", num_args = 1..)]
    ignore: Vec<String>,
    /// Accept a source that is quantized already
    #[arg(long)]
    requantize: bool,
    /// Where to compute; auto is the CPU, and for gptq a GPU if there is one [default: auto]
    #[arg(long, value_parser = values::device())]
    device: Option<DeviceChoice>,
    #[command(flatten)]
    for_int4: Int4Args,
    #[command(flatten)]
    for_fp8: Fp8Args,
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
        if from_slime && !(int4 || fp8 || self.mxfp4) {
            // slime has a script for each format, so its command lines name none.
            fp8 = fp8_option.is_some();
            int4 = !fp8 && (int4_option.is_some() || self.ignore_rules.is_some());
        }
        for (option, format, chosen) in [(int4_option, "--int4", int4), (fp8_option, "--fp8", fp8)] {
            if let (Some(option), false) = (option, chosen) {
                bail!("{option} belongs to {format}"; "leave it out, or use {format}");
            }
        }
        if int4 {
            Ok(Some(NumberFormat::Int4(self.for_int4.options(self.qat, from_slime)?)))
        } else if fp8 {
            Ok(Some(NumberFormat::Fp8(self.for_fp8.options()?)))
        } else if self.mxfp4 {
            Ok(Some(NumberFormat::Mxfp4))
        } else if let Some(option) = self.first_for_any_format() {
            bail!("{option} needs a format"; "add --int4, --fp8 or --mxfp4")
        } else {
            Ok(None)
        }
    }

    fn first_for_any_format(&self) -> Option<&'static str> {
        first_given([
            ("--experts-only", self.experts_only),
            ("--ignore", !self.ignore.is_empty()),
            ("--requantize", self.requantize),
            ("--device", self.device.is_some()),
        ])
    }

    /// Commas separate names, but not within a pattern.
    fn ignored(&self) -> Vec<String> {
        let entries = self.ignore.iter().chain(self.ignore_rules.iter().flatten());
        let names = entries.flat_map(|entry| entry.split(|c| c == ',' && !entry.starts_with("re:")));
        names.filter(|name| !name.is_empty()).map(str::to_owned).collect()
    }
}
