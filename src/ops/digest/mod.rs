//! `zoo digest`: digests of a model's values, which do not depend on how it is stored.

mod fingerprint;
mod hash;
mod list;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use serde::Serialize;

use self::fingerprint::Fingerprint;
pub use self::fingerprint::TOLERANCE;
use self::hash::{BLOCK, Digest};
pub use self::list::List;
use self::list::{Entry, Share};
use super::forward;
use super::open::{self, Model, OpenOptions};
use super::verify::{self, Weight, Weights};
use crate::device::Device;
use crate::engine::{Extent, Part, Progress};
use crate::error::{Result, ensure};
use crate::model::{self, Event, Wanted};
use crate::tensor::{Scratch, Tensor, settle};

pub struct Options<'a> {
    pub open: OpenOptions,
    /// Takes the tensors as the files hold them.
    pub stored: bool,
    pub part: Option<Part>,
    /// Where to run the forward pass, if its fingerprint is wanted.
    pub device: Option<&'a dyn Device>,
}

pub struct Digests {
    pub list: List,
    /// The tensors that other parts digest.
    elsewhere: BTreeSet<String>,
    pub notes: Vec<String>,
}

pub fn digest(source: &Path, options: &Options, progress: &Progress) -> Result<Digests> {
    let needs_model = !options.stored || options.device.is_some();
    let model = needs_model.then(|| open::open(source, &options.open)).transpose()?;
    let mut notes = Vec::new();
    let weights: Weights = match &model {
        Some(model) if !options.stored => {
            let doubt =
                model.mapped.as_ref().err().map(|error| format!("{error}; tensors count as they are named"));
            notes.extend(doubt);
            verify::weights(model)
        }
        _ => {
            let (_, tensors) = verify::stored(source, options.open.need)?;
            tensors.iter().map(|(name, tensor)| (name.clone(), Weight::plain(name, tensor))).collect()
        }
    };
    ensure!(!weights.is_empty(), "{} holds no tensors", source.display());

    let ours = verify::share(&weights, options.part);
    let original = |name: &str| weights[name].copy_of.as_ref().and_then(|of| weights.get_key_value(of));
    let is_clone = |name: &str| original(name).is_some_and(|(_, of)| of.tensor.is(&weights[name].tensor));
    let read: Vec<&str> = ours.iter().copied().filter(|name| !is_clone(name)).collect();
    let tensors: Vec<&Tensor> = read.iter().map(|name| &weights[*name].tensor).collect();
    let digests: BTreeMap<&str, Digest> = read.iter().copied().zip(hash_all(&tensors, progress)?).collect();
    // Some formats store a tied head or MTP's copies and others do not, so a true copy does not count.
    let is_copy = |name: &str| original(name).is_some_and(|(of, _)| digests.get(&**of) == digests.get(name));
    let entry = |name: &str| Entry { digest: digests[name], shape: weights[name].tensor.shape().to_vec() };
    let entries = read.iter().filter(|name| !is_copy(name)).map(|&name| (name.to_owned(), entry(name)));

    let part = options.part.filter(|part| part.count > 1).map(|Part { index, count }| {
        let shapes: Vec<_> = weights.iter().map(|(name, weight)| (name, weight.tensor.shape())).collect();
        Share { index, count, plan: Digest::of_text(&format!("{} {shapes:?}", options.stored)) }
    });
    let mut list = List::new(entries.collect(), options.stored, part);
    if let Some((model, device)) = model.as_ref().zip(options.device) {
        list.logits = Some(fingerprint_of(model, device, &mut notes)?);
    }
    let elsewhere = weights.keys().filter(|name| !ours.contains(name.as_str())).cloned().collect();
    Ok(Digests { list, elsewhere, notes })
}

fn hash_all(tensors: &[&Tensor], progress: &Progress) -> Result<Vec<Digest>> {
    let extents: Vec<Extent> =
        tensors.iter().map(|&tensor| Extent::of(std::slice::from_ref(tensor), BLOCK)).collect();
    let blocks = |index: usize, elements: Range<usize>| {
        let dtype = tensors[index].dtype();
        let mut tile = Scratch::new(elements.len() * dtype.size());
        tensors[index].fill_flat(elements.start, &mut tile)?;
        Ok(tile.chunks(BLOCK * dtype.size()).map(|block| Digest::of_block(dtype, block)).collect::<Vec<_>>())
    };
    let whole =
        |index: usize, tiles: Vec<Vec<Digest>>| Digest::of_tensor(tensors[index].shape(), tiles.concat());
    let digests = verify::reduce(&extents, progress, blocks, whole)?;
    settle(tensors.iter().copied())?;
    Ok(digests)
}

fn fingerprint_of(model: &Model, device: &dyn Device, notes: &mut Vec<String>) -> Result<Fingerprint> {
    let network = forward::network(model)?;
    let tokens = verify::seeded_tokens(0, fingerprint::TOKENS, network.vocab());
    let (mut rows, mut fingerprint) = (vec![Vec::new(); tokens.length], Fingerprint::default());
    model::run(device, &[&network], &tokens, Wanted { hidden: false, logits: true }, &mut |event| {
        let Event::Logits { mtp, columns, values } = event else { return Ok(()) };
        for (row, piece) in rows.iter_mut().zip(values[0].chunks(columns.len())) {
            row.extend_from_slice(piece);
            if columns.end == network.vocab() {
                fingerprint.push(&mtp.map_or("main".into(), |layer| format!("mtp.{layer}")), row)?;
                row.clear();
            }
        }
        Ok(())
    })?;
    notes.extend(network.notes.iter().cloned().chain(device.take_notes()));
    Ok(fingerprint)
}

/// How a checkpoint differs from a saved list.
#[derive(Debug, Serialize)]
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
        Self { list, elsewhere: BTreeSet::new(), notes: Vec::new() }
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
                && !list_was_edited,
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
