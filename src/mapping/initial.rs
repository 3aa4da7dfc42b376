//! Tensors that only the sharded side has, such as those of a module that a trainer adds to the release's.
//!
//! They are written with one value, and Hugging Face has no place for what training makes of them.

use super::layout::{Initial, Layout, Rule};
use super::terms::Side;
use crate::checkpoint::Tensors;
use crate::error::{Result, some_of};
use crate::tensor::{DType, Tensor, checked_bytes};

impl Initial {
    pub fn key(&self) -> String {
        self.rule.sharded[0].slots[0].name(0)
    }

    fn tensor(&self) -> Result<Tensor> {
        let (shape, value) = (self.rule.sharded[0].slots[0].shape(), self.value);
        checked_bytes(DType::F32, &shape)?;
        Tensor::zeros(DType::F32, shape).map(DType::F32, move |values| values.fill(value))
    }
}

impl Layout {
    /// The rules of all that the sharded side is written with.
    pub(super) fn sharded_rules(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().chain(self.initials.iter().map(|initial| &initial.rule))
    }

    /// Adds those of the sections that are there.
    pub(super) fn add_initials(&self, sharded: &mut Tensors) -> Result<()> {
        if self.initials.is_empty() {
            return Ok(());
        }
        let sections = self.sections_in(Side::Sharded, sharded);
        for initial in self.initials.iter().filter(|initial| sections.contains(&initial.rule.section)) {
            sharded.insert(initial.key(), initial.tensor()?);
        }
        Ok(())
    }

    /// Gives them the values that they have in `source`, which may be a trainer's checkpoint too.
    pub fn keep_trained(&self, sharded: &mut Tensors, source: &Tensors) {
        for key in self.initials.iter().map(Initial::key) {
            if let (Some(written), Some(trained)) = (sharded.get_mut(&key), source.get(&key))
                && written.shape() == trained.shape()
            {
                *written = trained.clone();
            }
        }
    }

    /// For an export: names those that no longer have their initial value.
    pub fn note_on_trained(&self, sharded: &Tensors) -> Result<Option<String>> {
        let mut trained = Vec::new();
        for initial in &self.initials {
            let Some(tensor) = sharded.get(&initial.key()) else { continue };
            if tensor.to_f32()?.iter().any(|value| *value != initial.value) {
                trained.push(initial.key());
            }
        }
        Ok((!trained.is_empty()).then(|| {
            format!(
                "Hugging Face's model has no place for {}, so their values are left out",
                some_of(&trained)
            )
        }))
    }
}
