//! Modulation, by which a diffusion transformer's layers depend on the time step.

use rayon::prelude::*;

use super::Matrix;

/// A vector for each row of a matrix: that row's entry of `table`, from column `first` on.
#[derive(Clone, Copy)]
pub struct Modulation<'a> {
    pub table: &'a Matrix,
    pub first: usize,
    /// Which row of the table each one takes.
    pub entries: &'a [u32],
}

impl Modulation<'_> {
    /// Each row of `x` with its vector. `table` has the table's values.
    fn beside<'v>(
        &self,
        x: &'v mut [f32],
        table: &'v [f32],
    ) -> impl IndexedParallelIterator<Item = (&'v mut [f32], &'v [f32])> {
        let (width, step, first) = (x.len() / self.entries.len(), self.table.columns, self.first);
        let vectors: Vec<&[f32]> =
            self.entries.iter().map(|&entry| &table[entry as usize * step + first..][..width]).collect();
        x.par_chunks_mut(width).zip(vectors)
    }

    pub(super) fn normalise(&self, x: &mut [f32], table: &[f32], epsilon: f32) {
        self.beside(x, table).for_each(|(row, scales)| {
            let count = row.len() as f32;
            let mean = row.iter().sum::<f32>() / count;
            let variance = row.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / count;
            let factor = 1.0 / (variance + epsilon).sqrt();
            for (value, scale) in row.iter_mut().zip(scales) {
                *value = (*value - mean) * factor * (1.0 + scale);
            }
        });
    }

    pub(super) fn add_gated(&self, x: &mut [f32], change: &[f32], table: &[f32]) {
        let gates: Vec<f32> = table.iter().map(|gate| gate.tanh()).collect();
        let changes = change.par_chunks(change.len() / self.entries.len());
        self.beside(x, &gates).zip(changes).for_each(|((row, gates), changes)| {
            for ((value, gate), change) in row.iter_mut().zip(gates).zip(changes) {
                *value += gate * change;
            }
        });
    }
}
