//! Computes a step with several transformers side by side, a block at a time.

use std::fmt;

use super::sequence::{Batch, Sample, Token};
use super::{TIME_FEATURES, Transformer};
use crate::context::check_cancelled;
use crate::device::{Activation, Device, Matrix, Modulation};
use crate::error::{AddContext, Result, ensure};
use crate::model::blocks::keys_values::Kept;
use crate::model::blocks::starts;
use crate::model::pass::{Pass, Placement};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StepStage {
    Embedding,
    Block(usize),
    Output,
}

impl fmt::Display for StepStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedding => f.write_str("embedding"),
            Self::Block(index) => write!(f, "block {index}"),
            Self::Output => f.write_str("output"),
        }
    }
}

/// Takes a sample's number, a stage, and what each transformer gives there, with a row for each token.
pub type Observer<'a> = dyn FnMut(usize, StepStage, &[Vec<f32>]) -> Result<()> + 'a;

/// Runs each sample of the batch. Only the results of the `wanted` stages come back from the device.
pub fn run(
    device: &dyn Device,
    transformers: &[&Transformer],
    batch: &Batch,
    wanted: fn(StepStage) -> bool,
    observe: &mut Observer,
) -> Result<()> {
    let first = transformers.first().context("there is no model to run")?;
    ensure!(transformers.iter().all(|other| other.is_sized_like(first)), "the models differ in their sizes");
    let mut one_sample = |(number, sample): (usize, &Sample)| {
        let blocks =
            (0..first.blocks.len()).flat_map(|index| transformers.iter().map(move |one| &one.blocks[index]));
        let projections =
            blocks.flat_map(|(attention, mlp)| [&attention.qkv, &attention.output, &mlp.up, &mlp.down]);
        device.schedule(projections.map(|projection| projection.linear.weight.clone()).collect());
        let start = |transformer| Step::start(device, transformer, &batch.tokens, sample);
        let mut steps = transformers.iter().copied().map(start).collect::<Result<Vec<_>>>()?;
        for (stage, _) in first.stages() {
            check_cancelled()?;
            steps.iter_mut().try_for_each(|step| step.advance(stage)).context(stage)?;
            if wanted(stage) {
                observe(number, stage, &steps.iter().map(Step::values).collect::<Result<Vec<_>>>()?)?;
            }
        }
        device.finish()
    };
    let result = batch.samples.iter().enumerate().try_for_each(&mut one_sample);
    device.schedule(Vec::new());
    result
}

/// One transformer on one sample.
struct Step<'a> {
    device: &'a dyn Device,
    transformer: &'a Transformer,
    placement: Placement,
    /// The row in which each token is computed.
    rows: Vec<u32>,
    /// For each row, 0 if it takes the sample's time and 1 if it takes time 0.
    times: Vec<u32>,
    /// Each has a row for both times.
    modulation: Matrix,
    last_modulation: Matrix,
    hidden: Matrix,
}

/// The cosines and then the sines that stand for a time from 0 to 1.
fn time_features(time: f32) -> Vec<f32> {
    let half = TIME_FEATURES / 2;
    let frequency = |index: usize| (-(10_000f64.ln() as f32) * index as f32 / half as f32).exp();
    let angles = (0..half).map(|index| 1000.0 * time * frequency(index));
    angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect()
}

impl<'a> Step<'a> {
    fn start(
        device: &'a dyn Device,
        transformer: &'a Transformer,
        all: &[Token],
        sample: &Sample,
    ) -> Result<Self> {
        let (order, ranges) = sample.arrange(all);
        let tokens: Vec<Token> = order.iter().map(|&index| all[index]).collect();
        let rope = transformer.rope.at(&Vec::from_iter(tokens.iter().map(|token| token.place)))?;
        let placement = Placement { rope: Some(rope), full: Some(ranges), sliding: None };
        let pass = Pass::of_patches(device, tokens.len(), &placement);

        let features = [time_features(sample.time), time_features(0.0)].concat();
        let time = pass.mlp(&transformer.time, &device.upload(&features, TIME_FEATURES)?)?;
        let time = device.activate(&time, Activation::Silu)?;
        let modulation = pass.project(&transformer.modulation, &time)?;
        let last_modulation = pass.project(&transformer.last_modulation, &time)?;
        let hidden = embed(&pass, transformer, &tokens, sample)?;

        let target = all.iter().filter_map(|token| token.image).max();
        let is_timeless = |token: &Token| transformer.timeless_conditions && token.image != target;
        let times = tokens.iter().map(|token| is_timeless(token).into()).collect();
        let mut rows = starts(0, order.len(), 1);
        rows.sort_unstable_by_key(|&row| order[row as usize]);
        Ok(Self { device, transformer, placement, rows, times, modulation, last_modulation, hidden })
    }

    fn advance(&mut self, stage: StepStage) -> Result<()> {
        let (device, transformer) = (self.device, self.transformer);
        let pass = Pass::of_patches(device, self.times.len(), &self.placement);
        let part = |table, index: usize| Modulation {
            table,
            first: index * transformer.width(),
            entries: &self.times,
        };
        let read = |x: &Matrix, scales| device.modulated_norm(x, scales, transformer.epsilon);
        match stage {
            StepStage::Embedding => {}
            StepStage::Block(index) => {
                let ((attention, mlp), table) = (&transformer.blocks[index], &self.modulation);
                let change = pass.grouped_attention(
                    attention,
                    &read(&self.hidden, part(table, 0))?,
                    &mut Kept::new(),
                )?;
                device.add_gated(&mut self.hidden, &change, part(table, 1))?;
                let change = pass.mlp(mlp, &read(&self.hidden, part(table, 2))?)?;
                device.add_gated(&mut self.hidden, &change, part(table, 3))?;
            }
            StepStage::Output => {
                self.hidden =
                    pass.project(&transformer.output, &read(&self.hidden, part(&self.last_modulation, 0))?)?;
            }
        }
        Ok(())
    }

    /// The latest result, in the order of the tokens.
    fn values(&self) -> Result<Vec<f32>> {
        self.device.values(&self.device.pick_rows(&self.hidden, &self.rows)?)
    }
}

fn embed(pass: &Pass, transformer: &Transformer, tokens: &[Token], sample: &Sample) -> Result<Matrix> {
    let device = pass.device;
    let text = device.upload(&sample.text, transformer.text_in.up.inputs())?;
    let text = pass.mlp(&transformer.text_in, &device.norm(&text, &transformer.text_norm)?)?;
    let latents = device.upload(&sample.latents, transformer.latents_in.inputs())?;
    let latents = pass.project(&transformer.latents_in, &latents)?;
    // Each gives its own tokens, and zeros for the other's.
    let spread = |x: &Matrix, of_images: bool| {
        let term = |token: &Token| {
            if token.image.is_some() == of_images { (token.source as u32, 1.0) } else { (0, 0.0) }
        };
        let (rows, weights): (Vec<u32>, Vec<f32>) = tokens.iter().map(term).unzip();
        device.mix_rows(x, &rows, &weights, 1)
    };
    let mut hidden = spread(&text, false)?;
    device.add(&mut hidden, &spread(&latents, true)?)?;
    Ok(hidden)
}
