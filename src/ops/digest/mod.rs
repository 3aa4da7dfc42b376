//! `zoo digest`: digests of a model's values, which do not depend on how it is stored.

mod check;
mod fingerprint;
mod hash;
mod list;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

pub use self::check::{Change, Changes};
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
use crate::error::{Error, Result, ensure};
use crate::model::{self, Event, Wanted};
use crate::tensor::{Scratch, Tensor};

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
    /// Such as failed CRCs. The list is then of the damaged values, and good only for naming them.
    pub damage: Vec<Error>,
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
    verify::defer_checks(tensors.iter().copied());
    let digests: BTreeMap<&str, Digest> = read.iter().copied().zip(hash_all(&tensors, progress)?).collect();
    // Some formats store a tied head or MTP's copies and others do not, so a true copy does not count.
    let is_copy = |name: &str| original(name).is_some_and(|(of, _)| digests.get(&**of) == digests.get(name));
    let entry = |name: &str| Entry { digest: digests[name], shape: weights[name].tensor.shape().to_vec() };
    let entries = read.iter().filter(|name| !is_copy(name)).map(|&name| (name.to_owned(), entry(name)));

    let part = options.part.filter(|part| part.count > 1).map(|Part { index, count }| {
        let shapes: Vec<_> = weights.iter().map(|(name, weight)| (name, weight.tensor.shape())).collect();
        Share { index, count, plan: Digest::of_text(&format!("{} {shapes:?}", options.stored)) }
    });
    let mut damage = verify::settle(tensors);
    let mut list = List::new(entries.collect(), options.stored, part);
    if let Some((model, device)) = model.as_ref().zip(options.device) {
        match fingerprint_of(model, device, &mut notes) {
            Err(error) if error.is_damage() => damage.push(error),
            fingerprint => list.logits = Some(fingerprint?),
        }
    }
    let elsewhere = weights.keys().filter(|name| !ours.contains(name.as_str())).cloned().collect();
    Ok(Digests { list, elsewhere, damage, notes })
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
    verify::reduce(&extents, progress, blocks, whole)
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
