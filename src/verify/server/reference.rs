//! What the checkpoint predicts at each position that the server gave log-probabilities for.

use std::collections::BTreeMap;
use std::ops::Range;

use rayon::prelude::*;

use super::generation::Sequence;
use crate::context::{Task, progress};
use crate::device::Device;
use crate::error::Result;
use crate::model::{self, Network, Observation, Tokens, Wanted};
use crate::open::Model;

/// What is kept of one row of logits, which arrives in pieces.
#[derive(Clone)]
pub struct Prediction {
    row: usize,
    /// Of the tokens that the server named.
    logits: BTreeMap<u32, f32>,
    largest: f32,
    /// The sum of `exp(logit - largest)`.
    sum: f64,
}

impl Prediction {
    /// Minus infinity for a token that the model does not have.
    pub fn logprob(&self, token: u32) -> f64 {
        f64::from(self.logits[&token]) - f64::from(self.largest) - self.sum.ln()
    }

    pub fn is_finite(&self) -> bool {
        self.largest.is_finite() && self.sum.is_finite()
    }

    fn take(&mut self, columns: &Range<usize>, all_rows: &[f32]) {
        let logits = &all_rows[self.row * columns.len()..][..columns.len()];
        for (token, logit) in self.logits.range_mut(columns.start as u32..columns.end as u32) {
            *logit = logits[*token as usize - columns.start];
        }
        let before = self.largest;
        self.largest = logits.iter().copied().fold(before, f32::max);
        self.sum *= f64::from(before - self.largest).exp();
        self.sum += logits.iter().map(|logit| f64::from((logit - self.largest).exp())).sum::<f64>();
    }
}

/// One pass on each device, with a prediction for each of the sequences' scored steps.
pub fn predict(
    devices: [&dyn Device; 2],
    network: &Network,
    sequences: &[Sequence],
    model: &Model,
) -> Result<[Vec<Prediction>; 2]> {
    let tokens = padded(sequences);
    let blank = blank_predictions(sequences, tokens.length);
    let mut passes = [blank.clone(), blank];
    // Progress counts bytes, so each layer stands for an equal share of the weights.
    let bytes: u64 = model.checkpoint.tensors.values().map(|tensor| 2 * tensor.bytes() as u64).sum();
    let stages = 2 * (1 + network.layers.len() as u64);
    let mut done = 0;
    for (device, predictions) in devices.into_iter().zip(&mut passes) {
        model::run(device, &[network], &tokens, Wanted { hidden: true, logits: true }, &mut |event| {
            if let Observation::Logits { columns, values, .. } = event {
                predictions.par_iter_mut().for_each(|prediction| prediction.take(&columns, &values[0]));
            } else {
                progress(Task::Running)(bytes * done / stages, bytes);
                done += 1;
            }
            Ok(())
        })?;
    }
    Ok(passes)
}

/// A short sequence is filled up by repeating it, which none of its own positions can see.
fn padded(sequences: &[Sequence]) -> Tokens {
    let rows: Vec<Vec<u32>> = sequences.iter().map(|sequence| sequence.tokens().collect()).collect();
    let length = rows.iter().map(Vec::len).max().unwrap_or(0);
    Tokens { ids: rows.iter().flat_map(|row| row.iter().copied().cycle().take(length)).collect(), length }
}

fn blank_predictions(sequences: &[Sequence], length: usize) -> Vec<Prediction> {
    let mut predictions = Vec::new();
    for (index, sequence) in sequences.iter().enumerate() {
        for (position, step) in sequence.scored() {
            let named = step.top.iter().flat_map(|candidate| &candidate.ids).chain([&step.token]);
            predictions.push(Prediction {
                // A token is predicted at the position before its own.
                row: index * length + position - 1,
                logits: named.map(|&token| (token, f32::NEG_INFINITY)).collect(),
                largest: f32::NEG_INFINITY,
                sum: 0.0,
            });
        }
    }
    predictions
}
