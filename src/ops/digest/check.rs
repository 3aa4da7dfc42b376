//! Holds a checkpoint's digests against a saved list.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::hash::Digest;
use super::list::{Entry, List};
use super::{Digests, TOLERANCE};

/// How a checkpoint differs from a saved list.
#[derive(Debug, Default, Serialize)]
pub struct Changes {
    pub matches: bool,
    pub digest: Option<Digest>,
    pub saved_digest: Option<Digest>,
    pub unchanged: usize,
    pub changed: Vec<Change>,
    pub missing: Vec<String>,
    pub added: Vec<String>,
    /// The change of each output's fingerprint, over its largest logit.
    pub logits: BTreeMap<String, f64>,
    /// The saved `model` line is not the digest of the saved tensor lines.
    pub list_was_edited: bool,
    /// What is wrong with the checkpoint's files.
    pub damage: Vec<String>,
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
    pub fn whole(list: List) -> Self {
        Self { list, elsewhere: BTreeSet::new(), damage: Vec::new(), notes: Vec::new() }
    }

    pub fn check(&self, saved: &List) -> Changes {
        let now = &self.list;
        let by_digest: BTreeMap<String, &String> =
            saved.tensors.iter().map(|(name, entry)| (entry.digest.to_string(), name)).collect();
        let change = |(name, entry): (&String, &Entry)| {
            let before = saved.tensors.get(name).filter(|before| *before != entry)?;
            let holds = by_digest.get(&entry.digest.to_string()).filter(|other| **other != name);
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
        let logits = now.logits.as_ref().zip(saved.logits.as_ref()).map(|(now, saved)| now.errors(saved));
        let (logits, list_was_edited) =
            (logits.unwrap_or_default(), saved.digest != Some(saved.digest_of_lines()));
        Changes {
            matches: changed.len() + missing.len() + added.len() == 0
                && logits.values().all(|&error| error <= TOLERANCE)
                && !list_was_edited
                && self.damage.is_empty(),
            damage: self.damage.iter().map(ToString::to_string).collect(),
            digest: now.digest,
            saved_digest: saved.digest,
            unchanged: now.tensors.len() - changed.len() - added.len(),
            changed,
            missing,
            added,
            logits,
            list_was_edited,
        }
    }
}
