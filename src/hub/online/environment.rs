//! The variables of `huggingface_hub`, read as it reads them.

use std::path::PathBuf;
use std::time::Duration;

use url::Url;

use crate::error::{AddContext, Result, ensure};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u16 = 20;

/// The first of these variables that is set to something.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

/// The same as a path, in which `~` is the user's home.
fn path_variable(names: &[&str]) -> Option<PathBuf> {
    let path = PathBuf::from(variable(names)?);
    Some(path.strip_prefix("~").map_or(path.clone(), |rest| user_home().join(rest)))
}

fn user_home() -> PathBuf {
    std::env::home_dir().unwrap_or_default()
}

fn home() -> PathBuf {
    let caches = path_variable(&["XDG_CACHE_HOME"]).unwrap_or_else(|| user_home().join(".cache"));
    path_variable(&["HF_HOME"]).unwrap_or_else(|| caches.join("huggingface"))
}

/// The folder of all cached repositories.
pub fn cache() -> PathBuf {
    path_variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home().join("hub"))
}

fn is_on(names: &[&str]) -> bool {
    variable(names).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

pub fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

pub fn allows_xet() -> bool {
    !is_on(&["HF_HUB_DISABLE_XET"])
}

pub fn endpoint() -> Result<Url> {
    let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or_else(|| DEFAULT_ENDPOINT.into());
    let endpoint = Url::parse(&endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    endpoint.context("HF_ENDPOINT is not an address that starts with https:// or http://")
}

/// A token from the environment or from a login is what Python calls implicit, and zoo has no other.
pub fn token() -> Result<Option<String>> {
    if is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return Ok(None);
    }
    let file = path_variable(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home().join("token"));
    let given =
        variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(|| std::fs::read_to_string(file).ok());
    let token = given.as_deref().unwrap_or_default().trim();
    ensure!(
        token.bytes().all(|byte| byte.is_ascii_graphic()),
        "the Hub token holds characters that no token has"; "set HF_TOKEN again"
    );
    Ok((!token.is_empty()).then(|| token.into()))
}

/// How long a connection may be silent.
pub fn timeout() -> Duration {
    let seconds = variable(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|text| text.parse().ok());
    Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).max(1).into())
}
