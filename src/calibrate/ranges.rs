//! The largest magnitudes that a layer's activations reach, from which static scales are made.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use rayon::prelude::*;

use crate::checkpoint::module_of;
use crate::device::{Cpu, Device, HeadLayout, Matrix, Rope, cpu};
use crate::error::{Result, ensure};
use crate::model::blocks::Projection;
use crate::model::layer::{Block, Layer};
use crate::model::pass::Watcher;
use crate::quant::Scheme;

#[derive(Default)]
pub struct Ranges {
    /// Of the inputs to each weight, by its name.
    pub inputs: BTreeMap<String, f32>,
    /// Of the cached keys and values, by the name of their attention.
    pub caches: BTreeMap<String, [f32; 2]>,
}

/// Watches the passes through one layer.
pub struct Meter<'a> {
    device: &'a dyn Device,
    /// Whether every projection's inputs are measured, and not only those that are cached.
    all_inputs: bool,
    /// The weights that read a cached latent.
    latents: Vec<String>,
    /// By the name of a projection's first weight.
    inputs: RefCell<BTreeMap<String, f32>>,
    /// `None` if the cache is not measured.
    cache: Option<Cell<[f32; 2]>>,
}

impl<'a> Meter<'a> {
    pub fn new(device: &'a dyn Device, layer: &Layer, scheme: &Scheme) -> Self {
        let latents = layer.blocks().filter_map(|block| match block {
            Block::Latent(block) => Some(block.kv_up.parts[0].name.clone()),
            _ => None,
        });
        Self {
            device,
            all_inputs: scheme.static_inputs,
            latents: latents.collect(),
            inputs: RefCell::default(),
            cache: scheme.kv_cache.then(Cell::default),
        }
    }

    fn input_of(&self, projection: &Projection) -> f32 {
        self.inputs.borrow().get(&projection.parts[0].name).copied().unwrap_or(0.0)
    }

    /// Adds what it saw of `layer` to the `ranges`.
    pub fn report(self, layer: &Layer, ranges: &mut Ranges) {
        let mut put = |projection: &Projection, range: f32| {
            ranges.inputs.extend(projection.parts.iter().map(|part| (part.name.clone(), range)));
        };
        layer.projections().into_iter().for_each(|projection| put(projection, self.input_of(projection)));
        for block in layer.blocks() {
            if let Block::Moe(moe) = block {
                // Engines keep one scale for all experts, so one that no token reached has a scale too.
                for experts in [&moe.ups, &moe.downs] {
                    experts.iter().for_each(|expert| put(expert, self.input_of(&experts[0])));
                }
            }
        }
        let Some([keys, values]) = self.cache.as_ref().map(Cell::get) else { return };
        for block in layer.blocks() {
            let (output, keys) = match block {
                Block::Grouped(block) => (&block.output, keys),
                // Engines cache the latent in place of whole keys, under the keys' scale.
                Block::Latent(block) => (&block.output, keys.max(self.input_of(&block.kv_up))),
                _ => continue,
            };
            ranges.caches.insert(module_of(module_of(&output.parts[0].name)).to_owned(), [keys, values]);
        }
    }
}

impl Watcher for Meter<'_> {
    fn input(&self, projection: &Projection, x: &Matrix) -> Result<()> {
        let name = &projection.parts[0].name;
        if !self.all_inputs && !self.latents.contains(name) {
            return Ok(());
        }
        let range =
            self.device.values(x)?.par_chunks(x.columns).map(largest_bits).max().map_or(0.0, f32::from_bits);
        ensure!(
            range.is_finite(),
            "{name}: its inputs are not finite"; "`zoo verify` finds weights that are NaN or infinite"
        );
        let range = range.max(self.input_of(projection));
        self.inputs.borrow_mut().insert(name.clone(), range);
        Ok(())
    }

    fn expert_inputs(&self, experts: &[Projection], x: &Matrix) -> Result<()> {
        self.input(&experts[0], x)
    }

    fn heads(&self, qkv: &Matrix, layout: &HeadLayout, rope: &Rope, length: usize) -> Result<()> {
        let Some(cache) = &self.cache else { return Ok(()) };
        // Keys are cached after their norm and RoPE. A GPU holds those in a form of its own.
        let layout = HeadLayout { queries: Vec::new(), ..layout.clone() };
        let heads =
            Cpu.pack_heads(&Cpu.upload(&self.device.values(qkv)?, qkv.columns)?, &layout, rope, length)?;
        let mut ranges = cache.get().map(f32::to_bits);
        for row in cpu::rows_of(&heads)? {
            let (keys, values) = row.split_at(heads.key_heads * heads.key_size);
            ranges = [ranges[0].max(largest_bits(keys)), ranges[1].max(largest_bits(values))];
        }
        cache.set(ranges.map(f32::from_bits));
        Ok(())
    }
}

/// The bits of the largest magnitude. Those of a NaN are above all others, so it is not lost.
fn largest_bits(values: &[f32]) -> u32 {
    values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits()))
}
