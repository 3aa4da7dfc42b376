//! What to verify, and the answer, as the library has them.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::report::{Report, Verdict};
use super::{pair, server, single};
use crate::context::{self, Context, Event, Task};
use crate::device::{self, DeviceChoice, Precision};
use crate::error::{Result, ensure};
use crate::job::{Lora, Part, Source, Trainer};
use crate::option::{PART, PRECISION, SERVER, SERVER_MODEL, SERVER_TIMEOUT, WEIGHTS_ONLY};

/// A day, in seconds.
const LONGEST_TIMEOUT: f64 = 86_400.0;

/// A check of one checkpoint for damage, of two for being the same model, or of a server for serving one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Verify {
    /// The first checkpoint. Its options for reading hold for both.
    pub a: Source,
    /// The checkpoint that should be the same model.
    pub b: Option<PathBuf>,
    /// In place of `b`: the URL of an OpenAI-compatible server that should be serving `a`. Its key, if it
    /// needs one, is read from `OPENAI_API_KEY`.
    pub server: Option<String>,
    /// The server's name for the model. The default is the only one that it lists.
    pub server_model: Option<String>,
    /// The seconds that each of the server's replies may take. The default is 60.
    pub server_timeout: Option<f64>,
    /// The adapters with which `b`, or the server's model, is `a` merged.
    pub adapters: Vec<Lora>,
    /// Compare settings and weights, and run no forward pass.
    pub weights_only: bool,
    /// Fail on anything that was not proved, but for what `weights_only` and `part` leave out.
    pub strict: bool,
    /// Check that this trainer can load the Megatron checkpoint.
    pub trainer: Option<Trainer>,
    /// Read only this share. Every part must pass.
    pub part: Option<Part>,
    /// How many tokens to run, or the most of `text`. The default is 128, or the whole text.
    /// For a server it is the length of a prompt, and the default is 32.
    pub seq_len: Option<u32>,
    /// Run the tokens of this seed, even where the weights differ.
    pub seed: Option<u64>,
    /// Run this text in place of seeded tokens or the built-in text.
    pub text: Option<String>,
    /// The relative error allowed between passes over equal weights. The default is 1e-4, or 3e-2 in bf16.
    /// For a server it is the mean error of its log-probabilities, in nats, and the default is measured.
    pub tolerance: Option<f64>,
    /// Fail if the mean KL divergence of `b` from `a` is larger, in nats.
    pub max_kl: Option<f64>,
    /// Also accept a tensor whose relative L2 error is at most this.
    pub weight_tolerance: Option<f64>,
    /// Accept no difference in a weight, not even from rounding or quantizing.
    pub exact: bool,
    /// Where the passes run.
    pub device: DeviceChoice,
    /// The type that they compute in.
    pub precision: Precision,
}

/// What a [`Verify`] found. Serialized, it has all the fields of the command's JSON.
#[derive(Debug, Serialize)]
pub struct Verification {
    verdict: Verdict,
    summary: String,
    #[serde(flatten)]
    pub(crate) report: Report,
}

impl Verification {
    /// Whether nothing was found wrong.
    pub fn passed(&self) -> bool {
        self.verdict == Verdict::Pass
    }

    /// The reason for the verdict, in one line.
    pub fn summary(&self) -> &str {
        &self.summary
    }

    /// What was not checked, and why.
    pub fn not_proved(&self) -> impl Iterator<Item = (&str, &str)> {
        self.report.not_proved.iter().map(|entry| (entry.what.as_str(), entry.why.as_str()))
    }
}

impl Verify {
    pub(crate) const MOST_TOKENS: u32 = 1 << 20;

    /// Checks one checkpoint.
    pub fn new(a: impl Into<Source>) -> Self {
        Self { a: a.into(), ..Self::default() }
    }

    /// Compares it with `b` as well.
    pub fn against(self, b: impl Into<PathBuf>) -> Self {
        Self { b: Some(b.into()), ..self }
    }

    /// Asks whether the server at `url` is serving it.
    pub fn served_by(self, url: impl Into<String>) -> Self {
        Self { server: Some(url.into()), ..self }
    }

    /// A difference or damage is in the result. An error means that the question could not be answered.
    pub fn run(&self, context: &Context) -> Result<Verification> {
        self.check()?;
        context.enter(|| {
            let report = self.examine();
            [Task::Reading, Task::Running].map(Event::Ended).into_iter().for_each(context::report);
            report.map(|report| Verification { verdict: report.verdict(), summary: report.summary(), report })
        })
    }

    fn runs_passes(&self) -> bool {
        (self.b.is_some() || self.server.is_some()) && !self.weights_only
    }

    /// An option that would have no effect is refused, since its check would seem to have passed.
    fn check(&self) -> Result<()> {
        let mut bounds = [self.tolerance, self.max_kl, self.weight_tolerance].into_iter().flatten();
        ensure!(
            bounds.all(|bound| bound.is_finite() && bound >= 0.0),
            "a tolerance must be a number from 0 up"
        );
        let is_length = |length| (1..=Self::MOST_TOKENS).contains(&length);
        ensure!(self.seq_len.is_none_or(is_length), "seq_len must be from 1 to {}", Self::MOST_TOKENS);
        let allows_changes = self.weight_tolerance.is_some() || !self.adapters.is_empty();
        ensure!(!(self.exact && allows_changes), "exact excludes a weight_tolerance and adapters");
        self.check_server()?;
        ensure!(
            self.b.is_some() || self.server.is_some() || !(self.exact || allows_changes),
            "comparing weights needs a second checkpoint"
        );
        ensure!(
            self.runs_passes() || (self.tolerance.or(self.max_kl).is_none() && self.text.is_none()),
            "text, tolerance and max_kl are for a forward pass, and none will run"
        );
        ensure!(
            !self.runs_passes() || self.part.is_none(),
            "a forward pass cannot be split by {PART}"; "add {WEIGHTS_ONLY}"
        );
        self.part.map_or(Ok(()), Part::check)
    }

    fn check_server(&self) -> Result<()> {
        if self.server.is_none() {
            ensure!(
                self.server_model.is_none() && self.server_timeout.is_none(),
                "{SERVER_MODEL} and {SERVER_TIMEOUT} need {SERVER}"
            );
            return Ok(());
        }
        let compares_weights = self.weights_only || self.exact || self.weight_tolerance.is_some();
        ensure!(
            self.b.is_none() && !compares_weights && self.trainer.is_none() && self.part.is_none(),
            "{SERVER} compares log-probabilities, so it takes no second checkpoint, trainer, part or option for weights"
        );
        ensure!(
            self.precision == Precision::F32,
            "a server is compared with a pass in f32"; "drop {PRECISION}"
        );
        ensure!(
            self.server_timeout.is_none_or(|seconds| seconds > 0.0 && seconds <= LONGEST_TIMEOUT),
            "{SERVER_TIMEOUT} must be above 0, and at most {LONGEST_TIMEOUT} seconds"
        );
        Ok(())
    }

    fn examine(&self) -> Result<Report> {
        if let Some(url) = &self.server {
            return server::examine(url, self, &self.a.options()?);
        }
        let device = self.runs_passes().then(|| device::open(self.device, self.precision)).transpose()?;
        let open = self.a.options()?;
        match &self.b {
            Some(b) => pair::compare([&self.a.path, b], self, &open, device.as_deref()),
            None => single::examine(self, &open),
        }
    }
}
