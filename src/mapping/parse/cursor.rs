//! A position in a file's text. Names, shapes and expressions each have tokens of their own, so
//! there is no separate lexer.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::mapping::span::{Span, Text};

/// Bounds the recursion of the parser, and of all that walks its result.
const MAX_DEPTH: usize = 64;

pub struct Cursor {
    text: Arc<Text>,
    pub at: usize,
    depth: usize,
    /// Line ends mean nothing inside brackets.
    brackets: usize,
}

pub fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

impl Cursor {
    pub fn new(text: Arc<Text>) -> Self {
        Self { text, at: 0, depth: 0, brackets: 0 }
    }

    pub fn rest(&self) -> &str {
        &self.text.content[self.at..]
    }

    pub fn since(&self, start: usize) -> Span {
        Span { text: self.text.clone(), range: start..self.at }
    }

    /// Takes characters from right here.
    pub fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> Span {
        let start = self.at;
        self.at += self.rest().find(|c| !wanted(c)).unwrap_or(self.rest().len());
        self.since(start)
    }

    fn skip(&mut self, lines: bool) {
        loop {
            self.take_while(|c| (c.is_whitespace() || c == '\u{feff}') && (lines || c != '\n'));
            if !self.rest().starts_with('#') {
                return;
            }
            self.take_while(|c| c != '\n');
        }
    }

    /// Moves to the next token of this statement, and says where that is.
    pub fn start(&mut self) -> usize {
        self.skip(self.brackets > 0);
        self.at
    }

    pub fn skip_lines(&mut self) {
        self.skip(true);
    }

    /// Takes `token` if it stands right here.
    pub fn eat_here(&mut self, token: &str) -> bool {
        let whole =
            |after: &str| !(token.ends_with(is_word) && after.starts_with(|c| is_word(c) || c == '.'));
        let found = self.rest().strip_prefix(token).is_some_and(whole);
        self.at += if found { token.len() } else { 0 };
        found
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let before = self.at;
        self.start();
        let found = self.eat_here(token);
        if !found {
            self.at = before;
        }
        found
    }

    /// Takes a token that joins two things, with any line ends around it.
    pub fn eat_joint(&mut self, token: &str) -> bool {
        let before = self.at;
        self.skip_lines();
        let found = self.eat_here(token);
        if found {
            self.skip_lines();
        } else {
            self.at = before;
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    pub fn expected(&mut self, what: &str) -> Error {
        let start = self.start();
        if self.take_while(is_word).range.is_empty() {
            self.at += self.rest().chars().next().filter(|c| *c != '\n').map_or(0, char::len_utf8);
        }
        self.since(start).error(format!("expected {what}"))
    }

    pub fn word(&mut self, what: &str) -> Result<Span> {
        self.start();
        let word = self.take_while(is_word);
        if word.range.is_empty() { Err(self.expected(what)) } else { Ok(word) }
    }

    /// A word out of a table.
    pub fn one_of<T: Copy>(&mut self, table: &[(&str, T)]) -> Result<T> {
        let found = table.iter().find(|(word, _)| self.eat(word));
        found.map(|entry| entry.1).ok_or_else(|| {
            let words: Vec<String> = table.iter().map(|(word, _)| format!("`{word}`")).collect();
            self.expected(&format!("one of {}", words.join(", ")))
        })
    }

    /// One or more of something, with commas between them.
    pub fn commas<T>(&mut self, mut parse: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut all = vec![parse(self)?];
        while self.eat(",") {
            self.skip_lines();
            all.push(parse(self)?);
        }
        Ok(all)
    }

    /// Goes one level deeper until the enclosing [`Cursor::nested`] ends.
    pub fn deepen(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            let message = format!("this nests deeper than the limit of {MAX_DEPTH}");
            return Err(self.since(self.at).error(message));
        }
        Ok(())
    }

    pub fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let depth = self.depth;
        self.deepen()?;
        let parsed = parse(self);
        self.depth = depth;
        parsed
    }

    /// What follows an opening bracket, up to and with `close`.
    pub fn until<T>(&mut self, close: &str, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.brackets += 1;
        let parsed = self.nested(parse)?;
        self.expect(close)?;
        self.brackets -= 1;
        Ok(parsed)
    }

    pub fn end_line(&mut self) -> Result<()> {
        self.start();
        let ends = self.rest().is_empty() || self.rest().starts_with(['\n', '}']);
        if ends { Ok(()) } else { Err(self.expected("the end of the line")) }
    }
}
