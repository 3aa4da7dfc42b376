//! Makes the weights of two checkpoints comparable name by name.

use std::collections::BTreeSet;

use super::SIDES;
use super::report::AbsentSection;
use super::view::{ComparedWeight, Weights, optional_sections, share};
use crate::checkpoint::Tensors;
use crate::engine::Part;
use crate::open::Model;

/// The weights of A and B, and what to compare of them.
pub struct Aligned {
    pub sides: [Weights; 2],
    /// Those of this part, each on one side at least.
    pub names: BTreeSet<String>,
    /// The sections that one side lacks, and that were taken out of the other.
    pub absent: Vec<AbsentSection>,
}

impl Aligned {
    pub fn new(sides: [Weights; 2], models: &[Model; 2], part: Option<Part>) -> Self {
        let mut aligned = Self::of_values(sides, part);
        aligned.add_scales(models, part.is_none_or(|part| part.index == 0));
        aligned
    }

    /// Without the scales of quantized weights.
    pub fn of_values(mut sides: [Weights; 2], part: Option<Part>) -> Self {
        let absent = drop_lone_sections(&mut sides);
        add_copies(&mut sides);
        let names = share(&sides.each_ref(), part).into_iter().map(String::from).collect();
        Self { sides, names, absent }
    }

    /// Adds the scales that both sides store alike, as dequantizing can round a change in one away.
    /// Those of activations belong to no weight, so the first part takes them.
    fn add_scales(&mut self, [a, b]: &[Model; 2], is_first_part: bool) {
        let (Some(ours), Some(theirs)) = (&a.quantization, &b.quantization) else { return };
        let weights = self.names.iter().filter_map(|name| self.sides[0].get(name));
        let stored: BTreeSet<String> = weights.map(|weight| weight.stored_as.clone()).collect();
        for name in &stored {
            let (Some(weight), Some(other)) = (ours.weights.get(name), theirs.weights.get(name)) else {
                continue;
            };
            // A weight that an adapter was merged into is no longer what its scales give.
            let unchanged = a.checkpoint.tensors.get(name).is_some_and(|values| values.is(&weight.values));
            if unchanged && weight.describe() == other.describe() {
                self.add_common_floats(&weight.parts(), &other.parts());
            }
        }
        if is_first_part {
            self.add_common_floats(&ours.extras, &theirs.extras);
        }
    }

    fn add_common_floats(&mut self, ours: &Tensors, theirs: &Tensors) {
        for (name, ours) in ours.iter().filter(|(_, tensor)| tensor.dtype().is_float()) {
            let Some(theirs) = theirs.get(name).filter(|theirs| theirs.shape() == ours.shape()) else {
                continue;
            };
            for (side, tensor) in self.sides.iter_mut().zip([ours, theirs]) {
                side.insert(name.clone(), ComparedWeight::plain(name, tensor));
            }
            self.names.insert(name.clone());
        }
    }
}

fn drop_lone_sections(sides: &mut [Weights; 2]) -> Vec<AbsentSection> {
    let mut absent = Vec::new();
    let [of_a, of_b] = sides.each_ref().map(optional_sections);
    for &section in of_a.symmetric_difference(&of_b) {
        sides.iter_mut().for_each(|side| side.retain(|_, weight| weight.section != section));
        absent.push(AbsentSection { section, absent_from: SIDES[usize::from(of_a.contains(&section))] });
    }
    absent
}

/// Where only one side stores a copy, such as a tied head, the other's original stands in for it.
fn add_copies(sides: &mut [Weights; 2]) {
    for (ours, theirs) in [(0, 1), (1, 0)] {
        let stand_in = |(name, copy): (&String, &ComparedWeight)| {
            let original =
                sides[ours].get(copy.copy_of.as_ref()?).filter(|_| !sides[ours].contains_key(name))?;
            Some((name.clone(), ComparedWeight { copy_of: copy.copy_of.clone(), ..original.clone() }))
        };
        let copies: Vec<_> = sides[theirs].iter().filter_map(stand_in).collect();
        sides[ours].extend(copies);
    }
}
