//! Compressed attention: each token sees the latest tokens as they are, and earlier ones only pooled.
//!
//! One key serves all heads, and is its own value. A [`Compressor`] pools runs of tokens into *entries*, and
//! an [`EntryIndexer`] may choose among those. Since the values carry RoPE, the result is turned back.

use super::rope::Rotary;
use super::{Projection, WeightRows, starts};
use crate::device::{Entries, Matrix, Norm, Rope, RunPooling, WindowAttention};
use crate::error::{Result, ensure};
use crate::model::pass::Pass;
use crate::model::weights::{NormStyle, Scope};
use crate::tensor::{DType, Tensor};

pub struct CompressedAttention {
    pub query_down: Projection,
    pub query_norm: Norm,
    pub query: Projection,
    /// Of each query head. It has no weight.
    pub head_norm: Norm,
    pub key: Projection,
    pub key_norm: Norm,
    /// Turns the end of every head, the indexer's too.
    pub rotary: Rotary,
    pub window: usize,
    pub sinks: Tensor,
    pub compressor: Option<Compressor>,
    pub indexer: Option<EntryIndexer>,
    /// Each reads its equal share of the heads' outputs.
    pub output_groups: Vec<Projection>,
    pub output: Projection,
}

pub struct Compressor {
    /// Gives `values + scores`.
    pub input: Projection,
    pub pooling: RunPooling,
    pub norm: Norm,
}

/// Scores the entries for each query, by narrower ones of its own, and chooses the best `keep`.
pub struct EntryIndexer {
    pub compressor: Compressor,
    /// Reads the normalised query latent.
    pub query: Projection,
    /// One for each head.
    pub weights: Projection,
    pub keep: usize,
}

/// What a checkpoint calls the parts of a [`Compressor`].
pub(in crate::model) struct CompressorNames {
    pub values: &'static str,
    pub scores: &'static str,
    pub bias: &'static str,
    pub norm: &'static str,
}

/// The sizes of a [`Compressor`].
#[derive(Clone, Copy)]
pub(in crate::model) struct CompressorSizes {
    pub hidden: usize,
    pub size: usize,
    pub ratio: usize,
    pub overlaps: bool,
}

impl Scope<'_> {
    pub(in crate::model) fn compressor(
        &self,
        names: &CompressorNames,
        sizes: CompressorSizes,
        style: NormStyle,
    ) -> Result<Compressor> {
        let CompressorSizes { hidden, size, ratio, overlaps } = sizes;
        let width = size * (1 + usize::from(overlaps));
        let linear = |module| self.biased(module, width, hidden, false);
        Ok(Compressor {
            input: Projection::packed(&[linear(names.values)?, linear(names.scores)?])?,
            pooling: RunPooling { ratio, size, overlaps, bias: self.tensor(names.bias, &[ratio, width])? },
            norm: self.norm(names.norm, size, style)?,
        })
    }

    /// The `groups` of one matrix, which each turn their share of `inputs` into `rank` values.
    pub(in crate::model) fn output_groups(
        &self,
        name: &str,
        groups: usize,
        [rank, inputs]: [usize; 2],
    ) -> Result<Vec<Projection>> {
        ensure!(inputs.is_multiple_of(groups), "the heads' {inputs} outputs do not form {groups} groups");
        let whole = self.tensor(name, &[groups * rank, inputs / groups])?;
        let group = |index: usize| {
            let rows = index * rank..(index + 1) * rank;
            let weight = whole.slice(0, rows.clone())?;
            let parts = vec![WeightRows { name: self.name(name), rows, weight: weight.clone() }];
            Ok(Projection { parts, ..Projection::new(self.name(name), weight, None) })
        };
        (0..groups).map(group).collect()
    }
}

/// One body for shared and for exclusive references.
macro_rules! projections {
    ($block:expr) => {{
        use $crate::model::blocks::compressed::{Compressor, EntryIndexer};
        let CompressedAttention {
            query_down, query, key, compressor, indexer, output_groups, output, ..
        } = $block;
        let mut all = vec![query_down, query, key];
        if let Some(Compressor { input, .. }) = compressor {
            all.push(input);
        }
        if let Some(EntryIndexer { compressor: Compressor { input, .. }, query, weights, .. }) = indexer {
            all.extend([input, query, weights]);
        }
        all.extend(output_groups);
        all.push(output);
        all
    }};
}
pub(in crate::model) use projections;

impl CompressedAttention {
    /// For [`crate::model::Network::settings`].
    pub(in crate::model) fn settings(&self) -> Vec<(&'static str, String)> {
        let ratio = self.compressor.as_ref().map_or(0, |compressor| compressor.pooling.ratio);
        let mut all = vec![
            ("num_attention_heads", self.sinks.elements().to_string()),
            ("sliding_window", self.window.to_string()),
            ("compress_ratios", ratio.to_string()),
            ("o_groups", self.output_groups.len().to_string()),
            ("attention_latent_norm_epsilon", format!("{:e}", self.key_norm.epsilon)),
        ];
        all.extend(self.indexer.as_ref().map(|indexer| ("index_topk", indexer.keep.to_string())));
        all
    }
}

/// The rotation of every `step`-th position. With `backwards`, the one that undoes it.
fn resampled(rope: &Rope, step: usize, backwards: bool) -> Result<Rope> {
    let (count, pairs) = (rope.table.shape()[0] / step, rope.table.shape()[1]);
    let (all, sign) = (rope.table.to_f32()?, if backwards { -1.0 } else { 1.0 });
    let rows = (0..count).flat_map(|index| all[index * step * pairs * 2..][..pairs * 2].as_chunks().0);
    let turns: Vec<[f32; 2]> = rows.map(|&[cos, sin]| [cos, sign * sin]).collect();
    let table = Tensor::from_bytes(DType::F32, vec![count, pairs, 2], bytemuck::cast_slice(&turns).to_vec())?;
    Ok(Rope { table, ..rope.clone() })
}

impl Pass<'_> {
    pub(in crate::model) fn compressed_attention(
        &self,
        block: &CompressedAttention,
        x: &Matrix,
    ) -> Result<Matrix> {
        let (device, size, rope) = (self.device, block.key.outputs(), block.rotary.at(self.length)?);
        let latent = device.norm(&self.project(&block.query_down, x)?, &block.query_norm)?;
        let queries = device.norm(&self.project(&block.query, &latent)?, &block.head_norm)?;
        let queries = self.turned(queries, size, &rope)?;
        let keys = self.turned(device.norm(&self.project(&block.key, x)?, &block.key_norm)?, size, &rope)?;

        let (mut pooled, mut selected) = (None, None);
        if let Some(compressor) = &block.compressor {
            pooled = self.compress(compressor, x, &rope)?.map(|keys| (keys, compressor.pooling.ratio));
        }
        if let Some(indexer) = &block.indexer {
            selected = self.choose_entries(indexer, x, &latent, &rope)?;
        }
        let entries =
            pooled.as_ref().map(|(keys, ratio)| Entries { keys, ratio: *ratio, selected: selected.as_ref() });
        let scale = (size as f32).powf(-0.5);
        let attention = WindowAttention { scale, window: block.window, sinks: &block.sinks, entries };
        let mixed = device.attend_window(&queries, &keys, &attention, self.length)?;
        drop(queries);
        let mixed = self.turned(mixed, size, &resampled(&rope, 1, true)?)?;
        self.project(&block.output, &self.project_groups(&block.output_groups, &mixed)?)
    }

    /// Turns the end of each head of `size`.
    fn turned(&self, mut x: Matrix, size: usize, rope: &Rope) -> Result<Matrix> {
        let start = size - 2 * rope.table.shape()[1];
        self.device.rotate(&mut x, size, &Rope { start, ..rope.clone() })?;
        Ok(x)
    }

    /// The entries, each at the position of its run's first token. None if the sequences are too short for one.
    fn compress(&self, compressor: &Compressor, x: &Matrix, rope: &Rope) -> Result<Option<Matrix>> {
        let (Compressor { input, pooling, norm }, device) = (compressor, self.device);
        // This runs in any case, so that a watcher sees its input.
        let projected = self.project(input, x)?;
        if self.length < pooling.ratio {
            return Ok(None);
        }
        let entries = device.norm(&device.pool_runs(&projected, pooling, self.length)?, norm)?;
        self.turned(entries, pooling.size, &resampled(rope, pooling.ratio, false)?).map(Some)
    }

    /// None where every entry is kept.
    fn choose_entries(
        &self,
        indexer: &EntryIndexer,
        x: &Matrix,
        latent: &Matrix,
        rope: &Rope,
    ) -> Result<Option<Matrix>> {
        let RunPooling { ratio, size, .. } = indexer.compressor.pooling;
        let entries = self.compress(&indexer.compressor, x, rope)?;
        let (queries, weights) = (self.project(&indexer.query, latent)?, self.project(&indexer.weights, x)?);
        let Some(keys) = entries.filter(|_| self.length / ratio > indexer.keep) else { return Ok(None) };
        let (queries, entries) =
            (self.turned(queries, size, rope)?, Entries { keys: &keys, ratio, selected: None });
        self.device.select_entries(&queries, &weights, entries, indexer.keep, self.length).map(Some)
    }

    /// The groups' outputs, side by side.
    fn project_groups(&self, groups: &[Projection], x: &Matrix) -> Result<Matrix> {
        let width = x.columns / groups.len();
        let output = |index: usize| {
            self.project(
                &groups[index],
                &self.device.pick_columns(x, None, &starts(index * width, width, 1))?,
            )
        };
        (1..groups.len()).try_fold(output(0)?, |all, index| self.beside(&all, &output(index)?))
    }
}
