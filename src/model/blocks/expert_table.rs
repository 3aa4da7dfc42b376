//! Hash routing: a table names each token's experts, and the router only weighs them.

use crate::device::{Matrix, Router};
use crate::error::{Error, Result};
use crate::model::pass::Pass;
use crate::model::weights::Scope;
use crate::tensor::Tensor;

pub struct ExpertTable {
    name: String,
    /// Integers, [vocabulary, top_k].
    table: Tensor,
}

impl Scope<'_> {
    pub(in crate::model) fn expert_table(
        &self,
        name: &str,
        vocab: usize,
        top_k: usize,
    ) -> Result<ExpertTable> {
        Ok(ExpertTable { name: self.name(name), table: self.indices(name, &[vocab, top_k])? })
    }
}

impl Pass<'_> {
    /// What [`crate::device::Device::choose_experts`] gives, for the experts that a table names.
    pub(in crate::model) fn look_up_experts(
        &self,
        ExpertTable { name, table }: &ExpertTable,
        router: &Router,
        logits: &Matrix,
    ) -> Result<(Vec<u32>, Vec<f32>)> {
        let (all, &Router { top_k, experts, .. }) = (table.to_indices()?, router);
        let mut chosen = Vec::with_capacity(self.ids.len() * top_k);
        for &id in self.ids {
            for &expert in all.iter().skip(id as usize * top_k).take(top_k) {
                let known = u32::try_from(expert).ok().filter(|expert| (*expert as usize) < experts);
                let fault = || format!("{name} sends token {id} to expert {expert}, and there are {experts}");
                chosen.push(known.ok_or_else(|| Error::damaged(fault()))?);
            }
        }
        let weights = router.weigh_all(&self.device.values(logits)?, &chosen);
        Ok((chosen, weights))
    }
}
