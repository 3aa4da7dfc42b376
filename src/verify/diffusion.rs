//! Runs one step of two diffusion transformers side by side, on seeded inputs.
//!
//! As with language models, equal weights must give equal results, and others are only measured. A single
//! file is read by ComfyUI's own names, so a control can prove its layout.

use super::input::Input;
use super::merged::Merge;
use super::parity::Parity;
use super::passes::{MERGE_CONTROL, are_unrounded, main_title, tolerance_on};
use super::report::{Forward, Report};
use super::{SIDES, Verify};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::format::Format;
use crate::forward;
use crate::model::diffusion::{self, Batch, StepStage, Transformer};
use crate::open::Model;
use crate::option::SEQ_LEN;

pub fn run(
    options: &Verify,
    device: &dyn Device,
    models: &[Model; 2],
    merge: Option<&Merge>,
    report: &mut Report,
) -> Result<()> {
    ensure!(
        options.max_kl.is_none() && options.text.is_none() && options.seq_len.is_none(),
        "a diffusion model reads no tokens, so a text, a limit on KL and {SEQ_LEN} would have no effect";
        "leave them out"
    );
    let tolerance = tolerance_on(device, options);
    let unrounded = are_unrounded(report, merge);
    let mut parities = vec![Parity::new(main_title(merge), [0, 1], unrounded.then_some(tolerance))];
    let a = merge.map_or_else(|| forward::transformer(&models[0]), Merge::unmerged_transformer);
    let mut transformers = vec![a, forward::transformer(&models[1])];
    for (side, model) in models.iter().enumerate().filter(|_| !unrounded) {
        let title = if side == 0 && merge.is_some() {
            MERGE_CONTROL.into()
        } else if model.format == Format::Comfyui {
            format!("{}'s weights in diffusers' layout against ComfyUI's", SIDES[side])
        } else {
            continue;
        };
        parities.push(Parity::new(title, [transformers.len(), side], Some(tolerance)));
        transformers.push(forward::diffusers_transformer(model));
    }
    let transformers = transformers.into_iter().collect::<Result<Vec<_>>>().and_then(|all| {
        ensure!(all.iter().all(|other| other.is_sized_like(&all[0])), "the models differ in their sizes");
        Ok(all)
    });
    match transformers {
        Ok(transformers) => {
            let batch = Batch::seeded(&transformers[0], options.seed.unwrap_or(0))?;
            measure(device, &transformers, &batch, &mut parities)?;
            report.forward = Some(Forward {
                device: device.name(),
                input: Input::Random,
                tokens: batch.shape()[1],
                patches: None,
                max_kl: None,
                main: parities.remove(0),
                controls: parities,
                diagnosis: Vec::new(),
            });
            device.take_notes().into_iter().for_each(|note| report.note(note));
        }
        Err(error) => {
            report.unproved("the forward pass", format!("no forward pass was run: {error}"));
            list_mapped_layouts(models, report);
        }
    }
    Ok(())
}

fn measure(
    device: &dyn Device,
    transformers: &[Transformer],
    batch: &Batch,
    parities: &mut [Parity],
) -> Result<()> {
    diffusion::run(device, &Vec::from_iter(transformers), batch, |_| true, &mut |_, stage, values| {
        let layer = if let StepStage::Block(index) = stage { Some(index) } else { None };
        let width = values[0].len() / batch.shape()[1];
        parities.iter_mut().for_each(|parity| parity.record_rows(stage.to_string(), layer, values, width));
        Ok(())
    })
}

/// A mapping with the rows of a fused matrix in the wrong order would read back what it wrote.
fn list_mapped_layouts(models: &[Model; 2], report: &mut Report) {
    for (side, model) in SIDES.into_iter().zip(models).filter(|(_, model)| model.format == Format::Comfyui) {
        if model.mapped.as_ref().is_ok_and(|mapped| mapped.layout.fused_by_rows().next().is_some()) {
            report.unproved(
                &format!("the layout of {side}"),
                "its tensors were read only through the mapping".into(),
            );
        }
    }
}
