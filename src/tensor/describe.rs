//! Spells out what tensors are made of, for telling one job from another.

use std::collections::HashMap;
use std::sync::Arc;

use blake3::Hasher;

use super::{Factor, Lattice, Node, Recipe, Tensor};

/// Feeds `hasher` the recipes of the tensors and the versions of their sources. The arithmetic of
/// a computed step is opaque: only its inputs, type and shape count.
pub fn describe<'a>(tensors: impl IntoIterator<Item = &'a Tensor>, hasher: &mut Hasher) {
    let mut description = Description { hasher, numbers: HashMap::new(), words: Vec::new() };
    for tensor in tensors {
        let number = description.node(&tensor.0);
        description.hasher.update(&number.to_le_bytes());
    }
}

struct Description<'a> {
    hasher: &'a mut Hasher,
    /// The nodes and sources described so far, by address.
    numbers: HashMap<*const (), u64>,
    words: Vec<u64>,
}

impl Description<'_> {
    fn number(&mut self, address: *const (), describe: impl FnOnce(&mut Self)) -> u64 {
        if let Some(&known) = self.numbers.get(&address) {
            return known;
        }
        describe(self);
        let number = self.numbers.len() as u64;
        self.numbers.insert(address, number);
        number
    }

    fn node(&mut self, node: &Arc<Node>) -> u64 {
        self.number(Arc::as_ptr(node).cast(), |this| {
            let mut inputs: Vec<u64> = node.inputs.iter().map(|input| this.node(&input.0)).collect();
            if let Recipe::Stored { source, offset } = &node.recipe {
                let version = |this: &mut Self| {
                    this.hasher.update(source.version().as_bytes());
                };
                inputs.extend([this.number(Arc::as_ptr(source).cast(), version), *offset]);
            }
            this.list(&[node.dtype as usize, node.tile_bytes as usize, inputs.len()]);
            this.words.extend(inputs);
            this.list(&node.shape);
            this.recipe(&node.recipe);
            this.hasher.update(bytemuck::cast_slice(&this.words));
            this.words.clear();
        })
    }

    fn recipe(&mut self, recipe: &Recipe) {
        match recipe {
            Recipe::Stored { .. } => self.list(&[0]),
            Recipe::Slice { start } => self.list(&[&[1], start.as_slice()].concat()),
            Recipe::Reshape => self.list(&[2]),
            Recipe::Concat { axis, .. } => self.list(&[3, *axis]),
            Recipe::Computed(_) => self.list(&[4]),
            Recipe::Joint(joint, output) => self.list(&[5, *output, joint.bands()]),
            Recipe::Gather(lattices) => {
                for Lattice { from, to, factors } in lattices {
                    self.list(from);
                    self.list(to);
                    for &Factor { len, from, to } in factors {
                        self.list(&[len, from.axis, from.by, to.axis, to.by]);
                    }
                }
            }
        }
    }

    fn list(&mut self, values: &[usize]) {
        self.words.push(values.len() as u64);
        self.words.extend(values.iter().map(|&value| value as u64));
    }
}
