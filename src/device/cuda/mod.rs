//! The CUDA device.

use super::{Device, Precision};
use crate::error::{Result, bail};

/// The first GPU, or the reason why there is none.
pub fn open(_precision: Precision) -> Result<Box<dyn Device>> {
    bail!("this build has no CUDA device")
}
