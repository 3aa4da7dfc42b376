//! What a verification makes of tokenizers, chat templates and stop tokens.

use super::report::Report;
use crate::checkpoint::Checkpoint;
use crate::compare::tokenizer;
use crate::error::Result;

impl Report {
    pub(super) fn check_tokenizer_files(
        &mut self,
        side: &'static str,
        checkpoint: &Checkpoint,
    ) -> Result<()> {
        self.all_found(side, tokenizer::unreadable(checkpoint).collect())
    }

    pub(super) fn compare_tokenizers(&mut self, sides: [&Checkpoint; 2]) -> Result<()> {
        for (subject, outcome) in tokenizer::compare(sides)? {
            if outcome.differences.is_empty() {
                outcome.doubts.into_iter().for_each(|doubt| self.unproved(&format!("the {subject}"), doubt));
                outcome.notes.into_iter().for_each(|note| self.note(note));
            }
            if !outcome.is_lone {
                self.side_files.get_or_insert_default().add(subject, outcome.differences);
            }
        }
        Ok(())
    }
}
