//! The Hugging Face Hub as a source.
//!
//! [`find`] turns what a user gave into a folder. An [`Id`] names a repository at a revision, and
//! [`Download`] says how much of it must be on disk. All that needs the network is in `online`.

mod find;
#[cfg(feature = "hub")]
mod online;

use std::fmt;

pub use self::find::find;
#[cfg(feature = "hub")]
use self::online::fetch;
#[cfg(feature = "hub")]
pub use self::online::{Runtime, USER_AGENT, root_cause};

/// How much of a Hub repository a command needs on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Download {
    /// Download the model into the cache.
    #[default]
    Whole,
    /// Download the config and index. Anything else is read over the network if it is read at all.
    Headers,
    /// As `Headers`, for a command that will read all the weights.
    Stream,
}

/// `org/name[@revision]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Id {
    repository: String,
    revision: String,
}

impl Id {
    /// None for what can only be a path. An id is safe to use in a URL and in the cache's paths.
    pub fn parse(text: &str) -> Option<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, name) = repository.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-+".contains(c))
                && !word.contains("..")
        };
        let valid = is_word(owner) && is_word(name) && revision.split('/').all(is_word);
        valid.then(|| Self { repository: repository.into(), revision: revision.into() })
    }

    /// The repository of a web page such as `https://host/org/name/tree/main`.
    pub fn of_page(address: &str) -> Option<Self> {
        let mut steps = address.strip_prefix("https://")?.split('/').skip(1);
        Self::parse(&format!("{}/{}", steps.next()?, steps.next()?))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            "main" => f.write_str(&self.repository),
            revision => write!(f, "{}@{revision}", self.repository),
        }
    }
}

#[cfg(not(feature = "hub"))]
fn fetch(id: &Id, _: Download) -> crate::error::Result<crate::format::hf::Folder> {
    crate::error::bail!(
        "{id} does not exist as a folder, and this zoo was built without Hub support";
        "download the model and give its folder, or build zoo with the feature `hub`"
    )
}

#[cfg(test)]
mod tests {
    use super::Id;

    #[test]
    fn ids_are_told_from_paths() {
        for id in ["Lab/Model3.5-35B-A3B", "a/b@v1.0", "a/b@refs/pr/3"] {
            assert_eq!(Id::parse(id).unwrap().to_string(), id);
        }
        for path in ["model", "./a", "../a", "/a/b", "a/b/c", "a/b/", "a/b c", "a/b@", "a/b@../c", "a/b?x"] {
            assert_eq!(Id::parse(path), None, "{path}");
        }
        assert_eq!(Id::of_page("https://hub.example/a/b/tree/main"), Id::parse("a/b"));
    }
}
