//! Megatron's flags, which [`table`] lists. [`words`] reads and writes them as a command line, and [`saved`]
//! as a checkpoint's `args`. [`check`] compares a command line with a config, and [`stated`] a run's `args`.
//! Megatron-Bridge has `run_config.yaml` instead: [`run_config`] reads its model, and [`bridge_model`] makes it.

pub mod accept;
pub mod bridge_model;
pub mod check;
pub mod compare;
mod layer_lists;
mod pattern;
pub mod run_config;
pub mod saved;
pub mod stated;
pub mod table;
#[cfg(test)]
mod tests;
pub mod trainer;
pub mod words;
