//! Where the elements of a rank's tensor lie in Hugging Face's tensors.
//!
//! A rule gives lattices between whole stored tensors, and a [`Share`] is boxes of those. Clipping the one
//! to the other gives [`Move`]s. With 2 groups at TP 2, the second rank's `linear_qkv.weight` is three:
//! the second halves of `q_proj`, `k_proj` and `v_proj`.

use std::collections::HashMap;

use super::apply::FormChoice;
use super::layout::{Form, Layout, Rule, Slot};
use super::parameter::{Piece, Share};
use super::terms::Side;
use crate::checkpoint::Tensors;
use crate::error::Result;
use crate::tensor::{Lattice, Region};

/// Some elements of a share, and their places in one Hugging Face tensor.
pub struct Move {
    pub name: String,
    pub shape: Vec<usize>,
    /// From the share to that tensor.
    pub lattice: Lattice,
    /// Whether the share holds each value minus 1.
    pub minus_one: bool,
    /// Whether the trainer holds these elements once more, in a place that counts first.
    pub is_repeat: bool,
}

/// A key of the sharded side, or one layer of it.
#[derive(Clone, Copy)]
struct Key<'a> {
    rule: &'a Rule,
    hf: &'a Form,
    slot: usize,
    /// Which of the slot's tensors.
    index: usize,
    is_copy: bool,
}

/// Finds the moves of any share of a layout.
pub struct Moves<'a>(HashMap<String, Vec<Key<'a>>>);

impl<'a> Moves<'a> {
    /// For Hugging Face tensors in the forms that `like` has.
    pub fn new(layout: &'a Layout, like: &Tensors) -> Self {
        let mut keys = HashMap::<String, Vec<Key>>::new();
        for rule in &layout.rules {
            let hf = rule.hf_form(FormChoice::Like(like));
            for (slot, tensors) in rule.sharded[0].slots.iter().enumerate() {
                for (index, name) in tensors.names().enumerate() {
                    keys.entry(name).or_default().push(Key { rule, hf, slot, index, is_copy: false });
                }
            }
        }
        for alias in layout.aliases_on(Side::Sharded) {
            let copies = keys.get(&alias.of).into_iter().flatten().map(|key| Key { is_copy: true, ..*key });
            let copies = copies.collect();
            keys.insert(alias.name.clone(), copies);
        }
        Self(keys)
    }

    /// Padding, spare parts and tensors that only the trainer has do not move.
    pub fn of(&self, share: &Share) -> Result<Vec<Move>> {
        let mut moves = Vec::new();
        for piece in &share.pieces {
            let is_its_layer = |key: &&Key| {
                key.rule.stack(Side::Sharded).is_none_or(|layer| layer.index == piece.of_stored.start[0])
            };
            if let Some(key) = self.0.get(&piece.key).and_then(|keys| keys.iter().find(is_its_layer)) {
                key.add_moves(piece, &mut moves)?;
            }
        }
        Ok(moves)
    }
}

impl Key<'_> {
    fn add_moves(&self, piece: &Piece, moves: &mut Vec<Move>) -> Result<()> {
        let sharded = &self.rule.sharded[0];
        let region = self.region_of(piece, &sharded.slots[self.slot]);
        for to in sharded.pieces.iter().filter(|to| to.slot == self.slot) {
            let Some(from) = self.hf.pieces.iter().find(|from| from.label == to.label) else { continue };
            let (slot, first) = (&self.hf.slots[from.slot], from.lattice(to));
            for copy in (0..to.count()).filter(|_| first.elements() > 0) {
                let (minus_one, is_repeat) = (self.rule.minus_one, self.is_copy || copy > 0);
                Lattice { to: to.start_of(copy), ..first.clone() }.within(&region, &mut |held| {
                    by_tensor(&in_share(held, &region, &piece.of_share).reversed(), slot, |name, lattice| {
                        moves.push(Move { name, shape: slot.shape(), lattice, minus_one, is_repeat });
                    })
                })?;
            }
        }
        Ok(())
    }

    /// A piece's box in the slot, whose axes lack that of stacked layers and include that in the key.
    fn region_of(&self, piece: &Piece, slot: &Slot) -> Region {
        let skipped = usize::from(self.rule.stack(Side::Sharded).is_some());
        let own = (skipped..piece.of_stored.shape.len()).map(|axis| piece.of_stored.range(axis));
        Region::from_ranges(slot.is_indexed().then(|| self.index..self.index + 1).into_iter().chain(own))
    }
}

/// A lattice into `region` of a stored tensor, as one into the box of a share that holds that region.
fn in_share(lattice: &Lattice, region: &Region, of_share: &Region) -> Lattice {
    let leading = region.shape.len() - of_share.shape.len();
    let mut lattice = without_axes(lattice, leading);
    for (axis, at) in lattice.to.iter_mut().enumerate() {
        *at = *at - region.start[leading + axis] + of_share.start[axis];
    }
    lattice
}

/// The same lattice without the target's first axes, along which it does not move.
fn without_axes(lattice: &Lattice, count: usize) -> Lattice {
    let mut lattice = lattice.clone();
    lattice.factors.retain(|factor| factor.len > 1);
    lattice.factors.iter_mut().for_each(|factor| factor.to.axis -= count);
    lattice.to.drain(..count);
    lattice
}

/// Cuts a lattice into a slot at the edges of the slot's tensors.
fn by_tensor(lattice: &Lattice, slot: &Slot, mut take: impl FnMut(String, Lattice)) -> Result<()> {
    if !slot.is_indexed() {
        take(slot.name(0), lattice.clone());
        return Ok(());
    }
    let shape = slot.whole_shape();
    lattice.target_box().range(0).try_for_each(|index| {
        lattice.within(&Region::rows(&shape, index..index + 1), &mut |part| {
            take(slot.name(index), without_axes(part, 1));
            Ok(())
        })
    })
}
