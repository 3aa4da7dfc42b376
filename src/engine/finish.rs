//! Writes what no piece does: the plan's own bytes, the CRCs within them, and the seams.

use std::collections::BTreeSet;
use std::path::Path;

use rayon::prelude::*;

use super::disk::sync_folder;
use super::journal::{History, Seam};
use super::output::OutputFile;
use super::pieces::Pieces;
use super::{Plan, PlannedFile, Span};
use crate::error::{AddContext, Error, Result};
use crate::tensor::crc_join;

/// What the pieces leave to be written into one file.
#[derive(Clone, Default)]
struct Remainder<'a> {
    /// Each with its offset in the file.
    crcs: Vec<(u64, u32)>,
    seams: Vec<&'a Seam>,
}

/// Completes the files in `out`, all of whose pieces `history` must have.
pub(super) fn finish(plan: &Plan, pieces: &Pieces, history: &History, out: &Path, sync: bool) -> Result<()> {
    let remainders = remainders(plan, pieces, history)?;
    plan.files.par_iter().zip(remainders).try_for_each(|(planned, remainder)| {
        let file = OutputFile::open(out, planned)?;
        file.check_length()?;
        finish_file(&file, planned, remainder)?;
        if sync { file.sync() } else { Ok(()) }
    })?;

    let folders = plan.files.iter().flat_map(|file| Path::new(&file.path).ancestors().skip(1));
    for folder in folders.filter(|_| sync).collect::<BTreeSet<_>>() {
        sync_folder(&out.join(folder)).context(out.display())?;
    }
    Ok(())
}

/// One for each file of the plan.
fn remainders<'a>(plan: &Plan, pieces: &Pieces, history: &'a History) -> Result<Vec<Remainder<'a>>> {
    let mut remainders = vec![Remainder::default(); plan.files.len()];
    let mut numbers = 0..;
    for of_task in pieces.all.chunk_by(|a, b| a.task == b.task) {
        let targets = &pieces.tasks[of_task[0].task].targets;
        let mut sums = vec![0; targets.len()];
        for piece in numbers.by_ref().take(of_task.len()) {
            let done = history.finished.get(&piece).ok_or_else(|| {
                Error::new("some of the finished parts' work was lost").hint("run every part again")
            })?;
            for ((sum, crc), (target, extent)) in sums.iter_mut().zip(&done.crcs).zip(pieces.extents(piece)) {
                if !target.crc_at.is_empty() {
                    *sum = crc_join(*sum, *crc, extent.end - extent.start);
                }
            }
            done.seams.iter().for_each(|seam| remainders[seam.file].seams.push(seam));
        }
        for (target, sum) in targets.iter().zip(sums) {
            remainders[target.file].crcs.extend(target.crc_at.iter().map(|&at| (at, sum)));
        }
    }
    Ok(remainders)
}

fn finish_file(file: &OutputFile, planned: &PlannedFile, remainder: Remainder) -> Result<()> {
    let Remainder { mut crcs, seams } = remainder;
    // An empty tensor has no piece.
    for span in &planned.spans {
        if let (Span::Tensor { crc_at, .. }, 0) = (span, span.size()) {
            crcs.extend(crc_at.iter().flatten().map(|&at| (at, 0)));
        }
    }
    crcs.sort_unstable();
    let mut crcs = crcs.into_iter().peekable();
    for (offset, span) in planned.placed() {
        let Some(mut bytes) = span.own_bytes()? else { continue };
        while let Some((at, crc)) = crcs.next_if(|(at, _)| *at < offset + span.size()) {
            let field = at.checked_sub(offset).and_then(|at| bytes.get_mut(at as usize..at as usize + 4));
            field.context("the plan puts a CRC outside its own bytes")?.copy_from_slice(&crc.to_le_bytes());
        }
        file.write_at(offset, &bytes)?;
    }
    seams.iter().try_for_each(|seam| file.write_at(seam.offset, &seam.bytes))
}
