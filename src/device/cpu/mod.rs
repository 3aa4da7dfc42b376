//! The CPU device: f32, on rayon's threads.
//!
//! A weight is read and widened a tile at a time, just before its product, so none is ever held.
//! Work is cut the same way for any number of threads, which therefore does not change the result.

pub(super) mod attention;
pub(super) mod delta;
pub mod product;
pub(super) mod vector;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

pub use self::attention::rows_of;
use self::product::{View, accumulate, multiply};
use super::{
    Activation, Attention, DeltaRule, Device, Glu, HeadLayout, Heads, Linear, Matrix, Norm, Precision, Rope,
    Storage,
};
use crate::error::Result;
use crate::tensor::{Scratch, Tensor, to_f32};

/// Rows of a weight in one product.
const TILE: usize = 96;
/// Tokens in one product.
const TOKENS: usize = 1024;

pub struct Cpu;

/// Activations. They start with arbitrary content, and their memory is reused.
pub(super) type Values = Scratch<f32>;

fn matrix(values: Values, columns: usize) -> Matrix {
    Matrix { rows: values.len() / columns, columns, storage: Storage::new(values) }
}

fn values_of(x: &Matrix) -> Result<&[f32]> {
    Ok(x.storage.get::<Values>()?)
}

/// A matrix of zeros, each row of which is then given to `fill`.
fn by_rows(rows: usize, columns: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Matrix {
    let mut out = Values::new(rows * columns);
    out.par_chunks_mut(columns).enumerate().for_each(|(row, out)| {
        out.fill(0.0);
        fill(row, out);
    });
    matrix(out, columns)
}

/// Changes each row of `x`, given that of `y`.
fn zip_rows(x: &mut Matrix, y: &Matrix, change: impl Fn(&mut [f32], &[f32]) + Sync) -> Result<()> {
    let rows = x.storage.get_mut::<Values>()?.par_chunks_mut(x.columns);
    rows.zip(values_of(y)?.par_chunks(y.columns)).for_each(|(x, y)| change(x, y));
    Ok(())
}

fn project(x: &[f32], linear: &Linear, out: &mut [f32]) -> Result<()> {
    let Linear { weight, bias } = linear;
    let (outputs, inputs) = (weight.shape()[0], weight.shape()[1]);
    let bias = bias.as_ref().map(Tensor::to_f32).transpose()?;
    let row_bytes = inputs * weight.dtype().size();
    // A weight that is stored transposed asks to be read in larger pieces.
    let band = TILE * (weight.tile_bytes() / 4 / (TILE * row_bytes)).max(1);
    let out = Mutex::new(out);
    (0..outputs).into_par_iter().step_by(band).with_max_len(1).try_for_each(|first| {
        let mut stored = Scratch::new(band.min(outputs - first) * row_bytes);
        weight.fill_flat(first * inputs, &mut stored)?;
        for (tile, first) in stored.chunks(TILE * row_bytes).zip((first..).step_by(TILE)) {
            let width = tile.len() / row_bytes;
            let mut weights = Scratch::new(width * inputs);
            to_f32(weight.dtype(), tile, &mut weights)?;
            let weights = View::new(&weights, [width, inputs], inputs).transposed();
            for (x, token) in x.chunks(TOKENS * inputs).zip((0..).step_by(TOKENS)) {
                let count = x.len() / inputs;
                let mut products = Scratch::new(count * width);
                multiply(&mut products, width, View::new(x, [count, inputs], inputs), weights);
                if let Some(bias) = &bias {
                    products.chunks_mut(width).for_each(|row| vector::add_scaled(row, 1.0, &bias[first..]));
                }
                let mut out = out.lock().unwrap_or_else(PoisonError::into_inner);
                for (to, from) in out[token * outputs..].chunks_mut(outputs).zip(products.chunks(width)) {
                    to[first..][..width].copy_from_slice(from);
                }
            }
        }
        Ok(())
    })
}

impl Device for Cpu {
    fn name(&self) -> String {
        "CPU".into()
    }

    fn precision(&self) -> Precision {
        Precision::F32
    }

    fn upload(&self, values: &[f32], columns: usize) -> Result<Matrix> {
        let mut copy = Values::new(values.len());
        copy.copy_from_slice(values);
        Ok(matrix(copy, columns))
    }

    fn download(&self, x: &Matrix, out: &mut [f32]) -> Result<()> {
        let runs = out.par_chunks_mut(1 << 16).zip(values_of(x)?.par_chunks(1 << 16));
        runs.for_each(|(to, from)| to.copy_from_slice(from));
        Ok(())
    }

    fn grouped_linear(&self, x: &Matrix, groups: &[(usize, &Linear)]) -> Result<Matrix> {
        let outputs = groups[0].1.weight.shape()[0];
        let mut out = Values::new(x.rows * outputs);
        let (mut inputs_left, mut outputs_left) = (values_of(x)?, &mut *out);
        let mut jobs = Vec::new();
        for &(rows, linear) in groups {
            let (from, to);
            (from, inputs_left) = inputs_left.split_at(rows * x.columns);
            (to, outputs_left) = outputs_left.split_at_mut(rows * outputs);
            jobs.push((from, linear, to));
        }
        jobs.into_par_iter().try_for_each(|(from, linear, to)| project(from, linear, to))?;
        Ok(matrix(out, outputs))
    }

    fn norm(&self, x: &Matrix, norm: &Norm) -> Result<Matrix> {
        let (scale, bias) = (norm.scale.to_f32()?, norm.bias.as_ref().map(Tensor::to_f32).transpose()?);
        let (values, columns) = (values_of(x)?, x.columns);
        Ok(by_rows(x.rows, columns, |row, out| {
            out.copy_from_slice(&values[row * columns..][..columns]);
            for run in out.chunks_mut(scale.len()) {
                if bias.is_some() {
                    let mean = run.iter().sum::<f32>() / run.len() as f32;
                    run.iter_mut().for_each(|value| *value -= mean);
                }
                vector::rms_norm(run, &scale, norm.epsilon);
                if let Some(bias) = &bias {
                    vector::add_scaled(run, 1.0, bias);
                }
            }
        }))
    }

    fn add(&self, x: &mut Matrix, y: &Matrix) -> Result<()> {
        zip_rows(x, y, |x, y| vector::add_scaled(x, 1.0, y))
    }

    fn gate(&self, x: &mut Matrix, gate: &Matrix, activation: Activation) -> Result<()> {
        zip_rows(x, gate, |x, gates| {
            if gates.len() == x.len() {
                return vector::gate(x, gates, activation, f32::INFINITY);
            }
            let mut factor = [1.0];
            vector::gate(&mut factor, gates, activation, f32::INFINITY);
            x.iter_mut().for_each(|value| *value *= factor[0]);
        })
    }

    fn glu(&self, x: &Matrix, glu: Glu) -> Result<Matrix> {
        let (values, columns) = (values_of(x)?, x.columns);
        Ok(by_rows(x.rows, columns / 2, |row, out| {
            vector::glu(&values[row * columns..][..columns], glu, out)
        }))
    }

    fn pick_columns(&self, x: &Matrix, beside: Option<&Matrix>, columns: &[u32]) -> Result<Matrix> {
        let y = beside.unwrap_or(x);
        let (left, right, widths) = (values_of(x)?, values_of(y)?, [x.columns, y.columns]);
        Ok(by_rows(x.rows, columns.len(), |row, out| {
            let (left, right) = (&left[row * widths[0]..][..widths[0]], &right[row * widths[1]..]);
            for (value, &column) in out.iter_mut().zip(columns) {
                let column = column as usize;
                *value = *left.get(column).unwrap_or_else(|| &right[column - left.len()]);
            }
        }))
    }

    fn pick_rows(&self, x: &Matrix, rows: &[u32]) -> Result<Matrix> {
        let (values, columns) = (values_of(x)?, x.columns);
        Ok(by_rows(rows.len(), columns, |row, out| {
            out.copy_from_slice(&values[rows[row] as usize * columns..][..columns]);
        }))
    }

    fn mix_rows(&self, x: &Matrix, rows: &[u32], weights: &[f32], each: usize) -> Result<Matrix> {
        let (values, columns) = (values_of(x)?, x.columns);
        Ok(by_rows(rows.len() / each, columns, |row, out| {
            for index in row * each..(row + 1) * each {
                vector::add_scaled(out, weights[index], &values[rows[index] as usize * columns..]);
            }
        }))
    }

    fn pack_heads(&self, x: &Matrix, layout: &HeadLayout, rope: &Rope, length: usize) -> Result<Heads> {
        attention::pack_heads(x, layout, rope, length)
    }

    fn attend(&self, heads: &Heads, attention: &Attention) -> Result<Matrix> {
        attention::attend(heads, attention)
    }

    fn select_keys(&self, heads: &Heads, weights: &Matrix, keep: usize) -> Result<Matrix> {
        attention::select_keys(heads, weights, keep)
    }

    fn convolve(&self, x: &Matrix, taps: &Tensor, length: usize) -> Result<Matrix> {
        delta::convolve(x, taps, length)
    }

    fn delta_rule(&self, qkv: &Matrix, gates: &Matrix, rule: &DeltaRule, length: usize) -> Result<Matrix> {
        delta::delta_rule(qkv, gates, rule, length)
    }

    fn add_gram(&self, x: &Matrix, rows: Range<usize>, sum: &mut [f32]) -> Result<()> {
        let size = x.columns;
        let values = &values_of(x)?[rows.start * size..];
        // The sum is symmetric: compute up to the diagonal and mirror the rest.
        sum.par_chunks_mut(TILE * size).enumerate().with_max_len(1).for_each(|(tile, band)| {
            let (first, count) = (tile * TILE, band.len() / size);
            let left = View::new(&values[first..], [rows.len(), count], size).transposed();
            accumulate(band, size, 1.0, left, View::new(values, [rows.len(), first + count], size));
        });
        for first in (0..size).step_by(TILE) {
            for column in first + 1..size {
                for row in first..column.min(first + TILE) {
                    sum[row * size + column] = sum[column * size + row];
                }
            }
        }
        Ok(())
    }
}
