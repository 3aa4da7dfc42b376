//! The LoRA adapter within a state dict, such as verl's: read for a base, or exported for PEFT.

use std::path::Path;

use super::peft_folder::plan_adapter;
use crate::checkpoint::{leaf_of, module_of};
use crate::engine::Plan;
use crate::error::{AddContext, Result, ensure};
use crate::format::{self, Found, state_dict};
use crate::open::{Located, OpenOptions, Wrapped, adapter_settings};

/// The base and the adapter of the state dict at `path`. None if it is no state dict, or has no adapter.
pub(super) fn read(path: &Path) -> Result<Option<Wrapped>> {
    match format::detect(path) {
        Ok(Found { format, dir }) if format.is_state_dict() => {
            Wrapped::split(&state_dict::read(format, &dir)?)
        }
        _ => Ok(None),
    }
}

/// Whether a source is a state dict with an adapter and without its base. What cannot be read is not.
pub fn holds_only_an_adapter(found: &Located) -> bool {
    let is_bare = |wrapped: Wrapped| wrapped.base.is_empty();
    found.format.is_state_dict()
        && adapter_settings(&found.dir).is_some()
        && read(&found.dir).is_ok_and(|wrapped| wrapped.is_some_and(is_bare))
}

/// The plan of a PEFT adapter, the number of its tensors, and the warnings.
pub(super) fn export(source: &Path, options: &OpenOptions) -> Result<(Plan, usize, Vec<String>)> {
    let wrapped = read(source).context(source.display())?;
    let mut adapter = wrapped.with_context(|| format!("{} holds no LoRA adapter", source.display()))?.adapter;
    const WAY_OUT: &str = "export the whole model, into which the adapter is merged";
    ensure!(
        adapter.config.get("bias").is_none_or(|bias| bias.is_null() || bias == "none"),
        "the run also trained the base's biases"; "{WAY_OUT}"
    );
    // PEFT must be told which tensors of a module with stacked experts have factors.
    let modules = adapter.tensors.keys().map(|key| module_of(module_of(key)));
    ensure!(
        !modules.into_iter().any(|module| leaf_of(module) == "experts")
            || adapter.config.get("target_parameters").is_some_and(|list| list.is_array()),
        "it has factors for stacked experts, and its settings have no target_parameters";
        "add the run's target_parameters to them; or {WAY_OUT}"
    );
    if adapter.config.contains_key("target_parameters")
        && let Some(modules) = adapter.config.get_mut("target_modules").and_then(|list| list.as_array_mut())
    {
        modules.retain(|module| module.as_str().is_none_or(|module| leaf_of(module) != "experts"));
    }
    adapter.warnings.append(&mut adapter.notes);
    plan_adapter(adapter, options)
}
