//! Which trainer saved a Megatron checkpoint.
//!
//! The keys tell Megatron's layouts from slime's. They do not tell slime's from miles's, which order a few
//! tensors differently: that takes the saved `spec`, or the user's word.

use super::run::RUN_CONFIG;
use crate::config::Config;
use crate::error::{Result, ensure};
use crate::format::Saved;
use crate::mapping::{Family, Framework, Layout, Setting, Side};
use crate::megatron::table::spec_owner;
use crate::option::SOURCE_TRAINER;

/// Only a `HybridModel` has this key.
const FINAL_NORM: &str = "decoder.final_norm.weight";

fn by_spec(stored: &Saved) -> Option<Framework> {
    spec_owner(stored.args.as_ref()?.get("spec"))
}

/// The trainers whose layouts are worth trying. Of two that fit alike, the first counts.
pub fn candidates(family: &Family, stored: &Saved, given: Option<Framework>) -> Result<Vec<Framework>> {
    let saved = by_spec(stored);
    if let Some(given) = given {
        family.check_framework(given)?;
        ensure!(
            saved.is_none_or(|saved| saved == given),
            "{SOURCE_TRAINER} is {given}, and the run's args have a spec of {}", saved.unwrap_or(given);
            "leave {SOURCE_TRAINER} out"
        );
        return Ok(vec![given]);
    }
    let mut trainers = family.trainers();
    if saved == Some(Framework::Miles) && family.has(Framework::Miles) {
        trainers.retain(|trainer| trainer.parent() != Framework::Slime);
        trainers.push(Framework::Miles);
    }
    let is_hybrid = || stored.tensors.keys().any(|key| key.ends_with(FINAL_NORM));
    if family.has(Framework::Bridge) && (stored.dir.join(RUN_CONFIG).exists() || is_hybrid()) {
        // Only Megatron-LM's runs save a spec.
        let has_spec =
            stored.args.as_ref().and_then(|args| args.get("spec")).is_some_and(|spec| !spec.is_null());
        let is_megatrons = has_spec && !stored.dir.join(RUN_CONFIG).exists();
        trainers.insert(if is_megatrons { trainers.len() } else { 0 }, Framework::Bridge);
    }
    Ok(trainers)
}

/// Fails if nothing says whether slime or miles saved it, and the weights would differ by that.
pub fn check_is_known(family: &Family, config: &Config, setting: &Setting, stored: &Saved) -> Result<()> {
    if setting.framework != Framework::Slime || !family.has(Framework::Miles) || by_spec(stored).is_some() {
        return Ok(());
    }
    // A family for which slime needs no spec has no modules of slime's own.
    if !family.flags(config, setting)?.contains_key("--spec") {
        return Ok(());
    }
    let layout_of = |framework| -> Result<Layout> {
        let layout = family.expand(config, &Setting { framework, ..setting.clone() })?;
        let present = layout.sections_in(Side::Sharded, &stored.tensors);
        Ok(layout.without(|section| !present.contains(&section)))
    };
    ensure!(
        layout_of(Framework::Slime)?.writes_as(&layout_of(Framework::Miles)?),
        "slime and miles save {} under the same keys, with the halves of some tensors in another order, \
         and the checkpoint names the spec of neither", config.model_type()?;
        "give {SOURCE_TRAINER} slime or {SOURCE_TRAINER} miles"
    );
    Ok(())
}
