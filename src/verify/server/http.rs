//! JSON to and from one server, and no other: no redirect is followed and no proxy is used.
//!
//! A server may repeat its key, so all of its words that reach the user go through [`Endpoint::quote`].

use std::fmt;
use std::time::Duration;

use reqwest::StatusCode;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, LOCATION};
use reqwest::redirect::Policy;
use serde_json::Value;
use url::Url;

use crate::error::{AddContext, Error, Result, bail, ensure};
use crate::hub::{Runtime, USER_AGENT, root_cause};
use crate::option::{SERVER, SERVER_TIMEOUT};

const KEY: &str = "OPENAI_API_KEY";
const TIME_TO_CONNECT: Duration = Duration::from_secs(10);
/// A reply has about 20 KB, and the ids of the longest prompt.
const LARGEST_REPLY: usize = 16 << 20;
const LONGEST_QUOTE: usize = 300;

/// It displays as its URL.
pub struct Endpoint {
    client: reqwest::Client,
    runtime: Runtime,
    /// What the routes are under, such as `http://host:8000/v1`.
    base: Url,
    key: Option<String>,
    timeout: Duration,
}

/// A reply that is not a success.
pub struct Refusal {
    pub status: u16,
    pub error: Error,
}

impl Endpoint {
    pub fn new(url: &str, timeout: Duration) -> Result<Self> {
        let base = base_of(url)?;
        let key = std::env::var_os(KEY).map(|key| key.to_string_lossy().trim().to_owned());
        let key = key.filter(|key| !key.is_empty());
        let mut headers = HeaderMap::new();
        if let Some(key) = &key {
            let value = HeaderValue::from_str(&format!("Bearer {key}")).ok();
            let mut value = value.with_context(|| format!("{KEY} has characters that HTTP cannot carry"))?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let mut client = reqwest::Client::builder()
            .user_agent(USER_AGENT)
            .default_headers(headers)
            .redirect(Policy::none())
            .no_proxy()
            .connect_timeout(TIME_TO_CONNECT)
            .timeout(timeout);
        if base.scheme() == "http" {
            // It then works on a machine that has no certificates.
            client = client.tls_certs_only([]);
        }
        let client =
            client.build().map_err(|error| Error::new(root_cause(&error))).context("cannot set up HTTPS")?;
        Ok(Self { client, runtime: Runtime::start()?, base, key, timeout })
    }

    /// Gets a route, or posts `body` to it. The outer error is for no reply, or one that is not JSON.
    pub fn ask(&self, route: &str, body: Option<&Value>) -> Result<Result<Value, Refusal>> {
        let url = format!("{self}/{route}");
        let request = match body {
            Some(body) => {
                self.client.post(&url).header(CONTENT_TYPE, "application/json").body(body.to_string())
            }
            None => self.client.get(&url),
        };
        let (status, bytes) = self.runtime.wait(self.exchange(request))?.context(&url)?;
        if !status.is_success() {
            let error = self.refusal(status, &bytes).context(url);
            return Ok(Err(Refusal { status: status.as_u16(), error }));
        }
        serde_json::from_slice(&bytes).map(Ok).map_err(|error| {
            let start = self.quote(&String::from_utf8_lossy(&bytes));
            Error::new(format!("{url}: the reply is not JSON ({error}): {start}"))
        })
    }

    /// The server's words as one short line, without the key and with nothing that a terminal would obey.
    pub fn quote(&self, text: &str) -> String {
        // Within JSON, or a message about it, the key's quotes and backslashes are escaped.
        let forms =
            self.key.iter().flat_map(|key| [key.replace('\\', r"\\").replace('"', r#"\""#), key.clone()]);
        let text = forms.fold(text.trim().to_owned(), |text, form| text.replace(&form, "***"));
        let mut characters = text.chars();
        let mut line = String::new();
        for c in characters.by_ref().take(LONGEST_QUOTE) {
            if "\"'\\".contains(c) { line.push(c) } else { line.extend(c.escape_debug()) }
        }
        line.extend(characters.next().map(|_| '…'));
        line
    }

    async fn exchange(&self, request: reqwest::RequestBuilder) -> Result<(StatusCode, Vec<u8>)> {
        let mut reply = request.send().await.map_err(|error| self.no_reply(error))?;
        if reply.status().is_redirection() {
            let target = reply.headers().get(LOCATION).and_then(|to| to.to_str().ok());
            let target = self.quote(target.unwrap_or("another address"));
            bail!(
                "the server redirects to {target}, and zoo follows no redirect";
                "give {SERVER} that address, if it is the one you mean"
            );
        }
        let mut bytes = Vec::new();
        while let Some(chunk) = reply.chunk().await.map_err(|error| self.no_reply(error))? {
            ensure!(
                bytes.len() + chunk.len() <= LARGEST_REPLY,
                "the reply is larger than {} MiB",
                LARGEST_REPLY >> 20
            );
            bytes.extend_from_slice(&chunk);
        }
        Ok((reply.status(), bytes))
    }

    fn no_reply(&self, error: reqwest::Error) -> Error {
        let error = error.without_url();
        let cause = self.quote(&root_cause(&error));
        if error.is_connect() {
            Error::new(format!("cannot reach the server ({cause})"))
                .hint("check the URL, and that the server has started. No proxy is used")
        } else if error.is_timeout() {
            Error::new(format!("the server gave no whole reply within {} s", self.timeout.as_secs_f64()))
                .hint(format!("if it is only busy, raise {SERVER_TIMEOUT}"))
        } else {
            Error::new(format!("the reply broke off ({cause})"))
        }
    }

    fn refusal(&self, status: StatusCode, bytes: &[u8]) -> Error {
        let json: Value = serde_json::from_slice(bytes).unwrap_or_default();
        // Where vLLM and llama.cpp, SGLang, its check of the key, and FastAPI put their message.
        let places = [&json["error"]["message"], &json["message"], &json["error"], &json["detail"]];
        let message = places.into_iter().find_map(Value::as_str);
        let message = self.quote(message.unwrap_or(&String::from_utf8_lossy(bytes)));
        let error = Error::new(format!("the server answered HTTP {status}: {message}"));
        match status.as_u16() {
            401 | 403 => error.hint(format!("set {KEY} to the server's key")),
            404 | 405 => {
                error.hint("give the URL of an OpenAI-compatible server that has the completions route")
            }
            429 | 502 | 503 => error.hint("try again when the server is ready"),
            _ => error,
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.base.as_str().trim_end_matches('/'))
    }
}

/// `http://host:8000/v1`, from that, from `host:8000`, or from a whole route under it.
fn base_of(text: &str) -> Result<Url> {
    let text = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    let url = Url::parse(&text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    // Neither message repeats the text, since it may hold a password.
    ensure!(
        !text.contains(['@', '?']),
        "{SERVER} takes a URL with no user, password or query"; "put the server's key in {KEY}"
    );
    let Some(mut url) = url else {
        bail!("{SERVER} is no HTTP or HTTPS URL"; "give one such as http://localhost:8000");
    };
    let path = url.path().trim_end_matches('/');
    let routes = ["/chat/completions", "/completions", "/models"];
    let base = match routes.into_iter().find_map(|route| path.strip_suffix(route)) {
        Some(base) => base.to_owned(),
        None => format!("{}/v1", path.strip_suffix("/v1").unwrap_or(path)),
    };
    url.set_path(&base);
    url.set_fragment(None);
    Ok(url)
}
