//! What differs between the trainers that build on Megatron.

use super::table::{is_read_by_slime_spec, is_zoos_own, spec_reads_config};
use crate::config::Config;
use crate::error::{AddContext, Result};
use crate::mapping::{Family, Flags, Framework, Layout, Section, Setting};

pub fn usual_trainer(family: &Family) -> Result<Framework> {
    family.trainers().first().copied().with_context(|| format!("{} has no Megatron layout", family.name()))
}

/// The layout that a run builds: with a vision tower only if the setting has one. Further towers go with that.
pub fn layout_of(family: &Family, config: &Config, setting: &Setting) -> Result<Layout> {
    let layout = family.expand(config, setting)?;
    let tower = family.main_tower(config)?.unwrap_or(Section::Vision);
    let is_text_only = !setting.vision && layout.optional_sections().contains(&tower);
    Ok(layout.without(|section| is_text_only && section.goes_with_towers()))
}

/// Those of a mapping's flags that a trainer takes on its command line.
pub fn taken_by(trainer: Framework, mut flags: Flags) -> Flags {
    let by_spec = trainer.parent() == Framework::Slime && spec_reads_config(&flags);
    flags.retain(|flag, _| !(is_zoos_own(flag) || by_spec && is_read_by_slime_spec(flag)));
    flags
}

/// The kind of positions for which Megatron-LM would refuse these flags, since they also ask for MTP layers.
pub fn positions_against_mtp(flags: &Flags) -> Option<&str> {
    let kind = flags.get("--position-embedding-type")?.as_str()?;
    let has_mtp = flags.get("--mtp-num-layers").is_some_and(|layers| *layers != 0);
    (has_mtp && ["mrope", "yarn"].contains(&kind)).then_some(kind)
}
