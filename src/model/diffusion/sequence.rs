//! The inputs of a step, and the one sequence that they make.
//!
//! The text encoder leaves *slots* for the images that it saw, and slots for the target image follow the
//! text. Each slot becomes four latents. A token sees those before it, and all of its own image.

use std::ops::Range;

use super::Transformer;
use crate::checkpoint::Tensors;
use crate::error::{Result, ensure};
use crate::model::blocks::axial_rope::Place;
use crate::model::inputs::Length::{Named, Of};
use crate::model::inputs::{Argument, BATCH, Inputs, MOST_ROWS};
use crate::model::tokens::seeded_values;

const LATENTS: &str = "hidden_states";
const TEXT: &str = "encoder_hidden_states";
const TEXT_MASK: &str = "encoder_hidden_states_mask";
const TIME: &str = "timestep";
const SHAPES: &str = "img_shapes";
const SLOTS: &str = "img_mask";
const LATENTS_IN_A_SLOT: usize = 4;
/// diffusers has angles for these positions.
const POSITIONS: Range<i32> = -1024..8192;

/// Samples of one layout.
pub struct Batch {
    pub(super) tokens: Vec<Token>,
    pub(super) samples: Vec<Sample>,
}

pub(super) struct Sample {
    pub latents: Vec<f32>,
    pub text: Vec<f32>,
    /// Whether each row of `text` is more than padding.
    pub is_valid: Vec<bool>,
    pub time: f32,
}

#[derive(Clone, Copy)]
pub(super) struct Token {
    /// Which image it is part of. The last is the target.
    pub image: Option<usize>,
    /// Its row among the latents, or among the text.
    pub source: usize,
    pub place: Place,
}

impl Batch {
    /// From the arguments of diffusers' `forward`.
    pub fn of_tensors(tensors: Tensors, transformer: &Transformer) -> Result<Self> {
        let (channels, context) = (transformer.latents_in.inputs(), transformer.text_in.up.inputs());
        let (batch, text) = (Named(BATCH), Named("text tokens"));
        let arguments = [
            Argument::new(LATENTS, &[batch, Named("latents"), Of(channels)]),
            Argument::new(TEXT, &[batch, text, Of(context)]),
            Argument::new(TIME, &[batch]),
            Argument::new(SHAPES, &[batch, Named("images"), Of(3)]),
            Argument::new(SLOTS, &[batch, Named("text tokens and the target's slots")]),
            Argument::new(TEXT_MASK, &[batch, text]).optional(),
        ];
        let inputs = Inputs::new(tensors, &arguments)?;
        let (count, latents, text) =
            (inputs.length(BATCH), inputs.length("latents"), inputs.length("text tokens"));
        ensure!(count * (latents + text) <= MOST_ROWS, "the inputs have more than {MOST_ROWS} tokens");
        let (shapes, slots) =
            (shared(inputs.sizes(SHAPES)?, count, SHAPES)?, shared(inputs.mask(SLOTS)?, count, SLOTS)?);
        let shapes: &[[usize; 3]] = shapes.as_chunks().0;
        ensure!(shapes.iter().all(|shape| shape[0] == 1), "{SHAPES} must give each image one frame");
        let grids: Vec<[usize; 2]> = shapes.iter().map(|&[_, high, wide]| [high, wide]).collect();
        let expected = grids.iter().fold(0usize, |sum, [high, wide]| sum.saturating_add(high * wide));
        ensure!(latents == expected, "{LATENTS} has {latents} latents; expected the {expected} of {SHAPES}");
        let tokens = lay_out(&slots, text, &grids)?;

        let is_valid = if inputs.has(TEXT_MASK) { inputs.mask(TEXT_MASK)? } else { vec![true; count * text] };
        let times = inputs.floats(TIME)?;
        ensure!(
            times.iter().all(|time| (0.0..=1.0).contains(time)),
            "{TIME} must be from 0 to 1"; "divide the scheduler's by 1000, as the pipeline does"
        );
        let (all_latents, all_text) = (inputs.floats(LATENTS)?, inputs.floats(TEXT)?);
        let sample = |(index, time): (usize, f32)| Sample {
            latents: all_latents[index * latents * channels..][..latents * channels].to_vec(),
            text: all_text[index * text * context..][..text * context].to_vec(),
            is_valid: is_valid[index * text..][..text].to_vec(),
            time,
        };
        Ok(Self { tokens, samples: times.into_iter().enumerate().map(sample).collect() })
    }

    /// An edit of a small image, in random values that are the same on every machine.
    pub fn seeded(transformer: &Transformer, seed: u64) -> Result<Self> {
        let (text, grids) = (24, [[2, 6], [8, 6]]);
        let slots = [vec![false; 9], vec![true; 3], vec![false; 12], vec![true; 12]].concat();
        let latents: usize = grids.iter().map(|[high, wide]| high * wide).sum();
        let sample = Sample {
            latents: seeded_values(seed, latents * transformer.latents_in.inputs()),
            text: seeded_values(!seed, text * transformer.text_in.up.inputs()),
            is_valid: vec![true; text],
            time: 0.625,
        };
        Ok(Self { tokens: lay_out(&slots, text, &grids)?, samples: vec![sample] })
    }

    /// How many samples it has, and how many tokens each.
    pub fn shape(&self) -> [usize; 2] {
        [self.samples.len(), self.tokens.len()]
    }
}

/// The part of `all` that each of `count` samples has alike.
fn shared<T: Clone + PartialEq>(all: Vec<T>, count: usize, name: &str) -> Result<Vec<T>> {
    let first = &all[..all.len() / count];
    ensure!(all.chunks(first.len()).all(|own| own == first), "{name} must be the same for all samples");
    Ok(first.to_vec())
}

/// Text moves on along all axes. An image stands at one time, with its centre at 0, and what follows
/// goes on beyond its longer side.
fn lay_out(slots: &[bool], text: usize, grids: &[[usize; 2]]) -> Result<Vec<Token>> {
    let areas: Vec<usize> = grids.iter().map(|[high, wide]| high * wide).collect();
    let (added, latents) = (areas[areas.len() - 1] / LATENTS_IN_A_SLOT, areas.iter().sum::<usize>());
    ensure!(
        slots.len() == text + added && !slots[text..].contains(&false),
        "{SLOTS} has {} entries; expected {text} for the text, and then {added} ones for the target image",
        slots.len()
    );
    let marked = slots.iter().filter(|slot| **slot).count();
    ensure!(
        marked * LATENTS_IN_A_SLOT == latents,
        "{SLOTS} marks {marked} slots; expected one for every {LATENTS_IN_A_SLOT} of the {latents} latents"
    );
    // The row of the text that each token is, unless it is a latent.
    let expand =
        |(row, &slot): (usize, &bool)| if slot { vec![None; LATENTS_IN_A_SLOT] } else { vec![Some(row)] };
    let rows: Vec<Option<usize>> = slots.iter().enumerate().flat_map(expand).collect();
    let (mut tokens, mut next, mut image, mut first_latent) = (Vec::new(), 0, 0, 0);
    while let Some(&row) = rows.get(tokens.len()) {
        if let Some(source) = row {
            tokens.push(Token { image: None, source, place: [next; 3] });
            next += 1;
            continue;
        }
        let ([high, wide], area) = (grids[image], areas[image]);
        let is_whole = rows[tokens.len()..][..area].iter().all(Option::is_none);
        ensure!(is_whole, "{SLOTS} has text among the slots of image {image}");
        let centred = |index: usize, size: usize| index as i32 - size.div_ceil(2) as i32;
        tokens.extend((0..area).map(|index| Token {
            image: Some(image),
            source: first_latent + index,
            place: [next, centred(index / wide, high), centred(index % wide, wide)],
        }));
        next += high.max(wide) as i32;
        first_latent += area;
        image += 1;
    }
    let is_reached =
        tokens.iter().flat_map(|token| token.place).all(|position| POSITIONS.contains(&position));
    ensure!(is_reached, "the text and the images reach beyond the model's positions, {POSITIONS:?}");
    Ok(tokens)
}

impl Sample {
    /// An order of the tokens with the padding last, since nothing sees it, and the keys that each then sees.
    pub fn arrange(&self, tokens: &[Token]) -> (Vec<usize>, Vec<Range<usize>>) {
        let (mut seen, mut padding, mut index) = (Vec::new(), Vec::new(), 0);
        for together in tokens.chunk_by(|one, next| one.image.is_some() && one.image == next.image) {
            let own = index..index + together.len();
            index = own.end;
            if together[0].image.is_none() && !self.is_valid[together[0].source] {
                padding.push((own.start, 0..seen.len()));
            } else {
                let end = seen.len() + together.len();
                seen.extend(own.map(|token| (token, 0..end)));
            }
        }
        seen.into_iter().chain(padding).unzip()
    }
}
