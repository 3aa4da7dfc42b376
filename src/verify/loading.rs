//! What keeps a trainer from loading a Megatron checkpoint.

use std::collections::BTreeSet;

use super::report::Report;
use crate::checkpoint::{Tensors, module_of};
use crate::error::{Error, Result, counted, some_of};
use crate::format::{Format, torch_dist};
use crate::forward::{is_megatron, is_written_by_zoo, without_named_sections};
use crate::job::Trainer;
use crate::mapping::{Framework, LayerKeys, Layout, Role, Setting, Side};
use crate::model::megatron;
use crate::open::{Mapped, Model, RUN_CONFIG};
use crate::option::TRAINER;

const EXTRA_STATES: &str = "_extra_state objects";

impl Report {
    /// For the given trainer, or else for the one whose keys the checkpoint has.
    pub(super) fn check_loading(
        &mut self,
        side: &'static str,
        model: &Model,
        trainer: Option<Trainer>,
    ) -> Result<()> {
        let is_torch_dist = model.format == Format::TorchDist;
        if is_torch_dist {
            self.made(EXTRA_STATES);
        }
        self.check_own_states(side, model);
        if let Some(trainer) = trainer.map(Trainer::framework) {
            self.made(&format!("keys for {trainer}"));
            let Some((setting, layout)) = self.found(side, layout_for(trainer, model))? else {
                return Ok(());
            };
            self.check_trainer(side, model, &setting)?;
            if is_torch_dist {
                self.check_common_file(side, model, trainer);
                self.check_extra_states(side, model, &layout);
            }
        } else if is_torch_dist {
            let layout = without_absent_sections(model.mapped()?.layout.clone(), model)?;
            self.check_extra_states(side, model, &layout);
        }
        Ok(())
    }

    /// A checkpoint that zoo wrote must have every `_extra_state` object, whatever its mapping says.
    pub(super) fn check_own_states(&mut self, side: &'static str, model: &Model) {
        if !is_megatron(model) || !is_written_by_zoo(model) {
            return;
        }
        self.made(EXTRA_STATES);
        let (stored, mut missing) = (without_named_sections(model), BTreeSet::new());
        if let Some(ranks) = &stored.ranks {
            for chunk in ranks.ranks.iter().flat_map(|rank| &rank.chunks) {
                missing.extend(&megatron::rank_states(&chunk.tensors) - &chunk.objects);
            }
        } else {
            missing = &megatron::extra_states(&stored.tensors) - &stored.objects;
        }
        // Bridge's Megatron asks for the state of `core_attention` only where that has a weight.
        if model.mapped.as_ref().is_ok_and(|mapped| mapped.setting.framework == Framework::Bridge) {
            let has_sinks = |state: &str| {
                let module = state.split("._extra_state").next().unwrap_or(state);
                stored.tensors.contains_key(&format!("{module}.softmax_offset"))
            };
            missing.retain(|state| !state.contains(".core_attention._extra") || has_sinks(state));
        }
        if let (Ok(mapped), false) = (&model.mapped, missing.is_empty()) {
            let plain = vocabulary_modules(&mapped.layout);
            missing.retain(|state| {
                state.split_once("._extra_state").is_none_or(|(module, _)| !plain.contains(module))
            });
        }
        self.lacks_states(side, missing.iter().collect());
    }

    fn check_common_file(&mut self, side: &'static str, model: &Model, trainer: Framework) {
        if trainer == Framework::Bridge {
            if !model.stored.dir.join(RUN_CONFIG).exists() {
                self.note(format!("there is no {RUN_CONFIG}, which AutoBridge.load_megatron_model needs"));
            }
            return;
        }
        if model.stored.dir.join(torch_dist::COMMON).exists() {
            return;
        }
        let lack = format!("there is no {}, which Megatron before 0.19 needs", torch_dist::COMMON);
        match trainer.parent() {
            Framework::Slime => {
                self.damage(side, &Error::damaged(lack).hint("rewrite it with `zoo convert reshard`"));
            }
            _ => self.note(lack),
        }
    }

    fn check_extra_states(&mut self, side: &'static str, model: &Model, layout: &Layout) {
        let wanted = layout.extra_states();
        let has_sinks = model.stored.tensors.keys().any(|key| key.ends_with(".softmax_offset"));
        let of_old_versions =
            |key: &&String| key.contains(".core_attention._extra") && !key.contains("mtp.") && !has_sinks;
        let (optional, missing): (Vec<_>, Vec<_>) =
            wanted.difference(&model.stored.objects).partition(of_old_versions);
        if !optional.is_empty() {
            self.note(
                "Megatron before 0.15 cannot load it: core_attention has no _extra_state objects".into(),
            );
        }
        self.lacks_states(side, missing);
    }

    fn lacks_states(&mut self, side: &'static str, missing: Vec<&String>) {
        if !missing.is_empty() {
            let count = counted(missing.len(), "_extra_state object");
            let error = Error::damaged(format!("it lacks {count}: {}", some_of(&missing)))
                .hint("a Transformer Engine model cannot load it; `zoo convert reshard` writes them all");
            self.damage(side, &error);
        }
    }
}

/// The embedding and the head, in keys and in memory. Whatever their names, they are not Transformer Engine's.
fn vocabulary_modules(layout: &Layout) -> BTreeSet<String> {
    let mut parameters = layout.parameters().unwrap_or_default();
    parameters.retain(|parameter| matches!(parameter.role, Role::Embedding | Role::Head));
    let keys = parameters.iter().flat_map(|parameter| &parameter.parts).map(|part| part.key.clone());
    let in_memory = parameters.iter().map(|parameter| parameter.name.written(None, 0));
    keys.chain(in_memory).map(|name| module_of(&name).to_owned()).collect()
}

/// The layout that a trainer asks for with its usual flags. It is damage if the model has another.
fn layout_for(trainer: Framework, model: &Model) -> Result<(Setting, Layout)> {
    if !is_megatron(model) || (trainer == Framework::Bridge && model.format == Format::Legacy) {
        let kind = if trainer == Framework::Bridge { "torch_dist" } else { "Megatron" };
        let cause = format!("{trainer} loads {kind} checkpoints, and this one's format is {}", model.format);
        return Err(Error::damaged(cause).hint(format!("convert it with {TRAINER} {trainer}")));
    }
    let Mapped { family, setting, .. } = model.mapped()?;
    family.check_framework(trainer).map_err(Error::into_damaged)?;
    // Per-rank files have a key for each layer, whatever the run.
    let layer_keys =
        matches!(model.format, Format::Legacy | Format::FsdpDtensor).then_some(LayerKeys::PerLayer);
    let setting = Setting { framework: trainer, layer_keys, ..setting.clone() };
    let layout = without_absent_sections(family.expand(&model.checkpoint.config, &setting)?, model)?;
    check_keys(trainer, &layout, &model.stored.tensors)?;
    check_order(trainer, &layout, model)?;
    Ok((setting, layout))
}

/// slime and miles have the same keys, so each would load the other's tensors in the wrong order.
fn check_order(trainer: Framework, layout: &Layout, model: &Model) -> Result<()> {
    let Mapped { family, setting, .. } = model.mapped()?;
    let saver = setting.framework;
    if saver == trainer || [saver, trainer].map(Framework::parent) != [Framework::Slime; 2] {
        return Ok(());
    }
    let setting = Setting { layer_keys: Some(layout.layer_keys()), ..setting.clone() };
    if without_absent_sections(family.expand(&model.checkpoint.config, &setting)?, model)?.writes_as(layout) {
        return Ok(());
    }
    let error =
        Error::damaged(format!("{trainer} would load wrong weights: some tensors have {saver}'s order"));
    Err(error.hint(format!("rewrite it with `zoo convert reshard` and {TRAINER} {trainer}")))
}

fn without_absent_sections(layout: Layout, model: &Model) -> Result<Layout> {
    let present = model.mapped()?.layout.sections_in(Side::Sharded, &model.stored.tensors);
    Ok(layout.without(|section| !present.contains(&section)))
}

fn check_keys(trainer: Framework, layout: &Layout, tensors: &Tensors) -> Result<()> {
    let wanted = layout.stored()?;
    let missing: Vec<&String> = wanted.keys().filter(|key| !tensors.contains_key(*key)).collect();
    let unread: Vec<&String> = tensors.keys().filter(|key| !wanted.contains_key(*key)).collect();
    let cause = match (missing.is_empty(), layout.check(Side::Sharded, tensors)) {
        (true, Ok(_)) => return Ok(()),
        (true, Err(error)) => error.to_string(),
        _ if unread.is_empty() => format!("it also asks for {}", some_of(missing)),
        _ => format!("it asks for {}, and finds {}", some_of(missing), some_of(unread)),
    };
    let error = Error::damaged(format!("{trainer} cannot load it with its usual flags: {cause}"));
    Err(error.hint(format!("rewrite it with `zoo convert reshard` and {TRAINER} {trainer}")))
}
