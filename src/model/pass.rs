//! Computes one layer.

use std::ops::Range;

use super::blocks::keys_values::Kept;
use super::blocks::{
    Bypass, DeltaNet, GroupedAttention, Indexer, Keys, LatentAttention, LatentSizes, Mlp, Moe, Projection,
    spans, starts,
};
use super::layer::{Block, Layer, Sublayer};
use crate::device::{Activation, Attention, Device, HeadLayout, Heads, Linear, Matrix, Norm, Rope};
use crate::error::Result;

/// Sees a layer's activations as they are computed.
pub trait Watcher {
    /// The input of any linear layer but the routed experts.
    fn input(&self, projection: &Projection, x: &Matrix) -> Result<()>;

    /// What the routed experts read, a row for each token. Returns whether their output is needed.
    fn routed(&self, _x: &Matrix, _routes: &Routes) -> Result<bool> {
        Ok(true)
    }

    /// The inputs of one projection of all routed experts, expert by expert.
    fn expert_inputs(&self, _experts: &[Projection], _x: &Matrix) -> Result<()> {
        Ok(())
    }

    /// What an attention's heads are made from.
    fn heads(&self, _qkv: &Matrix, _layout: &HeadLayout, _rope: &Rope, _length: usize) -> Result<()> {
        Ok(())
    }
}

/// Layers as computed on one device, for sequences of one length.
pub struct Pass<'a> {
    pub device: &'a dyn Device,
    /// The token of each row. An MTP layer sees those of the decoder, and not the next ones.
    pub ids: &'a [u32],
    pub length: usize,
    pub watcher: Option<&'a dyn Watcher>,
    pub placement: &'a Placement,
}

/// Where the tokens of grouped attention stand, if some are parts of images. The default is plain text.
#[derive(Default)]
pub struct Placement {
    /// In place of a layer's own RoPE.
    pub rope: Option<Rope>,
    /// The keys that each token sees in a layer without a window, and in one with.
    pub full: Option<Vec<Range<usize>>>,
    pub sliding: Option<Vec<Range<usize>>>,
}

static TEXT: Placement = Placement { rope: None, full: None, sliding: None };

/// What one layer hands to the next.
pub struct State {
    /// All the residual streams, end to end in each row.
    pub hidden: Matrix,
    /// The keys that the last indexer chose, unless it chose them all.
    pub selected: Option<Matrix>,
    pub kept: Kept,
}

/// The pairs of a token and one of its experts.
pub struct Routes {
    /// How many tokens each expert gets.
    pub counts: Vec<usize>,
    /// Those tokens, expert by expert.
    pub tokens: Vec<u32>,
    /// For each token's `top_k` pairs: their places in `tokens`, and their weights.
    places: Vec<u32>,
    weights: Vec<f32>,
}

impl State {
    pub fn new(hidden: Matrix) -> Self {
        Self { hidden, selected: None, kept: Kept::new() }
    }
}

impl<'a> Pass<'a> {
    pub fn of_text(device: &'a dyn Device, ids: &'a [u32], length: usize) -> Self {
        Self { device, ids, length, watcher: None, placement: &TEXT }
    }

    /// For one sequence of `length` rows that are no tokens of a vocabulary.
    pub fn of_patches(device: &'a dyn Device, length: usize, placement: &'a Placement) -> Self {
        Self { device, ids: &[], length, watcher: None, placement }
    }

    pub fn layer(&self, layer: &Layer, state: &mut State) -> Result<()> {
        self.keep_embedding(layer, state)?;
        for sublayer in &layer.sublayers {
            if let Some(connection) = &sublayer.connection {
                let (x, writing) = self.read_streams(connection, &state.hidden)?;
                let change = self.change(sublayer, &x, &mut state.selected, &mut state.kept)?;
                self.write_streams(&mut state.hidden, &change, &writing)?;
            } else {
                let change = self.change(sublayer, &state.hidden, &mut state.selected, &mut state.kept)?;
                self.device.add(&mut state.hidden, &change)?;
            }
        }
        if let Some(scale) = &layer.scale {
            state.hidden = self.scaled(&state.hidden, scale.to_f32()?[0])?;
        }
        Ok(())
    }

    /// What a sublayer adds to the hidden state.
    fn change(
        &self,
        sublayer: &Sublayer,
        x: &Matrix,
        selected: &mut Option<Matrix>,
        kept: &mut Kept,
    ) -> Result<Matrix> {
        let normalised = sublayer.before.as_ref().map(|norm| self.device.norm(x, norm)).transpose()?;
        let change = self.block(&sublayer.block, normalised.as_ref().unwrap_or(x), selected, kept)?;
        self.norm(change, &sublayer.after)
    }

    fn block(
        &self,
        block: &Block,
        x: &Matrix,
        selected: &mut Option<Matrix>,
        kept: &mut Kept,
    ) -> Result<Matrix> {
        match block {
            Block::Grouped(block) => self.grouped_attention(block, x, kept),
            Block::Latent(block) => self.latent_attention(block, x, selected),
            Block::Compressed(block) => self.compressed_attention(block, x),
            Block::ChannelDelta(block) => self.channel_delta_net(block, x),
            Block::Delta(block) => self.delta_net(block, x),
            Block::LayerInput(block) => self.layer_input(block, x, kept),
            Block::Mamba(block) => {
                let all = self.project(&block.input, x)?;
                self.project(&block.output, &self.device.state_space(&all, &block.space, self.length)?)
            }
            Block::Mlp(mlp) => self.mlp(mlp, x),
            Block::Moe(moe) => self.moe(moe, x),
            Block::NGrams(block) => self.ngrams(block, x),
            Block::Parallel(all) => self.branches(all, x, |block, x| self.block(block, x, selected, kept)),
        }
    }

    fn norm(&self, x: Matrix, norm: &Option<Norm>) -> Result<Matrix> {
        match norm {
            Some(norm) => self.device.norm(&x, norm),
            None => Ok(x),
        }
    }

    pub fn project(&self, projection: &Projection, x: &Matrix) -> Result<Matrix> {
        if let Some(watcher) = self.watcher {
            watcher.input(projection, x)?;
        }
        let mut y = match projection.bounds.is_empty() {
            true => self.device.linear(x, &projection.linear)?,
            false => self.project_within_bounds(projection, x)?,
        };
        if let Some(Bypass { down, up }) = &projection.bypass {
            self.device.add(&mut y, &self.device.linear(&self.device.linear(x, down)?, up)?)?;
        }
        if let Some(factors) = &projection.factors {
            self.device.scale_columns(&mut y, factors)?;
        }
        Ok(y)
    }

    pub(super) fn heads(&self, qkv: &Matrix, layout: &HeadLayout, rope: &Rope) -> Result<Heads> {
        if let Some(watcher) = self.watcher {
            watcher.heads(qkv, layout, rope, self.length)?;
        }
        self.device.pack_heads(qkv, layout, rope, self.length)
    }

    pub(super) fn grouped_attention(
        &self,
        block: &GroupedAttention,
        x: &Matrix,
        kept: &mut Kept,
    ) -> Result<Matrix> {
        let (device, layout) = (self.device, &block.layout);
        let qkv = self.scale_queries(block, self.project(&block.qkv, x)?)?;
        let Placement { rope, full, sliding } = self.placement;
        let rope = rope.clone().map_or_else(|| block.rotary.at(self.length), Ok)?;
        let changed = self.keys_and_values(block, &qkv, kept)?;
        let (packed, packing) = changed.as_ref().map_or((&qkv, layout), |(all, layout)| (all, layout));
        let across = |norms| self.normalise_across_heads(packed, packing, norms);
        let normalised = block.wide_norms.as_ref().map(across).transpose()?;
        let (packed, packing) = normalised.as_ref().map_or((packed, packing), |(all, layout)| (all, layout));
        let attention = Attention {
            scale: block.scale,
            cap: block.score_cap,
            window: block.window,
            sinks: block.sinks.as_ref(),
            selected: None,
            ranges: if block.window.is_some() { sliding } else { full }.as_deref(),
        };
        let by_blocks = |indexer| self.attend_to_blocks(indexer, x, (packed, packing), &rope, &attention);
        let mut mixed = match block.indexer.as_ref().map(by_blocks).transpose()?.flatten() {
            Some(mixed) => mixed,
            None => self.attend(packed, packing, &rope, &attention, block.chunk)?,
        };
        if let Some(gates) = &block.gates {
            let gates = device.pick_columns(&qkv, None, &spans(gates, mixed.columns / gates.len()))?;
            device.gate(&mut mixed, &gates, Activation::Sigmoid)?;
        }
        self.project(&block.output, &mixed)
    }

    /// Rows of `queries + keys + values` with the first two normalised, and their layout.
    fn normalise_across_heads(
        &self,
        qkv: &Matrix,
        layout: &HeadLayout,
        [query_norm, key_norm]: &[Norm; 2],
    ) -> Result<(Matrix, HeadLayout)> {
        let (device, size) = (self.device, layout.key_size);
        let pick = |heads: &[u32]| device.pick_columns(qkv, None, &spans(heads, size));
        let queries = device.norm(&pick(&layout.queries)?, query_norm)?;
        let keys = device.norm(&pick(&layout.keys)?, key_norm)?;
        let joined = self.beside(&self.beside(&queries, &keys)?, &pick(&layout.values)?)?;
        Ok((joined, HeadLayout::end_to_end(layout.queries.len(), layout.keys.len(), size, size)))
    }

    pub fn beside(&self, left: &Matrix, right: &Matrix) -> Result<Matrix> {
        self.device.pick_columns(left, Some(right), &starts(0, left.columns + right.columns, 1))
    }

    fn latent_attention(
        &self,
        block: &LatentAttention,
        x: &Matrix,
        selected: &mut Option<Matrix>,
    ) -> Result<Matrix> {
        let (device, LatentSizes { heads, plain, rotated, value, .. }) = (self.device, block.sizes);
        let compress = |down| self.norm(self.project(down, x)?, &block.query_norm);
        let query_latent = block.query_down.as_ref().map(compress).transpose()?;
        let query_input = query_latent.as_ref().unwrap_or(x);
        let queries = self.project(&block.query, query_input)?;
        let qkv = self.beside(&queries, &self.latent_keys_and_values(block, x)?)?;
        let layout = HeadLayout::end_to_end(heads, heads, plain + rotated, value);
        let packed = self.heads(&qkv, &layout, &block.rotary.at(self.length)?)?;

        match &block.keys {
            Keys::All => *selected = None,
            Keys::Chosen(indexer) => *selected = self.choose_keys(indexer, x, query_input)?,
            Keys::ChosenEarlier => {}
        }
        let attention = Attention { selected: selected.as_ref(), ..Attention::scaled(block.scale) };
        self.project(&block.output, &device.attend(&packed, &attention)?)
    }

    /// Rows of all keys and then all values. Each key ends in the rotated part that the heads share.
    fn latent_keys_and_values(&self, block: &LatentAttention, x: &Matrix) -> Result<Matrix> {
        let (device, LatentSizes { heads, latent, plain, rotated, value }) = (self.device, block.sizes);
        let compressed = self.project(&block.kv_down, x)?;
        let kv_latent = device.pick_columns(&compressed, None, &starts(0, latent, 1))?;
        let expanded = self.project(&block.kv_up, &device.norm(&kv_latent, &block.kv_norm)?)?;

        let shared = starts(expanded.columns + latent, rotated, 1);
        let key = |head: usize| [starts(head * (plain + value), plain, 1), shared.clone()].concat();
        let values = spans(&starts(plain, heads, plain + value), value);
        let columns: Vec<u32> = (0..heads).flat_map(key).chain(values).collect();
        device.pick_columns(&expanded, Some(&compressed), &columns)
    }

    fn choose_keys(&self, indexer: &Indexer, x: &Matrix, query_latent: &Matrix) -> Result<Option<Matrix>> {
        // These run even where every key is kept, so that a watcher sees their inputs.
        let queries = self.project(&indexer.query, query_latent)?;
        let key = self.device.norm(&self.project(&indexer.key, x)?, &indexer.key_norm)?;
        let weights = self.project(&indexer.weights, x)?;
        let gates = indexer.pooling.as_ref().map(|pooling| self.project(&pooling.gate, x)).transpose()?;
        if self.length <= indexer.keep {
            return Ok(None);
        }
        if let Some((pooling, gates)) = indexer.pooling.as_ref().zip(gates) {
            return self
                .device
                .select_pools(&queries, &key, &gates, &weights, &pooling.pools, self.length)
                .map(Some);
        }
        let layout = HeadLayout::end_to_end(weights.columns, 1, key.columns, 0);
        let rope = indexer.rotary.at(self.length)?;
        let heads = self.device.pack_heads(&self.beside(&queries, &key)?, &layout, &rope, self.length)?;
        self.device.select_keys(&heads, &weights, indexer.keep).map(Some)
    }

    fn delta_net(&self, block: &DeltaNet, x: &Matrix) -> Result<Matrix> {
        let device = self.device;
        let all = self.project(&block.input, x)?;
        let pick = |columns| device.pick_columns(&all, None, columns);
        let qkv = device.convolve(&pick(&block.qkv)?, &block.taps, self.length)?;
        let recalled = device.delta_rule(&qkv, &pick(&block.rates)?, &block.rule, self.length)?;
        let mut mixed = device.norm(&recalled, &block.norm)?;
        device.gate(&mut mixed, &pick(&block.gate)?, block.gate_activation)?;
        self.project(&block.output, &mixed)
    }

    pub(super) fn mlp(&self, mlp: &Mlp, x: &Matrix) -> Result<Matrix> {
        self.project(&mlp.down, &mlp.nonlinearity.apply(self.device, &self.project(&mlp.up, x)?)?)
    }

    fn route(&self, moe: &Moe, x: &Matrix) -> Result<Routes> {
        let logits = self.project(&moe.logits, x)?;
        let (chosen, mut weights) = match &moe.table {
            Some(table) => self.look_up_experts(table, &moe.router, &logits)?,
            None => self.device.choose_experts(&logits, &moe.router)?,
        };
        if let Some(scales) = &moe.expert_scales {
            let scales = scales.to_f32()?;
            weights.iter_mut().zip(&chosen).for_each(|(weight, &expert)| *weight *= scales[expert as usize]);
        }
        let mut counts = vec![0; moe.router.experts];
        chosen.iter().for_each(|&expert| counts[expert as usize] += 1);
        let offsets = counts.iter().scan(0, |total, count| Some(std::mem::replace(total, *total + count)));
        let mut next: Vec<usize> = offsets.collect();
        let (mut tokens, mut places) = (vec![0; chosen.len()], Vec::with_capacity(chosen.len()));
        for (experts, token) in chosen.chunks(moe.router.top_k).zip(0..) {
            for &expert in experts {
                let place = &mut next[expert as usize];
                tokens[*place] = token;
                places.push(*place as u32);
                *place += 1;
            }
        }
        Ok(Routes { counts, tokens, places, weights })
    }

    fn moe(&self, moe: &Moe, x: &Matrix) -> Result<Matrix> {
        let device = self.device;
        let own_input =
            |which: usize| moe.input_norms.as_ref().map(|norms| device.norm(x, &norms[which])).transpose();
        let (of_router, of_experts) = (own_input(0)?, own_input(1)?);
        let routes = self.route(moe, of_router.as_ref().unwrap_or(x))?;
        let input = of_experts.as_ref().unwrap_or(x);
        let mut y = match &moe.latent {
            Some([narrow, widen]) => {
                self.project(widen, &self.routed(moe, &self.project(narrow, input)?, &routes)?)?
            }
            None => self.routed(moe, input, &routes)?,
        };
        if let Some(mlp) = &moe.shared {
            let mut shared = self.mlp(mlp, x)?;
            if let Some(gate) = &moe.shared_gate {
                device.gate(&mut shared, &self.project(gate, x)?, Activation::Sigmoid)?;
            }
            device.add(&mut y, &shared)?;
        }
        Ok(y)
    }

    fn routed(&self, moe: &Moe, x: &Matrix, routes: &Routes) -> Result<Matrix> {
        let device = self.device;
        if !self.watcher.map_or(Ok(true), |watcher| watcher.routed(x, routes))? {
            return device.upload(&vec![0.0; x.rows * x.columns], x.columns);
        }
        let (inputs, weights) = if moe.weighs_inputs {
            let mut by_place = vec![0.0; routes.weights.len()];
            routes
                .places
                .iter()
                .zip(&routes.weights)
                .for_each(|(&place, &weight)| by_place[place as usize] = weight);
            (device.mix_rows(x, &routes.tokens, &by_place, 1)?, &vec![1.0; by_place.len()])
        } else {
            (device.pick_rows(x, &routes.tokens)?, &routes.weights)
        };
        let inner = self.experts(&moe.ups, &routes.counts, &inputs)?;
        let outputs = self.experts(&moe.downs, &routes.counts, &moe.nonlinearity.apply(device, &inner)?)?;
        device.mix_rows(&outputs, &routes.places, weights, moe.router.top_k)
    }

    /// Each expert on its count of rows. Either all of them have a bypass or none has.
    fn experts(&self, experts: &[Projection], counts: &[usize], x: &Matrix) -> Result<Matrix> {
        if let Some(watcher) = self.watcher {
            watcher.expert_inputs(experts, x)?;
        }
        let apply = |x: &Matrix, pick: fn(&Projection) -> Option<&Linear>| {
            let reached = counts.iter().zip(experts).filter(|(count, _)| **count > 0);
            let groups: Vec<_> =
                reached.filter_map(|(&count, expert)| Some((count, pick(expert)?))).collect();
            self.device.grouped_linear(x, &groups)
        };
        let mut y = apply(x, |expert| Some(&expert.linear))?;
        if experts[0].bypass.is_some() {
            let narrow = apply(x, |expert| Some(&expert.bypass.as_ref()?.down))?;
            self.device.add(&mut y, &apply(&narrow, |expert| Some(&expert.bypass.as_ref()?.up))?)?;
        }
        Ok(y)
    }
}

impl HeadLayout {
    /// The column of each output value's gate, where each head has one and they stand from `first` on.
    pub(super) fn one_gate_each(&self, first: usize) -> Vec<u32> {
        (first..first + self.queries.len()).flat_map(|column| starts(column, self.value_size, 0)).collect()
    }

    /// All queries, then all keys, then all values, with no norms.
    pub(super) fn end_to_end(queries: usize, keys: usize, key_size: usize, value_size: usize) -> Self {
        Self {
            queries: starts(0, queries, key_size),
            keys: starts(queries * key_size, keys, key_size),
            values: starts((queries + keys) * key_size, if value_size == 0 { 0 } else { keys }, value_size),
            key_size,
            value_size,
            norms: None,
        }
    }
}
