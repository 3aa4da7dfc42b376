//! `zoo dequantize`. Opening a model has decoded its weights; this settles how they are stored.

use crate::error::Result;
use crate::mapping::FormChoice;
use crate::open::{Mapped, Model};

/// Stacks the experts of a family for which transformers would pass over them one by one, as
/// quantized models hold them. Returns whether there were any.
pub fn stack_experts(model: &mut Model) -> Result<bool> {
    let Ok(Mapped { family, layout, .. }) = &model.mapped else { return Ok(false) };
    let checkpoint = &mut model.checkpoint;
    if family.loads_split_experts(&checkpoint.config)? {
        return Ok(false);
    }
    let stacked = layout.restate(&checkpoint.tensors, layout, FormChoice::Unsplit(&checkpoint.tensors))?;
    let changed = !stacked.keys().eq(checkpoint.tensors.keys());
    checkpoint.tensors = stacked;
    Ok(changed)
}
