//! What can be said of a model without reading its weights: what a checkpoint holds ([`inspect`]),
//! the flags that train it ([`args`]), the families ([`models`]), whether a [`mapping`] file is valid, and
//! which one to [`suggest`] for a new family.

pub mod args;
pub mod inspect;
pub mod mapping;
pub mod models;
pub mod suggest;
