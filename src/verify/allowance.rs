//! How far a tensor may lie from its original, given what was done to it.
//!
//! Bounds on quantization come from the original's values and never from the stored scales, so a
//! wrong scale cannot widen its own bound.

use half::{bf16, f16};

use super::difference::{Difference, Element, largest, sum_pairs};
use crate::quant::range;
use crate::tensor::{DType, Scratch, Tensor, widely_vectorized};

/// Half a step, and room for a rounded scale or one that a search made larger.
const NEAREST_STEPS: f32 = 0.65;
/// How much a searched scale may clip from a group's largest magnitude.
const CLIPPED_SHARE: f32 = 0.45;
/// Half a unit in the last place of E4M3, and room for three roundings to bfloat16.
const FP8_ERROR: f32 = 0.075;
/// Covers the floor under FP8's power-of-two scales.
const FP8_FLOOR: f32 = 1e-9;
/// Half a step of E2M1 is at most a quarter of the value or, near zero, a twelfth of the group's
/// largest. A rounded scale adds a little to both.
const FP4_ERROR: f32 = 1.0 / 4.0;
const FP4_NEAR_ZERO: f32 = 1.0 / 12.0;
const FP4_SLACK: f32 = 1.05;
/// The same near zero, slack included, where only the tensor's largest is known.
const FP4_NEAR_ZERO_UNGROUPED: f32 = 1.0 / 11.0;
/// E2M1's steps are uneven. Calibration's errors are counted in those between 2 and 4, a sixth of the range.
const FP4_STEPS: f32 = 6.0;
/// slime's quantizer gives no group a smaller scale.
const LEAST_STEP: f32 = 1e-5;
/// Values this far below a tensor's largest may fall under the smallest code of a float grid.
const UNDERFLOW: f32 = 1.0 / (1 << 17) as f32;
/// Calibration moves values off the nearest code. These bound its RMS error, in steps.
/// GPTQ on a small real model reaches 0.45 for a tensor, and 2.4 for a group that feeds a massive activation.
const CALIBRATED_TENSOR_STEPS: f64 = 0.7;
const CALIBRATED_GROUP_STEPS: f32 = 4.0;
/// How far calibration may scale a whole tensor, beyond what its error explains.
const CALIBRATED_SCALING: f64 = 0.03;

#[derive(Clone)]
pub enum Allowance {
    /// The same values.
    Exact,
    /// One side is the other, rounded to nearest in its own type.
    Rounded,
    /// The original is an exact sum of this base and a change; the derived tensor rounds it once.
    Merged(Tensor),
    Quantized(Codes),
}

/// The values that a quantized tensor can take. Groups run along its last axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Codes {
    Integer { bits: u32, group: usize },
    Fp8,
    Fp4 { group: Option<usize> },
}

/// What a [`Difference`] amounts to under an allowance.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fit {
    Identical,
    Within,
    /// Not the nearest codes, but as near as a calibrated method such as GPTQ leaves them.
    Calibrated,
    Beyond,
}

/// By how much elements overstep their bounds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Excess {
    pub count: usize,
    /// The element that oversteps most, and by how much.
    pub worst: Option<Element>,
    overstep: f32,
    /// For float grids: the largest value that the tensor's scales may have to reach.
    pub largest_original: f32,
    /// For grids in groups: the sum of each element's squared step, and the worst group's RMS error.
    step_squares: f64,
    group_steps: f32,
}

impl Excess {
    pub fn then(self, later: Self) -> Self {
        Self {
            count: self.count + later.count,
            worst: if later.overstep > self.overstep { later.worst } else { self.worst },
            overstep: self.overstep.max(later.overstep),
            largest_original: self.largest_original.max(later.largest_original),
            step_squares: self.step_squares + later.step_squares,
            group_steps: self.group_steps.max(later.group_steps),
        }
    }

    /// Takes in a group's error in steps. A group that is far finer than its row counts by the row's step.
    #[inline(always)]
    fn count_steps(&mut self, ours: &[f32], theirs: &[f32], step: f32, usual_step: f32) {
        let squares = sum_pairs(ours, theirs, |ours, theirs| (theirs - ours) * (theirs - ours));
        let rms = (squares / ours.len() as f64).sqrt() as f32;
        self.step_squares += f64::from(step).powi(2) * ours.len() as f64;
        self.group_steps = self.group_steps.max(rms / step.max(usual_step));
    }

    /// Takes in a run of elements. `bound` is given an element's place in the run and its values.
    #[inline(always)]
    fn check(&mut self, start: usize, ours: &[f32], theirs: &[f32], bound: impl Fn(usize, f32, f32) -> f32) {
        let pairs = || ours.iter().zip(theirs).enumerate();
        let over =
            |(at, (&ours, &theirs)): (usize, (&f32, &f32))| (theirs - ours).abs() - bound(at, ours, theirs);
        // A narrow count fills a vector with more elements.
        let mut count = 0u32;
        for (at, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
            count += u32::from(over((at, (ours, theirs))) > 0.0);
        }
        if count == 0 {
            return;
        }
        self.count += count as usize;
        for pair @ (at, (&original, &derived)) in pairs() {
            if over(pair) > self.overstep {
                self.overstep = over(pair);
                self.worst = Some(Element { index: start + at, original, derived });
            }
        }
    }
}

impl Allowance {
    pub fn base(&self) -> Option<&Tensor> {
        if let Self::Merged(base) = self { Some(base) } else { None }
    }

    /// Checks a run of elements from index `start` on: for a quantized tensor, one row.
    pub fn excess(
        &self,
        start: usize,
        ours: &[f32],
        theirs: &[f32],
        base: &[f32],
        dtypes: [DType; 2],
    ) -> Excess {
        let mut excess = Excess::default();
        match *self {
            Self::Exact => {}
            Self::Rounded => excess.check(start, ours, theirs, |_, ours, theirs| {
                let explained = round(dtypes[1], ours) == theirs || round(dtypes[0], theirs) == ours;
                if explained { f32::INFINITY } else { 0.0 }
            }),
            Self::Merged(_) => {
                // The type's relative rounding error, and its smallest step where that matters.
                let (unit, smallest) = match dtypes[1] {
                    DType::BF16 => (2f32.powi(-8), 0.0),
                    DType::F16 => (2f32.powi(-11), 2f32.powi(-24)),
                    _ => (2f32.powi(-22), 0.0),
                };
                // PEFT may round the change before adding it, and sums its factors in another order.
                let order = 1e-5 * largest(ours.iter().zip(base).map(|(ours, base)| ours - base));
                excess.check(start, ours, theirs, |at, ours, _| {
                    unit * (ours.abs() + 2.0 * (ours - base[at]).abs()) + order + smallest
                });
            }
            Self::Quantized(grid) => grid.check_row(&mut excess, start, ours, theirs),
        }
        excess
    }

    /// Whether a part of two tensors settles that they do not fit. Quantized ones are judged as a whole.
    pub fn is_refuted_by(&self, part: &Difference) -> bool {
        !matches!(self, Self::Quantized(_)) && self.fit(part) == Fit::Beyond
    }

    pub fn fit(&self, difference: &Difference) -> Fit {
        let Difference { differing, non_finite, excess, .. } = difference;
        let oversteps_at_most = |share: f32| excess.overstep <= excess.largest_original * share;
        match self {
            _ if *differing == 0 => Fit::Identical,
            _ if *non_finite != [0, 0] => Fit::Beyond,
            Self::Exact => Fit::Beyond,
            _ if excess.count == 0 => Fit::Within,
            Self::Quantized(Codes::Fp8 | Codes::Fp4 { .. }) if oversteps_at_most(UNDERFLOW) => Fit::Within,
            Self::Quantized(Codes::Fp4 { group: None }) if oversteps_at_most(FP4_NEAR_ZERO_UNGROUPED) => {
                Fit::Within
            }
            Self::Quantized(Codes::Integer { .. } | Codes::Fp4 { group: Some(_) }) => {
                let calibrated = difference.error_squares
                    <= excess.step_squares * CALIBRATED_TENSOR_STEPS.powi(2)
                    && excess.group_steps <= CALIBRATED_GROUP_STEPS
                    && (difference.slope() - 1.0).abs()
                        <= CALIBRATED_SCALING + difference.relative_error().powi(2);
                if calibrated { Fit::Calibrated } else { Fit::Beyond }
            }
            _ => Fit::Beyond,
        }
    }

    /// The bound, for people.
    pub fn describe(&self) -> String {
        match self {
            Self::Exact => "equal values".into(),
            Self::Rounded => "rounded to nearest in the narrower type".into(),
            Self::Merged(_) => "within one rounding of the exact merge".into(),
            Self::Quantized(Codes::Integer { bits, .. }) => {
                format!("INT{bits}, within {NEAREST_STEPS} of a step unless clipped")
            }
            Self::Quantized(Codes::Fp8) => format!("FP8, within {:.1}% of each value", FP8_ERROR * 100.0),
            Self::Quantized(Codes::Fp4 { .. }) => "FP4, within half a step".into(),
        }
    }
}

impl Fit {
    pub fn describe_calibrated() -> String {
        format!(
            "calibrated codes, RMS error within {CALIBRATED_TENSOR_STEPS} steps per tensor and \
             {CALIBRATED_GROUP_STEPS} per group"
        )
    }
}

impl Codes {
    /// The bits of a code: of two quantized forms, the coarser was made from the finer.
    pub fn bits(self) -> u32 {
        match self {
            Self::Integer { bits, .. } => bits,
            Self::Fp8 => 8,
            Self::Fp4 { .. } => 4,
        }
    }

    fn check_row(self, excess: &mut Excess, start: usize, ours: &[f32], theirs: &[f32]) {
        widely_vectorized(
            #[inline(always)]
            || {
                excess.largest_original = largest(ours.iter().copied());
                match self {
                    Self::Fp8 => {
                        excess.check(start, ours, theirs, |_, ours, _| FP8_ERROR * ours.abs() + FP8_FLOOR)
                    }
                    Self::Fp4 { group: None } => {
                        excess.check(start, ours, theirs, |_, ours, _| FP4_SLACK * FP4_ERROR * ours.abs())
                    }
                    Self::Fp4 { group: Some(group) } => check_fp4(excess, start, ours, theirs, group),
                    Self::Integer { bits, group } => check_integers(excess, start, ours, theirs, bits, group),
                }
            },
        );
    }
}

#[inline(always)]
fn check_fp4(excess: &mut Excess, start: usize, ours: &[f32], theirs: &[f32], group: usize) {
    let step = |magnitude: f32| (magnitude / FP4_STEPS).max(f32::MIN_POSITIVE);
    each_group(
        excess,
        ours,
        theirs,
        group,
        step,
        #[inline(always)]
        |excess, at, ours, theirs, magnitude| {
            let near_zero = FP4_NEAR_ZERO * magnitude;
            excess.check(start + at, ours, theirs, |_, ours, _| {
                FP4_SLACK * (FP4_ERROR * ours.abs()).max(near_zero)
            });
        },
    );
}

#[inline(always)]
fn check_integers(excess: &mut Excess, start: usize, ours: &[f32], theirs: &[f32], bits: u32, group: usize) {
    let largest_code = ((1 << (bits - 1)) - 1) as f32;
    let step = |magnitude: f32| (magnitude / largest_code).max(LEAST_STEP);
    each_group(
        excess,
        ours,
        theirs,
        group,
        step,
        #[inline(always)]
        |excess, at, ours, theirs, magnitude| {
            // Dequantizing rounds to bfloat16, which matters beside a fine step.
            let nearest = NEAREST_STEPS * step(magnitude) + if bits > 4 { magnitude / 128.0 } else { 0.0 };
            // Most groups clip nothing.
            if largest(ours.iter().zip(theirs).map(|(ours, theirs)| theirs - ours)) <= nearest {
                return;
            }
            let (low, high) = range(theirs);
            let if_clipped = nearest.max(CLIPPED_SHARE * magnitude);
            excess.check(start + at, ours, theirs, |_, ours, theirs| {
                let clipped = (theirs == high) & (ours > high) | (theirs == low) & (ours < low);
                if clipped { if_clipped } else { nearest }
            });
        },
    );
}

/// Counts the error of each group of a row in steps, and calls `check` with the group's place in the row, its
/// values and the largest magnitude of `ours`. `step` gives a group's step from that magnitude.
#[inline(always)]
fn each_group(
    excess: &mut Excess,
    ours: &[f32],
    theirs: &[f32],
    group: usize,
    step: impl Fn(f32) -> f32,
    check: impl Fn(&mut Excess, usize, &[f32], &[f32], f32),
) {
    let group = group.max(1);
    let (mut magnitudes, mut steps) = (Scratch::<f32>::new(ours.len().div_ceil(group)), 0.0);
    for (magnitude, ours) in magnitudes.iter_mut().zip(ours.chunks(group)) {
        *magnitude = largest(ours.iter().copied());
        steps += step(*magnitude);
    }
    let usual_step = steps / magnitudes.len() as f32;
    let groups = ours.chunks(group).zip(theirs.chunks(group)).zip(&*magnitudes);
    for (index, ((ours, theirs), &magnitude)) in groups.enumerate() {
        check(excess, index * group, ours, theirs, magnitude);
        excess.count_steps(ours, theirs, step(magnitude), usual_step);
    }
}

#[inline(always)]
fn round(dtype: DType, value: f32) -> f32 {
    match dtype {
        DType::BF16 => bf16::from_f32(value).to_f32(),
        DType::F16 => f16::from_f32(value).to_f32(),
        _ => value,
    }
}
