//! Gated DeltaNet's convolution and recurrence.

use rayon::prelude::*;

use super::vector::{sigmoid, sum_of_squares};
use super::{by_rows, values_of};
use crate::device::scalar::softplus;
use crate::device::{DeltaRule, Matrix};
use crate::error::Result;
use crate::tensor::{Tensor, vectorized};

pub fn convolve(x: &Matrix, taps: &Tensor, length: usize) -> Result<Matrix> {
    let (values, columns) = (values_of(x)?, x.columns);
    let by_age = taps.permute(&[1, 0])?.to_f32()?;
    Ok(by_rows(x.rows, columns, |row, out| {
        for (age, taps) in by_age.chunks(columns).rev().enumerate().take(row % length + 1) {
            let earlier = &values[(row - age) * columns..];
            out.iter_mut().zip(taps).zip(earlier).for_each(|((sum, tap), value)| *sum += tap * value);
        }
        out.iter_mut().for_each(|value| *value *= sigmoid(*value));
    }))
}

pub fn delta_rule(qkv: &Matrix, gates: &Matrix, rule: &DeltaRule, length: usize) -> Result<Matrix> {
    let &DeltaRule { key_heads, value_heads, key_size, value_size, .. } = rule;
    let (a_log, dt_bias) = (rule.a_log.to_f32()?, rule.dt_bias.to_f32()?);
    let (inputs, gates, width) = (values_of(qkv)?, values_of(gates)?, qkv.columns);
    let mut by_head = vec![0.0; qkv.rows * value_heads * value_size];
    by_head.par_chunks_mut(length * value_size).enumerate().for_each(|(index, out)| {
        let (sequence, head) = (index / value_heads, index % value_heads);
        let group = head / (value_heads / key_heads);
        let mut state = vec![0.0; key_size * value_size];
        for (out, token) in out.chunks_mut(value_size).zip(sequence * length..) {
            let (row, gates) = (&inputs[token * width..], &gates[token * 2 * value_heads..]);
            let query = &row[group * key_size..][..key_size];
            let key = &row[(key_heads + group) * key_size..][..key_size];
            let value = &row[2 * key_heads * key_size + head * value_size..][..value_size];
            let decay = (-a_log[head].exp() * softplus(gates[value_heads + head] + dt_bias[head])).exp();
            step(&mut state, [query, key, value], &[decay], sigmoid(gates[head]), out);
        }
    });
    Ok(by_rows(qkv.rows, value_heads * value_size, |row, out| {
        for (head, out) in out.chunks_mut(value_size).enumerate() {
            let run = row / length * value_heads + head;
            out.copy_from_slice(&by_head[(run * length + row % length) * value_size..][..value_size]);
        }
    }))
}

/// One token of one head. `out` starts at zero. `decays` has one for each row of the state, or one for all.
pub fn step(state: &mut [f32], heads: [&[f32]; 3], decays: &[f32], beta: f32, out: &mut [f32]) {
    vectorized(
        #[inline(always)]
        move || {
            let [query, key, value] = heads;
            let unit = |head: &[f32]| 1.0 / (sum_of_squares(head) + 1e-6).sqrt();
            let (query_scale, key_scale) = (unit(query) / (query.len() as f32).sqrt(), unit(key));
            let mut change = vec![0.0; value.len()];
            for ((row, key), decay) in state.chunks_mut(value.len()).zip(key).zip(decays.iter().cycle()) {
                for (entry, recalled) in row.iter_mut().zip(&mut change) {
                    *entry *= decay;
                    *recalled += *entry * (key * key_scale);
                }
            }
            change.iter_mut().zip(value).for_each(|(recalled, value)| *recalled = (value - *recalled) * beta);
            for ((row, key), query) in state.chunks_mut(value.len()).zip(key).zip(query) {
                for ((entry, change), out) in row.iter_mut().zip(&change).zip(out.iter_mut()) {
                    *entry += key * key_scale * change;
                    *out += *entry * (query * query_scale);
                }
            }
        },
    )
}
