//! The optimizer's settings: its parameter groups, each with a rate, a decay and the step count.
//!
//! A run has one optimizer, or under expert parallelism a **chain** of two: the second has the experts.
//! Megatron loads only a chain of its own length, and finds each group by its settings.

use crate::error::{AddContext, Result, ensure};
use crate::format::pickle::Tree;

use super::listing::{FULLY_RESHARDABLE, OWN_FORMAT};

const GROUPS: &str = "param_groups";
const FOR_EXPERTS: &str = "is_expert_parallel";

/// What one optimizer of a chain saves beside its tensors: `{optimizer: {param_groups}, grad_scaler}`.
#[derive(Clone)]
pub struct Settings(pub Tree);

impl Settings {
    /// Each optimizer's, out of the entry `optimizer` of a checkpoint's saved dict.
    pub fn of_chain(entry: &Tree) -> Vec<Self> {
        let all = match entry.get("optimizer") {
            Some(_) => vec![entry],
            None => entry.entries().iter().map(|(_, one)| one).collect(),
        };
        all.into_iter().map(|one| Self(one.clone())).collect()
    }

    fn groups(&self) -> &[Tree] {
        match self.0.get("optimizer").and_then(|inner| inner.get(GROUPS)) {
            Some(Tree::List(groups)) => groups,
            _ => &[],
        }
    }

    pub fn is_for_experts(&self) -> bool {
        self.groups().iter().any(|group| matches!(group.get(FOR_EXPERTS), Some(Tree::Bool(true))))
    }

    /// The same with `groups`, marked as the experts' or not.
    fn with_groups(&self, groups: &[&[Tree]], for_experts: bool) -> Tree {
        let mut groups = groups.concat();
        for group in &mut groups {
            group.set(FOR_EXPERTS, Tree::Bool(for_experts));
        }
        let mut settings = self.0.clone();
        if let Some(inner) = settings.get_mut("optimizer") {
            inner.set(GROUPS, Tree::List(groups));
        }
        settings.set(OWN_FORMAT, Tree::Text(FULLY_RESHARDABLE.into()));
        settings
    }
}

/// The entry `optimizer` for a run whose experts have an optimizer of their own, or have not.
pub fn rechain(chain: &[Settings], experts_apart: bool) -> Result<Tree> {
    let (experts, dense): (Vec<_>, Vec<_>) =
        chain.iter().filter(|one| !one.groups().is_empty()).partition(|one| one.is_for_experts());
    ensure!(
        dense.len() <= 1 && experts.len() <= 1,
        "the run has {} optimizers, and zoo writes only one, or one and another for experts",
        dense.len() + experts.len()
    );
    let dense = dense.first().context("the checkpoint lacks the optimizer's parameter groups")?;
    let experts = experts.first();
    if !experts_apart {
        // Of two groups with the same settings Megatron takes the later, and it passes over those it lacks.
        let groups = [experts.map_or(&[][..], |experts| experts.groups()), dense.groups()];
        return Ok(dense.with_groups(&groups, false));
    }
    let experts = experts.unwrap_or(dense);
    let chain = [dense.with_groups(&[dense.groups()], false), experts.with_groups(&[experts.groups()], true)];
    Ok(Tree::Dict((0..).map(Tree::Int).zip(chain).collect()))
}
