//! Rounds a weight so that its outputs on the calibration inputs change least.
//!
//! With the inputs' Gram matrix as `L · Lᵀ`, the squared error of a row's outputs is `‖e · L‖²`, where
//! `e` is the row minus its rounding. Entry `j` of `e · L` depends only on columns `j` and later, so the
//! columns are rounded from last to first, each towards what cancels the errors made so far. This is
//! GPTQ without its inverse.

use rayon::prelude::*;

use super::cholesky;
use crate::device::cpu::product::{View, multiply};
use crate::error::{Result, bail, ensure};
use crate::option::METHOD;
use crate::quant::{Grid, Rounding};
use crate::tensor::{Region, Tensor};

/// Rows of the weight that are rounded together, and columns between two matrix products.
const ROWS: usize = 32;
const BLOCK: usize = 64;
/// What is added to the diagonal, as a share of its mean, given plenty of tokens.
const DAMPING: f32 = 0.01;

/// The sum of `xᵀ · x` over a linear layer's inputs.
pub struct Gram {
    pub sum: Vec<f32>,
    pub tokens: usize,
}

pub struct Solver {
    /// The weight's columns, ordered by the size of their inputs. The last, with the largest, is rounded first.
    order: Vec<usize>,
    /// `L`, in that order.
    factor: Vec<f32>,
    /// What a squared error costs in each of the weight's columns.
    importance: Vec<f32>,
}

impl Solver {
    pub fn new(gram: &Gram) -> Result<Self> {
        let size = gram.sum.len().isqrt();
        let energy = |column: usize| gram.sum[column * (size + 1)];
        let mean = (0..size).map(energy).sum::<f32>() / size as f32;
        ensure!(mean.is_finite(), "its inputs are not finite"; "`zoo verify` finds weights that are NaN or infinite");
        let unit = if mean > 0.0 { mean.recip() } else { 1.0 };
        let mut order: Vec<usize> = (0..size).collect();
        order.sort_by(|&a, &b| energy(a).total_cmp(&energy(b)));

        // Few tokens say little about the directions that they miss.
        let least = DAMPING * (size as f32 * 8.0 / gram.tokens as f32).max(1.0);
        let mut factor = vec![0.0; size * size];
        for damping in [least, 10.0 * least, 100.0 * least] {
            factor.par_chunks_mut(size).enumerate().for_each(|(index, row)| {
                let source = &gram.sum[order[index] * size..];
                row.iter_mut().zip(&order).for_each(|(entry, &column)| *entry = source[column] * unit);
                row[index] += damping;
            });
            if cholesky::factor(&mut factor, size) {
                let mut importance = vec![0.0; size];
                for (index, &column) in order.iter().enumerate() {
                    importance[column] = factor[index * (size + 1)].powi(2);
                }
                return Ok(Self { order, factor, importance });
            }
        }
        bail!("the Gram matrix of its inputs cannot be factored"; "use {METHOD} mse")
    }

    /// The codes and grids of a weight, both row-major.
    pub fn solve(&self, weight: &Tensor, rounding: &Rounding) -> Result<(Vec<u8>, Vec<Grid>)> {
        let (size, group) = (self.order.len(), rounding.group());
        let mut codes = vec![0; weight.elements()];
        let mut grids = vec![Grid::default(); codes.len() / group];
        let tiles = codes.par_chunks_mut(ROWS * size).zip(grids.par_chunks_mut(ROWS * size / group));
        tiles.enumerate().try_for_each(|(tile, (codes, grids))| -> Result<()> {
            let mut values = vec![0.0; codes.len()];
            let rows = tile * ROWS..tile * ROWS + codes.len() / size;
            weight.read_f32(&Region::rows(weight.shape(), rows), &mut values)?;
            ensure!(values.iter().all(|value| value.is_finite()), "it holds NaN or infinity");
            for (row, grids) in values.chunks(size).zip(grids.chunks_mut(size / group)) {
                rounding.search(row, &self.importance, grids);
            }
            self.round(rounding, &values, grids, codes);
            Ok(())
        })?;
        Ok((codes, grids))
    }

    fn round(&self, rounding: &Rounding, values: &[f32], grids: &[Grid], codes: &mut [u8]) {
        let size = self.order.len();
        let (rows, group) = (values.len() / size, values.len() / grids.len());
        // Both have a row for each column, in the solver's order.
        let (mut errors, mut owed) = (vec![0.0; size * rows], vec![0.0; BLOCK * rows]);
        for first in (0..size).step_by(BLOCK).rev() {
            let end = size.min(first + BLOCK);
            if end < size {
                let later = View::new(&self.factor[end * size + first..], [size - end, BLOCK], size);
                multiply(
                    &mut owed,
                    rows,
                    later.transposed(),
                    View::new(&errors[end * rows..], [size - end, rows], rows),
                );
            }
            for index in (first..end).rev() {
                let (column, line) = (self.order[index], &self.factor[index * size..]);
                let (earlier, own) = owed.split_at_mut((index - first) * rows);
                let made = &mut errors[index * rows..][..rows];
                for (row, (error, owed)) in made.iter_mut().zip(own).enumerate() {
                    let (at, grid) = (row * size + column, grids[row * (size / group) + column / group]);
                    let (code, rounded) = rounding.round(grid, values[at] + *owed / line[index]);
                    codes[at] = code;
                    *error = values[at] - rounded;
                }
                for (owed, share) in earlier.chunks_mut(rows).zip(&line[first..]) {
                    owed.iter_mut().zip(&*made).for_each(|(owed, error)| *owed += share * error);
                }
            }
        }
    }
}
