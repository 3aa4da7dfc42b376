//! Tensors that repeat another, and are dropped only if they truly do.

use crate::checkpoint::Tensors;
use crate::error::{Error, Result};
use crate::mapping::{Alias, Layout, Section, Side};
use crate::option::NO_MTP;
use crate::tensor::Tensor;

/// So many elements are compared before any writing: an untied head mostly differs in its first row.
const SAMPLED_ELEMENTS: usize = 1 << 16;

/// The tensors without their copies. Reading an original then fails where its copy differs.
pub fn guard_copies(layout: &Layout, side: Side, tensors: &Tensors) -> Result<Tensors> {
    let mut guarded = layout.with_originals(side, tensors);
    for (alias, copy, original) in layout.copies_in(side, tensors) {
        let differs = difference(alias);
        if copy.shape() != original.shape() {
            return Err(differs);
        }
        let dtype = original.dtype();
        let both = vec![guarded[&alias.of].clone(), copy.cast(dtype)?];
        let compared = Tensor::first_of_equal(both, move |_| differs.clone());
        compared.fill_flat(0, &mut vec![0; compared.elements().min(SAMPLED_ELEMENTS) * dtype.size()])?;
        guarded.insert(alias.of.clone(), compared);
    }
    for alias in layout.aliases_on(side) {
        guarded.remove(&alias.name);
    }
    Ok(guarded)
}

fn difference(Alias { name, of, section, .. }: &Alias) -> Error {
    Error::damaged(format!("{name} should be a copy of {of}, but differs from it")).hint(match section {
        Section::Mtp => format!("Megatron's MTP layers use the model's own: refresh the copy with `zoo merge mtp`, or give {NO_MTP}"),
        _ => "if the model is not tied, set tie_word_embeddings to false in config.json; if it is, delete the copy".into(),
    })
}
