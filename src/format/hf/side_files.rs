//! The files that travel with the weights: tokenizer, chat template, custom code and the like.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{ADAPTER_CONFIG, CONFIG, Folder, weight_files};
use crate::checkpoint::Tensors;
use crate::engine::is_work_folder;
use crate::error::{Context, Result, ensure};
use crate::format::dcp::METADATA;
use crate::format::files::{all_names_in, refuse_pointer};
use crate::format::megatron::TRACKER;
use crate::tensor::Tensor;

const MOST_FILES: usize = 10_000;

/// Weights in any framework's format.
const WEIGHT_ENDINGS: [&str; 18] = [
    ".safetensors",
    ".pt",
    ".pth",
    ".ckpt",
    ".h5",
    ".msgpack",
    ".gguf",
    ".ggml",
    ".onnx",
    ".onnx_data",
    ".onnx.data",
    ".ot",
    ".tflite",
    ".mlmodel",
    ".nemo",
    ".distcp",
    ".pdparams",
    ".pdopt",
];
/// What means nothing without those: their indexes, and unfinished downloads.
const DEPENDENT_ENDINGS: [&str; 3] = [".index.json", ".metadata", ".incomplete"];
/// `.bin` is used for anything, so these are told by their names.
const WEIGHT_BIN_WORDS: [&str; 7] =
    ["model", "weight", "optimizer", "scheduler", "training_args", "consolidated", "ggml"];
const SKIPPED_FOLDERS: [&str; 8] = [
    ".git",
    ".cache",
    ".huggingface",
    ".locks",
    ".ipynb_checkpoints",
    ".mypy_cache",
    ".ruff_cache",
    "__pycache__",
];
/// Folders that a trainer fills with earlier states of the model, when a number follows.
const SNAPSHOT_FOLDERS: [&str; 4] = ["checkpoint-", "global_step", "iter_", "mp_rank_"];

fn is_skipped_folder(name: &str) -> bool {
    let numbered = |prefix: &&str| {
        name.strip_prefix(prefix)
            .is_some_and(|rest| rest.trim_start_matches('_').starts_with(char::is_numeric))
    };
    SKIPPED_FOLDERS.contains(&name) || SNAPSHOT_FOLDERS.iter().any(numbered) || is_work_folder(name)
}

/// The name of a file in lower case, unless it lies in a folder that is skipped.
fn name_of(path: &str) -> Option<String> {
    let (folders, name) = path.rsplit_once('/').unwrap_or(("", path));
    // In a submodule, `.git` is a file.
    let is_skipped = SKIPPED_FOLDERS.contains(&name) || folders.split('/').any(is_skipped_folder);
    (!is_skipped).then(|| name.to_lowercase())
}

fn holds_weights(name: &str) -> bool {
    let is_weights_bin = name.ends_with(".bin")
        && !name.contains("token")
        && WEIGHT_BIN_WORDS.iter().any(|word| name.contains(word));
    is_weights_bin || WEIGHT_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Whether a path within a model's folder is copied as it is.
pub fn is_side_file(path: &str) -> bool {
    let travels = |name: String| {
        !holds_weights(&name) && !DEPENDENT_ENDINGS.iter().any(|ending| name.ends_with(ending))
    };
    // An adapter's config would make transformers look for weights that stayed behind.
    ![CONFIG, ADAPTER_CONFIG].contains(&path) && name_of(path).is_some_and(travels)
}

/// Those side files whose path is `wanted`.
pub fn read_side_files(folder: &Folder, wanted: impl Fn(&str) -> bool) -> Result<Tensors> {
    let open = |path: String| {
        let source = folder.open(&path)?;
        // Without its tokenizer a model is useless; without the pictures of its README it is not.
        if !folder.remote.contains_key(&path) && ["token", "vocab"].iter().any(|word| path.contains(word)) {
            refuse_pointer(source.as_ref())?;
        }
        Ok((path, Tensor::from_source(source)))
    };
    paths(folder, &|path| is_side_file(path) && wanted(path))?.into_iter().map(open).collect()
}

/// The files of weights that are not the model's, and so are neither read nor copied.
pub fn unread_weights(folder: &Folder) -> Result<Vec<String>> {
    let read = BTreeSet::from_iter(weight_files(folder)?);
    let is_unread =
        |path: &str| !read.contains(path) && name_of(path).is_some_and(|name| holds_weights(&name));
    Ok(Vec::from_iter(paths(folder, &is_unread)?))
}

fn paths(folder: &Folder, wanted: &dyn Fn(&str) -> bool) -> Result<BTreeSet<String>> {
    let found = folder.remote.keys().filter(|path| wanted(path)).cloned().collect();
    let mut walk = Walk { wanted, above: Vec::new(), found };
    walk.enter(&folder.path, "")?;
    Ok(walk.found)
}

/// Follows links, as the Hub's cache is made of them, but never back into a folder above.
struct Walk<'a> {
    wanted: &'a dyn Fn(&str) -> bool,
    above: Vec<PathBuf>,
    found: BTreeSet<String>,
}

impl Walk<'_> {
    fn enter(&mut self, folder: &Path, prefix: &str) -> Result<()> {
        let real = folder.canonicalize().context(folder.display())?;
        if self.above.iter().any(|outer| outer.starts_with(&real)) {
            return Ok(());
        }
        self.above.push(real);
        for name in all_names_in(folder)? {
            let (path, relative) = (folder.join(&name), format!("{prefix}{name}"));
            match path.metadata() {
                Ok(kind) if kind.is_dir() => {
                    let is_checkpoint = [TRACKER, METADATA].iter().any(|mark| path.join(mark).exists());
                    if !is_skipped_folder(&name) && !is_checkpoint {
                        self.enter(&path, &format!("{relative}/"))?;
                    }
                }
                Ok(kind) if !kind.is_file() => {}
                // A broken link counts, so that opening it names it.
                _ => self.found.extend((self.wanted)(&relative).then_some(relative)),
            }
            ensure!(
                self.found.len() <= MOST_FILES,
                "{} holds more than {MOST_FILES} files beside the weights", self.above[0].display();
                "move the model to a folder of its own"
            );
        }
        self.above.pop();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::is_side_file;

    #[test]
    fn weights_and_caches_stay_behind() {
        let copied = "tokenizer.model .gitattributes 1_Pooling/config.json original/params.json tokenizer.bin \
                      checkpoint-500.md";
        let left = "config.json pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json onnx/model.onnx \
                    original/consolidated.00.pth .git/HEAD .cache/huggingface/x.lock a/__pycache__/b.pyc \
                    checkpoint-500/config.json model.Q4.GGUF adapter_config.json .git";
        copied.split(' ').for_each(|path| assert!(is_side_file(path), "{path}"));
        left.split(' ').for_each(|path| assert!(!is_side_file(path), "{path}"));
    }
}
