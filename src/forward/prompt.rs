//! What a language model is run on: tokens, or a processor's tensors with images among them.

use super::file::INPUT_IDS;
use super::tower;
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Result, ensure};
use crate::model::inputs::{Argument, Inputs, Length, MOST_ROWS};
use crate::model::tower::{ImageTokens, Images, Tower};
use crate::model::{Network, Tokens};
use crate::open::Model;

const MASK: &str = "attention_mask";

pub struct Prompt {
    /// As they were given.
    pub ids: Vec<u32>,
    /// As the language model reads them.
    pub tokens: Tokens,
    pub images: Option<(Tower, Images, ImageTokens)>,
}

impl Prompt {
    pub fn of_text(ids: Vec<u32>) -> Self {
        Self { tokens: Tokens::sequence(ids.clone()), ids, images: None }
    }

    pub fn of_tensors(tensors: Tensors, model: &Model, network: &Network) -> Result<Self> {
        let shape = [Length::Of(1), Length::Named("tokens")];
        let mut arguments = vec![Argument::new(INPUT_IDS, &shape), Argument::new(MASK, &shape).optional()];
        // Text runs whatever the tower is like.
        let is_text = tensors.contains_key(INPUT_IDS)
            && tensors.keys().all(|name| [INPUT_IDS, MASK].contains(&&**name));
        let tower = if is_text { None } else { tower(model)? };
        if let Some(tower) = &tower {
            arguments.push(tower.token_types_argument(&shape));
            arguments.extend(tower.image_arguments());
        }
        ensure!(
            tower.is_some() || !tensors.contains_key("pixel_values"),
            "the inputs have pixel_values, and the checkpoint has no vision tower that the forward pass runs";
            "give {INPUT_IDS} alone"
        );
        let inputs = Inputs::new(tensors, &arguments)?;
        ensure!(inputs.length("tokens") <= MOST_ROWS, "{INPUT_IDS} has more than {MOST_ROWS} tokens");
        ensure!(
            !inputs.has(MASK) || !inputs.mask(MASK)?.contains(&false),
            "{MASK} marks padding"; "give one sequence without padding"
        );
        let id = |id: i64| {
            u32::try_from(id).ok().with_context(|| format!("{INPUT_IDS} holds {id}, which is no token"))
        };
        let mut prompt =
            Self::of_text(inputs.integers(INPUT_IDS)?.into_iter().map(id).collect::<Result<_>>()?);
        if let Some(tower) = tower
            && let Some(images) = tower.images(&inputs)?
        {
            let placed = tower.place(&images, &mut prompt.tokens.ids, &inputs, network)?;
            prompt.images = Some((tower, images, placed));
        }
        Ok(prompt)
    }
}
