//! The record of finished pieces. Each run appends lines to a file of its own.
//!
//! A line is a CRC and a JSON object, so one that a crash tore is simply not there.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::disk::unique_name;
use crate::error::{AddContext, Result};

/// A piece whose bytes are in their files, but for the seams.
#[derive(Serialize, Deserialize)]
pub(super) struct Finished {
    pub piece: usize,
    /// The CRC of the piece's bytes for each target, or zero where none is wanted.
    pub crcs: Vec<u32>,
    /// Whether every target has its CRC, so that the piece can be read back.
    #[serde(default)]
    pub has_all_crcs: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub seams: Vec<Seam>,
}

/// Bytes in a page that another part writes too, kept for the run that commits.
#[derive(Serialize, Deserialize)]
pub(super) struct Seam {
    pub file: usize,
    pub offset: u64,
    pub bytes: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Line {
    pieces: Vec<Finished>,
    /// The sources, by number, that were read in part and so not checked yet.
    unchecked: Vec<usize>,
    /// Set when the bytes were not synced: they last only until that machine restarts.
    cached_on: Option<Boot>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Boot {
    host: String,
    id: String,
}

impl Boot {
    fn current() -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into();
        // Where the system does not say, no other process takes this boot for its own.
        let unknown = |_| std::process::id().to_string();
        Self { host, id: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(unknown) }
    }
}

/// What earlier runs left.
#[derive(Default)]
pub(super) struct History {
    pub finished: HashMap<usize, Finished>,
    pub unchecked: Vec<usize>,
}

impl History {
    /// Reads the journals in a folder, for the pieces in `wanted`.
    pub fn read(folder: &Path, wanted: Range<usize>) -> Result<Self> {
        let (mut history, now) = (Self::default(), Boot::current());
        for entry in fs::read_dir(folder).context(folder.display())? {
            let path = entry.context(folder.display())?.path();
            if !pieces_in_name(&path).is_some_and(|has| has.start < wanted.end && wanted.start < has.end) {
                continue;
            }
            let mut unchecked = Vec::new();
            for line in fs::read(&path).context(path.display())?.split(|&byte| byte == b'\n').map_while(parse)
            {
                if line.cached_on.is_some_and(|boot| boot.host == now.host && boot.id != now.id) {
                    break;
                }
                let pieces = line.pieces.into_iter().filter(|done| wanted.contains(&done.piece));
                history.finished.extend(pieces.map(|done| (done.piece, done)));
                unchecked = line.unchecked;
            }
            history.unchecked.extend(unchecked);
        }
        Ok(history)
    }
}

fn pieces_in_name(path: &Path) -> Option<Range<usize>> {
    let mut numbers = path.file_name()?.to_str()?.split('-').map(|word| word.parse().ok());
    Some(numbers.next()??..numbers.next()??)
}

fn parse(line: &[u8]) -> Option<Line> {
    let (crc, json) = line.split_at_checked(8)?;
    (crc == format!("{:08x}", crc32fast::hash(json)).as_bytes()).then(|| serde_json::from_slice(json).ok())?
}

pub(super) struct Journal {
    path: PathBuf,
    cached_on: Option<Boot>,
}

impl Journal {
    /// A journal for some pieces. Its file appears with the first line.
    pub fn new(folder: &Path, pieces: Range<usize>, sync: bool) -> Self {
        let path = folder.join(format!("{}-{}-{}", pieces.start, pieces.end, unique_name()));
        Self { path, cached_on: (!sync).then(Boot::current) }
    }

    pub fn append(&self, pieces: Vec<Finished>, unchecked: Vec<usize>) -> Result<()> {
        let json = serde_json::to_string(&Line { pieces, unchecked, cached_on: self.cached_on.clone() })?;
        let line = format!("{:08x}{json}\n", crc32fast::hash(json.as_bytes()));
        let append = || {
            let mut file = File::options().append(true).create(true).open(&self.path)?;
            file.write_all(line.as_bytes())?;
            if self.cached_on.is_none() { file.sync_all() } else { Ok(()) }
        };
        append().context(self.path.display())
    }
}
