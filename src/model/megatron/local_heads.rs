//! Megatron-Bridge's attention whose heads differ between the layers with a window and the others.

use super::attention::Place;
use super::hybrid::Letter;
use super::positions::head_size;
use super::scaled_layers::GLOBAL_HEAD_SIZE;
use super::{Reader, SUBJECT, unfit};
use crate::config::Settings;
use crate::error::{AddContext, Result};
use crate::model::blocks::rope::{Rotaries, Rotary};

/// With this argument, layers with a window have these key heads and also sinks, and values have a size
/// of their own.
const LOCAL_GROUPS: &str = "zoo_local_query_groups";

/// `usual` is what Megatron-Core's own arguments give.
pub fn rotaries_by_kind(args: &Settings, usual: Rotary) -> Result<Rotaries> {
    let mut sliding = usual.clone();
    if let Some(base) = args.positive("zoo_rope_local_base_freq")? {
        sliding = Rotary::new(usual.size, head_size(args)?, base, usual.scaling.clone()).context(SUBJECT)?;
    }
    let Some(size) = args.size(GLOBAL_HEAD_SIZE)? else { return Ok(Rotaries { full: usual, sliding }) };
    let share = args.number("zoo_global_rotary_percent")?.unwrap_or(0.25);
    Ok(Rotaries { full: Rotary::proportional(size, usual.base, share, 1.0).context(SUBJECT)?, sliding })
}

impl Reader<'_> {
    /// The key heads of a layer if they are not the model's, and the sizes of a key and of a value.
    pub(super) fn heads_of_kind(&self, sliding: bool) -> Result<(Option<usize>, usize, usize)> {
        let (args, size) = (self.args, head_size(self.args)?);
        if let Some(size) = args.size(GLOBAL_HEAD_SIZE)?.filter(|_| !sliding) {
            return Ok((args.size("zoo_global_query_groups")?, size, size));
        }
        Ok(match args.size(LOCAL_GROUPS)? {
            Some(groups) => (sliding.then_some(groups), size, args.required_size("zoo_value_head_size")?),
            None => (None, size, size),
        })
    }

    pub(super) fn softmax_type(&self, sliding: bool) -> Result<Option<&str>> {
        match self.args.get(LOCAL_GROUPS) {
            Some(_) => Ok(sliding.then_some("learnable")),
            None => self.args.text("softmax_type"),
        }
    }

    /// Beside such attention, an MTP layer has a window and an MLP, whatever the last layer has.
    pub(super) fn place_of_mtp(&self, usual: Place) -> Result<Place> {
        if self.args.get(LOCAL_GROUPS).is_none() {
            return Ok(usual);
        }
        for index in 0..self.layers {
            if self.window(index)?.is_some() {
                return Ok(Place { index, letter: Some(Letter::Mlp), ..usual });
            }
        }
        Err(unfit("an MTP layer has the sliding window, and no layer of the decoder says what that is"))
    }
}
