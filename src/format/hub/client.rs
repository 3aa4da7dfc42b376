//! Requests to the Hub: the token, redirects, retries, and plain words for what went wrong.

use std::fmt::Display;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ureq::http::{Method, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::cache::{home, variable};
use super::{Event, Id, report};
use crate::engine::check_stop;
use crate::error::{Context, Error, Result, ensure};

/// Tries in a row that bring nothing. The waits between them double.
const TRIES: u32 = 8;
const FIRST_WAIT: Duration = Duration::from_millis(125);
/// The Hub counts requests over five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(310);
const MOST_REDIRECTS: usize = 10;
const LONGEST_ANSWER: u64 = 64 << 20;

pub(super) enum Failure {
    /// Trying again may help, perhaps only after the time that the server named.
    Passing(Error, Option<Duration>),
    /// No connection could be made.
    Unreachable(Error),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let (Failure::Passing(error, _) | Failure::Unreachable(error) | Failure::Final(error)) = failure;
        error
    }
}

pub(super) fn passing(cause: impl Display) -> Failure {
    Failure::Passing(Error::new(cause).hint("check the connection and run the same command again"), None)
}

fn broken(error: io::Error) -> Failure {
    passing(format!("the connection broke off ({error})"))
}

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    pub id: Id,
}

/// The address of a file, and where that last led. Going there directly spares the rate limit.
pub(super) struct Link {
    url: String,
    redirected: Mutex<Option<String>>,
}

impl Client {
    pub fn new(id: &Id) -> Result<Self> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        ensure!(
            origin(&endpoint).is_some(),
            "HF_ENDPOINT is not an address that starts with https:// or http://"
        );
        let saved = || {
            std::fs::read_to_string(
                variable("HF_TOKEN_PATH").map_or_else(|| home().join("token"), Into::into),
            )
        };
        let token =
            variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(|| saved().ok());
        let token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
        ensure!(
            token.iter().flat_map(|token| token.bytes()).all(|byte| byte.is_ascii_graphic()),
            "the Hub token holds characters that no token has"; "set HF_TOKEN again"
        );

        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u16>().ok());
        let patience = Some(Duration::from_secs(seconds.unwrap_or(20).max(1).into()));
        #[allow(deprecated, reason = "the other provider, aws-lc, takes minutes to build")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("zoo/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(32)
            .max_idle_connections_per_host(32)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_per_read(patience)
            .timeout_per_write(patience);
        let endpoint = endpoint.trim_end_matches('/').into();
        Ok(Self { agent: config.build().new_agent(), endpoint, token, id: id.clone() })
    }

    pub fn api(&self, route: &str, revision: &str) -> String {
        format!("{}/api/models/{}/{route}/{}", self.endpoint, self.id.repository, escaped(revision))
    }

    pub fn link(&self, commit: &str, path: &str) -> Link {
        let path = path.split('/').map(escaped).collect::<Vec<_>>().join("/");
        let url = format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.id.repository);
        Link { url, redirected: Mutex::default() }
    }

    /// A JSON answer, and the address of its next page.
    pub fn json<T: serde::de::DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>), Failure> {
        let (mut response, _) = self.send(Method::GET, url, None)?;
        let next = header(&response, "link").and_then(|links| {
            let (target, _) = links.split(',').find(|link| link.contains("\"next\""))?.split_once('>')?;
            joined(url, target.trim().strip_prefix('<')?)
        });
        let mut text = Vec::new();
        response.body_mut().as_reader().take(LONGEST_ANSWER).read_to_end(&mut text).map_err(broken)?;
        let unexpected = |error| passing(self.scrubbed(format!("the answer is not the Hub's ({error})")));
        Ok((serde_json::from_slice(&text).map_err(unexpected)?, next))
    }

    /// The size of a file, and the hash that the server names it by.
    pub fn describe(&self, link: &Link) -> Result<(u64, String), Failure> {
        let (response, _) = self.send(Method::HEAD, &link.url, None)?;
        let either = |linked, plain| header(&response, linked).or_else(|| header(&response, plain));
        let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        let hash =
            either("x-linked-etag", "etag").unwrap_or_default().trim_start_matches("W/").trim_matches('"');
        Ok((size.context("the server does not say how large a file is")?, hash.into()))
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
        let mut buffer = vec![0; (range.end - range.start).min(256 << 10) as usize];
        while !range.is_empty() {
            let from = range.start;
            retrying(TRIES, || {
                let mut body = self.open(link, size, range.clone(), most_skipped)?;
                loop {
                    check_stop()?;
                    let wanted = buffer.len().min((range.end - range.start) as usize);
                    match body.read(&mut buffer[..wanted]) {
                        Ok(read @ 1..) => {
                            sink(&buffer[..read])?;
                            range.start += read as u64;
                        }
                        _ if range.start > from => return Ok(()),
                        Ok(_) => return Err(broken(io::ErrorKind::UnexpectedEof.into())),
                        Err(error) => return Err(broken(error)),
                    }
                }
            })?;
        }
        Ok(())
    }

    fn open(
        &self,
        link: &Link,
        size: u64,
        range: Range<u64>,
        most_skipped: u64,
    ) -> Result<impl Read + use<>, Failure> {
        let redirected = || link.redirected.lock().unwrap_or_else(PoisonError::into_inner);
        let asked = (range != (0..size)).then_some(&range);
        // A signed address expires, and then the Hub gives another.
        let known = redirected().clone().and_then(|url| self.send(Method::GET, &url, asked).ok());
        let (response, url) = known.map_or_else(|| self.send(Method::GET, &link.url, asked), Ok)?;
        *redirected() = (url != link.url).then_some(url);

        let (start, total) = match response.status().as_u16() {
            206 => content_range(&response)
                .ok_or_else(|| passing("the server sent part of the file, not saying which"))?,
            _ => (0, response.body().content_length()),
        };
        if let Some(total) = total.filter(|&total| total != size) {
            return Err(passing(format!("the server has {total} bytes where the repository lists {size}")));
        }
        let skipped =
            range.start.checked_sub(start).ok_or_else(|| passing("the server sent the wrong range"))?;
        if skipped > most_skipped {
            let error = Error::new("the server ignores requests for a range of a file");
            return Err(Failure::Passing(
                error.hint("download the model instead: run without --stream"),
                None,
            ));
        }
        let mut body = response.into_body().into_reader();
        match io::copy(&mut body.by_ref().take(skipped), &mut io::sink()).map_err(broken)? == skipped {
            true => Ok(body),
            false => Err(broken(io::ErrorKind::UnexpectedEof.into())),
        }
    }

    /// A successful answer, and the address that gave it. Only the Hub's own host sees the token.
    fn send(
        &self,
        method: Method,
        url: &str,
        range: Option<&Range<u64>>,
    ) -> Result<(Response<Body>, String), Failure> {
        let mut url = url.to_owned();
        for _ in 0..MOST_REDIRECTS {
            let at_hub = origin(&url) == origin(&self.endpoint);
            let request = if method == Method::HEAD { self.agent.head(&url) } else { self.agent.get(&url) };
            let mut request = request.header("Accept-Encoding", "identity");
            if let Some(token) = self.token.as_ref().filter(|_| at_hub) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("Range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            let response = request.call().map_err(|error| self.no_answer(&url, error))?;
            let described = method == Method::HEAD && header(&response, "x-linked-size").is_some();
            if described || matches!(response.status().as_u16(), 200 | 206) {
                return Ok((response, url));
            }
            let Some(target) = header(&response, "location").filter(|_| response.status().is_redirection())
            else {
                return Err(self.refusal(&response, at_hub));
            };
            url =
                joined(&url, target).context("the server redirects to an unusable or unencrypted address")?;
        }
        Err(Error::new("the server redirects without end").into())
    }

    fn no_answer(&self, url: &str, error: ureq::Error) -> Failure {
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, Interrupted, UnexpectedEof};
        let (_, host, port) = origin(url).unwrap_or_default();
        let cause = self.scrubbed(format!("cannot reach {host}:{port} ({error})"));
        match error {
            ureq::Error::Io(error)
                if matches!(
                    error.kind(),
                    BrokenPipe | ConnectionAborted | ConnectionReset | Interrupted | UnexpectedEof
                ) =>
            {
                broken(error)
            }
            ureq::Error::Protocol(_) => passing(cause),
            _ => Failure::Unreachable(Error::new(cause).hint("check the network, HF_ENDPOINT and any proxy")),
        }
    }

    fn refusal(&self, response: &Response<Body>, at_hub: bool) -> Failure {
        let (status, Id { repository, revision }) = (response.status(), &self.id);
        let refuse = |cause: String, way_out: &str| Failure::Final(Error::new(cause).hint(way_out));
        let log_in = match self.token {
            Some(_) => "check that your token is valid and may read it",
            None => "set HF_TOKEN to a token that may read it",
        };
        let gated = header(response, "x-error-message").is_some_and(|message| message.contains("gated"));
        match (status.as_u16(), header(response, "x-error-code").unwrap_or_default()) {
            (429, _) => Failure::Passing(
                Error::new("the Hub's rate limit was reached (HTTP 429, too many requests)").hint(
                    "wait a few minutes and run the same command again; with HF_TOKEN the limit is higher",
                ),
                time_named(response),
            ),
            (408 | 500.., _) => Failure::Passing(
                Error::new(format!("the server failed (HTTP {status})")).hint("try again later"),
                time_named(response),
            ),
            _ if !at_hub => passing(format!("the Hub's file server answered HTTP {status}")),
            (_, code) if code == "GatedRepo" || gated => refuse(
                "the repository is gated".into(),
                &format!("ask for access to {repository} on its page, and {log_in}"),
            ),
            (_, "RevisionNotFound") => {
                refuse(format!("the revision {revision} was not found"), "give a branch, a tag or a commit")
            }
            (_, "EntryNotFound") => {
                refuse("the file was not found on the Hub".into(), "try another revision")
            }
            (401 | 404, _) => refuse(
                format!("it does not exist as a folder, and was not found on the Hub (HTTP {status})"),
                &format!("check the spelling; if the repository is private or gated, {log_in}"),
            ),
            (403, _) => {
                refuse(format!("access is denied (HTTP {status}); it may be gated or private"), log_in)
            }
            _ => refuse(format!("the Hub answered HTTP {status}"), "check HF_ENDPOINT"),
        }
    }

    /// For text that quotes the server or an address.
    fn scrubbed(&self, text: String) -> String {
        self.token.iter().fold(text, |text, token| text.replace(token, "***"))
    }
}

/// For questions to the Hub's API. Where nothing answers at all, the user soon hears of it.
pub(super) fn asking<T>(attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    retrying(2, attempt)
}

fn retrying<T>(tries_to_connect: u32, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    let (mut tried, mut waited) = (0, Duration::ZERO);
    loop {
        let result = attempt();
        tried += 1;
        let (error, named) = match &result {
            Err(Failure::Passing(error, named)) if tried < TRIES => (error, *named),
            Err(Failure::Unreachable(error)) if tried < tries_to_connect => (error, None),
            _ => return result,
        };
        let wait = named.unwrap_or_default().max(FIRST_WAIT * (1 << (tried - 1)));
        waited += wait;
        if waited > LONGEST_WAIT {
            return result;
        }
        if wait.as_secs() >= 2 {
            report(Event::Note(format!("{error}; trying again in {} s", wait.as_secs())));
        }
        let until = Instant::now() + wait;
        while Instant::now() < until {
            check_stop()?;
            std::thread::sleep(Duration::from_millis(25));
        }
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// How long the server asks to be left alone.
fn time_named(response: &Response<Body>) -> Option<Duration> {
    let reset =
        || header(response, "ratelimit")?.split(';').find_map(|field| field.trim().strip_prefix("t="));
    let seconds: u32 = header(response, "retry-after").or_else(reset)?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds.into()))
}

/// The first byte that was sent, and the size of the whole.
fn content_range(response: &Response<Body>) -> Option<(u64, Option<u64>)> {
    let (sent, total) = header(response, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    Some((sent.split_once('-')?.0.parse().ok()?, total.parse().ok()))
}

/// Whether an address is encrypted, its host, and its port.
fn origin(url: &str) -> Option<(bool, String, u16)> {
    let uri: Uri = url.parse().ok()?;
    let secure = ["http", "https"].iter().position(|scheme| uri.scheme_str() == Some(scheme))? == 1;
    Some((secure, uri.host()?.to_lowercase(), uri.port_u16().unwrap_or(if secure { 443 } else { 80 })))
}

/// Where `target` leads from `base`, unless that gives up encryption.
fn joined(base: &str, target: &str) -> Option<String> {
    let uri: Uri = base.parse().ok()?;
    let (scheme, authority) = (uri.scheme_str()?, uri.authority()?);
    let url = match target {
        _ if origin(target).is_some() => target.into(),
        _ if target.starts_with("//") => format!("{scheme}:{target}"),
        _ if target.starts_with('/') => format!("{scheme}://{authority}{target}"),
        _ => format!("{scheme}://{authority}{}/{target}", uri.path().rsplit_once('/')?.0),
    };
    (origin(&url)?.0 >= origin(base)?.0).then_some(url)
}

fn escaped(word: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    word.bytes().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_resolve_and_stay_encrypted() {
        let from = |target| joined("https://hub.example/a/b?c", target);
        assert_eq!(from("/d?e=f").unwrap(), "https://hub.example/d?e=f");
        assert_eq!(from("d").unwrap(), "https://hub.example/a/d");
        assert_eq!(from("//files.example/d").unwrap(), "https://files.example/d");
        assert_eq!(from("http://hub.example/d"), None);
        assert_eq!(origin("https://HUB.example:443/x"), origin("https://hub.example"));
        assert_ne!(origin("https://hub.example@files.example/"), origin("https://hub.example"));
    }
}
