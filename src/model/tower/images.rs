//! Images as a tower reads them: a row of pixels for each patch, and where each patch lies.

use std::ops::Range;

use super::Tower;
use crate::error::{Result, ensure};
use crate::model::inputs::MOST_ROWS;
use crate::model::tokens::seeded_values;

/// The sizes of seeded images, in cells. Neither is square, and the second is larger than a usual window.
const SEEDED: [[usize; 2]; 2] = [[3, 2], [5, 6]];

/// The patches of each image follow one another, in any order among themselves.
#[derive(Default)]
pub struct Images {
    pub(super) pixels: Vec<f32>,
    /// The row and the column of each patch within its image.
    pub(super) places: Vec<[usize; 2]>,
    /// How many patches high and wide each image is.
    pub(super) grids: Vec<[usize; 2]>,
}

/// The places of a grid, row by row.
pub(super) fn row_by_row([high, wide]: [usize; 2]) -> impl Iterator<Item = [usize; 2]> + Clone {
    (0..high * wide).map(move |index| [index / wide, index % wide])
}

/// The places within a grid's whole cells, cell by cell.
pub(super) fn cell_by_cell(grid: [usize; 2], cell: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
    let within = move |[row, column]: [usize; 2]| {
        row_by_row(cell).map(move |[down, right]| [row * cell[0] + down, column * cell[1] + right])
    };
    row_by_row([grid[0] / cell[0], grid[1] / cell[1]]).flat_map(within)
}

impl Images {
    /// Two images of different sizes, with random pixels that are the same on every machine.
    pub fn seeded(tower: &Tower, seed: u64) -> Result<Self> {
        let (mut images, largest) = (Self::default(), tower.largest_grid().unwrap_or([usize::MAX; 2]));
        let cell = tower.cell;
        ensure!(
            cell[0] <= largest[0] && cell[1] <= largest[1],
            "a token needs more patches than there are positions for"
        );
        for cells in SEEDED {
            let fitting = |axis: usize| cells[axis].min(largest[axis] / cell[axis]);
            let grid = [0, 1].map(|axis| fitting(axis) * cell[axis]);
            images.add(grid, row_by_row(grid))?;
        }
        images.pixels = seeded_values(seed, images.count_patches() * tower.patch.iter().product::<usize>());
        Ok(images)
    }

    /// One more image, whose pixels the caller adds.
    pub(super) fn add(&mut self, grid: [usize; 2], places: impl Iterator<Item = [usize; 2]>) -> Result<()> {
        let total = self.places.len().saturating_add(grid[0].saturating_mul(grid[1]));
        ensure!(total <= MOST_ROWS, "the images have more than {MOST_ROWS} patches");
        self.grids.push(grid);
        self.places.extend(places);
        Ok(())
    }

    pub fn count_patches(&self) -> usize {
        self.places.len()
    }

    /// The grid of each image, and its rows among all patches.
    pub(super) fn each(&self) -> impl Iterator<Item = ([usize; 2], Range<usize>)> {
        self.grids.iter().scan(0, |end, &[high, wide]| {
            *end += high * wide;
            Some(([high, wide], *end - high * wide..*end))
        })
    }

    /// How many cells high and wide each image is. Patches beyond the last whole cell are dropped.
    pub(super) fn cell_grids(&self, cell: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
        self.grids.iter().map(move |grid| [grid[0] / cell[0], grid[1] / cell[1]])
    }

    /// The rows of the patches, cell by cell.
    pub(super) fn by_cell(&self, cell: [usize; 2]) -> Vec<u32> {
        let mut order = Vec::new();
        for (grid, rows) in self.each() {
            let mut row_at = vec![0; rows.len()];
            for row in rows {
                let [down, right] = self.places[row];
                row_at[down * grid[1] + right] = row as u32;
            }
            order.extend(cell_by_cell(grid, cell).map(|[down, right]| row_at[down * grid[1] + right]));
        }
        order
    }

    /// The rows of the patches, window by window, and for each of them where its window lies in that order.
    pub(super) fn by_window(&self, [high, wide]: [usize; 2]) -> (Vec<u32>, Vec<Range<usize>>) {
        let (mut order, mut ranges) = (Vec::new(), Vec::new());
        let window_of = |row: &usize| [self.places[*row][0] / high, self.places[*row][1] / wide];
        for (_, rows) in self.each() {
            let mut rows: Vec<usize> = rows.collect();
            rows.sort_by_key(window_of);
            for window in rows.chunk_by(|one, other| window_of(one) == window_of(other)) {
                ranges.extend(vec![order.len()..order.len() + window.len(); window.len()]);
                order.extend(window.iter().map(|&row| row as u32));
            }
        }
        (order, ranges)
    }
}
