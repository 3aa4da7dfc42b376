//! What to do to a model, as a plain value.
//!
//! A [`Job`] is a [`Source`], some [`Step`]s and a [`Target`]. Converting, quantizing and merging are
//! all jobs, and they chain: one job can export from Megatron, merge an adapter and quantize, reading
//! and writing each weight once. Running it gives an [`Account`].

mod account;
mod delta;
mod identity;
mod plan;
mod quantize;
mod run;
mod single_file;
mod source;
mod step;
mod target;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::account::Account;
pub(crate) use self::account::WrittenFile;
pub use self::delta::Delta;
pub(crate) use self::plan::{Input, PEFT};
pub use self::quantize::{Calibration, Fp8Container, Fp8Options, Group, Int4Options, NumberFormat, Quantize};
pub(crate) use self::run::Mode;
pub use self::source::Source;
pub use self::step::{FloatType, Lora, Step};
pub use self::target::{OutputFormat, Sharding, Target, Trainer};
use crate::context::Context;
pub use crate::device::DeviceChoice;
pub use crate::engine::Part;
use crate::error::Result;
pub use crate::format::delta::DeltaFormat;
pub use crate::mapping::LayerKeys;
pub use crate::open::GluRows;
pub use crate::quant::{Method, Strategy};
pub use crate::steps::cut::Cut;
pub use crate::steps::merge_models::MergeRecipe;

/// Of the serialized form.
const VERSION: u32 = 1;

/// A source, the steps to take it through, and where to write the result.
///
/// It can be serialized, to be run elsewhere. Two runs share their unfinished work, to resume or as
/// [`Part`]s, if their jobs come to the same and their inputs have not changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Job {
    version: u32,
    /// The model to start from.
    pub source: Source,
    /// In the order in which [`Step`] lists them, each at most once.
    #[serde(default)]
    pub steps: Vec<Step>,
    /// What to write, and where.
    pub target: Target,
}

impl Job {
    /// A job that writes `source`, of any format, to `folder` as a Hugging Face model.
    pub fn new(source: impl Into<Source>, folder: impl Into<PathBuf>) -> Self {
        let target = Target { folder: folder.into(), ..Target::default() };
        Self { version: VERSION, source: source.into(), steps: Vec::new(), target }
    }

    /// The same job with one more step.
    pub fn then(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    /// The same job with another kind of output.
    pub fn to(mut self, output: OutputFormat) -> Self {
        self.target.format = output;
        self
    }

    /// Writes the output. Its folder appears only once it is whole.
    pub fn run(&self, context: &Context) -> Result<Account> {
        self.execute(context, Mode::Write, Input::locate)
    }

    /// Makes every check of [`Job::run`] that reads no weights, and tells what would be written.
    pub fn dry_run(&self, context: &Context) -> Result<Account> {
        self.execute(context, Mode::DryRun, Input::locate)
    }
}
