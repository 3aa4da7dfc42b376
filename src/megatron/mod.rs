//! Megatron's flags, which [`table`] lists. [`words`] reads and writes them as a command line, and [`saved`]
//! as a checkpoint's `args`. [`check`] compares a command line with a config, and [`stated`] a run's `args`.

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
