//! Chunked attention: a sequence is cut into chunks of one size, and a token sees only those of its own.

use crate::device::{Attention, HeadLayout, Matrix, Rope};
use crate::error::Result;
use crate::model::pass::Pass;

impl Pass<'_> {
    /// Attention on the heads within `qkv`. With a `chunk`, each chunk counts as a sequence of its own.
    pub(in crate::model) fn attend(
        &self,
        qkv: &Matrix,
        layout: &HeadLayout,
        rope: &Rope,
        attention: &Attention,
        chunk: Option<usize>,
    ) -> Result<Matrix> {
        let (device, length) = (self.device, self.length);
        let Some(chunk) = chunk.filter(|chunk| *chunk < length) else {
            return device.attend(&self.heads(qkv, layout, rope)?, attention);
        };
        // Copies of the last token fill up the last chunk. No real token sees them.
        let (sequences, filled) = (qkv.rows / length, length.next_multiple_of(chunk));
        let rows = |from: usize, to: usize| -> Vec<u32> {
            (0..sequences * to).map(|row| (row / to * from + (row % to).min(from - 1)) as u32).collect()
        };
        let rope = Rope { table: rope.table.padded(0, filled)?, ..rope.clone() };
        let longer = Pass { length: filled, ..*self };
        let mut heads = longer.heads(&device.pick_rows(qkv, &rows(length, filled))?, layout, &rope)?;
        heads.length = chunk;
        device.pick_rows(&device.attend(&heads, attention)?, &rows(filled, length))
    }
}
