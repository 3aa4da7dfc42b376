//! Per-layer embeddings: each layer has a narrow input of its own, made from the token and its embedding.

use std::f32::consts::FRAC_1_SQRT_2;

use super::keys_values::{Kept, Slot};
use super::{Embedding, Projection};
use crate::device::{Activation, Matrix, Norm};
use crate::error::{AddContext, Result, ensure};
use crate::model::layer::{Block, Layer, Sublayer};
use crate::model::pass::{Pass, State};
use crate::model::weights::{NormStyle, Scope};
use crate::tensor::{DType, Tensor};

/// Gives `output(activation(gate(x)) * (table[token] + norm(projection(embedding))))`.
pub struct LayerInput {
    table: Embedding,
    pub projection: Projection,
    norm: Norm,
    pub gate: Projection,
    activation: Activation,
    pub output: Projection,
}

/// What the inputs of all layers are made from. Both matrices have a part for each layer.
pub(in crate::model) struct LayerInputs {
    table: (String, Tensor),
    projection: Projection,
    norm: Norm,
    activation: Activation,
    style: NormStyle,
}

impl LayerInputs {
    /// From the modules of these names. `size` is that of one layer's input.
    pub fn read(
        scope: &Scope,
        [table, projection, norm]: [&str; 3],
        [vocab, layers, size, hidden]: [usize; 4],
        activation: Activation,
        style: NormStyle,
    ) -> Result<Self> {
        let (table, norm) = (scope.at(table), scope.at(norm).norm("weight", size, style)?);
        let halve = |scales: &mut [f32]| scales.iter_mut().for_each(|scale| *scale *= FRAC_1_SQRT_2);
        Ok(Self {
            table: (table.name("weight"), table.tensor("weight", &[vocab, layers * size])?),
            projection: scope.biased(projection, layers * size, hidden, false)?,
            // The model divides this norm's input by the root of `hidden`, which only weighs the epsilon.
            // It divides the sum by the root of 2, which is done here to each term.
            norm: Norm {
                scale: norm.scale.map(DType::F32, halve)?,
                epsilon: norm.epsilon * hidden as f32,
                bias: None,
            },
            activation,
            style,
        })
    }

    /// The last sublayer of layer `index`, whose modules have the same names in both layouts.
    pub fn sublayer(&self, layer: &Scope, index: usize) -> Result<Sublayer> {
        let (size, hidden) = (self.norm.scale.elements(), self.projection.inputs());
        let (own, (name, table)) = (index * size..(index + 1) * size, &self.table);
        let block = LayerInput {
            table: Embedding::new(name.clone(), table.slice(1, own.clone())?, (size as f32 / 2.0).sqrt()),
            projection: Projection::of_rows(
                &self.projection.parts[0].name,
                &self.projection.linear.weight,
                own,
            )?,
            norm: self.norm.clone(),
            gate: layer.biased("per_layer_input_gate", size, hidden, false)?,
            activation: self.activation,
            output: layer.biased("per_layer_projection", hidden, size, false)?,
        };
        let after = layer.norm("post_per_layer_input_norm.weight", hidden, self.style)?;
        Ok(Sublayer { connection: None, before: None, block: Block::LayerInput(block), after: Some(after) })
    }
}

impl Projection {
    /// Some rows of a weight without a bias.
    fn of_rows(name: &str, weight: &Tensor, rows: std::ops::Range<usize>) -> Result<Self> {
        let mut piece = Self::new(name.into(), weight.slice(0, rows.clone())?, None);
        piece.parts[0].rows = rows;
        Ok(piece)
    }
}

impl Pass<'_> {
    /// Keeps what the first layer with an input of its own reads, which is the embedding.
    pub(in crate::model) fn keep_embedding(&self, layer: &Layer, state: &mut State) -> Result<()> {
        let has_input = || layer.blocks().any(|block| matches!(block, Block::LayerInput(_)));
        if !state.kept.contains_key(&Slot::Embedding) && has_input() {
            state.kept.insert(Slot::Embedding, self.scaled(&state.hidden, 1.0)?);
        }
        Ok(())
    }

    pub(in crate::model) fn layer_input(
        &self,
        block: &LayerInput,
        x: &Matrix,
        kept: &Kept,
    ) -> Result<Matrix> {
        let (device, Embedding { name, table, .. }) = (self.device, &block.table);
        let last = self.ids.iter().max().map_or(0, |&id| id as usize);
        ensure!(last < table.shape()[0], "token {last} is outside the {} rows of {name}", table.shape()[0]);
        let embedded = kept.get(&Slot::Embedding).context("the embedding was not kept")?;
        let mut input = device.norm(&self.project(&block.projection, embedded)?, &block.norm)?;
        device.add(&mut input, &device.upload(&block.table.look_up(self.ids)?, table.shape()[1])?)?;
        device.gate(&mut input, &self.project(&block.gate, x)?, block.activation)?;
        self.project(&block.output, &input)
    }
}
