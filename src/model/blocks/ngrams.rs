//! A table of hashed n-grams, whose rows are added to the residual streams.
//!
//! The last 2, 3, … tokens are hashed, and each *head* of each such order takes the hash modulo its own
//! number of rows. Only those rows are read, since the table can be most of the model. Together they give a
//! value and a key for each stream. The value enters a stream as far as that matches its key, both directly
//! and through a dilated convolution.

use super::{Embedding, Projection};
use crate::device::Matrix;
use crate::error::{Error, Result, ensure};
use crate::model::pass::Pass;
use crate::model::streams::gated::{GateSizes, StreamNorm};
use crate::model::weights::Scope;
use crate::tensor::{DType, Tensor};

/// Real models have 3. The convolution's reach and the work for each token grow with it.
const LONGEST: usize = 64;

pub struct NGrams {
    table: Embedding,
    /// One for each token of the longest n-gram, from the latest back.
    multipliers: Tensor,
    /// For each head: how many rows it has, and its first.
    rows: Tensor,
    offsets: Tensor,
    end_of_text: i64,
    pub key: Projection,
    pub value: Projection,
    key_norm: StreamNorm,
    query_norm: StreamNorm,
    convolution_norm: StreamNorm,
    /// With zeros for the tokens that the dilation passes over.
    taps: Tensor,
}

pub(in crate::model) struct NGramSizes {
    /// Of the n-grams, in tokens. It is also the convolution's dilation.
    pub longest: usize,
    pub heads_per_order: usize,
    /// Of all heads' rows together.
    pub width: usize,
    pub taps: usize,
    /// No n-gram reaches back past this token, which also stands in for those before a sequence.
    pub end_of_text: i64,
}

impl NGramSizes {
    /// How many heads there are, and the width of a row.
    pub fn heads(&self) -> Result<[usize; 2]> {
        let Self { longest, width, .. } = *self;
        ensure!(
            (2..=LONGEST).contains(&longest),
            "n-grams must have from 2 to {LONGEST} tokens, not {longest}"
        );
        let heads = (longest - 1) * self.heads_per_order;
        ensure!(width.is_multiple_of(heads), "{heads} heads of n-grams cannot share a width of {width}");
        Ok([heads, width / heads])
    }

    /// transformers and Megatron-Bridge have the same names within this module, but for the table's.
    pub fn read(&self, scope: &Scope, table: Tensor, streams: GateSizes) -> Result<NGrams> {
        let ([heads, _], hash, all) = (self.heads()?, scope.at("ple_embedding"), streams.width());
        let taps = scope.tensor("conv1d.weight", &[all, 1, self.taps])?.reshape(vec![all, self.taps, 1])?;
        let gaps = Tensor::zeros(taps.dtype(), vec![all, self.taps, self.longest - 1]);
        Ok(NGrams {
            table: Embedding::new(hash.name("ngram_embedding.weight"), table, 1.0),
            multipliers: hash.integers("layer_multipliers", &[self.longest])?,
            rows: hash.integers("ngram_heads_vocab_sizes", &[heads])?,
            offsets: hash.integers("ngram_heads_offsets", &[heads])?,
            end_of_text: self.end_of_text,
            key: scope.biased("key_proj", all, self.width, false)?,
            value: scope.biased("value_proj", streams.hidden, self.width, false)?,
            key_norm: streams.norm(scope, "norm_key.weight", 1.0)?,
            query_norm: streams.norm(scope, "norm_query.weight", 1.0)?,
            convolution_norm: streams.norm(scope, "norm_conv.weight", 1.0)?,
            taps: Tensor::concat(vec![gaps, taps], 2)?.reshape(vec![all, self.taps * self.longest])?,
        })
    }
}

impl NGrams {
    /// For [`crate::model::Network::settings`].
    pub(in crate::model) fn settings(&self) -> Vec<(&'static str, String)> {
        vec![
            ("ngram_size", self.multipliers.elements().to_string()),
            ("eos_token_id", self.end_of_text.to_string()),
        ]
    }

    fn integers(&self, tensor: &Tensor) -> Result<Vec<i64>> {
        // A narrower type would have lost the multipliers' bits.
        ensure!(
            tensor.dtype() == DType::I64,
            "the hash of {} has {tensor:?} for 64-bit integers",
            self.table.name
        );
        Ok(tensor.to_bytes()?.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect())
    }

    /// Each head's row for each token.
    fn rows_of(&self, ids: &[u32], length: usize) -> Result<Vec<u32>> {
        let (multipliers, offsets) = (self.integers(&self.multipliers)?, self.integers(&self.offsets)?);
        let heads: Vec<(i64, i64)> = self.integers(&self.rows)?.into_iter().zip(offsets).collect();
        let all = self.table.table.shape()[0].min(u32::MAX as usize) as i64;
        if let Some((rows, first)) =
            heads.iter().find(|&&(rows, first)| rows < 1 || first < 0 || rows > all - first)
        {
            let name = &self.table.name;
            return Err(Error::damaged(format!(
                "{name} has {all} rows, and a head takes {rows} from {first} on"
            )));
        }
        let mut found = Vec::with_capacity(ids.len() * heads.len());
        for (place, &id) in ids.iter().enumerate() {
            let earlier = ids[place - place % length..place].iter().rev().map(|&id| i64::from(id));
            let mut earlier = earlier.take_while(|id| *id != self.end_of_text).fuse();
            let mut hash = i64::from(id).wrapping_mul(multipliers[0]);
            let orders = heads.chunks(heads.len() / (multipliers.len() - 1));
            for (multiplier, heads) in multipliers[1..].iter().zip(orders) {
                hash ^= earlier.next().unwrap_or(self.end_of_text).wrapping_mul(*multiplier);
                found.extend(heads.iter().map(|(rows, first)| (first + hash.rem_euclid(*rows)) as u32));
            }
        }
        Ok(found)
    }
}

impl Pass<'_> {
    /// What is added to the streams `x`.
    pub(in crate::model) fn ngrams(&self, block: &NGrams, x: &Matrix) -> Result<Matrix> {
        let (device, rows) = (self.device, block.rows_of(self.ids, self.length)?);
        let embedded = device.upload(&block.table.look_up(&rows)?, block.key.inputs())?;
        let keys = self.normalise_streams(&block.key_norm, &self.project(&block.key, &embedded)?)?;
        let queries = self.normalise_streams(&block.query_norm, x)?;
        let mut gated = device.gate_by_keys(&keys, &queries, &self.project(&block.value, &embedded)?)?;
        let normalised = self.normalise_streams(&block.convolution_norm, &gated)?;
        device.add(&mut gated, &device.convolve(&normalised, &block.taps, self.length)?)?;
        Ok(gated)
    }
}
