//! Checks a CRC-32 from the pieces that are read anyway, in whatever order they come.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crc32fast::Hasher;

use super::{ByteSource, Scratch};
use crate::error::{Error, Result};

/// A range of a source, with offsets counted from its start. The read that completes it fails if
/// the CRC is wrong; [`ByteSource::settle`] reads what is left of one that was read in part.
pub struct CrcChecked {
    inner: Arc<dyn ByteSource>,
    range: Range<u64>,
    expected: u32,
    subject: String,
    deferred: AtomicBool,
    hashed: Mutex<Hashed>,
}

#[derive(Default)]
struct Hashed {
    /// The stretches so far, by start: their end and CRC. Neighbours are merged.
    stretches: BTreeMap<u64, (u64, u32)>,
    /// The CRC of all. It takes the place of the stretches, as a run may read 500,000 such sources.
    whole: Option<u32>,
}

impl Hashed {
    fn gaps(&self, span: Range<u64>) -> Vec<Range<u64>> {
        if self.whole.is_some() { Vec::new() } else { gaps(&self.stretches, span) }
    }
}

impl CrcChecked {
    /// `subject` names the content in messages.
    pub fn new(
        inner: Arc<dyn ByteSource>,
        range: Range<u64>,
        expected: u32,
        subject: impl Into<String>,
    ) -> Arc<Self> {
        Arc::new(Self {
            inner,
            range,
            expected,
            subject: subject.into(),
            deferred: false.into(),
            hashed: Mutex::default(),
        })
    }

    fn hashed(&self) -> MutexGuard<'_, Hashed> {
        self.hashed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn record(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let span = offset..offset + bytes.len() as u64;
        let hash = |part: &Range<u64>| {
            crc32fast::hash(&bytes[(part.start - offset) as usize..(part.end - offset) as usize])
        };
        // Hash outside the lock, and again inside only where another thread got there first.
        let unseen = self.hashed().gaps(span.clone());
        let early: Vec<_> = unseen.into_iter().map(|gap| (hash(&gap), gap)).collect();
        let mut hashed = self.hashed();
        for gap in hashed.gaps(span) {
            let crc = early.iter().find(|known| known.1 == gap).map_or_else(|| hash(&gap), |known| known.0);
            insert(&mut hashed.stretches, gap, crc);
        }
        if let Some(&(_, crc)) = hashed.stretches.get(&0).filter(|(end, _)| *end == self.size()) {
            *hashed = Hashed { whole: Some(crc), ..Hashed::default() };
        }
        if self.deferred.load(Relaxed) { Ok(()) } else { self.verdict(&hashed) }
    }

    fn verdict(&self, hashed: &Hashed) -> Result<()> {
        match hashed.whole {
            Some(crc) if crc != self.expected => Err(Error::damaged(format!(
                "{}: bad CRC in {}: stored {:08x}, computed {crc:08x}",
                self.inner.name(),
                self.subject,
                self.expected
            ))
            .hint("the file is corrupt; copy it again or use another checkpoint")),
            _ => Ok(()),
        }
    }
}

fn gaps(hashed: &BTreeMap<u64, (u64, u32)>, span: Range<u64>) -> Vec<Range<u64>> {
    let mut at = hashed.range(..span.start).next_back().map_or(0, |(_, known)| known.0).max(span.start);
    let mut gaps = Vec::new();
    for (&start, &(end, _)) in hashed.range(span.clone()) {
        gaps.push(at..start);
        at = end;
    }
    gaps.push(at..span.end);
    gaps.retain(|gap| !gap.is_empty());
    gaps
}

fn insert(hashed: &mut BTreeMap<u64, (u64, u32)>, mut span: Range<u64>, mut crc: u32) {
    if let Some((&start, &(end, before))) = hashed.range(..span.start).next_back()
        && end == span.start
    {
        crc = crc_join(before, crc, span.end - span.start);
        span.start = start;
    }
    if let Some((end, after)) = hashed.remove(&span.end) {
        crc = crc_join(crc, after, end - span.end);
        span.end = end;
    }
    hashed.insert(span.start, (span.end, crc));
}

/// The CRC-32 of two stretches end to end, from theirs.
pub fn crc_join(first: u32, second: u32, second_len: u64) -> u32 {
    let mut hasher = Hasher::new_with_initial(first);
    hasher.combine(&Hasher::new_with_initial_len(second, second_len));
    hasher.finalize()
}

impl ByteSource for CrcChecked {
    fn name(&self) -> String {
        self.inner.name()
    }

    fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.inner.read_at(self.range.start + offset, out)?;
        self.record(offset, out)
    }

    fn version(&self) -> String {
        format!("{} {:?} {:08x}", self.inner.version(), self.range, self.expected)
    }

    fn path(&self) -> Option<&Path> {
        self.inner.path()
    }

    fn is_partly_checked(&self) -> bool {
        let hashed = self.hashed();
        !hashed.stretches.is_empty() || hashed.whole.is_some_and(|crc| crc != self.expected)
    }

    fn defer_checks(&self) {
        self.deferred.store(true, Relaxed);
    }

    fn settle(&self) -> Result<()> {
        const STEP: u64 = 1 << 20;
        let unread = match &*self.hashed() {
            Hashed { stretches, whole: None } if stretches.is_empty() => return Ok(()),
            hashed => hashed.gaps(0..self.size()),
        };
        if let (Some(first), Some(last)) = (unread.first(), unread.last()) {
            for offset in (first.start..last.end).step_by(STEP as usize) {
                self.read_at(offset, &mut Scratch::new(STEP.min(last.end - offset) as usize))?;
            }
        }
        self.inner.settle()?;
        self.verdict(&self.hashed())
    }
}
