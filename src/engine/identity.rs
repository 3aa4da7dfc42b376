//! Decides whether two runs would write the same bytes, without reading the weights.

use std::fs;
use std::path::Path;

use blake3::Hasher;

use super::disk::entries;
use super::{Plan, Span};
use crate::error::{AddContext, Result};
use crate::tensor::{FileSource, Source, Tensor, describe};

/// A file up to this size is known by its content, and a larger one by its size and time.
const SMALL_FILE: u64 = 1 << 20;
/// The files of an input folder that can bear on an output other than through its tensors.
const STAMPED_EXTENSIONS: [&str; 4] = ["json", "safetensors", "bin", "pt"];

/// Text that changes with the tensors' recipes and with the files that they read.
fn fingerprint<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> String {
    let mut hasher = Hasher::new();
    describe(tensors, &mut hasher);
    hasher.finalize().to_string()
}

/// Text that changes with an input: a file, a folder, or else a name such as a Hub id.
pub fn stamp(input: &Path) -> Result<String> {
    if input.is_file() {
        let source = FileSource::open(input)?;
        return Ok(match source.size() {
            ..=SMALL_FILE => blake3::hash(&fs::read(input).context(input.display())?).to_string(),
            _ => source.version(),
        });
    }
    if !input.is_dir() {
        return Ok(input.display().to_string());
    }
    let mut files: Vec<_> = entries(input)?.iter().map(|entry| entry.path()).collect();
    files.retain(|path| path.is_file());
    files.retain(|path| STAMPED_EXTENSIONS.iter().any(|known| path.extension() == Some(known.as_ref())));
    // What cannot be read has no bearing.
    Ok(files.iter().filter_map(|path| stamp(path).ok()).collect::<Vec<_>>().join("\n"))
}

/// The name of a job. `settings` must tell apart whatever the recipes' arithmetic depends on.
pub(super) fn identify(plan: &Plan, settings: &str) -> String {
    let mut hasher = Hasher::new();
    let mut add = |bytes: &[u8]| {
        hasher.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
    };
    add(concat!("work 1, zoo ", env!("CARGO_PKG_VERSION")).as_bytes());
    add(settings.as_bytes());
    add(fingerprint(plan.tensors()).as_bytes());
    for file in &plan.files {
        add(file.path.as_bytes());
        for span in &file.spans {
            match span {
                Span::Bytes(bytes) => add(bytes),
                Span::Tensor { crc_at, .. } => add(bytemuck::cast_slice(crc_at.as_slice())),
            }
        }
    }
    format!("{:.32}", hasher.finalize().to_hex())
}
