//! What quantizing learns from running the model on calibration text.
//!
//! The layers are taken in turn. For [`gptq`], one pass over the text collects the Gram matrix of each
//! linear layer's inputs, and the weights are rounded. Routed experts are taken one at a time, on their
//! own tokens. Another pass, with any rounded weights, gives the next layer its inputs and measures the
//! [`ranges`] that static scales need. Activations and finished weights wait in scratch files.

mod cholesky;
mod gptq;
mod ranges;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::iter::repeat_n;
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;

use self::gptq::{Gram, Solver};
use self::ranges::Meter;
pub use self::ranges::Ranges;
use crate::context::{Progress, check_cancelled};
use crate::device::{Device, Matrix};
use crate::engine::Spill;
use crate::error::{AddContext, Result, ensure};
use crate::model::blocks::keys_values::{Kept, Slot};
use crate::model::blocks::{Mlp, Moe, Projection, stack_rows};
use crate::model::layer::{Block, Layer};
use crate::model::pass::{Pass, Routes, State, Watcher};
use crate::model::{Network, Stage, Tokens};
use crate::quant::{Encoding, Method, Packed, Rounding, Scheme};

/// About how many tokens are computed at a time.
const BATCH_TOKENS: usize = 4096;

#[derive(Default)]
pub struct Outcome {
    /// The chosen weights that GPTQ rounded. The others are left to a method that needs no data.
    pub weights: BTreeMap<String, Packed>,
    /// The weights of experts that too few tokens reached.
    pub fallbacks: Vec<String>,
    pub ranges: Ranges,
    pub tokens: usize,
}

/// The fewest tokens on which an expert with so many inputs is calibrated.
fn fewest_tokens(inputs: usize) -> usize {
    (inputs / 8).max(32)
}

/// Learns what `scheme` needs for the `chosen` weights of the decoder's layers. `progress` counts layers.
pub fn calibrate(
    device: &dyn Device,
    mut network: Network,
    texts: &[Tokens],
    chosen: &BTreeMap<String, Encoding>,
    scheme: Scheme,
    scratch: &Path,
    progress: &Progress,
) -> Result<Outcome> {
    let mut job = Calibrator {
        device,
        chosen,
        scheme,
        width: network.width(Stage::Layer(0)),
        batches: Vec::new(),
        hidden: Spill::new(scratch)?,
        expert_inputs: Spill::new(scratch)?,
        selections: Spill::new(scratch)?,
        kept: BTreeMap::new(),
        scratch,
        finished: Arc::new(Spill::new(scratch)?),
        outcome: Outcome::default(),
    };
    let longest = texts.iter().map(|tokens| tokens.length).max().unwrap_or(0);
    for tokens in texts {
        tokens.check(network.vocab())?;
        for ids in tokens.ids.chunks(BATCH_TOKENS.next_multiple_of(tokens.length)) {
            let first = job.outcome.tokens;
            // Each residual stream starts as the embedding.
            let (embedded, size) = (network.embedding.look_up(ids)?, network.hidden_size());
            let streams: Vec<&[f32]> =
                embedded.chunks(size).flat_map(|row| repeat_n(row, job.width / size)).collect();
            job.hidden.put(first * job.width, &streams.concat())?;
            job.batches.push(Batch {
                first,
                ids: ids.to_vec(),
                length: tokens.length,
                selection: first * longest,
                selected: false,
            });
            job.outcome.tokens += ids.len();
        }
    }
    let count = network.layers.len();
    for (index, layer) in network.layers.iter_mut().enumerate() {
        progress(index as u64, count as u64);
        if scheme.codec.method() == Some(Method::Gptq) {
            job.round_layer(layer)?;
        }
        if scheme.has_static_scales() {
            let meter = Meter::new(device, layer, &scheme);
            job.advance(layer, Some(&meter))?;
            meter.report(layer, &mut job.outcome.ranges);
        } else if index + 1 < count {
            job.advance(layer, None)?;
        }
    }
    Ok(job.outcome)
}

/// Sequences that are computed together, and their place in the scratch files.
struct Batch {
    first: usize,
    ids: Vec<u32>,
    length: usize,
    /// Where its [`State::selected`] is kept, and whether it has one.
    selection: usize,
    selected: bool,
}

struct Calibrator<'a> {
    device: &'a dyn Device,
    chosen: &'a BTreeMap<String, Encoding>,
    scheme: Scheme,
    width: usize,
    batches: Vec<Batch>,
    hidden: Spill,
    expert_inputs: Spill,
    selections: Spill,
    /// What [`State::kept`] held after the last layer, and how wide it is.
    kept: BTreeMap<Slot, (Spill, usize)>,
    scratch: &'a Path,
    finished: Arc<Spill>,
    outcome: Outcome,
}

/// Gram matrices, by the name of a projection's first weight.
type Grams = RefCell<HashMap<String, Gram>>;

/// Watches one batch pass through a layer that is to be rounded.
struct Recorder<'a> {
    calibrator: &'a Calibrator<'a>,
    batch: &'a Batch,
    grams: &'a Grams,
    /// For each routed expert, its tokens so far.
    tokens_of: &'a RefCell<Vec<Vec<usize>>>,
    /// Whether anything in the layer reads what its experts give.
    needs_experts: bool,
}

impl Watcher for Recorder<'_> {
    fn input(&self, projection: &Projection, x: &Matrix) -> Result<()> {
        self.calibrator.record(self.grams, projection, x)
    }

    fn routed(&self, x: &Matrix, routes: &Routes) -> Result<bool> {
        let (Calibrator { device, expert_inputs, .. }, first) = (self.calibrator, self.batch.first);
        expert_inputs.put(first * x.columns, &device.values(x)?)?;
        let mut tokens = routes.tokens.iter().map(|&token| first + token as usize);
        let mut tokens_of = self.tokens_of.borrow_mut();
        tokens_of.resize(routes.counts.len(), Vec::new());
        for (own, &count) in tokens_of.iter_mut().zip(&routes.counts) {
            own.extend(tokens.by_ref().take(count));
        }
        Ok(self.needs_experts)
    }
}

impl Calibrator<'_> {
    fn load(&self, batch: &Batch) -> Result<State> {
        check_cancelled()?;
        let read = |spill: &Spill, first: usize, columns: usize| {
            let mut values = vec![0.0; batch.ids.len() * columns];
            spill.get(first, &mut values)?;
            self.device.upload(&values, columns)
        };
        let mut kept = Kept::new();
        for (slot, (spill, columns)) in &self.kept {
            kept.insert(*slot, read(spill, batch.first * columns, *columns)?);
        }
        Ok(State {
            kept,
            hidden: read(&self.hidden, batch.first * self.width, self.width)?,
            selected: batch
                .selected
                .then(|| read(&self.selections, batch.selection, batch.length))
                .transpose()?,
        })
    }

    fn is_chosen(&self, projection: &Projection) -> bool {
        projection.parts.iter().any(|part| self.chosen.contains_key(&part.name))
    }

    fn record(&self, grams: &Grams, projection: &Projection, x: &Matrix) -> Result<()> {
        if !self.is_chosen(projection) {
            return Ok(());
        }
        let mut grams = grams.borrow_mut();
        let empty = || Gram { sum: vec![0.0; x.columns * x.columns], tokens: 0 };
        let gram = grams.entry(projection.parts[0].name.clone()).or_insert_with(empty);
        gram.tokens += x.rows;
        self.device.add_gram(x, 0..x.rows, &mut gram.sum)
    }

    /// Records the inputs of both halves of an MLP, whose output nothing needs.
    fn record_mlp(&self, grams: &Grams, mlp: &Mlp, x: &Matrix) -> Result<()> {
        self.record(grams, &mlp.up, x)?;
        if self.is_chosen(&mlp.down) {
            let inner = mlp.nonlinearity.apply(self.device, &self.device.linear(x, &mlp.up.linear)?)?;
            self.record(grams, &mlp.down, &inner)?;
        }
        Ok(())
    }

    fn round_layer(&mut self, layer: &mut Layer) -> Result<()> {
        let (grams, tokens_of) = (Grams::default(), RefCell::default());
        let is_moe = |block: &&Block| matches!(block, Block::Moe(_));
        ensure!(layer.blocks().filter(is_moe).count() <= 1, "GPTQ takes one block of experts in a layer");
        let needs_experts = !matches!(layer.blocks().last(), Some(Block::Moe(Moe { latent: None, .. })));
        for batch in &self.batches {
            let watcher =
                Recorder { calibrator: self, batch, grams: &grams, tokens_of: &tokens_of, needs_experts };
            let pass =
                Pass { watcher: Some(&watcher), ..Pass::of_text(self.device, &batch.ids, batch.length) };
            pass.layer(layer, &mut self.load(batch)?)?;
        }
        layer.projections_mut().into_iter().try_for_each(|projection| self.round(&grams, projection))?;
        for block in layer.blocks_mut() {
            if let Block::Moe(moe) = block {
                for (expert, tokens) in tokens_of.take().iter().enumerate() {
                    self.round_expert(moe, expert, tokens)?;
                }
            }
        }
        Ok(())
    }

    fn round_expert(&mut self, moe: &mut Moe, expert: usize, tokens: &[usize]) -> Result<()> {
        let mlp = Mlp {
            up: moe.ups[expert].clone(),
            nonlinearity: moe.nonlinearity,
            down: moe.downs[expert].clone(),
        };
        let names = mlp.up.parts.iter().chain(&mlp.down.parts).map(|part| &part.name);
        let names: Vec<String> = names.filter(|name| self.chosen.contains_key(*name)).cloned().collect();
        if names.is_empty() || tokens.len() < fewest_tokens(mlp.up.inputs()) {
            self.outcome.fallbacks.extend(names);
            return Ok(());
        }
        let (grams, inputs, width) = (Grams::default(), &self.expert_inputs, mlp.up.inputs());
        for tokens in tokens.chunks(BATCH_TOKENS) {
            check_cancelled()?;
            let mut rows = vec![0.0; tokens.len() * width];
            rows.par_chunks_mut(width)
                .zip(tokens)
                .try_for_each(|(row, token)| inputs.get(token * width, row))?;
            self.record_mlp(&grams, &mlp, &self.device.upload(&rows, width)?)?;
        }
        self.round(&grams, &mut moe.ups[expert])?;
        self.round(&grams, &mut moe.downs[expert])
    }

    /// Quantizes the chosen parts of a projection that has a Gram matrix, and makes it use them.
    fn round(&mut self, grams: &Grams, projection: &mut Projection) -> Result<()> {
        let subject = &projection.parts[0].name;
        let Some(gram) = grams.borrow_mut().remove(subject) else { return Ok(()) };
        let solver = Solver::new(&gram).context(subject)?;
        drop(gram);
        let mut weights = Vec::new();
        for part in &projection.parts {
            let mut weight = part.weight.clone();
            if let Some(encoding) = self.chosen.get(&part.name) {
                let rounding = Rounding::new(self.scheme.codec, &part.name, &weight, encoding)?;
                let (codes, grids) = solver.solve(&weight, &rounding).context(&part.name)?;
                let packed = rounding.pack(&codes, &grids).context(&part.name)?;
                let packed = packed.try_map(|tensor| self.finished.keep(tensor))?;
                weight = rounding.decode(&part.name, &packed)?;
                self.outcome.weights.insert(part.name.clone(), packed);
            }
            weights.push(weight);
        }
        projection.linear.weight = stack_rows(weights)?;
        Ok(())
    }

    /// Moves every batch through a layer.
    fn advance(&mut self, layer: &Layer, watcher: Option<&dyn Watcher>) -> Result<()> {
        // No layer replaces what an earlier one kept.
        let mut newly_kept = BTreeMap::new();
        for index in 0..self.batches.len() {
            let batch = &self.batches[index];
            let (pass, mut state) =
                (Pass { watcher, ..Pass::of_text(self.device, &batch.ids, batch.length) }, self.load(batch)?);
            self.device.schedule(layer.projections().iter().map(|each| each.linear.weight.clone()).collect());
            pass.layer(layer, &mut state)?;
            self.hidden.put(batch.first * self.width, &self.device.values(&state.hidden)?)?;
            if let Some(selected) = &state.selected {
                self.selections.put(batch.selection, &self.device.values(selected)?)?;
            }
            for (slot, x) in state.kept.iter().filter(|(slot, _)| !self.kept.contains_key(slot)) {
                if index == 0 {
                    newly_kept.insert(*slot, (Spill::new(self.scratch)?, x.columns));
                }
                newly_kept[slot].0.put(batch.first * x.columns, &self.device.values(x)?)?;
            }
            self.batches[index].selected = state.selected.is_some();
        }
        self.kept.append(&mut newly_kept);
        self.device.schedule(Vec::new());
        Ok(())
    }
}
