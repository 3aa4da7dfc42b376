//! What a verification found, and the verdict that follows from it.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use super::parity::Parity;
use super::weights::Comparison;
use crate::error::{Error, some_of};
use crate::mapping::Section;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub checkpoints: Vec<Subject>,
    /// `I/N`, where only a share of the tensors was read.
    pub part: Option<String>,
    /// What is wrong with one checkpoint, whatever it is compared with.
    pub problems: Vec<Problem>,
    /// The checks of that kind that were made.
    pub checked: Vec<String>,
    /// Settings that differ and affect the result. Absent if none were compared.
    pub settings: Option<Vec<Setting>>,
    /// Sections that only one side has.
    pub left_out: Vec<LeftOut>,
    /// Whether those fail the verification.
    pub strict: bool,
    pub weights: Option<Comparison>,
    pub forward: Option<Forward>,
    pub notes: Vec<String>,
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

#[derive(Debug, PartialEq, Serialize)]
pub struct Setting {
    pub name: String,
    pub a: Value,
    pub b: Value,
    /// Where the two values stand, if not in the configs of A and B.
    pub between: Option<[String; 2]>,
}

#[derive(Debug, Serialize)]
pub struct LeftOut {
    pub section: Section,
    pub absent_from: &'static str,
}

#[derive(Debug, Serialize)]
pub struct Forward {
    pub device: String,
    pub tokens: usize,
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

impl Forward {
    pub fn parities(&self) -> impl Iterator<Item = &Parity> {
        [&self.main].into_iter().chain(&self.controls)
    }

    /// The KL and its limit, if it is over.
    pub fn excess_kl(&self) -> Option<(f64, f64)> {
        Some((self.main.logits.first()?.kl, self.max_kl?)).filter(|(kl, most)| kl > most)
    }
}

impl LeftOut {
    pub fn sentence(&self) -> String {
        format!("{} has no {}", self.absent_from, self.section.describe())
    }
}

impl Report {
    pub(super) fn damage(&mut self, side: &'static str, error: &Error) {
        let message = error.to_string();
        if !self.problems.iter().any(|known| known.side == side && known.message == message) {
            self.problems.push(Problem { side, message, hint: error.way_out().map(Into::into) });
        }
    }

    pub fn verdict(&self) -> Verdict {
        if self.failures().is_empty() { Verdict::Pass } else { Verdict::Fail }
    }

    /// The reason for the verdict, in one line.
    pub fn summary(&self) -> String {
        let mut clauses = self.failures();
        if clauses.is_empty() {
            clauses = self.successes();
        }
        if !self.strict {
            clauses.extend(
                self.left_out.iter().map(|out| format!("{}, so that part was left out", out.sentence())),
            );
        }
        clauses.extend(self.part.iter().map(|part| format!("part {part} only")));
        clauses.join("; ")
    }

    /// Every reason to fail. The verdict rests on nothing else.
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
        if self.strict {
            reasons.extend(self.left_out.iter().map(LeftOut::sentence));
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
        reasons
    }

    fn successes(&self) -> Vec<String> {
        let Some(weights) = &self.weights else {
            return vec!["the checkpoint is sound".into()];
        };
        let mut clauses = vec![match weights.tolerated.len() {
            0 => format!("{}, all equal (tolerance 0)", counted(weights.compared, "tensor")),
            some => format!("{} tensors equal and {some} within tolerance", weights.identical),
        }];
        if let Some(Forward { main, .. }) = &self.forward {
            clauses.extend(main.logits.first().map(|logits| match main.tolerance {
                Some(tolerance) => format!("layers and logits agree (tolerance {tolerance:e})"),
                None => {
                    format!("KL {:.2e}, top-1 agreement {:.1}%", logits.kl, 100.0 * logits.top1_agreement)
                }
            }));
        }
        clauses
    }
}

/// `1 tensor`, `2 tensors`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
