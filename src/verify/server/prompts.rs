//! Chooses what the server continues.
//!
//! The server generates the same number of tokens in all, however long a prompt is. Short prompts
//! share them: 8 prompts of 32 tokens get 32 more each, and one of 4,000 gets all 256.

use crate::checkpoint::Checkpoint;
use crate::compare::SAMPLE;
use crate::error::{Result, ensure};
use crate::forward::{self, Tokenizer};
use crate::model::Tokens;
use crate::option::SEQ_LEN;
use crate::verify::Verify;
use crate::verify::input::Input;
use crate::verify::report::Report;

const GENERATED_TOKENS: usize = 256;
const USUAL_LENGTH: usize = 32;
const MOST_PROMPTS: usize = 8;
/// The least room that a prompt must leave in the server's context.
const LEAST_ROOM: usize = 16;

pub struct Prompts {
    pub input: Input,
    /// All of one length.
    pub ids: Vec<Vec<u32>>,
    /// How many tokens to generate after each.
    pub new_tokens: usize,
}

impl Prompts {
    /// `context` is the most tokens that the server takes in a sequence.
    pub fn choose(
        options: &Verify,
        checkpoint: &Checkpoint,
        vocab: usize,
        context: Option<usize>,
        report: &mut Report,
    ) -> Result<Self> {
        let asked = options.seq_len.map(|length| length as usize);
        let given = options.text.as_ref().map(|text| forward::tokenize(checkpoint, text)).transpose()?;
        let context = context.filter(|&context| context > 0).unwrap_or(usize::MAX);
        let length = match &given {
            Some(ids) => ids.len().min(asked.unwrap_or(usize::MAX)),
            None => asked.unwrap_or(USUAL_LENGTH.min(context.div_ceil(2))),
        };
        // An engine may keep a place or two of the context for itself.
        let room = context.saturating_sub(length + 2);
        ensure!(
            room >= LEAST_ROOM,
            "the server takes {context} tokens in a sequence, which leaves too few after a prompt of {length}";
            "shorten the prompt with {SEQ_LEN}"
        );
        let count = (GENERATED_TOKENS / length).clamp(1, MOST_PROMPTS).max(GENERATED_TOKENS.div_ceil(room));
        let new_tokens = GENERATED_TOKENS.div_ceil(count);

        if let Some(ids) = given {
            Tokens::sequence(ids.clone()).check(vocab)?;
            return Ok(Self {
                input: Input::GivenText,
                ids: vec![ids[..length].to_vec(); count],
                new_tokens,
            });
        }
        if options.seed.is_none() && forward::has_tokenizer(checkpoint) {
            match from_sample(checkpoint, vocab, length, count) {
                Ok(ids) => return Ok(Self { input: Input::BuiltInText, ids, new_tokens }),
                Err(error) => report.note(format!("random tokens took the built-in text's place: {error}")),
            }
        }
        // Special tokens and padding lie at the end of a vocabulary, and a server may refuse them.
        let random = Tokens::seeded(options.seed.unwrap_or(0), length * count, vocab.div_ceil(2));
        Ok(Self { input: Input::Random, ids: random.ids.chunks(length).map(Vec::from).collect(), new_tokens })
    }
}

/// Pieces from all over the built-in text, each after the tokens that start any text.
fn from_sample(checkpoint: &Checkpoint, vocab: usize, length: usize, count: usize) -> Result<Vec<Vec<u32>>> {
    let tokenizer = Tokenizer::of(checkpoint)?;
    let start = tokenizer.start_ids()?;
    let text = tokenizer.plain_ids(SAMPLE)?;
    ensure!(length <= text.len(), "it has only {} tokens", text.len());
    Tokens::sequence([&start[..], &text].concat()).check(vocab)?;
    let piece = |index: usize| {
        let first = (text.len() - length) * index / count;
        start.iter().chain(&text[first..]).take(length).copied().collect()
    };
    Ok((0..count).map(piece).collect())
}
