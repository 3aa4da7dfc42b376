//! `zoo verify`.

mod html;
mod outline;
mod plot;

use std::path::PathBuf;

use self::outline::{Paragraph, not_proved, sections, served};
use super::compute::{DeviceArgs, ResourceArgs};
use super::merge::adapters;
use super::output::printable;
use super::page::{check_report, write_report};
use super::source::SourceArgs;
use super::{Output, Status, values};
use crate::api::Verify;
use crate::error::Result;
use crate::job::{Part, Trainer};
use crate::verify::Report;

/// The terminal shows this many lines of a section.
const MOST_LINES: usize = 40;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("other").args(["b", "server"])))]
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
    trainer: Option<Trainer>,
    /// B, or the server's model, is A merged with this LoRA adapter; repeat it for more
    #[arg(long, value_name = "ADAPTER", requires = "other")]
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

    /// Check that this OpenAI-compatible server is serving A. Its key is read from OPENAI_API_KEY
    #[arg(long, value_name = "URL", help_heading = "Server")]
    #[arg(conflicts_with_all = ["weights_only", "trainer", "part", "weight_tolerance", "exact"])]
    server: Option<String>,
    /// The server's name for the model [default: the only one that it lists]
    #[arg(
        long,
        alias = "served-model-name",
        value_name = "NAME",
        help_heading = "Server",
        requires = "server"
    )]
    server_model: Option<String>,
    /// How long each of its replies may take [default: 60]
    #[arg(long, value_name = "SECONDS", help_heading = "Server", requires = "server")]
    server_timeout: Option<f64>,

    /// How many tokens to run, or the most of --text [default: 128 seeded ones, or the whole text].
    /// With --server, the length of a prompt [default: 32]
    #[arg(long, value_name = "N", help_heading = "Tokens")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(Verify::MOST_TOKENS)))]
    seq_len: Option<u32>,
    /// Run the tokens of this seed, even where the weights differ [default: 0]
    #[arg(long, value_name = "N", help_heading = "Tokens")]
    seed: Option<u64>,
    /// Run this text in place of seeded tokens or the built-in text
    #[arg(
        long,
        help_heading = "Tokens",
        allow_hyphen_values = true,
        requires = "other",
        conflicts_with = "weights_only"
    )]
    text: Option<String>,

    /// The relative error allowed between passes over equal weights [default: 1e-4, or 3e-2 in bf16].
    /// With --server, the mean error of its log-probabilities, in nats [default: measured]
    #[arg(long, value_name = "X", help_heading = "Tolerances", value_parser = bound)]
    #[arg(requires = "other", conflicts_with = "weights_only")]
    tolerance: Option<f64>,
    /// Fail if the mean KL divergence of B from A is larger, in nats
    #[arg(long, value_name = "X", help_heading = "Tolerances", value_parser = bound)]
    #[arg(requires = "other", conflicts_with = "weights_only")]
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

pub fn run(args: Args, output: &Output) -> Result<Status> {
    args.report.as_deref().map_or(Ok(()), check_report)?;
    let verify = Verify {
        a: args.source.of(&args.a),
        b: args.b,
        server: args.server,
        server_model: args.server_model,
        server_timeout: args.server_timeout,
        adapters: adapters(&args.lora, &args.scale)?,
        weights_only: args.weights_only,
        strict: args.strict,
        trainer: args.trainer,
        part: args.part,
        seq_len: args.seq_len,
        seed: args.seed,
        text: args.text,
        tolerance: args.tolerance,
        max_kl: args.max_kl,
        weight_tolerance: args.weight_tolerance,
        exact: args.exact,
        device: args.device.device,
        precision: args.device.precision,
    };
    let found = verify.run(&args.resources.context(output))?;
    output.result(&found, || text(&found.report))?;
    if let Some(path) = &args.report {
        write_report(path, &html::Page(&found.report).to_string())?;
    }
    Ok(if found.passed() { Status::Success } else { Status::Differs })
}

fn text(report: &Report) -> String {
    let mut lines = Vec::new();
    for subject in &report.checkpoints {
        let description = subject.description.as_ref().map_or(String::new(), |words| format!(" ({words})"));
        lines.push(format!("{}: {}{description}", subject.side, subject.source));
    }
    lines.extend(report.server.iter().map(|server| format!("server: {}", served(server))));
    lines.push(String::new());
    for section in sections(report) {
        let Paragraph { title, headline, details, .. } = &section;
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
