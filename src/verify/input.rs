//! Chooses the tokens that the forward passes run.
//!
//! Random tokens suit equal weights: any input must then give equal results. Where the weights differ,
//! the figures should say how the model behaves in use, and on random tokens it has no opinion to keep.
//! So it reads a few built-in paragraphs, if it has a tokenizer.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use super::Verify;
use super::report::Report;
use crate::checkpoint::Checkpoint;
use crate::compare::SAMPLE;
use crate::error::{Result, ensure};
use crate::forward;
use crate::model::Tokens;
use crate::open::Model;

const RANDOM_LENGTH: usize = 128;
/// Usual tokenizers make about 400 tokens of the sample. This bounds the work with a very small one.
const LONGEST_SAMPLE: usize = 512;
/// Even a tokenizer of single letters finds more different tokens in it.
const FEWEST_DISTINCT: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    Random,
    BuiltInText,
    GivenText,
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Random => "random tokens",
            Self::BuiltInText => "the built-in text",
            Self::GivenText => "the given text",
        })
    }
}

pub fn choose(
    options: &Verify,
    models: &[Model; 2],
    vocab: usize,
    report: &mut Report,
) -> Result<(Input, Tokens)> {
    // B comes first, since a merged model may have new tokens.
    let [a, b] = models.each_ref().map(|model| &model.checkpoint);
    let reader = if forward::has_tokenizer(b) { b } else { a };
    let length = options.seq_len.map(|length| length as usize);
    if let Some(text) = &options.text {
        let mut ids = forward::tokenize(reader, text)?;
        ids.truncate(length.unwrap_or(usize::MAX));
        return Ok((Input::GivenText, Tokens::sequence(ids)));
    }
    let weights_differ = report.weights.as_ref().is_some_and(|weights| weights.equal < weights.compared);
    if weights_differ && options.seed.is_none() && forward::has_tokenizer(reader) {
        match sample(reader, length, vocab) {
            Ok(tokens) => return Ok((Input::BuiltInText, tokens)),
            Err(error) => {
                report.note(format!("random tokens were run in place of the built-in text: {error}"))
            }
        }
    }
    Ok((Input::Random, Tokens::seeded(options.seed.unwrap_or(0), length.unwrap_or(RANDOM_LENGTH), vocab)))
}

/// The first `length` tokens of the built-in text, or all of it.
fn sample(reader: &Checkpoint, length: Option<usize>, vocab: usize) -> Result<Tokens> {
    let mut ids = forward::tokenize(reader, SAMPLE)?;
    // Repeating the text would flatter both models, which then only need to copy.
    ensure!(length.is_none_or(|length| length <= ids.len()), "it has only {} tokens", ids.len());
    let distinct = BTreeSet::from_iter(&ids).len();
    ensure!(distinct >= FEWEST_DISTINCT, "the tokenizer knows too few of its words");
    ids.truncate(length.unwrap_or(LONGEST_SAMPLE));
    let tokens = Tokens::sequence(ids);
    tokens.check(vocab)?;
    Ok(tokens)
}
