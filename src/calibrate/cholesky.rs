//! The Cholesky factor of a large matrix, in blocks.

use rayon::prelude::*;

use crate::device::cpu::product::{View, accumulate};

const BLOCK: usize = 64;

/// Overwrites the lower triangle of a symmetric matrix with `L`, where the matrix is `L · Lᵀ`.
/// Returns false if it is not positive definite. The upper triangle is left with arbitrary values.
pub fn factor(matrix: &mut [f32], size: usize) -> bool {
    for first in (0..size).step_by(BLOCK) {
        let width = BLOCK.min(size - first);
        let (band, below) = matrix[first * size..].split_at_mut(width * size);
        let mut corner = vec![0.0; width * width];
        for (index, row) in band.chunks_mut(size).enumerate() {
            let row = &mut row[first..=first + index];
            substitute(&mut row[..index], &corner, width);
            let square = row[index] - row[..index].iter().map(|entry| entry * entry).sum::<f32>();
            if square.is_nan() || square <= 0.0 {
                return false;
            }
            row[index] = square.sqrt();
            corner[index * width..][..=index].copy_from_slice(row);
        }

        let mut panel = vec![0.0; below.len() / size * width];
        below.par_chunks_mut(size).zip(panel.par_chunks_mut(width)).for_each(|(row, copy)| {
            substitute(&mut row[first..][..width], &corner, width);
            copy.copy_from_slice(&row[first..][..width]);
        });
        below.par_chunks_mut(BLOCK * size).enumerate().for_each(|(index, rows)| {
            let (above, count) = (index * BLOCK, rows.len() / size);
            let own = View::new(&panel[above * width..], [count, width], width);
            let all = View::new(&panel, [above + count, width], width).transposed();
            accumulate(&mut rows[first + width..], size, -1.0, own, all);
        });
    }
    true
}

/// Solves `x · cornerᵀ = row` in place, for a lower triangle whose rows are `stride` apart.
fn substitute(row: &mut [f32], corner: &[f32], stride: usize) {
    for (index, line) in corner.chunks(stride).enumerate().take(row.len()) {
        let known: f32 = row[..index].iter().zip(line).map(|(a, b)| a * b).sum();
        row[index] = (row[index] - known) / line[index];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_factor_of_a_product_is_its_triangle() {
        let (size, mut rng) = (150, fastrand::Rng::with_seed(1));
        let entry = |index: usize| match (index % size).cmp(&(index / size)) {
            std::cmp::Ordering::Less => 0.2 * (rng.f32() - 0.5),
            std::cmp::Ordering::Equal => 1.0 + rng.f32(),
            std::cmp::Ordering::Greater => 0.0,
        };
        let triangle: Vec<f32> = (0..size * size).map(entry).collect();
        let row = |index: usize| &triangle[index * size..][..size];
        let product =
            |index: usize| row(index / size).iter().zip(row(index % size)).map(|(a, b)| a * b).sum();
        let mut matrix: Vec<f32> = (0..size * size).map(product).collect();
        assert!(factor(&mut matrix, size));
        for index in (0..size * size).filter(|index| index % size <= index / size) {
            assert!((matrix[index] - triangle[index]).abs() < 1e-5, "{index}");
        }
        assert!(!factor(&mut [1.0, 2.0, 2.0, 1.0], 2));
    }
}
