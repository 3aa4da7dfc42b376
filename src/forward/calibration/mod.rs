//! Calibrates a model on the tokens of a file.

mod file;
mod json;
mod passage;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use self::passage::{Passage, pieces};
use super::hf_network;
use super::text::Tokenizer;
use crate::calibrate::{self, Outcome};
use crate::checkpoint::Checkpoint;
use crate::context::Progress;
use crate::device::Device;
use crate::error::{AddContext, Result, ensure};
use crate::model::Tokens;
use crate::open::Model;
use crate::quant::{Encoding, Scheme};
use crate::tensor::settle;

/// The text that calibration learns from.
pub struct CalibrationText {
    pub file: PathBuf,
    /// With none, nothing is read, and the outcome only shows which scales there will be.
    pub samples: usize,
    pub seq_len: usize,
    /// An existing folder for files that have no names.
    pub scratch: PathBuf,
}

/// Learns what `scheme` needs for the `chosen` weights, which go by their Hugging Face names, experts one by one.
pub fn calibrate(
    model: &Model,
    chosen: &BTreeMap<String, Encoding>,
    scheme: Scheme,
    text: &CalibrationText,
    device: &dyn Device,
    progress: &Progress,
) -> Result<Outcome> {
    let texts = if text.samples == 0 { Vec::new() } else { text.windows(&model.checkpoint)? };
    let network = hf_network(model)?;
    let outcome = calibrate::calibrate(device, network, &texts, chosen, scheme, &text.scratch, progress)?;
    if !texts.is_empty() {
        settle(model.stored.tensors.values())?;
    }
    Ok(outcome)
}

impl CalibrationText {
    /// The first `samples` windows of `seq_len` tokens, or all of the file with a shorter last window.
    fn windows(&self, checkpoint: &Checkpoint) -> Result<Vec<Tokens>> {
        let Self { ref file, samples, seq_len: length, .. } = *self;
        let (ids, tokenizer) =
            read_ids(file, checkpoint, samples.saturating_mul(length)).context(file.display())?;
        ensure!(!ids.is_empty(), "{} has no text to calibrate on", file.display());

        // A model that was trained with a start token behaves badly without one.
        let mut start = tokenizer.as_ref().map_or(Ok(Vec::new()), Tokenizer::start_ids)?;
        start.truncate(length - 1);
        let windows = ids.chunks(length - start.len()).take(samples);
        let mut ids: Vec<u32> = windows.flat_map(|window| start.iter().chain(window).copied()).collect();
        let rest = ids.split_off(ids.len() / length * length);
        let both = [Tokens { ids, length }, Tokens::sequence(rest)];
        Ok(both.into_iter().filter(|tokens| !tokens.ids.is_empty()).collect())
    }
}

/// The first `wanted` tokens of a file or a few more, and the tokenizer if the file had text for it.
fn read_ids(path: &Path, checkpoint: &Checkpoint, wanted: usize) -> Result<(Vec<u32>, Option<Tokenizer>)> {
    let (mut ids, mut loaded) = (Vec::new(), None);
    let mut passages = file::open(path)?;
    while ids.len() < wanted {
        match passages.next().transpose()? {
            Some(Passage::Ids(more)) => ids.extend(more),
            Some(Passage::Text(text)) => {
                for piece in pieces(&text).filter(|piece| !piece.trim().is_empty()) {
                    if ids.len() >= wanted {
                        break;
                    }
                    let tokenizer = loaded.take().map_or_else(|| Tokenizer::of(checkpoint), Ok)?;
                    ids.extend(loaded.insert(tokenizer).plain_ids(piece)?);
                }
            }
            None => break,
        }
    }
    Ok((ids, loaded))
}
