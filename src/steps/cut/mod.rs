//! Makes a smaller model of a model, or one with more tokens.
//!
//! Each cut changes the config and the tensors, and the mapping then checks that the two still fit.
//! [`text`] and [`layers`] [`rename`] tensors, and [`sizes`] changes their shapes.

mod layer_keys;
mod layers;
mod rename;
mod sizes;
mod text;

use serde::{Deserialize, Serialize};

pub use self::layers::{MOST_LAYERS, keep_layers};
use super::merge::Report;
use crate::error::Result;
use crate::open::{Model, OpenOptions};

/// What to keep of a model. A quantized one stays quantized.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Cut {
    /// Keep the language model of a multimodal one, as a model of its own.
    pub text_only: bool,
    /// Keep these layers, counted from 0, in this order.
    pub layers: Option<Vec<usize>>,
    /// Keep the first so many routed experts of each layer.
    pub experts: Option<usize>,
    /// The rows of the embedding and the head. New ones start at the mean of the others.
    pub vocab_size: Option<usize>,
}

impl Cut {
    pub(crate) fn apply(&self, model: &mut Model, options: &OpenOptions) -> Result<Report> {
        let mut report = Report::default();
        model.check()?;
        if self.text_only {
            report.extend(text::keep_text_model(model, options)?);
        }
        if let Some(layers) = &self.layers {
            report.extend(keep_layers(model, layers, options)?);
        }
        if let Some(experts) = self.experts {
            report.extend(sizes::keep_experts(model, experts)?);
        }
        if let Some(rows) = self.vocab_size {
            report.extend(sizes::resize_vocabulary(model, rows)?);
        }
        Ok(report)
    }
}
