//! `zoo verify`: whether a checkpoint is sound, whether two are the same model, and whether a server serves one.
//!
//! A [`Verify`] takes a [`single`] checkpoint through the checks of [`sound`], [`loading`], [`run`] and
//! [`optimizer`]. For a [`pair`] it then compares their [`settings`], [`tokenizer`], other [`files`], [`weights`]
//! and [`passes`]. A [`server`] is compared by its log-probabilities.
//! Whatever is found wrong goes into the [`Report`], and so does what stays [`unproved`].
//! An `Err` means that the question could not be answered.

pub(super) mod align;
mod allowance;
mod causes;
mod components;
mod difference;
mod diffusion;
mod files;
mod findings;
mod input;
mod loading;
mod merged;
mod optimizer;
mod pair;
mod parity;
mod passes;
mod report;
mod request;
mod run;
mod server;
mod settings;
mod single;
mod sound;
#[cfg(test)]
mod tests;
pub(super) mod tiles;
mod tokenizer;
mod towers;
mod unproved;
pub(super) mod view;
mod weights;

pub(super) use self::difference::{largest, read};
pub use self::findings::{Comparison, Finding, LayerError};
pub use self::input::Input;
pub use self::parity::{Drift, Parity};
pub use self::report::{Forward, Report, SideFiles, Verdict};
pub use self::request::{Verification, Verify};
pub use self::server::Agreement;
use crate::compare::SIDES;
pub use crate::compare::settings::Setting;
