//! The flags with which a trainer builds a model.

use std::path::Path;

use serde::Serialize;

use crate::config::Config;
use crate::error::Result;
use crate::format::Format;
use crate::hub::Download;
use crate::mapping::{Family, Flags, Framework, Head, Library, Section, Setting};
use crate::megatron::table::{self, KNOWN, SPEC};
use crate::megatron::trainer::{layout_of, positions_against_mtp, taken_by, usual_trainer};
use crate::megatron::words;
use crate::open::{self, GluRows, Mapped, OpenOptions};

/// A model as far as flags concern it.
pub struct Subject {
    pub family: Family,
    /// Completed by the family.
    pub config: Config,
    /// That of a Megatron checkpoint. Of any other model, only the MTP layers and the head say anything.
    setting: Setting,
    is_megatron: bool,
    /// On the settings that zoo does not know.
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct Launch {
    pub model_type: String,
    pub trainer: Framework,
    pub flags: Flags,
    /// The same, as a program receives them.
    pub words: Vec<String>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Subject {
    /// A config is enough. Where the tensors are at hand too, they say how many MTP layers there are.
    pub fn find(
        source: &Path,
        origin: Option<&Path>,
        saved_by: Option<Framework>,
        library: Library,
    ) -> Result<Self> {
        let local = source.is_dir().then(|| open::locate(source, Download::Headers)).transpose()?;
        let written =
            local.as_ref().map_or_else(|| open::config(source, origin), |local| local.config(origin))?;
        let family = library.find(&written)?;
        let config = family.complete(&written)?;
        let origin = origin.map(Path::to_owned);
        let options = OpenOptions {
            origin,
            library,
            trainer: saved_by,
            lenient: true,
            glu_rows: Some(GluRows::Plain),
            ..Default::default()
        };
        let opened = local.map(|local| (local.format, local.open(&options).and_then(|model| model.mapped)));
        let (setting, is_megatron) = match opened {
            // The flags depend on the checkpoint's keys, so they must be read.
            Some((format @ (Format::TorchDist | Format::Legacy), mapped)) => {
                let Mapped { setting, layout, .. } = mapped?;
                let layer_keys = (format == Format::TorchDist).then(|| layout.layer_keys());
                (Setting { layer_keys, ..setting }, true)
            }
            Some((_, Ok(mapped))) => {
                let Setting { mtp_layers, head, .. } = mapped.setting;
                (Setting { mtp_layers, head, ..Setting::default() }, false)
            }
            _ => (Setting { mtp_layers: family.announced_mtp_layers(&config)?, ..Setting::default() }, false),
        };
        Ok(Self { warnings: family.warnings(&config)?, family, config, setting, is_megatron })
    }

    /// What its tensors show that it ends in, if they were at hand.
    pub fn head(&self) -> Option<Head> {
        self.setting.head
    }

    /// An option that is absent follows a Megatron checkpoint, or else Megatron-LM's custom.
    pub fn launch(&self, trainer: Option<Framework>, no_mtp: bool, vision: Option<bool>) -> Result<Launch> {
        let Self { family, config, setting: stored, is_megatron, warnings } = self;
        let usual = if *is_megatron { stored.framework } else { usual_trainer(family)? };
        let framework = trainer.unwrap_or(usual);
        let tower = family.main_tower(config)?;
        let as_stored = *is_megatron && framework == stored.framework;
        let no_mtp = no_mtp || (!as_stored && family.leaves_out_mtp(config, framework)?);
        let mut setting = Setting {
            framework,
            layer_keys: stored.layer_keys.filter(|_| framework == stored.framework),
            mtp_layers: if no_mtp { 0 } else { stored.mtp_layers },
            vision: tower.is_some() && vision.unwrap_or(stored.vision),
            ..stored.clone()
        };
        let mut notes = Vec::new();
        if let Some(kind) = positions_against_mtp(&family.flags(config, &setting)?) {
            let refusal = format!("Megatron-LM refuses MTP layers with --position-embedding-type {kind}");
            if framework == Framework::Megatron {
                setting.mtp_layers = 0;
                notes.push(format!("{refusal}, so these flags leave them out; Megatron-Bridge takes both"));
            } else if framework == Framework::Bridge {
                notes.push(format!("{refusal}; Megatron-Bridge takes both"));
            }
        }
        let layout = layout_of(family, config, &setting)?;
        layout.admissible()?;
        layout.stored()?;
        let flags = self.accepted_flags(&setting)?;

        notes.extend(layout.notes);
        if trainer.is_none() && !is_megatron {
            for other in family.trainers().into_iter().filter(|other| *other != framework) {
                if self.accepted_flags(&Setting { framework: other, ..setting.clone() })? != flags {
                    notes.push(format!("these are {framework}'s flags; --trainer {other} gives others"));
                }
            }
        }
        match tower.map(Section::describe) {
            Some(tower) if setting.vision && !flags.contains_key(SPEC) => {
                notes.push(format!(
                    "no flag describes the {tower}, which the trainer builds from config.json"
                ));
            }
            Some(_) if !setting.vision && !is_megatron => notes.push(
                "these flags load the text model: give them to hf-to-dist, or convert with --text-only"
                    .into(),
            ),
            _ => {}
        }
        flags.iter().try_for_each(|(flag, value)| words::check_plain(flag, value))?;
        let words = flags.iter().flat_map(|(flag, value)| words::write(flag, value)).collect();
        Ok(Launch {
            model_type: config.model_type()?.to_owned(),
            trainer: framework,
            flags,
            words,
            notes,
            warnings: warnings.clone(),
        })
    }

    /// The mapping's flags that a trainer takes, asking for the setting's layer keys, in the table's order.
    fn accepted_flags(&self, setting: &Setting) -> Result<Flags> {
        let mut flags = self.family.flags(&self.config, setting)?;
        table::ask_for(setting.layer_keys, &mut flags);
        let place = |flag: &String| KNOWN.iter().position(|known| known.flag == *flag).unwrap_or(KNOWN.len());
        let mut ordered = Vec::from_iter(taken_by(setting.framework, flags));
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
