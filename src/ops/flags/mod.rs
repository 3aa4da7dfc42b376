//! Megatron's flags: read from a command line, written to one, compared, and saved as `args`.

pub mod compare;
mod pattern;
pub mod saved;
pub mod table;
#[cfg(test)]
mod tests;
pub mod words;
