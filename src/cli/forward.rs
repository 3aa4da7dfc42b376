//! `zoo forward`.

use std::path::PathBuf;

use clap::ArgGroup;

use super::compute::{DeviceArgs, ResourceArgs};
use super::output::quoted;
use super::source::SourceArgs;
use super::{Output, Status, signals};
use crate::device;
use crate::error::{Result, counted, ensure};
use crate::format::hf::ADAPTER_CONFIG;
use crate::format::safetensors;
use crate::forward::{self, ForwardReport, Input, Request};
use crate::open::open;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("input").required(true).args(["tokens", "text", "inputs"])))]
pub struct Args {
    /// A checkpoint in any format, or a Hub id
    model: PathBuf,
    /// Token ids, such as 1,2,3
    #[arg(long, value_name = "IDS", value_parser = parse_ids, allow_hyphen_values = true)]
    tokens: Option<Ids>,
    /// Text, for the model's tokenizer.json
    #[arg(long, allow_hyphen_values = true)]
    text: Option<String>,
    /// A safetensors file with a processor's tensors, such as input_ids and pixel_values, or with the
    /// arguments of a diffusion transformer
    #[arg(long, value_name = "FILE")]
    inputs: Option<PathBuf>,
    /// The safetensors file to write: input_ids, logits and mtp_logits.M, or a diffusion model's sample
    #[arg(long, short, value_name = "FILE")]
    out: PathBuf,
    /// Also write each layer's output: embedding, hidden.L and mtp_hidden.M
    #[arg(long)]
    hidden: bool,
    /// Replace FILE even if it is not an earlier result
    #[arg(long, short)]
    force: bool,
    /// Keep the weights on the device, and time N more passes that write nothing
    #[arg(long, value_name = "N", default_value = "0", hide_default_value = true)]
    repeat: u16,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    resources: ResourceArgs,
    #[command(flatten)]
    source: SourceArgs,
}

#[derive(Clone)]
struct Ids(Vec<u32>);

/// Also takes a list as Python prints it.
fn parse_ids(text: &str) -> Result<Ids, String> {
    let list = text.trim().trim_start_matches('[').trim_end_matches(']');
    let words = list.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    let ids = words
        .map(|word| word.parse().map_err(|_| format!("{word} is no token id")))
        .collect::<Result<Vec<_>, _>>()?;
    if ids.is_empty() { Err("there are no tokens; give ids such as 1,2,3".into()) } else { Ok(Ids(ids)) }
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    let context = args.resources.context(output);
    signals::listen(&context)?;
    context.enter(|| run_pass(args, output))
}

fn run_pass(args: Args, output: &Output) -> Result<Status> {
    forward::check_destination(&args.out, args.force)?;
    let inputs = args.inputs.as_ref().and_then(|inputs| inputs.canonicalize().ok());
    ensure!(
        inputs.is_none() || inputs != args.out.canonicalize().ok(),
        "{} holds the inputs", args.out.display(); "give --out another name"
    );
    let model = open(&args.model, &args.source.of(&args.model).options()?)?;
    output.warnings(&model.warnings);
    if model.checkpoint.side_files.contains_key(ADAPTER_CONFIG) {
        output.warning("the model runs without the adapter in its folder, which transformers would apply");
    }
    let input = match (args.tokens, &args.inputs) {
        (Some(Ids(ids)), _) => Input::Tokens(ids),
        (None, Some(path)) => Input::Tensors(safetensors::read_file(path)?),
        (None, None) => {
            Input::Tokens(forward::tokenize(&model.checkpoint, args.text.as_deref().unwrap_or_default())?)
        }
    };
    let device = device::open(args.device.device, args.device.precision)?;
    signals::writing_starts();
    let request =
        Request { device: device.as_ref(), out: &args.out, hidden: args.hidden, repeat: args.repeat };
    let account = forward::forward(&model, input, &request)?;
    output.notes(&account.notes);
    if let Some(name) = &account.first_not_finite {
        output.warning(format_args!(
            "{name} holds NaN or infinity; `zoo verify {}{}` checks the weights",
            quoted(&args.model),
            args.source.reading_options()
        ));
    }
    output.result(&account, || describe(&account))
}

fn describe(account: &ForwardReport) -> String {
    let ForwardReport { pass, device, tensors, seconds, .. } = account;
    let logits = tensors.iter().filter(|(name, _)| {
        name.contains("logits") || ["last_hidden_state", "sample"].contains(&name.as_str())
    });
    let mut written: Vec<String> = logits.map(|(name, form)| format!("{name} {:?}", form.shape)).collect();
    if tensors.contains_key("embedding") {
        written.push("each layer's output".into());
    }
    let tokens = counted(account.tokens, "token");
    let mut lines = vec![
        format!("Ran {tokens} through the {pass} pass on the {device} in {seconds:.2} s"),
        format!("Wrote {} to {}", written.join(", "), account.destination),
    ];
    lines.extend(account.next_token.map(|token| format!("Most likely next token: {token}")));
    lines.extend(account.scores.as_ref().map(|scores| format!("Scores of the last token: {scores:?}")));
    if let Some(fastest) = account.repeat_seconds.iter().copied().reduce(f64::min) {
        lines.push(format!("The pass alone, at best: {:.1} ms", fastest * 1e3));
    }
    lines.join("\n")
}
