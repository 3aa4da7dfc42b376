//! The options that ask for quantization, for `quantize` and `convert dist-to-hf`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::ValueEnum;
use serde_json::json;

use crate::checkpoint::Checkpoint;
use crate::cli::Output;
use crate::cli::write::{Account, Bar, WriteArgs};
use crate::device::cuda::Quantizer;
use crate::device::{self, Choice, Precision};
use crate::error::{Context, Result, bail, ensure, some_of};
use crate::ops::forward::{Calibration, calibrate};
use crate::ops::open::Model;
use crate::ops::quantize::{Options, Recipe};
use crate::quant::{Fp8, Int4, Method, Scheme, Strategy};
use crate::tensor::DType;

pub(super) const SLIME: &str = "slime's spellings (for INT4 they mean routed experts only, in groups of 32)";
const SLIME_GROUP: usize = 32;

#[derive(clap::Args, Clone, Debug)]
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
    #[arg(long, value_parser = crate::cli::forward::choice())]
    device: Option<Choice>,

    /// How each group's grid is chosen [default: rtn]
    #[arg(long, value_enum, help_heading = "INT4")]
    method: Option<MethodName>,
    /// Columns for each scale, or -1 for a whole row [default: the largest of 128, 64, 32 that fits]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = parse_group, help_heading = "INT4")]
    group_size: Option<Group>,
    /// Give each group a zero point; the default method is then minmax
    #[arg(long, help_heading = "INT4")]
    asymmetric: bool,
    /// Text or JSON Lines for gptq
    #[arg(long, value_name = "FILE", help_heading = "INT4")]
    calibration: Option<PathBuf>,
    /// The most sequences to calibrate on [default: 128]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = "INT4")]
    samples: Option<u32>,
    /// Tokens in each of them [default: 512]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = "INT4")]
    seq_len: Option<u32>,

    /// What shares a scale [default: block]
    #[arg(long, value_enum, help_heading = "FP8")]
    strategy: Option<StrategyName>,
    /// The rows and columns of a block [default: 128 128]
    #[arg(long, value_name = "N", num_args = 1..=2, value_delimiter = ',', help_heading = "FP8")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    block_size: Vec<u16>,
    /// Make every scale a power of two
    #[arg(long, value_name = "FORMAT", value_parser = ["ue8m0"], help_heading = "FP8")]
    scale_fmt: Option<String>,
    /// Per tensor: give each part of a fused module its own scale, as slime does
    #[arg(long, help_heading = "FP8")]
    no_share_scales: bool,

    /// As --ignore, in place of the choice of experts alone
    #[arg(long, value_name = "NAME", num_args = 0.., help_heading = SLIME)]
    ignore_rules: Option<Vec<String>>,
    /// Symmetric INT4, which zoo writes without this too
    #[arg(long, conflicts_with = "asymmetric", help_heading = SLIME)]
    is_symmetric: bool,
}

#[derive(ValueEnum, Clone, Copy, Debug)]
enum MethodName {
    /// slime's grid, bit for bit
    Rtn,
    /// compressed-tensors' grid, bit for bit
    Minmax,
    /// A search for the best grid, without data
    Mse,
    /// Corrects errors by running the model on --calibration
    Gptq,
}

#[derive(ValueEnum, Clone, Copy, Debug)]
enum StrategyName {
    Block,
    Channel,
    Tensor,
}

/// `None` is a whole row.
#[derive(Clone, Copy, Debug)]
struct Group(Option<usize>);

fn parse_group(text: &str) -> Result<Group, &'static str> {
    match text.parse() {
        Ok(size @ 1..) => Ok(Group(Some(size))),
        _ if text == "-1" => Ok(Group(None)),
        _ => Err("expected a positive number, such as 128, or -1"),
    }
}

/// Options that were found to fit together.
pub struct Request<'a> {
    args: &'a QuantArgs,
    options: Options,
    dry_run: bool,
    notes: Vec<String>,
}

fn first_given<const N: usize>(options: [(&'static str, bool); N]) -> Option<&'static str> {
    options.into_iter().find(|(_, given)| *given).map(|(name, _)| name)
}

impl QuantArgs {
    /// The files that will be read, for [`WriteArgs::start`].
    pub fn inputs(&self) -> Vec<PathBuf> {
        self.calibration.iter().cloned().collect()
    }

    /// `None` if no quantization is asked for.
    pub fn request(&self, write: &WriteArgs) -> Result<Option<Request<'_>>> {
        self.request_from(false, write)
    }

    pub(super) fn request_from(&self, from_slime: bool, write: &WriteArgs) -> Result<Option<Request<'_>>> {
        let from_slime = from_slime || self.ignore_rules.is_some() || self.is_symmetric;
        let for_gptq = first_given([
            ("--calibration", self.calibration.is_some()),
            ("--samples", self.samples.is_some()),
            ("--seq-len", self.seq_len.is_some()),
        ]);
        let for_int4 = for_gptq.or(first_given([
            ("--method", self.method.is_some()),
            ("--group-size", self.group_size.is_some()),
            ("--asymmetric", self.asymmetric),
            ("--is-symmetric", self.is_symmetric),
        ]));
        let for_fp8 = first_given([
            ("--strategy", self.strategy.is_some()),
            ("--block-size", !self.block_size.is_empty()),
            ("--scale-fmt", self.scale_fmt.is_some()),
            ("--no-share-scales", self.no_share_scales),
        ]);
        // slime has a script for each format, so its command lines name none.
        let infer = from_slime && !(self.int4 || self.qat || self.fp8 || self.mxfp4);
        let fp8 = self.fp8 || (infer && for_fp8.is_some());
        let int4 =
            self.int4 || self.qat || (infer && !fp8 && (for_int4.is_some() || self.ignore_rules.is_some()));
        for (option, format, chosen) in [(for_int4, "--int4", int4), (for_fp8, "--fp8", fp8)] {
            if let (Some(option), false) = (option, chosen) {
                bail!("{option} belongs to {format}"; "leave it out, or use {format}");
            }
        }

        let mut notes = Vec::new();
        let scheme = if int4 {
            if from_slime && !self.is_symmetric && !self.asymmetric {
                notes.push(
                    "the grid is symmetric: slime's default, its asymmetric mode, writes faulty files".into(),
                );
            }
            Scheme::Int4(self.int4_scheme(for_gptq, write)?)
        } else if fp8 {
            Scheme::Fp8(self.fp8_scheme()?)
        } else if self.mxfp4 {
            Scheme::Mxfp4
        } else {
            let for_any = first_given([
                ("--experts-only", self.experts_only),
                ("--ignore", !self.ignore.is_empty()),
                ("--requantize", self.requantize),
                ("--device", self.device.is_some()),
            ]);
            let Some(option) = for_any else { return Ok(None) };
            bail!("{option} needs a format"; "add --int4, --fp8 or --mxfp4");
        };
        let entries = self.ignore.iter().chain(self.ignore_rules.iter().flatten());
        let names = entries.flat_map(|entry| entry.split(|c| c == ',' && !entry.starts_with("re:")));
        let options = Options {
            scheme,
            choose_group: self.group_size.is_none() && !from_slime,
            experts_only: self.experts_only
                || self.qat
                || (int4 && from_slime && self.ignore_rules.is_none()),
            ignore: names.filter(|name| !name.is_empty()).map(str::to_owned).collect(),
            share_scales: !self.no_share_scales,
            requantize: self.requantize,
        };
        Ok(Some(Request { args: self, options, dry_run: write.dry_run, notes }))
    }

    fn int4_scheme(&self, for_gptq: Option<&str>, write: &WriteArgs) -> Result<Int4> {
        let method = match self.method {
            None if self.asymmetric => Method::Minmax,
            None | Some(MethodName::Rtn) => Method::Rtn,
            Some(MethodName::Minmax) => Method::Minmax,
            Some(MethodName::Mse) => Method::Mse,
            Some(MethodName::Gptq) => Method::Gptq,
        };
        ensure!(
            !self.qat || method == Method::Rtn,
            "--qat needs the grid that training used, which is rtn's, not {method}'s"; "leave out --method"
        );
        ensure!(
            !self.qat || self.group_size.is_some(),
            "--qat needs --group-size: another grid than training's would ruin the model";
            "give the run's OPEN_TRAINING_INT4_GROUP_SIZE"
        );
        ensure!(
            !self.asymmetric || method != Method::Rtn,
            "--asymmetric does not go with rtn, whose grid is symmetric"; "use --method minmax, mse or gptq"
        );
        match (method, &self.calibration, for_gptq) {
            (Method::Gptq, None, _) => {
                bail!("--method gptq needs --calibration FILE"; "--method mse needs no data")
            }
            (Method::Gptq, Some(file), _) => {
                ensure!(file.is_file(), "--calibration {} is not a file", file.display(); "give text or JSON Lines");
                ensure!(
                    write.part.is_none(),
                    "--method gptq goes layer by layer, and cannot be split with --part"
                );
            }
            (_, _, Some(option)) => bail!("{option} belongs to --method gptq"; "add that, or leave it out"),
            _ => {}
        }
        let group = self.group_size.map_or(Some(SLIME_GROUP), |group| group.0);
        Ok(Int4 { group, method, asymmetric: self.asymmetric })
    }

    fn fp8_scheme(&self) -> Result<Fp8> {
        let strategy = match (self.strategy.unwrap_or(StrategyName::Block), self.block_size.as_slice()) {
            (StrategyName::Block, []) => Strategy::Block([128; 2]),
            (StrategyName::Block, &[side]) => Strategy::Block([side.into(); 2]),
            (StrategyName::Block, &[rows, columns]) => Strategy::Block([rows.into(), columns.into()]),
            (StrategyName::Channel, []) => Strategy::Channel,
            (StrategyName::Tensor, []) => Strategy::Tensor,
            _ => bail!("--block-size takes the rows and columns of --strategy block"),
        };
        Ok(Fp8 { strategy, power_of_two: self.scale_fmt.is_some(), scale_dtype: DType::F32 })
    }
}

impl Request<'_> {
    /// The quantized checkpoint of a model that is ready for export. Sets the account's counts,
    /// and adds to its notes and details.
    pub fn quantize(
        self,
        model: &Model,
        destination: &Path,
        account: &mut Account,
        output: &Output,
    ) -> Result<Checkpoint> {
        let Self { args, options, dry_run, mut notes } = self;
        let recipe = Recipe::new(model, &options)?;
        let (mut calibrated, mut gpu) = (BTreeMap::new(), None);
        let mut calibration = None;
        if let (Some(file), Scheme::Int4(int4)) = (&args.calibration, recipe.scheme) {
            let (device, note) = device::open(args.device.unwrap_or_default(), Precision::F32)?;
            note.into_iter().for_each(|note| output.note(note));
            if !dry_run {
                let text = Calibration {
                    file: file.clone(),
                    samples: args.samples.unwrap_or(128) as usize,
                    seq_len: args.seq_len.unwrap_or(512) as usize,
                    scratch: folder_beside(destination)?,
                };
                let bar = Bar::new(output, "calibrating");
                let outcome = calibrate(model, recipe.chosen(), int4, &text, &*device, &|done, total| {
                    bar.update(done, total)
                })?;
                let (tokens, starved) = (outcome.tokens, outcome.fallbacks);
                let unreached = recipe.chosen().len() - outcome.weights.len() - starved.len();
                notes.push(format!("calibrated {} weights on {tokens} tokens", outcome.weights.len()));
                if !starved.is_empty() {
                    notes.push(format!(
                        "{} weights of experts that too few tokens reached fell back to mse: {}",
                        starved.len(),
                        some_of(&starved)
                    ));
                }
                if unreached > 0 {
                    notes.push(format!(
                        "{unreached} weights outside the forward pass, such as MTP's, use mse"
                    ));
                }
                notes.extend(device.take_notes());
                calibration =
                    Some(json!({"tokens": tokens, "weights": outcome.weights.len(), "fallbacks": starved}));
                calibrated = outcome.weights;
            }
        } else if args.device == Some(Choice::Cuda) {
            let opened = Quantizer::open()
                .map_err(|why| why.context("--device cuda needs a GPU").hint("use --device cpu"));
            gpu = Some(Arc::new(opened?));
            if !recipe.scheme.has_gpu_kernel() {
                notes.push("the CPU did the work: the GPU has kernels for FP8, and for rtn and minmax in groups of 8n".into());
            }
        }
        let (checkpoint, report) = recipe.apply(calibrated, gpu)?;
        (account.converted, account.copied) = (report.quantized, report.kept);
        account.details.insert("quantization".into(), json!(report));
        account.details.extend(calibration.map(|calibration| ("calibration".into(), calibration)));
        account.notes.extend(report.notes.into_iter().chain(notes));
        Ok(checkpoint)
    }
}

/// The nearest folder that exists above the destination, which is likely on the same disk.
fn folder_beside(destination: &Path) -> Result<PathBuf> {
    let absolute = std::path::absolute(destination).context(destination.display())?;
    let folder = absolute.ancestors().skip(1).find(|folder| folder.is_dir());
    folder.map(Path::to_owned).with_context(|| format!("there is no folder above {}", destination.display()))
}
