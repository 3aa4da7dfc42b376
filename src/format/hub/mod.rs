//! The Hugging Face Hub as a source.

use std::fmt;
use std::path::Path;

use super::hf::{Folder, Need};
use crate::error::{Result, bail};

/// `org/name[@revision]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Id {
    repository: String,
    revision: String,
}

impl Id {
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
}

pub fn fetch(id: &Id, _need: Need) -> Result<Folder> {
    bail!(
        "{} is no folder here, and this zoo was built without Hub support", id.repository;
        "download the model and give its folder, or build zoo with the feature `hub`"
    )
}
