//! `zoo args`: the Megatron flags that a config calls for, and the check of a launch script's.

mod check;
mod compare;
mod pattern;
pub(super) mod table;
#[cfg(test)]
mod tests;
mod words;

use std::path::Path;

use serde::Serialize;
use serde_json::Value;

pub use self::check::{Checked, Run, check};
use self::table::{KNOWN, SPEC, is_read_by_slime_spec, is_zoos_own};
use super::open::{self, Mapped, OpenOptions};
use crate::config::Config;
use crate::error::{Context, Result};
use crate::format::Format;
use crate::format::hf::Need;
use crate::mapping::{Family, Flags, LayerKeys, Layout, Library, Section, Setting, Target};

/// A model as far as flags concern it.
pub struct Subject {
    pub family: Family,
    /// Completed by the family.
    pub config: Config,
    /// That of a Megatron checkpoint. Of any other model, only the number of MTP layers says anything.
    setting: Setting,
    is_megatron: bool,
}

/// What the user asked for. What is absent follows a Megatron checkpoint, or else Megatron-LM's custom.
#[derive(Default)]
pub struct Choices {
    pub trainer: Option<Target>,
    pub no_mtp: bool,
    pub vision: Option<bool>,
}

/// The flags with which a trainer builds a model.
#[derive(Serialize)]
pub struct Launch {
    pub model_type: String,
    pub trainer: Target,
    pub flags: Flags,
    /// The same, as a program receives them.
    pub words: Vec<String>,
    pub notes: Vec<String>,
}

impl Subject {
    /// A config is enough. Where the tensors are at hand too, they say how many MTP layers there are.
    pub fn find(source: &Path, origin: Option<&Path>, library: Library) -> Result<Self> {
        let written = open::config(source, origin)?;
        let family = library.find(&written)?;
        let config = family.complete(&written)?;
        let origin = origin.map(Path::to_owned);
        let options =
            OpenOptions { origin, library, need: Need::Headers, lenient: true, ..Default::default() };
        let model = source.is_dir().then(|| open::open(source, &options).ok()).flatten();
        let found = model.and_then(|model| Some((model.format, model.mapped.ok()?)));
        let (setting, is_megatron) = match found {
            Some((Format::TorchDist, Mapped { setting, layout, .. })) => {
                (Setting { layer_keys: Some(layout.layer_keys()), ..setting }, true)
            }
            Some((Format::Legacy, Mapped { setting, .. })) => (Setting { layer_keys: None, ..setting }, true),
            Some((_, mapped)) => {
                (Setting { mtp_layers: mapped.setting.mtp_layers, ..Setting::default() }, false)
            }
            None => {
                (Setting { mtp_layers: family.announced_mtp_layers(&config)?, ..Setting::default() }, false)
            }
        };
        Ok(Self { family, config, setting, is_megatron })
    }

    pub fn launch(&self, choices: &Choices) -> Result<Launch> {
        let Self { family, config, setting: stored, is_megatron } = self;
        let usual = if *is_megatron { stored.target } else { usual_trainer(family)? };
        let target = choices.trainer.unwrap_or(usual);
        let has_vision = family.has_vision(config)?;
        let setting = Setting {
            target,
            layer_keys: stored.layer_keys.filter(|_| target == stored.target),
            mtp_layers: if choices.no_mtp { 0 } else { stored.mtp_layers },
            vision: has_vision && choices.vision.unwrap_or(stored.vision),
            ..stored.clone()
        };
        let layout = layout_of(family, config, &setting)?;
        layout.admissible()?;
        layout.stored()?;
        let flags = self.accepted_flags(&setting)?;

        let mut notes = layout.notes;
        if choices.trainer.is_none() && !is_megatron {
            for other in family.trainers().into_iter().filter(|other| *other != target) {
                if self.accepted_flags(&Setting { target: other, ..setting.clone() })? != flags {
                    notes.push(format!("these are {target}'s flags; --trainer {other} gives others"));
                }
            }
        }
        if setting.vision && !flags.contains_key(SPEC) {
            notes
                .push("no flag describes the vision tower, which the trainer builds from config.json".into());
        } else if has_vision && !setting.vision && !is_megatron {
            notes.push(
                "these flags load the text model: give them to hf-to-dist, or convert with --text-only"
                    .into(),
            );
        }
        let words = flags.iter().flat_map(|(flag, value)| words::write(flag, value)).collect();
        Ok(Launch { model_type: config.model_type()?.to_owned(), trainer: target, flags, words, notes })
    }

    /// The mapping's flags that a trainer takes.
    fn accepted_flags(&self, setting: &Setting) -> Result<Flags> {
        let mut flags = self.family.flags(&self.config, setting)?;
        let layers = table::layers(&flags);
        let frequency = flags.get(table::MOE_LAYERS);
        match setting.layer_keys {
            Some(LayerKeys::PerLayer) if table::layer_keys(&flags) == LayerKeys::Stacked => {
                let kind = u8::from(frequency.is_some());
                flags.insert(table::MOE_LAYERS.into(), vec![kind; layers].into());
            }
            Some(LayerKeys::Stacked) if frequency.is_some_and(Value::is_array) => {
                flags.insert(table::MOE_LAYERS.into(), 1.into());
            }
            _ => {}
        }
        let by_spec = setting.target == Target::Slime && flags.contains_key(SPEC);
        flags.retain(|flag, _| !(is_zoos_own(flag) || by_spec && is_read_by_slime_spec(flag)));
        let place = |flag: &String| KNOWN.iter().position(|known| known.flag == flag).unwrap_or(KNOWN.len());
        let mut ordered = Vec::from_iter(flags);
        ordered.sort_by_key(|(flag, _)| place(flag));
        Ok(ordered.into_iter().collect())
    }
}

impl Launch {
    /// A line for each flag. No word needs quotes.
    pub fn text(&self) -> String {
        let lines = self.flags.iter().map(|(flag, value)| words::write(flag, value).join(" "));
        lines.collect::<Vec<_>>().join("\n")
    }
}

fn usual_trainer(family: &Family) -> Result<Target> {
    family.trainers().first().copied().with_context(|| format!("{} has no Megatron layout", family.name()))
}

fn layout_of(family: &Family, config: &Config, setting: &Setting) -> Result<Layout> {
    let layout = family.expand(config, setting)?;
    Ok(if setting.vision { layout } else { layout.without(Section::Vision) })
}
