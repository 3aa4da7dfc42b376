//! Runs a plan and commits its output. It knows no model and no format.

mod plan;

pub use self::plan::{Plan, PlannedFile, Span};
