//! zoo's own requests to the Hub. Redirects are followed here, so that only the Hub sees the token.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use reqwest::Method;
use reqwest::redirect::Policy;
use serde::de::DeserializeOwned;
use url::Url;

use super::answer::{self, Answer, Sent, header};
use super::environment;
use super::http::{self, MOST_REDIRECTS, Runtime, root_cause};
use super::retry::{self, Failure};
use crate::error::{AddContext, Error, Result};
use crate::hub::Id;
use crate::option::STREAM;

const LONGEST_ANSWER: usize = 64 << 20;

pub struct Client {
    http: reqwest::Client,
    pub runtime: Runtime,
    pub endpoint: Url,
    pub token: Option<String>,
    pub id: Id,
}

/// The address of a file, and where that last led. Going there directly spares the rate limit.
pub struct Link {
    url: Url,
    redirected: Mutex<Option<Url>>,
}

/// A JSON answer.
pub struct Page<T> {
    pub content: T,
    /// The address of the page that follows.
    pub next: Option<Url>,
}

/// What a server says of a file without sending it.
pub struct Description {
    pub size: u64,
    /// Empty if it names none.
    pub hash: String,
    /// The commit, if the file is stored in Xet.
    pub xet_commit: Option<String>,
}

impl Client {
    pub fn new(id: &Id) -> Result<Self> {
        Ok(Self {
            endpoint: environment::endpoint()?,
            token: environment::token()?,
            http: http::client(Policy::none())?,
            runtime: Runtime::start()?,
            id: id.clone(),
        })
    }

    /// `ENDPOINT/before/org/name/after`, with each step escaped.
    fn address(&self, before: &[&str], after: &[&str]) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut steps) = url.path_segments_mut() {
            steps.pop_if_empty().extend(before).extend(self.id.repository.split('/')).extend(after);
        }
        url
    }

    pub fn api(&self, route: &[&str]) -> Url {
        self.address(&["api", "models"], route)
    }

    pub fn link(&self, commit: &str, path: &str) -> Link {
        let steps: Vec<&str> = ["resolve", commit].into_iter().chain(path.split('/')).collect();
        Link { url: self.address(&[], &steps), redirected: Mutex::default() }
    }

    pub fn json<T: DeserializeOwned>(&self, url: &Url) -> Result<Page<T>, Failure> {
        retry::asking(|| {
            let mut answer = self.send(Method::GET, url, None)?;
            let next = answer::next_page(&answer).map(|target| http::joined(url, target)).transpose()?;
            let mut text = Vec::new();
            while text.len() < LONGEST_ANSWER
                && let Some(chunk) = self.runtime.wait(answer.chunk())?.map_err(broken)?
            {
                text.extend_from_slice(&chunk);
            }
            let content = serde_json::from_slice(&text).map_err(|error| {
                Failure::passing(self.scrubbed(format!("the answer is not the Hub's ({error})")))
            })?;
            Ok(Page { content, next })
        })
    }

    pub fn describe(&self, link: &Link) -> Result<Description, Failure> {
        let answer = retry::asking(|| self.send(Method::HEAD, &link.url, None))?;
        let either = |linked, plain| header(&answer, linked).or_else(|| header(&answer, plain));
        let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        let tag = either("x-linked-etag", "etag").unwrap_or_default();
        Ok(Description {
            size: size.context("the server does not say how large a file is")?,
            hash: tag.trim_start_matches("W/").trim_matches('"').into(),
            xet_commit: header(&answer, "x-xet-hash").and(header(&answer, "x-repo-commit")).map(Into::into),
        })
    }

    /// Hands `sink` a range of a file of `size` bytes, in order, going on where a connection broke.
    /// From a server that ignores ranges, up to `most_skipped` bytes are read and thrown away.
    pub fn read(
        &self,
        link: &Link,
        size: u64,
        mut range: Range<u64>,
        most_skipped: u64,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        while !range.is_empty() {
            let from = range.start;
            retry::reading(|| {
                let (mut answer, mut to_skip) = self.open(link, size, range.clone(), most_skipped)?;
                while !range.is_empty() {
                    let chunk = match self.runtime.wait(answer.chunk())? {
                        Ok(Some(chunk)) => chunk,
                        // A try that brought anything has succeeded, however it ends.
                        _ if range.start > from => break,
                        Ok(None) => return Err(Failure::broken("unexpected end of file")),
                        Err(error) => return Err(broken(error)),
                    };
                    let skipped = to_skip.min(chunk.len() as u64);
                    let wanted = (chunk.len() as u64 - skipped).min(range.end - range.start);
                    sink(&chunk[skipped as usize..][..wanted as usize])?;
                    to_skip -= skipped;
                    range.start += wanted;
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// An answer that holds `range`, and how many of its bytes come before that.
    fn open(
        &self,
        link: &Link,
        size: u64,
        range: Range<u64>,
        most_skipped: u64,
    ) -> Result<(Answer, u64), Failure> {
        let answer = self.follow(link, (range != (0..size)).then_some(&range))?;
        let sent = Sent::by(&answer)
            .ok_or_else(|| Failure::passing("the server sent part of the file, not saying which"))?;
        if let Some(other) = sent.file_size.filter(|&other| other != size) {
            return Err(Failure::passing(format!(
                "the server has {other} bytes where the repository lists {size}"
            )));
        }
        let skipped = range
            .start
            .checked_sub(sent.start)
            .ok_or_else(|| Failure::passing("the server sent the wrong range"))?;
        if skipped > most_skipped {
            let error = Error::new("the server ignores requests for a range of a file")
                .hint(format!("download the model instead: run without {STREAM}"));
            return Err(Failure::Passing(error, None));
        }
        Ok((answer, skipped))
    }

    /// Asks where the link last led, and else the Hub: a signed address expires.
    fn follow(&self, link: &Link, range: Option<&Range<u64>>) -> Result<Answer, Failure> {
        let redirected = || link.redirected.lock().unwrap_or_else(PoisonError::into_inner);
        let known = redirected().clone();
        let direct = known.and_then(|url| self.send(Method::GET, &url, range).ok());
        let answer = direct.map_or_else(|| self.send(Method::GET, &link.url, range), Ok)?;
        *redirected() = Some(answer.url().clone()).filter(|url| *url != link.url);
        Ok(answer)
    }

    /// The successful answer at the end of any redirects.
    fn send(&self, method: Method, url: &Url, range: Option<&Range<u64>>) -> Result<Answer, Failure> {
        let mut url = url.clone();
        for _ in 0..MOST_REDIRECTS {
            let at_hub = url.origin() == self.endpoint.origin();
            let mut request = self.http.request(method.clone(), url.clone());
            // A user and a password in the address take the token's place, as in Python.
            if let Some(token) = self.token.as_ref().filter(|_| at_hub && url.username().is_empty()) {
                request = request.bearer_auth(token);
            }
            if let Some(range) = range {
                request = request.header("Range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            let answer = self.runtime.wait(async { request.send().await })?;
            let answer = answer.map_err(|error| self.no_answer(&url, error))?;
            let described = method == Method::HEAD && header(&answer, "x-linked-size").is_some();
            if described || matches!(answer.status().as_u16(), 200 | 206) {
                return Ok(answer);
            }
            let Some(target) = header(&answer, "location").filter(|_| answer.status().is_redirection())
            else {
                return Err(self.failure(&answer, at_hub));
            };
            url = http::joined(&url, target)?;
        }
        Err(Error::new("the server redirects without end").into())
    }

    fn failure(&self, answer: &Answer, at_hub: bool) -> Failure {
        answer::outage(answer).unwrap_or_else(|| match at_hub {
            true => answer::refusal(answer, &self.id, self.token.is_some()).into(),
            false => Failure::passing(format!("the Hub's file server answered HTTP {}", answer.status())),
        })
    }

    fn no_answer(&self, url: &Url, error: reqwest::Error) -> Failure {
        if !error.is_connect() && !error.is_timeout() {
            return broken(error);
        }
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default().unwrap_or_default();
        let cause = self.scrubbed(format!("cannot reach {host}:{port} ({})", root_cause(&error)));
        Failure::Unreachable(Error::new(cause).hint("check the network, HF_ENDPOINT and any proxy"))
    }

    /// For text that quotes the server or an address.
    pub fn scrubbed(&self, text: String) -> String {
        self.token.iter().fold(text, |text, token| text.replace(token, "***"))
    }
}

fn broken(error: reqwest::Error) -> Failure {
    Failure::broken(root_cause(&error.without_url()))
}
