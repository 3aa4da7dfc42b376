//! Learned positions of patches, and how a grid of them is stretched to an image's size.

use rayon::prelude::*;
use serde::Deserialize;

use super::Images;
use crate::error::{Result, ensure};
use crate::tensor::Tensor;

/// PyTorch's constant of cubic convolution.
const CUBIC: f32 = -0.75;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resampling {
    /// None: an image takes the grid's top left corner.
    Exact,
    /// The corner patches of the image and of the grid meet.
    Bilinear,
    /// Their outer edges meet.
    Bicubic,
}

pub enum LearnedPositions {
    /// [high, wide, width].
    Grid(Tensor, Resampling),
    /// [2, places, width]: the vectors of the columns, then those of the rows.
    ByAxis(Tensor),
}

impl Resampling {
    /// The entries of a table of `side`, with their weights, that make up place `index` of `size`.
    fn taps(self, index: usize, size: usize, side: usize) -> Vec<(usize, f32)> {
        let (at, reach) = match self {
            Self::Exact => return vec![(index, 1.0)],
            Self::Bilinear => (index as f32 * (side - 1) as f32 / (size - 1).max(1) as f32, 0..2),
            Self::Bicubic => ((index as f32 + 0.5) * side as f32 / size as f32 - 0.5, -1..3),
        };
        let tap = |offset: i32| {
            let entry = at.floor() + offset as f32;
            let distance = (at - entry).abs();
            let weight = match self {
                Self::Bicubic if distance <= 1.0 => {
                    ((CUBIC + 2.0) * distance - (CUBIC + 3.0)) * distance.powi(2) + 1.0
                }
                Self::Bicubic => CUBIC * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
                _ => 1.0 - distance,
            };
            // Beyond the table's ends, its outermost entries repeat.
            ((entry.max(0.0) as usize).min(side - 1), weight)
        };
        reach.map(tap).collect()
    }
}

impl LearnedPositions {
    pub fn largest_grid(&self) -> Option<[usize; 2]> {
        match self {
            Self::Grid(table, Resampling::Exact) => Some([table.shape()[0], table.shape()[1]]),
            Self::Grid(..) => None,
            Self::ByAxis(table) => Some([table.shape()[1]; 2]),
        }
    }

    /// The rows of the flat table, with their weights, that make up a place's vector.
    fn terms(&self, [row, column]: [usize; 2], grid: [usize; 2]) -> Vec<(usize, f32)> {
        match self {
            Self::ByAxis(table) => vec![(column, 1.0), (table.shape()[1] + row, 1.0)],
            Self::Grid(table, resampling) => {
                let (high, wide) = (table.shape()[0], table.shape()[1]);
                let across = resampling.taps(column, grid[1], wide);
                let line = |(down, share): (usize, f32)| {
                    across.iter().map(move |(right, weight)| (down * wide + right, share * weight))
                };
                resampling.taps(row, grid[0], high).into_iter().flat_map(line).collect()
            }
        }
    }

    /// A vector for each patch.
    pub fn of(&self, images: &Images) -> Result<Vec<f32>> {
        let (Self::Grid(table, _) | Self::ByAxis(table)) = self;
        let (values, width) = (table.to_f32()?, table.shape()[2]);
        let mut out = vec![0.0; images.count_patches() * width];
        for (grid, rows) in images.each() {
            let most = self.largest_grid().unwrap_or(grid);
            ensure!(
                grid[0] <= most[0] && grid[1] <= most[1],
                "an image has {grid:?} patches, and the tower has positions for {most:?}"
            );
            let own = out[rows.start * width..rows.end * width].par_chunks_mut(width);
            own.zip(&images.places[rows]).for_each(|(sums, &place)| {
                for (entry, weight) in self.terms(place, grid) {
                    sums.iter_mut()
                        .zip(&values[entry * width..])
                        .for_each(|(sum, value)| *sum += weight * value);
                }
            });
        }
        Ok(out)
    }
}
