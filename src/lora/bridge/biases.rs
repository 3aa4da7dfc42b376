//! The routers' biases, which Bridge 0.8 saves with an adapter: balancing moves them even in a frozen router.

use std::collections::{BTreeMap, BTreeSet};

use crate::checkpoint::{Tensors, leaf_of, module_of};
use crate::error::{Result, some_of};
use crate::lora::Adapter;
use crate::lora::keys::ROOT;
use crate::lora::vocabulary::same_values;
use crate::mapping::{Layout, Role};

/// What messages call the place that they come from.
const SOURCE: &str = "routers";

/// The biases among a checkpoint's tensors, and the rest.
pub fn split(tensors: &Tensors, layout: &Layout) -> (Tensors, Tensors) {
    let rules = layout.rules.iter().filter(|rule| rule.role == Role::RouterBias);
    let slots = rules.flat_map(|rule| &rule.sharded).flat_map(|form| &form.slots);
    let keys: BTreeSet<String> = slots.flat_map(|slot| slot.names()).collect();
    let mut rest = tensors.clone();
    (rest.take_if(|key| keys.contains(key)), rest)
}

/// Those that are not the base's, for [`Adapter::beside`]. `routers` are the weights that have factors.
pub fn changed(
    biases: &Tensors,
    layout: &Layout,
    base: &Tensors,
    routers: &BTreeSet<String>,
) -> Result<BTreeMap<String, Tensors>> {
    let mut changed = Tensors::new();
    for (name, bias) in layout.to_hf(biases, base)? {
        if base.get(&name).map_or(Ok(false), |before| same_values(&bias, before))? {
            continue;
        }
        let module = module_of(&name);
        // PEFT moves a module that has factors one level down.
        let level = if routers.contains(&format!("{module}.weight")) { ".base_layer" } else { "" };
        changed.insert(format!("{ROOT}{module}{level}.{}", leaf_of(&name)), bias);
    }
    Ok(BTreeMap::from_iter((!changed.is_empty()).then(|| (SOURCE.into(), changed))))
}

/// Puts the biases among the adapter's own tensors, for an export.
pub fn include_biases(adapter: &mut Adapter) {
    let Some(biases) = adapter.beside.remove(SOURCE) else { return };
    adapter.warnings.push(format!(
        "the adapter also holds the run's router biases ({}), which a serving engine may refuse or pass over; \
         `zoo merge lora` keeps them",
        some_of(biases.keys().map(|key| &key[ROOT.len()..]))
    ));
    adapter.tensors.extend(biases);
}
