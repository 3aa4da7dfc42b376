//! A PyTorch module's state dict as a model.
//!
//! Its names are those in memory, which need not be those of the origin's files: transformers fuses experts,
//! PEFT wraps layers, and torchtitan has names of its own.

use super::OpenOptions;
use super::model::{Mapped, Model};
use super::origin::Origin;
use super::peft::Wrapped;
use super::rename::{from_sharded, named_as_hf, with_vocabulary};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::config::Config;
use crate::error::{Error, Result, ensure};
use crate::format::{Format, Saved, state_dict};
use crate::lora::{Adapted, Adapter};
use crate::mapping::{Evidence, FormChoice, Framework, Head, Library, Setting, Side};
use crate::option::MERGE_LORA;

pub fn open(format: Format, stored: Saved, origin: Origin, options: &OpenOptions) -> Result<Model> {
    // These files do not say how many ranks there were, so a missing one shows only as a misfit.
    let dir = stored.dir.clone();
    let misfit = |error: Error| match format {
        Format::DcpSafetensors => error.context(state_dict::missing_shards(&dir)),
        _ => error,
    };
    if has_torchtitan_names(&stored.tensors, &origin.checkpoint.config, &options.library) {
        return from_sharded(format, origin, options, |_, _, _| Ok(stored)).map_err(misfit);
    }
    let (tensors, adapter) = match Wrapped::split(&stored)? {
        Some(Wrapped { base, adapter }) => (base, Some(adapter)),
        None => (stored.tensors.clone(), None),
    };
    ensure!(
        adapter.is_none() || !tensors.is_empty(),
        "it holds only a LoRA adapter";
        "merge it into its base with {MERGE_LORA}, or export it with `zoo convert dist-to-hf`"
    );
    let config = with_vocabulary(origin.checkpoint.config.clone(), options.vocab_size)?;
    let checkpoint = Checkpoint { tensors, config, ..origin.checkpoint.clone() };
    let mut model = named_as_hf(format, checkpoint, stored, options)?;
    model.notes.append(&mut model.stored.notes);
    if model.mapped.is_ok() {
        model.check().map_err(misfit)?;
    } else if format == Format::DcpSafetensors {
        check_sizes(&model.checkpoint.tensors, &origin.inventory).map_err(misfit)?;
    }
    if let Some(adapter) = adapter {
        merge(&mut model, adapter, options)?;
    }
    store_like(&mut model, &origin)?;
    Ok(Model { origin: Some(origin), ..model })
}

/// For a family without a mapping, only the origin can show that a tensor is cut short.
fn check_sizes(tensors: &Tensors, origin: &Tensors) -> Result<()> {
    for (name, tensor) in tensors {
        if let Some(theirs) = origin.get(name).filter(|theirs| theirs.elements() > tensor.elements()) {
            return Err(Error::damaged(format!("{name} is {tensor:?}, and the origin's is {theirs:?}")));
        }
    }
    Ok(())
}

fn has_torchtitan_names(tensors: &Tensors, config: &Config, library: &Library) -> bool {
    let setting = Setting { framework: Framework::Torchtitan, ..Setting::default() };
    let layout = library.find(config).and_then(|family| family.expand(&family.complete(config)?, &setting));
    // The head's name is also transformers'.
    let mut others = tensors.clone();
    others.remove("lm_head.weight");
    layout.is_ok_and(|layout| !layout.sections_in(Side::Sharded, &others).is_empty())
}

/// Adds the adapter that was saved with the base, so that the model is the one that was trained.
fn merge(model: &mut Model, adapter: Adapter, options: &OpenOptions) -> Result<()> {
    model.stored.adapter_config = Some(adapter.config.clone());
    let layout = model.mapped.as_ref().ok().map(|mapped| &mapped.layout);
    let adapted = Adapted::new(&model.checkpoint, layout, &[], &[(adapter, 1.0)])?;
    let merged = adapted.merged(|_| options.dtype)?;
    model.checkpoint = merged.checkpoint;
    model.notes.push(format!("its LoRA adapter is merged into {} tensors", merged.changed.len()));
    model.notes.extend(merged.untied.map(|head| {
        format!("{head} no longer equals the embedding: it is stored, and tie_word_embeddings is false")
    }));
    model.notes.extend(adapted.notes);
    model.warnings.extend(adapted.warnings);
    Ok(())
}

/// Gives the tensors the names and forms of the origin's files, such as experts one by one.
fn store_like(model: &mut Model, origin: &Origin) -> Result<()> {
    let Ok(Mapped { family, setting, layout }) = &mut model.mapped else { return Ok(()) };
    let Checkpoint { tensors, config, .. } = &mut model.checkpoint;
    // A merge may have untied the head, so the layout is expanded anew.
    let in_memory = family.expand(config, setting)?;
    let of_origin = family.detect(config, setting, Evidence::Hf(&origin.inventory))?.0;
    setting.variants = of_origin.variants;
    // Under a language model's names and class, a backbone would seem to have lost its head.
    setting.bare = of_origin.bare || (setting.bare && layout.head == Head::Absent);
    *layout = family.expand(config, setting)?;
    *tensors = in_memory.restate(tensors, layout, FormChoice::Like(&origin.inventory))?;
    Ok(())
}
