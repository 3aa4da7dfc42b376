//! The terms that a file's syntax, a setting and a layout share.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};

/// What a model ends in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Head {
    /// A language model's: a logit for each token.
    #[default]
    Vocabulary,
    /// A classifier's, such as a reward model or a critic.
    Scores { labels: usize, bias: bool },
    /// A backbone has none, and gives its last hidden states.
    Absent,
}

/// Whose layout the sharded side is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Framework {
    #[default]
    Megatron,
    Slime,
    Paddle,
    /// Only read.
    Torchtitan,
    /// Megatron-Bridge.
    Bridge,
    Miles,
    /// The single file of a diffusion model.
    Comfyui,
}

impl Framework {
    pub const ALL: [Self; 7] = [
        Self::Megatron,
        Self::Slime,
        Self::Paddle,
        Self::Torchtitan,
        Self::Bridge,
        Self::Miles,
        Self::Comfyui,
    ];

    /// The framework whose layout this one has, unless a mapping says otherwise: miles has slime's.
    pub fn parent(self) -> Self {
        match self {
            Self::Bridge => Self::Megatron,
            Self::Miles => Self::Slime,
            other => other,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Megatron => "megatron",
            Self::Slime => "slime",
            Self::Paddle => "paddle",
            Self::Torchtitan => "torchtitan",
            Self::Bridge => "bridge",
            Self::Miles => "miles",
            Self::Comfyui => "comfyui",
        }
    }
}

impl fmt::Display for Framework {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What a tensor is for. The quantizers choose by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Embedding,
    Head,
    Norm,
    Linear,
    /// A linear layer that is never quantized.
    Precise,
    /// A linear layer of the routed experts.
    Expert,
    Router,
    /// Never narrowed.
    RouterBias,
    /// Integers, which no optimizer changes.
    Indices,
    Bias,
    Param,
}

/// A part of a model. Apart from the language model, a checkpoint has all of a section or none of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Section {
    #[default]
    Language,
    Mtp,
    /// Indexers of attention that a trainer stores beside its language model.
    Indexer,
    Vision,
    /// A further tower, of which zoo knows only what its mapping says: `section audio`. The name
    /// is held in place and padded with zeros, so that a section can be copied.
    Named([u8; Section::MAX_NAME]),
}

impl Section {
    pub(super) const MAX_NAME: usize = 24;

    /// The section that `section NAME` opens, if that is a valid name.
    pub(super) fn from_name(name: &str) -> Option<Self> {
        let mut padded = [0; Self::MAX_NAME];
        padded.get_mut(..name.len())?.copy_from_slice(name.as_bytes());
        match name {
            "mtp" => Some(Self::Mtp),
            "indexer" => Some(Self::Indexer),
            "vision" => Some(Self::Vision),
            _ if name == "language" || name.contains(char::is_uppercase) => None,
            _ => Some(Self::Named(padded)),
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Language => "language",
            Self::Mtp => "mtp",
            Self::Indexer => "indexer",
            Self::Vision => "vision",
            Self::Named(padded) => str::from_utf8(padded).unwrap_or_default().trim_end_matches('\0'),
        }
    }

    pub fn describe(self) -> String {
        match self {
            Self::Language => "language model".into(),
            Self::Mtp => "MTP layers".into(),
            Self::Indexer => "indexers".into(),
            Self::Vision => "vision tower".into(),
            Self::Named(_) => format!("{} section", self.name()),
        }
    }

    pub fn is_named(self) -> bool {
        matches!(self, Self::Named(_))
    }

    /// Whether it stands beside the language model.
    pub fn is_tower(self) -> bool {
        self == Self::Vision || self.is_named()
    }

    /// Whether a trainer's model for text alone lacks it.
    pub fn goes_with_towers(self) -> bool {
        self == Self::Indexer || self.is_tower()
    }

    /// Whether it lies in the decoder's layers on the Hugging Face side.
    pub fn is_of_the_decoder(self) -> bool {
        matches!(self, Self::Language | Self::Indexer)
    }
}

impl Serialize for Section {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// The left or the right of `<=>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Hf,
    Sharded,
}

/// Which parallelism cuts a part of an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    Tp,
    Etp,
    Ep,
    /// As `Tp`, after padding.
    Vocab,
}

impl Mark {
    /// The parallel size, as messages call it.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Tp | Self::Vocab => "TP",
            Self::Etp => "expert TP",
            Self::Ep => "EP",
        }
    }
}

/// A part of an axis.
#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub len: usize,
    pub mark: Option<Mark>,
    /// Whether it is groups of unlike parts, as fused QKV is. Ranks may then cut through a group.
    pub grouped: bool,
}

impl Segment {
    /// The length of an axis.
    pub fn total(axis: &[Self]) -> usize {
        axis.iter().map(|segment| segment.len).sum()
    }
}

/// Whether Megatron's keys have the layer's number, or their tensors an axis for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum LayerKeys {
    /// One key for all layers.
    Stacked,
    /// A key for each layer.
    PerLayer,
}

/// A layer's place in its list, such as 7 of the 48 `decoder.layers`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    pub index: usize,
    pub count: usize,
    /// Whether pipeline stages share these layers out.
    pub pipelined: bool,
    /// Whether the sharded side has an axis for the layers, and no layer number in its keys.
    pub stacked: bool,
    /// Where its number stands in a sharded key, or would if it were not stacked: 15 in `decoder.layers.7.mlp`.
    pub offset: usize,
    /// Its place among the layers that it would be stacked with, and how many those are. Under `stack by`
    /// they are fewer than all.
    pub place: usize,
    pub height: usize,
}

impl Layer {
    /// If it is stacked, the same with the `index` and `count` that it has within its stack.
    pub fn in_stack(self) -> Option<Self> {
        self.stacked.then_some(Self { index: self.place, count: self.height, ..self })
    }
}
