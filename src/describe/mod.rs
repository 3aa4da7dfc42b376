//! What can be said of a model without reading its weights.

pub mod args;
pub mod inspect;
pub mod mapping;
pub mod models;
