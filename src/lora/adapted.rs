//! A base with adapters laid over it, and the sum of the two.

use std::collections::BTreeSet;

use super::delta::Changes;
use super::vocabulary::{self, Vocabulary};
use super::{Adapter, Deltas, bind, kernel};
use crate::checkpoint::Checkpoint;
use crate::error::{Context, Result};
use crate::tensor::{DType, Tensor};

/// A model that runs its adapters unmerged.
pub struct Adapted {
    /// The base with the tensors that adapters replace. The head is untied if they touch either side.
    pub(super) checkpoint: Checkpoint,
    /// What is still to be added to it.
    pub(super) deltas: Deltas,
    /// What was decided for the user.
    pub notes: Vec<String>,
    /// What may not be as the user meant it.
    pub warnings: Vec<String>,
    pub(super) base: Checkpoint,
    pub(super) vocabulary: Option<Vocabulary>,
    /// The tensors of `checkpoint` that are no longer the base's.
    pub(super) replaced: BTreeSet<String>,
    /// Those of them that an earlier adapter than the one at hand replaced.
    pub(super) changed_earlier: BTreeSet<String>,
    /// The base ties its head, and `checkpoint` has a copy of the embedding in its place.
    pub(super) split_head: bool,
}

/// A model with its adapters added.
pub struct Merged {
    pub checkpoint: Checkpoint,
    /// The tensors that are not the base's. All others are the very same.
    pub changed: BTreeSet<String>,
    /// The head, if it was tied and no longer equals the embedding.
    pub untied: Option<String>,
}

impl Adapted {
    /// Lays adapters over a base in order, each with a factor on its low-rank part.
    pub fn new(base: &Checkpoint, adapters: &[(Adapter, f32)]) -> Result<Self> {
        let mut adapted = Self {
            checkpoint: base.clone(),
            deltas: Deltas::default(),
            notes: Vec::new(),
            warnings: Vec::new(),
            base: base.clone(),
            vocabulary: Vocabulary::find(base)?,
            replaced: BTreeSet::new(),
            changed_earlier: BTreeSet::new(),
            split_head: false,
        };
        for (adapter, scale) in adapters {
            adapted.changed_earlier = adapted.replaced.clone();
            bind::bind(&mut adapted, adapter, *scale).context(&adapter.name)?;
        }
        if adapted.split_head {
            adapted.checkpoint.config = vocabulary::untied(&adapted.checkpoint.config);
        }
        Ok(adapted)
    }

    /// The sum, lazily. A changed tensor is rounded once: to the dtype that `dtype` gives for its name,
    /// or else to the base's.
    pub fn merged(&self, dtype: impl Fn(&str) -> Option<DType>) -> Result<Merged> {
        let mut checkpoint = self.checkpoint.clone();
        let mut changed = self.replaced.clone();
        changed.extend(self.deltas.names().map(String::from));
        let mut untied = None;
        if let Some(Vocabulary { embedding, head, .. }) = self.vocabulary.as_ref().filter(|_| self.split_head)
        {
            if self.sum(embedding, DType::F32)?.same_bytes(&self.sum(head, DType::F32)?)? {
                checkpoint.config = match checkpoint.config.size("vocab_size")? {
                    Some(size) if Some(size) != self.base.config.size("vocab_size")? => {
                        self.base.config.set("vocab_size", size)
                    }
                    _ => self.base.config.clone(),
                };
                if !self.base.tensors.contains_key(head) {
                    checkpoint.tensors.remove(head);
                    changed.remove(head);
                }
            } else {
                changed.insert(head.clone());
                untied = Some(head.clone());
            }
        }
        for name in &changed {
            let sum = match self.original(name).dtype() {
                stored if stored.is_float() => self.sum(name, dtype(name).unwrap_or(stored)).context(name)?,
                _ => self.checkpoint.tensors[name].clone(),
            };
            checkpoint.tensors.insert(name.clone(), sum);
        }
        Ok(Merged { checkpoint, changed, untied })
    }

    /// The base's tensor of a name in `checkpoint`; for a head that it does not store, its embedding.
    pub(super) fn original(&self, name: &str) -> &Tensor {
        match &self.vocabulary {
            Some(vocabulary) if !self.base.tensors.contains_key(name) => {
                &self.base.tensors[&vocabulary.embedding]
            }
            _ => &self.base.tensors[name],
        }
    }

    /// One tensor of the sum.
    pub fn sum(&self, name: &str, dtype: DType) -> Result<Tensor> {
        let tensor = &self.checkpoint.tensors[name];
        match self.deltas.0.get(name) {
            None => tensor.cast(dtype),
            Some(Changes::Matrix(deltas)) => {
                kernel::merged(name, &as_matrix(tensor)?, deltas, dtype)?.reshape(tensor.shape().to_vec())
            }
            Some(Changes::Experts(_)) => {
                let expert = |index| {
                    kernel::merged(name, &tensor.select(0, index)?, self.deltas.of(name, Some(index)), dtype)
                };
                Tensor::stack((0..tensor.shape()[0]).map(expert).collect::<Result<Vec<_>>>()?)
            }
        }
    }
}

/// A convolution's weight is a matrix with a row for each output.
pub(super) fn as_matrix(tensor: &Tensor) -> Result<Tensor> {
    let (rows, rest) = tensor.shape().split_first().context("a scalar is no matrix")?;
    tensor.reshape(vec![*rows, rest.iter().product()])
}
