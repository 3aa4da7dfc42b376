//! The forms in which processors give images.

use serde::Deserialize;

use super::Tower;
use super::images::{Images, cell_by_cell, row_by_row};
use crate::error::{AddContext, Result, ensure};
use crate::model::inputs::Length::{Named, Of};
use crate::model::inputs::{Argument, Inputs};

const PIXELS: &str = "pixel_values";
const GRIDS: &str = "image_grid_thw";
const SIZES: &str = "image_sizes";
const PLACES: &str = "image_position_ids";

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PixelForm {
    /// A flat row for each patch, cell by cell, and the grid of each image.
    Cells,
    /// Patches in their own shape, row by row, and the grids.
    Rows,
    /// Whole images of the one size that the tower has positions for.
    Squares,
    /// Whole images, padded to the largest, and their sizes.
    Padded,
    /// A flat row for each patch with its column and row. Padding has -1 for both.
    Placed,
}

impl Tower {
    /// The inputs that hold images. A prompt may have none.
    pub fn image_arguments(&self) -> Vec<Argument> {
        let (flat, images) = (Of(self.patch.iter().product()), Named("images"));
        let whole_images = || vec![images, Of(self.plane_patch()[0]), Named("height"), Named("width")];
        let (pixels, about) = match self.pixels {
            PixelForm::Cells => (vec![Named("patches"), flat], Some((GRIDS, vec![images, Of(3)]))),
            PixelForm::Rows => {
                let shape = [Named("patches")].into_iter().chain(self.patch.iter().copied().map(Of));
                (shape.collect(), Some((GRIDS, vec![images, Of(3)])))
            }
            PixelForm::Squares => (whole_images(), None),
            PixelForm::Padded => (whole_images(), Some((SIZES, vec![images, Of(2)]))),
            PixelForm::Placed => {
                (vec![images, Named("patches"), flat], Some((PLACES, vec![images, Named("patches"), Of(2)])))
            }
        };
        let all = [(PIXELS, pixels)].into_iter().chain(about);
        all.map(|(name, shape)| Argument::new(name, &shape).optional()).collect()
    }

    /// The channels, height and width of a patch of a whole image.
    fn plane_patch(&self) -> [usize; 3] {
        self.patch.as_slice().try_into().unwrap_or([self.patch.iter().product(), 1, 1])
    }

    /// None if the inputs are text alone.
    pub fn images(&self, inputs: &Inputs) -> Result<Option<Images>> {
        if ![PIXELS, GRIDS, SIZES, PLACES].iter().any(|name| inputs.has(name)) {
            return Ok(None);
        }
        let (pixels, whole) = (inputs.floats(PIXELS)?, [inputs.length("height"), inputs.length("width")]);
        let images = match self.pixels {
            PixelForm::Cells | PixelForm::Rows => self.in_grids(pixels, inputs)?,
            PixelForm::Squares => {
                let ([_, high, wide], grid) = (self.plane_patch(), self.largest_grid().unwrap_or_default());
                ensure!(
                    [whole[0] / high, whole[1] / wide] == grid,
                    "{PIXELS} has images of {whole:?} pixels; expected {:?}",
                    [grid[0] * high, grid[1] * wide]
                );
                self.cut_up(&pixels, whole, &vec![whole; inputs.length("images")])?
            }
            PixelForm::Padded => self.cut_up(&pixels, whole, inputs.sizes(SIZES)?.as_chunks().0)?,
            PixelForm::Placed => self.at_places(&pixels, inputs)?,
        };
        let has_cells = images.cell_grids(self.cell).all(|[high, wide]| high * wide > 0);
        ensure!(has_cells, "an image is smaller than the {:?} patches that make one token", self.cell);
        Ok(Some(images))
    }

    fn check_whole_cells(&self, grid: [usize; 2], input: &str) -> Result<()> {
        ensure!(
            grid[0].is_multiple_of(self.cell[0]) && grid[1].is_multiple_of(self.cell[1]),
            "{input} gives an image of {grid:?} patches; expected multiples of {:?}",
            self.cell
        );
        Ok(())
    }

    fn in_grids(&self, pixels: Vec<f32>, inputs: &Inputs) -> Result<Images> {
        let mut images = Images { pixels, ..Images::default() };
        let cell = if self.pixels == PixelForm::Cells { self.cell } else { [1, 1] };
        for &[frames, high, wide] in inputs.sizes(GRIDS)?.as_chunks().0 {
            ensure!(frames == 1, "{GRIDS} gives {frames} frames, and the forward pass runs no video");
            self.check_whole_cells([high, wide], GRIDS)?;
            images.add([high, wide], cell_by_cell([high, wide], cell))?;
        }
        let (expected, found) = (images.count_patches(), inputs.length("patches"));
        ensure!(expected == found, "{PIXELS} has {found} patches; expected the {expected} of {GRIDS}");
        Ok(images)
    }

    /// Each image fills the top left corner, of its size, of channels that are `whole` pixels high and wide.
    fn cut_up(&self, pixels: &[f32], whole: [usize; 2], sizes: &[[usize; 2]]) -> Result<Images> {
        let (mut images, [channels, high, wide]) = (Images::default(), self.plane_patch());
        for (size, planes) in sizes.iter().zip(pixels.chunks(channels * whole[0] * whole[1])) {
            ensure!(
                size[0] <= whole[0] && size[1] <= whole[1],
                "{SIZES} gives {size:?} pixels, and {PIXELS} has only {whole:?}"
            );
            let grid = [size[0] / high, size[1] / wide];
            images.add(grid, row_by_row(grid))?;
            for [row, column] in row_by_row(grid) {
                for [channel, line] in row_by_row([channels, high]) {
                    let start = (channel * whole[0] + row * high + line) * whole[1] + column * wide;
                    images.pixels.extend(&planes[start..][..wide]);
                }
            }
        }
        Ok(images)
    }

    fn at_places(&self, pixels: &[f32], inputs: &Inputs) -> Result<Images> {
        let (mut images, count, size) =
            (Images::default(), inputs.length("patches"), self.patch.iter().product());
        let places = inputs.integers(PLACES)?;
        for (places, pixels) in places.as_chunks().0.chunks(count).zip(pixels.chunks(count * size)) {
            let mut own = Vec::new();
            for (&[column, row], patch) in places.iter().zip(pixels.chunks(size)) {
                if [column, row] == [-1, -1] {
                    continue;
                }
                let index = |number: i64| {
                    let index = usize::try_from(number).ok().filter(|index| *index < count);
                    index
                        .with_context(|| format!("{PLACES} holds {number}, and an image has {count} patches"))
                };
                own.push([index(row)?, index(column)?]);
                images.pixels.extend(patch);
            }
            let mut sorted = own.clone();
            sorted.sort_unstable();
            let grid = sorted.last().map_or([0, 0], |[row, column]| [row + 1, column + 1]);
            ensure!(
                sorted.into_iter().eq(row_by_row(grid)),
                "{PLACES} must name each patch of a rectangle once"
            );
            self.check_whole_cells(grid, PLACES)?;
            images.add(grid, own.into_iter())?;
        }
        Ok(images)
    }
}
