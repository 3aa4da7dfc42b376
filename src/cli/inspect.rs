//! `zoo inspect`.

use std::path::PathBuf;

use indicatif::HumanCount;
use serde_json::{Value, json};

use super::convert::ParallelArgs;
use super::output::bytes;
use super::source::SourceArgs;
use super::{Output, Status};
use crate::error::Result;
use crate::mapping::LayerKeys;
use crate::ops::inspect::{Description, Sizing, inspect};

#[derive(clap::Args)]
pub struct Args {
    /// A folder, a Hub id or a config.json
    checkpoint: PathBuf,
    /// List every tensor
    #[arg(long)]
    tensors: bool,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    parallel: ParallelArgs,
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    let parallelism = args.parallel.is_given().then(|| args.parallel.parallelism());
    let description = inspect(&args.checkpoint, &args.source.options()?, parallelism)?;
    let mut data = serde_json::to_value(&description)?;
    let listed = description.stored.iter().filter(|_| args.tensors);
    if args.tensors {
        let entries = listed
            .clone()
            .map(|(name, it)| json!({"name": name, "dtype": it.dtype().torch_name(), "shape": it.shape()}));
        data["tensor_list"] = entries.collect::<Value>();
    }
    output.result(&data, || {
        let rows = rows(&description).into_iter().map(|(label, value)| format!("{label:<15}{value}"));
        let tensors = listed.map(|(name, tensor)| format!("{name}  {tensor:?}"));
        rows.chain(tensors).collect::<Vec<_>>().join("\n")
    })?;
    Ok(Status::Success)
}

fn joined(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

fn rows(it: &Description) -> Vec<(&'static str, String)> {
    let size = |count: &usize| bytes(*count as u64);
    let count = |count: &usize| HumanCount(*count as u64).to_string();
    let sections =
        it.parameters_by_section.iter().map(|(section, n)| format!("{} {}", section.describe(), count(n)));
    let sections =
        if it.parameters_by_section.len() > 1 { format!(" ({})", joined(sections)) } else { String::new() };
    let dtypes = it.bytes_by_dtype.iter().map(|(dtype, n)| match it.bytes_by_dtype.len() {
        1 => dtype.to_string(),
        _ => format!("{dtype} {}", size(n)),
    });
    let saved = ["tp", "pp", "ep", "etp"].into_iter();
    let saved = joined(
        saved.filter_map(|name| Some(format!("{} {}", name.to_uppercase(), it.saved_parallelism.get(name)?))),
    );
    let keys = |keys| if keys == LayerKeys::Stacked { "stacked" } else { "per-layer" }.to_owned();
    let rows = [
        ("Format", Some(it.format.clone())),
        ("Family", it.family.clone()),
        ("Parameters", Some(count(&it.parameters) + &sections)),
        ("Tensors", Some(count(&it.tensors))),
        ("Size", Some(format!("{} ({})", size(&it.bytes), joined(dtypes)))),
        ("Quantization", it.quantization.clone()),
        ("MTP layers", it.mtp_layers.filter(|layers| *layers > 0).map(|layers| layers.to_string())),
        ("Layout", it.trainer.map(|trainer| trainer.to_string())),
        ("Layer keys", it.layer_keys.map(keys)),
        ("Iteration", it.iteration.map(|iteration| iteration.to_string())),
        ("Saved at", Some(saved).filter(|saved| !saved.is_empty())),
        ("Training state", (it.training_state_bytes > 0).then(|| bytes(it.training_state_bytes))),
        ("Problem", it.problem.clone()),
    ];
    let present = rows.into_iter().filter_map(|(label, value)| Some((label, value?)));
    present.chain(it.sizing.iter().flat_map(sizing_rows)).collect()
}

fn sizing_rows(Sizing { valid_sizes, layers, per_rank }: &Sizing) -> Vec<(&'static str, String)> {
    let has_experts = valid_sizes.contains_key("etp");
    let mut rows = Vec::new();
    for (label, name) in [("Valid TP", "tp"), ("Valid PP", "pp"), ("Valid EP", "ep"), ("Valid ETP", "etp")] {
        let Some(sizes) = valid_sizes.get(name).filter(|_| has_experts || name != "ep") else { continue };
        let uneven =
            if name == "pp" { format!("; any up to {layers} with uneven stages") } else { String::new() };
        rows.push((label, joined(sizes.iter().map(usize::to_string)) + &uneven));
    }
    for (index, share) in per_rank.iter().enumerate() {
        let experts =
            if has_experts { format!(", EP {}, ETP {}", share.ep, share.etp) } else { String::new() };
        let text = format!("{:>10} at TP {}, PP {}{experts}", bytes(share.bytes as u64), share.tp, share.pp);
        rows.push((if index == 0 { "Per rank" } else { "" }, text));
    }
    rows
}
