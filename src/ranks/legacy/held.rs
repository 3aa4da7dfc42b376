//! Sorts what the ranks' files hold by name, with the layers numbered through. It needs no mapping.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::{Error, Result};
use crate::format::legacy::{FilePosition, ParallelSizes, Ranks, StateDict};
use crate::ranks::join::agreed;
use crate::ranks::view::{EMBEDDING, OUTPUT_LAYER};
use crate::tensor::Tensor;

/// The lists of layers that each of Megatron's stages numbers from 0.
const LAYER_LISTS: [&str; 5] = [
    "decoder.layers.",
    "mtp.layers.",
    "language_model.decoder.layers.",
    "language_model.mtp.layers.",
    "thinker.language_model.decoder.layers.",
];

/// One file's tensor.
#[derive(Clone)]
pub struct Held {
    pub at: FilePosition,
    pub tensor: Tensor,
}

pub type HeldByName = BTreeMap<String, Vec<Held>>;

/// Virtual stage `v` of pipeline stage `p` follows that of `p - 1`, and has as many layers as its
/// keys show. So uneven stages need no arguments. `lists` are further lists of layers.
pub fn renumbered(ranks: &Ranks, mut lists: BTreeSet<&str>) -> HeldByName {
    lists.extend(LAYER_LISTS);
    let mut blocks = BTreeMap::<(usize, usize), Vec<(FilePosition, &StateDict)>>::new();
    for rank in &ranks.ranks {
        for (virtual_stage, chunk) in rank.chunks.iter().enumerate() {
            blocks.entry((virtual_stage, rank.position.pp)).or_default().push((rank.position, chunk));
        }
    }
    // `next` counts the layers of each list that the blocks so far hold.
    let (mut held, mut next) = (HeldByName::new(), vec![0; lists.len()]);
    for block in blocks.into_values() {
        let first = next.clone();
        for (at, chunk) in block {
            for (name, tensor) in &chunk.tensors {
                let renumber = |(list, prefix): (usize, &&str)| {
                    let numbered = name.strip_prefix(prefix)?;
                    let (number, rest) = numbered.split_at(numbered.find(|c: char| !c.is_ascii_digit())?);
                    let layer = first[list] + number.parse::<u32>().ok()? as usize;
                    next[list] = next[list].max(layer + 1);
                    Some(format!("{prefix}{layer}{rest}"))
                };
                let name = lists.iter().enumerate().find_map(renumber).unwrap_or_else(|| name.clone());
                held.entry(name).or_default().push(Held { at, tensor: tensor.clone() });
            }
        }
    }
    held
}

/// Counts an output layer among the copies of the embedding, if `is_tied` says so of its name.
pub fn tie_output_layer(held: &mut HeldByName, is_tied: impl Fn(&str) -> bool) {
    let prefixes = held.keys().filter_map(|name| name.strip_suffix(EMBEDDING).map(str::to_owned));
    for prefix in prefixes.collect::<Vec<_>>() {
        let head = Some(format!("{prefix}{OUTPUT_LAYER}")).filter(|head| is_tied(head));
        let copies = head.and_then(|head| held.remove(&head)).unwrap_or_default();
        held.entry(format!("{prefix}{EMBEDDING}")).or_default().extend(copies);
    }
}

pub fn copy_of<'a>(
    grid: ParallelSizes,
    name: &str,
    copies: impl IntoIterator<Item = &'a Held>,
) -> Result<Tensor> {
    let named = copies.into_iter().map(|held| (grid.folder(held.at), held.tensor.clone()));
    agreed(name, named.collect()).map_err(Error::into_damaged)
}
