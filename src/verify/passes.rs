//! Chooses the forward passes that decide whether two checkpoints compute the same.
//!
//! Equal weights must give equal results. Weights that rightly differ, by rounding or quantizing,
//! give results that are only measured. Each layout and each merge is then proved by a *control*:
//! a second pass over the very same values.

use super::merged::Merge;
use super::parity::{self, Parity};
use super::report::{Forward, Report, Verdict};
use super::{SIDES, Verify, input, towers};
use crate::context::{Task, progress};
use crate::device::{Device, Precision};
use crate::error::{AddContext, Result, ensure};
use crate::forward::{self, is_megatron};
use crate::mapping::{Head, Section};
use crate::model::{Network, Tokens, hf};
use crate::open::Model;
use crate::option::WEIGHTS_ONLY;

struct PassPlan {
    /// A's and B's first.
    networks: Vec<Network>,
    /// For each further network, the side whose Hugging Face view it is.
    controlled: Vec<usize>,
    /// A against B first.
    pairs: Vec<Parity>,
    /// Whether a side has more MTP layers than are run.
    drops_mtp: bool,
}

pub const MERGE_CONTROL: &str = "the exact merge against the adapter unmerged";

pub fn main_title(merge: Option<&Merge>) -> String {
    if merge.is_some() { "A with the adapter unmerged against B" } else { "A against B" }.into()
}

/// Whether the two sides have the very same weights, so that their passes must agree.
pub fn are_unrounded(report: &Report, merge: Option<&Merge>) -> bool {
    merge.is_none() && report.weights.as_ref().is_some_and(|weights| weights.tolerated.is_empty())
}

/// The device's precision counts, which under `--device auto` may not be the one asked for.
pub fn tolerance_on(device: &dyn Device, options: &Verify) -> f64 {
    options.tolerance.unwrap_or(match device.precision() {
        Precision::F32 => 1e-4,
        Precision::Bf16 => 3e-2,
    })
}

pub fn run(
    options: &Verify,
    device: &dyn Device,
    models: &[Model; 2],
    merge: Option<&Merge>,
    report: &mut Report,
) -> Result<()> {
    let tolerance = tolerance_on(device, options);
    let unrounded = are_unrounded(report, merge);
    let failed = report.verdict() == Verdict::Fail;
    let mut plan = match PassPlan::new(models, merge, unrounded, tolerance) {
        Ok(plan) => plan,
        // One pass on the same values and settings could show nothing more.
        Err(error) if failed || (unrounded && !models.iter().any(is_megatron)) => {
            report.unproved("the forward pass", format!("no forward pass was run: {error}"));
            return Ok(());
        }
        Err(error) => return Err(error.hint(format!("{WEIGHTS_ONLY} compares them without a forward pass"))),
    };
    let first = &plan.networks[0];
    ensure!(
        options.max_kl.is_none() || (first.head != Head::Absent && first.outputs() > 1),
        "a limit on KL needs a choice among tokens or labels, and this model's {} are none", first.output_name();
        "leave the limit out: the report gives their error"
    );
    let (input, tokens) = input::choose(options, models, plan.networks[0].vocab(), report)?;
    match plan.measure(device, models, &tokens) {
        Ok(mut controls) => {
            report.forward = Some(Forward {
                device: device.name(),
                input,
                tokens: tokens.length,
                patches: None,
                max_kl: options.max_kl,
                main: controls.remove(0),
                controls,
                diagnosis: Vec::new(),
            });
        }
        Err(error) if failed => {
            report.unproved("the forward pass", format!("no forward pass was run: {error}"))
        }
        // Only the Megatron pass reads anything that the comparison of the weights has not: the ranks' copies.
        Err(error) => match models.iter().rposition(|model| model.stored.ranks.is_some()) {
            Some(index) if error.is_damage() => report.damage(SIDES[index], &error),
            _ => return Err(error),
        },
    }
    towers::run(options, device, models, merge, &plan.controlled, report)?;
    plan.list_unproved(models, report);
    for note in plan.networks.iter().flat_map(Network::notes).chain(device.take_notes()) {
        report.note(note);
    }
    Ok(())
}

impl PassPlan {
    /// Where the weights are `unrounded`, A and B must agree and need no controls.
    fn new(models: &[Model; 2], merge: Option<&Merge>, unrounded: bool, tolerance: f64) -> Result<Self> {
        let a = merge.map_or_else(|| forward::network(&models[0]), Merge::unmerged).context(SIDES[0])?;
        let b = forward::network(&models[1]).context(SIDES[1])?;
        let [ours, theirs] = [&a, &b].map(|network| {
            let (layers, width, vocab) = (network.layers.len(), network.hidden_size(), network.vocab());
            format!("{layers} layers, {width} wide, and a vocabulary of {vocab}")
        });
        ensure!(ours == theirs, "A has {ours}; B has {theirs}");
        let [ours, theirs] =
            [&a, &b].map(|network| format!("{} of width {}", network.output_name(), network.outputs()));
        ensure!(ours == theirs, "A gives {ours}; B gives {theirs}");

        let main = Parity::new(main_title(merge), [0, 1], unrounded.then_some(tolerance));
        let mut plan =
            Self { networks: vec![a, b], controlled: Vec::new(), pairs: vec![main], drops_mtp: false };
        if !unrounded {
            plan.add_controls(models, merge.is_some(), tolerance)?;
        }
        let mtp = plan.networks.iter().map(|network| network.mtp.len()).min().unwrap_or(0);
        plan.drops_mtp = plan.networks.iter().any(|network| network.mtp.len() > mtp);
        plan.networks.iter_mut().for_each(|network| network.mtp.truncate(mtp));
        if models.iter().any(is_megatron) {
            plan.networks.iter_mut().for_each(Network::side_with_megatron);
        }
        Ok(plan)
    }

    /// Names what the networks' agreement does not show.
    fn list_unproved(&self, models: &[Model; 2], report: &mut Report) {
        for (what, why) in self.networks.iter().flat_map(|network| &network.unproved) {
            report.unproved(what, why.clone());
        }
        if self.drops_mtp && !report.absent_sections.iter().any(|absent| absent.section == Section::Mtp) {
            report.unproved("the MTP layers", "one side has MTP layers that the other lacks".into());
        }
        if models.iter().any(|model| is_megatron(model) && !hf::knows(&model.checkpoint.config)) {
            let why = "zoo has no record of this model type, so both passes take the mapping's word for what \
                       config.json does not state: its defaults, and flags such as --rotary-interleaved";
            report.unproved("the mapping's defaults", why.into());
        }
    }

    fn add_controls(&mut self, models: &[Model; 2], a_is_merged: bool, tolerance: f64) -> Result<()> {
        for (index, model) in models.iter().enumerate() {
            let title = if index == 0 && a_is_merged {
                MERGE_CONTROL.into()
            } else if is_megatron(model) {
                format!("{}'s weights in Hugging Face's layout against Megatron's", SIDES[index])
            } else {
                continue;
            };
            self.pairs.push(Parity::new(title, [self.networks.len(), index], Some(tolerance)));
            self.controlled.push(index);
            self.networks.push(forward::hf_network(model).context(SIDES[index])?);
        }
        Ok(())
    }

    fn measure(&mut self, device: &dyn Device, models: &[Model; 2], tokens: &Tokens) -> Result<Vec<Parity>> {
        let networks: Vec<&Network> = self.networks.iter().collect();
        // Progress counts bytes, so each stage stands for an equal share of the weights.
        let tensors = models.iter().flat_map(|model| model.checkpoint.tensors.values());
        let bytes: u64 = tensors.map(|tensor| tensor.bytes() as u64).sum();
        let (stages, mut done) = ((2 + networks[0].layers.len() + networks[0].mtp.len()) as u64, 0);
        let mut stage_done = || {
            progress(Task::Running)(bytes * done / stages, bytes);
            done += 1;
        };
        parity::measure(device, &networks, tokens, std::mem::take(&mut self.pairs), &mut stage_done)
    }
}
