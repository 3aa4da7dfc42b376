//! What a comparison of weights found, tensor by tensor and layer by layer.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::causes::Cause;
use crate::forward::TensorType;
use crate::mapping::Section;

#[derive(Debug, Default, Serialize)]
pub struct Comparison {
    pub compared: usize,
    pub equal: usize,
    /// The bounds that were applied.
    pub tolerances: BTreeSet<String>,
    /// Out of bounds, or on one side only. In the order of the layers.
    pub differing: Vec<Finding>,
    /// Not equal, but within bounds. The largest error comes first.
    pub tolerated: Vec<Finding>,
    pub layers: Vec<LayerError>,
    /// For each side, how many values of a tensor are NaN or infinite. The report lists them as damage.
    #[serde(skip)]
    pub(super) non_finite: [BTreeMap<String, usize>; 2],
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub name: String,
    pub a: Option<TensorType>,
    pub b: Option<TensorType>,
    /// Absent unless both sides have the tensor in one shape.
    pub errors: Option<Errors>,
    pub cause: Option<Cause>,
}

#[derive(Debug, Serialize)]
pub struct Errors {
    pub elements: usize,
    pub differing_elements: usize,
    /// The norm of the difference over that of the original.
    pub relative_error: f64,
    pub max_abs_error: f32,
    /// The element furthest out of bounds or, where there are none, the first that differs.
    pub example: Option<Example>,
}

#[derive(Debug, Serialize)]
pub struct Example {
    pub index: Vec<usize>,
    pub a: f32,
    pub b: f32,
}

#[derive(Debug, Serialize)]
pub struct LayerError {
    pub name: String,
    /// Its number, if it is a decoder layer.
    pub layer: Option<usize>,
    /// The largest relative error of a tensor.
    pub error: f64,
    /// How many tensors are out of bounds.
    #[serde(rename = "differing_count")]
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
            _ if !section.is_of_the_decoder() => Self::Apart(section),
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
            Self::Apart(section) => (section.describe(), None),
        };
        LayerError { name, layer, error: 0.0, differing: 0 }
    }
}

impl Finding {
    /// It is infinite for a tensor that is missing or has another shape.
    pub(super) fn relative_error(&self) -> f64 {
        self.errors.as_ref().map_or(f64::INFINITY, |errors| errors.relative_error)
    }
}

impl Comparison {
    /// The findings summed up for each place that one of the compared `names` has.
    pub(super) fn by_layer(&self, names: &[&str], place: impl Fn(&str) -> Place) -> Vec<LayerError> {
        let mut layers = BTreeMap::new();
        for at in names.iter().map(|name| place(name)) {
            layers.entry(at).or_insert_with(|| at.without_error());
        }
        for (findings, differing) in [(&self.differing, 1), (&self.tolerated, 0)] {
            for finding in findings {
                layers.entry(place(&finding.name)).and_modify(|layer| {
                    layer.error = layer.error.max(finding.relative_error());
                    layer.differing += differing;
                });
            }
        }
        layers.into_values().collect()
    }
}
