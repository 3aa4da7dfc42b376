//! The proxy variables, read as Python's `huggingface_hub` reads them, through httpx.
//!
//! reqwest has other rules: there, upper case wins, and `NO_PROXY` knows no ports.

use std::net::Ipv6Addr;

use hyper_util::client::proxy::matcher::Matcher;
use url::Url;

use crate::error::{AddContext, Result};

pub struct Proxies {
    http: Option<Url>,
    https: Option<Url>,
    no_proxy: String,
}

impl Proxies {
    pub fn from_environment() -> Result<Self> {
        let all = proxy("ALL_PROXY")?;
        Ok(Self {
            http: proxy("HTTP_PROXY")?.or(all.clone()),
            https: proxy("HTTPS_PROXY")?.or(all),
            no_proxy: variable("NO_PROXY").unwrap_or_default().to_lowercase(),
        })
    }

    /// The proxy through which `url` is reached.
    pub fn of(&self, url: &Url) -> Option<&Url> {
        let proxy = if url.scheme() == "https" { &self.https } else { &self.http };
        proxy.as_ref().filter(|_| !self.no_proxy.split(',').any(|entry| exempts(entry.trim(), url)))
    }

    /// Whether a client that follows reqwest's rules would go the same way to `url`.
    pub fn agree_with_reqwest(&self, url: &Url) -> bool {
        let theirs = url.as_str().parse().ok().and_then(|uri| Matcher::from_env().intercept(&uri));
        let theirs = theirs.and_then(|proxy| Url::parse(&proxy.uri().to_string()).ok());
        let server = |proxy: &Url| (proxy.host_str().map(str::to_owned), proxy.port_or_known_default());
        theirs.as_ref().map(server) == self.of(url).map(server)
    }
}

/// The name in lower case wins, even with an empty value.
fn variable(name: &str) -> Option<String> {
    std::env::var(name.to_lowercase()).or_else(|_| std::env::var(name)).ok().filter(|value| !value.is_empty())
}

/// The value is never shown, as it may hold a password.
fn proxy(name: &str) -> Result<Option<Url>> {
    let Some(value) = variable(name) else { return Ok(None) };
    let url = Url::parse(&if value.contains("://") { value } else { format!("http://{value}") }).ok();
    let url =
        url.filter(|url| url.has_host() && ["http", "https", "socks5", "socks5h"].contains(&url.scheme()));
    url.map(Some).context(format!("{name} is not the address of an HTTP or SOCKS5 proxy"))
}

/// Whether an entry of `NO_PROXY` covers `url`. `a.org` covers `a.org` and `b.a.org`, and `.a.org` only
/// the latter. An entry may name a port, and a scheme, after which the host must match exactly.
fn exempts(entry: &str, url: &Url) -> bool {
    let (scheme, pattern) = match entry.split_once("://") {
        Some((scheme, pattern)) => (scheme, pattern.to_owned()),
        None if ["", "*", "localhost"].contains(&entry) => ("all", entry.to_owned()),
        None if entry.parse::<Ipv6Addr>().is_ok() => ("all", format!("[{entry}]")),
        None => ("all", format!("*{entry}")),
    };
    // The `/8` of `10.0.0.0/8` counts as a path, and so for nothing.
    let pattern = pattern.split('/').next().unwrap_or_default();
    let matches = |name: &str| match pattern.strip_prefix('*') {
        Some(domain) if domain.is_empty() || domain.starts_with('.') => name.ends_with(domain),
        Some(domain) => name == domain || name.ends_with(&format!(".{domain}")),
        None => name == pattern,
    };
    let host = url.host_str().unwrap_or_default();
    let with_port = url.port().map(|port| format!("{host}:{port}"));
    ["all", url.scheme()].contains(&scheme) && (matches(host) || with_port.is_some_and(|name| matches(&name)))
}

#[cfg(test)]
mod tests {
    /// tests/test_hub.py holds the same table against httpx.
    #[test]
    fn no_proxy_means_what_it_does_in_python() {
        for line in include_str!("../../../tests/fixtures/no_proxy.txt").lines().skip(1) {
            let words: Vec<&str> = line.split_whitespace().collect();
            assert_eq!(super::exempts(words[0], &words[1].parse().unwrap()), words[2] == "direct", "{line}");
        }
    }
}
