//! Takes a long header or index bit by bit, so that it is never in memory whole.

use std::sync::Arc;

use crate::engine::{Packed, Span};

/// About so many bytes are compressed together.
const BLOCK: usize = 512 << 10;

#[derive(Default)]
pub struct Packer {
    spans: Vec<Span>,
    pending: Vec<u8>,
    size: u64,
}

impl Packer {
    pub fn push(&mut self, bytes: impl AsRef<[u8]>) {
        self.size += bytes.as_ref().len() as u64;
        self.pending.extend(bytes.as_ref());
        if self.pending.len() >= BLOCK {
            self.pack();
        }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn finish(mut self) -> Vec<Span> {
        self.pack();
        self.spans
    }

    fn pack(&mut self) {
        self.spans.push(match Packed::new(&self.pending) {
            Some(packed) => Span::Packed(Arc::new(packed)),
            None => Span::Bytes(Arc::new(self.pending.clone())),
        });
        self.pending.clear();
    }
}

#[test]
fn the_spans_hold_what_was_pushed() {
    use crate::engine::PlannedFile;

    for lines in [0, 10, 200_000] {
        let (mut packer, mut text) = (Packer::default(), String::new());
        for line in (0..lines).map(|number| format!("layers.{number}.weight\n")) {
            packer.push(&line);
            text += &line;
        }
        let file = PlannedFile { path: String::new(), spans: packer.finish() };
        assert_eq!(file.spans.iter().any(|span| matches!(span, Span::Packed(_))), lines > 10);
        assert_eq!((file.size(), super::tests::bytes_of(&file)), (text.len() as u64, text.into_bytes()));
    }
}
