//! How tokens are sent to experts, and the host's way to compute it.

use rayon::prelude::*;

use super::scalar::sigmoid;
use crate::error::{Result, ensure};
use crate::tensor::Tensor;

pub struct Router {
    pub experts: usize,
    pub score: Score,
    /// Added to the scores for the choice, but not for the weights.
    pub bias: Option<Tensor>,
    pub groups: Option<Groups>,
    pub top_k: usize,
    /// Whether a token's weights are divided by their sum.
    pub normalise: bool,
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Score {
    Softmax,
    Sigmoid,
    /// `sqrt(ln(1 + exp(logit)))`.
    SqrtSoftplus,
}

/// Limits a token to the `kept` best of `count` groups, each judged by the sum of its `best` scores.
#[derive(Clone, Copy)]
pub struct Groups {
    pub count: usize,
    pub kept: usize,
    pub best: usize,
}

impl Router {
    /// The same router, if its numbers fit together.
    pub fn checked(mut self) -> Result<Self> {
        let Self { experts, top_k, .. } = self;
        self.groups = self.groups.filter(|groups| groups.kept != groups.count);
        let mut reachable = experts;
        if let Some(Groups { count, kept, best }) = self.groups {
            ensure!(
                experts.is_multiple_of(count) && kept < count && (1..=experts / count).contains(&best),
                "the router cannot keep {kept} of {count} groups of {experts} experts"
            );
            reachable = experts / count * kept;
        }
        ensure!(top_k <= reachable, "the router cannot choose {top_k} of {reachable} experts");
        Ok(self)
    }

    /// [`super::Device::choose_experts`] on the host.
    pub(super) fn choose_all(&self, logits: &[f32]) -> Result<(Vec<u32>, Vec<f32>)> {
        let bias = self.bias.as_ref().map_or_else(|| Ok(vec![0.0; self.experts]), Tensor::to_f32)?;
        let pairs = logits.len() / self.experts * self.top_k;
        let (mut chosen, mut weights) = (vec![0; pairs], vec![0.0; pairs]);
        let outs = chosen.par_chunks_mut(self.top_k).zip(weights.par_chunks_mut(self.top_k));
        outs.zip(logits.par_chunks(self.experts))
            .with_min_len(32)
            .for_each(|((chosen, weights), logits)| self.choose(logits, &bias, chosen, weights));
        Ok((chosen, weights))
    }

    /// The weights of experts that were chosen otherwise, `top_k` for each row of logits.
    pub fn weigh_all(&self, logits: &[f32], chosen: &[u32]) -> Vec<f32> {
        let mut weights = vec![0.0; chosen.len()];
        let rows = weights.par_chunks_mut(self.top_k).zip(chosen.par_chunks(self.top_k));
        rows.zip(logits.par_chunks(self.experts))
            .with_min_len(32)
            .for_each(|((weights, chosen), logits)| self.weigh(&self.scores(logits), chosen, weights));
        weights
    }

    fn scores(&self, logits: &[f32]) -> Vec<f32> {
        match self.score {
            Score::SqrtSoftplus => {
                logits.iter().map(|logit| (logit.max(0.0) + (-logit.abs()).exp().ln_1p()).sqrt()).collect()
            }
            Score::Sigmoid => logits.iter().copied().map(sigmoid).collect(),
            Score::Softmax => {
                let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let powers: Vec<f32> = logits.iter().map(|logit| (logit - largest).exp()).collect();
                let total: f32 = powers.iter().sum();
                powers.into_iter().map(|power| power / total).collect()
            }
        }
    }

    fn choose(&self, logits: &[f32], bias: &[f32], chosen: &mut [u32], weights: &mut [f32]) {
        let scores = self.scores(logits);
        let mut merits: Vec<f32> = scores.iter().zip(bias).map(|(score, bias)| score + bias).collect();
        if let Some(Groups { count, kept, best }) = self.groups {
            let size = self.experts / count;
            let merit = |group: &[f32]| largest(group, best).iter().map(|&index| group[index]).sum();
            let kept = largest(&merits.chunks(size).map(merit).collect::<Vec<f32>>(), kept);
            let dropped = merits.chunks_mut(size).enumerate().filter(|(group, _)| !kept.contains(group));
            dropped.for_each(|(_, group)| group.fill(f32::NEG_INFINITY));
        }
        for (choice, expert) in chosen.iter_mut().zip(largest(&merits, self.top_k)) {
            *choice = expert as u32;
        }
        self.weigh(&scores, chosen, weights);
    }

    fn weigh(&self, scores: &[f32], chosen: &[u32], weights: &mut [f32]) {
        let scores = chosen.iter().map(|&expert| scores[expert as usize]);
        let total = scores.clone().sum::<f32>() + 1e-20;
        for (weight, score) in weights.iter_mut().zip(scores) {
            *weight = self.scale * if self.normalise { score / total } else { score };
        }
    }
}

/// The indices of the `count` largest values, from the largest down; the earlier wins a tie.
fn largest(values: &[f32], count: usize) -> Vec<usize> {
    let mut best: Vec<usize> = Vec::with_capacity(count + 1);
    for (index, value) in values.iter().enumerate() {
        if best.len() < count || *value > values[best[count - 1]] {
            best.insert(best.partition_point(|&known| values[known] >= *value), index);
            best.truncate(count);
        }
    }
    best
}
