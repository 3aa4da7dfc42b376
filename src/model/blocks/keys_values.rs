//! Grouped attention whose values are changed after their projection, or whose keys and values are those
//! of an earlier layer.

use std::collections::BTreeMap;

use super::{GroupedAttention, spans, starts};
use crate::device::{HeadLayout, Matrix, Norm};
use crate::error::{AddContext, Result};
use crate::model::pass::Pass;

/// What a layer leaves for later ones, with a row for each token.
pub type Kept = BTreeMap<Slot, Matrix>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Slot {
    /// What the first layer read.
    Embedding,
    /// Of the layers with a window, or of those without. The keys are kept before their norm and RoPE.
    KeysAndValues { sliding: bool },
}

/// What is done to each value head.
#[derive(Default)]
pub enum Values {
    #[default]
    Plain,
    Normalised(Norm),
    Scaled(f32),
}

/// Layers share keys and values with others of their kind: with a window, or without.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Sharing {
    #[default]
    Own,
    /// Its own, which later layers read.
    Keeps,
    /// The kept ones. Its layout has their sizes, and their norm.
    Reads,
}

impl Pass<'_> {
    /// Rows of `queries + keys + values` and their layout, unless attention can take `qkv` as it is.
    pub(in crate::model) fn keys_and_values(
        &self,
        block: &GroupedAttention,
        qkv: &Matrix,
        kept: &mut Kept,
    ) -> Result<Option<(Matrix, HeadLayout)>> {
        if matches!((&block.values, block.sharing), (Values::Plain, Sharing::Own)) {
            return Ok(None);
        }
        let device = self.device;
        let HeadLayout { queries, keys, values, key_size, value_size, norms } = &block.layout;
        let slot = Slot::KeysAndValues { sliding: block.window.is_some() };
        let join = |heads: &[u32], rest: &Matrix| {
            let columns = [spans(heads, *key_size), starts(qkv.columns, rest.columns, 1)].concat();
            device.pick_columns(qkv, Some(rest), &columns)
        };
        let shared_width = keys.len() * (key_size + value_size);
        let joined = if block.sharing == Sharing::Reads {
            let earlier = kept.get(&slot).filter(|earlier| earlier.columns == shared_width);
            join(queries, earlier.context("no earlier layer has the keys and values that this one shares")?)?
        } else {
            let plain = device.pick_columns(qkv, None, &spans(values, *value_size))?;
            let changed = match &block.values {
                Values::Plain => plain,
                Values::Normalised(norm) => device.norm(&plain, norm)?,
                Values::Scaled(factor) => self.scaled(&plain, *factor)?,
            };
            join(&[&queries[..], keys].concat(), &changed)?
        };
        if block.sharing == Sharing::Keeps {
            let columns = starts(queries.len() * key_size, shared_width, 1);
            kept.insert(slot, device.pick_columns(&joined, None, &columns)?);
        }
        let layout = HeadLayout::end_to_end(queries.len(), keys.len(), *key_size, *value_size);
        Ok(Some((joined, HeadLayout { norms: norms.clone(), ..layout })))
    }
}
