//! A few numbers for each position of a forward pass, to be compared within a tolerance.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::device::Device;
use crate::error::{AddContext, Error, Result, ensure};
use crate::model::{self, Network, Observation, Tokens, Wanted, split_mix};
use crate::verify::largest;

/// The seed and the length of the fixed sequence.
const SEED: u64 = 0;
const TOKENS: usize = 16;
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
    pub fn of(network: &Network, device: &dyn Device) -> Result<Self> {
        let tokens = Tokens::seeded(SEED, TOKENS, network.vocab());
        let (mut rows, mut fingerprint) = (vec![Vec::new(); TOKENS], Self::default());
        model::run(device, &[network], &tokens, Wanted { hidden: false, logits: true }, &mut |event| {
            let Observation::Logits { mtp, columns, values } = event else { return Ok(()) };
            for (row, piece) in rows.iter_mut().zip(values[0].chunks(columns.len())) {
                row.extend_from_slice(piece);
                if columns.end == network.outputs() {
                    fingerprint.push(&mtp.map_or("main".into(), |layer| format!("mtp.{layer}")), row)?;
                    row.clear();
                }
            }
            Ok(())
        })?;
        Ok(fingerprint)
    }

    /// Adds the next position of an output.
    fn push(&mut self, output: &str, logits: &[f32]) -> Result<()> {
        let mut sums = [0.0; PROJECTIONS];
        for (token, &logit) in logits.iter().enumerate() {
            let signs = split_mix(token as u64);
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

    /// The largest change from `saved` in each output, over its largest logit. It is infinite for an
    /// output that `saved` lacks, in whole or in part.
    pub fn errors(&self, saved: &Self) -> BTreeMap<String, f64> {
        let error = |now: &[Row], saved: &[Row]| {
            let changes = now.as_flattened().iter().zip(saved.as_flattened()).map(|(now, saved)| now - saved);
            match largest(changes) {
                _ if now.len() != saved.len() => f64::INFINITY,
                0.0 => 0.0,
                change => f64::from(change / largest(now.iter().map(|row| row[0]))),
            }
        };
        let saved = |name| saved.0.get(name).map(Vec::as_slice).unwrap_or_default();
        self.0.iter().map(|(name, now)| (name.clone(), error(now, saved(name)))).collect()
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
