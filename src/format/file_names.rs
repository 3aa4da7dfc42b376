//! Sets of file names, written as patterns.

use std::sync::OnceLock;

use regex::bytes::Regex;

/// A regular expression for whole names, in which white space is only layout.
pub struct Names {
    pattern: &'static str,
    compiled: OnceLock<Regex>,
}

impl Names {
    pub const fn new(pattern: &'static str) -> Self {
        Self { pattern, compiled: OnceLock::new() }
    }

    pub fn is_match(&self, name: &str) -> bool {
        // Without Unicode classes it compiles many times faster, and every command pays for that.
        let compile = || Regex::new(&format!("(?xs-u)^(?:{})$", self.pattern)).expect("a valid pattern");
        self.compiled.get_or_init(compile).is_match(name.as_bytes())
    }
}
