//! How near the server's log-probabilities are to the checkpoint's, and whether that is near enough.
//!
//! At each position some tokens are compared: the generated one, and the server's likeliest. The *error* is
//! their mean absolute difference, as a mean over the positions. The *noise* is the same figure for our own
//! pass with an engine's rounding. All figures are in nats.

use serde::Serialize;

use super::generation::Sequence;
use super::reference::Prediction;
use super::reply::Step;
use super::rounding::to_bf16;
use crate::option::TOLERANCE;
use crate::verify::Input;

/// Engines write the log of 0 as -9999, or as the lowest float. Below this, all values count as equal.
const LOWEST_LOGPROB: f64 = -30.0;
/// A server that quantizes the weights to 8 bits, or its cache, stays below this error.
const NEAR: f64 = 0.25;

#[derive(Debug, Serialize)]
pub struct Agreement {
    pub url: String,
    /// The server's name for it.
    pub model: Option<String>,
    pub engine: Option<String>,
    pub device: String,
    pub input: Input,
    pub prompts: usize,
    /// The rounding that the noise is of, in words.
    pub arithmetic: String,
    /// The largest error that passes.
    pub tolerance: f64,
    pub max_kl: Option<f64>,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Debug, Serialize)]
pub struct Figures {
    /// The generated tokens that had log-probabilities.
    pub tokens: usize,
    pub error: f64,
    pub noise: f64,
    /// The error of the generated tokens alone, as RL trainers log it.
    pub sampled_error: f64,
    /// An estimate of KL(server ‖ checkpoint) from the generated tokens.
    pub kl: f64,
}

/// The log-probability of one token at one position.
struct Value {
    token: u32,
    server: f64,
    exact: f64,
    rounded: f64,
}

impl Agreement {
    pub fn failures(&self) -> Vec<String> {
        let (Figures { error, kl, .. }, tolerance) = (&self.figures, self.tolerance);
        let too_far = (*error > tolerance).then(|| {
            format!("the server differs from the checkpoint (error {error:.4}, tolerance {tolerance:.4})")
        });
        let excess_kl = self.max_kl.filter(|most| kl > most);
        too_far.into_iter().chain(excess_kl.map(|most| format!("KL {kl:.2e} is over {most:e}"))).collect()
    }

    pub fn success(&self) -> String {
        let (Figures { tokens, error, .. }, tolerance) = (&self.figures, self.tolerance);
        format!(
            "the server agrees with the checkpoint on {tokens} tokens (error {error:.4}, tolerance {tolerance:.4})"
        )
    }

    /// What an error of this size usually means, if it fails.
    pub(super) fn diagnosis(&self) -> Option<String> {
        let error = Some(self.figures.error).filter(|&error| error > self.tolerance)?;
        let likely = match error < NEAR {
            true => {
                "the two are near: the server may have the weights of another training step, or lack a small part"
            }
            false => "the two are far apart: the server has another model, or loaded this one wrongly",
        };
        Some(format!(
            "{likely}. If it quantizes the weights or the cache itself, give a {TOLERANCE} for that"
        ))
    }
}

impl Figures {
    /// `exact` and `rounded` have a prediction for each scored step.
    pub fn measure(sequences: &[Sequence], exact: &[Prediction], rounded: &[Prediction]) -> Self {
        let steps = sequences.iter().flat_map(Sequence::scored).zip(exact.iter().zip(rounded));
        let positions: Vec<Vec<Value>> =
            steps.map(|((_, step), (exact, rounded))| values_of(step, exact, rounded)).collect();
        let overall =
            |of: fn(&Value) -> f64| mean(positions.iter().map(|values| mean(values.iter().map(of))));
        let log_ratios = || positions.iter().map(|values| values[0].exact - values[0].server);
        Self {
            tokens: positions.len(),
            error: overall(Value::error),
            noise: overall(|value| (value.rounded - value.exact).abs()),
            sampled_error: mean(log_ratios().map(f64::abs)),
            // Schulman's k3, which is never negative.
            kl: mean(log_ratios().map(|log_ratio| log_ratio.exp_m1() - log_ratio)),
        }
    }
}

impl Value {
    fn error(&self) -> f64 {
        (self.server - self.exact).abs()
    }
}

/// The generated token's value, and then those of the other candidates.
fn values_of(step: &Step, exact: &Prediction, rounded: &Prediction) -> Vec<Value> {
    let value = |token: u32, server: f64| {
        let [server, exact, rounded] =
            [server, exact.logprob(token), rounded.logprob(token)].map(|value| value.max(LOWEST_LOGPROB));
        // SGLang takes the softmax in bf16 too when it imitates a trainer, and its values then show that.
        let in_bf16 = |value: f64| f64::from(to_bf16(value as f32));
        let rounded = if in_bf16(server) == server { in_bf16(rounded) } else { rounded };
        Value { token, server, exact, rounded }
    };
    let others = step.top.iter().filter_map(|candidate| {
        // Of the tokens that share a text, the server means the one that is nearest.
        let namesakes = candidate.ids.iter().map(|&token| value(token, candidate.logprob));
        namesakes.min_by(|one, other| one.error().total_cmp(&other.error()))
    });
    let generated = step.logprob.map(|logprob| value(step.token, logprob));
    generated.into_iter().chain(others.filter(|other| other.token != step.token)).collect()
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}
