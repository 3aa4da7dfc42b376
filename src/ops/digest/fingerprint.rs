//! A few numbers for each position of a forward pass, to be compared within a tolerance.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result, ensure};
use crate::ops::verify::{largest, mix};

/// The length of the fixed sequence.
pub const TOKENS: usize = 16;
/// Relative to the largest logit.
pub const TOLERANCE: f64 = 1e-4;
const PROJECTIONS: usize = 4;

/// The largest magnitude among a position's logits, then their sums under fixed random signs over
/// the root of their number. Such a sum moves by about the RMS change of the logits.
type Row = [f32; 1 + PROJECTIONS];

/// The rows of each output: `main`, `mtp.0` and so on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint(BTreeMap<String, Vec<Row>>);

impl Fingerprint {
    /// Adds the next position of an output.
    pub fn push(&mut self, output: &str, logits: &[f32]) -> Result<()> {
        let mut sums = [0.0; PROJECTIONS];
        for (token, &logit) in logits.iter().enumerate() {
            let signs = mix(token as u64);
            for (bit, sum) in sums.iter_mut().enumerate() {
                *sum += f64::from(if signs >> bit & 1 == 0 { logit } else { -logit });
            }
        }
        let mut row = [largest(logits.iter().copied()); 1 + PROJECTIONS];
        if !row[0].is_finite() {
            return Err(
                Error::damaged("the logits are not finite").hint("`zoo verify` finds the tensor at fault")
            );
        }
        for (value, sum) in row[1..].iter_mut().zip(sums) {
            *value = (sum / (logits.len() as f64).sqrt()) as f32;
        }
        self.0.entry(output.into()).or_default().push(row);
        Ok(())
    }

    /// The largest change from `saved` in each output that both have, over its largest logit.
    pub fn errors(&self, saved: &Self) -> BTreeMap<String, f64> {
        let error = |now: &[Row], saved: &[Row]| {
            let changes = now.as_flattened().iter().zip(saved.as_flattened()).map(|(now, saved)| now - saved);
            match largest(changes) {
                _ if now.len() != saved.len() => f64::INFINITY,
                0.0 => 0.0,
                change => f64::from(change / largest(now.iter().map(|row| row[0]))),
            }
        };
        self.0.iter().filter_map(|(name, now)| Some((name.clone(), error(now, saved.0.get(name)?)))).collect()
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.0.iter().flat_map(|(output, rows)| {
            let line = move |(position, row): (usize, &Row)| {
                format!("{output} {position} {}", row.map(|value| format!("{value:.6e}")).join(" "))
            };
            rows.iter().enumerate().map(line)
        })
    }

    pub fn parse_line(&mut self, line: &str) -> Result<()> {
        let mut words = line.split_whitespace();
        let rows = self.0.entry(words.next().unwrap_or_default().into()).or_default();
        ensure!(words.next() == Some(&rows.len().to_string()), "expected position {}", rows.len());
        let values: Option<Vec<f32>> = words.map(|word| word.parse().ok()).collect();
        rows.push(values.and_then(|values| values.try_into().ok()).context("expected five numbers")?);
        Ok(())
    }
}
