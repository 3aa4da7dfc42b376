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
use crate::checkpoint::Checkpoint;
use crate::config::parse_json;
use crate::error::{AddContext, Error, Result, ensure};

/// The largest published `tokenizer.json` has about 35 MB.
const LARGEST_FILE: usize = 256 << 20;

/// What the comparison of one subject found.
#[derive(Default)]
pub struct Outcome {
    /// Whether only one side has the subject, so that nothing was compared.
    pub is_lone: bool,
    pub differences: Vec<String>,
    /// Why the two may still differ.
    pub doubts: Vec<String>,
    pub notes: Vec<String>,
}

type Sides<'a> = [&'a Checkpoint; 2];

/// Whether a side file is compared here.
pub fn covers(path: &str) -> bool {
    is_tokenizer_file(path) || templates::is_file(path) || path == stops::FILE
}

fn is_tokenizer_file(path: &str) -> bool {
    vocabulary::is_file(path) || config::FILES.contains(&path)
}

/// The errors of the JSON files. One that was cut short, or badly edited, stops every loader.
pub fn unreadable(checkpoint: &Checkpoint) -> impl Iterator<Item = Error> {
    let paths = checkpoint.side_files.keys().filter(|path| covers(path) && path.ends_with(".json"));
    paths.filter_map(|path| json(checkpoint, path).err())
}

/// Each subject that a side has: the tokenizer, the chat template and the stop tokens.
pub fn compare(sides: Sides) -> Result<Vec<(&'static str, Outcome)>> {
    let has = |test: fn(&str) -> bool| sides.map(|side| side.side_files.keys().any(|path| test(path)));
    let lone = |why: String| Ok(Some(Outcome { is_lone: true, doubts: vec![why], ..Outcome::default() }));
    let tokenizer = match has(vocabulary::is_file) {
        [in_a, in_b] if in_a != in_b => lone(format!("{} has no tokenizer", SIDES[usize::from(in_a)])),
        _ if has(is_tokenizer_file) == [true; 2] => compare_files(sides),
        _ => Ok(None),
    };
    // A side with no tokenizer has not lost its template: it is only weights.
    let template = if has(|path| is_tokenizer_file(path) || templates::is_file(path)) == [true; 2] {
        templates::compare(sides)
    } else {
        let owner = sides.iter().position(|side| templates::is_in(side));
        owner.map_or(Ok(None), |index| lone(format!("only {} has a chat template", SIDES[index])))
    };
    let mut subjects = Vec::new();
    for (subject, outcome) in
        [("tokenizer", tokenizer), ("chat template", template), ("stop tokens", stops::compare(sides))]
    {
        match outcome {
            Err(error) if error.is_damage() => {
                subjects
                    .push((subject, Outcome { differences: vec![error.to_string()], ..Outcome::default() }));
            }
            outcome => subjects.extend(outcome?.map(|outcome| (subject, outcome))),
        }
    }
    Ok(subjects)
}

/// Why a text would get other ids. Which of the tokens are special does not count.
pub fn differences_in_ids(sides: Sides) -> Result<Vec<String>> {
    let mut outcome = Outcome::default();
    if !have_same_files(sides, vocabulary::is_file)? {
        let configs = of_each(sides, config::TokenizerConfig::read)?;
        vocabulary::compare(sides, &configs, &mut outcome)?;
        rules::compare(sides, &configs, &mut outcome)?;
    }
    Ok(outcome.differences)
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
