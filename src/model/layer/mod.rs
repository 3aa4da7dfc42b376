//! How blocks make a layer.
//!
//! A [`Layer`] is a list of [`Sublayer`]s, each of which adds what one [`Block`] makes of the hidden
//! state to that state. Most layers have two: attention, and then an MLP.
//! [`beside_mamba`] and [`scaled_layers`] put together the unusual ones, for both readers.

pub(super) mod beside_mamba;
pub(super) mod scaled_layers;

use super::blocks::block_indexer::BlockIndexer;
use super::blocks::branches::Branch;
use super::blocks::channel_delta::{ChannelDeltaNet, Factored};
use super::blocks::compressed::{self, CompressedAttention};
use super::blocks::key_pools::KeyPooling;
use super::blocks::layer_inputs::LayerInput;
use super::blocks::ngrams::NGrams;
use super::blocks::rope::Rotary;
use super::blocks::{
    DeltaNet, GroupedAttention, Indexer, Keys, LatentAttention, Mamba, Mlp, Moe, Projection,
};
use super::streams::Connection;
use super::streams::gated::Gates;
use crate::device::Norm;
use crate::tensor::Tensor;

pub struct Layer {
    pub sublayers: Vec<Sublayer>,
    /// One value, by which the hidden state is multiplied after the last sublayer.
    pub scale: Option<Tensor>,
}

/// Adds `after(block(before(x)))` to `x`.
pub struct Sublayer {
    /// Where there are several residual streams: reads `x` from them, and takes the place of the addition.
    pub connection: Option<Connection>,
    pub before: Option<Norm>,
    pub block: Block,
    pub after: Option<Norm>,
}

#[allow(clippy::large_enum_variant)]
pub enum Block {
    Grouped(GroupedAttention),
    Latent(LatentAttention),
    Compressed(CompressedAttention),
    ChannelDelta(ChannelDeltaNet),
    Delta(DeltaNet),
    LayerInput(LayerInput),
    Mamba(Mamba),
    Mlp(Mlp),
    Moe(Moe),
    NGrams(NGrams),
    /// The sum of branches that read one input. A single branch gives a block a factor.
    Parallel(Vec<Branch>),
}

/// One body for shared and for exclusive references.
macro_rules! projections {
    ($block:expr) => {{
        let mut all = Vec::new();
        match $block {
            Block::Grouped(GroupedAttention { qkv, indexer, output, .. }) => {
                all.push(qkv);
                if let Some(BlockIndexer { input, .. }) = indexer {
                    all.push(input);
                }
                all.push(output);
            }
            Block::NGrams(NGrams { key, value, .. }) => all.extend([key, value]),
            Block::Delta(DeltaNet { input, output, .. })
            | Block::Mamba(Mamba { input, output, .. })
            | Block::Mlp(Mlp { up: input, down: output, .. }) => all.extend([input, output]),
            Block::Compressed(block) => all.extend(compressed::projections!(block)),
            Block::ChannelDelta(ChannelDeltaNet { qkv, beta, alpha, gate, output, .. }) => {
                all.extend([qkv, beta]);
                for Factored { down, up } in [alpha, gate] {
                    all.extend(down);
                    all.push(up);
                }
                all.push(output);
            }
            Block::Latent(LatentAttention { query_down, query, kv_down, kv_up, keys, output, .. }) => {
                all.extend(query_down);
                all.extend([query, kv_down, kv_up]);
                if let Keys::Chosen(Indexer { query, key, weights, pooling, .. }) = keys {
                    all.extend([query, key, weights]);
                    if let Some(KeyPooling { gate, .. }) = pooling {
                        all.push(gate);
                    }
                }
                all.push(output);
            }
            Block::LayerInput(LayerInput { projection, gate, output, .. }) => {
                all.extend([projection, gate, output])
            }
            Block::Moe(Moe { logits, ups, downs, latent, shared, shared_gate, .. }) => {
                all.push(logits);
                let (narrow, widen) = match latent {
                    Some([narrow, widen]) => (Some(narrow), Some(widen)),
                    None => (None, None),
                };
                all.extend(narrow);
                all.extend(ups);
                all.extend(downs);
                all.extend(widen);
                if let Some(Mlp { up, down, .. }) = shared {
                    all.extend([up, down]);
                }
                all.extend(shared_gate);
            }
            // `Layer::blocks` lists those of its branches in its place.
            Block::Parallel(_) => {}
        }
        all
    }};
}

impl Layer {
    pub fn new(sublayers: Vec<Sublayer>) -> Self {
        Self { sublayers, scale: None }
    }

    /// Blocks between gated streams, after an n-gram table if there is one.
    pub(super) fn between_gates(ngrams: Option<NGrams>, blocks: [(Gates, Block); 2]) -> Self {
        let gated = blocks.map(|(gates, block)| (Some(Connection::Gated(gates)), block));
        let all = ngrams.map(|table| (None, Block::NGrams(table))).into_iter().chain(gated);
        let sublayers =
            all.map(|(connection, block)| Sublayer { connection, before: None, block, after: None });
        Self::new(sublayers.collect())
    }

    /// In the order of use.
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.sublayers.iter().flat_map(|sublayer| sublayer.block.leaves())
    }

    pub fn blocks_mut(&mut self) -> impl Iterator<Item = &mut Block> {
        self.sublayers.iter_mut().flat_map(|sublayer| sublayer.block.leaves_mut())
    }

    /// Every linear layer, in the order of use.
    pub fn projections(&self) -> Vec<&Projection> {
        let mut all = Vec::new();
        for Sublayer { connection, block, .. } in &self.sublayers {
            all.extend(connection.iter().flat_map(Connection::projections));
            all.extend(block.leaves().into_iter().flat_map(|block| projections!(block)));
        }
        all
    }

    pub fn projections_mut(&mut self) -> Vec<&mut Projection> {
        let mut all = Vec::new();
        for Sublayer { connection, block, .. } in &mut self.sublayers {
            all.extend(connection.iter_mut().flat_map(Connection::projections_mut));
            all.extend(block.leaves_mut().into_iter().flat_map(|block| projections!(block)));
        }
        all
    }

    /// Gives its grouped attention this window and this RoPE.
    pub fn set_positions(&mut self, window: Option<usize>, rotary: &Rotary) {
        for block in self.blocks_mut() {
            if let Block::Grouped(attention) = block {
                attention.window = window;
                attention.rotary = rotary.clone();
            }
        }
    }

    /// That of its first norm.
    pub fn epsilon(&self) -> Option<f32> {
        let mut norms =
            self.sublayers.iter().flat_map(|sublayer| sublayer.before.iter().chain(&sublayer.after));
        norms.next().map(|norm| norm.epsilon)
    }
}
