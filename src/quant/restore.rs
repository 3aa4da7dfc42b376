//! Putting a dequantized, changed model back in the form that it came in.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::container::retyped;
use super::declaration::side_json;
use super::parts::BLOCK_SCALES;
use super::stored::part_name;
use super::{Clash, Codec, Container, Encoding, Packed, Quantization, QuantizedWeight, Scheme, SkipList};
use super::{modelopt, with_quantization};
use crate::checkpoint::{Checkpoint, Tensors, module_of, parents_of};
use crate::error::{AddContext, Result, bail};
use crate::tensor::{DType, Tensor};

/// About how many columns of a matrix that is stored transposed are encoded together.
const STRIP: usize = 512;

impl Quantization {
    /// Quantizes a checkpoint as this one was.
    ///
    /// A tensor that is still the one that `dequantize` gave keeps its stored bytes, and a changed
    /// one is encoded again. Every new matrix joins the skip list, and layers that are gone leave it.
    /// `warnings` gets what that list cannot say.
    pub fn restore(&self, checkpoint: Checkpoint, warnings: &mut Vec<String>) -> Result<Checkpoint> {
        let Checkpoint { tensors: plain, config, mut side_files } = checkpoint;
        let (mut tensors, mut list) = (Tensors::new(), SkipList::of(&self.declaration.block)?);
        let listed = list.entries.len();
        let mut skipped = Vec::new();
        for (name, tensor) in &plain {
            match self.weights.get(name) {
                Some(weight) if weight.values.is(tensor) => tensors.extend(weight.parts()),
                Some(weight) => tensors.extend(weight.encode_like(name, tensor)?),
                None => {
                    let is_matrix = tensor.shape().len() >= 2 && !name.ends_with("bias");
                    if is_matrix && !self.plain.contains(name) && !list.skips(module_of(name)) {
                        skipped.push(name.as_str());
                    }
                    tensors.insert(name.clone(), tensor.clone());
                }
            }
        }
        let modules: BTreeSet<&str> = plain.keys().flat_map(|name| parents_of(name)).collect();
        let extras = self.extras.iter().filter(|(name, _)| modules.contains(module_of(name)));
        tensors.extend(extras.map(|(name, tensor)| (name.clone(), tensor.clone())));

        let quantized = self.weights.keys().filter(|name| plain.contains_key(*name));
        let quantized: Vec<&str> = quantized.map(String::as_str).collect();
        let clashes = list.add_plain(&skipped, &quantized, &self.loaders)?;
        let clash = clashes.iter().find(|it| skipped.contains(&it.tensor.as_str()));
        warnings.extend(clash.map(|Clash { engine, tensor }| {
            format!("{engine} will take {tensor} for quantized, as it gives a quantized module the same name")
        }));
        let added: Vec<&str> = list.entries.iter().skip(listed).map(String::as_str).collect();
        let is_modelopt = modelopt::is_modelopt(&self.declaration.block);
        if is_modelopt
            && !added.is_empty()
            && let Some(file) = side_json(&side_files, modelopt::FILE)?
        {
            let text = serde_json::to_vec_pretty(&modelopt::with_skipped(&file, modelopt::LISTS[0], &added))?;
            side_files.insert(modelopt::FILE.into(), Tensor::from_bytes(DType::U8, vec![text.len()], text)?);
        }
        if self.config.is_null() {
            return Ok(Checkpoint { tensors, config, side_files });
        }

        let former = self.plain.iter().chain(self.weights.keys()).flat_map(|name| parents_of(name));
        let gone: BTreeSet<&str> = former.filter(|module| !modules.contains(module)).collect();
        let unquantized = plain.keys().filter(|name| !self.weights.contains_key(*name));
        let needed = self.loaders.all_names(unquantized.flat_map(|name| parents_of(name)).collect());
        let gone = &self.loaders.all_names(gone) - &needed;
        let keep = |entry: &str| !gone.contains(entry) || self.loaders.skipped.iter().any(|it| it == entry);
        let block = if added.is_empty() && list.entries.iter().all(|entry| keep(entry)) {
            self.config.clone()
        } else if is_modelopt {
            modelopt::with_skipped(&self.config, modelopt::LISTS[1], &added)
        } else if self.config["quant_method"] == "gptq" {
            gptq_with_skipped(&self.config, &added)
        } else {
            list.write(&self.config, keep)
        };
        Ok(Checkpoint { tensors, config: with_quantization(&config, Some(block)), side_files })
    }
}

/// GPTQ has no skip list, but its loaders leave out what a `-:` pattern of `dynamic` matches.
fn gptq_with_skipped(block: &Value, modules: &[&str]) -> Value {
    let mut block = block.clone();
    for module in modules {
        block["dynamic"][format!("-:{}$", regex::escape(module))] = json!({});
    }
    block
}

impl QuantizedWeight {
    /// The tensors that store a changed weight as this one is stored.
    fn encode_like(&self, name: &str, tensor: &Tensor) -> Result<Tensors> {
        let Some(scheme) = self.scheme else {
            bail!(
                "{name} would have to be written as {}, which zoo only reads", self.describe();
                "run `zoo dequantize` on the model first"
            );
        };
        let packed = self.encode(scheme, name, tensor)?;
        let part = |suffix: &str| Some((part_name(name, suffix), self.part(suffix)?));
        let alike = tensor.shape() == self.values.shape();
        if matches!(scheme.codec, Codec::Fp8(_)) || scheme.container == Container::Fp8 {
            // Its makers differ on the scales' name and shape, and on the types of bytes.
            let (scale_name, scales) =
                BLOCK_SCALES.into_iter().chain(["_scale"]).find_map(part).context("no scales")?;
            let shape = if alike { scales.shape() } else { packed.scales.shape() };
            let scales = retyped(packed.scales.reshape(shape.to_vec())?, scales.dtype());
            let codes = retyped(packed.codes, part("").context("no codes")?.1.dtype());
            return Ok([(name.to_owned(), codes), (scale_name, scales)].into());
        }
        let mut parts = scheme.store(name, tensor.shape(), packed)?;
        let group_index = part(".g_idx");
        let kept = part("_shape").filter(|_| alike).into_iter().chain(group_index);
        parts.extend(kept.map(|(name, part)| (name, part.clone())));
        Ok(parts)
    }

    fn encode(&self, scheme: Scheme, name: &str, tensor: &Tensor) -> Result<Packed> {
        // The weights that engines fuse with this one have its global scale, and may not have changed.
        let global_scale = self.decoder().packed.global_scale.clone();
        let encoding = Encoding { global_scale, ..Encoding::default() };
        // The scales of integers have their weight's dtype.
        let is_integer = matches!(scheme.codec, Codec::Int4(_) | Codec::Int8);
        let tensor = if is_integer { &tensor.cast(self.scale_dtype())? } else { tensor };
        let encode = |matrix: Result<Tensor>| scheme.encode(name, &matrix?, &encoding);
        match (tensor.shape(), scheme.codec.group()) {
            (&[count, _, _], _) if scheme.container != Container::Blocks => {
                join((0..count).map(|index| encode(tensor.select(0, index))), Tensor::stack)
            }
            // A run of such a file needs a few columns of every row. Encoding whole rows for each would
            // take time in the square of the size.
            (&[_, columns], Some(group)) if scheme.container.is_transposed() => {
                let width = group * 8 * (STRIP / (group * 8)).max(1);
                let strip = |first: usize| encode(tensor.slice(1, first..columns.min(first + width)));
                join((0..columns).step_by(width).map(strip), |parts| Tensor::concat(parts, 1))
            }
            _ => encode(Ok(tensor.clone())),
        }
    }
}

/// Joins the codes of several pieces, and likewise their scales and zero points.
fn join(
    pieces: impl Iterator<Item = Result<Packed>>,
    join: impl Fn(Vec<Tensor>) -> Result<Tensor>,
) -> Result<Packed> {
    let pieces = pieces.collect::<Result<Vec<_>>>()?;
    let codes = join(pieces.iter().map(|piece| piece.codes.clone()).collect())?;
    let scales = join(pieces.iter().map(|piece| piece.scales.clone()).collect())?;
    let zero_points: Option<Vec<_>> = pieces.iter().map(|piece| piece.zero_points.clone()).collect();
    Ok(Packed { zero_points: zero_points.map(&join).transpose()?, ..Packed::new(codes, scales) })
}
