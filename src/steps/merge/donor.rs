//! Opens the model that MTP layers are taken from.

use std::path::Path;

use super::draft;
use crate::error::Result;
use crate::open::{self, Model, OpenOptions};

/// Opens a donor of MTP layers for `base`: a model in any format, or a draft. A sharded donor that
/// carries no config is read with `fallback_origin`.
pub fn open_donor(
    source: &Path,
    base: &Model,
    fallback_origin: &Path,
    options: &OpenOptions,
) -> Result<Model> {
    let located = open::locate(source, options.download)?;
    let origin =
        (!located.has_config()).then(|| options.origin.as_deref().unwrap_or(fallback_origin).to_owned());
    let mut donor = located.open(&OpenOptions { origin, vocab_size: None, ..options.clone() })?;
    widen_to_origin(&mut donor)?;
    if draft::is_renumbered(&donor)? {
        draft::renumber_for(&mut donor, base, options.dtype)?;
    }
    Ok(donor)
}

/// As in an export, a tensor of a sharded donor gets its origin's dtype, unless that would round it.
fn widen_to_origin(donor: &mut Model) -> Result<()> {
    let Some(origin) = &donor.origin else { return Ok(()) };
    for (name, tensor) in &mut donor.checkpoint.tensors {
        if let Some(like) = origin.inventory.get(name).filter(|like| like.dtype().holds(tensor.dtype())) {
            *tensor = tensor.cast(like.dtype())?;
        }
    }
    Ok(())
}
