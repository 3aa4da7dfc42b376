//! Records of JSON: one to a line, pretty-printed one after another, or the items of an array.
//!
//! A record is read straight into its text. A tree of values would take 30 times its size.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, BufRead, Read};

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::passage::{
    BYTE_ORDER_MARK, LISTS, LONGEST_RECORD, PARTS, Passage, TEXT, no_text_among, require_room, text_fields,
};
use crate::error::{AddContext, Error, Result, ensure};

/// So many of a record's fields are kept for a message.
const MOST_FIELDS_NAMED: usize = 100;

pub struct Records<R> {
    file: Lines<R>,
    /// How many arrays are open around the next record.
    depth: usize,
}

/// A file that knows which line it has come to.
struct Lines<R> {
    file: R,
    line: usize,
}

impl<R: Read> Read for Lines<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(out)?;
        self.line += out[..count].iter().filter(|&&byte| byte == b'\n').count();
        Ok(count)
    }
}

impl<R: BufRead> Records<R> {
    pub fn new(file: R) -> Self {
        Self { file: Lines { file, line: 1 }, depth: 0 }
    }

    /// Steps over what lies between records, and gives the first byte of the next.
    fn start_of_record(&mut self) -> Result<Option<u8>> {
        while let Some(&byte) = self.file.file.fill_buf()?.first() {
            match byte {
                b'[' => self.depth += 1,
                b']' if self.depth > 0 => self.depth -= 1,
                // Files that were joined keep their byte-order marks.
                _ if byte == b',' || byte.is_ascii_whitespace() || BYTE_ORDER_MARK.contains(&byte) => {}
                _ => return Ok(Some(byte)),
            }
            self.file.read_exact(&mut [0])?;
        }
        ensure!(self.depth == 0, "it ends within an array, so it is cut short"; "copy or download it again");
        Ok(None)
    }

    fn record(&mut self, first: u8) -> Result<Passage> {
        // An array of numbers is one record. Its bracket has been passed already.
        if first.is_ascii_digit() && self.depth > 0 {
            self.depth -= 1;
            return self.parse(b"[").map(Passage::Ids);
        }
        let Content { text, ids, fields } = self.parse(b"")?;
        if let Some(ids) = ids {
            return Ok(Passage::Ids(ids));
        }
        let way_out = "give each record a `text`, `messages` or `input_ids`";
        let text = text.ok_or_else(|| no_text_among(&fields).hint(way_out))?;
        Ok(Passage::Text(text + "\n\n"))
    }

    /// One value, which starts with `passed` and goes on in the file.
    fn parse<T: for<'de> Deserialize<'de>>(&mut self, passed: &[u8]) -> Result<T> {
        let mut bytes = passed.chain(&mut self.file).take(LONGEST_RECORD);
        let value = T::deserialize(&mut serde_json::Deserializer::from_reader(&mut bytes));
        require_room(bytes.limit())?;
        value.map_err(|error| {
            // serde's own position counts from the start of the record.
            let message = error.to_string();
            let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
            Error::new(format!("not a valid JSON record: {cause}"))
        })
    }
}

impl<R: BufRead> Iterator for Records<R> {
    type Item = Result<Passage>;

    fn next(&mut self) -> Option<Self::Item> {
        let first = self.start_of_record().transpose()?;
        let line = self.file.line;
        Some(first.and_then(|first| self.record(first).with_context(|| format!("line {line}"))))
    }
}

/// What a JSON value holds to calibrate on.
#[derive(Default)]
struct Content {
    text: Option<String>,
    ids: Option<Vec<u32>>,
    /// An object's keys, for messages.
    fields: Vec<String>,
}

/// An item of `attention_mask`, which is off on padding.
#[derive(Deserialize)]
#[serde(untagged)]
enum Attended {
    Number(f32),
    Flag(bool),
}

impl Content {
    fn add_line(&mut self, line: Option<String>) {
        match (&mut self.text, line) {
            (Some(text), Some(line)) => text.extend(["\n", &line]),
            (None, line) => self.text = line,
            (_, None) => {}
        }
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

/// Visits of values that hold no text.
macro_rules! textless {
    ($($visit:ident($($kind:ty)?)),*) => {
        $(fn $visit<E>(self $(, _: $kind)?) -> Result<Self, E> {
            Ok(self)
        })*
    };
}

impl<'de> Visitor<'de> for Content {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a record")
    }

    textless!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self { text: Some(text.into()), ..self })
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Self>()? {
            self.add_line(item.text);
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        let known = || LISTS.into_iter().chain(PARTS);
        let mut texts = BTreeMap::new();
        let mut mask: Option<Vec<Attended>> = None;
        while let Some(key) = entries.next_key::<String>()? {
            match key.as_str() {
                "input_ids" => self.ids = entries.next_value()?,
                "attention_mask" => mask = entries.next_value()?,
                _ if key == TEXT || known().any(|name| name == key) => {
                    texts.extend(entries.next_value::<Self>()?.text.map(|text| (key.clone(), text)));
                }
                _ => drop(entries.next_value::<IgnoredAny>()?),
            }
            if self.fields.len() < MOST_FIELDS_NAMED {
                self.fields.push(key);
            }
        }
        if let (Some(ids), Some(mask)) = (&mut self.ids, mask) {
            let mut mask = mask.into_iter();
            ids.retain(|_| !matches!(mask.next(), Some(Attended::Flag(false) | Attended::Number(0.0))));
        }
        for field in text_fields(known(), |field| texts.contains_key(field)) {
            self.add_line(texts.remove(field));
        }
        Ok(self)
    }
}
