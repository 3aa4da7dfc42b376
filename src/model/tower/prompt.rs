//! Image tokens in a prompt: what takes their place, where RoPE puts them, and which tokens they see.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;

use super::images::row_by_row;
use super::{Images, Tower, TowerStage};
use crate::device::{Device, Matrix};
use crate::error::{Result, ensure};
use crate::model::Network;
use crate::model::blocks::GroupedAttention;
use crate::model::blocks::axial_rope::{AXES, AxialRope, Axis, Place};
use crate::model::inputs::{Argument, Inputs, Length};
use crate::model::layer::Block;
use crate::model::pass::Placement;

pub struct PromptRules {
    pub image_token: u32,
    /// The token that layers with an embedding of their own see in its place.
    pub filler: Option<u32>,
    /// The input that marks image tokens with 1.
    pub token_types: &'static str,
    /// M-RoPE, with the number of pairs for time, height and width.
    pub mrope: Option<(Sections, [usize; 3])>,
    pub bidirectional: Option<Bidirectional>,
}

/// How M-RoPE deals out the pairs of a head.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sections {
    Runs,
    /// The axes take turns, until height and width have their share.
    Interleaved,
}

/// In which layers an image's tokens all see one another.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bidirectional {
    /// In all, but they look no further back than a window.
    Always,
    /// The same, in the layers with a window.
    WithWindow,
    /// In all, whatever the window.
    Unbounded,
}

/// What the language model needs to know of the images in its one sequence.
pub struct ImageTokens {
    /// Their positions in the sequence.
    rows: Vec<usize>,
    /// What takes their embedding's place, and then what is added after each of the first layers.
    vectors: BTreeMap<TowerStage, Vec<f32>>,
    pub(in crate::model) placement: Placement,
    pub notes: Vec<String>,
}

impl Tower {
    pub fn token_types_argument(&self, shape: &[Length]) -> Argument {
        Argument::new(self.prompt.token_types, shape).optional()
    }

    /// Finds the image tokens among `ids`, and puts the filler in their place.
    pub fn place(
        &self,
        images: &Images,
        ids: &mut [u32],
        inputs: &Inputs,
        network: &Network,
    ) -> Result<ImageTokens> {
        let PromptRules { image_token, filler, token_types, .. } = self.prompt;
        let is_image: Vec<bool> = ids.iter().map(|&id| id == image_token).collect();
        let rows: Vec<usize> = (0..ids.len()).filter(|&row| is_image[row]).collect();
        let grids: Vec<[usize; 2]> = images.cell_grids(self.cell).collect();
        let expected: usize = grids.iter().map(|[high, wide]| high * wide).sum();
        ensure!(
            rows.len() == expected,
            "input_ids has the image token {image_token} {} times; expected {expected} for these images",
            rows.len();
            "use transformers' own processor, which repeats that token; a model's remote code may not"
        );
        let marked = inputs.has(token_types);
        ensure!(
            !marked || inputs.mask(token_types)? == is_image,
            "{token_types} must be 1 at just the image tokens"
        );
        let width = network.hidden_size();
        for outlet in &self.outlets {
            ensure!(
                outlet.width == width,
                "the {} gives {} values for a token of {width}",
                outlet.stage,
                outlet.width
            );
        }
        // The image token may lie beyond the vocabulary, as its embedding is never used.
        let filler = filler.unwrap_or(if (image_token as usize) < network.vocab() { image_token } else { 0 });
        rows.iter().for_each(|&row| ids[row] = filler);

        let (mut placement, mut notes) = (Placement::default(), Vec::new());
        let blocks = network.layers.iter().flat_map(|layer| layer.blocks());
        let mut attentions =
            blocks.filter_map(|block| if let Block::Grouped(block) = block { Some(block) } else { None });
        // The layers of these models have one RoPE, and one size of window.
        if let Some((sections, counts)) = self.prompt.mrope
            && let Some(GroupedAttention { rotary, .. }) = attentions.next()
        {
            let places = places(&is_image, &grids)?;
            let reach = places.iter().flatten().max().map_or(0, |last| *last as usize + 1);
            let frequencies = rotary.frequencies(reach);
            let pairs = sections.axes(counts, frequencies.len())?.into_iter().zip(frequencies).collect();
            placement.rope =
                Some(AxialRope { pairs, interleaved: rotary.interleaved, gain: rotary.gain() }.at(&places)?);
        }
        match self.prompt.bidirectional {
            Some(kind) if marked => {
                placement.full = (kind != Bidirectional::WithWindow).then(|| kind.ranges(&is_image, usize::MAX));
                placement.sliding = attentions.find_map(|block| block.window).map(|window| kind.ranges(&is_image, window));
            }
            Some(_) => notes.push(format!(
                "without {token_types}, image tokens see only earlier ones, as in transformers; the processor gives it"
            )),
            None => {}
        }
        Ok(ImageTokens { rows, vectors: BTreeMap::new(), placement, notes })
    }
}

impl Sections {
    /// The axis of each pair.
    fn axes(self, counts: [usize; 3], pairs: usize) -> Result<Vec<Axis>> {
        if let Self::Interleaved = self {
            let axis = |pair: usize| if pair / 3 < counts[pair % 3] { AXES[pair % 3] } else { Axis::Time };
            return Ok((0..pairs).map(axis).collect());
        }
        let total = counts.iter().fold(0usize, |total, count| total.saturating_add(*count));
        ensure!(total == pairs, "mrope_section is {counts:?}, and RoPE turns {pairs} pairs of a head");
        Ok(AXES.into_iter().zip(counts).flat_map(|(axis, count)| vec![axis; count]).collect())
    }
}

/// Text moves on along all axes. An image stands at one time, and the text goes on beyond its longer side.
fn places(is_image: &[bool], grids: &[[usize; 2]]) -> Result<Vec<Place>> {
    let (mut places, mut next, mut grids) = (Vec::new(), 0, grids.iter());
    while let Some(&starts_image) = is_image.get(places.len()) {
        let grid = if starts_image { grids.next().copied() } else { None }.unwrap_or([1, 1]);
        let own = is_image.get(places.len()..places.len() + grid[0] * grid[1]);
        ensure!(
            own.is_some_and(|own| own.iter().all(|&kind| kind == starts_image)),
            "input_ids has text among the {} tokens of one image",
            grid[0] * grid[1]
        );
        places.extend(row_by_row(grid).map(|[down, right]| [next, next + down as i32, next + right as i32]));
        next += grid[0].max(grid[1]) as i32;
    }
    Ok(places)
}

impl Bidirectional {
    /// The keys that each token sees.
    fn ranges(self, is_image: &[bool], window: usize) -> Vec<Range<usize>> {
        let mut ranges = Vec::new();
        for run in is_image.chunk_by(|one, next| *one && *next) {
            let (start, end) = (ranges.len(), ranges.len() + run.len());
            let latest = if self == Self::Unbounded { start } else { end };
            ranges.extend((start..end).map(|query| (query + 1).saturating_sub(window).min(latest)..end));
        }
        ranges
    }
}

impl ImageTokens {
    /// Keeps a result of the tower, if it is one for the language model.
    pub fn take(&mut self, device: &dyn Device, stage: TowerStage, x: &Matrix) -> Result<()> {
        if matches!(stage, TowerStage::Projector | TowerStage::DeepStack(_)) {
            self.vectors.insert(stage, device.values(x)?);
        }
        Ok(())
    }

    pub(in crate::model) fn has(&self, stage: TowerStage) -> bool {
        self.vectors.contains_key(&stage)
    }

    /// Writes a stage's vectors over the image tokens' rows of `all`.
    pub(in crate::model) fn write(&self, stage: TowerStage, all: &mut [f32], width: usize) {
        let vectors = self.vectors.get(&stage).into_iter().flat_map(|vectors| vectors.chunks(width));
        for (row, vector) in self.rows.iter().zip(vectors) {
            all[row * width..][..width].copy_from_slice(vector);
        }
    }
}
