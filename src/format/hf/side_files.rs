//! The files that travel with the weights: tokenizer, chat template, custom code and the like.

use std::path::{Path, PathBuf};

use super::folder::entries;
use super::{CONFIG, Folder};
use crate::checkpoint::Tensors;
use crate::error::{Context, Result, ensure};
use crate::format::files::refuse_pointer;
use crate::tensor::Tensor;

const MOST_FILES: usize = 10_000;

/// Copies of the weights in any framework's format, and the indexes to them.
const WEIGHT_ENDINGS: [&str; 21] = [
    ".safetensors",
    ".index.json",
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
    ".metadata",
    ".pdparams",
    ".pdopt",
    ".incomplete",
];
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
    SKIPPED_FOLDERS.contains(&name)
        || SNAPSHOT_FOLDERS.iter().any(numbered)
        || crate::engine::is_work_folder(name)
}

/// Whether a path within a model's folder is copied as it is.
pub fn is_side_file(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
    let weights = WEIGHT_ENDINGS.iter().any(|ending| name.ends_with(ending))
        || (name.ends_with(".bin")
            && !name.contains("token")
            && WEIGHT_BIN_WORDS.iter().any(|word| name.contains(word)));
    path != CONFIG && !weights && !path.split('/').any(is_skipped_folder)
}

pub(super) fn read(folder: &Folder) -> Result<Tensors> {
    let mut paths: Vec<String> = folder.remote.keys().filter(|path| is_side_file(path)).cloned().collect();
    walk(&folder.path, "", &mut Vec::new(), &mut paths)?;
    let open = |path: String| {
        let source = folder.open(&path)?;
        // Without its tokenizer a model is useless; without the pictures of its README it is not.
        if !folder.remote.contains_key(&path) && ["token", "vocab"].iter().any(|word| path.contains(word)) {
            refuse_pointer(source.as_ref())?;
        }
        Ok((path, Tensor::from_source(source)))
    };
    paths.into_iter().map(open).collect()
}

/// Follows links, as the Hub's cache is made of them, but never back into a folder `above`.
fn walk(folder: &Path, prefix: &str, above: &mut Vec<PathBuf>, found: &mut Vec<String>) -> Result<()> {
    let real = folder.canonicalize().context(folder.display())?;
    if above.iter().any(|outer| outer.starts_with(&real)) {
        return Ok(());
    }
    above.push(real);
    for name in entries(folder)? {
        let (path, relative) = (folder.join(&name), format!("{prefix}{name}"));
        match path.metadata() {
            Ok(kind) if kind.is_dir() => {
                // A Megatron checkpoint kept beside the model is one more copy of the weights.
                let megatron = ["latest_checkpointed_iteration.txt", ".metadata"];
                if !is_skipped_folder(&name) && !megatron.iter().any(|mark| path.join(mark).exists()) {
                    walk(&path, &format!("{relative}/"), above, found)?;
                }
            }
            Ok(kind) if !kind.is_file() => {}
            _ => found.extend(is_side_file(&relative).then_some(relative)),
        }
        ensure!(
            found.len() <= MOST_FILES,
            "{} holds more than {MOST_FILES} files beside the weights", above[0].display();
            "move the model to a folder of its own"
        );
    }
    above.pop();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::is_side_file;

    #[test]
    fn weights_and_caches_stay_behind() {
        let copied =
            "tokenizer.model .gitattributes 1_Pooling/config.json original/params.json tokenizer.bin";
        let left = "config.json pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json onnx/model.onnx \
                    original/consolidated.00.pth .git/HEAD .cache/huggingface/x.lock a/__pycache__/b.pyc \
                    checkpoint-500/config.json model.Q4.GGUF";
        copied.split(' ').for_each(|path| assert!(is_side_file(path), "{path}"));
        left.split(' ').for_each(|path| assert!(!is_side_file(path), "{path}"));
    }
}
