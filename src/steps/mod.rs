//! The steps of a job. Each takes an opened model, wraps its tensors in recipes, and reads no weights.

pub mod convert;
pub mod cut;
pub mod delta;
pub mod dequantize;
pub mod merge;
pub mod merge_models;
pub mod quantize;
