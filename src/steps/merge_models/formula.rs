//! The arithmetic that gives one tensor of a merge.
//!
//! Every method is `base + lambda * combination(weight * thinned vector, …)`, in f32 and rounded once.

use std::collections::BTreeMap;

use super::pass::Pass;
use super::ranks::Ranking;
use super::thinning::Thinning;
use super::vectors::{Batch, Vectors};
use crate::error::Result;
use crate::tensor::{DType, Scratch, Tensor, from_f32, sum_over, vectorized};

/// With a larger cosine, an arc is taken for a straight line.
const NEARLY_PARALLEL: f64 = 0.9995;

pub struct Formula {
    pub vectors: Vectors,
    /// One for each vector.
    pub terms: Vec<Term>,
    pub ranking: Ranking,
    pub combination: Combination,
    pub lambda: f32,
    /// Whether a thinned vector is scaled back to its L1 norm.
    pub restores_norms: bool,
}

pub struct Term {
    pub weight: f32,
    pub thinning: Thinning,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Combination {
    Sum {
        divisor: f32,
    },
    /// The sum of the terms that have the sign of the sum of all, or of the majority.
    ElectedSign {
        counts_votes: bool,
        normalizes: bool,
    },
    /// The mean of the terms whose magnitude is above `epsilon`.
    MeanOfChanged {
        epsilon: f32,
    },
    /// A point on the arc between two vectors.
    Arc {
        t: f64,
    },
    /// The mean, shrunk by how far the vectors point apart.
    Stock,
}

/// A formula with the factors that it needs from a first pass.
struct Merger {
    formula: Formula,
    factors: Pass<BTreeMap<usize, Vec<f64>>, Vec<f64>>,
}

impl Formula {
    pub fn into_tensor(self, dtype: DType, shape: Vec<usize>) -> Result<Tensor> {
        let (inputs, elements) = (self.vectors.tensors().cloned().collect(), self.vectors.elements());
        let merger = Merger { formula: self, factors: Pass::new() };
        let flat = Tensor::computed(dtype, vec![elements], inputs, move |region, out| {
            let (wanted, size, factors) = (region.range(0), dtype.size(), merger.factors()?);
            merger.formula.vectors.each_batch(wanted.clone(), |mut batch| {
                merger.formula.merge(&mut batch, factors)?;
                let start = wanted.start.max(batch.first);
                let values = &batch.base[start - batch.first..batch.base.len().min(wanted.end - batch.first)];
                from_f32(dtype, values, &mut out[(start - wanted.start) * size..][..values.len() * size])
            })
        });
        flat.reshape(shape)
    }

    fn thin(&self, batch: &mut Batch) -> Result<()> {
        let first = batch.first;
        let mut vectors = batch.vectors().zip(&self.terms).enumerate();
        vectors.try_for_each(|(index, (values, term))| {
            term.thinning.apply(values, first, index, &self.vectors, &self.ranking)
        })
    }

    /// Turns the batch's base into the result.
    fn merge(&self, batch: &mut Batch, factors: Option<&[f64]>) -> Result<()> {
        let of_row =
            (self.vectors.by_rows && self.combination == Combination::Stock).then(|| stock(&products(batch)));
        self.thin(batch)?;
        let factors = of_row.as_deref().or(factors).unwrap_or_default();
        let len = batch.base.len();
        let mut room = Scratch::<f32>::new(5 * len);
        let (change, room) = room.split_at_mut(len);
        vectorized(
            #[inline(always)]
            || {
                self.combine(batch, factors, change, room);
                batch.base.iter_mut().zip(&*change).for_each(|(base, change)| *base += change * self.lambda);
            },
        );
        batch.infinities.iter().for_each(|&(at, value)| batch.base[at] = value);
        Ok(())
    }

    #[inline(always)]
    fn combine(&self, batch: &mut Batch, factors: &[f64], sums: &mut [f32], room: &mut [f32]) {
        if let (Combination::Arc { .. }, [first, second]) = (self.combination, factors) {
            // In f32, the factors and the products would each add a rounding.
            for ((sum, a), b) in sums.iter_mut().zip(batch.vector(0)).zip(batch.vector(1)) {
                *sum = (first * f64::from(*a) + second * f64::from(*b)) as f32;
            }
            return;
        }
        for (values, factor) in batch.vectors().zip(factors) {
            values.iter_mut().for_each(|value| *value *= *factor as f32);
        }
        let (terms, len) = (batch.vectors().zip(self.terms.iter().map(|term| term.weight)), sums.len());
        sums.fill(0.0);
        match self.combination {
            Combination::ElectedSign { counts_votes, normalizes } => {
                room.fill(0.0);
                let (totals, weights) = room.split_at_mut(2 * len);
                let ((up, down), (up_weights, down_weights)) =
                    (totals.split_at_mut(len), weights.split_at_mut(len));
                let (down, down_weights) = (&mut down[..len], &mut down_weights[..len]);
                for (values, weight) in terms {
                    for (at, value) in values[..len].iter().enumerate() {
                        let term = value * weight;
                        let (is_up, is_down) = (f32::from(term > 0.0), f32::from(term < 0.0));
                        sums[at] += if counts_votes { is_up - is_down } else { term };
                        up[at] += term * is_up;
                        down[at] += term * is_down;
                        up_weights[at] += weight * is_up;
                        down_weights[at] += weight * is_down;
                    }
                }
                for at in 0..len {
                    let (both, weights) = ([down[at], up[at]], [down_weights[at], up_weights[at]]);
                    let (sum, weight) =
                        if sums[at] >= 0.0 { (both[1], weights[1]) } else { (both[0], weights[0]) };
                    sums[at] = sum / if normalizes && weight != 0.0 { weight } else { 1.0 };
                }
            }
            Combination::MeanOfChanged { epsilon } => {
                let counts = &mut room[..len];
                counts.fill(0.0);
                for (values, _) in terms {
                    for ((sum, count), value) in sums.iter_mut().zip(&mut *counts).zip(&*values) {
                        let is_changed = f32::from(value.abs() > epsilon);
                        *sum += value * is_changed;
                        *count += is_changed;
                    }
                }
                sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum /= count.max(1.0));
            }
            combination => {
                for (values, weight) in terms {
                    sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += value * weight);
                }
                if let Combination::Sum { divisor } = combination {
                    sums.iter_mut().for_each(|sum| *sum /= divisor);
                }
            }
        }
    }
}

impl Merger {
    /// A factor on each thinned vector, if the formula needs sums over the whole tensor.
    fn factors(&self) -> Result<Option<&[f64]>> {
        let formula = &self.formula;
        let norms =
            |batch: &mut Batch| Vec::from_iter(batch.vectors().map(|it| sum_over(it, it, |a, _| a.abs())));
        Ok(Some(match formula.combination {
            Combination::Arc { t } => self.of_sums(|batch| Ok(products(batch)), |sums| arc(sums, t))?,
            Combination::Stock if !formula.vectors.by_rows => {
                self.of_sums(|batch| Ok(products(batch)), stock)?
            }
            _ if formula.restores_norms => self.of_sums(
                |batch| Ok([norms(batch), formula.thin(batch).map(|()| norms(batch))?].concat()),
                |sums| {
                    let (before, after) = sums.split_at(sums.len() / 2);
                    let factor = |(before, after): (&f64, &f64)| {
                        if before.min(*after) < 1e-7 { 1.0 } else { before / after }
                    };
                    before.iter().zip(after).map(factor).collect()
                },
            )?,
            _ => return Ok(None),
        }))
    }

    fn of_sums(
        &self,
        sums: impl Fn(&mut Batch) -> Result<Vec<f64>>,
        factors: impl Fn(&[f64]) -> Vec<f64>,
    ) -> Result<&[f64]> {
        let vectors = &self.formula.vectors;
        let add = |totals: &mut Vec<f64>, sums: Vec<f64>| {
            totals.resize(sums.len(), 0.0);
            totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
        };
        let scan = |stretch| {
            let mut totals = Vec::new();
            vectors.each_batch(vectors.stretch(stretch), |mut batch| {
                sums(&mut batch).map(|it| add(&mut totals, it))
            })?;
            Ok(totals)
        };
        // The stretches are added in their order, whichever thread finished first.
        let keep = |all: &mut BTreeMap<_, _>, stretch, sums| _ = all.insert(stretch, sums);
        Ok(self.factors.get(vectors.stretches(), scan, keep, |all| {
            let mut totals = Vec::new();
            all.into_values().for_each(|sums| add(&mut totals, sums));
            factors(&totals)
        })?)
    }
}

/// The dot product of each two vectors, as a square matrix of which only the upper half is filled.
fn products(batch: &mut Batch) -> Vec<f64> {
    let count = batch.vectors().len();
    let product = |i, j| if i <= j { sum_over(batch.vector(i), batch.vector(j), |a, b| a * b) } else { 0.0 };
    (0..count * count).map(|at| product(at / count, at % count)).collect()
}

fn arc(products: &[f64], t: f64) -> Vec<f64> {
    let norm = |square: f64| if square.sqrt() > 1e-8 { square.sqrt() } else { 1.0 };
    let cosine = products[1] / norm(products[0]) / norm(products[3]);
    let angle = cosine.acos();
    let factor =
        |share: f64| if cosine.abs() > NEARLY_PARALLEL { share } else { (share * angle).sin() / angle.sin() };
    vec![factor(1.0 - t), factor(t)]
}

fn stock(products: &[f64]) -> Vec<f64> {
    let count = products.len().isqrt();
    let norm = |index: usize| products[index * count + index].sqrt();
    let cosine =
        |(i, j): (usize, usize)| (products[i * count + j] / (norm(i) * norm(j)).max(1e-6)).clamp(-1.0, 1.0);
    let pairs = (0..count).flat_map(|j| (0..j).map(move |i| (i, j)));
    let mean = pairs.map(cosine).sum::<f64>() / (count * (count - 1) / 2) as f64;
    // Vectors that cancel out give no estimate, and the base stays.
    let spread = 1.0 + (count - 1) as f64 * mean;
    vec![if spread.abs() < 1e-6 { 0.0 } else { mean / spread }; count]
}
