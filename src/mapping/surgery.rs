//! Turns a language model's layout into a classifier's or a backbone's: its head goes, and its prefix may.

use std::collections::HashMap;

use super::layout::{Ignored, Layout, Rule, Slot};
use super::terms::{Head, Role, Section, Side};
use crate::checkpoint::{Tensors, module_of};

const EMBEDDING: &str = "embedding.word_embeddings.weight";
pub(super) const OUTPUT_LAYER: &str = "output_layer";

pub(super) fn has_role(rule: &Rule, role: Role) -> bool {
    rule.role == role && rule.section == Section::Language
}

fn hf_names(rule: &Rule) -> impl Iterator<Item = String> {
    rule.hf.iter().flat_map(|form| &form.slots).map(|slot| slot.name(0))
}

impl Layout {
    /// Whether the family has a rule of its own for `module`, or for a head that is not the vocabulary's.
    pub(super) fn states_classifier(&self, module: &str) -> bool {
        let size = |rule: &Rule| rule.hf[0].slots[0].shape().into_iter().fold(1, usize::saturating_mul);
        let vocabulary = self.embedding().map(size);
        let is_classifier = |rule: &Rule| {
            module_of(&rule.hf[0].slots[0].pattern) == module
                || (has_role(rule, Role::Head) && Some(size(rule)) != vocabulary)
        };
        self.rules.iter().any(is_classifier)
    }

    pub(super) fn embedding(&self) -> Option<&Rule> {
        self.rules.iter().find(|rule| has_role(rule, Role::Embedding))
    }

    /// What stands before the embedding's key in a multimodal model, and how wide the embedding is.
    pub(super) fn prefix_and_width(&self) -> Option<(String, usize)> {
        let embedding = self.embedding()?;
        let key = embedding.sharded[0].slots[0].name(0);
        let width = *embedding.hf[0].slots[0].shape().last()?;
        Some((key.strip_suffix(EMBEDDING).unwrap_or_default().to_owned(), width))
    }

    /// The Hugging Face names of a language model's head, be it a rule's or a copy of the embedding.
    pub(super) fn vocabulary_heads(&self) -> Vec<String> {
        let embedding: Vec<String> = self.embedding().into_iter().flat_map(hf_names).collect();
        let copies = self.aliases_on(Side::Hf);
        let tied = copies.filter(|alias| alias.section == Section::Language && embedding.contains(&alias.of));
        let untied = self.rules.iter().filter(|rule| has_role(rule, Role::Head)).flat_map(hf_names);
        untied.chain(tied.map(|alias| alias.name.clone())).collect()
    }

    /// Takes out the language model's head. Where a checkpoint still has it, loaders pass over it, and so does zoo.
    pub(super) fn remove_vocabulary_head(&mut self, successor: Head) {
        let heads = self.vocabulary_heads();
        let is_of_head = |name: &String| heads.iter().any(|head| module_of(head) == module_of(name));
        let removed = self.rules.extract_if(.., |rule| hf_names(rule).any(|name| is_of_head(&name)));
        let removed: Vec<Rule> = removed.collect();
        let patterns = removed.iter().flat_map(hf_names);
        let leftover = |pattern, section| Ignored { pattern, section, is_leftover: true };
        self.ignored.extend(patterns.map(|pattern| leftover(pattern, Section::Language)));
        let copies = self.aliases.extract_if(.., |alias| {
            alias.side == Side::Hf && (heads.contains(&alias.name) || heads.contains(&alias.of))
        });
        self.ignored.extend(copies.map(|alias| leftover(alias.name, alias.section)));
        if successor.is_scores() {
            // A value head is a plain `nn.Linear`, with no `_extra_state`, and repeats no embedding.
            self.states.retain(|state| !state.module.ends_with(OUTPUT_LAYER));
            self.aliases.retain(|alias| !module_of(&alias.name).ends_with(OUTPUT_LAYER));
        }
        self.head = successor;
    }

    /// Hugging Face tensors in their own forms, under the names of `other`: this layout with or without the prefix.
    pub fn rename(&self, tensors: &Tensors, other: &Self) -> Tensors {
        let names = |layout: &Self| -> Vec<String> {
            let slots = layout.rules.iter().flat_map(|rule| &rule.hf).flat_map(|form| &form.slots);
            let copies = layout.aliases_on(Side::Hf).map(|alias| alias.name.clone());
            slots.flat_map(Slot::names).chain(copies).collect()
        };
        let new_names: HashMap<String, String> = names(self).into_iter().zip(names(other)).collect();
        let renamed = |name: &String| new_names.get(name).unwrap_or(name).clone();
        tensors.iter().map(|(name, tensor)| (renamed(name), tensor.clone())).collect()
    }

    /// Takes `prefix` off every Hugging Face name that has it.
    pub(super) fn make_bare(&mut self, prefix: &str) {
        let start = format!("{prefix}.");
        let slots = self.rules.iter_mut().flat_map(|rule| &mut rule.hf).flat_map(|form| &mut form.slots);
        let copies = self.aliases.iter_mut().filter(|alias| alias.side == Side::Hf);
        let names = slots
            .map(|slot| &mut slot.pattern)
            .chain(copies.flat_map(|alias| [&mut alias.name, &mut alias.of]))
            .chain(self.ignored.iter_mut().map(|ignored| &mut ignored.pattern));
        for name in names.filter(|name| name.starts_with(&start)) {
            name.drain(..start.len());
        }
    }
}
