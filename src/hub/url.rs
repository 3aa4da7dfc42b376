//! Addresses: whose they are, and where a redirect leads.

use std::fmt;

use ureq::http::Uri;

/// Who answers at an address. A token is meant for one.
#[derive(Debug, Default, PartialEq)]
pub struct Server {
    encrypted: bool,
    host: String,
    port: u16,
}

impl Server {
    pub fn of(url: &str) -> Option<Self> {
        let uri: Uri = url.parse().ok()?;
        let (encrypted, usual_port) = match uri.scheme_str()? {
            "http" => (false, 80),
            "https" => (true, 443),
            _ => return None,
        };
        Some(Self { encrypted, host: uri.host()?.to_lowercase(), port: uri.port_u16().unwrap_or(usual_port) })
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// Where `target` leads from `base`, unless that gives up encryption.
pub fn joined(base: &str, target: &str) -> Option<String> {
    let uri: Uri = base.parse().ok()?;
    let (scheme, authority) = (uri.scheme_str()?, uri.authority()?);
    let url = match target {
        _ if Server::of(target).is_some() => target.into(),
        _ if target.starts_with("//") => format!("{scheme}:{target}"),
        _ if target.starts_with('/') => format!("{scheme}://{authority}{target}"),
        _ => format!("{scheme}://{authority}{}/{target}", uri.path().rsplit_once('/')?.0),
    };
    (Server::of(&url)?.encrypted >= Server::of(base)?.encrypted).then_some(url)
}

/// One step of a path, percent-encoded.
pub fn escaped(word: &str) -> String {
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
        assert_eq!(Server::of("https://HUB.example:443/x"), Server::of("https://hub.example"));
        assert_ne!(Server::of("https://hub.example@files.example/"), Server::of("https://hub.example"));
    }
}
