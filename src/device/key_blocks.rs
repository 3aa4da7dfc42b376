//! A block indexer's choice of keys, computed on the host.

use rayon::prelude::*;

use super::cpu::attention::{each_block, pack_heads, row_width};
use super::cpu::product::{View, multiply};
use super::cpu::{Values, vector};
use super::{Cpu, Device, HeadLayout, Rope};
use crate::error::Result;

/// Each run of `size` tokens from the start of a sequence is a block. A query sees the `keep` blocks that
/// score best, the earlier on a tie.
#[derive(Clone, Copy, Debug)]
pub struct BlockChoice {
    pub size: usize,
    pub keep: usize,
    pub score: BlockScore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockScore {
    /// `Σ_h relu(query[h] · key)`, where `key` is the mean of the block's keys before their norm, and has
    /// the first one's position. Only whole blocks compete: a query also sees its own unfinished one.
    MeanKey,
    /// The largest `query · key` so far, of one query head. The last `local` blocks score best of all.
    BestKey { local: usize },
}

impl BlockChoice {
    /// Whether every query of such a sequence sees all earlier tokens.
    pub fn keeps_all(&self, length: usize) -> bool {
        match self.score {
            BlockScore::MeanKey => length / self.size <= self.keep,
            BlockScore::BestKey { .. } => length.div_ceil(self.size) <= self.keep,
        }
    }

    /// `x` has rows of `columns`, in which `layout` finds the queries and one key.
    pub(super) fn compute(
        &self,
        mut x: Vec<f32>,
        columns: usize,
        layout: &HeadLayout,
        rope: &Rope,
        length: usize,
    ) -> Result<Vec<f32>> {
        let (size, heads) = (layout.key_size, layout.queries.len());
        let is_mean = self.score == BlockScore::MeanKey;
        if is_mean {
            let blocks = x.par_chunks_mut(length * columns);
            let blocks = blocks.flat_map(|rows| rows.par_chunks_exact_mut(self.size * columns));
            blocks.for_each(|block| average_into_first(block, columns, layout.keys[0] as usize, size));
        }
        let packed = pack_heads(&Cpu.upload(&x, columns)?, layout, rope, length)?;
        let (width, step) = (row_width(&packed), if is_mean { self.size } else { 1 });
        let (mut marks, packed) = (vec![0.0; packed.rows * length], packed.storage.get::<Values>()?);
        each_block(&mut marks, length, length, |origin, position, marks| {
            let count = marks.len() / length;
            // One more than none, where no block is whole yet.
            let seen = ((position + count) / step).max(1);
            let keys = View::new(&packed[origin * width + heads * size..], [seen, size], step * width);
            let (mut scores, mut totals) = (vec![0.0; count * seen], vec![0.0; count * seen]);
            for head in 0..heads {
                let queries = &packed[(origin + position) * width + head * size..];
                multiply(&mut scores, seen, View::new(queries, [count, size], width), keys.transposed());
                if is_mean {
                    scores.iter_mut().for_each(|score| *score = score.max(0.0));
                }
                vector::add_scaled(&mut totals, 1.0, &scores);
            }
            for ((marks, totals), query) in marks.chunks_mut(length).zip(totals.chunks(seen)).zip(position..)
            {
                self.mark(&totals[..(query + 1) / step], &mut marks[..=query]);
            }
        });
        Ok(marks)
    }

    /// Marks the tokens that one query sees, given the scores of the keys before it.
    fn mark(&self, scores: &[f32], marks: &mut [f32]) {
        let scores = match self.score {
            BlockScore::MeanKey => {
                marks[scores.len() * self.size..].fill(1.0);
                scores.to_vec()
            }
            BlockScore::BestKey { local } => {
                let best = |block: &[f32]| block.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let mut scores: Vec<f32> = scores.chunks(self.size).map(best).collect();
                scores.iter_mut().rev().take(local).for_each(|score| *score = f32::INFINITY);
                scores
            }
        };
        for block in vector::best(&scores, self.keep) {
            let end = marks.len().min((block + 1) * self.size);
            marks[block * self.size..end].fill(1.0);
        }
    }
}

/// Puts the mean of some columns of all rows in the first row.
fn average_into_first(rows: &mut [f32], columns: usize, start: usize, size: usize) {
    let count = (rows.len() / columns) as f32;
    let (first, later) = rows.split_at_mut(columns);
    let mean = &mut first[start..][..size];
    later.chunks(columns).for_each(|row| vector::add_scaled(mean, 1.0, &row[start..][..size]));
    mean.iter_mut().for_each(|sum| *sum /= count);
}
