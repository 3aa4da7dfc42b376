//! A job whose output is one file. The engine commits folders, so the file is written in a hidden one
//! beside its place, and then moved out.

use std::fs;
use std::path::{Path, PathBuf};

use super::Target;
use crate::engine::{Destination, sync_folder};
use crate::error::{AddContext, Result, ensure};
use crate::format::check_output_file;
use crate::format::comfyui::PLANNED_FILE;
use crate::format::replace::ModelFiles;
use crate::option::FORCE;

pub fn file_name(target: &Target) -> String {
    target.folder.file_name().unwrap_or_default().to_string_lossy().into()
}

/// The hidden folder. Its name is always the same, so that a run can resume and parts can meet.
pub fn destination(target: &Target, inputs: &[PathBuf]) -> Result<Destination> {
    let file = &target.folder;
    let is_it =
        |input: &PathBuf| file.canonicalize().is_ok_and(|real| input.canonicalize().ok() == Some(real));
    ensure!(!inputs.iter().any(is_it), "the destination {} is one of the inputs", file.display(); "give it another name");
    check_output_file(file)?;
    check_free(file, target.force)?;
    // Such a folder is there only if a run was killed between its commit and the move.
    Destination::new(
        &file.with_file_name(format!(".{}.staged", file_name(target))),
        true,
        inputs,
        &ModelFiles,
    )
}

fn check_free(file: &Path, force: bool) -> Result<()> {
    let name = file.display();
    ensure!(!file.is_dir(), "{name} is a folder"; "give the name of the file to write");
    ensure!(force || !file.exists(), "{name} already exists"; "choose another name, or replace it with {FORCE}");
    Ok(())
}

pub fn put_in_place(target: &Target, destination: &Destination) -> Result<()> {
    let (file, staged) = (&target.folder, destination.path());
    // Another program may have taken the name meanwhile.
    check_free(file, target.force)?;
    fs::rename(staged.join(PLANNED_FILE), file).context(file.display())?;
    fs::remove_dir(staged).context(staged.display())?;
    staged.parent().filter(|_| target.sync).map(sync_folder).transpose().context(file.display())?;
    Ok(())
}
