//! What a verification found, and the verdict that follows from it.

use std::fmt;
use std::path::Path;

use indexmap::IndexSet;
use serde::Serialize;

use super::findings::Comparison;
use super::input::Input;
use super::parity::Parity;
use super::server::Agreement;
use super::unproved::Unproved;
use super::{SIDES, Verify};
pub(super) use crate::compare::settings::Setting;
use crate::engine::Part;
use crate::error::{Error, Result, counted, some_of};
use crate::mapping::Section;
use crate::model::tower::TowerStage;
use crate::option::STRICT;

pub const SHAPES: &str = "names and shapes as in the config";

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub checkpoints: Vec<Subject>,
    /// Where only a share of the tensors was read.
    pub part: Option<Part>,
    /// What is wrong with one checkpoint, whatever it is compared with.
    pub problems: Vec<Problem>,
    /// The checks of that kind that were made, each as what it shows: `no NaN or infinity`.
    pub checked: Vec<String>,
    /// Settings that differ and affect the result. Absent if none were compared.
    pub settings: Option<Vec<Setting>>,
    /// The tokenizer and the like. Absent if there was nothing to compare.
    pub side_files: Option<SideFiles>,
    /// Sections that a side lacks, though the other side has them or its config announces them.
    pub absent_sections: Vec<AbsentSection>,
    /// Whether what was not proved fails the verification.
    pub strict: bool,
    pub weights: Option<Comparison>,
    pub forward: Option<Forward>,
    pub server: Option<Agreement>,
    pub notes: Vec<String>,
    pub not_proved: Vec<Unproved>,
}

#[derive(Debug, Serialize)]
pub struct Subject {
    /// `A` or `B`.
    pub side: &'static str,
    pub source: String,
    /// Absent if it could not be opened.
    pub description: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Problem {
    pub side: &'static str,
    pub message: String,
    pub hint: Option<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct SideFiles {
    /// Subjects such as `tokenizer` and `chat template`.
    pub compared: Vec<&'static str>,
    pub differences: Vec<SideFileDifference>,
}

#[derive(Debug, Serialize)]
pub struct SideFileDifference {
    pub subject: &'static str,
    pub message: String,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct AbsentSection {
    pub section: Section,
    pub absent_from: &'static str,
}

#[derive(Debug, Serialize)]
pub struct Forward {
    pub device: String,
    pub input: Input,
    pub tokens: usize,
    /// How many patches the vision towers ran on, if they were run.
    pub patches: Option<usize>,
    pub max_kl: Option<f64>,
    /// A against B.
    #[serde(flatten)]
    pub main: Parity,
    /// Where A and B rightly differ: passes that must still agree, as they run the same weights.
    pub controls: Vec<Parity>,
    /// The likely reason for a divergence that the weights do not explain.
    pub diagnosis: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Verdict {
    Pass,
    Fail,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Pass { "PASS" } else { "FAIL" })
    }
}

impl SideFiles {
    pub(super) fn add(&mut self, subject: &'static str, differences: impl IntoIterator<Item = String>) {
        if !self.compared.contains(&subject) {
            self.compared.push(subject);
        }
        self.differences
            .extend(differences.into_iter().map(|message| SideFileDifference { subject, message }));
    }
}

impl Forward {
    pub fn parities(&self) -> impl Iterator<Item = &Parity> {
        [&self.main].into_iter().chain(&self.controls)
    }

    /// How far the vision towers' results for the language model lie apart, if they were run.
    pub fn image_features(&self) -> Option<f64> {
        let projector = TowerStage::Projector.to_string();
        self.main.stages.iter().find(|stage| stage.name == projector).map(|stage| stage.error)
    }

    /// The KL and its limit, if it is over.
    pub fn excess_kl(&self) -> Option<(f64, f64)> {
        Some((self.main.logits.first()?.kl, self.max_kl?)).filter(|(kl, most)| kl > most)
    }
}

impl AbsentSection {
    pub fn sentence(&self) -> String {
        format!("{} has no {}", self.absent_from, self.section.describe())
    }
}

impl Report {
    pub(super) fn new(sources: &[&Path], options: &Verify) -> Self {
        let subject = |(side, source): (_, &&Path)| Subject {
            side,
            source: source.display().to_string(),
            description: None,
        };
        let mut report = Self {
            checkpoints: SIDES.into_iter().zip(sources).map(subject).collect(),
            strict: options.strict,
            part: options.part.filter(|part| part.count > 1),
            ..Self::default()
        };
        if let Some(part) = report.part {
            report.skipped("the other parts", format!("only the tensors of part {part} were read"));
        }
        report
    }

    /// A step's result, or none if it met damage, which becomes a problem of that side.
    pub(super) fn found<T>(&mut self, side: &'static str, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.is_damage() => {
                self.damage(side, &error);
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    pub(super) fn all_found(&mut self, side: &'static str, errors: Vec<Error>) -> Result<()> {
        errors.into_iter().try_for_each(|error| self.found::<()>(side, Err(error)).map(drop))
    }

    pub(super) fn made(&mut self, check: &str) {
        if !self.checked.contains(&check.into()) {
            self.checked.push(check.into());
        }
    }

    pub(super) fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub(super) fn damage(&mut self, side: &'static str, error: &Error) {
        let message = error.to_string();
        if !self.problems.iter().any(|known| known.side == side && known.message == message) {
            self.problems.push(Problem { side, message, hint: error.way_out().map(Into::into) });
        }
    }

    pub fn verdict(&self) -> Verdict {
        let is_refused = self.strict && self.not_proved.iter().any(|entry| !entry.asked);
        if is_refused || !self.failures().is_empty() { Verdict::Fail } else { Verdict::Pass }
    }

    /// The reason for the verdict, in one line.
    pub fn summary(&self) -> String {
        let mut clauses = self.failures();
        if self.verdict() == Verdict::Pass {
            clauses = self.successes();
        } else if clauses.is_empty() {
            clauses.push(format!("nothing was found wrong, but {STRICT} needs everything proved"));
        }
        if !self.strict {
            let left_out =
                |absent: &AbsentSection| format!("{}, so that part was left out", absent.sentence());
            clauses.extend(self.absent_sections.iter().map(left_out));
        }
        clauses.extend(self.part.iter().map(|part| format!("part {part} only")));
        let open: IndexSet<&str> = self.not_proved.iter().map(|entry| entry.what.as_str()).collect();
        if !open.is_empty() {
            clauses.push(format!("not proved: {}", Vec::from_iter(open).join(", ")));
        }
        clauses.join("; ")
    }

    /// The notes that `not_proved` does not repeat.
    pub fn remarks(&self) -> impl Iterator<Item = &String> {
        self.notes.iter().filter(|note| !self.not_proved.iter().any(|entry| entry.why == **note))
    }

    /// Everything that was found wrong.
    fn failures(&self) -> Vec<String> {
        let mut reasons = Vec::new();
        for Subject { side, .. } in &self.checkpoints {
            let count = self.problems.iter().filter(|problem| problem.side == *side).count();
            let subject = if self.checkpoints.len() == 1 { "the checkpoint" } else { side };
            reasons.extend((count > 0).then(|| format!("{subject} has {}", counted(count, "problem"))));
        }
        if let Some(settings @ [_, ..]) = self.settings.as_deref() {
            reasons
                .push(format!("settings differ: {}", some_of(settings.iter().map(|setting| &setting.name))));
        }
        if let Some(files) = self.side_files.as_ref().filter(|files| !files.differences.is_empty()) {
            let mut subjects: Vec<&str> = files.differences.iter().map(|one| one.subject).collect();
            subjects.dedup();
            reasons.push(format!("they differ in the {}", subjects.join(" and the ")));
        }
        if self.strict {
            reasons.extend(self.absent_sections.iter().map(AbsentSection::sentence));
        }
        match self.weights.as_ref().map(|weights| weights.differing.as_slice()) {
            Some([one]) => reasons.push(format!("{} differs", one.name)),
            Some(all @ [first, ..]) => {
                reasons.push(format!("{} tensors differ, from {} on", all.len(), first.name))
            }
            _ => {}
        }
        if let Some(forward) = &self.forward {
            if let Some((parity, stage)) = forward.parities().find_map(|one| Some((one, one.divergent()?))) {
                reasons.push(match parity.tolerance {
                    Some(tolerance) => format!("first divergence: {} (tolerance {tolerance:e})", stage.name),
                    None => format!("first NaN or infinity: {}", stage.name),
                });
            }
            reasons.extend(forward.excess_kl().map(|(kl, most)| format!("KL {kl:.2e} is over {most:e}")));
        }
        reasons.extend(self.server.iter().flat_map(Agreement::failures));
        reasons
    }

    fn successes(&self) -> Vec<String> {
        if let Some(server) = &self.server {
            return vec![server.success()];
        }
        let Some(weights) = &self.weights else {
            let mut clauses = vec!["the checkpoint is sound".into()];
            if !self.checked.contains(&SHAPES.into()) {
                clauses.push("its names and shapes were not checked".into());
            }
            return clauses;
        };
        let mut clauses = vec![match weights.tolerated.len() {
            0 => format!("{}, all equal (tolerance 0)", counted(weights.compared, "tensor")),
            some => format!("{} equal and {some} within tolerance", counted(weights.equal, "tensor")),
        }];
        if let Some(forward @ Forward { main, input, .. }) = &self.forward {
            clauses.extend(main.logits.first().map(|logits| match main.tolerance {
                Some(tolerance) => format!("layers and {} agree (tolerance {tolerance:e})", logits.name),
                None if !logits.are_of_tokens() => {
                    format!("the {} differ by {:.2e} of the largest on {input}", logits.name, logits.error)
                }
                None => {
                    let agreement = 100.0 * logits.top1_agreement;
                    format!("KL {:.2e}, top-1 agreement {agreement:.1}% on {input}", logits.kl)
                }
            }));
            let features = forward.image_features().filter(|_| main.tolerance.is_none());
            clauses.extend(features.map(|error| format!("the image features differ by up to {error:.2e}")));
            // A diffusion model gives no logits.
            let output = main.stages.last().filter(|_| main.logits.is_empty());
            clauses.extend(output.map(|output| match main.tolerance {
                Some(tolerance) => format!("blocks and output agree (tolerance {tolerance:e})"),
                None => format!("the outputs differ by up to {:.2e} of a token's size", output.error),
            }));
        }
        clauses
    }
}
