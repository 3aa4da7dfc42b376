//! Chooses the forward passes that decide whether two checkpoints compute the same.
//!
//! Equal weights must give equal results. Weights that rightly differ, by rounding or quantizing,
//! give results that are only measured. Each layout and each merge is then proved by a *control*:
//! a second pass over the very same values.

use super::SIDES;
use super::merged::Merge;
use super::parity::{self, Question};
use super::report::{Forward, Report, Verdict};
use crate::device::Device;
use crate::engine::Progress;
use crate::error::Result;
use crate::format::Format;
use crate::model::{Network, Tokens};
use crate::ops::forward;
use crate::ops::open::Model;

pub struct Passes<'a> {
    pub device: &'a dyn Device,
    /// Run in place of seeded tokens.
    pub text: Option<&'a str>,
    /// How many seeded tokens, or the most of the text's.
    pub length: Option<usize>,
    pub seed: u64,
    pub tolerance: f64,
    pub max_kl: Option<f64>,
    pub progress: &'a Progress<'a>,
}

const USUAL_LENGTH: usize = 128;

/// SplitMix64. Saved fingerprints depend on it.
pub fn mix(number: u64) -> u64 {
    let bits = number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

pub fn seeded_tokens(seed: u64, length: usize, vocab: usize) -> Tokens {
    let token = |position: usize| mix(mix(seed).wrapping_add(position as u64)) % vocab.max(1) as u64;
    Tokens { ids: (0..length).map(|position| token(position) as u32).collect(), length }
}

pub fn run(passes: &Passes, models: &[Model; 2], merge: Option<&Merge>, report: &mut Report) -> Result<()> {
    let identical =
        merge.is_none() && report.weights.as_ref().is_some_and(|weights| weights.tolerated.is_empty());
    let failed = report.verdict() == Verdict::Fail;
    let (networks, questions) = match plan(models, merge, identical, passes.tolerance) {
        Ok(planned) => planned,
        // One pass on the same values and settings could show nothing more.
        Err(error) if failed || (identical && models.iter().all(|model| !forward::is_megatron(model))) => {
            report.notes.push(format!("no forward pass was run: {error}"));
            return Ok(());
        }
        Err(error) => return Err(error.hint("--weights-only compares them without a forward pass")),
    };
    let tokens = tokens(passes, models, networks[0].vocab())?;
    let bytes: u64 =
        models.iter().flat_map(|model| model.checkpoint.tensors.values()).map(|one| one.bytes() as u64).sum();
    let (stages, done) =
        ((2 + networks[0].layers.len() + networks[0].mtp.len()) as u64, std::cell::Cell::new(0));
    let stage_done = || {
        (passes.progress)(bytes * done.get() / stages, bytes);
        done.set(done.get() + 1);
    };
    match parity::measure(
        passes.device,
        &networks.iter().collect::<Vec<_>>(),
        &tokens,
        questions,
        &stage_done,
    ) {
        Ok(mut parities) => {
            let (main, controls) = (parities.remove(0), parities);
            let (device, tokens, max_kl) = (passes.device.name(), tokens.length, passes.max_kl);
            report.forward = Some(Forward { device, tokens, max_kl, main, controls, diagnosis: Vec::new() });
        }
        Err(error) if failed => report.notes.push(format!("no forward pass was run: {error}")),
        Err(error) => return Err(error),
    }
    let mut notes: Vec<String> = networks.into_iter().flat_map(|network| network.notes).collect();
    notes.extend(passes.device.take_notes());
    if models.iter().any(|model| model.format == Format::Paddle) {
        notes
            .push("Paddle's layout has no pass of its own: its tensors were read through the mapping".into());
    }
    for note in notes {
        if !report.notes.contains(&note) {
            report.notes.push(note);
        }
    }
    Ok(())
}

/// The networks to run, A's and B's first, and what to ask of them, A against B first.
fn plan(
    models: &[Model; 2],
    merge: Option<&Merge>,
    identical: bool,
    tolerance: f64,
) -> Result<(Vec<Network>, Vec<Question>)> {
    let first = merge.map_or_else(|| forward::network(&models[0]), Merge::unmerged)?;
    let mut networks = vec![first, forward::network(&models[1])?];
    let title = if merge.is_some() { "A with the adapter unmerged against B" } else { "A against B" };
    let mut questions =
        vec![Question { title: title.into(), networks: [0, 1], tolerance: identical.then_some(tolerance) }];
    for (index, model) in models.iter().enumerate().filter(|_| !identical) {
        let title = match merge {
            Some(_) if index == 0 => "the exact merge against the adapter unmerged".into(),
            _ if forward::is_megatron(model) => {
                format!("{}'s weights in Hugging Face's layout against Megatron's", SIDES[index])
            }
            _ => continue,
        };
        questions.push(Question { title, networks: [networks.len(), index], tolerance: Some(tolerance) });
        networks.push(forward::hf_network(model)?);
    }
    let mtp = networks.iter().map(|network| network.mtp.len()).min().unwrap_or(0);
    networks.iter_mut().for_each(|network| network.mtp.truncate(mtp));
    Ok((networks, questions))
}

fn tokens(passes: &Passes, models: &[Model; 2], vocab: usize) -> Result<Tokens> {
    let Some(text) = passes.text else {
        return Ok(seeded_tokens(passes.seed, passes.length.unwrap_or(USUAL_LENGTH), vocab));
    };
    // A merged model may have new tokens.
    let [a, b] = models.each_ref().map(|model| &model.checkpoint);
    let mut ids = forward::tokenize(if b.side_files.contains_key("tokenizer.json") { b } else { a }, text)?;
    ids.truncate(passes.length.unwrap_or(usize::MAX));
    Ok(Tokens { length: ids.len(), ids })
}
