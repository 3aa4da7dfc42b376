//! Finds tokens by their text, for servers that give no ids.
//!
//! A token stands for some *bytes*, which need not be whole characters. A server *shows* it as text, and
//! may show two tokens alike: SGLang shows the lone byte 0xE9 as `é`, and SentencePiece drops a first space.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};

use crate::checkpoint::Checkpoint;
use crate::compare::tokenizer::{byte_as_char, tokens_of};
use crate::error::{Error, Result};

/// What byte-level vocabularies write for a space, and what SentencePiece does.
const BYTE_SPACE: char = 'Ġ';
const PIECE_SPACE: char = '▁';

/// It reads the checkpoint's vocabulary when that is first needed. Without one, it knows no token.
pub struct Spellings<'a> {
    checkpoint: &'a Checkpoint,
    tables: OnceCell<Result<Tables>>,
}

#[derive(Default)]
struct Tables {
    bytes: HashMap<u32, Vec<u8>>,
    /// By each text that the tokens may be shown as.
    shown: HashMap<String, Vec<u32>>,
}

impl<'a> Spellings<'a> {
    pub fn of(checkpoint: &'a Checkpoint) -> Self {
        Self { checkpoint, tables: OnceCell::new() }
    }

    pub fn bytes_of(&self, id: u32) -> Result<Option<&[u8]>> {
        Ok(self.tables()?.bytes.get(&id).map(Vec::as_slice))
    }

    pub fn shown_as(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tables()?.shown.get(text).cloned().unwrap_or_default())
    }

    fn tables(&self) -> Result<&Tables> {
        self.tables.get_or_init(|| Tables::read(self.checkpoint)).as_ref().map_err(Error::clone)
    }
}

impl Tables {
    fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let tokens = tokens_of(checkpoint)?;
        let starting = |mark: char| tokens.iter().filter(|token| token.text.starts_with(mark)).count();
        let is_byte_level = starting(BYTE_SPACE) > starting(PIECE_SPACE);
        let byte_of: HashMap<char, u8> = (0..=u8::MAX).map(|byte| (byte_as_char(byte), byte)).collect();
        // No text is encoded as `<0x41>` if `A` is a token too, so no model generates it.
        let letters =
            tokens.iter().filter(|token| token.text.len() == 1).map(|token| token.text.as_bytes()[0]);
        let unused: HashSet<String> = letters.chain([b' ']).map(|byte| format!("<0x{byte:02X}>")).collect();
        let mut tables = Self::default();
        for token in tokens.iter().filter(|token| !unused.contains(&token.text)) {
            let bytes = match (token.is_added, is_byte_level) {
                (true, _) => None,
                (false, true) => token.text.chars().map(|c| byte_of.get(&c).copied()).collect(),
                (false, false) => Some(piece_bytes(&token.text)),
            };
            tables.add(token.id, bytes.unwrap_or_else(|| token.text.clone().into_bytes()), is_byte_level);
        }
        Ok(tables)
    }

    fn add(&mut self, id: u32, bytes: Vec<u8>, is_byte_level: bool) {
        let mut texts = vec![String::from_utf8_lossy(&bytes).into_owned()];
        if str::from_utf8(&bytes).is_err() {
            // A part of a character: as Latin-1 in SGLang, and as nothing in vLLM.
            texts.extend([bytes.iter().copied().map(char::from).collect(), String::new()]);
        } else if !is_byte_level && let Some(bare) = texts[0].strip_prefix(' ') {
            texts.push(bare.to_owned());
        }
        for text in texts {
            self.shown.entry(text).or_default().push(id);
        }
        self.bytes.insert(id, bytes);
    }
}

/// ` the` of `▁the`, and a line feed of `<0x0A>`.
fn piece_bytes(piece: &str) -> Vec<u8> {
    let digits = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
        Some(byte) => vec![byte],
        None => piece.replace(PIECE_SPACE, " ").into_bytes(),
    }
}
