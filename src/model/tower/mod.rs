//! Vision towers: from the patches of images to the vectors that take the place of image tokens.
//!
//! A [`Tower`] embeds each patch, runs the same [`Layer`]s as a language model with no causal mask, and
//! then *projects* each *cell* of neighbouring patches to one token. Towers differ in the order of a few
//! [`Step`]s and in their names, so each is an entry of towers.yaml: a [`design`], which [`read`] follows.
//!
//! [`pixels`] makes [`Images`] of a processor's tensors, [`run`] computes, and [`prompt`] hands the
//! result to the language model.

mod design;
mod images;
mod pixels;
mod positions;
mod prompt;
mod read;
mod run;

use std::fmt;

pub use self::design::Stored;
pub use self::images::Images;
use self::pixels::PixelForm;
use self::positions::LearnedPositions;
pub use self::prompt::ImageTokens;
use self::prompt::PromptRules;
pub use self::read::read;
pub use self::run::run;
use super::adapter::{Factors, attach_all};
use super::blocks::axial_rope::AxialRope;
use super::blocks::{Nonlinearity, Projection};
use super::layer::Layer;
use crate::device::Norm;
use crate::error::Result;
use crate::tensor::Tensor;

/// A tower, ready to run. Building one reads no weights.
pub struct Tower {
    pixels: PixelForm,
    /// The shape of one patch's pixels.
    patch: Vec<usize>,
    /// How many patches high and wide a cell is.
    cell: [usize; 2],
    embedding: Vec<Step>,
    /// How many values a patch has in the blocks.
    width: usize,
    blocks: Vec<TowerBlock>,
    rope: Option<AxialRope>,
    /// In the order in which they are reached.
    outlets: Vec<Outlet>,
    prompt: PromptRules,
}

struct TowerBlock {
    layer: Layer,
    /// A patch sees only those in its own square of so many cells a side. Without it, its whole image.
    window: Option<usize>,
}

/// Makes vectors for the language model, of the hidden state after so many blocks.
struct Outlet {
    after: usize,
    stage: TowerStage,
    steps: Vec<Step>,
    width: usize,
}

#[allow(clippy::large_enum_variant)]
enum Step {
    Project(Projection),
    Apply(Nonlinearity),
    Normalise(Norm),
    /// Takes the first off each row, and multiplies by the second.
    Standardise([Tensor; 2]),
    AddPositions(LearnedPositions),
    /// From here on, a row is a cell: its patches side by side, or their mean.
    Merge,
    Pool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TowerStage {
    Embedding,
    Block(usize),
    /// What is added after this layer of the language model.
    DeepStack(usize),
    Projector,
}

/// A tensor's name as towers.yaml has it.
fn bare(name: &str) -> String {
    name.strip_prefix("model.").unwrap_or(name).to_owned()
}

impl fmt::Display for TowerStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedding => f.write_str("vision embedding"),
            Self::Block(index) => write!(f, "vision block {index}"),
            Self::DeepStack(index) => write!(f, "vision DeepStack merger {index}"),
            Self::Projector => f.write_str("vision projector"),
        }
    }
}

impl Tower {
    /// The shape of what each stage makes of these images.
    pub fn stages(&self, images: &Images) -> Vec<(TowerStage, [usize; 2])> {
        let cells = images.cell_grids(self.cell).map(|[high, wide]| high * wide).sum();
        let inner = [TowerStage::Embedding].into_iter().chain((0..self.blocks.len()).map(TowerStage::Block));
        let inner = inner.map(|stage| (stage, [images.count_patches(), self.width]));
        inner.chain(self.outlets.iter().map(|outlet| (outlet.stage, [cells, outlet.width]))).collect()
    }

    /// Runs adapters beside the weights. It cannot where a layer has bounds, or was rearranged.
    pub fn adapt(&mut self, adapters: &Factors) -> Result<()> {
        let steps =
            self.embedding.iter_mut().chain(self.outlets.iter_mut().flat_map(|outlet| &mut outlet.steps));
        let outer = steps
            .filter_map(|step| if let Step::Project(projection) = step { Some(projection) } else { None });
        let all = outer.chain(self.blocks.iter_mut().flat_map(|block| block.layer.projections_mut()));
        let adapters = adapters.iter().map(|(name, factors)| (bare(name), factors.clone())).collect();
        attach_all(all.filter(|projection| projection.bounds.is_empty()), &adapters)
    }

    /// Whether the two can run side by side.
    pub fn is_sized_like(&self, other: &Self) -> bool {
        let sizes = |tower: &Self| {
            let outlets =
                Vec::from_iter(tower.outlets.iter().map(|outlet| (outlet.after, outlet.stage, outlet.width)));
            (tower.patch.clone(), tower.cell, tower.width, tower.blocks.len(), outlets)
        };
        sizes(self) == sizes(other)
    }

    /// The most patches high and wide that it has positions for.
    fn largest_grid(&self) -> Option<[usize; 2]> {
        self.embedding.iter().find_map(|step| match step {
            Step::AddPositions(positions) => positions.largest_grid(),
            _ => None,
        })
    }
}
