//! A vision tower in a Megatron checkpoint.
//!
//! Trainers mostly keep transformers' modules, which every rank holds whole. Megatron-Bridge builds a few of
//! Megatron's own, which are cut among ranks and stacked as those of the language model are.

use serde_json::json;

use super::{Cut, Run};
use crate::checkpoint::Tensors;
use crate::config::Object;
use crate::error::Result;
use crate::model::hf::is_vision;
use crate::model::tower::{self, Stored, Tower};

/// Where a tower of Megatron's modules has its lists of them.
const LISTS: [&str; 2] = ["vision_model.decoder.layers.", "vision_model.decoder.deepstack_merger_list."];

/// The cut of each tensor of a tower, given all the names that the ranks' files hold.
pub fn tower_cuts<'a>(mut names: impl Iterator<Item = &'a String>) -> impl Fn(&str) -> Cut {
    // Its merger has the same names in transformers' module and in Megatron's.
    let is_of_megatron = names.any(|name| name.starts_with(LISTS[0]));
    move |name| {
        let mut names = name.rsplit('.');
        match (names.next().unwrap_or(name), names.next().unwrap_or_default()) {
            ("weight" | "bias", "linear_qkv" | "linear_fc1") if is_of_megatron => Cut::Rows,
            ("weight", "linear_proj" | "linear_fc2") if is_of_megatron => Cut::Columns,
            _ if name == "multi_modal_projector.proj.weight" => Cut::Rows,
            _ => Cut::Whole,
        }
    }
}

/// The tower's tensors, with a key for each module of a stack.
fn unstacked(tensors: &Tensors) -> Result<Tensors> {
    let mut all = Tensors::new();
    for (key, tensor) in tensors.iter().filter(|(key, _)| is_vision(key)) {
        let in_list = LISTS.iter().find_map(|list| Some((list, key.strip_prefix(list)?)));
        match in_list.filter(|(_, rest)| !rest.starts_with(|c: char| c.is_ascii_digit())) {
            Some((list, rest)) => {
                for index in 0..tensor.shape().first().copied().unwrap_or(0) {
                    all.insert(format!("{list}{index}.{rest}"), tensor.select(0, index)?);
                }
            }
            None => drop(all.insert(key.clone(), tensor.clone())),
        }
    }
    Ok(all)
}

impl Run<'_> {
    /// `tensors` are whole. None if they hold no tower that the pass knows.
    pub fn read_tower(&self, tensors: &Tensors) -> Result<Option<Tower>> {
        // Of all that concerns images, Megatron has an argument only for this.
        let sections = self.args.get("mrope_section");
        let overruling =
            sections.map(|sections| ("rope_parameters".into(), json!({"mrope_section": sections})));
        tower::read(
            &unstacked(tensors)?,
            self.source.config,
            &Object::from_iter(overruling),
            Stored::Megatron,
        )
    }
}
