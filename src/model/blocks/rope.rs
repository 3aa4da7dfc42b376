//! Rotary position embeddings: the frequencies of each variant, and their tables.

use std::f64::consts::TAU;
use std::sync::{Arc, Mutex, PoisonError};

use rayon::prelude::*;

use crate::device::Rope;
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, Tensor};

/// A rotation of part of a head. Clones share one table.
#[derive(Clone)]
pub struct Rotary {
    /// How many entries of a head turn.
    pub size: usize,
    pub base: f64,
    pub scaling: Scaling,
    /// These two as in [`Rope`].
    start: usize,
    pub interleaved: bool,
    table: Arc<Mutex<Option<Tensor>>>,
}

/// The rotations of a model's layers without a sliding window, and of those with one.
pub struct Rotaries {
    pub full: Rotary,
    pub sliding: Rotary,
}

impl Rotaries {
    pub fn for_window(&self, window: Option<usize>) -> &Rotary {
        if window.is_some() { &self.sliding } else { &self.full }
    }
}

/// How the frequencies are stretched beyond the `original` context length.
#[derive(Clone, Debug, PartialEq)]
pub enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    /// As `Linear`, but only the first `pairs` turn at all.
    Proportional {
        factor: f64,
        pairs: usize,
    },
    Dynamic {
        factor: f64,
        original: f64,
    },
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original: f64,
    },
    Yarn {
        factor: f64,
        original: f64,
        fast: f64,
        slow: f64,
        truncate: bool,
        gain: f64,
    },
    Long {
        short: Vec<f64>,
        long: Vec<f64>,
        original: f64,
        gain: f64,
    },
}

/// YaRN's correction of the attention's temperature.
pub fn yarn_gain(factor: f64, strength: f64) -> f64 {
    if factor <= 1.0 { 1.0 } else { 0.1 * strength * factor.ln() + 1.0 }
}

/// A [`Rope::table`]. The angle is an f32 in the trainers, and its rounding shows at far positions.
pub fn table_of_angles(
    [rows, pairs]: [usize; 2],
    gain: f64,
    angle: impl Fn(usize, usize) -> f32 + Sync,
) -> Result<Tensor> {
    let turn = |index: usize| {
        let (sin, cos) = f64::from(angle(index / pairs, index % pairs)).sin_cos();
        [(cos * gain) as f32, (sin * gain) as f32]
    };
    let turns: Vec<[f32; 2]> = (0..rows * pairs).into_par_iter().map(turn).collect();
    Tensor::from_bytes(DType::F32, vec![rows, pairs, 2], bytemuck::cast_slice(&turns).to_vec())
}

impl Rotary {
    /// Turns halves, from the start of a head of `head_size`.
    pub fn new(size: usize, head_size: usize, base: f64, scaling: Scaling) -> Result<Self> {
        ensure!(
            size.is_multiple_of(2) && size <= head_size,
            "RoPE cannot turn {size} entries of a head of {head_size}"
        );
        ensure!(base > 0.0, "the RoPE base must be positive, not {base}");
        let scaling = match scaling {
            Scaling::Linear { factor: 1.0 } | Scaling::Yarn { factor: 1.0, gain: 1.0, .. } => Scaling::None,
            Scaling::Long { short, long, .. } if short.len() != size / 2 || long.len() != size / 2 => {
                bail!("LongRoPE's short_factor and long_factor need {} entries each", size / 2)
            }
            other => other,
        };
        Ok(Self { size, base, scaling, start: 0, interleaved: false, table: Arc::default() })
    }

    /// Pairs the halves of a whole head, and turns this `share` of the pairs.
    pub fn proportional(head_size: usize, base: f64, share: f64, factor: f64) -> Result<Self> {
        ensure!(share <= 1.0, "RoPE cannot turn a share of {share} of a head");
        let pairs = (share * head_size as f64 / 2.0) as usize;
        Self::new(head_size, head_size, base, Scaling::Proportional { factor, pairs })
    }

    /// The same frequencies, on other entries of a head.
    pub fn placed(&self, start: usize, interleaved: bool) -> Self {
        Self { start, interleaved, ..self.clone() }
    }

    /// Turns nothing.
    pub fn none() -> Self {
        Self {
            size: 0,
            base: 1.0,
            scaling: Scaling::None,
            start: 0,
            interleaved: false,
            table: Arc::default(),
        }
    }

    /// For a layer that has no RoPE.
    pub fn still(&self) -> Self {
        Self { base: self.base, ..Self::none() }
    }

    /// The rotation of sequences of this length.
    pub fn at(&self, length: usize) -> Result<Rope> {
        let mut kept = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        let table = match kept.as_ref().filter(|table| table.shape()[0] == length) {
            Some(table) => table.clone(),
            None => kept.insert(self.tabulate(length)?).clone(),
        };
        Ok(Rope { table, start: self.start, interleaved: self.interleaved })
    }

    fn tabulate(&self, length: usize) -> Result<Tensor> {
        let frequencies = self.frequencies(length);
        table_of_angles([length, frequencies.len()], self.gain(), |row, pair| row as f32 * frequencies[pair])
    }

    /// Of each pair, in a sequence of this length.
    pub fn frequencies(&self, length: usize) -> Vec<f32> {
        (0..self.size / 2).map(|pair| self.frequency(pair, length)).collect()
    }

    /// The factor on all that it turns.
    pub fn gain(&self) -> f64 {
        match self.scaling {
            Scaling::Yarn { gain, .. } | Scaling::Long { gain, .. } => gain,
            _ => 1.0,
        }
    }

    fn frequency(&self, pair: usize, length: usize) -> f32 {
        let (size, length) = (self.size as f64, length as f64);
        let base = match self.scaling {
            Scaling::Dynamic { factor, original } if length > original => {
                self.base * (factor * length / original - (factor - 1.0)).powf(size / (size - 2.0))
            }
            _ => self.base,
        };
        let period = base.powf(f64::from((2 * pair) as f32 / self.size as f32)) as f32;
        let plain = 1.0 / period;
        // `slowed` is 0 for a pair that keeps its frequency, and 1 for one that is fully stretched.
        let blend = |factor: f64, slowed: f64| {
            let slowed = slowed.clamp(0.0, 1.0);
            (f64::from(plain) * (1.0 - slowed + slowed / factor)) as f32
        };
        match self.scaling {
            Scaling::None | Scaling::Dynamic { .. } => plain,
            Scaling::Proportional { pairs, .. } if pair >= pairs => 0.0,
            Scaling::Linear { factor } | Scaling::Proportional { factor, .. } => blend(factor, 1.0),
            Scaling::Llama3 { factor, low, high, original } => {
                blend(factor, (high - original * f64::from(plain) / TAU) / (high - low))
            }
            Scaling::Yarn { factor, original, fast, slow, truncate, .. } => {
                let pair_that_turns = |times: f64| size * (original / (times * TAU)).ln() / (2.0 * base.ln());
                let (low, high) = (pair_that_turns(fast), pair_that_turns(slow));
                let (low, high) = if truncate { (low.floor(), high.ceil()) } else { (low, high) };
                let (low, high) = (low.max(0.0), high.min(size - 1.0));
                blend(factor, (pair as f64 - low) / if low == high { 0.001 } else { high - low })
            }
            Scaling::Long { ref short, ref long, original, .. } => {
                1.0 / (period * if length > original { long[pair] } else { short[pair] } as f32)
            }
        }
    }
}
