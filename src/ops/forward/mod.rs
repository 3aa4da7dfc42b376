//! `zoo forward`, and the way from an opened model to its forward pass.

mod file;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Instant;

use rayon::prelude::*;
use serde::Serialize;

use self::file::ResultFile;
pub use self::file::check_destination;
pub use self::text::tokenize;
use super::open::Model;
use crate::checkpoint::Tensors;
use crate::device::Device;
use crate::engine::{Progress, check_stop};
use crate::error::{Result, some_of};
use crate::format::Format;
use crate::gptq;
use crate::mapping::Section;
use crate::model::{self, Event, Network, Stage, Tokens, Wanted};
use crate::quant::Int4;
use crate::tensor::{DType, Tensor, settle};

/// Whether a model runs on Megatron's tensors, rather than on its Hugging Face view.
pub fn is_megatron(model: &Model) -> bool {
    matches!(model.format, Format::TorchDist | Format::Legacy)
}

/// The pass for the layout in which a model is stored.
pub fn network(model: &Model) -> Result<Network> {
    if !is_megatron(model) {
        return hf_network(model);
    }
    let (saved, flags) = (model.stored.args.as_ref(), model.expected_args()?);
    model::megatron::read(&model.stored.tensors, saved, &flags, &model.checkpoint.config)
}

/// The Hugging Face pass, whatever the model is stored as.
pub fn hf_network(model: &Model) -> Result<Network> {
    let mut tensors = model.checkpoint.tensors.clone();
    let mapped = model.mapped()?;
    // What the mapping ignores within a layer may still count in transformers, so the pass decides on that.
    let mut apart = model.check()?;
    apart.retain(|name| !name.contains("layers.") && !name.ends_with(".inv_freq"));
    let tower = mapped.layout.tensors_of(Section::Vision, &model.checkpoint.tensors).map(|(name, _)| name);
    for name in apart.iter().chain(tower) {
        tensors.remove(name);
    }
    let mut network = model::hf::read(&tensors, &model.checkpoint.config, &model.expected_args()?)?;
    if !apart.is_empty() {
        network.notes.push(format!("the forward pass leaves out {}, as the mapping does", some_of(&apart)));
    }
    Ok(network)
}

/// What `zoo forward` did.
#[derive(Serialize)]
pub struct Account {
    pub out: PathBuf,
    /// `huggingface` or `megatron`.
    pub pass: &'static str,
    pub device: String,
    pub tokens: usize,
    /// The shapes of the tensors in the file.
    pub tensors: BTreeMap<String, Vec<usize>>,
    /// The token with the largest logit at the last position.
    pub next_token: usize,
    /// The first of the tensors to hold NaN or infinity.
    pub not_finite: Option<String>,
    pub seconds: f64,
    /// Each repeat of the pass alone, on resident weights.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pass_seconds: Vec<f64>,
    pub notes: Vec<String>,
}

pub struct Options<'a> {
    pub out: &'a Path,
    /// Whether each layer's output is written too.
    pub hidden: bool,
    pub repeat: usize,
}

fn hidden_name(stage: Stage) -> String {
    match stage {
        Stage::Embedding => "embedding".into(),
        Stage::Layer(index) => format!("hidden.{index}"),
        Stage::Mtp(index) => format!("mtp_hidden.{index}"),
    }
}

fn logits_name(mtp: Option<usize>) -> String {
    mtp.map_or("logits".into(), |index| format!("mtp_logits.{index}"))
}

/// Empty tensors with the names and shapes of the results.
fn results(network: &Network, tokens: usize, hidden: bool) -> Tensors {
    let (layers, mtp) = (0..network.layers.len(), 0..network.mtp.len());
    let stages =
        [Stage::Embedding].into_iter().chain(layers.map(Stage::Layer)).chain(mtp.clone().map(Stage::Mtp));
    let outputs = stages.filter(|_| hidden).map(|stage| (hidden_name(stage), network.hidden_size()));
    let logits = [None].into_iter().chain(mtp.map(Some)).map(|mtp| (logits_name(mtp), network.vocab()));
    let floats =
        outputs.chain(logits).map(|(name, width)| (name, Tensor::zeros(DType::F32, vec![tokens, width])));
    floats.chain([("input_ids".into(), Tensor::zeros(DType::I64, vec![tokens]))]).collect()
}

/// Runs one sequence and writes the results.
pub fn forward(model: &Model, ids: Vec<u32>, device: &dyn Device, options: &Options) -> Result<Account> {
    let (network, tokens) = (network(model)?, Tokens { length: ids.len(), ids });
    tokens.check(network.vocab())?;
    let results = results(&network, tokens.length, options.hidden);
    let file = ResultFile::create(options.out, &results)?;
    file.write(
        "input_ids",
        &tokens.ids.iter().flat_map(|&id| i64::from(id).to_le_bytes()).collect::<Vec<_>>(),
    )?;
    if options.repeat > 0 {
        device.keep_weights();
    }

    let (start, mut not_finite, mut best) = (Instant::now(), None, (f32::NEG_INFINITY, 0));
    let wanted = Wanted { hidden: options.hidden, logits: true };
    model::run(device, &[&network], &tokens, wanted, &mut |event| {
        let (name, columns, values) = match event {
            Event::Hidden { stage, values } => (hidden_name(stage), 0..network.hidden_size(), &values[0]),
            Event::Logits { mtp, columns, values } => (logits_name(mtp), columns, &values[0]),
        };
        if name == logits_name(None) {
            let last = values[values.len() - columns.len()..].iter().copied().zip(columns.clone());
            best = last.fold(best, |best, next| if next.0 > best.0 { next } else { best });
        }
        let finite =
            || values.par_chunks(1 << 16).all(|run| run.iter().fold(true, |all, x| all & x.is_finite()));
        let (written, finite) = rayon::join(|| file.write_columns(&name, columns, values), finite);
        if !finite {
            not_finite.get_or_insert(name);
        }
        written
    })?;
    let seconds = start.elapsed().as_secs_f64();
    let timed = |_| {
        let start = Instant::now();
        model::run(device, &[&network], &tokens, Wanted { hidden: false, logits: false }, &mut |_| Ok(()))?;
        Ok(start.elapsed().as_secs_f64())
    };
    let pass_seconds = (0..options.repeat).map(timed).collect::<Result<_>>()?;
    settle(model.stored.tensors.values())?;
    check_stop()?;
    file.commit()?;

    Ok(Account {
        out: options.out.into(),
        pass: if is_megatron(model) { "megatron" } else { "huggingface" },
        device: device.name(),
        tokens: tokens.length,
        tensors: results.into_iter().map(|(name, tensor)| (name, tensor.shape().to_vec())).collect(),
        next_token: best.1,
        not_finite,
        seconds,
        pass_seconds,
        notes: [network.notes, device.take_notes()].concat(),
    })
}

/// The text that GPTQ learns from.
pub struct Calibration {
    pub file: PathBuf,
    pub samples: usize,
    pub seq_len: usize,
    /// An existing folder for files that have no names.
    pub scratch: PathBuf,
}

/// GPTQ for the `chosen` weights, which go by their Hugging Face names, experts one by one.
pub fn calibrate(
    model: &Model,
    chosen: &BTreeSet<String>,
    int4: Int4,
    calibration: &Calibration,
    device: &dyn Device,
    progress: &Progress,
) -> Result<gptq::Outcome> {
    let Calibration { file, samples, seq_len, scratch } = calibration;
    let texts = text::calibration_tokens(&model.checkpoint, file, *samples, *seq_len)?;
    let outcome = gptq::quantize(device, hf_network(model)?, &texts, chosen, int4, scratch, progress)?;
    settle(model.stored.tensors.values())?;
    Ok(outcome)
}
