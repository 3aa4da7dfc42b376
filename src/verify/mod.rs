//! `zoo verify`: whether a checkpoint is sound, and whether two are the same model.
//!
//! [`examine`] takes one checkpoint through the checks of [`sound`], [`loading`] and [`run`]. [`compare`] does
//! that for two, and then compares their [`settings`], [`tokenizer`], other [`files`], [`weights`] and [`passes`].
//! Whatever is found wrong goes into the [`Report`], and so does what stays [`unproved`]. An `Err`
//! means that the question could not be answered.

mod align;
mod allowance;
mod causes;
mod difference;
mod files;
mod findings;
mod input;
mod loading;
mod merged;
mod pair;
mod parity;
mod passes;
mod report;
mod run;
mod settings;
mod single;
mod sound;
#[cfg(test)]
mod tests;
pub(super) mod tiles;
mod tokenizer;
mod unproved;
pub(super) mod view;
mod weights;

pub(super) use self::difference::{largest, read};
pub use self::findings::{Comparison, Finding, LayerError};
pub use self::input::Input;
pub use self::pair::compare;
pub use self::parity::{Drift, Parity};
pub use self::passes::Passes;
pub use self::report::{Forward, Report, Setting, SideFiles, Verdict};
pub use self::single::examine;
pub use self::weights::WeightTolerance;
use crate::context::Progress;
use crate::engine::Part;
use crate::error::Result;
use crate::lora::Adapter;
use crate::mapping::Framework;
use crate::open::{Model, OpenOptions};

/// What reports call the first checkpoint and the second.
const SIDES: [&str; 2] = ["A", "B"];

/// Given the base, gives each adapter with its scale.
pub type ReadAdapters<'a> = dyn Fn(&Model) -> Result<Vec<(Adapter, f32)>> + 'a;

pub struct VerifyOptions<'a> {
    pub open: OpenOptions,
    /// Who must be able to load the Megatron checkpoints.
    pub trainer: Option<Framework>,
    /// Fails on what was not proved, unless another option left it out.
    pub strict: bool,
    pub part: Option<Part>,
    pub weight_tolerance: WeightTolerance,
    /// Reads the adapters that B is A merged with.
    pub adapters: Option<&'a ReadAdapters<'a>>,
    /// Absent if only weights are compared.
    pub passes: Option<Passes<'a>>,
    pub progress: &'a Progress<'a>,
}
