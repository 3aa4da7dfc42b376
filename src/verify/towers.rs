//! Runs the vision towers side by side on seeded images, after the language models and in the same pairs.

use super::report::{Forward, Report};
use super::{SIDES, Verify};
use crate::device::Device;
use crate::error::Result;
use crate::forward::{self, is_megatron};
use crate::model::tower::{self, Images, Tower};
use crate::open::Model;

/// `controlled` names the sides whose Hugging Face views follow A and B among the networks.
/// Where the towers cannot run, the report is left without `patches`, and so lists them as not proved.
pub fn run(
    options: &Verify,
    device: &dyn Device,
    models: &[Model; 2],
    controlled: &[usize],
    report: &mut Report,
) -> Result<()> {
    let own = (0..2).map(|side| (side, forward::tower(&models[side])));
    let views = controlled.iter().map(|&side| (side, forward::hf_tower(&models[side])));
    let mut towers = Vec::new();
    for (side, tower) in own.chain(views) {
        match tower {
            Ok(Some(tower)) => towers.push(tower),
            Ok(None) => return Ok(()),
            // The mapping makes a tower of these keys, and the trainer's modules could not.
            Err(error) if is_megatron(&models[side]) && forward::hf_tower(&models[side]).is_ok() => {
                report.damage(SIDES[side], &error.context("the trainer cannot load its vision tower"));
                return Ok(());
            }
            Err(error) => {
                report.note(format!("{}'s vision tower was not run: {error}", SIDES[side]));
                return Ok(());
            }
        }
    }
    let Some(forward) = &mut report.forward else { return Ok(()) };
    if !towers.iter().all(|tower| tower.is_sized_like(&towers[0])) {
        report.note("the vision towers were not run: their sizes differ".into());
        return Ok(());
    }
    match measure(device, &towers, options.seed.unwrap_or(0), forward) {
        // The pass reads the copies on all ranks, which the comparison of the weights has not.
        Err(error) if error.is_damage() => {
            let side =
                models.iter().rposition(|model| model.stored.ranks.is_some()).ok_or_else(|| error.clone())?;
            report.damage(SIDES[side], &error);
            Ok(())
        }
        result => result,
    }
}

fn measure(device: &dyn Device, towers: &[Tower], seed: u64, forward: &mut Forward) -> Result<()> {
    let images = Images::seeded(&towers[0], seed)?;
    tower::run(device, &Vec::from_iter(towers), &images, &mut |stage, results| {
        let values = results.iter().map(|result| device.values(result)).collect::<Result<Vec<_>>>()?;
        for parity in [&mut forward.main].into_iter().chain(&mut forward.controls) {
            parity.record_rows(stage.to_string(), None, &values, results[0].columns);
        }
        Ok(())
    })?;
    forward.patches = Some(images.count_patches());
    Ok(())
}
