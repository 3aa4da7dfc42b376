//! Text to tokens, with the checkpoint's own tokenizer.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde_json::Value;
use tokenizers::Tokenizer;

use crate::checkpoint::Checkpoint;
use crate::error::{Context, Error, Result, bail, ensure};
use crate::model::Tokens;

/// Plain text is tokenized in pieces of about this many bytes, so that a large file is not read whole.
const PIECE: usize = 64 << 10;
const LONGEST_LINE: u64 = 16 << 20;

fn load(checkpoint: &Checkpoint) -> Result<Tokenizer> {
    let Some(file) = checkpoint.side_files.get("tokenizer.json") else {
        bail!(
            "the model has no tokenizer.json, so it cannot read text";
            "give token ids instead, or add the file: transformers writes it with `tokenizer.save_pretrained`"
        );
    };
    let mut tokenizer =
        Tokenizer::from_bytes(file.to_bytes()?).map_err(Error::new).context("tokenizer.json")?;
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::new)?;
    Ok(tokenizer)
}

fn encode(tokenizer: &Tokenizer, text: &str, special: bool) -> Result<Vec<u32>> {
    Ok(tokenizer.encode_fast(text, special).map_err(Error::new).context("tokenizer.json")?.get_ids().to_vec())
}

/// The ids that transformers' `tokenizer(text)` gives, special tokens included.
pub fn tokenize(checkpoint: &Checkpoint, text: &str) -> Result<Vec<u32>> {
    let ids = encode(&load(checkpoint)?, text, true)?;
    ensure!(!ids.is_empty(), "the text has no tokens");
    Ok(ids)
}

/// The first `samples` windows of `length` tokens of a file, or all of it with a shorter last window.
pub fn calibration_tokens(
    checkpoint: &Checkpoint,
    file: &Path,
    samples: usize,
    length: usize,
) -> Result<Vec<Tokens>> {
    let mut reader = Reader { checkpoint, tokenizer: None, ids: Vec::new() };
    reader.read(file, samples.saturating_mul(length)).context(file.display())?;
    ensure!(!reader.ids.is_empty(), "{} has no text to calibrate on", file.display());

    // A model that was trained with a start token behaves badly without one.
    let mut start = Vec::new();
    if let Some(tokenizer) = &reader.tokenizer {
        let probe = tokenizer.encode("a", true).map_err(Error::new)?;
        let leading =
            probe.get_ids().iter().zip(probe.get_special_tokens_mask()).take_while(|(_, mark)| **mark == 1);
        start.extend(leading.map(|(id, _)| *id).take(length - 1));
    }
    let windows = reader.ids.chunks(length - start.len()).take(samples);
    let mut ids: Vec<u32> = windows.flat_map(|window| start.iter().chain(window).copied()).collect();
    let rest = ids.split_off(ids.len() / length * length);
    let both = [Tokens { ids, length }, Tokens { length: rest.len(), ids: rest }];
    Ok(both.into_iter().filter(|tokens| !tokens.ids.is_empty()).collect())
}

struct Reader<'a> {
    checkpoint: &'a Checkpoint,
    /// Loaded at the first text, since ids need none.
    tokenizer: Option<Tokenizer>,
    ids: Vec<u32>,
}

impl Reader<'_> {
    fn read(&mut self, path: &Path, wanted: usize) -> Result<()> {
        let mut file = BufReader::new(File::open(path)?);
        let named_json =
            path.extension().is_some_and(|extension| extension == "jsonl" || extension == "ndjson");
        let (mut records, mut text) = (None, String::new());
        for number in 1.. {
            let mut bytes = Vec::new();
            if self.ids.len() >= wanted
                || file.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut bytes)? == 0
            {
                break;
            }
            let cut = bytes.len() as u64 == LONGEST_LINE;
            let line = String::from_utf8_lossy(&bytes);
            ensure!(
                (cut || line.as_bytes() == bytes) && !line.contains('\0'),
                "line {number} is not UTF-8 text"; "give plain text or JSON Lines, uncompressed"
            );
            let line = line.trim_start_matches('\u{feff}');
            let record = || serde_json::from_str::<Value>(line);
            if line.trim().is_empty() {
                text.extend(line.chars().filter(|_| records == Some(false)));
            } else if *records
                .get_or_insert_with(|| named_json || record().is_ok_and(|value| value.is_object()))
            {
                record()
                    .map_err(Error::from)
                    .and_then(|record| self.add_record(&record))
                    .context(format!("line {number}"))?;
            } else {
                text.push_str(line);
                if text.len() >= PIECE {
                    self.add_text(&std::mem::take(&mut text))?;
                }
            }
        }
        self.add_text(&text)
    }

    fn add_text(&mut self, text: &str) -> Result<()> {
        if !text.trim().is_empty() {
            let tokenizer = self.tokenizer.take().map_or_else(|| load(self.checkpoint), Ok)?;
            self.ids.extend(encode(self.tokenizer.insert(tokenizer), text, false)?);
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
