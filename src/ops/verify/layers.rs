//! Sums up a comparison of weights by layer.

use std::collections::BTreeMap;

use serde::Serialize;

use super::weights::Comparison;
use crate::mapping::Section;

#[derive(Debug, Serialize)]
pub struct LayerError {
    pub name: String,
    /// Its number, if it is a decoder layer.
    pub layer: Option<usize>,
    /// The largest relative error of a tensor.
    pub error: f64,
    /// How many tensors are out of bounds.
    pub differing: usize,
}

/// Where a tensor acts, in the order of a forward pass.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Embedding,
    Layer(usize),
    Output,
    Apart(Section),
}

impl Place {
    pub fn of(name: &str, section: Section) -> Self {
        match name.split('.').find_map(|word| word.parse().ok()) {
            _ if section != Section::Language => Self::Apart(section),
            Some(layer) => Self::Layer(layer),
            None if name.contains("embed") => Self::Embedding,
            None => Self::Output,
        }
    }

    fn without_error(self) -> LayerError {
        let (name, layer) = match self {
            Self::Embedding => ("embedding".into(), None),
            Self::Layer(layer) => (format!("layer {layer}"), Some(layer)),
            Self::Output => ("output".into(), None),
            Self::Apart(section) => (section.describe().into(), None),
        };
        LayerError { name, layer, error: 0.0, differing: 0 }
    }
}

pub fn by_layer(comparison: &Comparison, names: &[&str], place: impl Fn(&str) -> Place) -> Vec<LayerError> {
    let mut layers = BTreeMap::new();
    for at in names.iter().map(|name| place(name)) {
        layers.entry(at).or_insert_with(|| at.without_error());
    }
    for (findings, differing) in [(&comparison.differing, 1), (&comparison.tolerated, 0)] {
        for finding in findings {
            layers.entry(place(&finding.name)).and_modify(|layer| {
                let error = finding.errors.as_ref().map_or(f64::INFINITY, |errors| errors.relative_error);
                layer.error = layer.error.max(error);
                layer.differing += differing;
            });
        }
    }
    layers.into_values().collect()
}
