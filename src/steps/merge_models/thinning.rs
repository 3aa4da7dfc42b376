//! Sets some elements of a vector to zero: by their magnitude, at random, or by both.

use super::ranks::{Bound, Ranking};
use super::vectors::{Vectors, magnitude};
use crate::error::Result;
use crate::tensor::vectorized;

pub enum Thinning {
    /// Keeps what lies between two bounds, each given by its number in the [`Ranking`].
    Between { lower: Option<usize>, upper: Option<usize> },
    /// An element's chance to stay rises with its rank, from `chances[0]` to `chances[1]`. Ranks are within the
    /// row if the vectors are read by rows, and else within the tensor.
    Random { seed: u64, chances: [f32; 2], divides: bool },
}

impl Thinning {
    pub const NONE: Self = Self::Between { lower: None, upper: None };
    pub const ALL: Self = Self::Random { seed: 0, chances: [0.0; 2], divides: false };

    /// `values` are of the vector with this `index`, from the element `first` on.
    pub fn apply(
        &self,
        values: &mut [f32],
        first: usize,
        index: usize,
        vectors: &Vectors,
        ranking: &Ranking,
    ) -> Result<()> {
        match *self {
            Self::Between { lower, upper } => {
                for (bound, keeps_above) in [(lower, true), (upper, false)] {
                    if let Some(bound) = bound {
                        cut(values, first, ranking.bounds(vectors)?[bound], keeps_above);
                    }
                }
            }
            Self::Random { seed, chances: [least, most], divides } => {
                let chance = |rank: f32| least + rank * (most - least);
                if least == most {
                    draw(values, seed, first, divides, |_, _| least);
                } else if vectors.by_rows {
                    let ranks = ranks_in(values);
                    draw(values, seed, first, divides, |at, _| chance(ranks[at]));
                } else {
                    let rank_of = ranking.quantiles(vectors, index)?;
                    draw(values, seed, first, divides, |_, value| chance(rank_of(value)));
                }
            }
        }
        Ok(())
    }
}

fn cut(values: &mut [f32], first: usize, Bound { least, turn }: Bound, keeps_above: bool) {
    let (before, after) = values.split_at_mut(turn.saturating_sub(first).min(values.len()));
    vectorized(
        #[inline(always)]
        || {
            for (values, least) in [before, after].into_iter().zip(least) {
                for value in values {
                    *value = if (magnitude(*value) >= least) == keeps_above { *value } else { 0.0 };
                }
            }
        },
    );
}

/// From 0 for the smallest magnitude to 1 for the largest.
fn ranks_in(row: &[f32]) -> Vec<f32> {
    let mut order: Vec<u64> =
        (0..).zip(row).map(|(at, value)| u64::from(magnitude(*value)) << 32 | at).collect();
    order.sort_unstable();
    let mut ranks = vec![0.5; row.len()];
    for (rank, entry) in order.iter().enumerate().filter(|_| row.len() > 1) {
        ranks[*entry as u32 as usize] = rank as f32 / (row.len() - 1) as f32;
    }
    ranks
}

/// Keeps each element by its `chance`, and if it `divides`, divides it by that.
fn draw(values: &mut [f32], seed: u64, first: usize, divides: bool, chance: impl Fn(usize, f32) -> f32) {
    vectorized(
        #[inline(always)]
        || {
            for (at, value) in values.iter_mut().enumerate() {
                let chance = chance(at, *value);
                let kept = if divides { *value / chance } else { *value };
                *value = if uniform(seed, first + at) < chance { kept } else { 0.0 };
            }
        },
    );
}

/// SplitMix64's output at an index. It needs no state, so any thread may draw for any element.
#[inline(always)]
fn uniform(seed: u64, index: usize) -> f32 {
    let mut bits = seed.wrapping_add((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    (bits >> 40) as i32 as f32 / (1 << 24) as f32
}
