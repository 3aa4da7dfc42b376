//! Experts in FP8 blocks for a family whose loaders take them only stacked, as its release has them: a
//! stack of each matrix's codes, and one of its scales.

use crate::checkpoint::Tensors;
use crate::error::{AddContext, Result};
use crate::mapping::{FormChoice, Layout, Role};
use crate::tensor::{Lattice, Tensor};

/// What follows a weight's name in those of its codes and of its scales.
const PARTS: [&str; 2] = ["", "_scale_inv"];

/// The name of each stack, with those of its matrices. A rule counts if one of its forms has just such stacks.
pub fn stacks(layout: &Layout) -> Vec<(String, Vec<String>)> {
    let mut all = Vec::new();
    for rule in layout.rules.iter().filter(|rule| rule.role == Role::Expert) {
        let split = rule.hf_form(FormChoice::Split);
        let is_stack = |(from, to, lattice): (usize, usize, Lattice)| {
            from == to && lattice.from == lattice.to && lattice.factors.iter().all(|it| it.from == it.to)
        };
        let stacked = rule.hf.iter().find(|form| *form != split && form.lattices(split).all(is_stack));
        let pairs = stacked.into_iter().flat_map(|form| form.slots.iter().zip(&split.slots));
        all.extend(pairs.map(|(stack, matrices)| (stack.name(0), matrices.names().collect())));
    }
    all
}

/// Joins the experts' codes and scales. Changes nothing unless every one of them has both.
pub fn join(tensors: &mut Tensors, stacks: &[(String, Vec<String>)]) -> Result<()> {
    let mut matrices = stacks.iter().flat_map(|(_, matrices)| matrices);
    if !matrices.all(|name| PARTS.iter().all(|part| tensors.contains_key(&format!("{name}{part}")))) {
        return Ok(());
    }
    for ((stack, matrices), part) in stacks.iter().flat_map(|stack| PARTS.map(|part| (stack, part))) {
        let each: Vec<Tensor> =
            matrices.iter().filter_map(|name| tensors.remove(&format!("{name}{part}"))).collect();
        tensors.insert(format!("{stack}{part}"), Tensor::stack(each).context(stack)?);
    }
    Ok(())
}
