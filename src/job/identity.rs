//! What decides a job's output. Unfinished work is reused only where this is the same.
//!
//! The identity is a hash of the job as it came out for its model, not as it was spelled: a group size
//! that was given equals one that was chosen, and a path counts only by what it leads to.

use std::fs;
use std::path::{Path, PathBuf};

use super::account::{Account, ShardedLayout};
use super::{Job, Source, Step};
use crate::error::{AddContext, Result};
use crate::format::files::names_in;
use crate::tensor::{ByteSource, FileSource};

/// A file up to this size is known by its content, and a larger one by its size and time.
const SMALL_FILE: u64 = 1 << 20;
/// The files of an input folder that can bear on an output other than through its tensors.
const STAMPED_EXTENSIONS: [&str; 4] = ["json", "safetensors", "bin", "pt"];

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
    let mut files: Vec<PathBuf> = names_in(input)?.iter().map(|name| input.join(name)).collect();
    files.retain(|path| path.is_file());
    files.retain(|path| STAMPED_EXTENSIONS.iter().any(|known| path.extension() == Some(known.as_ref())));
    // What cannot be read has no bearing.
    Ok(files.iter().filter_map(|path| stamp(path).ok()).collect::<Vec<_>>().join("\n"))
}

/// `account` is that of the job's plan, and `stamps` are those of its inputs. The engine adds the plan
/// itself, which shows the files, their headers, and where each byte comes from.
pub fn identity(job: &Job, account: &Account, stamps: &[String]) -> Result<String> {
    // The stamps stand for the paths, and the other two change no byte. Any further option counts.
    let source = Source {
        path: PathBuf::new(),
        origin: None,
        mappings: Vec::new(),
        accept: Vec::new(),
        stream: false,
        ..job.source.clone()
    };
    let mut steps = job.steps.clone();
    // What this takes shows in the plan.
    steps.retain(|step| *step != Step::AddMissing);
    for step in &mut steps {
        step.inputs().into_iter().for_each(PathBuf::clear);
    }
    let quantizing = steps.pop_if(|step| matches!(step, Step::Quantize(_)));
    let quantizing = match (quantizing, &account.quantization) {
        (Some(Step::Quantize(quantize)), Some(report)) => Some(quantize.identity(report.scheme)),
        _ => None,
    };
    let layout = account.layout.clone().map(|layout| ShardedLayout { load: None, ..layout });
    let normal = serde_json::to_vec(&(
        source,
        steps,
        quantizing,
        &account.adapter_configs,
        &account.format,
        layout,
        stamps,
    ))?;
    Ok(blake3::hash(&normal).to_string())
}
