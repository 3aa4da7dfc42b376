//! Runs the vision towers side by side on seeded images, after the language models and in the same pairs.

use super::merged::Merge;
use super::report::{Forward, Report};
use super::{SIDES, Verify};
use crate::device::Device;
use crate::error::{Error, Result, ensure};
use crate::forward::{self, is_megatron};
use crate::model::tower::{self, Images, Tower};
use crate::open::Model;

/// `controlled` names the sides whose Hugging Face views follow A and B among the networks.
/// Where the towers cannot run, the report is left without `patches`, and so lists them as not proved.
pub fn run(
    options: &Verify,
    device: &dyn Device,
    models: &[Model; 2],
    merge: Option<&Merge>,
    controlled: &[usize],
    report: &mut Report,
) -> Result<()> {
    let a = merge.map_or_else(|| forward::tower(&models[0]), |merge| unmerged(merge, &models[0], report));
    let own = [(0, a), (1, forward::tower(&models[1]))].into_iter();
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
    let seeded = || {
        ensure!(towers.iter().all(|tower| tower.is_sized_like(&towers[0])), "their sizes differ");
        Images::seeded(&towers[0], options.seed.unwrap_or(0))
    };
    let not_run = |error: &Error| report.note(format!("the vision towers were not run: {error}"));
    let (Ok(images), Some(forward)) = (seeded().inspect_err(not_run), &mut report.forward) else {
        return Ok(());
    };
    match measure(device, &towers, &images, forward) {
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

/// A's tower with the adapters beside its weights or, where the pass cannot run them so, merged.
fn unmerged(merge: &Merge, merged: &Model, report: &mut Report) -> Result<Option<Tower>> {
    merge.unmerged_tower().or_else(|error| {
        let tower = forward::hf_tower(merged)?;
        report.unproved("the merge in the vision tower", format!("its adapter was run only merged: {error}"));
        Ok(tower)
    })
}

fn measure(device: &dyn Device, towers: &[Tower], images: &Images, forward: &mut Forward) -> Result<()> {
    tower::run(device, &Vec::from_iter(towers), images, &mut |stage, results| {
        let values = results.iter().map(|result| device.values(result)).collect::<Result<Vec<_>>>()?;
        for parity in [&mut forward.main].into_iter().chain(&mut forward.controls) {
            parity.record_rows(stage.to_string(), None, &values, results[0].columns);
        }
        Ok(())
    })?;
    forward.patches = Some(images.count_patches());
    Ok(())
}
