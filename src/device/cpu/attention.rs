//! Attention. Packed heads are rows of all queries, then all keys, then all values.

use rayon::prelude::*;

use super::product::{View, multiply};
use super::{Values, matrix, values_of, vector};
use crate::device::operands::hull;
use crate::device::{Attention, HeadLayout, Heads, Matrix, Rope, Storage};
use crate::error::Result;
use crate::tensor::{Scratch, Tensor};

/// Queries whose scores are held at a time.
const BLOCK: usize = 64;

pub fn pack_heads(x: &Matrix, layout: &HeadLayout, rope: &Rope, length: usize) -> Result<Heads> {
    let HeadLayout { queries, keys, values, key_size, value_size, norms } = layout;
    let norm = |index: usize| {
        norms.as_ref().map(|norms| norms[index].scale.to_f32().map(|scale| (scale, norms[index].epsilon)))
    };
    let (query_norm, key_norm) = (norm(0).transpose()?, norm(1).transpose()?);
    let (table, pairs) = (rope.table.to_f32()?, rope.table.shape()[1]);
    let rotated_width = (queries.len() + keys.len()) * key_size;
    let width = rotated_width + values.len() * value_size;
    let mut packed = Values::new(x.rows * width);
    let rows = packed.par_chunks_mut(width).zip(values_of(x)?.par_chunks(x.columns));
    rows.enumerate().for_each(|(index, (out, row))| {
        let turns = table[index % length * pairs * 2..][..pairs * 2].as_chunks().0;
        let (rotated, plain) = out.split_at_mut(rotated_width);
        let starts = queries.iter().map(|at| (at, &query_norm)).chain(keys.iter().map(|at| (at, &key_norm)));
        for (head, (&start, norm)) in rotated.chunks_mut(*key_size).zip(starts) {
            head.copy_from_slice(&row[start as usize..][..*key_size]);
            if let Some((scale, epsilon)) = norm {
                vector::rms_norm(head, scale, *epsilon);
            }
            rotate(&mut head[rope.start..][..pairs * 2], turns, rope.interleaved);
        }
        for (head, &start) in values.iter().enumerate() {
            plain[head * value_size..][..*value_size].copy_from_slice(&row[start as usize..][..*value_size]);
        }
    });
    Ok(Heads {
        rows: x.rows,
        length,
        query_heads: queries.len(),
        key_heads: keys.len(),
        key_size: *key_size,
        value_size: *value_size,
        storage: Storage::new(packed),
    })
}

pub fn rotate(part: &mut [f32], turns: &[[f32; 2]], interleaved: bool) {
    let turn = |a: &mut f32, b: &mut f32, &[cos, sin]: &[f32; 2]| {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    };
    if interleaved {
        part.as_chunks_mut().0.iter_mut().zip(turns).for_each(|([a, b], by)| turn(a, b, by));
    } else {
        let (first, second) = part.split_at_mut(turns.len());
        first.iter_mut().zip(second).zip(turns).for_each(|((a, b), by)| turn(a, b, by));
    }
}

/// Each token's queries, keys and values, end to end.
pub fn rows_of(heads: &Heads) -> Result<impl Iterator<Item = &[f32]>> {
    Ok(heads.storage.get::<Values>()?.chunks_exact(row_width(heads)))
}

pub fn row_width(heads: &Heads) -> usize {
    heads.query_heads * heads.key_size + heads.key_heads * (heads.key_size + heads.value_size)
}

/// Calls `work` on blocks of rows, with the first row of the block's sequence and its position there.
pub fn each_block(
    out: &mut [f32],
    columns: usize,
    length: usize,
    work: impl Fn(usize, usize, &mut [f32]) + Sync,
) {
    out.par_chunks_mut(length * columns).enumerate().for_each(|(sequence, out)| {
        // The late blocks see the most keys, so they go first.
        let blocks = out.par_chunks_mut(BLOCK * columns).enumerate().rev().with_max_len(1);
        blocks.for_each(|(block, out)| work(sequence * length, block * BLOCK, out));
    });
}

pub fn attend(heads: &Heads, attention: &Attention) -> Result<Matrix> {
    let &Heads { length, query_heads, key_heads, key_size, value_size, .. } = heads;
    let (packed, width) = (heads.storage.get::<Values>()?, row_width(heads));
    let sinks = attention.sinks.map(Tensor::to_f32).transpose()?;
    let selected = attention.selected.map(values_of).transpose()?;
    let (scale, cap, ranges) = (attention.scale, attention.cap, attention.keys_seen(length));
    let columns = query_heads * value_size;
    let mut out = Values::new(heads.rows * columns);
    each_block(&mut out, columns, length, |origin, position, out| {
        let count = out.len() / columns;
        let seen = hull(&ranges[position..][..count]);
        let view = |row: usize, column: usize, shape| {
            View::new(&packed[(origin + row) * width + column..], shape, width)
        };
        let mut scores = Scratch::<f32>::new(count * seen.len());
        for head in 0..query_heads {
            let group = head / (query_heads / key_heads);
            let keys = view(seen.start, (query_heads + group) * key_size, [seen.len(), key_size]);
            multiply(
                &mut scores,
                seen.len(),
                view(position, head * key_size, [count, key_size]),
                keys.transposed(),
            );
            let sink = sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
            for (row, query) in scores.chunks_mut(seen.len()).zip(position..) {
                let own = &ranges[query];
                if own.is_empty() {
                    row.fill(0.0);
                    continue;
                }
                let (row, future) = row.split_at_mut(own.end - seen.start);
                let (past, row) = row.split_at_mut(own.start - seen.start);
                future.fill(0.0);
                past.fill(0.0);
                if let Some(cap) = cap {
                    row.iter_mut().for_each(|score| *score = cap * (*score * scale / cap).tanh());
                }
                if let Some(selected) = selected {
                    let marks = &selected[(origin + query) * length + own.start..];
                    let dropped = row.iter_mut().zip(marks).filter(|(_, mark)| **mark == 0.0);
                    dropped.for_each(|(score, _)| *score = f32::NEG_INFINITY);
                }
                vector::softmax(row, if cap.is_some() { 1.0 } else { scale }, sink);
            }
            let first_value = (query_heads + key_heads) * key_size + group * value_size;
            let values = view(seen.start, first_value, [seen.len(), value_size]);
            let shares = View::new(&scores, [count, seen.len()], seen.len());
            multiply(&mut out[head * value_size..], columns, shares, values);
        }
    });
    Ok(matrix(out, columns))
}

pub fn select_keys(heads: &Heads, weights: &Matrix, keep: usize) -> Result<Matrix> {
    let &Heads { length, query_heads, key_size, .. } = heads;
    let (packed, width) = (heads.storage.get::<Values>()?, row_width(heads));
    let weights = values_of(weights)?;
    let mut out = Values::new(heads.rows * length);
    each_block(&mut out, length, length, |origin, position, out| {
        let count = out.len() / length;
        let seen = position + count;
        let keys = View::new(&packed[origin * width + query_heads * key_size..], [seen, key_size], width);
        let (mut scores, mut totals) = (Scratch::<f32>::new(count * seen), vec![0.0; count * seen]);
        for head in 0..query_heads {
            let queries = &packed[(origin + position) * width + head * key_size..];
            multiply(&mut scores, seen, View::new(queries, [count, key_size], width), keys.transposed());
            scores.iter_mut().for_each(|score| *score = score.max(0.0));
            for ((total, row), token) in
                totals.chunks_mut(seen).zip(scores.chunks(seen)).zip(origin + position..)
            {
                vector::add_scaled(total, weights[token * query_heads + head], row);
            }
        }
        for ((marks, total), query) in out.chunks_mut(length).zip(totals.chunks(seen)).zip(position..) {
            marks.fill(0.0);
            vector::best(&total[..=query], keep).iter().for_each(|&key| marks[key] = 1.0);
        }
    });
    Ok(matrix(out, length))
}
