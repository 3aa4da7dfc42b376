//! What the commands do, as functions that print nothing.

pub mod args;
pub mod convert;
pub mod dequantize;
pub mod digest;
pub mod flags;
pub mod forward;
pub mod inspect;
pub mod legacy;
pub mod mappings;
pub mod merge;
pub mod models;
pub mod open;
pub mod paddle;
pub mod quantize;
mod shares;
pub mod verify;
