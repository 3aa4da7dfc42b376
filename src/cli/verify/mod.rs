//! `zoo verify`.

mod html;
mod outline;
mod plot;

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use self::outline::{Section, not_proved, sections};
use super::bar::Bar;
use super::compute::{DeviceArgs, ResourceArgs};
use super::output::printable;
use super::source::SourceArgs;
use super::{Output, Status, values};
use crate::engine::{Part, write_whole};
use crate::error::{AddContext, Result, ensure};
use crate::format::check_output_file;
use crate::mapping::Target;
use crate::open::Model;
use crate::steps::merge::read_adapters;
use crate::verify::{self, Passes, Report, Verdict, VerifyOptions, WeightTolerance};

/// The terminal shows this many lines of a section.
const MOST_LINES: usize = 40;

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint in any format, or a Hub id. Alone, it is checked for damage
    a: PathBuf,
    /// The checkpoint that should be the same model
    b: Option<PathBuf>,
    /// Compare settings and weights, and run no forward pass
    #[arg(long)]
    weights_only: bool,
    /// Fail on anything that was not proved, but for what --weights-only and --part leave out
    #[arg(long)]
    strict: bool,
    /// Check that this trainer can load the Megatron checkpoint
    #[arg(long, value_parser = values::trainer())]
    trainer: Option<Target>,
    /// B is A merged with this LoRA adapter; repeat it for more
    #[arg(long, value_name = "ADAPTER", requires = "b")]
    lora: Vec<PathBuf>,
    /// The factor that the adapters were merged with: one for all, or one for each
    #[arg(long, alias = "lora-scale", value_name = "X", value_parser = values::scale)]
    #[arg(requires = "lora", allow_negative_numbers = true)]
    scale: Vec<f32>,
    /// Also write the result as one HTML page
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Read only share I (from 0) of N; every part must pass. `auto` asks torchrun or Slurm
    #[arg(long, value_name = "I/N|auto", value_parser = values::part)]
    part: Option<Part>,

    /// How many tokens to run, or the most of --text [default: 128 seeded ones, or the whole text]
    #[arg(long, value_name = "N", help_heading = "Tokens")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    seq_len: Option<u32>,
    /// Run the tokens of this seed, even where the weights differ [default: 0]
    #[arg(long, value_name = "N", help_heading = "Tokens")]
    seed: Option<u64>,
    /// Run this text in place of seeded tokens or the built-in text
    #[arg(
        long,
        help_heading = "Tokens",
        allow_hyphen_values = true,
        requires = "b",
        conflicts_with = "weights_only"
    )]
    text: Option<String>,

    /// The relative error allowed between passes over equal weights [default: 1e-4, or 3e-2 in bf16]
    #[arg(long, value_name = "X", help_heading = "Tolerances", value_parser = bound)]
    #[arg(requires = "b", conflicts_with = "weights_only")]
    tolerance: Option<f64>,
    /// Fail if the mean KL divergence of B from A is larger, in nats
    #[arg(long, value_name = "X", help_heading = "Tolerances", value_parser = bound)]
    #[arg(requires = "b", conflicts_with = "weights_only")]
    max_kl: Option<f64>,
    /// Also accept a tensor whose relative L2 error is at most this
    #[arg(long, value_name = "X", help_heading = "Tolerances", value_parser = bound, requires = "b")]
    weight_tolerance: Option<f64>,
    /// Accept no difference in a weight, not even from rounding or quantizing
    #[arg(long, help_heading = "Tolerances", requires = "b", conflicts_with_all = ["weight_tolerance", "lora"])]
    exact: bool,

    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    resources: ResourceArgs,
    #[command(flatten)]
    source: SourceArgs,
}

fn bound(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|x: &f64| x.is_finite() && *x >= 0.0)
        .ok_or("expected a number from 0 up, such as 1e-3")
}

#[derive(Serialize)]
struct Json<'a> {
    summary: String,
    #[serde(flatten)]
    report: &'a Report,
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    args.report.as_deref().map_or(Ok(()), check_report)?;
    let report = examine(&args, output)?;
    let json = Json { summary: report.summary(), report: &report };
    let status = output.verdict(report.verdict() == Verdict::Pass, &json, || text(&report))?;
    if let Some(path) = &args.report {
        write_report(path, &html::Page(&report).to_string())?;
    }
    Ok(status)
}

fn examine(args: &Args, output: &Output) -> Result<Report> {
    let runs_passes = args.b.is_some() && !args.weights_only;
    ensure!(!runs_passes || args.part.is_none(), "a forward pass cannot be split by --part"; "add --weights-only");
    let device = runs_passes.then(|| args.device.open(output)).transpose()?;
    let (reading, running) = (Bar::new(output, "reading"), Bar::new(output, "running"));
    let show_running = |done, total| {
        reading.clear();
        running.update(done, total);
    };
    let open = args.source.options()?;
    let adapters = |base: &Model| read_adapters(&args.lora, &args.scale, base, &open);
    let options = VerifyOptions {
        open: open.clone(),
        trainer: args.trainer,
        strict: args.strict,
        part: args.part,
        weight_tolerance: match args.weight_tolerance {
            _ if args.exact => WeightTolerance::Exact,
            Some(most) => WeightTolerance::Relative(most),
            None => WeightTolerance::Usual,
        },
        adapters: (!args.lora.is_empty()).then_some(&adapters),
        passes: device.as_deref().map(|device| Passes {
            device,
            text: args.text.as_deref(),
            length: args.seq_len.map(|length| length as usize),
            seed: args.seed,
            tolerance: args.tolerance,
            max_kl: args.max_kl,
            progress: &show_running,
        }),
        progress: &|done, total| reading.update(done, total),
    };
    match &args.b {
        Some(b) => verify::compare([&args.a, b], &options),
        None => verify::examine(&args.a, &options),
    }
}

/// Fails, before the work, if the page could not be written or would replace something else.
fn check_report(path: &Path) -> Result<()> {
    check_output_file(path)?;
    // The page is written through a link.
    let real = path.canonicalize().unwrap_or_else(|_| path.into());
    let is_page = real
        .extension()
        .is_some_and(|end| end.eq_ignore_ascii_case("html") || end.eq_ignore_ascii_case("htm"));
    ensure!(
        !path.is_dir() && (is_page || !path.is_file() || path.metadata()?.len() == 0),
        "--report would replace {}, which is no HTML page", path.display();
        "give a name that ends in .html"
    );
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .with_context(|| format!("cannot write {}", path.display()))
}

/// An earlier page stays until the new one is whole. A device or a pipe is written as it is.
fn write_report(path: &Path, page: &str) -> Result<()> {
    let written = match path.is_symlink() || (path.exists() && !path.is_file()) {
        true => fs::write(path, page).context(path.display()),
        false => write_whole(path, page.as_bytes()),
    };
    written.context("cannot write the report")
}

fn text(report: &Report) -> String {
    let mut lines = Vec::new();
    for subject in &report.checkpoints {
        let description = subject.description.as_ref().map_or(String::new(), |words| format!(" ({words})"));
        lines.push(format!("{}: {}{description}", subject.side, subject.source));
    }
    lines.push(String::new());
    for section in sections(report) {
        let Section { title, headline, details, .. } = &section;
        lines.push(format!("{title:<10} {:<7} {headline}", section.state()));
        lines.extend(details.iter().take(MOST_LINES).map(|line| format!("    {line}")));
        if details.len() > MOST_LINES {
            lines.push(format!("    and {} more, which --json lists", details.len() - MOST_LINES));
        }
    }
    lines.extend(report.remarks().map(|note| format!("note: {note}")));
    lines.extend(not_proved(report).map(|line| format!("not proved: {line}")));
    lines.extend([String::new(), format!("{}: {}", report.verdict(), report.summary())]);
    printable(lines)
}
