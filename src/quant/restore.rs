//! Putting a dequantized, changed model back in the form that it came in.

use std::collections::BTreeSet;

use super::skip::{LINEAR, Targets};
use super::{Packed, Quantization, QuantizedWeight, Scheme, SkipList, with_quantization};
use crate::checkpoint::{Checkpoint, Tensors, module_of, parents_of};
use crate::error::{AddContext, Result, bail};
use crate::tensor::Tensor;

impl Quantization {
    /// Quantizes a checkpoint as this one was.
    ///
    /// A tensor that is still the one that `dequantize` gave keeps its stored bytes, and a changed
    /// one is encoded again. `add` names further weights to quantize, unless the skip list has
    /// them. Every other new matrix joins the skip list, and layers that are gone leave it.
    pub fn restore(&self, checkpoint: Checkpoint, add: &BTreeSet<String>) -> Result<Checkpoint> {
        let Checkpoint { tensors: plain, config, side_files } = checkpoint;
        let (mut tensors, mut list) = (Tensors::new(), SkipList::of(&self.config)?);
        let (targets, listed) = (Targets::of(&self.config)?, list.entries.len());
        let mut skipped = Vec::new();
        for (name, tensor) in &plain {
            let module = module_of(name);
            match self.weights.get(name) {
                Some(weight) if weight.values.is(tensor) => tensors.extend(weight.parts.clone()),
                Some(weight) => tensors.extend(weight.encode_like(name, name, tensor)?),
                None if add.contains(name) && !list.skips(module) && targets.include(module, LINEAR) => {
                    let (like, weight) = self.nearest(name)?;
                    tensors.extend(weight.encode_like(like, name, tensor)?);
                }
                None => {
                    let is_matrix = tensor.shape().len() >= 2 && !name.ends_with("bias");
                    if is_matrix && !self.plain.contains(name) && !list.skips(module) {
                        skipped.push(name);
                    }
                    tensors.insert(name.clone(), tensor.clone());
                }
            }
        }
        let modules: BTreeSet<&str> = plain.keys().flat_map(|name| parents_of(name)).collect();
        let extras = self.extras.iter().filter(|(name, _)| modules.contains(module_of(name)));
        tensors.extend(extras.map(|(name, tensor)| (name.clone(), tensor.clone())));
        if self.config.is_null() {
            return Ok(Checkpoint { tensors, config, side_files });
        }

        skipped.into_iter().try_for_each(|name| list.add_tensor(name, &self.loaders))?;
        let former = self.plain.iter().chain(self.weights.keys()).flat_map(|name| parents_of(name));
        let gone: BTreeSet<&str> = former.filter(|module| !modules.contains(module)).collect();
        let keep = |entry: &str| !gone.contains(entry) || self.loaders.skipped.iter().any(|it| it == entry);
        let unchanged = list.entries.len() == listed && list.entries.iter().all(|entry| keep(entry));
        let block = if unchanged { self.config.clone() } else { list.write(&self.config, keep) };
        Ok(Checkpoint { tensors, config: with_quantization(&config, Some(block)), side_files })
    }

    /// The quantized weight whose name ends most like `name`: for a new layer's `q_proj`, another layer's.
    fn nearest(&self, name: &str) -> Result<(&String, &QuantizedWeight)> {
        let shared =
            |other: &str| other.rsplit('.').zip(name.rsplit('.')).take_while(|(a, b)| a == b).count();
        self.weights.iter().max_by_key(|(other, _)| shared(other)).context("no weight is quantized")
    }
}

impl QuantizedWeight {
    /// `tensor` under `name`, stored as this weight is under `like`.
    fn encode_like(&self, like: &str, name: &str, tensor: &Tensor) -> Result<Tensors> {
        let Some(scheme) = self.scheme else {
            bail!(
                "{name} would have to be written as {}, which zoo only reads", self.describe();
                "run `zoo dequantize` on the model first"
            );
        };
        let part = |suffix: &'static str| Some((suffix, self.parts.get(&format!("{like}{suffix}"))?));
        let (suffix, scales) =
            ["_scale_inv", "_scale", "_scales"].into_iter().find_map(part).context("no scales")?;
        let packed = match (scheme, tensor.shape()) {
            // An INT4 scale has its weight's dtype.
            (Scheme::Int4(_), _) => scheme.encode(name, &tensor.cast(scales.dtype())?)?,
            (Scheme::Fp8(_), &[count, _, _]) => {
                let each = (0..count).map(|index| scheme.encode(name, &tensor.select(0, index)?));
                let each = each.collect::<Result<Vec<_>>>()?;
                Packed {
                    codes: Tensor::stack(each.iter().map(|one| one.codes.clone()))?,
                    scales: Tensor::stack(each.iter().map(|one| one.scales.clone()))?,
                    zero_points: None,
                }
            }
            _ => scheme.encode(name, tensor)?,
        };
        let alike = tensor.shape() == self.values.shape();
        if let Scheme::Fp8(_) = scheme {
            let shape = if alike { scales.shape() } else { packed.scales.shape() };
            let scales = packed.scales.reshape(shape.to_vec())?;
            return Ok([(name.to_owned(), packed.codes), (format!("{name}{suffix}"), scales)].into());
        }
        let mut parts = scheme.store(name, tensor.shape(), packed)?;
        if let Some((suffix, shape)) = part("_shape").filter(|_| alike) {
            parts.insert(format!("{name}{suffix}"), shape.clone());
        }
        Ok(parts)
    }
}
