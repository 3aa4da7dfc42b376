//! How far some values moved.

use std::iter::Sum;
use std::ops::{AddAssign, Range};

use serde::{Serialize, Serializer};

use crate::error::Result;
use crate::tensor::{DType, Scratch, Tensor, sum_over, to_f32, vectorized};

/// Elements summed at a time in f32. Tiles start at its multiples, so no result depends on their size.
pub const BATCH: usize = 4096;

/// Sums, so that the changes of tiles and tensors add up.
#[derive(Clone, Copy, Default)]
pub struct Change {
    pub elements: u64,
    pub changed: u64,
    /// The changed values that are NaN or infinite on a side. They are in no norm.
    pub not_finite: u64,
    /// The squared norms of A, of B, and of B - A.
    squares: [f64; 3],
}

impl Change {
    pub fn of(pair: &[Tensor; 2], elements: Range<usize>) -> Result<Self> {
        let mut change = Self { elements: elements.len() as u64, ..Self::default() };
        let read = |tensor: &Tensor| {
            let tensor = if tensor.dtype().is_index() { &tensor.cast_indices(DType::I64)? } else { tensor };
            let mut bytes = Scratch::<u8>::new(elements.len() * tensor.dtype().size());
            tensor.fill_flat(elements.start, &mut bytes).map(|()| (tensor.dtype(), bytes))
        };
        let ((our_type, ours), (their_type, theirs)) = (read(&pair[0])?, read(&pair[1])?);
        let (our_size, their_size) = (our_type.size(), their_type.size());
        if !our_type.is_float() || !their_type.is_float() {
            // Integers name experts or tokens, so they have no distance.
            change.changed =
                ours.chunks(our_size).zip(theirs.chunks(their_size)).filter(|(a, b)| a != b).count() as u64;
            return Ok(change);
        }
        let [mut a, mut b] = [[0.0; BATCH]; 2];
        for (ours, theirs) in ours.chunks(BATCH * our_size).zip(theirs.chunks(BATCH * their_size)) {
            let (a, b) = (&mut a[..ours.len() / our_size], &mut b[..ours.len() / our_size]);
            to_f32(our_type, ours, a)?;
            if our_type == their_type && ours == theirs && change.add_unchanged(a) {
                continue;
            }
            to_f32(their_type, theirs, b)?;
            change.add(a, b);
        }
        Ok(change)
    }

    /// Does nothing unless the values are finite.
    fn add_unchanged(&mut self, values: &[f32]) -> bool {
        let square = sum_over(values, values, |a, _| a * a);
        self.squares[..2].iter_mut().filter(|_| square.is_finite()).for_each(|sum| *sum += square);
        square.is_finite()
    }

    fn add(&mut self, a: &[f32], b: &[f32]) {
        let squares = [
            sum_over(a, b, |a, _| a * a),
            sum_over(a, b, |_, b| b * b),
            sum_over(a, b, |a, b| (b - a) * (b - a)),
        ];
        if squares.iter().all(|square| square.is_finite()) {
            let changed: u32 = vectorized(
                #[inline(always)]
                || a.iter().zip(b).map(|(a, b)| u32::from(a != b)).sum(),
            );
            *self += Self { changed: changed.into(), squares, ..Self::default() };
            return;
        }
        for (&a, &b) in a.iter().zip(b) {
            let (is_changed, is_finite) =
                (a != b && !(a.is_nan() && b.is_nan()), a.is_finite() && b.is_finite());
            let values = if is_finite { [a.into(), b.into(), f64::from(b) - f64::from(a)] } else { [0.0; 3] };
            let (changed, not_finite) = (is_changed.into(), (is_changed && !is_finite).into());
            *self += Self { elements: 0, changed, not_finite, squares: values.map(|value| value * value) };
        }
    }

    pub fn has_moved(&self) -> bool {
        self.changed > 0
    }

    /// The norm of B - A over that of A. None if A is all zeros, or integers, and B is not the same.
    pub fn relative(&self) -> Option<f64> {
        match self.squares {
            _ if !self.has_moved() => Some(0.0),
            [a, _, difference] => (a > 0.0).then(|| (difference / a).sqrt()),
        }
    }

    /// From the difference, which keeps its digits where the two are nearly equal.
    pub fn cosine(&self) -> Option<f64> {
        let [a, b, difference] = self.squares.map(f64::sqrt);
        let cosine = || (1.0 - (difference.powi(2) - (a - b).powi(2)) / (2.0 * a * b)).clamp(-1.0, 1.0);
        if self.has_moved() { (a * b > 0.0).then(cosine) } else { Some(1.0) }
    }

    pub fn share(&self) -> f64 {
        self.changed as f64 / self.elements.max(1) as f64
    }

    /// What cannot be measured comes before all that can.
    pub fn order(&self) -> f64 {
        self.relative().filter(|_| self.not_finite == 0).unwrap_or(f64::INFINITY)
    }
}

impl AddAssign for Change {
    fn add_assign(&mut self, other: Self) {
        self.elements += other.elements;
        self.changed += other.changed;
        self.not_finite += other.not_finite;
        self.squares.iter_mut().zip(other.squares).for_each(|(sum, square)| *sum += square);
    }
}

impl Sum for Change {
    fn sum<I: Iterator<Item = Self>>(changes: I) -> Self {
        let mut total = Self::default();
        changes.for_each(|change| total += change);
        total
    }
}

impl Serialize for Change {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = serde_json::json!({
            "relative_change": self.relative(), "cosine": self.cosine(), "changed_share": self.share(),
            "elements": self.elements, "changed": self.changed, "not_finite": self.not_finite,
        });
        fields.serialize(serializer)
    }
}
