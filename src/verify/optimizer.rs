//! Holds a Megatron checkpoint's master weights against its weights.
//!
//! A run that resumes makes its weights anew from the master weights, so the two must agree.

use super::report::Report;
use crate::error::Result;
use crate::open::Model;
use crate::optimizer::States;

impl Report {
    /// `with_moments` reads those too, for their CRCs and for NaN.
    pub(super) fn check_optimizer(
        &mut self,
        side: &'static str,
        model: &Model,
        with_moments: bool,
    ) -> Result<()> {
        match States::read(model) {
            Ok(Some(states)) => {
                if states.has_masters() {
                    self.made("master weights round to the weights");
                }
                if let Some(note) = states.note_on_frozen(model)? {
                    self.note(format!("{side}: {note}"));
                }
                self.check_values(side, &states.tensors(with_moments))?;
            }
            Ok(None) => {}
            Err(error) if error.is_damage() => self.damage(side, &error),
            Err(error) => self.unproved("the master weights", format!("{side}: {error}")),
        }
        Ok(())
    }
}
