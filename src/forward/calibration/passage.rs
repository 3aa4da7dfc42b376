//! What a calibration file is read as.
//!
//! A *record* is one JSON value or one row of a table, and its *fields* hold the text. A [`Passage`] is
//! the content of one record, or a stretch of plain text. It is tokenized in *pieces*.

use crate::error::{Error, Result, ensure, some_of};

/// The usual size of a piece. A tokenizer takes about 200 times the size of its input in memory.
pub const PIECE: usize = 64 << 10;
/// Text without line ends is cut at this size.
pub const LONGEST_PIECE: usize = 2 * PIECE;
pub const LONGEST_RECORD: u64 = 64 << 20;
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The field that holds all of a record's text, where there is one.
pub const TEXT: &str = "text";
/// The fields that hold a list of messages or of records.
pub const LISTS: [&str; 5] = ["data", "messages", "conversations", "conversation", "turns"];
/// The fields that hold a part of a record's text in the usual data sets, in reading order.
pub const PARTS: [&str; 22] = [
    "content",
    "value",
    "document",
    "article",
    "sentence",
    "code",
    "context",
    "prompt",
    "instruction",
    "question",
    "query",
    "problem",
    "input",
    "inputs",
    "response",
    "completion",
    "solution",
    "answer",
    "output",
    "targets",
    "chosen",
    LABEL,
];
/// It is the answer to a prompt. Alone it is a class, such as `positive`, and no text to learn from.
const LABEL: &str = "label";

pub enum Passage {
    Text(String),
    Ids(Vec<u32>),
}

pub type Passages = Box<dyn Iterator<Item = Result<Passage>>>;

/// Those of a record's fields that are read, in reading order.
pub fn text_fields<'a>(known: impl Iterator<Item = &'a str>, has: impl Fn(&str) -> bool) -> Vec<&'a str> {
    if has(TEXT) {
        return vec![TEXT];
    }
    let fields: Vec<&str> = known.filter(|name| has(name)).collect();
    if fields == [LABEL] { Vec::new() } else { fields }
}

/// The error for a record that has only these `fields`, none of which holds text.
pub fn no_text_among(fields: &[String]) -> Error {
    let fields = some_of(fields.iter().map(|name| format!("{:?}", format!("{name:.40}"))));
    Error::new(format!("the record has no text in a field that zoo knows; its fields are [{fields}]"))
}

/// Fails if a record has used up the bytes that it may have.
pub fn require_room(left: u64) -> Result<()> {
    ensure!(
        left > 0,
        "the record is larger than the limit of {LONGEST_RECORD} bytes"; "cut it into several records"
    );
    Ok(())
}

/// Where a piece of at most [`LONGEST_PIECE`] bytes ends in a longer text: before a space if there is
/// one, as tokenizers split there anyway, and never within a character.
pub fn end_of_piece(text: &[u8]) -> usize {
    let last = |fits: fn(u8) -> bool| (PIECE..LONGEST_PIECE).rev().find(|&at| fits(text[at]));
    let starts_character = |byte| byte & 0xc0 != 0x80;
    last(|byte| byte == b' ').or_else(|| last(starts_character)).unwrap_or(PIECE)
}

pub fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let end = if text.len() > LONGEST_PIECE { end_of_piece(text.as_bytes()) } else { text.len() };
        let (piece, rest) = text.split_at(end);
        text = rest;
        (!piece.is_empty()).then_some(piece)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_short_and_keep_words_and_characters_whole() {
        for unit in [" word", "語"] {
            let text = unit.repeat(100_000);
            let all: Vec<&str> = pieces(&text).collect();
            assert!(all.iter().all(|piece| piece.len() <= LONGEST_PIECE && piece.starts_with(unit)));
            assert_eq!(all.concat(), text);
        }
    }
}
