//! Matrix products on one thread: a checked face for the `gemm` crate.

#![allow(unsafe_code)]

/// A matrix within a slice.
#[derive(Clone, Copy)]
pub struct View<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> View<'a> {
    /// Rows that start `stride` values apart.
    pub fn new(values: &'a [f32], shape: [usize; 2], stride: usize) -> Self {
        assert!(reach(shape, stride) <= values.len());
        Self { values, shape, strides: [stride, 1] }
    }

    pub fn transposed(self) -> Self {
        let Self { values, shape: [rows, columns], strides: [down, across] } = self;
        Self { values, shape: [columns, rows], strides: [across, down] }
    }
}

fn reach([rows, columns]: [usize; 2], stride: usize) -> usize {
    if rows == 0 || columns == 0 { 0 } else { (rows - 1).strict_mul(stride).strict_add(columns) }
}

/// `out = left · right`, where the rows of `out` start `stride` values apart.
pub fn multiply(out: &mut [f32], stride: usize, left: View, right: View) {
    product(out, stride, false, 1.0, left, right);
}

/// `out += factor * left · right`.
pub fn accumulate(out: &mut [f32], stride: usize, factor: f32, left: View, right: View) {
    product(out, stride, true, factor, left, right);
}

fn product(out: &mut [f32], stride: usize, keep: bool, factor: f32, left: View, right: View) {
    let ([rows, inner], [_, columns]) = (left.shape, right.shape);
    assert!(inner == right.shape[0] && columns <= stride && reach([rows, columns], stride) <= out.len());
    // SAFETY: every element of the three matrices lies within its slice, as checked here and in
    // `View::new`. The rows of `out` do not overlap, and nothing else borrows it.
    unsafe {
        gemm::gemm(
            rows,
            columns,
            inner,
            out.as_mut_ptr(),
            1,
            stride as isize,
            keep,
            left.values.as_ptr(),
            left.strides[1] as isize,
            left.strides[0] as isize,
            right.values.as_ptr(),
            right.strides[1] as isize,
            right.strides[0] as isize,
            1.0,
            factor,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}
