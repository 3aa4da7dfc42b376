//! What a verification leaves open.
//!
//! A check that was not made is neither a pass nor a failure: it is [`Unproved`]. `--strict` fails on
//! it, unless the user `asked` to leave it out, as `--weights-only` and `--part` do.

use serde::Serialize;

use super::report::{AbsentSection, Report};
use super::view::Weights;
use super::{SIDES, view};
use crate::error::some_of;
use crate::format::Format;
use crate::format::hf::is_other_weights;
use crate::mapping::{Framework, Section};
use crate::open::{ACCEPTED, Model, UNCONFIRMED};

#[derive(Debug, PartialEq, Serialize)]
pub struct Unproved {
    /// A few words for the verdict's line, such as `the tokenizer`.
    pub what: String,
    pub why: String,
    /// Whether an option left it out.
    pub asked: bool,
}

impl Report {
    /// Records what could not be checked. `why` is also a note, since scripts look for it there.
    pub(super) fn unproved(&mut self, what: &str, why: String) {
        self.note(why.clone());
        self.list_unproved(what, why, false);
    }

    /// Records what the user asked to leave out.
    pub(super) fn skipped(&mut self, what: &str, why: String) {
        self.list_unproved(what, why, true);
    }

    fn list_unproved(&mut self, what: &str, why: String, asked: bool) {
        let entry = Unproved { what: what.into(), why, asked };
        if !self.not_proved.contains(&entry) {
            self.not_proved.push(entry);
        }
    }

    pub(super) fn set_absent_sections(&mut self, sections: Vec<AbsentSection>) {
        for absent in &sections {
            self.list_unproved(&name_of(absent.section), absent.sentence(), false);
        }
        self.absent_sections = sections;
    }

    /// Passes on what opening a model had to say.
    pub(super) fn list_remarks(&mut self, side: &'static str, model: &Model) {
        let copies = model.stored.left_behind.copies_of_weights();
        if !copies.is_empty() {
            self.note(format!(
                "{side} has other copies of its weights, which were not read: {}",
                some_of(copies)
            ));
        }
        for remark in model.warnings.iter().chain(&model.notes) {
            let why = format!("{side}: {remark}");
            if remark.starts_with(ACCEPTED) {
                self.skipped("the accepted settings", why);
            } else if model.warnings.contains(remark) || remark.contains(UNCONFIRMED) {
                self.unproved("some settings", why);
            } else {
                self.note(why);
            }
        }
    }

    /// Names the files of weights that lie beside a model's own.
    pub(super) fn list_unread_files(&mut self, side: &'static str, model: &Model) {
        let files: Vec<&String> =
            model.checkpoint.side_files.keys().filter(|path| is_other_weights(path)).collect();
        if !files.is_empty() {
            let why = format!("{side} has further files of weights, which were not read: {}", some_of(files));
            self.unproved("further weights", why);
        }
    }

    /// Names what the forward passes did not reach.
    pub(super) fn list_unrun(&mut self, models: &[Model; 2]) {
        let Some(forward) = &self.forward else { return };
        let run =
            [(Section::Mtp, forward.main.logits.len() > 1), (Section::Vision, forward.patches.is_some())];
        let weights = view::weights(&models[0]);
        let same_layout = models.iter().all(has_hf_layout);
        for section in view::optional_sections(&weights) {
            let is_compared = !self.absent_sections.iter().any(|absent| absent.section == section);
            if !is_compared || section.is_of_the_decoder() || run.contains(&(section, true)) {
                continue;
            }
            let name = name_of(section);
            let why = format!("no pass ran {name}, so only the weights were compared");
            // The same bits under the same names compute the same, whether they are run or not.
            if same_layout && self.has_equal_bits(section, &weights) {
                self.note(why);
            } else {
                self.unproved(&name, why);
            }
        }
        for (side, model) in SIDES.into_iter().zip(models) {
            if let Some(owner) = layout_without_pass(model) {
                let why = format!(
                    "{owner}'s layout has no pass of its own: its tensors were read through the mapping"
                );
                self.unproved(&format!("the layout of {side}"), why);
            }
        }
    }

    fn has_equal_bits(&self, section: Section, weights: &Weights) -> bool {
        let mut unequal = self.weights.iter().flat_map(|all| all.tolerated.iter().chain(&all.differing));
        !unequal.any(|finding| weights.get(&finding.name).is_some_and(|weight| weight.section == section))
    }
}

fn name_of(section: Section) -> String {
    format!("the {}", section.describe())
}

/// Whether a model's files hold its tensors as transformers has them, so that no rule moved a value.
fn has_hf_layout(model: &Model) -> bool {
    (model.format == Format::HuggingFace || model.format.is_state_dict())
        && layout_without_pass(model).is_none()
}

/// Whose layout a model is in, if only the mapping knows how to read it.
fn layout_without_pass(model: &Model) -> Option<&'static str> {
    match model.mapped.as_ref().ok()?.setting.framework {
        Framework::Paddle => Some("Paddle"),
        Framework::Torchtitan => Some("torchtitan"),
        _ => None,
    }
}
