//! The one error type: what went wrong, where, and the way out.

use std::fmt::{self, Display};

use serde::Serialize;

/// The result of anything in zoo that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. It displays as its context and cause, outermost first.
#[derive(Clone, Debug, Serialize)]
pub struct Error {
    message: String,
    hint: Option<String>,
    #[serde(skip)]
    damaged: bool,
}

impl Error {
    pub(crate) fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), hint: None, damaged: false }
    }

    /// The data itself is bad, which is a finding for `verify` and a failure for the rest.
    pub(crate) fn damaged(message: impl Display) -> Self {
        Self { damaged: true, ..Self::new(message) }
    }

    /// Marks an existing error as [`Error::damaged`].
    pub(crate) fn into_damaged(self) -> Self {
        Self { damaged: true, ..self }
    }

    /// Adds the way out. The first one given stays, being nearest to the cause.
    pub(crate) fn hint(mut self, hint: impl Display) -> Self {
        self.hint.get_or_insert_with(|| hint.to_string());
        self
    }

    /// Names the file, tensor or step in which this happened.
    pub(crate) fn context(self, subject: impl Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// What the user can do about it, where that is known.
    pub fn way_out(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    /// Whether the checkpoint is at fault, rather than the request or the machine.
    pub fn is_damage(&self) -> bool {
        self.damaged
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::new(error)
    }
}

/// Names the subject of a failed step. On an `Option`, the text is the whole message.
pub(crate) trait AddContext<T>: Sized {
    fn with_context<S: Display>(self, subject: impl FnOnce() -> S) -> Result<T>;

    fn context(self, subject: impl Display) -> Result<T> {
        self.with_context(|| subject)
    }
}

impl<T, E: Into<Error>> AddContext<T> for Result<T, E> {
    fn with_context<S: Display>(self, subject: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|error| error.into().context(subject()))
    }
}

impl<T> AddContext<T> for Option<T> {
    fn with_context<S: Display>(self, subject: impl FnOnce() -> S) -> Result<T> {
        self.ok_or_else(|| Error::new(subject()))
    }
}

/// Returns an error: `bail!("cause {x}")` or `bail!("cause {x}"; "the way out")`.
macro_rules! bail {
    ($($cause:expr),+ $(,)? $(; $($hint:expr),+ $(,)?)?) => {
        return Err($crate::error::Error::new(format!($($cause),+))$(.hint(format!($($hint),+)))?)
    };
}

/// Returns an error, written as for `bail!`, unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($rest:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::error::bail!($($rest)+);
        }
    };
}

pub(crate) use {bail, ensure};

/// A few of many names, for a message: `a, b, c and 12 more`.
pub(crate) fn some_of<S: Display>(names: impl IntoIterator<Item = S>) -> String {
    first_of(4, names)
}

/// As [`some_of`], where the user is owed every name unless there are a great many.
pub(crate) fn many_of<S: Display>(names: impl IntoIterator<Item = S>) -> String {
    first_of(32, names)
}

pub(crate) fn first_of<S: Display>(most: usize, names: impl IntoIterator<Item = S>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<String> = names.by_ref().take(most).map(|name| name.to_string()).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// A number with its noun, for a message: `1 tensor`, `2 tensors`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
