//! What an answer's status and headers mean, in plain words where it is a refusal.

use std::time::Duration;

pub use reqwest::Response as Answer;

use super::retry::Failure;
use crate::error::Error;
use crate::hub::Id;

pub fn header<'a>(answer: &'a Answer, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

/// The target of the link to the next page.
pub fn next_page(answer: &Answer) -> Option<&str> {
    let link = header(answer, "link")?.split(',').find(|link| link.contains("\"next\""))?;
    link.split_once('>')?.0.trim().strip_prefix('<')
}

/// Which bytes of a file an answer brings.
pub struct Sent {
    pub start: u64,
    pub file_size: Option<u64>,
}

impl Sent {
    pub fn by(answer: &Answer) -> Option<Self> {
        if answer.status() != 206 {
            return Some(Self { start: 0, file_size: answer.content_length() });
        }
        let (range, size) = header(answer, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
        Some(Self { start: range.split_once('-')?.0.parse().ok()?, file_size: size.parse().ok() })
    }
}

/// The failure of a server that is overloaded or broken, be it the Hub or its file store.
pub fn outage(answer: &Answer) -> Option<Failure> {
    let error = match answer.status().as_u16() {
        429 => Error::new("the Hub's rate limit was reached (HTTP 429, too many requests)")
            .hint("wait a few minutes and run the same command again; with HF_TOKEN the limit is higher"),
        408 | 500.. => {
            Error::new(format!("the server failed (HTTP {})", answer.status())).hint("try again later")
        }
        _ => return None,
    };
    Some(Failure::Passing(error, time_named(answer)))
}

/// How long the server asks to be left alone.
fn time_named(answer: &Answer) -> Option<Duration> {
    let reset = || header(answer, "ratelimit")?.split(';').find_map(|field| field.trim().strip_prefix("t="));
    let seconds: u32 = header(answer, "retry-after").or_else(reset)?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds.into()))
}

/// Why the Hub itself refuses. The server's own words are never quoted, as they may hold the token.
pub fn refusal(answer: &Answer, Id { repository, revision }: &Id, has_token: bool) -> Error {
    let log_in = match has_token {
        true => "check that your token is valid and may read it",
        false => "set HF_TOKEN to a token that may read it",
    };
    let (status, code) = (answer.status(), header(answer, "x-error-code").unwrap_or_default());
    let says_gated = header(answer, "x-error-message").is_some_and(|message| message.contains("gated"));
    match (status.as_u16(), code) {
        _ if code == "GatedRepo" || says_gated => Error::new("the repository is gated")
            .hint(format!("ask for access to {repository} on its page, and {log_in}")),
        (_, "RevisionNotFound") => Error::new(format!("the revision {revision} was not found"))
            .hint("give a branch, a tag or a commit"),
        (_, "EntryNotFound") => Error::new("the file was not found on the Hub").hint("try another revision"),
        (401 | 404, _) => Error::new(format!("it was not found on the Hub (HTTP {status})"))
            .hint(format!("check the spelling; if the repository is private or gated, {log_in}")),
        (403, _) => {
            Error::new(format!("access is denied (HTTP {status}); it may be gated or private")).hint(log_in)
        }
        _ => Error::new(format!("the Hub answered HTTP {status}")).hint("check HF_ENDPOINT"),
    }
}
