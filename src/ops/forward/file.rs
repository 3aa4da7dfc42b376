//! The safetensors file of `zoo forward`, which is filled as the results come.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::checkpoint::Tensors;
use crate::engine::Span;
use crate::error::{Context, Result, ensure};
use crate::format::safetensors;

/// A file beside its destination. It is removed unless it is committed.
pub struct ResultFile {
    file: File,
    staged: PathBuf,
    destination: PathBuf,
    /// Where each tensor starts, and the bytes of one of its rows.
    places: BTreeMap<String, (u64, usize)>,
}

/// Fails if writing there would lose anything but an earlier result.
pub fn check_destination(path: &Path, force: bool) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(folder.is_dir() || !folder.exists(), "{} is not a folder", folder.display());
    let Ok(found) = path.metadata() else { return Ok(()) };
    ensure!(found.is_file(), "{} is not a regular file", path.display(); "give --out the name of a file");
    let is_result = |tensors: Tensors| tensors.contains_key("logits") && tensors.contains_key("input_ids");
    let content = safetensors::read_file(path).ok();
    let weights =
        content.as_ref().is_some_and(|tensors| tensors.keys().any(|name| name.ends_with(".weight")));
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
            match &span {
                Span::Bytes(header) => result.write_at(offset, header)?,
                Span::Tensor { name, tensor, .. } => {
                    result.places.insert(name.to_string(), (offset, tensor.bytes() / tensor.shape()[0]));
                }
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
        self.write_at(self.places[name].0, bytes)
    }

    /// Some columns of every row of an f32 matrix.
    pub fn write_columns(&self, name: &str, columns: Range<usize>, values: &[f32]) -> Result<()> {
        let (start, row_bytes) = self.places[name];
        for (index, row) in values.chunks(columns.len()).enumerate() {
            self.write_at(start + (index * row_bytes + columns.start * 4) as u64, bytemuck::cast_slice(row))?;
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
