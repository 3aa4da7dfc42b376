//! Other names of a base's modules, which an adapter may use since transformers renames some as it loads.
//!
//! A mapping states them as a `variant`, such as `block_sparse_moe` or `mlp`, or as a further form of a rule
//! that differs only in its names.

use std::collections::HashMap;

use crate::checkpoint::Tensors;
use crate::mapping::{Form, Layout};

/// The base's name of each module that has another. `variants` are its `layout` under other names.
pub fn renames(tensors: &Tensors, layout: &Layout, variants: &[Layout]) -> HashMap<String, String> {
    let mut renames = HashMap::new();
    let variants = variants.iter().filter(|variant| variant.rules.len() == layout.rules.len());
    let rules = variants.chain([layout]).flat_map(|variant| variant.rules.iter().zip(&layout.rules));
    for (theirs, ours) in rules {
        for other in &theirs.hf {
            let alike = ours.hf.iter().filter(|form| differ_only_in_names(form, other));
            let is_absent = |form: &&Form| !form.slots.iter().all(|slot| tensors.contains_key(&slot.name(0)));
            let Some(own) = alike.min_by_key(is_absent).filter(|own| *own != other) else { continue };
            let names =
                other.slots.iter().zip(&own.slots).flat_map(|(other, own)| other.names().zip(own.names()));
            renames.extend(names.filter_map(|(other, own)| modules(&other, &own)));
        }
    }
    renames
}

/// The modules of two tensors, if those are all that differs.
fn modules(other: &str, own: &str) -> Option<(String, String)> {
    let (other, other_parameter) = other.rsplit_once('.')?;
    let (own, parameter) = own.rsplit_once('.')?;
    (other != own && other_parameter == parameter).then(|| (other.into(), own.into()))
}

fn differ_only_in_names(a: &Form, b: &Form) -> bool {
    let shapes = |form: &Form| Vec::from_iter(form.slots.iter().map(|slot| slot.shape()));
    let mut moves = a.lattices(b);
    shapes(a) == shapes(b)
        && moves.all(|(from, to, lattice)| {
            from == to && lattice.from == lattice.to && lattice.factors.iter().all(|it| it.from == it.to)
        })
}
