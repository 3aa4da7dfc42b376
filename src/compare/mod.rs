//! How two models differ apart from their weights: in their [`settings`], and in their [`tokenizer`].
//!
//! `verify` and `diff` report what is found here, and a merge refuses it.

pub mod settings;
pub mod tokenizer;

/// What messages call the first model and the second.
pub const SIDES: [&str; 2] = ["A", "B"];
/// A text for trying tokenizers and models.
pub const SAMPLE: &str = include_str!("sample.txt");
