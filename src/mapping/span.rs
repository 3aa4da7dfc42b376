//! Places in a mapping file, and errors that point at them.

use std::fmt::{self, Display};
use std::ops::Range;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use crate::error::Error;

/// A mapping file's content, and what messages call it.
pub struct Text {
    pub path: String,
    pub content: String,
    pub built_in: bool,
}

#[derive(Clone)]
pub struct Span {
    pub text: Arc<Text>,
    pub range: Range<usize>,
}

/// A longer line is no help on a terminal, and is slow to lay out.
const LONGEST_SHOWN_LINE: usize = 400;

impl Span {
    pub fn as_str(&self) -> &str {
        &self.text.content[self.range.clone()]
    }

    /// The message, then the file, the line and a caret.
    pub fn error(&self, message: impl Display) -> Error {
        let Text { path, content, .. } = &*self.text;
        let start = content[..self.range.start].rfind('\n').map_or(0, |at| at + 1);
        let line = content[start..].lines().next().unwrap_or_default();
        let number = content[..start].matches('\n').count() + 1;
        if line.len() > LONGEST_SHOWN_LINE || line.contains(|c: char| c.is_control() && c != '\t') {
            return Error::new(format!("{message}\n --> {path}:{number}"));
        }
        let within = |at: usize| (at - start).min(line.len());
        let caret = AnnotationKind::Primary.span(within(self.range.start)..within(self.range.end));
        let snippet = Snippet::source(line).line_start(number).path(path).annotation(caret);
        let title = Level::ERROR.no_name().primary_title(message.to_string());
        Error::new(Renderer::plain().render(&[title.element(snippet)]))
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
