//! The bytes of a pickle, buffered, with the arrays in it skipped rather than read.

use std::ops::Range;

use super::{malformed, past_limit};
use crate::error::{Error, Result};
use crate::tensor::ByteSource;

/// Bytes of opcodes and strings. Byte strings are skipped and do not count.
pub const MOST_BYTES: u64 = 1 << 30;
const LONGEST_LINE: usize = 1024;

pub struct Input<'a> {
    source: &'a dyn ByteSource,
    buffer: Vec<u8>,
    used: usize,
    /// What follows the buffer.
    rest: Range<u64>,
    taken: u64,
}

impl<'a> Input<'a> {
    pub fn new(source: &'a dyn ByteSource, range: Range<u64>) -> Self {
        Self { source, buffer: Vec::new(), used: 0, rest: range, taken: 0 }
    }

    /// How many bytes were read, not counting those that were skipped.
    pub fn taken(&self) -> u64 {
        self.taken
    }

    pub fn position(&self) -> u64 {
        self.rest.start - (self.buffer.len() - self.used) as u64
    }

    fn expect(&self, len: u64) -> Result<()> {
        if len > self.rest.end.saturating_sub(self.position()) {
            return Err(Error::damaged("the pickle is truncated").hint("copy or download the file again"));
        }
        Ok(())
    }

    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&[u8]> {
        if self.buffer.len() - self.used < len {
            self.refill(len)?;
        }
        self.used += len;
        self.taken += len as u64;
        Ok(&self.buffer[self.used - len..self.used])
    }

    #[cold]
    fn refill(&mut self, len: usize) -> Result<()> {
        self.expect(len as u64)?;
        if self.taken > MOST_BYTES {
            return Err(past_limit(format!("more than {MOST_BYTES} bytes of opcodes")));
        }
        let start = self.position();
        // Reads grow with the pickle, so that one with many arrays inline is read sparingly.
        let ahead = (self.taken / 8).clamp(4 << 10, 256 << 10);
        self.rest.start = self.rest.end.min(start + ahead.max(len as u64));
        self.buffer.resize((self.rest.start - start) as usize, 0);
        self.used = 0;
        self.source.read_at(start, &mut self.buffer)
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?[0])
    }

    /// A little-endian number of `width` bytes.
    pub fn number(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(self.take(width)?);
        Ok(u64::from_le_bytes(bytes))
    }

    pub fn skip(&mut self, len: u64) -> Result<Range<u64>> {
        self.expect(len)?;
        let start = self.position();
        if start + len <= self.rest.start {
            self.used += len as usize;
        } else {
            (self.rest.start, self.used) = (start + len, self.buffer.len());
        }
        Ok(start..start + len)
    }

    pub fn line(&mut self) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        while line.len() < LONGEST_LINE {
            match self.byte()? {
                b'\n' => return Ok(line),
                byte => line.push(byte),
            }
        }
        Err(malformed("a class name has no end"))
    }
}
