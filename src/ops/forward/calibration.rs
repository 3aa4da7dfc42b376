//! Runs GPTQ on a model, with the tokens of a file of text or JSON Lines.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::hf_network;
use super::text::Tokenizer;
use crate::checkpoint::Checkpoint;
use crate::device::Device;
use crate::engine::Progress;
use crate::error::{Context, Result, ensure};
use crate::gptq;
use crate::model::Tokens;
use crate::ops::open::Model;
use crate::quant::Int4;
use crate::tensor::settle;

/// Plain text is tokenized in pieces of about this many bytes, so that a large file is not read whole.
const PIECE: usize = 64 << 10;
const LONGEST_LINE: u64 = 16 << 20;

/// The text that GPTQ learns from.
pub struct Calibration {
    pub file: PathBuf,
    pub samples: usize,
    pub seq_len: usize,
    /// An existing folder for files that have no names.
    pub scratch: PathBuf,
}

/// GPTQ for the `chosen` weights, which go by their Hugging Face names, experts one by one.
pub fn calibrate(
    model: &Model,
    chosen: &BTreeSet<String>,
    int4: Int4,
    calibration: &Calibration,
    device: &dyn Device,
    progress: &Progress,
) -> Result<gptq::Outcome> {
    let (texts, network) = (calibration.windows(&model.checkpoint)?, hf_network(model)?);
    let outcome = gptq::quantize(device, network, &texts, chosen, int4, &calibration.scratch, progress)?;
    settle(model.stored.tensors.values())?;
    Ok(outcome)
}

impl Calibration {
    /// The first `samples` windows of `seq_len` tokens, or all of the file with a shorter last window.
    fn windows(&self, checkpoint: &Checkpoint) -> Result<Vec<Tokens>> {
        let Self { ref file, samples, seq_len: length, .. } = *self;
        let mut reader = Reader { checkpoint, tokenizer: None, ids: Vec::new() };
        reader.read(file, samples.saturating_mul(length)).context(file.display())?;
        ensure!(!reader.ids.is_empty(), "{} has no text to calibrate on", file.display());

        // A model that was trained with a start token behaves badly without one.
        let mut start = reader.tokenizer.as_ref().map_or(Ok(Vec::new()), Tokenizer::start_ids)?;
        start.truncate(length - 1);
        let windows = reader.ids.chunks(length - start.len()).take(samples);
        let mut ids: Vec<u32> = windows.flat_map(|window| start.iter().chain(window).copied()).collect();
        let rest = ids.split_off(ids.len() / length * length);
        let both = [Tokens { ids, length }, Tokens::sequence(rest)];
        Ok(both.into_iter().filter(|tokens| !tokens.ids.is_empty()).collect())
    }
}

/// The next line with its end. One that is longer than [`LONGEST_LINE`] comes in pieces.
fn next_line(file: &mut impl BufRead) -> Result<Option<String>> {
    let mut bytes = Vec::new();
    if file.take(LONGEST_LINE).read_until(b'\n', &mut bytes)? == 0 {
        return Ok(None);
    }
    let line = String::from_utf8_lossy(&bytes);
    let may_be_cut = bytes.len() as u64 == LONGEST_LINE;
    ensure!(
        (may_be_cut || line.as_bytes() == bytes) && !line.contains('\0'),
        "it is not UTF-8 text"; "give plain text or JSON Lines, uncompressed"
    );
    Ok(Some(line.trim_start_matches('\u{feff}').into()))
}

struct Reader<'a> {
    checkpoint: &'a Checkpoint,
    /// Loaded at the first text, since ids need none.
    tokenizer: Option<Tokenizer>,
    ids: Vec<u32>,
}

impl Reader<'_> {
    /// Reads until there are `wanted` ids.
    fn read(&mut self, path: &Path, wanted: usize) -> Result<()> {
        let mut file = BufReader::new(File::open(path)?);
        let named_json =
            path.extension().is_some_and(|extension| extension == "jsonl" || extension == "ndjson");
        // Otherwise the first line that is not blank tells.
        let (mut has_records, mut text) = (named_json.then_some(true), String::new());
        for number in 1u64.. {
            if self.ids.len() >= wanted {
                break;
            }
            let place = || format!("line {number}");
            let Some(line) = next_line(&mut file).with_context(place)? else { break };
            if line.trim().is_empty() && has_records != Some(false) {
                continue;
            }
            let record = || serde_json::from_str::<Value>(&line);
            if *has_records.get_or_insert_with(|| record().is_ok_and(|value| value.is_object())) {
                self.add_record(&record().with_context(place)?).with_context(place)?;
                continue;
            }
            text.push_str(&line);
            if text.len() >= PIECE {
                self.add_text(&std::mem::take(&mut text))?;
            }
        }
        self.add_text(&text)
    }

    fn add_text(&mut self, text: &str) -> Result<()> {
        if !text.trim().is_empty() {
            let tokenizer = self.tokenizer.take().map_or_else(|| Tokenizer::of(self.checkpoint), Ok)?;
            self.ids.extend(self.tokenizer.insert(tokenizer).plain_ids(text)?);
        }
        Ok(())
    }

    fn add_record(&mut self, record: &Value) -> Result<()> {
        if let Some(ids) = record.get("input_ids") {
            self.ids.extend(serde_json::from_value::<Vec<u32>>(ids.clone()).context("input_ids")?);
            return Ok(());
        }
        let mut texts = Vec::new();
        collect_text(record, &mut texts);
        ensure!(!texts.is_empty(), "the record has no text"; "give each line a `text`, `messages` or `input_ids`");
        self.add_text(&(texts.join("\n") + "\n\n"))
    }
}

/// The text of a record in the usual data sets: plain, a prompt and its answer, or a conversation.
fn collect_text<'a>(value: &'a Value, texts: &mut Vec<&'a str>) {
    const FIELDS: [&str; 13] = [
        "messages",
        "conversations",
        "content",
        "value",
        "prompt",
        "instruction",
        "question",
        "input",
        "response",
        "completion",
        "answer",
        "output",
        "label",
    ];
    match value {
        Value::String(text) => texts.push(text),
        Value::Array(items) => items.iter().for_each(|item| collect_text(item, texts)),
        Value::Object(fields) => match fields.get("text") {
            Some(text) => collect_text(text, texts),
            None => FIELDS
                .iter()
                .filter_map(|name| fields.get(*name))
                .for_each(|field| collect_text(field, texts)),
        },
        _ => {}
    }
}
