//! `zoo inspect`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use indicatif::HumanCount;
use serde::Serialize;

use super::layout::ParallelArgs;
use super::output::{bytes, printable};
use super::source::SourceArgs;
use super::{Output, Status};
use crate::describe::inspect::{CONFIG_ALONE, Description, SavedParallelism, Share, Sizing, inspect};
use crate::error::Result;
use crate::format::hf::TRANSFORMER;
use crate::forward::TensorType;
use crate::mapping::LayerKeys;
use crate::optimizer::Summary;

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint in any format, a Hub id or a config.json
    checkpoint: PathBuf,
    /// List every tensor
    #[arg(long)]
    tensors: bool,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    parallel: ParallelArgs,
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    description: &'a Description,
    tensors: Option<BTreeMap<&'a str, TensorType>>,
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    let options = args.source.of(&args.checkpoint).options()?;
    let description = inspect(&args.checkpoint, &options, args.parallel.asked().as_ref())?;
    output.warnings(&description.warnings);
    let forms =
        || description.stored.iter().map(|(name, tensor)| (name.as_str(), TensorType::of(tensor))).collect();
    let json = Json { description: &description, tensors: args.tensors.then(forms) };
    output.result(&json, || {
        let mut lines = summary(&description);
        lines.extend(description.sizing.iter().flat_map(sizing));
        lines.extend(json.tensors.iter().flat_map(listing));
        printable(lines)
    })
}

fn listing(tensors: &BTreeMap<&str, TensorType>) -> Vec<String> {
    let width = tensors.keys().map(|name| name.len()).max().unwrap_or(0).min(100);
    let lines =
        tensors.iter().map(|(name, TensorType { dtype, shape })| format!("{name:width$}  {dtype} {shape:?}"));
    [String::new()].into_iter().chain(lines).collect()
}

fn row(label: &str, value: impl Display) -> String {
    format!("{label:<16}{value}")
}

fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn summary(it: &Description) -> Vec<String> {
    let caveat = if it.format == CONFIG_ALONE { " (the size is without it)" } else { "" };
    let keys = |keys| if keys == LayerKeys::Stacked { "stacked" } else { "per-layer" };
    let rows = [
        Some(row("Format", &it.format)),
        it.model_type.as_ref().map(|model_type| row("Model type", model_type)),
        Some(row("Parameters", parameters(it))),
        Some(row("Tensors", HumanCount(it.tensor_count as u64))),
        Some(row("Size", size(it))),
        it.quantized_as.as_ref().map(|scheme| row("Quantized as", format!("{scheme}{caveat}"))),
        it.mtp_layers.filter(|layers| *layers > 0).map(|layers| row("MTP layers", layers)),
        it.labels.map(|labels| match labels {
            0 => row("Head", "none: a backbone"),
            _ => row("Head", format!("scores for {}", crate::error::counted(labels, "label"))),
        }),
        it.trainer.map(|trainer| row("Trainer", trainer)),
        it.layer_keys.map(|kind| row("Layer keys", keys(kind))),
        it.iteration.map(|iteration| row("Iteration", iteration)),
        it.saved_parallelism.as_ref().map(|saved| row("Saved at", saved_sizes(saved))),
        (it.training_state_bytes > 0).then(|| row("Training state", bytes(it.training_state_bytes))),
    ];
    let mut rows: Vec<String> = rows.into_iter().flatten().collect();
    let components = it.components.iter().map(|(name, class)| match name.as_str() {
        TRANSFORMER => format!("{name} ({class}), which the figures above describe"),
        _ => format!("{name} ({class})"),
    });
    rows.extend(labelled_once("Components", components));
    rows.extend(it.optimizer.iter().flat_map(optimizer));
    for problem in &it.problems {
        let message = problem.to_string();
        rows.extend(labelled_once("Problem", message.lines()));
        rows.extend(problem.way_out().map(|way_out| row("Hint", way_out)));
    }
    rows
}

fn optimizer(Summary { format, states, may_change, is_worth_resharding }: &Summary) -> [String; 2] {
    let states = if states.is_empty() { String::new() } else { format!(" ({})", joined(states)) };
    let way_out = "; `zoo convert reshard --optimizer` frees the other sizes";
    let resuming = match may_change {
        [] => "zoo does not know what may change".into(),
        [only] => format!("only {only} may change{}", if *is_worth_resharding { way_out } else { "" }),
        sizes => format!("{} may change", joined(*sizes)),
    };
    [row("Optimizer", format!("{format}{states}")), row("On resuming", resuming)]
}

fn labelled_once(label: &str, values: impl Iterator<Item = impl Display>) -> impl Iterator<Item = String> {
    values.enumerate().map(move |(index, value)| row(if index == 0 { label } else { "" }, value))
}

fn parameters(Description { parameters, parameters_by_section, .. }: &Description) -> String {
    let count = |count: &usize| HumanCount(*count as u64);
    if parameters_by_section.len() <= 1 {
        return count(parameters).to_string();
    }
    let sections =
        parameters_by_section.iter().map(|(section, n)| format!("{} {}", section.describe(), count(n)));
    format!("{} ({})", count(parameters), joined(sections))
}

fn size(Description { bytes: total, bytes_by_dtype, .. }: &Description) -> String {
    let dtypes = bytes_by_dtype.iter().map(|(dtype, size)| match bytes_by_dtype.len() {
        1 => dtype.to_string(),
        _ => format!("{dtype} {}", bytes(*size as u64)),
    });
    format!("{} ({})", bytes(*total as u64), joined(dtypes))
}

fn saved_sizes(&SavedParallelism { tp, pp, ep, etp }: &SavedParallelism) -> String {
    let sizes = [("TP", tp), ("PP", pp), ("EP", ep), ("ETP", etp)];
    joined(sizes.into_iter().filter_map(|(name, size)| Some(format!("{name} {}", size?))))
}

fn sizing(Sizing { valid_sizes: valid, largest_pp, per_rank, has_experts }: &Sizing) -> Vec<String> {
    let mut rows = vec![
        row("Valid TP", joined(&valid.tp)),
        row("Valid PP", format!("{}; any up to {largest_pp} with uneven stages", joined(&valid.pp))),
    ];
    if *has_experts {
        rows.extend([row("Valid EP", joined(&valid.ep)), row("Valid ETP", joined(&valid.etp))]);
    }
    let shares = per_rank.iter().map(|&Share { tp, pp, ep, etp, bytes: size }| {
        let experts = if *has_experts { format!(", EP {ep}, ETP {etp}") } else { String::new() };
        format!("{:<9} at TP {tp}, PP {pp}{experts}", bytes(size as u64))
    });
    rows.extend(labelled_once("Per rank", shares));
    rows
}
