//! Tensors that repeat another, and are dropped only if they truly do.

use crate::checkpoint::Tensors;
use crate::error::{Error, Result};
use crate::mapping::{Alias, Layout, Section, Side};
use crate::option::NO_MTP;
use crate::tensor::{Region, Scratch, Tensor};

/// A copy that differs at all mostly does so at once. This much is compared before any writing.
const SAMPLED_ELEMENTS: usize = 1 << 16;

/// The tensors without their copies. Reading an original then fails where its copy differs.
pub fn guard_copies(layout: &Layout, side: Side, tensors: &Tensors) -> Result<Tensors> {
    let mut guarded = layout.with_originals(side, tensors);
    for (alias, copy, original) in layout.copies_in(side, tensors) {
        let differs = difference(alias);
        if copy.shape() != original.shape() {
            return Err(differs);
        }
        let original = guarded[&alias.of].clone();
        let (copy, inputs) = (copy.cast(original.dtype())?, vec![original.clone(), copy.clone()]);
        let (dtype, shape) = (original.dtype(), original.shape().to_vec());
        let compared = Tensor::computed(dtype, shape, inputs, move |region: &Region, out| {
            let mut other = Scratch::new(out.len());
            original.fill(region, out)?;
            copy.fill(region, &mut other)?;
            if *out == *other { Ok(()) } else { Err(differs.clone()) }
        });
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
