//! Guards a file that a command writes by itself, such as logits or a report, against harming a checkpoint.

use std::path::Path;

use super::detect::{Format, format_of};
use super::files::names_in;
use super::hf::{self, Folder};
use super::megatron::TRACKER;
use super::replace::is_loaded;
use crate::engine::check_local;
use crate::error::{Result, ensure};

/// Fails if a file at `path` would replace a part of a checkpoint, or be read in place of one.
pub fn check_output_file(path: &Path) -> Result<()> {
    check_local(path)?;
    check_place(path)?;
    // A link leads to one more place.
    path.canonicalize().map_or(Ok(()), |real| check_place(&real))
}

fn check_place(path: &Path) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let Some(name) = path.file_name().and_then(|name| name.to_str()).filter(|_| folder.is_dir()) else {
        return Ok(());
    };
    // A folder that may be written and not listed holds no checkpoint that could be read.
    let mut others = names_in(folder).unwrap_or_default();
    others.retain(|other| other != name);
    let is_save = |other: &String| other.starts_with("iter_") && folder.join(other).is_dir();
    let is_run = others.iter().any(|other| other == TRACKER || is_save(other));
    let is_sharded = is_run || format_of(&others).is_some_and(|format| format != Format::HuggingFace);
    let is_checkpoint = is_sharded || others.iter().any(|other| is_loaded(other));
    let is_listed = hf::weight_files(&Folder::from(folder))
        .is_ok_and(|shards| is_checkpoint && shards.iter().any(|shard| shard == name));
    // Any safetensors file makes a folder look like Hugging Face's.
    let is_taken =
        is_listed || (is_checkpoint && is_loaded(name)) || (is_sharded && name.ends_with(".safetensors"));
    ensure!(
        !is_taken,
        "{} would be taken for a part of the checkpoint in {}", path.display(), folder.display();
        "write the file to another folder"
    );
    Ok(())
}
