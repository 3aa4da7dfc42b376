//! Runs one step of a diffusion transformer and writes its results.

use std::time::Instant;

use super::file::{ResultFile, SAMPLE};
use super::report::{ForwardReport, all_finite};
use super::{Input, Request, TensorType, transformer};
use crate::checkpoint::Tensors;
use crate::context::check_cancelled;
use crate::error::{Result, bail};
use crate::model::diffusion::{self, Batch, StepStage};
use crate::open::Model;
use crate::option::INPUTS;
use crate::tensor::{DType, Tensor, settle};

fn name_of(stage: StepStage) -> String {
    match stage {
        StepStage::Embedding => "embedding".into(),
        StepStage::Block(index) => format!("hidden.{index}"),
        StepStage::Output => SAMPLE.into(),
    }
}

pub fn run(model: &Model, input: Input, request: &Request) -> Result<ForwardReport> {
    let (Request { device, out, hidden, repeat }, transformer) = (*request, &transformer(model)?);
    let Input::Tensors(tensors) = input else {
        bail!("a diffusion transformer reads no tokens"; "give the arguments of its forward with {INPUTS}");
    };
    let batch = Batch::of_tensors(tensors, transformer)?;
    let [samples, tokens] = batch.shape();
    let wanted: fn(StepStage) -> bool = if hidden { |_| true } else { |stage| stage == StepStage::Output };
    let blank = |(stage, width)| (name_of(stage), Tensor::zeros(DType::F32, vec![samples, tokens, width]));
    let results: Tensors =
        transformer.stages().into_iter().filter(|(stage, _)| wanted(*stage)).map(blank).collect();
    let file = ResultFile::create(out, &results)?;

    let mut first_not_finite = None;
    let mut timed = |wanted| -> Result<f64> {
        let start = Instant::now();
        diffusion::run(device, &[transformer], &batch, wanted, &mut |sample, stage, values| {
            if !all_finite(&values[0]) {
                first_not_finite.get_or_insert(name_of(stage));
            }
            file.write_row(&name_of(stage), sample, &values[0])
        })?;
        Ok(start.elapsed().as_secs_f64())
    };
    let seconds = timed(wanted)?;
    let repeat_seconds = (0..repeat).map(|_| timed(|_| false)).collect::<Result<_>>()?;
    settle(model.stored.tensors.values())?;
    check_cancelled()?;
    file.commit()?;

    Ok(ForwardReport {
        destination: out.display().to_string(),
        pass: "diffusion",
        device: device.name(),
        tokens: samples * tokens,
        tensors: results.into_iter().map(|(name, tensor)| (name, TensorType::of(&tensor))).collect(),
        next_token: None,
        scores: None,
        first_not_finite,
        seconds,
        repeat_seconds,
        notes: device.take_notes(),
    })
}
