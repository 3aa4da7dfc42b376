//! `zoo dequantize`.

use std::path::PathBuf;

use super::source::SourceArgs;
use super::write::{Account, ShardArgs, WriteArgs};
use super::{Output, Status};
use crate::error::{Result, bail};
use crate::format::{Format, hf};
use crate::open::open;
use crate::steps::dequantize::stack_experts;

#[derive(clap::Args)]
pub struct Args {
    /// A quantized Hugging Face folder or Hub id
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The Hugging Face folder to write
    #[arg(value_name = "DST")]
    destination: PathBuf,
    #[command(flatten)]
    reading: SourceArgs,
    #[command(flatten)]
    shards: ShardArgs,
    #[command(flatten)]
    write: WriteArgs,
}

pub fn run(Args { source, destination, reading, shards, write }: Args, output: &Output) -> Result<Status> {
    let job = write.start(&destination, &reading.inputs(&source)?)?;
    let mut model = open(&source, &reading.options_for(&write)?)?;
    let Some(quantization) = &model.quantization else {
        bail!("{} is not quantized", source.display(); "it can be used as it is");
    };
    let converted = quantization.weights.len();
    let mut account = Account {
        converted,
        copied: model.checkpoint.tensors.len() - converted,
        left_out: quantization.extras.keys().cloned().collect(),
        notes: vec![format!("{converted} weights were {}", quantization.describe())],
        next: Some(reading.verify_pair(&source, &destination)),
        ..Account::new(&model, Format::HuggingFace, output)
    };
    let mut changes = model.export(false, write.dtype)?;
    model.forget_quantization(&mut changes);
    account.add_changes(changes);
    if stack_experts(&mut model)? {
        account.notes.push("the experts are stacked, as transformers needs them".into());
    }
    job.finish(&hf::plan(&model.checkpoint, shards.max_shard_size), account, output)
}
