//! The tensors of a checkpoint as they are compared and digested, whatever its format.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::allowance::Codes;
use crate::checkpoint::Tensors;
use crate::engine::Part;
use crate::error::Result;
use crate::format::legacy::{FilePosition, ParallelSizes};
use crate::format::{Format, Saved, comfyui, hf, legacy, paddle, state_dict, torch_dist};
use crate::mapping::{Layout, Section, Side, is_router_bias};
use crate::open::{self, Located, Model};
use crate::quant::{Code, QuantizedWeight};
use crate::tensor::Tensor;

pub type Weights = BTreeMap<String, ComparedWeight>;

#[derive(Clone)]
pub struct ComparedWeight {
    pub tensor: Tensor,
    pub section: Section,
    /// Its name in the checkpoint, or that of the fused tensor that holds it.
    pub stored_as: String,
    /// The tensor that it should repeat, as a tied head does the embedding.
    pub copy_of: Option<String>,
    /// Rounding it changes the model, not just its precision.
    pub keeps_precision: bool,
    /// Shared, since a large model has tens of thousands of weights and only a few forms.
    pub quantized: Option<Arc<Quantized>>,
}

/// How a weight is quantized.
#[derive(Clone, PartialEq)]
pub struct Quantized {
    pub grid: Codes,
    pub has_one_scale: bool,
    /// Its form in words, and the rows and columns that share a scale.
    pub scheme: String,
    pub block: [usize; 2],
}

impl ComparedWeight {
    pub fn plain(name: &str, tensor: &Tensor) -> Self {
        Self {
            tensor: tensor.clone(),
            section: Section::Language,
            stored_as: name.into(),
            copy_of: None,
            keeps_precision: is_router_bias(name, None),
            quantized: None,
        }
    }

    pub fn grid(&self) -> Option<Codes> {
        self.quantized.as_ref().map(|quantized| quantized.grid)
    }
}

/// The model's weights under the family's usual names, with experts one by one. Tensors that do
/// not fit the config keep the names that they have: [`Model::check`] says what is wrong.
pub fn weights(model: &Model) -> Weights {
    let tensors = &model.checkpoint.tensors;
    let no_layout = Layout::default();
    let layout = model.mapped.as_ref().map_or(&no_layout, |mapped| &mapped.layout);
    let usual = model.weights();
    let kinds = layout.kinds_in(tensors);
    let as_named = |(name, tensor): (&String, &Tensor)| {
        let copy_of =
            layout.aliases_on(Side::Hf).find(|alias| alias.name == *name).map(|alias| alias.of.clone());
        (
            name.clone(),
            open::Weight { tensor: tensor.clone(), kind: kinds.get(name.as_str()).copied(), copy_of },
        )
    };
    let mut all = usual.unwrap_or_else(|_| {
        tensors.iter().filter(|(name, _)| layout.ignores(name).is_none()).map(as_named).collect()
    });
    // MTP layers that no trainer has are weights all the same; buffers such as `inv_freq` are not.
    let is_unmapped = |name: &str| {
        !layout.is_leftover(name) && layout.ignores(name).is_some_and(|section| section != Section::Language)
    };
    all.extend(tensors.iter().filter(|(name, _)| is_unmapped(name)).map(as_named));

    // An expert that the checkpoint does not name lies in the fused tensor of its rule.
    let rule_of = |name: &str| Some(kinds.get(name).filter(|kind| !kind.is_copy)?.rule);
    let by_rule: HashMap<usize, &String> =
        tensors.keys().filter_map(|name| Some((rule_of(name)?, name))).collect();
    let mut forms = Vec::new();
    let describe = |(name, open::Weight { tensor, kind, copy_of }): (String, open::Weight)| {
        let fused = kind.filter(|kind| !kind.is_copy && !tensors.contains_key(&name));
        let stored_as = fused.and_then(|kind| by_rule.get(&kind.rule).copied()).unwrap_or(&name).clone();
        let quantized = model.quantization.as_ref().and_then(|all| all.weights.get(&stored_as));
        let weight = ComparedWeight {
            section: kind.map(|kind| kind.section).or_else(|| layout.ignores(&name)).unwrap_or_default(),
            keeps_precision: is_router_bias(&name, kind.as_ref()),
            quantized: quantized.map(|quantized| Quantized::new(quantized, &tensor).shared(&mut forms)),
            tensor,
            stored_as,
            copy_of,
        };
        (name, weight)
    };
    all.into_iter().map(describe).collect()
}

/// The sections that these weights are in, apart from the language model.
pub fn optional_sections(weights: &Weights) -> BTreeSet<Section> {
    weights.values().map(|weight| weight.section).filter(|section| *section != Section::Language).collect()
}

impl Quantized {
    fn new(weight: &QuantizedWeight, seen_as: &Tensor) -> Self {
        let block @ [rows, columns] = weight.block();
        // Only the row is known to hold a group that is reordered.
        let group = if weight.is_reordered() { usize::MAX } else { columns };
        let grid = match weight.code() {
            Code::E4M3 => Codes::Fp8,
            // Stacked experts may be seen transposed, and their groups then run down the columns.
            Code::E2M1 => Codes::Fp4 { group: (seen_as.shape().len() == 2).then_some(columns) },
            Code::Int4 => Codes::Integer { bits: 4, group },
            Code::Int8 | Code::PackedInt8 => Codes::Integer { bits: 8, group },
        };
        let has_one_scale = rows.saturating_mul(columns) >= seen_as.elements();
        Self { grid, has_one_scale, scheme: weight.describe(), block }
    }

    /// Its equal among the `known`, which it joins if there is none.
    fn shared(self, known: &mut Vec<Arc<Self>>) -> Arc<Self> {
        known.iter().find(|form| ***form == self).cloned().unwrap_or_else(|| {
            let form = Arc::new(self);
            known.push(form.clone());
            form
        })
    }
}

/// The names that one part reads of these sides, in order: a run of about equal bytes, with each
/// copy beside its original.
pub fn share<'a>(sides: &[&'a Weights], part: Option<Part>) -> Vec<&'a str> {
    let find = |name: &str| sides.iter().find_map(|side| side.get(name));
    let leader = |name: &'a str| -> &'a str {
        let original = find(name).and_then(|weight| weight.copy_of.as_deref());
        original.filter(|of| find(of).is_some_and(|weight| weight.copy_of.is_none())).unwrap_or(name)
    };
    let mut names: Vec<&str> = sides.iter().flat_map(|side| side.keys()).map(String::as_str).collect();
    names.sort();
    names.dedup();
    let leaders: Vec<&str> = names.iter().copied().filter(|&name| leader(name) == name).collect();
    let bytes = |name: &&str| find(name).map_or(0, |weight| weight.tensor.bytes() as u64);
    let sizes: Vec<u64> = leaders.iter().map(bytes).collect();
    let ours = &leaders[part.unwrap_or(Part::WHOLE).share(&sizes)];
    names.retain(|name| ours.binary_search(&leader(name)).is_ok());
    names
}

/// A checkpoint's tensors as its files hold them, such as `tp0.pp1.ep0.chunk0/KEY` for a per-rank file,
/// and `vae/KEY` for another component of a pipeline.
pub fn stored(located: &Located) -> Result<Tensors> {
    let prefix =
        |_: &ParallelSizes, FilePosition { tp, pp, ep }, chunk| format!("tp{tp}.pp{pp}.ep{ep}.chunk{chunk}");
    let mut tensors = saved(located, prefix)?.tensors;
    for (component, own) in hf::other_components(&located.folder)? {
        tensors.extend(own.into_iter().map(|(name, tensor)| (format!("{component}/{name}"), tensor)));
    }
    Ok(tensors)
}

/// Reads a checkpoint without its config. Ranks stay apart: each one's keys start with its `prefix`.
pub fn saved(
    Located { folder, format, dir, .. }: &Located,
    prefix: fn(&ParallelSizes, FilePosition, usize) -> String,
) -> Result<Saved> {
    match format {
        Format::HuggingFace => Ok(Saved { tensors: hf::read(folder)?.0.tensors, ..Saved::default() }),
        Format::Comfyui => comfyui::read(dir),
        Format::TorchDist => torch_dist::read(dir),
        Format::Dcp | Format::DcpSafetensors | Format::Verl | Format::DeepSpeed | Format::FsdpDtensor => {
            state_dict::read(*format, dir)
        }
        Format::Paddle => Ok(paddle::read(dir)?.saved),
        Format::Legacy => {
            let legacy::Ranks { grid, ranks, args, iteration, training_state_bytes, .. } = legacy::read(dir)?;
            let mut tensors = Tensors::new();
            for rank in ranks {
                for (index, chunk) in rank.chunks.into_iter().enumerate() {
                    let prefix = prefix(&grid, rank.position, index);
                    tensors
                        .extend(chunk.tensors.into_iter().map(|(key, it)| (format!("{prefix}/{key}"), it)));
                }
            }
            Ok(Saved { tensors, args, iteration, training_state_bytes, ..Saved::default() })
        }
    }
}

/// The place of an element on each axis, from its number in row-major order.
pub fn index_of(tensor: &Tensor, element: usize) -> Vec<usize> {
    let steps = crate::tensor::strides(tensor.shape());
    steps.iter().zip(tensor.shape()).map(|(step, len)| element / step % len).collect()
}
