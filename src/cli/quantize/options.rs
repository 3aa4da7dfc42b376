//! The options that ask for quantization, for `quantize` and the conversions to Hugging Face.

use std::path::{Path, PathBuf};

use super::fp8::Fp8Args;
use super::int4::Int4Args;
use crate::checkpoint::Checkpoint;
use crate::cli::bar::Bar;
use crate::cli::compute::DeviceArgs;
use crate::cli::write::{Account, WriteArgs};
use crate::cli::{Output, values};
use crate::device::{Choice, Precision};
use crate::error::{Result, bail, ensure};
use crate::open::Model;
use crate::quant::Scheme;
use crate::steps::quantize::{self, Backend, QuantizeOptions, Quantized};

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
    device: Option<Choice>,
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

/// Options that were found to fit together.
pub struct Request<'a> {
    args: &'a QuantArgs,
    options: QuantizeOptions,
    dry_run: bool,
    note: Option<&'static str>,
}

/// The name of the first of these options that the user gave.
pub(super) fn first_given<const N: usize>(options: [(&'static str, bool); N]) -> Option<&'static str> {
    options.into_iter().find_map(|(name, given)| given.then_some(name))
}

impl QuantArgs {
    /// The files that will be read, for [`WriteArgs::start`].
    pub fn inputs(&self) -> Vec<PathBuf> {
        Vec::from_iter(self.for_int4.calibration.clone())
    }

    /// `None` if no quantization is asked for. `slime_paths` is whether SRC or DST has the spelling of
    /// slime's quantizers.
    pub fn request(&self, slime_paths: bool, write: &WriteArgs) -> Result<Option<Request<'_>>> {
        let from_slime = slime_paths || self.ignore_rules.is_some() || self.is_symmetric;
        let Some(scheme) = self.scheme(from_slime)? else { return Ok(None) };
        ensure!(
            self.for_int4.calibration.is_none() || write.part.is_none(),
            "--method gptq goes layer by layer, and cannot be split with --part";
            "leave --part out, or use --method mse"
        );
        let slime_int4 = from_slime && matches!(scheme, Scheme::Int4(_));
        let options = QuantizeOptions {
            scheme,
            choose_group: !self.for_int4.has_group() && !from_slime,
            experts_only: self.experts_only || self.qat || (slime_int4 && self.ignore_rules.is_none()),
            ignore: self.ignored(),
            share_scales: !self.for_fp8.no_share_scales,
            requantize: self.requantize,
        };
        let note = (slime_int4 && !self.is_symmetric && !self.for_int4.asymmetric)
            .then_some("the grid is symmetric: slime's default, its asymmetric mode, writes faulty files");
        Ok(Some(Request { args: self, options, dry_run: write.dry_run, note }))
    }

    /// The scheme that was chosen, unless an option belongs to another.
    fn scheme(&self, from_slime: bool) -> Result<Option<Scheme>> {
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
            Ok(Some(Scheme::Int4(self.for_int4.scheme(self.qat)?)))
        } else if fp8 {
            Ok(Some(Scheme::Fp8(self.for_fp8.scheme()?)))
        } else if self.mxfp4 {
            Ok(Some(Scheme::Mxfp4))
        } else if let Some(option) = self.first_for_any_scheme() {
            bail!("{option} needs a format"; "add --int4, --fp8 or --mxfp4")
        } else {
            Ok(None)
        }
    }

    fn first_for_any_scheme(&self) -> Option<&'static str> {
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

impl Request<'_> {
    /// The quantized checkpoint of a model that is ready for export. It is entered in the account.
    pub fn quantize(
        &self,
        model: &Model,
        destination: &Path,
        account: &mut Account,
        output: &Output,
    ) -> Result<Checkpoint> {
        let Quantized { checkpoint, report, calibrated } = self.run(model, destination, output)?;
        (account.converted, account.copied) = (report.quantized, report.kept);
        account.notes.extend(report.notes.iter().cloned().chain(self.note.map(str::to_owned)));
        (account.quantization, account.calibration) = (Some(report), calibrated);
        Ok(checkpoint)
    }

    fn run(&self, model: &Model, destination: &Path, output: &Output) -> Result<Quantized> {
        let (int4, choice) = (&self.args.for_int4, self.args.device.unwrap_or_default());
        let quantize = |backend: Backend| quantize::quantize(model, &self.options, backend);
        let Some(file) = &int4.calibration else {
            return quantize(if choice == Choice::Cuda { Backend::Gpu } else { Backend::Cpu });
        };
        let device = DeviceArgs { device: choice, precision: Precision::F32 }.open(output)?;
        if self.dry_run {
            return quantize(Backend::Cpu);
        }
        let bar = Bar::new(output, "calibrating");
        quantize(Backend::Calibration {
            text: int4.text(file, destination)?,
            device: device.as_ref(),
            progress: &|done, total| bar.update(done, total),
        })
    }
}
