//! Compares how two models read and end a text.
//!
//! transformers has saved one tokenizer in many forms, so files are compared by what they mean: the
//! [`vocabulary`] gives each token its id, the [`rules`] cut a text into tokens, the tokenizer's
//! [`config`] names its special tokens, [`templates`] lay out a chat, and [`stops`] end a reply.

mod config;
mod rules;
mod sentencepiece;
mod stops;
mod templates;
mod vocabulary;

use serde_json::Value;

pub use self::vocabulary::{byte_as_char, tokens_of};
use super::SIDES;
use super::report::Report;
use crate::checkpoint::Checkpoint;
use crate::config::parse_json;
use crate::error::{AddContext, Error, Result, ensure};

/// The largest published `tokenizer.json` has about 35 MB.
const LARGEST_FILE: usize = 256 << 20;

/// What the comparison of one subject found.
#[derive(Default)]
struct Outcome {
    differences: Vec<String>,
    /// Why the two may still differ.
    doubts: Vec<String>,
    notes: Vec<String>,
}

type Sides<'a> = [&'a Checkpoint; 2];

/// Whether a side file is compared here.
pub fn covers(path: &str) -> bool {
    is_tokenizer_file(path) || templates::is_file(path) || path == stops::FILE
}

fn is_tokenizer_file(path: &str) -> bool {
    vocabulary::is_file(path) || config::FILES.contains(&path)
}

impl Report {
    /// A file that was cut short, or badly edited, stops every loader.
    pub(super) fn check_tokenizer_files(
        &mut self,
        side: &'static str,
        checkpoint: &Checkpoint,
    ) -> Result<()> {
        for path in checkpoint.side_files.keys().filter(|path| covers(path) && path.ends_with(".json")) {
            self.found(side, json(checkpoint, path))?;
        }
        Ok(())
    }

    pub(super) fn compare_tokenizers(&mut self, sides: Sides) -> Result<()> {
        let has = |test: fn(&str) -> bool| sides.map(|side| side.side_files.keys().any(|path| test(path)));
        let [in_a, in_b] = has(vocabulary::is_file);
        if in_a != in_b {
            self.unproved("the tokenizer", format!("{} has no tokenizer", SIDES[usize::from(in_a)]));
        } else if has(is_tokenizer_file) == [true; 2] {
            self.record("tokenizer", compare_files(sides))?;
        }
        // A side with no tokenizer has not lost its template: it is only weights.
        if has(|path| is_tokenizer_file(path) || templates::is_file(path)) == [true; 2] {
            self.record("chat template", templates::compare(sides))?;
        } else if let Some(index) = sides.iter().position(|side| templates::is_in(side)) {
            self.unproved("the chat template", format!("only {} has a chat template", SIDES[index]));
        }
        self.record("stop tokens", stops::compare(sides))
    }

    /// `outcome` is `None` if neither side has the subject.
    fn record(&mut self, subject: &'static str, outcome: Result<Option<Outcome>>) -> Result<()> {
        let outcome = match outcome {
            Ok(None) => return Ok(()),
            Ok(Some(outcome)) => outcome,
            Err(error) if error.is_damage() => {
                Outcome { differences: vec![error.to_string()], ..Outcome::default() }
            }
            Err(error) => return Err(error),
        };
        self.side_files.get_or_insert_default().add(subject, outcome.differences.clone());
        if outcome.differences.is_empty() {
            outcome.doubts.into_iter().for_each(|doubt| self.unproved(&format!("the {subject}"), doubt));
            outcome.notes.into_iter().for_each(|note| self.note(note));
        }
        Ok(())
    }
}

fn compare_files(sides: Sides) -> Result<Option<Outcome>> {
    let mut outcome = Outcome::default();
    if !have_same_files(sides, is_tokenizer_file)? {
        let configs = of_each(sides, config::TokenizerConfig::read)?;
        vocabulary::compare(sides, &configs, &mut outcome)?;
        rules::compare(sides, &configs, &mut outcome)?;
        config::compare(&configs, &mut outcome);
    }
    Ok(Some(outcome))
}

/// Whether the `wanted` side files have the same names and bytes.
fn have_same_files(sides: Sides, wanted: impl Fn(&str) -> bool) -> Result<bool> {
    let [ours, theirs] =
        sides.map(|side| Vec::from_iter(side.side_files.iter().filter(|(path, _)| wanted(path))));
    if ours.len() != theirs.len() {
        return Ok(false);
    }
    for ((our_path, ours), (their_path, theirs)) in ours.into_iter().zip(theirs) {
        if our_path != their_path || ours.bytes() != theirs.bytes() || !ours.same_bytes(theirs)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Reads something of each side. An error names the side.
fn of_each<T>(sides: Sides, read: impl Fn(&Checkpoint) -> Result<T>) -> Result<[T; 2]> {
    Ok([read(sides[0]).context(SIDES[0])?, read(sides[1]).context(SIDES[1])?])
}

/// A side file's bytes, if it is there.
fn bytes(side: &Checkpoint, path: &str) -> Result<Option<Vec<u8>>> {
    let Some(file) = side.side_files.get(path) else { return Ok(None) };
    ensure!(file.bytes() <= LARGEST_FILE, "{path} is larger than the limit of {LARGEST_FILE} bytes");
    file.to_bytes().map(Some)
}

fn text(side: &Checkpoint, path: &str) -> Result<Option<String>> {
    let decode =
        |bytes| String::from_utf8(bytes).map_err(|_| Error::damaged(format!("{path}: not UTF-8 text")));
    bytes(side, path)?.map(decode).transpose()
}

/// A side file's JSON, or null if it is not there.
fn json(side: &Checkpoint, path: &str) -> Result<Value> {
    let Some(bytes) = bytes(side, path)? else { return Ok(Value::Null) };
    parse_json(&bytes).map_err(Error::into_damaged).context(path)
}
