//! Makes the weights of two checkpoints comparable name by name.

use std::collections::BTreeSet;

use super::SIDES;
use super::report::AbsentSection;
use super::view::{Weight, Weights};
use crate::checkpoint::Tensors;
use crate::mapping::Section;
use crate::ops::open::Model;

/// Returns the sections that one side lacks, which it takes out of the other.
pub fn align(sides: &mut [Weights; 2], models: &[Model; 2]) -> Vec<AbsentSection> {
    let absent = drop_lone_sections(sides);
    add_copies(sides);
    add_scales(sides, models);
    absent
}

fn drop_lone_sections(sides: &mut [Weights; 2]) -> Vec<AbsentSection> {
    let mut absent = Vec::new();
    for section in [Section::Mtp, Section::Vision] {
        let has = sides.each_ref().map(|side| side.values().any(|weight| weight.section == section));
        if has[0] != has[1] {
            sides.iter_mut().for_each(|side| side.retain(|_, weight| weight.section != section));
            absent.push(AbsentSection { section, absent_from: SIDES[usize::from(has[0])] });
        }
    }
    absent
}

/// Where only one side stores a copy, such as a tied head, the other's original stands in for it.
fn add_copies(sides: &mut [Weights; 2]) {
    for (ours, theirs) in [(0, 1), (1, 0)] {
        let stand_in = |(name, copy): (&String, &Weight)| {
            let original =
                sides[ours].get(copy.copy_of.as_ref()?).filter(|_| !sides[ours].contains_key(name))?;
            Some((name.clone(), Weight { copy_of: copy.copy_of.clone(), ..original.clone() }))
        };
        let copies: Vec<_> = sides[theirs].iter().filter_map(stand_in).collect();
        sides[ours].extend(copies);
    }
}

/// Adds the scales that both sides store alike, as dequantizing can round a change in one away.
fn add_scales(sides: &mut [Weights; 2], [a, b]: &[Model; 2]) {
    let (Some(ours), Some(theirs)) = (&a.quantization, &b.quantization) else { return };
    let compared: BTreeSet<String> = sides[0].values().map(|weight| weight.stored_as.clone()).collect();
    for (name, weight) in ours.weights.iter().filter(|(name, _)| compared.contains(*name)) {
        // A weight that an adapter was merged into is no longer what its scales give.
        let unchanged = a.checkpoint.tensors.get(name).is_some_and(|values| values.is(&weight.values));
        if let Some(other) = theirs.weights.get(name)
            && unchanged
            && weight.describe() == other.describe()
        {
            add_common_floats(sides, &weight.parts, &other.parts);
        }
    }
    add_common_floats(sides, &ours.extras, &theirs.extras);
}

fn add_common_floats([a, b]: &mut [Weights; 2], ours: &Tensors, theirs: &Tensors) {
    for (name, ours) in ours.iter().filter(|(_, tensor)| tensor.dtype().is_float()) {
        if let Some(theirs) = theirs.get(name).filter(|theirs| theirs.shape() == ours.shape()) {
            a.insert(name.clone(), Weight::plain(name, ours));
            b.insert(name.clone(), Weight::plain(name, theirs));
        }
    }
}
