//! Reference forward passes.
