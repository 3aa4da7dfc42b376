//! Checkpoint formats: files to tensors, and tensors to plans. They know no model.

pub mod hf;
pub mod hub;
pub mod safetensors;
