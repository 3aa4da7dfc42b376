//! One run, from the checks to the commit.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use indicatif::DecimalBytes;
use rayon::prelude::*;

use super::clone::{cloned_bytes, sharing_file_system};
use super::finish::finish;
use super::identity::identify;
use super::journal::{History, Journal};
use super::pieces::Pieces;
use super::read_back::find_loss;
use super::work::{Start, Work};
use super::workers::Workers;
use super::writer::{Writer, shared_pages};
use super::{Destination, Part, Plan};
use crate::context::{Progress, check_cancelled};
use crate::error::{Result, bail, ensure};
use crate::option::PART;
use crate::tensor::sources;

#[derive(Clone, Debug)]
pub struct RunOptions {
    pub sync: bool,
    pub part: Part,
    /// All that the output depends on beyond the plan's own structure and sources. Work is reused only
    /// where this is the same.
    pub job: String,
}

/// What a run did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// Bytes of tensors written by this run.
    pub written: u64,
    /// Bytes that an earlier run had finished.
    pub reused: u64,
    /// Whether unfinished work for other input or options was removed.
    pub discarded: bool,
    pub parts_done: usize,
    /// Whether the output is in place.
    pub committed: bool,
}

/// Writes one part of a plan, or what is left of it, and commits the output if that completes it.
pub fn run(
    plan: &Plan,
    destination: &Destination,
    options: &RunOptions,
    progress: &Progress,
) -> Result<Outcome> {
    run_with(Workers::within_limits(), plan, destination, options, progress)
}

pub(super) fn run_with(
    workers: Workers,
    plan: &Plan,
    destination: &Destination,
    options: &RunOptions,
    progress: &Progress,
) -> Result<Outcome> {
    plan.check_paths()?;
    // A source's files may be links into the destination.
    let files = sources(plan.tensors()).into_iter().filter_map(|source| source.path());
    for file in files.filter(|_| destination.path.exists()).collect::<BTreeSet<_>>() {
        destination.check_apart(file)?;
    }
    let mut work = Work::new(destination, &identify(plan, &options.job), options.part, options.sync);
    attempt(workers, plan, &mut work, options, progress).map_err(|error| {
        let kept = work.abandon(error.is_damage() && options.part.count == 1);
        if check_cancelled().is_err() || (kept && !error.is_damage()) {
            let root = work.root.display();
            let saved = if kept { format!(" from the work saved in {root}") } else { String::new() };
            error.hint(format!("run the same command again to continue{saved}"))
        } else {
            error
        }
    })
}

fn attempt(
    workers: Workers,
    plan: &Plan,
    work: &mut Work,
    options: &RunOptions,
    progress: &Progress,
) -> Result<Outcome> {
    let RunOptions { sync, part, .. } = *options;
    let pieces = Pieces::of(plan);
    let sizes: Vec<u64> = (0..pieces.all.len()).map(|piece| pieces.size(piece)).collect();
    let share = part.share(&sizes);
    let total: u64 = sizes[share.clone()].iter().sum();
    let Start::Claimed { discarded } = work.start(plan)? else {
        return Ok(Outcome { reused: total, parts_done: part.count, committed: true, ..Outcome::default() });
    };

    let history = History::read(&work.journals, share.clone())?;
    let todo: Vec<usize> = share.clone().filter(|piece| !history.finished.contains_key(piece)).collect();
    let written: u64 = todo.iter().map(|&piece| sizes[piece]).sum();
    // A killed run may have written pieces that it did not journal. Writing them again needs no more space.
    let spare =
        if part.count == 1 { allocated(&work.out(), plan).saturating_sub(total - written) } else { 0 };
    ensure_room(&work.root, written.saturating_sub(spare), || {
        cloned_bytes(&pieces, todo.iter().copied(), &work.root)
    })?;

    // An earlier run may have read half of a zip member. Reading one byte of it makes `settle` check its CRC.
    let sources = sources(plan.tensors());
    for source in history.unchecked.iter().filter_map(|&index| sources.get(index)) {
        source.read_at(0, &mut [0])?;
    }
    let done = AtomicU64::new(total - written);
    let advance = |bytes| progress(done.fetch_add(bytes, Relaxed) + bytes, total);
    advance(0);
    let journal = Journal::new(&work.journals, share.clone(), sync);
    let shared_pages = shared_pages(&pieces, share);
    let out = work.out();
    let writer = Writer {
        plan,
        pieces: &pieces,
        sources: &sources,
        out: out.clone(),
        journal: &journal,
        workers,
        sync,
        all_crcs: part.count > 1,
        shared_pages,
        advance: &advance,
    };
    writer.write(&todo)?;
    sources.par_iter().try_for_each(|source| check_cancelled().and_then(|()| source.settle()))?;

    let gate = work.gate()?;
    let parts_done = work.finish_part(&gate)?;
    let stage = || {
        let history = History::read(&work.journals, 0..pieces.all.len())?;
        finish(plan, &pieces, &history, &out, sync)?;
        if let Some(file) = find_loss(plan, &pieces, &history, &out)? {
            work.is_spoilt = true;
            bail!(
                "{file} does not hold what the parts wrote: this file system does not merge the writes of \
                 several machines, as a mounted object store does not";
                "run it without {PART}, or write to NFS or Lustre and copy the result"
            );
        }
        work.stage()
    };
    let committed = match (parts_done == part.count).then(stage) {
        None => false,
        // Without locks two parts can both be last, and the other has taken the output.
        Some(Err(_)) if part.count > 1 && !out.exists() => false,
        Some(staged) => staged.and_then(|()| work.commit(plan, gate)).map(|()| true)?,
    };
    Ok(Outcome { written, reused: total - written, discarded, parts_done, committed })
}

fn allocated(out: &Path, plan: &Plan) -> u64 {
    let files = plan.files.iter().filter_map(|file| out.join(&file.path).metadata().ok());
    files.map(|file| file.blocks() * 512).sum()
}

/// Fails if the disk has no room for one part of a plan.
pub fn check_room(plan: &Plan, destination: &Destination, part: Part) -> Result<()> {
    let cloned = || {
        // The pieces of a large plan take 70 MiB.
        if sharing_file_system(&destination.path).is_none() {
            return 0;
        }
        let pieces = Pieces::of(plan);
        cloned_bytes(&pieces, 0..pieces.all.len(), &destination.path) / part.count as u64
    };
    ensure_room(&destination.path, plan.size() / part.count as u64, cloned)
}

/// `cloned` counts the bytes that will take no room. It is slow, and so is asked only if that matters.
fn ensure_room(place: &Path, size: u64, cloned: impl FnOnce() -> u64) -> Result<()> {
    // Some file systems, such as mounted object stores, report no size at all.
    let disk = place.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
    let Some(disk) = disk.filter(|disk| disk.f_blocks > 0) else { return Ok(()) };
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    let needed = if size <= free { size } else { size.saturating_sub(cloned()) };
    ensure!(
        needed <= free,
        "not enough disk space in {}: {} needed, {} free",
        place.with_file_name("").display(), DecimalBytes(needed), DecimalBytes(free);
        "free some space, or write to another disk"
    );
    Ok(())
}
