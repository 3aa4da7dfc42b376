//! RoPE over several axes: each pair of a head turns by a token's place in time, height or width.

use super::rope::{Rotary, Scaling, table_of_angles};
use crate::device::Rope;
use crate::error::Result;

/// A token's position along each [`Axis`].
pub type Place = [i32; 3];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Axis {
    Time,
    Height,
    Width,
}

pub const AXES: [Axis; 3] = [Axis::Time, Axis::Height, Axis::Width];

pub struct AxialRope {
    /// The axis and the frequency of each pair.
    pub pairs: Vec<(Axis, f32)>,
    /// As in [`Rope`].
    pub interleaved: bool,
    pub gain: f64,
}

/// Those of plain RoPE on `size` entries.
pub fn frequencies(size: usize, base: f64) -> Result<Vec<f32>> {
    Ok(Rotary::new(size, size, base, Scaling::None)?.frequencies(1))
}

impl AxialRope {
    /// Each axis in turn takes so many entries of a head, which it turns as plain RoPE would.
    pub fn by_axis(sizes: &[(Axis, usize)], base: f64, interleaved: bool) -> Result<Self> {
        let mut pairs = Vec::new();
        for &(axis, size) in sizes {
            pairs.extend(frequencies(size, base)?.into_iter().map(|frequency| (axis, frequency)));
        }
        Ok(Self { pairs, interleaved, gain: 1.0 })
    }

    pub fn at(&self, places: &[Place]) -> Result<Rope> {
        let angle = |row: usize, pair: usize| {
            let (axis, frequency) = self.pairs[pair];
            places[row][axis as usize] as f32 * frequency
        };
        let table = table_of_angles([places.len(), self.pairs.len()], self.gain, angle)?;
        Ok(Rope { table, start: 0, interleaved: self.interleaved })
    }
}
