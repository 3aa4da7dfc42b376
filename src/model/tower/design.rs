//! The entries of towers.yaml, which say how each model type's tower is built.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

use super::pixels::PixelForm;
use super::positions::Resampling;
use super::prompt::{Bidirectional, Sections};
use crate::config::Object;

static ENTRIES: LazyLock<BTreeMap<String, Object>> =
    LazyLock::new(|| serde_saphyr::from_str(include_str!("towers.yaml")).expect("a valid table"));

/// A value that the code fixes, or the key of config.json that has it.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Given<T> {
    Fixed(T),
    Key(String),
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FixedActivation {
    Gelu,
    GeluTanh,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Design {
    pub pixels: PixelForm,
    /// How many patches high and wide a cell is, which becomes one token.
    pub cell: Option<String>,
    /// Gives the cell in its place, for images of one size.
    pub tokens_per_image: Option<String>,
    pub root: String,
    pub embedding: Vec<StepDesign>,
    pub blocks: Option<Blocks>,
    /// The hidden state that the projector reads, as transformers counts them. Without it, the last.
    pub feature_layer: Option<String>,
    pub projector: Vec<StepDesign>,
    pub deepstack: Option<DeepStack>,
    /// Modules that the language model has no use for.
    #[serde(default)]
    pub unused: Vec<String>,
    /// Keys with which the code builds another tower, and the values that it is this one for.
    #[serde(default)]
    pub only: BTreeMap<String, Vec<Value>>,
    pub prompt: PromptDesign,
    pub defaults: Object,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepDesign {
    /// From 0..1 to -1..1.
    CentrePixels,
    /// A linear layer, or a convolution whose kernel covers just one row's values.
    Linear(String),
    /// One that reads a cell channel by channel, and not patch by patch.
    LinearByChannel(String),
    /// A bare matrix of [inputs, outputs].
    Transposed(String),
    /// The gate, the up projection and the activation.
    Gated(String, String, Given<FixedActivation>),
    Activation(Given<FixedActivation>),
    /// With its epsilon.
    Norm(NormKind, String, Given<f64>),
    WeightlessNorm(Given<f64>),
    /// Adds a learned grid.
    Positions(String, Resampling),
    /// Adds a learned row for the column and one for the row. The number is the axis that tells them apart.
    PositionsByAxis(String, usize),
    /// Puts the patches of each cell side by side.
    Merge,
    /// Takes their mean.
    Pool,
    TimesRootOfWidth,
    /// What is taken off, what then multiplies, and the key that switches this on.
    Standardise(String, String, String),
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NormKind {
    Layer,
    Rms,
    /// An RMSNorm whose scale is 1 plus the weight.
    ZeroCentred,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Blocks {
    pub list: String,
    pub depth: String,
    pub norm: NormKind,
    pub epsilon: Given<f64>,
    /// Before attention and before the MLP. A name that ends in `_` takes `weight` without a dot.
    pub norms: [String; 2],
    pub norms_after: Option<[String; 2]>,
    pub heads: String,
    pub key_heads: Option<String>,
    /// One module for all three, or one for each.
    pub qkv: Vec<String>,
    /// Whether the rows hold each head's query, key and value in turn, as Megatron's do.
    #[serde(default)]
    pub qkv_by_head: bool,
    pub head_norms: Option<[String; 2]>,
    #[serde(default)]
    pub normalised_values: bool,
    #[serde(default)]
    pub unscaled_scores: bool,
    pub rope: Option<RopeDesign>,
    pub windows: Option<Windows>,
    pub output: String,
    /// The up projection, after the gate if there is one.
    pub up: Vec<String>,
    pub activation: Given<FixedActivation>,
    pub down: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RopeDesign {
    pub axes: RopeAxes,
    pub base: Given<f64>,
    #[serde(default)]
    pub interleaved: bool,
}

/// How height and width share the pairs of a head.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RopeAxes {
    HeightThenWidth,
    /// The same, but they take turns at the frequencies of a whole head.
    AlternatingFrequencies,
    /// Width and height take turns, pair by pair.
    AlternatingAxes,
    /// Width turns the first half of a head as if it were a head, and height the second.
    HalfAHeadEach,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Windows {
    /// The side of a window and that of a patch, in pixels.
    pub pixels: String,
    pub patch: String,
    /// The blocks that see whole images.
    pub except: String,
}

/// Further projectors, whose results are added after the language model's first layers.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeepStack {
    /// The blocks that they read.
    pub after: String,
    pub list: String,
    pub steps: Vec<StepDesign>,
}

/// The settings of a [`PromptRules`](super::prompt::PromptRules).
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PromptDesign {
    pub image_token: String,
    pub filler: Option<String>,
    pub token_types: TokenTypes,
    pub mrope: Option<Sections>,
    pub bidirectional: Option<Bidirectional>,
    /// A key that must say `vision` for that.
    pub bidirectional_if: Option<String>,
}

/// The processor's name for the input that marks image tokens.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenTypes {
    TokenTypeIds,
    MmTokenTypeIds,
}

/// Whose files a tower is read from.
#[derive(Clone, Copy, PartialEq)]
pub enum Stored {
    HuggingFace,
    Megatron,
}

/// Objects are merged key by key, and all else is replaced.
fn changed(mut object: Object, changes: &Object) -> Object {
    for (key, change) in changes {
        let value = match (object.remove(key), change) {
            (Some(Value::Object(old)), Value::Object(new)) => changed(old, new).into(),
            _ => change.clone(),
        };
        object.insert(key.clone(), value);
    }
    object
}

fn entry(model_type: &str) -> Option<Object> {
    let mut own = ENTRIES.get(model_type)?.clone();
    let Some(like) = own.remove("like") else { return Some(own) };
    Some(changed(entry(like.as_str()?)?, &own))
}

/// The forms in which this type's tower may be stored. There are none if the passes do not know it.
pub fn designs(model_type: &str, stored: Stored) -> Vec<Design> {
    let Some(mut entry) = entry(model_type) else { return Vec::new() };
    let mut forms = |key| -> Vec<Object> {
        entry.remove(key).map_or(Vec::new(), |forms| serde_json::from_value(forms).expect("a list of forms"))
    };
    let (also, megatron) = (forms("also"), forms("megatron"));
    let forms = if stored == Stored::Megatron { megatron } else { [vec![Object::new()], also].concat() };
    let design = |form| serde_json::from_value(changed(entry.clone(), form).into()).expect("a valid design");
    forms.iter().map(design).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_entry_has_a_design_for_both_layouts() {
        for model_type in ENTRIES.keys() {
            for stored in [Stored::HuggingFace, Stored::Megatron] {
                assert!(!designs(model_type, stored).is_empty(), "{model_type}");
            }
        }
    }
}
