//! Finds the magnitudes at given ranks of a tensor's vectors: exactly, and in bounded memory.
//!
//! A first pass counts the magnitudes by their high 15 bits, which shows the *bin* of each rank. A second
//! counts the low 16 bits within that bin. Differences of bf16 weights are often equal, so a rank may lie
//! among *ties*. Their places then decide, as in a stable sort, and one stretch is read again to find which.

use std::collections::BTreeMap;

use super::pass::Pass;
use super::vectors::{Vectors, magnitude};
use crate::error::Result;
use crate::tensor::vectorized;

const BINS: usize = 1 << 15;
const LOW_BITS: u32 = 16;
/// How finely [`Ranking::quantiles`] divides a vector.
const QUANTILES: usize = 64;

/// Which of equal magnitudes count as the larger.
#[derive(Clone, Copy, PartialEq)]
pub enum Ties {
    Earlier,
    Later,
    /// All of them lie above the bound, even if that makes too many.
    All,
}

/// A place in the order of one vector's magnitudes.
#[derive(Clone, Copy)]
pub struct Rank {
    pub vector: usize,
    /// How many elements lie below it. Fewer than all.
    pub below: usize,
    pub ties: Ties,
}

/// What lies above a rank: the magnitudes from `least[0]` up before the flat index `turn`, and from `least[1]` up
/// from there on.
#[derive(Clone, Copy)]
pub struct Bound {
    pub least: [u32; 2],
    pub turn: usize,
}

/// The bin of a rank, and how many of that bin lie below the rank.
type Binned = (u32, usize);
/// For each stretch, how often each value of the low bits occurs in a bin.
type LowBits = BTreeMap<usize, Vec<(u16, u32)>>;
/// A bound that lacks its turn, and if it needs one, the stretch and the number there of the tie at which it lies.
type Unplaced = (Bound, Option<(usize, usize)>);

struct Coarse {
    bins: Vec<Binned>,
    quantiles: Vec<Vec<u32>>,
}

pub struct Ranking {
    ranks: Vec<Rank>,
    coarse: Pass<Vec<Vec<u64>>, Coarse>,
    fine: Pass<Vec<LowBits>, Vec<Unplaced>>,
    placed: Pass<BTreeMap<usize, Bound>, Vec<Bound>>,
}

impl Ranking {
    pub fn new(ranks: Vec<Rank>) -> Self {
        Self { ranks, coarse: Pass::new(), fine: Pass::new(), placed: Pass::new() }
    }

    /// One for each rank.
    pub fn bounds(&self, vectors: &Vectors) -> Result<&[Bound]> {
        if self.ranks.is_empty() {
            return Ok(&[]);
        }
        let unplaced = self.fine(vectors)?;
        let place = |index: usize| place(vectors, self.ranks[index].vector, unplaced[index]);
        let add = |all: &mut BTreeMap<_, _>, index, bound| _ = all.insert(index, bound);
        Ok(self.placed.get(self.ranks.len(), place, add, |all| all.into_values().collect())?)
    }

    /// Roughly the share of a vector's magnitudes that are smaller than a given one. Ties count half.
    pub fn quantiles(&self, vectors: &Vectors, vector: usize) -> Result<impl Fn(f32) -> f32 + use<'_>> {
        let bins = &self.coarse(vectors)?.quantiles[vector];
        Ok(|value| {
            let own = magnitude(value) >> LOW_BITS;
            let places = bins.partition_point(|bin| *bin < own) + bins.partition_point(|bin| *bin <= own);
            places as f32 / (2 * QUANTILES) as f32
        })
    }

    fn coarse(&self, vectors: &Vectors) -> Result<&Coarse> {
        let scan = |stretch| {
            let mut counts = vec![[0u32; BINS]; vectors.models.len()];
            vectors.each_batch(vectors.stretch(stretch), |mut batch| {
                for (counts, vector) in counts.iter_mut().zip(batch.vectors()) {
                    vector.iter().for_each(|value| counts[(magnitude(*value) >> LOW_BITS) as usize] += 1);
                }
                Ok(())
            })?;
            Ok(counts)
        };
        let add = |totals: &mut Vec<Vec<u64>>, _, counts: Vec<[u32; BINS]>| {
            totals.resize_with(counts.len(), || vec![0; BINS]);
            for (totals, counts) in totals.iter_mut().zip(&counts) {
                totals.iter_mut().zip(counts).for_each(|(total, count)| *total += u64::from(*count));
            }
        };
        self.coarse.get(vectors.stretches(), scan, add, |mut totals| {
            for counts in &mut totals {
                (1..BINS).for_each(|bin| counts[bin] += counts[bin - 1]);
            }
            let find = |up_to: &[u64], below: usize| {
                let bin = up_to.partition_point(|count| *count <= below as u64).min(BINS - 1);
                (bin as u32, below - bin.checked_sub(1).map_or(0, |before| up_to[before] as usize))
            };
            let middle = |quantile: usize| (2 * quantile + 1) * vectors.elements() / (2 * QUANTILES);
            let quantiles = |up_to: &Vec<u64>| (0..QUANTILES).map(|it| find(up_to, middle(it)).0).collect();
            Coarse {
                bins: self.ranks.iter().map(|rank| find(&totals[rank.vector], rank.below)).collect(),
                quantiles: totals.iter().filter(|_| self.ranks.is_empty()).map(quantiles).collect(),
            }
        })
    }

    fn fine(&self, vectors: &Vectors) -> Result<&Vec<Unplaced>> {
        let bins = &self.coarse(vectors)?.bins;
        let scan = |stretch| {
            let mut found = vec![(0, Vec::new()); bins.len()];
            vectors.each_batch(vectors.stretch(stretch), |batch| {
                for ((rank, (bin, _)), (zeros, others)) in self.ranks.iter().zip(bins).zip(&mut found) {
                    *zeros += low_bits_in(*bin, batch.vector(rank.vector), others);
                }
                Ok(())
            })?;
            let counted = |(zeros, mut others): (u32, Vec<u16>)| {
                others.sort_unstable();
                let runs = others.chunk_by(|a, b| a == b).map(|run| (run[0], run.len() as u32));
                runs.chain([(0, zeros)]).collect()
            };
            Ok(found.into_iter().map(counted).collect())
        };
        let add = |all: &mut Vec<LowBits>, stretch, counted: Vec<Vec<(u16, u32)>>| {
            all.resize_with(counted.len(), LowBits::new);
            all.iter_mut().zip(counted).for_each(|(of_rank, counted)| _ = of_rank.insert(stretch, counted));
        };
        self.fine.get(vectors.stretches(), scan, add, |all| {
            self.ranks
                .iter()
                .zip(bins)
                .zip(&all)
                .map(|((rank, bin), low)| settle(rank.ties, *bin, low))
                .collect()
        })
    }
}

/// Counts the magnitudes in a bin whose low bits are 0, as most are with bf16. Those of the others go to `others`.
fn low_bits_in(bin: u32, values: &[f32], others: &mut Vec<u16>) -> u32 {
    let count = |(all, zeros): (u32, u32), value: &f32| {
        let bits = magnitude(*value);
        (all + u32::from(bits >> LOW_BITS == bin), zeros + u32::from(bits == bin << LOW_BITS))
    };
    vectorized(
        #[inline(always)]
        || {
            let mut all_zeros = 0;
            for run in values.chunks(64) {
                let (all, zeros) = run.iter().fold((0, 0), count);
                if all > zeros {
                    let in_bin =
                        run.iter().map(|value| magnitude(*value)).filter(|bits| bits >> LOW_BITS == bin);
                    others.extend(in_bin.map(|bits| bits as u16).filter(|low| *low != 0));
                }
                all_zeros += zeros;
            }
            all_zeros
        },
    )
}

fn settle(ties: Ties, (bin, mut below): Binned, by_stretch: &LowBits) -> Unplaced {
    let mut totals = BTreeMap::<u16, usize>::new();
    by_stretch
        .values()
        .flatten()
        .for_each(|(low, count)| *totals.entry(*low).or_default() += *count as usize);
    let (low, equal) = step_to(&mut below, totals).unwrap_or_default();
    let least = bin << LOW_BITS | u32::from(low);
    // A zero that is dropped is still a zero.
    if below == 0 || ties == Ties::All || least == 0 {
        return (Bound { least: [least; 2], turn: 0 }, None);
    }
    let (least, mut before_turn) = match ties {
        Ties::Earlier => ([least, least + 1], equal.saturating_sub(below)),
        _ => ([least + 1, least], below),
    };
    let count_in =
        |counted: &Vec<(u16, u32)>| counted.iter().find(|it| it.0 == low).map_or(0, |it| it.1 as usize);
    let stretch =
        step_to(&mut before_turn, by_stretch.iter().map(|(stretch, counted)| (*stretch, count_in(counted))));
    (Bound { least, turn: 0 }, stretch.map(|(stretch, _)| (stretch, before_turn)))
}

/// The group that holds the item of a `number`, with its size. The number then counts within that group.
fn step_to<T>(number: &mut usize, groups: impl IntoIterator<Item = (T, usize)>) -> Option<(T, usize)> {
    groups.into_iter().find(|(_, size)| number.checked_sub(*size).map(|rest| *number = rest).is_none())
}

fn place(vectors: &Vectors, vector: usize, (mut bound, tie): Unplaced) -> Result<Bound> {
    let Some((stretch, number)) = tie else { return Ok(bound) };
    let (tied, mut seen) = (bound.least[0].min(bound.least[1]), 0);
    vectors.each_batch(vectors.stretch(stretch), |batch| {
        let values = batch.vector(vector);
        let ties = || (batch.first..).zip(values).filter(|(_, value)| magnitude(**value) == tied);
        let count = values.iter().filter(|value| magnitude(**value) == tied).count();
        if (seen..seen + count).contains(&number) {
            bound.turn = ties().nth(number - seen).map_or(0, |(index, _)| index);
        }
        seen += count;
        Ok(())
    })?;
    Ok(bound)
}
