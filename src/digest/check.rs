//! Compares a checkpoint's digests with a saved list.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::hash::Hash;
use super::list::{Entry, List};
use super::{Digests, TOLERANCE};
use crate::error::Error;

/// How a checkpoint differs from a saved list.
#[derive(Debug, Default, Serialize)]
pub struct Comparison {
    #[serde(skip)]
    pub matches: bool,
    pub digest: Option<Hash>,
    pub saved_digest: Option<Hash>,
    pub unchanged: usize,
    pub changed: Vec<Change>,
    pub missing: Vec<String>,
    pub added: Vec<String>,
    /// The change of each output's fingerprint, over its largest logit.
    pub logit_errors: BTreeMap<String, f64>,
    /// The saved `model` line is not the digest of the saved tensor lines.
    pub list_was_edited: bool,
    /// What is wrong with the checkpoint's files.
    pub problems: Vec<Error>,
}

#[derive(Debug, Serialize)]
pub struct Change {
    pub name: String,
    pub shape: Vec<usize>,
    pub saved_shape: Vec<usize>,
    /// Another saved tensor whose values it now has.
    pub holds: Option<String>,
}

impl Digests {
    pub fn check(&self, saved: &List) -> Comparison {
        let now = &self.list;
        let by_digest: HashMap<Hash, &String> =
            saved.tensors.iter().map(|(name, entry)| (entry.digest, name)).collect();
        let change = |(name, entry): (&String, &Entry)| {
            let before = saved.tensors.get(name).filter(|before| *before != entry)?;
            let holds = by_digest.get(&entry.digest).filter(|other| **other != name);
            Some(Change {
                name: name.clone(),
                shape: entry.shape.clone(),
                saved_shape: before.shape.clone(),
                holds: holds.map(|other| other.to_string()),
            })
        };
        let only_in = |ours: &List, theirs: &List| -> Vec<String> {
            let lacking =
                |name: &&String| !theirs.tensors.contains_key(*name) && !self.elsewhere.contains(*name);
            ours.tensors.keys().filter(lacking).cloned().collect()
        };
        let changed: Vec<Change> = now.tensors.iter().filter_map(change).collect();
        let (missing, added) = (only_in(saved, now), only_in(now, saved));
        let fingerprints = now.logits.as_ref().zip(saved.logits.as_ref());
        let logit_errors = fingerprints.map(|(now, saved)| now.errors(saved)).unwrap_or_default();
        let list_was_edited = saved.digest != Some(saved.digest_of_lines());
        Comparison {
            matches: changed.len() + missing.len() + added.len() == 0
                && logit_errors.values().all(|&error| error <= TOLERANCE)
                && !list_was_edited
                && self.damage.is_empty(),
            problems: self.damage.clone(),
            digest: now.digest,
            saved_digest: saved.digest,
            unchanged: now.tensors.len() - changed.len() - added.len(),
            changed,
            missing,
            added,
            logit_errors,
            list_was_edited,
        }
    }
}
