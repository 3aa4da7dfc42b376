//! One way to store a layer's experts, seen as rows of matrices.
//!
//! An expert has some *projections*, such as gate, up and down. A form keeps each as rows of a *matrix*:
//! `w1.weight` is all gate, while `gate_up_proj` may have gate in its even rows and up in its odd ones.
//! A low-rank change goes from one form to another by moving the rows of its `B`.

use crate::error::Result;
use crate::lora::delta::{Delta, Placed};
use crate::mapping::{Form, Slot};
use crate::tensor::{Factor, Lattice, Step, Tensor};

pub struct ExpertForm {
    pub matrices: Vec<Matrix>,
    /// In the same order in every form of a rule.
    projections: Vec<Rows>,
}

/// A matrix that every expert has: in a tensor of its own, or stacked with those of the other experts.
pub struct Matrix {
    pub slot: Slot,
    pub experts: usize,
    pub outputs: usize,
    pub inputs: usize,
    /// It is stored as `[in, out]`.
    pub is_transposed: bool,
}

/// The rows that hold one projection.
struct Rows {
    matrix: usize,
    start: usize,
    /// The length and stride of each index. Every other row of 64 is `[(32, 2)]`.
    steps: Vec<(usize, usize)>,
}

impl Matrix {
    pub fn is_stacked(&self) -> bool {
        !self.slot.is_indexed()
    }

    /// The name of its tensor, or of the first expert's.
    pub fn name(&self) -> String {
        self.slot.name(0)
    }
}

impl ExpertForm {
    /// `upright` is a form of the same rule whose axes are `[expert, out, in]`. None if `form` does
    /// more than to join, interleave and transpose whole rows.
    pub fn new(form: &Form, upright: &Form) -> Option<Self> {
        let (mut matrices, mut projections) = (Vec::new(), Vec::new());
        for slot in &form.slots {
            let [experts, outputs, inputs] = slot.whole_shape().try_into().ok()?;
            matrices.push(Matrix { slot: slot.clone(), experts, outputs, inputs, is_transposed: false });
        }
        for (_, index, Lattice { to: start, factors, .. }) in upright.lattices(form) {
            let along = |axis: usize| factors.iter().filter(move |factor| factor.from.axis == axis);
            let matrix = &mut matrices[index];
            if along(2).next()?.to.axis == 1 && !matrix.is_transposed {
                std::mem::swap(&mut matrix.outputs, &mut matrix.inputs);
                matrix.is_transposed = true;
            }
            let (output_axis, input_axis) = if matrix.is_transposed { (2, 1) } else { (1, 2) };
            let is_kept = |from: usize, axis: usize, len: usize| {
                along(from).all(|factor| factor.to == Step { axis, by: factor.from.by })
                    && along(from).map(|factor| factor.len).product::<usize>() == len
            };
            let is_rows = along(1).all(|factor| factor.to.axis == output_axis);
            if !(is_rows && is_kept(0, 0, matrix.experts) && is_kept(2, input_axis, matrix.inputs)) {
                return None;
            }
            let steps = along(1).map(|factor| (factor.len, factor.to.by)).collect();
            projections.push(Rows { matrix: index, start: start[output_axis], steps });
        }
        Some(Self { matrices, projections })
    }

    /// Whether each expert has tensors of its own.
    pub fn is_split(&self) -> bool {
        !self.matrices.iter().any(Matrix::is_stacked)
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.matrices.iter().position(|matrix| matrix.name() == name)
    }

    /// Whether `other` has the same tensors, and puts their projections in other rows.
    pub fn contradicts(&self, other: &Self) -> bool {
        let starts = |form: &Self, matrix: usize| -> Vec<usize> {
            form.projections.iter().filter(|rows| rows.matrix == matrix).map(|rows| rows.start).collect()
        };
        self.matrices.iter().enumerate().any(|(index, matrix)| {
            let Some(theirs) = other.find(&matrix.name()) else { return false };
            let ours = starts(self, index);
            ours.len() > 1 && ours != starts(other, theirs)
        })
    }

    /// Turns an `[out, in]` delta of one expert's matrix into deltas of the tensors of `to`.
    pub fn place(&self, matrix: usize, expert: usize, delta: &Delta, to: &Self) -> Result<Vec<Placed>> {
        let place = |(target, left): (&Matrix, Tensor)| {
            let delta =
                Delta::new(left, delta.right.clone(), delta.scale).transposed_if(target.is_transposed)?;
            Ok(Placed {
                name: target.slot.name(expert),
                expert: target.is_stacked().then_some(expert),
                delta,
            })
        };
        self.move_rows(matrix, &delta.left, to)?.into_iter().map(place).collect()
    }

    /// Shares out the `rows` of one matrix among those of `to`. The rows of other projections are zeros.
    pub fn move_rows<'a>(
        &self,
        matrix: usize,
        rows: &Tensor,
        to: &'a Self,
    ) -> Result<Vec<(&'a Matrix, Tensor)>> {
        let columns = rows.shape()[1];
        let mut moved = Vec::new();
        for (index, target) in to.matrices.iter().enumerate() {
            let pairs =
                self.projections.iter().zip(&to.projections).filter(|(_, there)| there.matrix == index);
            if pairs.clone().all(|(here, _)| here.matrix != matrix) {
                continue;
            }
            let shape = vec![target.outputs, columns];
            let piece = |(here, there): (&Rows, &Rows)| match here.matrix == matrix {
                true => (rows.clone(), lattice(here, there, columns)),
                false => (Tensor::zeros(rows.dtype(), shape.clone()), lattice(there, there, columns)),
            };
            let pieces = pairs.map(piece).collect();
            moved.push((target, Tensor::gather(shape, pieces)?));
        }
        Ok(moved)
    }
}

fn lattice(from: &Rows, to: &Rows, columns: usize) -> Lattice {
    let factor =
        |axis, len, from, to| Factor { len, from: Step { axis, by: from }, to: Step { axis, by: to } };
    let rows = from.steps.iter().zip(&to.steps).map(|(&(len, from), &(_, to))| factor(0, len, from, to));
    let factors = rows.chain([factor(1, columns, 1, 1)]).collect();
    Lattice { from: vec![from.start, 0], to: vec![to.start, 0], factors }
}
