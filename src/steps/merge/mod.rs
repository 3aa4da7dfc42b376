//! Merges LoRA adapters and MTP layers into an opened model.

mod adapter;
mod beside;
mod bridge;
mod donor;
mod draft;
mod lora;
mod mtp;
mod requantization;
mod run;
mod run_config;

use std::collections::BTreeSet;

pub use self::bridge::{export_adapter, is_bridge_adapter};
pub use self::lora::{merge_adapters, unmerged};
pub use self::requantization::Requantization;
pub use self::run::{Keep, Merged, Request, read_adapters};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::error::Result;
use crate::open::Model;

/// What a merge did to a model.
#[derive(Debug, Default)]
pub struct Report {
    /// The tensors that are new or have new values.
    pub changed: BTreeSet<String>,
    pub left_out: Vec<String>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    /// The changed weights of a quantized model, before any rounding.
    pub exact: Tensors,
}

/// The model in the form that it came in. A quantized weight that was not changed keeps its bytes.
pub fn as_stored(model: &Model) -> Result<Checkpoint> {
    match &model.quantization {
        Some(quantization) => quantization.restore(model.checkpoint.clone(), &BTreeSet::new()),
        None => Ok(model.checkpoint.clone()),
    }
}
