//! Compares the side files that are no part of the tokenizer: further weights, code, other configs.

use std::collections::BTreeSet;

use super::report::Report;
use crate::checkpoint::{Checkpoint, Tensors};
use crate::compare::{SIDES, tokenizer};
use crate::config::{LONGEST_JSON, parse_json};
use crate::error::{Result, some_of};
use crate::format::hf::{MODEL_INDEX, is_in_pipeline, is_other_weights};
use crate::format::safetensors;
use crate::tensor::{Tensor, sources};

/// Endings of the files that a loader runs or obeys, such as `preprocessor_config.json` and `2_Dense/config.json`.
const LOADED: [&str; 6] =
    [".py", "config.json", "config_sentence_transformers.json", "modules.json", "tekken.json", "vocab.txt"];

impl Report {
    pub(super) fn compare_other_files(&mut self, sides: [&Checkpoint; 2]) -> Result<()> {
        let paths: BTreeSet<&String> = sides.iter().flat_map(|side| side.side_files.keys()).collect();
        // A quantizer's files rightly come and go with the form of the weights.
        let is_other = |path: &&String| !tokenizer::covers(path) && !path.contains("quant");
        // A pipeline keeps its tokenizer and all else that it loads in the folders of its components.
        let has_pipeline = sides.into_iter().any(is_in_pipeline);
        let is_of_pipeline = |path: &str| has_pipeline && (path.contains('/') || path == MODEL_INDEX);
        let is_loaded = |path: &&String| {
            is_other_weights(path)
                || is_of_pipeline(path)
                || LOADED.iter().any(|ending| path.ends_with(ending))
        };
        let mut unlike = Vec::new();
        for path in paths.into_iter().filter(is_other).filter(is_loaded) {
            match sides.map(|side| side.side_files.get(path)) {
                [Some(ours), Some(theirs)] if same_bytes(ours, theirs)? || same_json(ours, theirs) => {}
                [Some(ours), Some(theirs)] => match [ours, theirs].map(tensors_in) {
                    [Some(ours), Some(theirs)] => self.compare_weight_files(path, &ours, &theirs)?,
                    _ => unlike.push(format!("{path} differs")),
                },
                [ours, _] => unlike.push(format!("{path} is only in {}", SIDES[usize::from(ours.is_none())])),
            }
        }
        if !unlike.is_empty() {
            self.unproved("other files", some_of(unlike));
        }
        Ok(())
    }

    fn compare_weight_files(&mut self, path: &str, ours: &Tensors, theirs: &Tensors) -> Result<()> {
        let mut differing = Vec::new();
        for name in BTreeSet::from_iter(ours.keys().chain(theirs.keys())) {
            match (ours.get(name), theirs.get(name)) {
                (Some(ours), Some(theirs)) if same_bytes(ours, theirs)? => {}
                _ => differing.push(name),
            }
        }
        let message = (!differing.is_empty()).then(|| format!("{path} differs in {}", some_of(differing)));
        self.side_files.get_or_insert_default().add("further weights", message);
        Ok(())
    }
}

fn same_bytes(ours: &Tensor, theirs: &Tensor) -> Result<bool> {
    Ok(ours.dtype() == theirs.dtype() && ours.shape() == theirs.shape() && ours.same_bytes(theirs)?)
}

fn same_json(ours: &Tensor, theirs: &Tensor) -> bool {
    let parse = |file: &Tensor| {
        let bytes = (file.bytes() as u64 <= LONGEST_JSON).then(|| file.to_bytes())?;
        parse_json(&bytes.ok()?).ok()
    };
    parse(ours).is_some_and(|ours| Some(ours) == parse(theirs))
}

/// The tensors of a side file, if it is a safetensors file.
fn tensors_in(file: &Tensor) -> Option<Tensors> {
    safetensors::read((*sources([file]).first()?).clone()).ok()
}
