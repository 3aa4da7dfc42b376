//! Which of the decoder's layers a tensor belongs to, by its Hugging Face name.

use super::Model;
use crate::mapping::Section;

#[derive(Default)]
pub struct Layers {
    /// What stands before a layer's number, such as `model.layers.`.
    pub prefix: String,
    /// Without the MTP layers, which may be numbered on from these.
    pub count: usize,
}

/// What stands before the first number in a name.
fn prefix_of(name: &str) -> Option<&str> {
    let is_number =
        |at: &usize| name[*at..].split('.').next().is_some_and(|word| word.parse::<usize>().is_ok());
    name.match_indices('.').map(|(dot, _)| dot + 1).find(is_number).map(|at| &name[..at])
}

impl Layers {
    /// Without a mapping, they are the list that has the largest tensor.
    pub fn of(model: &Model) -> Self {
        let tensors = &model.checkpoint.tensors;
        let names: Vec<String> = match &model.mapped {
            Ok(mapped) => {
                let rules = mapped.layout.rules.iter().filter(|rule| rule.section == Section::Language);
                let in_layers = rules.filter(|rule| rule.layer.is_some_and(|layer| layer.pipelined));
                in_layers.map(|rule| rule.hf[0].slots[0].name(0)).collect()
            }
            Err(_) => tensors.keys().cloned().collect(),
        };
        let size = |name: &&String| tensors.get(*name).map(|tensor| tensor.elements());
        let largest = names.iter().filter(|name| prefix_of(name).is_some()).max_by_key(size);
        let mut layers =
            Self { prefix: largest.and_then(|name| prefix_of(name)).unwrap_or_default().into(), count: 0 };
        layers.count = names
            .iter()
            .filter_map(|name| layers.of_tensor(name))
            .max()
            .map_or(0, |last| last.saturating_add(1));
        layers
    }

    /// A tensor's layer, and the rest of its name.
    pub fn split<'a>(&self, name: &'a str) -> Option<(usize, &'a str)> {
        let (number, rest) = name.strip_prefix(&self.prefix)?.split_once('.')?;
        Some((number.parse().ok()?, rest))
    }

    pub fn of_tensor(&self, name: &str) -> Option<usize> {
        self.split(name).map(|(layer, _)| layer)
    }

    /// The name of the same tensor in another layer.
    pub fn renumbered(&self, name: &str, layer: usize) -> String {
        self.split(name).map_or(name.to_owned(), |(_, rest)| format!("{}{layer}.{rest}", self.prefix))
    }
}
