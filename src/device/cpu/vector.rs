//! Arithmetic on one row, written so that the compiler vectorises it.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use crate::device::{Activation, Glu};
use crate::tensor::vectorized;

const LANES: usize = 16;

/// `eˣ` within two units of the last place, with no branch or call. It is 0 below e⁻⁸⁷.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer, with the exponent's bias, in the low bits.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let bounded = x.clamp(-87.0, 88.0);
    let shifted = bounded * LOG2_E + ROUND;
    let whole = shifted - ROUND;
    let r = bounded - whole * LN_2[0] - whole * LN_2[1];
    let high = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * high)));
    if x < -87.0 { 0.0 } else { series * f32::from_bits(shifted.to_bits() << 23) }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// The normal distribution's integral, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn normal_integral(x: f32) -> f32 {
    let z = x.abs() * FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.327_591_1 * z);
    let series = 0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4)));
    let tail = 0.5 * t * series * exp(-z * z);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// `values *= activation(min(gates, limit))`.
pub fn gate(values: &mut [f32], gates: &[f32], activation: Activation, limit: f32) {
    vectorized(
        #[inline(always)]
        move || {
            macro_rules! each {
                (|$x:ident| $factor:expr) => {
                    for (value, &gate) in values.iter_mut().zip(gates) {
                        // Unlike `min`, this keeps a NaN.
                        let $x = if gate > limit { limit } else { gate };
                        *value *= $factor;
                    }
                };
            }
            match activation {
                Activation::Sigmoid => each!(|x| sigmoid(x)),
                Activation::Silu => each!(|x| x * sigmoid(x)),
                Activation::Gelu => each!(|x| x * normal_integral(x)),
                Activation::GeluTanh => each!(|x| x * sigmoid(1.595_769_2 * x * (1.0 + 0.044_715 * x * x))),
                Activation::QuickGelu => each!(|x| x * sigmoid(1.702 * x)),
            }
        },
    )
}

pub fn glu(row: &[f32], glu: Glu, out: &mut [f32]) {
    vectorized(
        #[inline(always)]
        move || {
            let (gates, ups) = row.split_at(out.len());
            for (value, up) in out.iter_mut().zip(ups) {
                *value = up.clamp(-glu.limit, glu.limit) + glu.offset;
            }
            gate(out, gates, glu.activation, glu.limit);
        },
    )
}

/// Folds `term` of each value with `join`, in an order that is the same on every CPU.
#[inline(always)]
fn reduce(values: &[f32], start: f32, term: impl Fn(f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (blocks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for block in blocks {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], term(block[lane]));
        }
    }
    lanes.into_iter().chain(rest.iter().map(|&value| term(value))).fold(start, join)
}

pub fn sum_of_squares(values: &[f32]) -> f32 {
    vectorized(
        #[inline(always)]
        move || reduce(values, 0.0, |x| x * x, |a, b| a + b),
    )
}

pub fn rms_norm(values: &mut [f32], scale: &[f32], epsilon: f32) {
    vectorized(
        #[inline(always)]
        move || {
            let inverse = 1.0 / (sum_of_squares(values) / values.len() as f32 + epsilon).sqrt();
            for (value, scale) in values.iter_mut().zip(scale) {
                *value = *value * inverse * scale;
            }
        },
    )
}

/// The softmax of `scale * scores` beside one more score, `sink`, whose share is dropped.
pub fn softmax(scores: &mut [f32], scale: f32, sink: f32) {
    vectorized(
        #[inline(always)]
        move || {
            let largest = reduce(scores, sink, |x| x * scale, |a, b| if b > a { b } else { a });
            for score in scores.iter_mut() {
                let shifted = *score * scale - largest;
                // Shares this small change no sum, and their products would be subnormal, which is slow.
                *score = if shifted < -60.0 { 0.0 } else { exp(shifted) };
            }
            let inverse = 1.0 / (reduce(scores, 0.0, |x| x, |a, b| a + b) + exp(sink - largest));
            for score in scores {
                *score *= inverse;
            }
        },
    )
}

/// `sum += factor * values`.
pub fn add_scaled(sum: &mut [f32], factor: f32, values: &[f32]) {
    vectorized(
        #[inline(always)]
        move || {
            for (sum, value) in sum.iter_mut().zip(values) {
                *sum += factor * value;
            }
        },
    )
}

/// The indices of the `keep` best scores, in no order. The earlier wins a tie.
pub fn best(scores: &[f32], keep: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..scores.len()).collect();
    if keep < order.len() {
        order.select_nth_unstable_by(keep, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
        order.truncate(keep);
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_close_everywhere_and_keeps_nan() {
        for step in -86_000..87_000 {
            let x = step as f32 * 1e-3;
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2.5e-7, "{x}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::NAN).is_nan());
    }

    #[test]
    fn the_normal_integral_matches_its_table() {
        for (x, expected) in [(-2.0, 0.022_750_13), (0.0, 0.5), (1.0, 0.841_344_7)] {
            assert!((normal_integral(x) - expected).abs() < 3e-7, "{x}");
        }
    }
}
