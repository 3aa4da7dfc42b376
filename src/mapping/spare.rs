//! Spare parts: rows that a trainer's module has and never reads, so that Hugging Face need not store them.
//!
//! `spare v = k` after a rule lets its Hugging Face forms lack the part `v`. On the way to the sharded side
//! that part is then a copy of `k`, and on the way back it is dropped.

use super::algebra::Piece;
use super::bind::Bound;
use super::syntax::{Filling, Spare};
use crate::error::{AddContext, Result};
use crate::tensor::{Factor, Lattice, Step, Tensor};

impl Bound<'_> {
    /// What goes into the piece `to` of another form, as the part with this label, and how it moves there.
    pub(super) fn source(&self, label: &str, to: &Piece, spares: &[Spare]) -> Result<(Tensor, Lattice)> {
        if let Some(from) = self.form.pieces.iter().find(|piece| piece.label == label) {
            return Ok((self.tensors[from.slot].clone(), from.lattice(to)));
        }
        let spare = spares.iter().find(|spare| spare.label == label);
        match spare.with_context(|| format!("the rule has no part `{label}`"))?.filling {
            Filling::Copy(ref original) => self.source(original, to, spares),
            Filling::Number(number) => {
                let (dtype, shape) =
                    (self.tensors[0].dtype(), to.steps.iter().map(|(len, _)| *len).collect());
                let filled = Tensor::zeros(dtype, shape).map(dtype, move |values| values.fill(number))?;
                let factor = |(axis, &(len, to))| Factor { len, from: Step { axis, by: 1 }, to };
                let factors = to.steps.iter().enumerate().map(factor).collect();
                Ok((filled, Lattice { from: vec![0; to.steps.len()], to: to.start.clone(), factors }))
            }
        }
    }
}
