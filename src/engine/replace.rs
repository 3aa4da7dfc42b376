//! Replaces the model in a folder, and nothing else.
//!
//! The files of the model *go*, as does a file whose name the output takes. All else *stays*: it is linked
//! into the output just before the two change places, so it is never anywhere but in the destination.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::Plan;
use super::disk::entries;
use crate::error::{AddContext, Result, bail, many_of};
use crate::option::FORCE;

/// Knows a model's files, which the engine does not. `name` is what messages call the folder.
pub trait Replaceable: Sync {
    /// Fails unless a folder holds a model that can be replaced.
    fn check(&self, folder: &Path, name: &str) -> Result<()>;
    /// Sorts the contents of a folder that has passed the check.
    fn sort(&self, folder: &Path, plan: &Plan, name: &str) -> Result<Replacement>;
}

/// What an entry is to the model.
#[derive(PartialEq)]
pub enum Belonging {
    Model,
    /// A folder that holds some of the model, and may hold more.
    Mixed,
    Other,
}

/// What becomes of the contents of a destination. Paths are within it.
#[derive(Debug, Default)]
pub struct Replacement {
    pub goes: Vec<Entry>,
    pub stays: Vec<Entry>,
}

#[derive(Debug)]
pub struct Entry {
    pub path: PathBuf,
    /// Without its folder, and with a slash after it if it is a folder itself.
    pub name: String,
    is_folder: bool,
}

/// The entries of `root/below`. A link counts as a file, whatever it leads to.
pub fn list(root: &Path, below: &Path) -> Result<Vec<Entry>> {
    let describe = |found: fs::DirEntry| {
        let is_folder = found.file_type().context(found.path().display())?.is_dir();
        let name = format!("{}{}", found.file_name().display(), if is_folder { "/" } else { "" });
        Ok(Entry { path: below.join(found.file_name()), name, is_folder })
    };
    entries(&root.join(below))?.into_iter().map(describe).collect()
}

pub fn shown<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> String {
    many_of(entries.into_iter().map(|entry| entry.path.with_file_name(&entry.name).display().to_string()))
}

/// The paths that a plan takes.
struct Taken<'a> {
    files: HashSet<&'a Path>,
    folders: HashSet<&'a Path>,
}

impl<'a> Taken<'a> {
    fn by(plan: &'a Plan) -> Self {
        let files: HashSet<&Path> = plan.files.iter().map(|file| Path::new(&file.path)).collect();
        let folders = files.iter().flat_map(|file| file.ancestors().skip(1)).collect();
        Self { files, folders }
    }

    fn has(&self, path: &Path) -> bool {
        self.files.contains(path) || self.folders.contains(path)
    }
}

impl Replacement {
    pub fn of(folder: &Path, plan: &Plan, role: &dyn Fn(&Entry) -> Belonging) -> Result<Self> {
        let mut sorted = Self::default();
        sorted.sort(folder, Path::new(""), &Taken::by(plan), role)?;
        Ok(sorted)
    }

    fn sort(
        &mut self,
        root: &Path,
        below: &Path,
        taken: &Taken,
        role: &dyn Fn(&Entry) -> Belonging,
    ) -> Result<()> {
        for entry in list(root, below)? {
            if role(&entry) == Belonging::Model || (!entry.is_folder && taken.has(&entry.path)) {
                self.goes.push(entry);
            } else if entry.is_folder && taken.files.contains(entry.path.as_path()) {
                let path = root.join(&entry.path);
                bail!("{} is a folder, and the output has a file of that name", path.display(); "move it away");
            } else if entry.is_folder && (role(&entry) == Belonging::Mixed || taken.has(&entry.path)) {
                self.sort(root, &entry.path, taken, role)?;
            } else {
                self.stays.push(entry);
            }
        }
        Ok(())
    }

    /// What goes and what stays, in words.
    pub fn notes(&self) -> Vec<String> {
        let lists = [("replaces", &self.goes), ("keeps", &self.stays)];
        let filled = lists.into_iter().filter(|(_, entries)| !entries.is_empty());
        filled
            .map(|(verb, entries)| format!("in the destination, {FORCE} {verb}: {}", shown(entries)))
            .collect()
    }

    /// Gives `output`, which `plan` filled, the files of `folder` that stay.
    pub(super) fn carry_over(&self, folder: &Path, output: &Path, plan: &Plan) -> Result<()> {
        remove_unplanned(output, Path::new(""), &Taken::by(plan))?;
        for Entry { path, .. } in &self.stays {
            let (from, to) = (folder.join(path), output.join(path));
            let linked = fs::create_dir_all(to.with_file_name("")).and_then(|()| link(&from, &to));
            linked
                .with_context(|| format!("cannot keep {}, for which zoo makes hard links", from.display()))
                .map_err(|error| error.hint("move it out of that folder, and run the same command again"))?;
        }
        Ok(())
    }
}

/// Removes the links of a commit that was cut short. Their files may have changed or gone since.
fn remove_unplanned(root: &Path, below: &Path, taken: &Taken) -> Result<()> {
    for Entry { path, is_folder, .. } in list(root, below)? {
        let whole = root.join(&path);
        match (taken.has(&path), is_folder) {
            (true, true) => remove_unplanned(root, &path, taken)?,
            (true, false) => {}
            (false, true) => fs::remove_dir_all(&whole).context(whole.display())?,
            (false, false) => fs::remove_file(&whole).context(whole.display())?,
        }
    }
    Ok(())
}

/// Makes `to` a hard link to a file, or a folder of such links.
fn link(from: &Path, to: &Path) -> io::Result<()> {
    let found = from.symlink_metadata()?;
    if !found.is_dir() {
        return fs::hard_link(from, to);
    }
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        link(&from.join(&name), &to.join(&name))?;
    }
    fs::set_permissions(to, found.permissions())
}
