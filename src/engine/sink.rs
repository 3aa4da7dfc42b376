//! Writes the tiles of one piece to one file, but for the bytes that are cloned or left to the commit.

use std::collections::BTreeSet;
use std::ops::Range;

use super::journal::Seam;
use super::output::OutputFile;
use crate::error::Result;

/// The largest page of any system. Machines that cache one page can undo each other's writes to it.
pub(super) const PAGE: u64 = 64 << 10;

pub(super) struct Sink<'a> {
    /// The file's number in the plan.
    index: usize,
    file: &'a OutputFile,
    /// The bytes that the file has already, as blocks of the source. They are in order.
    cloned: &'a [Range<u64>],
    /// The pages that hold another part's bytes too, by file and number.
    shared_pages: &'a BTreeSet<(usize, u64)>,
    /// What belongs in those pages, and is left to the run that commits.
    pub seams: Vec<Seam>,
}

impl<'a> Sink<'a> {
    pub fn new(
        index: usize,
        file: &'a OutputFile,
        cloned: &'a [Range<u64>],
        shared_pages: &'a BTreeSet<(usize, u64)>,
    ) -> Self {
        Self { index, file, cloned, shared_pages, seams: Vec::new() }
    }

    pub fn has(&self, bytes: &Range<u64>) -> bool {
        self.cloned.iter().any(|cloned| cloned.start <= bytes.start && bytes.end <= cloned.end)
    }

    /// Whether [`Sink::put`] would do no more than write all of these bytes.
    pub fn only_writes(&self, bytes: &Range<u64>) -> bool {
        self.cloned.is_empty() && self.shared_within(bytes.clone()).next().is_none()
    }

    fn shared_within(&self, bytes: Range<u64>) -> impl Iterator<Item = u64> + use<'a> {
        let pages = (self.index, bytes.start / PAGE)..(self.index, bytes.end.div_ceil(PAGE));
        self.shared_pages.range(pages).map(|(_, page)| *page)
    }

    pub fn put(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (mut next, end) = (offset, offset + bytes.len() as u64);
        for cloned in self.cloned.iter().filter(|cloned| cloned.start < end && offset < cloned.end) {
            self.put_new(next, &bytes[(next - offset) as usize..(cloned.start.max(next) - offset) as usize])?;
            next = cloned.end.min(end);
        }
        self.put_new(next, &bytes[(next - offset) as usize..])
    }

    fn put_new(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let (mut next, end, file) = (offset, offset + bytes.len() as u64, self.index);
        let within = |from: u64, to: u64| &bytes[(from - offset) as usize..(to - offset) as usize];
        for page in self.shared_within(offset..end) {
            let seam = next.max(page * PAGE)..end.min((page + 1) * PAGE);
            self.file.write_at(next, within(next, seam.start))?;
            self.seams.push(Seam { file, offset: seam.start, bytes: within(seam.start, seam.end).to_vec() });
            next = seam.end;
        }
        self.file.write_at(next, within(next, end))
    }
}
