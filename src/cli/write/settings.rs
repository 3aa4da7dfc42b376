//! What decides a run's output. Unfinished work is reused only where this is the same.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::engine;
use crate::error::Result;

/// Options that change how a run goes, and not what it writes.
const INCIDENTAL_OPTIONS: [&str; 3] = ["--threads", "--max-memory", "--part"];
const INCIDENTAL_FLAGS: [&str; 8] = ["--force", "--no-sync", "--json", "--quiet", "-f", "-q", "-fq", "-qf"];

/// The process's command line, and the state of its inputs.
pub fn of_this_run(inputs: &[PathBuf], destination: &Path) -> Result<String> {
    let stamps = inputs.iter().map(|input| engine::stamp(input)).collect::<Result<Vec<_>>>()?;
    let paths: Vec<&Path> = inputs.iter().map(PathBuf::as_path).chain([destination]).collect();
    Ok(format!("{:?} {stamps:?}", deciding_words(std::env::args_os().skip(1), &paths)))
}

/// A command line without what is incidental. Paths become numbers, as their spelling may change.
fn deciding_words(mut words: impl Iterator<Item = OsString>, paths: &[&Path]) -> Vec<OsString> {
    let mut kept = Vec::new();
    while let Some(word) = words.next() {
        let text = word.to_string_lossy();
        let has_value = text.split_once('=').is_some_and(|(name, _)| INCIDENTAL_OPTIONS.contains(&name));
        if INCIDENTAL_OPTIONS.contains(&&*text) {
            words.next();
        } else if text == "--" {
            kept.extend(words.by_ref());
        } else if let Some(index) = paths.iter().position(|path| *path == Path::new(&word)) {
            kept.push(format!("path {index}").into());
        } else if !has_value && !INCIDENTAL_FLAGS.contains(&&*text) {
            kept.push(word);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str, paths: [&str; 2]) -> Vec<OsString> {
        deciding_words(line.split(' ').map(OsString::from), &paths.map(Path::new))
    }

    #[test]
    fn only_what_changes_the_output_counts() {
        let plain = words("quantize in out --int4", ["in", "out"]);
        let busy = "-qf quantize ./in /a/out --threads 2 --int4 --part=1/2 --no-sync";
        assert_eq!(words(busy, ["./in", "/a/out"]), plain);
        assert_ne!(words("quantize in out --int4 --dtype=f16", ["in", "out"]), plain);
        assert_ne!(words("quantize in out --int4 -- --threads 2", ["in", "out"]), plain);
    }
}
