//! A guess, from a weight alone, at how large the inputs of its columns are.
//!
//! A few inputs of a language model's layers are far larger than the rest, and training leaves the
//! columns that read them far smaller. An error there costs the most, so small columns count more.

use std::sync::OnceLock;

use super::Method;
use super::kernels::{Float, SIDE_BY_SIDE, sums_of_squares, widely_vectorized};
use crate::error::Result;
use crate::tensor::{Region, Scratch, Tensor};

/// The sample is at most this many bands, spread over the matrix, of this many rows.
const BANDS: usize = 8;
const BAND_ROWS: usize = 64;
/// A row counts for at most this many typical ones, so that a few huge rows do not decide for all.
const LOUDEST_ROW: f32 = 16.0;

/// The importance of a weight's columns, sampled when it is first needed.
pub(super) struct Importance {
    /// `None` under a method that does not search.
    weight: Option<Tensor>,
    known: OnceLock<Vec<f32>>,
}

impl Importance {
    pub fn of(weight: &Tensor, method: Method) -> Self {
        let searches = matches!(method, Method::Mse | Method::Gptq);
        Self { weight: searches.then(|| weight.clone()), known: OnceLock::new() }
    }

    pub fn get<T: Float>(&self) -> Result<Option<&[f32]>> {
        if let (Some(weight), None) = (&self.weight, self.known.get()) {
            // Threads that come early each take the same sample, rather than wait for one another.
            let sampled = column_importance::<T>(weight)?;
            self.known.get_or_init(|| sampled);
        }
        Ok(self.known.get().map(Vec::as_slice))
    }
}

fn median(values: &[f32]) -> f32 {
    *values.to_vec().select_nth_unstable_by(values.len() / 2, f32::total_cmp).1
}

/// Adds the squares of a band of rows to each column's sum.
#[inline(always)]
fn add_squares<T: Float>(band: &[T], sums: &mut [f32]) {
    let columns = sums.len();
    let (mut energies, mut squares) = (Vec::new(), Scratch::new(SIDE_BY_SIDE * columns));
    for rows in band.chunks(SIDE_BY_SIDE * columns) {
        energies.extend(&sums_of_squares(rows, columns, &mut squares)[..rows.len() / columns]);
    }
    let most = LOUDEST_ROW * median(&energies);
    for (row, energy) in band.chunks_exact(columns).zip(energies) {
        let share = if energy > most { most / energy } else { 1.0 };
        for (sum, value) in sums.iter_mut().zip(row) {
            *sum += share * value.widen() * value.widen();
        }
    }
}

/// Each column's share in the cost of an error; 1 for a typical column.
fn column_importance<T: Float>(weight: &Tensor) -> Result<Vec<f32>> {
    let (rows, columns) = (weight.shape()[0], weight.shape()[1]);
    let mut squares = vec![0.0f32; columns];
    for first in (0..rows).step_by(rows.div_ceil(BANDS).max(BAND_ROWS)) {
        let band = Region::rows(weight.shape(), first..rows.min(first + BAND_ROWS));
        let mut values = Scratch::<T>::new(band.elements());
        weight.fill(&band, bytemuck::cast_slice_mut(&mut values))?;
        widely_vectorized(
            #[inline(always)]
            || add_squares(&values, &mut squares),
        );
    }
    let median = median(&squares);
    let importance = |square: &f32| {
        let ratio = (median / square).clamp(0.7, 64.0);
        if ratio.is_nan() { 1.0 } else { ratio * ratio }
    };
    Ok(squares.iter().map(importance).collect())
}
