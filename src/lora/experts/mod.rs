//! Routed experts, which an adapter and its base may each keep stacked or one by one.
//!
//! The base's mapping states the [`form`]s that a layer's experts can have, and its tensors are in one of
//! them. [`Experts`] knows the names of all. An [`ExpertWeight`] is a tensor under such a name, and turns
//! an adapter's change of it into changes of the stored tensors. Where the mapping states no form with
//! that name, or there is no mapping, the [`usual`] forms stand in.

mod form;
mod usual;
mod weight;

use std::collections::HashMap;
use std::sync::Arc;

use self::form::Matrix;
pub use self::usual::{DOWN, ExpertPath, GATE_UP, holds_experts};
use self::weight::Forms;
pub use self::weight::{ExpertWeight, settled_version};
use super::delta::{Delta, Placed};
use crate::checkpoint::{Tensors, module_of};
use crate::error::{AddContext, Result};
use crate::mapping::{Layout, Role};

/// The routed experts of a base.
#[derive(Default)]
pub struct Experts {
    rules: Vec<Arc<Forms>>,
    /// Stacked tensors, and those of single experts that the base does not store.
    weights: HashMap<String, ExpertWeight>,
    /// The stacked tensors of each module, in the mapping's order: `["gate_up_proj", "down_proj"]`.
    parameters: HashMap<String, Vec<String>>,
}

impl Experts {
    pub fn new(tensors: &Tensors, layout: Option<&Layout>) -> Result<Self> {
        let rules = layout.iter().flat_map(|layout| &layout.rules).filter(|rule| rule.role == Role::Expert);
        let stated: Vec<Arc<Forms>> = rules.filter_map(|rule| Forms::new(rule, tensors)).collect();
        let mut experts = Self::default();
        // Only a split form says for sure which axis has the outputs, so rules without one come last.
        for forms in stated.iter().filter(|forms| forms.split().is_some()) {
            experts.add(forms, tensors, |_| true);
        }
        for guess in usual::rules(tensors)?.iter().filter_map(|rule| Forms::new(rule, tensors)) {
            if stated.iter().any(|forms| forms.stored().contradicts(guess.stored())) {
                continue;
            }
            let mut stacked = guess.all.iter().flat_map(|form| &form.matrices).filter(|it| it.is_stacked());
            let lacks_stacked =
                stacked.all(|matrix| experts.parameters(module_of(&matrix.name())).is_empty());
            let is_stacked = !guess.stored().is_split();
            let wanted = |matrix: &Matrix| if matrix.is_stacked() { lacks_stacked } else { is_stacked };
            experts.add(&guess, tensors, wanted);
        }
        for forms in stated.iter().filter(|forms| forms.split().is_none()) {
            experts.add(forms, tensors, |_| true);
        }
        Ok(experts)
    }

    /// Learns the names of the `wanted` matrices. A name keeps the meaning that it got first.
    fn add(&mut self, forms: &Arc<Forms>, tensors: &Tensors, wanted: impl Fn(&Matrix) -> bool) {
        self.rules.push(forms.clone());
        for (name, weight) in forms.weights(wanted) {
            if self.weights.contains_key(&name) || !weight.is_stacked() && tensors.contains_key(&name) {
                continue;
            }
            if let Some((module, parameter)) = name.rsplit_once('.').filter(|_| weight.is_stacked()) {
                let parameters = self.parameters.entry(module.into()).or_default();
                parameters.push(parameter.into());
                parameters.sort_by_key(|parameter| parameter == DOWN);
            }
            self.weights.insert(name, weight);
        }
    }

    pub fn get(&self, name: &str) -> Option<&ExpertWeight> {
        self.weights.get(name)
    }

    /// The stacked tensors that a module has in some form.
    pub fn parameters(&self, module: &str) -> &[String] {
        self.parameters.get(module).map_or(&[], Vec::as_slice)
    }

    /// Whether a module holds weights of experts in some form.
    pub fn has_module(&self, module: &str) -> bool {
        self.parameters.contains_key(module) || self.weights.contains_key(&format!("{module}.weight"))
    }

    /// What turns one expert's delta of a stored stacked tensor into deltas of its projections. They get
    /// the usual names if there are any, since the forward pass knows no others.
    pub fn splitter(&self, name: &str) -> Result<impl Fn(usize, &Delta) -> Result<Vec<Placed>>> {
        let mut rules = self.rules.iter().rev();
        let found =
            rules.find_map(|forms| Some((forms.stored(), forms.stored().find(name)?, forms.split()?)));
        let (stored, matrix, split) = found.context("its mapping has no form with experts one by one")?;
        let is_transposed = stored.matrices[matrix].is_transposed;
        Ok(move |expert, delta: &Delta| {
            stored.place(matrix, expert, &delta.transposed_if(is_transposed)?, split)
        })
    }
}
