//! The safetensors file of `zoo forward`, which is filled as the results come.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::checkpoint::Tensors;
use crate::engine::Span;
use crate::error::{AddContext, Result, ensure};
use crate::format::{check_output_file, safetensors};

/// Every result has the tokens, and the logits or, of a backbone, the last hidden state.
pub const INPUT_IDS: &str = "input_ids";
pub const LOGITS: &str = "logits";
pub const LAST_HIDDEN_STATE: &str = "last_hidden_state";
/// That of a diffusion transformer has this in their place.
pub const SAMPLE: &str = "sample";

/// A file beside its destination. It is removed unless it is committed.
pub struct ResultFile {
    file: File,
    staged: PathBuf,
    destination: PathBuf,
    places: BTreeMap<String, Place>,
}

/// Where a tensor lies in the file.
#[derive(Clone, Copy)]
struct Place {
    start: u64,
    row_bytes: usize,
}

/// Fails if writing there would lose anything but an earlier result, or harm a checkpoint.
pub fn check_destination(path: &Path, force: bool) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(folder.is_dir() || !folder.exists(), "{} is not a folder", folder.display());
    check_existing(path, force)?;
    check_output_file(path)
}

fn check_existing(path: &Path, force: bool) -> Result<()> {
    let Ok(found) = path.metadata() else { return Ok(()) };
    ensure!(found.is_file(), "{} is not a regular file", path.display(); "give --out the name of a file");
    let is_result = |tensors: Tensors| {
        let has = |name: &str| tensors.contains_key(name);
        let is_of_a_step =
            |name: &String| name == SAMPLE || name == "embedding" || name.starts_with("hidden.");
        (has(INPUT_IDS) && (has(LOGITS) || has(LAST_HIDDEN_STATE)))
            || (has(SAMPLE) && tensors.keys().all(is_of_a_step))
    };
    let content = safetensors::read_file(path).ok();
    let weights = content.as_ref().is_some_and(|tensors| tensors.keys().any(|name| name.contains("weight")));
    ensure!(!weights, "{} holds a model's weights", path.display(); "give --out another name");
    ensure!(
        force || found.len() == 0 || content.is_some_and(is_result),
        "{} exists, and is no result of `zoo forward`", path.display();
        "--force replaces it"
    );
    Ok(())
}

impl ResultFile {
    /// A file with room for tensors like these.
    pub fn create(destination: &Path, tensors: &Tensors) -> Result<Self> {
        let name =
            destination.file_name().with_context(|| format!("{} names no file", destination.display()))?;
        let staged = destination.with_file_name(format!(
            ".{:.100}.{}.partial",
            name.to_string_lossy(),
            std::process::id()
        ));
        let create = || {
            staged.parent().map_or(Ok(()), fs::create_dir_all)?;
            File::create(&staged)
        };
        let file = create().context(format!("cannot write {}", destination.display()))?;
        let mut result = Self { file, staged, destination: destination.into(), places: BTreeMap::new() };
        let mut offset = 0;
        for span in safetensors::plan_file("", tensors).spans {
            if let Some(header) = span.own_bytes()? {
                result.write_at(offset, &header)?;
            } else if let Span::Tensor { name, tensor, .. } = &span {
                let place = Place { start: offset, row_bytes: tensor.bytes() / tensor.shape()[0] };
                result.places.insert(name.to_string(), place);
            }
            offset += span.size();
        }
        Ok(result)
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file
            .write_all_at(bytes, offset)
            .with_context(|| format!("cannot write {}", self.destination.display()))
    }

    pub fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.write_at(self.places[name].start, bytes)
    }

    /// One entry of an f32 tensor's first axis.
    pub fn write_row(&self, name: &str, row: usize, values: &[f32]) -> Result<()> {
        let Place { start, row_bytes } = self.places[name];
        self.write_at(start + (row * row_bytes) as u64, bytemuck::cast_slice(values))
    }

    /// Some columns of every row of an f32 matrix.
    pub fn write_columns(&self, name: &str, columns: Range<usize>, values: &[f32]) -> Result<()> {
        let Place { start, row_bytes } = self.places[name];
        let first = start + (columns.start * size_of::<f32>()) as u64;
        for (row, offset) in values.chunks(columns.len()).zip((first..).step_by(row_bytes)) {
            self.write_at(offset, bytemuck::cast_slice(row))?;
        }
        Ok(())
    }

    pub fn commit(self) -> Result<()> {
        fs::rename(&self.staged, &self.destination).context(self.destination.display())
    }
}

impl Drop for ResultFile {
    fn drop(&mut self) {
        // After a commit there is nothing to remove.
        let _ = fs::remove_file(&self.staged);
    }
}
