//! Megatron's flags: read from a command line, written to one, saved as `args`, and compared with a config's.

pub mod accept;
pub mod check;
pub mod compare;
mod pattern;
pub mod run_config;
pub mod saved;
pub mod stated;
pub mod table;
#[cfg(test)]
mod tests;
pub mod trainer;
pub mod words;
