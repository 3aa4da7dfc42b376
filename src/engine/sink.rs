//! Puts the tiles of one piece into one file, each byte by the way that suits it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::journal::Seam;
use super::mapped::OpenWindow;
use super::output::OutputFile;
use crate::error::Result;

/// The largest page of any system. Machines that cache one page can undo each other's writes to it.
pub(super) const PAGE: u64 = 64 << 10;

pub(super) struct Sink<'a> {
    /// The file's number in the plan.
    index: usize,
    file: Arc<OutputFile>,
    /// The bytes that the file has already, as blocks of the source. They are in order.
    cloned: &'a [Range<u64>],
    /// The pages that hold another part's bytes too, by file and number.
    shared_pages: &'a BTreeSet<(usize, u64)>,
    /// Present if the file may be written through a map.
    window: Option<OpenWindow>,
    /// What belongs in those pages, and is left to the run that commits.
    pub seams: Vec<Seam>,
}

impl<'a> Sink<'a> {
    pub fn new(
        index: usize,
        file: Arc<OutputFile>,
        cloned: &'a [Range<u64>],
        shared_pages: &'a BTreeSet<(usize, u64)>,
        window: Option<OpenWindow>,
    ) -> Self {
        Self { index, file, cloned, shared_pages, window, seams: Vec::new() }
    }

    pub fn has(&self, bytes: &Range<u64>) -> bool {
        self.cloned.iter().any(|cloned| cloned.start <= bytes.start && bytes.end <= cloned.end)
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
        for (_, page) in self.shared_pages.range((file, offset / PAGE)..(file, end.div_ceil(PAGE))) {
            let seam = next.max(page * PAGE)..end.min((page + 1) * PAGE);
            self.write(next, within(next, seam.start))?;
            self.seams.push(Seam { file, offset: seam.start, bytes: within(seam.start, seam.end).to_vec() });
            next = seam.end;
        }
        self.write(next, within(next, end))
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        match &mut self.window {
            Some(window) => self.file.write_crowded(offset, bytes, window),
            None => self.file.write_at(offset, bytes),
        }
    }
}
