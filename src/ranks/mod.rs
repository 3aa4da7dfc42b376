//! Whole tensors to the shares that ranks hold, and back.

pub mod legacy;
pub mod paddle;
mod shares;
