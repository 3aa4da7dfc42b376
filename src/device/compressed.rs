//! The arithmetic of compressed attention, computed on the host.
//!
//! Each whole run of `ratio` tokens is pooled into one *entry*. A sequence of `length` has `length / ratio`
//! of them, and the token at position `t` sees the first `(t + 1) / ratio`. The entries of all sequences
//! are the rows of one matrix. A key is its own value, and all query heads share it.

use std::ops::Range;

use rayon::prelude::*;

use super::cpu::attention::rotate;
use super::cpu::product::{View, accumulate, multiply};
use super::cpu::vector;
use super::{Matrix, Rope};
use crate::error::Result;
use crate::tensor::Tensor;

/// Tokens whose scores are held at a time.
const BLOCK: usize = 16;

/// Column by column, an entry is the mean of its tokens' values under the softmax of their `score + bias`.
///
/// Where runs overlap, values and scores are two entries wide. An entry then takes the second half from its
/// own run, and the first half from the run before it, if the sequence has one.
#[derive(Clone, Debug)]
pub struct RunPooling {
    pub ratio: usize,
    /// The width of an entry.
    pub size: usize,
    pub overlaps: bool,
    /// [ratio, width]: a row for each place in a run.
    pub bias: Tensor,
}

/// The attention of each token to the latest tokens, and to the entries of its sequence, in one softmax.
pub struct WindowAttention<'a> {
    /// Multiplies `query · key`.
    pub scale: f32,
    /// How many tokens a query sees, its own included.
    pub window: usize,
    /// For each query head, a score that joins the softmax and has no value.
    pub sinks: &'a Tensor,
    pub entries: Option<Entries<'a>>,
}

#[derive(Clone, Copy)]
pub struct Entries<'a> {
    pub keys: &'a Matrix,
    pub ratio: usize,
    /// From [`super::Device::select_entries`]: the only ones that each query sees.
    pub selected: Option<&'a Matrix>,
}

/// The same, with their values on the host.
pub(super) struct HostEntries {
    pub keys: Vec<f32>,
    pub ratio: usize,
    pub selected: Option<Vec<f32>>,
}

/// The sizes of a matrix of queries: rows of `heads * size`, in sequences of `length`.
#[derive(Clone, Copy)]
pub(super) struct QuerySizes {
    pub heads: usize,
    pub size: usize,
    pub length: usize,
}

/// See [`super::Device::rotate`].
pub(super) fn rotate_heads(values: &mut [f32], columns: usize, size: usize, rope: &Rope) -> Result<()> {
    let (table, length, pairs) = (rope.table.to_f32()?, rope.table.shape()[0], rope.table.shape()[1]);
    values.par_chunks_mut(columns).enumerate().for_each(|(index, row)| {
        let turns = table[index % length * pairs * 2..][..pairs * 2].as_chunks().0;
        for head in row.chunks_mut(size) {
            rotate(&mut head[rope.start..][..pairs * 2], turns, rope.interleaved);
        }
    });
    Ok(())
}

impl RunPooling {
    /// The width of a token's values, and of its scores.
    pub fn width(&self) -> usize {
        self.size * (1 + usize::from(self.overlaps))
    }

    /// From rows of `values + scores` to entries.
    pub(super) fn compute(&self, rows: &[f32], length: usize) -> Result<Vec<f32>> {
        let (&Self { ratio, size, overlaps, .. }, width) = (self, self.width());
        let (bias, each) = (self.bias.to_f32()?, length / ratio);
        let mut out = vec![0.0; rows.len() / (2 * width * length) * each * size];
        out.par_chunks_mut(size).enumerate().for_each(|(index, out)| {
            let first = index / each * length + index % each * ratio;
            // Each token with its place in its run, and the first of the columns that it gives.
            let own = (0..ratio).map(|place| (first + place, place, width - size));
            let before = (0..ratio).filter(|_| overlaps && index % each > 0);
            let tokens: Vec<_> = before.map(|place| (first + place - ratio, place, 0)).chain(own).collect();
            let mut shares = vec![0.0; tokens.len()];
            for (column, out) in out.iter_mut().enumerate() {
                for (share, (token, place, start)) in shares.iter_mut().zip(&tokens) {
                    let column = start + column;
                    *share = rows[(2 * token + 1) * width + column] + bias[place * width + column];
                }
                vector::softmax(&mut shares, 1.0, f32::NEG_INFINITY);
                let values = tokens.iter().map(|(token, _, start)| rows[2 * token * width + start + column]);
                *out = values.zip(&shares).map(|(value, share)| value * share).sum();
            }
        });
        Ok(out)
    }
}

/// Calls `work` on blocks of rows, with their sequence and their positions in it.
fn each_block(
    out: &mut [f32],
    columns: usize,
    length: usize,
    work: impl Fn(usize, Range<usize>, &mut [f32]) + Sync,
) {
    out.par_chunks_mut(length * columns).enumerate().for_each(|(sequence, out)| {
        out.par_chunks_mut(BLOCK * columns).enumerate().for_each(|(block, out)| {
            work(sequence, block * BLOCK..block * BLOCK + out.len() / columns, out);
        });
    });
}

/// Some rows of `size`, counted from the row `first`.
fn rows_of(values: &[f32], size: usize, first: usize, rows: Range<usize>) -> View<'_> {
    View::new(&values[(first + rows.start) * size..], [rows.len(), size], size)
}

impl QuerySizes {
    /// A row for each head of these tokens.
    fn of<'a>(&self, queries: &'a [f32], sequence: usize, positions: &Range<usize>) -> View<'a> {
        let rows = positions.start * self.heads..positions.end * self.heads;
        rows_of(queries, self.size, sequence * self.length * self.heads, rows)
    }
}

/// See [`super::Device::select_entries`].
pub(super) fn select(
    [queries, entries, weights]: [&[f32]; 3],
    sizes: QuerySizes,
    ratio: usize,
    keep: usize,
) -> Vec<f32> {
    let QuerySizes { heads, size, length } = sizes;
    let each = length / ratio;
    let mut out = vec![0.0; weights.len() / heads * each];
    each_block(&mut out, each, length, |sequence, positions, out| {
        let seen = positions.end / ratio;
        if seen == 0 {
            return;
        }
        let mut scores = vec![0.0; positions.len() * heads * seen];
        let keys = rows_of(entries, size, sequence * each, 0..seen);
        multiply(&mut scores, seen, sizes.of(queries, sequence, &positions), keys.transposed());
        scores.iter_mut().for_each(|score| *score = score.max(0.0));
        for ((marks, scores), position) in
            out.chunks_mut(each).zip(scores.chunks(heads * seen)).zip(positions)
        {
            let mut totals = vec![0.0; (position + 1) / ratio];
            for (row, &weight) in scores.chunks(seen).zip(&weights[(sequence * length + position) * heads..])
            {
                vector::add_scaled(&mut totals, weight, row);
            }
            vector::best(&totals, keep).iter().for_each(|&entry| marks[entry] = 1.0);
        }
    });
    out
}

impl WindowAttention<'_> {
    /// See [`super::Device::attend_window`].
    pub(super) fn compute(
        &self,
        [queries, keys]: [&[f32]; 2],
        sizes: QuerySizes,
        entries: Option<HostEntries>,
    ) -> Result<Vec<f32>> {
        let (QuerySizes { heads, size, length }, sinks) = (sizes, self.sinks.to_f32()?);
        let (scale, window) = (self.scale, self.window);
        // No run is as long as this one.
        let none = HostEntries { keys: Vec::new(), ratio: length + 1, selected: None };
        let HostEntries { keys: entries, ratio, selected } = entries.unwrap_or(none);
        let each = length / ratio;
        let mut out = vec![0.0; queries.len()];
        each_block(&mut out, heads * size, length, |sequence, positions, out| {
            let (near, far) =
                ((positions.start + 1).saturating_sub(window)..positions.end, positions.end / ratio);
            let queries = sizes.of(queries, sequence, &positions);
            let tokens = rows_of(keys, size, sequence * length, near.clone());
            let pooled = (far > 0).then(|| rows_of(&entries, size, sequence * each, 0..far));
            // Each row has the scores of the tokens, and then those of the entries.
            let (count, width) = (positions.len() * heads, near.len() + far);
            let mut scores = vec![0.0; count * width];
            multiply(&mut scores, width, queries, tokens.transposed());
            if let Some(pooled) = pooled {
                multiply(&mut scores[near.len()..], width, queries, pooled.transposed());
            }
            for (rows, position) in scores.chunks_mut(heads * width).zip(positions) {
                let marks = selected.as_ref().map(|marks| &marks[(sequence * length + position) * each..]);
                let sees_token = |token: usize| token <= position && position - token < window;
                let sees_entry = |entry: usize| {
                    entry < (position + 1) / ratio && marks.is_none_or(|marks| marks[entry] != 0.0)
                };
                let seen: Vec<bool> = near.clone().map(sees_token).chain((0..far).map(sees_entry)).collect();
                for (row, &sink) in rows.chunks_mut(width).zip(&sinks) {
                    let hidden = row.iter_mut().zip(&seen).filter(|(_, seen)| !**seen);
                    hidden.for_each(|(score, _)| *score = f32::NEG_INFINITY);
                    vector::softmax(row, scale, sink);
                }
            }
            multiply(out, size, View::new(&scores, [count, near.len()], width), tokens);
            if let Some(pooled) = pooled {
                accumulate(out, size, 1.0, View::new(&scores[near.len()..], [count, far], width), pooled);
            }
        });
        Ok(out)
    }
}
