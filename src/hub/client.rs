//! Requests to the Hub. Redirects are followed here, so that only the Hub's own host sees the token.

use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::de::DeserializeOwned;
use ureq::Agent;
use ureq::http::Method;
use ureq::tls::{RootCerts, TlsConfig};

use super::answer::{self, Answer, Sent, header};
use super::retry::{self, Failure};
use super::url::{Server, escaped, joined};
use super::{Id, environment};
use crate::context::check_cancelled;
use crate::error::{AddContext, Error, Result};

const MOST_REDIRECTS: usize = 10;
const LONGEST_ANSWER: u64 = 64 << 20;
const IDLE_CONNECTIONS: usize = 32;
const TIME_TO_CONNECT: Duration = Duration::from_secs(10);
const BUFFER: u64 = 256 << 10;

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    pub id: Id,
}

/// The address of a file, and where that last led. Going there directly spares the rate limit.
pub struct Link {
    url: String,
    redirected: Mutex<Option<String>>,
}

/// A JSON answer.
pub struct Page<T> {
    pub content: T,
    /// The address of the page that follows.
    pub next: Option<String>,
}

/// What a server says of a file without sending it.
pub struct Description {
    pub size: u64,
    /// Empty if it names none.
    pub hash: String,
}

fn agent() -> Agent {
    #[allow(deprecated, reason = "the other provider, aws-lc, takes minutes to build")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let timeout = Some(environment::timeout());
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("zoo/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .max_idle_connections(IDLE_CONNECTIONS)
        .max_idle_connections_per_host(IDLE_CONNECTIONS)
        .timeout_connect(Some(TIME_TO_CONNECT))
        .timeout_per_read(timeout)
        .timeout_per_write(timeout);
    config.build().new_agent()
}

impl Client {
    pub fn new(id: &Id) -> Result<Self> {
        Ok(Self {
            endpoint: environment::endpoint()?,
            token: environment::token()?,
            agent: agent(),
            id: id.clone(),
        })
    }

    pub fn api(&self, route: &str, revision: &str) -> String {
        format!("{}/api/models/{}/{route}/{}", self.endpoint, self.id.repository, escaped(revision))
    }

    pub fn link(&self, commit: &str, path: &str) -> Link {
        let path = path.split('/').map(escaped).collect::<Vec<_>>().join("/");
        let url = format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.id.repository);
        Link { url, redirected: Mutex::default() }
    }

    pub fn json<T: DeserializeOwned>(&self, url: &str) -> Result<Page<T>, Failure> {
        retry::asking(|| {
            let (answer, _) = self.send(Method::GET, url, None)?;
            let next = answer::next_page(&answer).and_then(|target| joined(url, target));
            let mut text = Vec::new();
            answer
                .into_body()
                .into_reader()
                .take(LONGEST_ANSWER)
                .read_to_end(&mut text)
                .map_err(Failure::broken)?;
            let content = serde_json::from_slice(&text).map_err(|error| {
                Failure::passing(self.scrubbed(format!("the answer is not the Hub's ({error})")))
            })?;
            Ok(Page { content, next })
        })
    }

    pub fn describe(&self, link: &Link) -> Result<Description, Failure> {
        let (answer, _) = retry::asking(|| self.send(Method::HEAD, &link.url, None))?;
        let either = |linked, plain| header(&answer, linked).or_else(|| header(&answer, plain));
        let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        let tag = either("x-linked-etag", "etag").unwrap_or_default();
        Ok(Description {
            size: size.context("the server does not say how large a file is")?,
            hash: tag.trim_start_matches("W/").trim_matches('"').into(),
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
        let mut buffer = vec![0; (range.end - range.start).min(BUFFER) as usize];
        while !range.is_empty() {
            let from = range.start;
            retry::reading(|| {
                let mut body = self.open(link, size, range.clone(), most_skipped)?;
                loop {
                    check_cancelled()?;
                    let wanted = buffer.len().min((range.end - range.start) as usize);
                    match body.read(&mut buffer[..wanted]) {
                        Ok(read @ 1..) => {
                            sink(&buffer[..read])?;
                            range.start += read as u64;
                        }
                        // A try that brought anything has succeeded, however it ends.
                        _ if range.start > from => return Ok(()),
                        Ok(_) => return Err(Failure::broken(ErrorKind::UnexpectedEof)),
                        Err(error) => return Err(Failure::broken(error)),
                    }
                }
            })?;
        }
        Ok(())
    }

    /// The bytes of a file from the start of `range` on.
    fn open(
        &self,
        link: &Link,
        size: u64,
        range: Range<u64>,
        most_skipped: u64,
    ) -> Result<impl Read + use<>, Failure> {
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
                .hint("download the model instead: run without --stream");
            return Err(Failure::Passing(error, None));
        }
        let mut body = answer.into_body().into_reader();
        if io::copy(&mut body.by_ref().take(skipped), &mut io::sink()).map_err(Failure::broken)? < skipped {
            return Err(Failure::broken(ErrorKind::UnexpectedEof));
        }
        Ok(body)
    }

    /// Asks where the link last led, and else the Hub: a signed address expires.
    fn follow(&self, link: &Link, range: Option<&Range<u64>>) -> Result<Answer, Failure> {
        let redirected = || link.redirected.lock().unwrap_or_else(PoisonError::into_inner);
        let known = redirected().clone();
        let direct = known.and_then(|url| self.send(Method::GET, &url, range).ok());
        let (answer, url) = direct.map_or_else(|| self.send(Method::GET, &link.url, range), Ok)?;
        *redirected() = (url != link.url).then_some(url);
        Ok(answer)
    }

    /// A successful answer, and the address that gave it.
    fn send(
        &self,
        method: Method,
        url: &str,
        range: Option<&Range<u64>>,
    ) -> Result<(Answer, String), Failure> {
        let mut url = url.to_owned();
        for _ in 0..MOST_REDIRECTS {
            let at_hub = Server::of(&url) == Server::of(&self.endpoint);
            let request = if method == Method::HEAD { self.agent.head(&url) } else { self.agent.get(&url) };
            let mut request = request.header("Accept-Encoding", "identity");
            if let Some(token) = self.token.as_ref().filter(|_| at_hub) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("Range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            let answer = request.call().map_err(|error| self.no_answer(&url, error))?;
            let described = method == Method::HEAD && header(&answer, "x-linked-size").is_some();
            if described || matches!(answer.status().as_u16(), 200 | 206) {
                return Ok((answer, url));
            }
            let Some(target) = header(&answer, "location").filter(|_| answer.status().is_redirection())
            else {
                return Err(self.failure(&answer, at_hub));
            };
            url =
                joined(&url, target).context("the server redirects to an unusable or unencrypted address")?;
        }
        Err(Error::new("the server redirects without end").into())
    }

    fn failure(&self, answer: &Answer, at_hub: bool) -> Failure {
        answer::outage(answer).unwrap_or_else(|| match at_hub {
            true => answer::refusal(answer, &self.id, self.token.is_some()).into(),
            false => Failure::passing(format!("the Hub's file server answered HTTP {}", answer.status())),
        })
    }

    fn no_answer(&self, url: &str, error: ureq::Error) -> Failure {
        use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, Interrupted, UnexpectedEof};
        let was_connected = [BrokenPipe, ConnectionAborted, ConnectionReset, Interrupted, UnexpectedEof];
        let cause = self.scrubbed(format!("cannot reach {} ({error})", Server::of(url).unwrap_or_default()));
        match error {
            ureq::Error::Io(error) if was_connected.contains(&error.kind()) => Failure::broken(error),
            ureq::Error::Protocol(_) => Failure::passing(cause),
            _ => Failure::Unreachable(Error::new(cause).hint("check the network, HF_ENDPOINT and any proxy")),
        }
    }

    /// For text that quotes the server or an address.
    fn scrubbed(&self, text: String) -> String {
        self.token.iter().fold(text, |text, token| text.replace(token, "***"))
    }
}
