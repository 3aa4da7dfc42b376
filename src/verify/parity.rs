//! Runs networks side by side on the same tokens and measures how far they drift apart.

use std::ops::Range;

use rayon::prelude::*;
use serde::Serialize;

use super::difference::{largest, sum_pairs};
use crate::device::Device;
use crate::error::Result;
use crate::model::{self, Network, Observation, Stage, Tokens, Wanted};
use crate::tensor::vectorized;

/// How far two networks agree. [`measure`] fills it in.
#[derive(Debug, Default, Serialize)]
pub struct Parity {
    /// Their places among those that are run.
    #[serde(skip)]
    networks: [usize; 2],
    pub title: String,
    pub tolerance: Option<f64>,
    /// The first stage whose error is over the tolerance, and its number if it is a decoder layer.
    pub first_divergent_stage: Option<String>,
    pub first_divergent_layer: Option<usize>,
    /// Those of the language model, and then those of its vision tower.
    pub stages: Vec<Drift>,
    /// The main logits, then those of each MTP layer.
    pub logits: Vec<Logits>,
}

/// The error after one stage of the pass.
#[derive(Debug, Serialize)]
pub struct Drift {
    pub name: String,
    pub layer: Option<usize>,
    /// For hidden states, the largest relative L2 error of a token. For logits, the largest error
    /// over the largest logit.
    pub error: f64,
    /// How many tokens have an error over the tolerance.
    pub tokens_over: usize,
}

#[derive(Debug, Serialize)]
pub struct Logits {
    pub name: String,
    pub error: f64,
    /// KL(first ‖ second) in nats, as a mean over the tokens.
    pub kl: f64,
    pub top1_agreement: f64,
}

impl Logits {
    /// Whether they are a language model's. KL and top-1 say nothing of one score, or of hidden states.
    pub fn are_of_tokens(&self) -> bool {
        self.name.contains("logits")
    }
}

impl Parity {
    pub(super) fn new(title: String, networks: [usize; 2], tolerance: Option<f64>) -> Self {
        Self { title, networks, tolerance, ..Self::default() }
    }

    /// The first stage over the tolerance or, where there is none, the first that is not finite.
    pub fn divergent(&self) -> Option<&Drift> {
        self.stages.iter().find(|stage| stage.tokens_over > 0)
    }

    /// Adds a stage, given the result of every network in rows of `width`.
    pub(super) fn record_rows(
        &mut self,
        name: String,
        layer: Option<usize>,
        values: &[Vec<f32>],
        width: usize,
    ) {
        let [ours, theirs] = self.networks.map(|network| values[network].par_chunks(width));
        let errors: Vec<f64> = ours.zip(theirs).map(|(ours, theirs)| relative_error(ours, theirs)).collect();
        self.record(name, layer, errors.into_iter());
    }

    /// Adds a stage, given the error of each token, and returns the largest.
    fn record(&mut self, name: String, layer: Option<usize>, errors: impl Iterator<Item = f64>) -> f64 {
        let (mut largest, mut tokens_over) = (0.0f64, 0);
        for error in errors.map(|error| if error.is_nan() { f64::INFINITY } else { error }) {
            largest = largest.max(error);
            tokens_over += usize::from(error > self.tolerance.unwrap_or(f64::MAX));
        }
        if tokens_over > 0 && self.divergent().is_none() {
            (self.first_divergent_stage, self.first_divergent_layer) = (Some(name.clone()), layer);
        }
        self.stages.push(Drift { name, layer, error: largest, tokens_over });
        largest
    }
}

/// A [`Parity`], while the results come in.
struct Meter {
    parity: Parity,
    /// For each token, the logits that are under way.
    positions: Vec<Position>,
}

impl Meter {
    fn take_hidden(&mut self, stage: Stage, values: &[Vec<f32>]) {
        let width = values[0].len() / self.positions.len();
        let layer = if let Stage::Layer(layer) = stage { Some(layer) } else { None };
        self.parity.record_rows(stage.to_string(), layer, values, width);
    }

    fn take_logits(&mut self, columns: &Range<usize>, values: &[Vec<f32>]) {
        let [ours, theirs] = self.parity.networks.map(|network| values[network].par_chunks(columns.len()));
        let rows = ours.zip(theirs).zip(&mut self.positions);
        rows.for_each(|((ours, theirs), position)| take_piece(position, columns.start, ours, theirs));
    }

    fn end_logits(&mut self, output: &str, mtp: Option<usize>) {
        let name = mtp.map_or(output.into(), |layer| format!("MTP {output} {layer}"));
        let tokens = &self.positions;
        let scale = f64::from(largest(tokens.iter().map(|token| token.magnitude)));
        let errors = tokens.iter().map(|token| ratio(token.error.into(), scale));
        let error = self.parity.record(name.clone(), None, errors);
        let mean = |of: fn(&Position) -> f64| tokens.iter().map(of).sum::<f64>() / tokens.len() as f64;
        let agrees = |token: &Position| f64::from(token.sides[0].top == token.sides[1].top);
        self.parity.logits.push(Logits { name, error, kl: mean(Position::kl), top1_agreement: mean(agrees) });
        self.positions.fill(Position::START);
    }
}

/// Measures all the `pairs` in one run.
pub fn measure(
    device: &dyn Device,
    networks: &[&Network],
    tokens: &Tokens,
    pairs: Vec<Parity>,
    stage_done: &mut dyn FnMut(),
) -> Result<Vec<Parity>> {
    let meter = |parity| Meter { parity, positions: vec![Position::START; tokens.ids.len()] };
    let mut meters: Vec<Meter> = pairs.into_iter().map(meter).collect();
    model::run(device, networks, tokens, Wanted { hidden: true, logits: true }, &mut |event| {
        match event {
            Observation::Hidden { stage, values } => {
                meters.iter_mut().for_each(|meter| meter.take_hidden(stage, values));
                stage_done();
            }
            Observation::Logits { mtp, columns, values } => {
                meters.iter_mut().for_each(|meter| meter.take_logits(&columns, values));
                if columns.end == networks[0].outputs() {
                    meters.iter_mut().for_each(|meter| meter.end_logits(networks[0].output_name(), mtp));
                }
            }
        }
        Ok(())
    })?;
    Ok(meters.into_iter().map(|meter| meter.parity).collect())
}

/// No error is 0, even of something whose size is 0.
fn ratio(error: f64, size: f64) -> f64 {
    if error == 0.0 { 0.0 } else { error / size }
}

fn relative_error(ours: &[f32], theirs: &[f32]) -> f64 {
    vectorized(
        #[inline(always)]
        move || {
            let error = sum_pairs(ours, theirs, |ours, theirs| (theirs - ours) * (theirs - ours));
            ratio(error, sum_pairs(ours, theirs, |ours, _| ours * ours)).sqrt()
        },
    )
}

/// What is known of one token's two rows of logits, from the pieces seen so far.
#[derive(Clone, Copy)]
struct Position {
    sides: [Softmax; 2],
    /// The sum of `exp(ours - largest) * (ours - theirs)`.
    gap: f64,
    /// The largest difference, and the largest of our logits.
    error: f32,
    magnitude: f32,
}

#[derive(Clone, Copy)]
struct Softmax {
    top: usize,
    largest: f32,
    /// The sum of `exp(logit - largest)`.
    sum: f64,
}

impl Position {
    const START: Self = Self {
        sides: [Softmax { top: 0, largest: f32::NEG_INFINITY, sum: 0.0 }; 2],
        gap: 0.0,
        error: 0.0,
        magnitude: 0.0,
    };

    fn kl(&self) -> f64 {
        let [ours, theirs] = self.sides.map(|side| f64::from(side.largest) + side.sum.ln());
        let kl = self.gap / self.sides[0].sum + theirs - ours;
        if kl.is_nan() { f64::INFINITY } else { kl.max(0.0) }
    }
}

impl Softmax {
    /// Moves to the largest logit of a piece if that is larger, and returns what this did to the sum.
    #[inline(always)]
    fn raise(&mut self, first: usize, logits: &[f32]) -> f64 {
        let largest = logits.iter().copied().fold(self.largest, f32::max);
        if largest == self.largest {
            return 1.0;
        }
        let shrink = (f64::from(self.largest) - f64::from(largest)).exp();
        let top = first + logits.iter().position(|&logit| logit == largest).unwrap_or(0);
        *self = Self { top, largest, sum: self.sum * shrink };
        shrink
    }
}

/// Takes in the logits from column `first` on.
fn take_piece(position: &mut Position, first: usize, ours: &[f32], theirs: &[f32]) {
    vectorized(
        #[inline(always)]
        move || {
            let Position { sides: [our, their], gap, error, magnitude } = position;
            *error = error.max(largest(ours.iter().zip(theirs).map(|(ours, theirs)| theirs - ours)));
            *magnitude = magnitude.max(largest(ours.iter().copied()));
            *gap *= our.raise(first, ours);
            their.raise(first, theirs);
            for (&ours, &theirs) in ours.iter().zip(theirs) {
                let weight = f64::from((ours - our.largest).exp());
                our.sum += weight;
                their.sum += f64::from((theirs - their.largest).exp());
                *gap += weight * f64::from(ours - theirs);
            }
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_of_any_size_give_the_kl_of_whole_rows() {
        let mut random = fastrand::Rng::with_seed(1);
        let ours: Vec<f32> = (0..100).map(|_| 90.0 + 8.0 * random.f32()).collect();
        let theirs: Vec<f32> = ours.iter().map(|logit| logit - 50.0 + random.f32()).collect();
        let shares = |logits: &[f32]| -> Vec<f64> {
            let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
            logits.iter().map(|&logit| f64::from(logit).exp() / total).collect()
        };
        let expected: f64 = shares(&ours).iter().zip(shares(&theirs)).map(|(p, q)| p * (p / q).ln()).sum();
        for piece in [1, 7, 100] {
            let mut position = Position::START;
            for (index, (ours, theirs)) in ours.chunks(piece).zip(theirs.chunks(piece)).enumerate() {
                take_piece(&mut position, index * piece, ours, theirs);
            }
            assert!((position.kl() - expected).abs() < 1e-5, "{} for {expected}", position.kl());
            assert!(ours.iter().all(|&logit| logit <= ours[position.sides[0].top]));
        }
    }
}
