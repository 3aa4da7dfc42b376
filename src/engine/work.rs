//! The work folder beside a destination: who may write what, and the renames that commit it.
//!
//! ```text
//! .NAME.zoo-work/
//!   gate                 locked while a run starts or ends
//!   job-ID/out/          the output, every file at its full length
//!   job-ID/journal-*/    the finished pieces, under a name that belongs to this `out`
//!   job-ID/running-PART  locked while that part runs
//!   job-ID/done-PART
//!   job-ID/whole/        `out`, once it is finished and one run has taken it to commit
//!   commit               the job and the inode of the output that is being put in place
//!   earlier/             the output that it replaces, between two renames
//! ```
//!
//! Locks only turn a second run away. That an output is whole rests on atomic renames alone, so it
//! holds where a file system has no locks: runs of one job write the same bytes, and each job has
//! its own folder.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::disk::{inode, names, open_lock, sync_folder, try_lock, unique_name, write_whole};
use super::{Destination, Part, Plan, PlannedFile};
use crate::context::check_cancelled;
use crate::error::{AddContext, Result, ensure};

const SUFFIX: &str = ".zoo-work";
const GATE: &str = "gate";
const COMMIT: &str = "commit";
const OUT: &str = "out";
const WHOLE: &str = "whole";
const EARLIER: &str = "earlier";

pub fn is_work_folder(name: &str) -> bool {
    name.starts_with('.') && name.ends_with(SUFFIX)
}

pub(super) fn root_of(destination: &Path) -> PathBuf {
    let name = destination.file_name().unwrap_or_default().to_string_lossy();
    // A name may have only 255 bytes.
    let name = if name.len() > 200 { blake3::hash(name.as_bytes()).to_string().into() } else { name };
    destination.with_file_name(format!(".{name}{SUFFIX}"))
}

/// The job and the inode that a commit noted before its renames.
fn noted_commit(root: &Path) -> Option<(String, u64)> {
    let note = fs::read_to_string(root.join(COMMIT)).ok()?;
    let (job, inode) = note.split_once(' ')?;
    Some((job.into(), inode.parse().ok()?))
}

/// Whether a run put the destination in place and was killed before it had cleared up.
pub(super) fn was_just_committed(destination: &Path) -> bool {
    noted_commit(&root_of(destination)).is_some_and(|(_, noted)| inode(destination) == Some(noted))
}

/// Removes a work folder that a kill left with nothing in it.
pub(super) fn remove_if_empty(destination: &Path) {
    let root = root_of(destination);
    if names(&root).is_ok_and(|names| names.iter().all(|name| name == GATE)) {
        let _ = fs::remove_dir_all(root);
    }
}

/// How a run finds the work folder.
pub(super) enum Start {
    /// With work to do. `discarded` says that another job's was removed.
    Claimed { discarded: bool },
    /// An earlier run of this job got as far as the commit.
    Committed,
}

pub(super) struct Work<'a> {
    destination: &'a Destination,
    pub root: PathBuf,
    job: String,
    part: Part,
    sync: bool,
    claim: Option<File>,
    /// Chosen at the start. If another run recreates `out`, our pieces must not enter its new journals.
    pub journals: PathBuf,
    /// Set when the files do not hold what the journals say.
    pub is_spoilt: bool,
}

/// Held while a run looks at or changes the state of a work folder.
pub(super) struct Gate(File);

impl<'a> Work<'a> {
    pub fn new(destination: &'a Destination, identity: &str, part: Part, sync: bool) -> Self {
        Self {
            destination,
            root: root_of(&destination.path),
            job: format!("job-{identity}"),
            part,
            sync,
            claim: None,
            journals: PathBuf::new(),
            is_spoilt: false,
        }
    }

    fn in_job(&self, name: &str) -> PathBuf {
        self.root.join(&self.job).join(name)
    }

    pub fn out(&self) -> PathBuf {
        self.in_job(OUT)
    }

    fn journals_of(&self, job: &str) -> Result<Option<PathBuf>> {
        let folder = self.root.join(job);
        let found = names(&folder)?.into_iter().find(|name| name.starts_with("journal-"));
        Ok(found.map(|name| folder.join(name)))
    }

    /// True also where that cannot be told, so that no work is removed on a guess.
    fn has_finished_work(&self, job: &str) -> bool {
        let look = || -> Result<bool> {
            let journals = self.journals_of(job)?.map(|folder| names(&folder)).transpose()?;
            Ok(journals.is_some_and(|journals| !journals.is_empty())
                || names(&self.root.join(job))?.iter().any(|name| name.starts_with("done-")))
        };
        look().unwrap_or(true)
    }

    fn claim_path(&self) -> PathBuf {
        self.in_job(&format!("running-{}", self.part.label()))
    }

    pub fn gate(&self) -> Result<Gate> {
        let path = self.root.join(GATE);
        loop {
            let opened = fs::create_dir_all(&self.root).and_then(|()| open_lock(&path));
            let file = opened.with_context(|| format!("cannot write beside {}", self.destination))?;
            // The run that held the lock may have removed the file.
            if try_lock(&file) && file.metadata().ok().map(|held| held.ino()) == inode(&path) {
                return Ok(Gate(file));
            }
            check_cancelled()?;
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Recovers from a crash, clears away other jobs, sets this one up, and claims the part.
    pub fn start(&mut self, plan: &Plan) -> Result<Start> {
        let gate = self.gate()?;
        for (job, part) in self.running()? {
            let what =
                if job == self.job { format!("part {part} of") } else { "other input or options to".into() };
            ensure!(
                job == self.job && !part.overlaps(self.part),
                "another run is writing {} {}", what, self.destination;
                "wait for it to end, or stop it"
            );
        }
        if was_just_committed(&self.destination.path)
            && noted_commit(&self.root).is_some_and(|(job, _)| job == self.job)
        {
            self.remove(gate)?;
            return Ok(Start::Committed);
        }
        self.recover()?;
        self.destination.check_free()?;
        self.destination.replacement(plan)?;

        let mut others = names(&self.root)?;
        let is_set_up = self.is_set_up(plan)?;
        // Without locks, another part may be setting this job up under a longer name.
        others.retain(|name| match name.strip_prefix(&self.job) {
            Some(rest) => rest.is_empty() && !is_set_up,
            None => name != GATE,
        });
        let discarded = others.iter().any(|name| self.has_finished_work(name));
        others.iter().try_for_each(|name| self.discard(name))?;
        if !self.out().exists() {
            self.set_up(plan).with_context(|| format!("cannot write beside {}", self.destination))?;
        }
        self.journals = self.journals_of(&self.job)?.context("another run removed the work folder")?;
        let claim = open_lock(&self.claim_path()).context(self.claim_path().display())?;
        ensure!(try_lock(&claim), "another run is writing {}", self.destination);
        self.claim = Some(claim);
        Ok(Start::Claimed { discarded })
    }

    /// The job and part of each live run.
    fn running(&self) -> Result<Vec<(String, Part)>> {
        let mut live = Vec::new();
        for job in names(&self.root)? {
            for name in names(&self.root.join(&job))? {
                let part = name.strip_prefix("running-").and_then(Part::from_label);
                let locked =
                    || open_lock(&self.root.join(&job).join(&name)).is_ok_and(|file| !try_lock(&file));
                live.extend(part.filter(|_| locked()).map(|part| (job.clone(), part)));
            }
        }
        Ok(live)
    }

    /// Undoes a commit that was cut short, or forgets the job of one that was not.
    fn recover(&self) -> Result<()> {
        let (earlier, destination) = (self.root.join(EARLIER), &self.destination.path);
        if earlier.try_exists().context(earlier.display())? && names(destination)?.is_empty() {
            fs::rename(&earlier, destination).context(earlier.display())?;
        }
        if let Some((job, noted)) = noted_commit(&self.root) {
            // After an exchange, the staged folder is the earlier output.
            let staged = self.root.join(&job).join(WHOLE);
            if inode(&staged) == Some(noted) {
                fs::rename(&staged, staged.with_file_name(OUT)).context(staged.display())?;
            }
        }
        Ok(())
    }

    fn is_set_up(&self, plan: &Plan) -> Result<bool> {
        let out = self.out();
        let whole = |file: &PlannedFile| {
            out.join(&file.path).metadata().is_ok_and(|found| found.len() == file.size())
        };
        Ok(self.journals_of(&self.job)?.is_some() && plan.files.iter().all(whole))
    }

    /// Makes every file, and only then the job's folder. No file is created after this.
    fn set_up(&self, plan: &Plan) -> io::Result<()> {
        let fresh = self.root.join(format!("{}.{}", self.job, unique_name()));
        let make = || {
            fs::create_dir_all(fresh.join(format!("journal-{}", unique_name())))?;
            fs::create_dir(fresh.join(OUT))?;
            for file in &plan.files {
                let path = fresh.join(OUT).join(&file.path);
                fs::create_dir_all(path.with_file_name(""))?;
                File::create_new(path)?.set_len(file.size())?;
            }
            fs::rename(&fresh, self.root.join(&self.job))
        };
        make().or_else(|error| {
            let _ = fs::remove_dir_all(&fresh);
            // Without locks, another part can get there first.
            if self.out().exists() { Ok(()) } else { Err(error) }
        })
    }

    /// Renames before it removes, so that a kill leaves nothing that looks usable.
    fn discard(&self, name: &str) -> Result<()> {
        let trash = self.root.join(unique_name());
        let remove = |()| if trash.is_dir() { fs::remove_dir_all(&trash) } else { fs::remove_file(&trash) };
        match fs::rename(self.root.join(name), &trash).and_then(remove) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.context(format!("cannot remove {}", trash.display())),
        }
    }

    /// Notes that this part is done, and returns how many are.
    pub fn finish_part(&mut self, _gate: &Gate) -> Result<usize> {
        let done = self.in_job(&format!("done-{}", self.part.label()));
        File::create(&done).context(done.display())?;
        self.release();
        let parts = names(&self.root.join(&self.job))?;
        let parts = parts.iter().filter_map(|name| Part::from_label(name.strip_prefix("done-")?));
        let parts: Vec<Part> = parts.filter(|part| part.count == self.part.count).collect();
        // Without locks, another part may have committed and cleared up by now.
        ensure!(
            parts.contains(&self.part) || !self.out().exists() && self.part.count > 1,
            "{} was just made, and its folder does not list it",
            done.display()
        );
        Ok(parts.len())
    }

    fn release(&mut self) {
        if self.claim.take().is_some() {
            let _ = fs::remove_file(self.claim_path());
        }
    }

    /// Takes the finished output for the commit. Only one run can, and a second exchange would undo the first.
    pub fn stage(&self) -> Result<()> {
        self.destination.check_free()?;
        let note = format!("{} {}", self.job, self.out().metadata().context(self.out().display())?.ino());
        write_whole(&self.root.join(COMMIT), note.as_bytes())?;
        fs::rename(self.out(), self.in_job(WHOLE)).context(self.out().display())
    }

    /// Puts the staged output in place, and removes the work folder.
    pub fn commit(&self, plan: &Plan, gate: Gate) -> Result<()> {
        let (staged, destination) = (self.in_job(WHOLE), &self.destination.path);
        let rename = || {
            if !destination.exists() {
                fs::rename(&staged, destination)?;
            } else if renameat_with(CWD, &staged, CWD, destination, RenameFlags::EXCHANGE).is_err() {
                fs::rename(destination, self.root.join(EARLIER))?;
                fs::rename(&staged, destination)?;
            }
            if self.sync { sync_folder(&destination.with_file_name("")) } else { Ok(()) }
        };
        let put_in_place = || {
            self.destination.replacement(plan)?.carry_over(destination, &staged, plan)?;
            // A folder that was private stays so. Not every file system has permissions.
            if let Ok(earlier) = destination.metadata() {
                let _ = fs::set_permissions(&staged, earlier.permissions());
            }
            rename().context(format!("cannot put {} in place", self.destination))
        };
        if let Err(error) = put_in_place() {
            self.recover()?;
            return Err(error);
        }
        self.remove(gate)
    }

    /// Ends a run that failed. Returns whether work is kept for the next; with `worthless`, none is.
    pub fn abandon(&mut self, worthless: bool) -> bool {
        self.release();
        let Ok(gate) = self.gate() else { return self.has_finished_work(&self.job) };
        if !self.running().is_ok_and(|live| live.is_empty()) || self.root.join(EARLIER).exists() {
            return true;
        }
        if worthless || self.is_spoilt || !self.has_finished_work(&self.job) {
            let _ = self.discard(&self.job);
        }
        let kept = self.has_finished_work(&self.job);
        if names(&self.root).is_ok_and(|names| !names.iter().any(|name| name.starts_with("job-"))) {
            let _ = self.remove(gate);
            self.destination.remove_new_parents();
        }
        kept
    }

    /// Removes the work folder. The note of a commit goes last, as it tells a rerun that all is done.
    fn remove(&self, gate: Gate) -> Result<()> {
        let mut names = names(&self.root)?;
        names.retain(|name| name != GATE);
        names.sort_by_key(|name| name == COMMIT);
        names.iter().try_for_each(|name| self.discard(name))?;
        fs::remove_file(self.root.join(GATE)).context(self.root.display())?;
        // NFS keeps a removed file until it is closed. Another run may have moved in by now.
        drop(gate.0);
        let _ = fs::remove_dir(&self.root);
        Ok(())
    }
}
