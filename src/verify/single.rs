//! Checks one checkpoint, reading all of its weights.

use std::collections::BTreeSet;

use super::report::{AbsentSection, Report};
use super::{SIDES, Verify, view};
use crate::error::{Error, Result, counted, ensure};
use crate::format::Format;
use crate::mapping::{Section, Side};
use crate::open::origin::Origin;
use crate::open::{self, Located, Mapped, Model, OpenOptions};
use crate::option::{ORIGIN, TRAINER};

const SIDE: &str = SIDES[0];

pub fn examine(options: &Verify, open: &OpenOptions) -> Result<Report> {
    let source = &options.a.path;
    let mut report = Report::new(&[source], options);
    let Some(located) = report.found(SIDE, open::locate(source, open.download))? else {
        return Ok(report);
    };
    // A run of Megatron-Bridge names its origin, which may or may not be within reach.
    if open.origin.is_none() && located.needs_origin() && Origin::find(None, &located.dir).is_err() {
        ensure!(
            options.trainer.is_none(),
            "{} carries no config.json, which {TRAINER} needs", source.display();
            "give {ORIGIN}, the Hugging Face model that it was made from"
        );
        examine_files(&located, &mut report)?;
    } else if let Some(mut model) = report.open(0, &located, open)? {
        report.check_components(SIDE, &located, &mut model)?;
        examine_model(&model, options, &mut report)?;
    }
    Ok(report)
}

/// What can be checked without a config.
fn examine_files(located: &Located, report: &mut Report) -> Result<()> {
    let Some(tensors) = report.found(SIDE, view::stored(located))? else { return Ok(()) };
    let description = format!("{}, {}", located.format, counted(tensors.len(), "tensor"));
    report.checkpoints[0].description = Some(description);
    let why = format!("it carries no config, so names and shapes were not checked: give {ORIGIN}");
    report.unproved("names and shapes", why);
    report.check_values(SIDE, &tensors)
}

fn examine_model(model: &Model, options: &Verify, report: &mut Report) -> Result<()> {
    if let Ok(mapped) = &model.mapped {
        report.found(SIDE, mapped.layout.check_but_own_head(Side::Hf, &model.checkpoint.tensors))?;
        report.set_absent_sections(absent_sections(model, mapped)?);
    }
    // Only the values show whether codes and scales are finite together.
    let tensors =
        if model.quantization.is_some() { &model.checkpoint.tensors } else { &model.stored.tensors };
    report.check_values(SIDE, tensors)?;
    report.check_optimizer(SIDE, model, true)?;
    report.check_quantization(SIDE, model)?;
    report.list_unread_files(SIDE, model);
    report.check_loading(SIDE, model, options.trainer)?;
    report.check_run(SIDE, model)?;
    // The copies are as large as the embedding, so only one part reads them.
    if options.part.is_none_or(|part| part.index == 0) {
        let checked = check_copies(model, report);
        report.found(SIDE, checked)?;
        report.check_tokenizer_files(SIDE, &model.checkpoint)?;
    }
    Ok(())
}

/// The sections that the config announces, and of which there is no tensor.
fn absent_sections(model: &Model, Mapped { family, layout, .. }: &Mapped) -> Result<Vec<AbsentSection>> {
    let config = &model.checkpoint.config;
    let announced = [
        (Section::Mtp, family.announced_mtp_layers(config)? > 0),
        (Section::Vision, family.has_vision(config)?),
    ];
    let present = view::optional_sections(&view::weights(model));
    let is_announced_by_rules = |section: &Section| section.is_named() || *section == Section::Indexer;
    let named = layout.rules.iter().map(|rule| rule.section).filter(is_announced_by_rules);
    let announced =
        announced.into_iter().filter_map(|(section, is_announced)| is_announced.then_some(section));
    let announced: BTreeSet<Section> = announced.chain(named).collect();
    Ok(announced.difference(&present).map(|&section| AbsentSection { section, absent_from: SIDE }).collect())
}

/// A tied head that is not the embedding is damage. A stale copy elsewhere only gets a note.
fn check_copies(model: &Model, report: &mut Report) -> Result<()> {
    let Ok(Mapped { layout, .. }) = &model.mapped else { return Ok(()) };
    let (side, tensors) = match model.format {
        format if format == Format::HuggingFace || format.is_state_dict() => {
            (Side::Hf, &model.checkpoint.tensors)
        }
        _ => (Side::Sharded, &model.stored.tensors),
    };
    for (alias, copy, original) in layout.copies_in(side, tensors) {
        if copy.cast(original.dtype())?.same_bytes(original)? {
            continue;
        }
        let message = format!("{} should be a copy of {}, but differs", alias.name, alias.of);
        match alias.section {
            Section::Language => {
                report.damage(SIDE, &Error::damaged(message).hint("loaders disagree on which counts"));
            }
            _ => report.note(message),
        }
    }
    Ok(())
}
