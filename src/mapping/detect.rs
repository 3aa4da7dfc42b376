//! Works out the setting of a checkpoint from the names of its tensors.

use super::family::{Family, Setting, Target};
use super::layout::{LayerKeys, Layout, Section, Side, Slot};
use super::syntax::Body;
use crate::checkpoint::Tensors;
use crate::config::Config;
use crate::error::{Context, Result};

const MAX_MTP_LAYERS: usize = 64;
/// Of the variants' values in all their combinations.
const MAX_VARIANTS: usize = 16;

/// What a setting is judged by.
#[derive(Clone, Copy)]
pub enum Evidence<'a> {
    Hf(&'a Tensors),
    /// A sharded checkpoint in one of these layouts. The origin's tensors say only how they are named.
    Sharded {
        tensors: &'a Tensors,
        targets: &'a [Target],
        origin: &'a Tensors,
    },
}

impl Layout {
    /// Rises with each rule whose tensors are there, and falls with each that the model must have.
    fn fit(&self, side: Side, tensors: &Tensors) -> isize {
        let has = |slot: &Slot| tensors.contains_key(&slot.name(0));
        let points = self.rules.iter().map(|rule| {
            match rule.forms(side).iter().any(|form| form.slots.iter().any(has)) {
                true => 2,
                false if rule.section == Section::Language => -2,
                false => 0,
            }
        });
        points.sum()
    }
}

impl Family {
    fn candidates(&self, config: &Config, base: &Setting, evidence: Evidence) -> Result<Vec<Setting>> {
        let mut all = vec![Setting { mtp_layers: 0, ..base.clone() }];
        let mut vary = |count: usize, change: &dyn Fn(&mut Setting, usize)| {
            let changed = |setting: &Setting, index| {
                let mut setting = setting.clone();
                change(&mut setting, index);
                setting
            };
            all =
                all.iter().flat_map(|setting| (0..count).map(move |index| changed(setting, index))).collect();
        };
        let mut combinations = 1usize;
        for definition in self.definitions() {
            if let Body::Variant(values) = &definition.body {
                combinations = combinations.saturating_mul(values.len());
                if combinations > MAX_VARIANTS {
                    let message =
                        format!("the variants have more combinations than the limit of {MAX_VARIANTS}");
                    return Err(definition.name.error(message));
                }
                let name = definition.name.as_str();
                vary(values.len(), &|setting, index| _ = setting.variants.insert(name.to_owned(), index));
            }
        }
        match evidence {
            Evidence::Hf(_) => vary(1, &|setting, _| setting.target = self.targets()[0]),
            Evidence::Sharded { targets, .. } => {
                vary(targets.len(), &|setting, index| setting.target = targets[index]);
                // The trainer's own kind of key first, so that the kind tells trainers apart.
                let keys = [None, Some(LayerKeys::Stacked), Some(LayerKeys::PerLayer)];
                vary(keys.len(), &|setting, index| setting.layer_keys = keys[index]);
                vary(1 + usize::from(self.has_vision(config)?), &|setting, index| {
                    setting.vision = index == 1
                });
                all.sort_by_key(|setting| setting.layer_keys.is_some());
            }
        }
        Ok(all)
    }

    /// The setting that fits best, with the parallelism of `base`. [`Layout::check`] says whether it fits.
    pub fn detect(&self, config: &Config, base: &Setting, evidence: Evidence) -> Result<(Setting, Layout)> {
        let judge = |setting: Setting| -> Result<(isize, Setting, Layout)> {
            let layout = self.expand(config, &setting)?;
            let fit = match evidence {
                Evidence::Hf(tensors) => layout.fit(Side::Hf, tensors),
                Evidence::Sharded { tensors, .. } => {
                    let has_tower = layout.sections_in(Side::Sharded, tensors).contains(&Section::Vision);
                    layout.fit(Side::Sharded, tensors) + isize::from(has_tower == setting.vision)
                }
            };
            Ok((fit, setting, layout))
        };
        let named_as_origin = |layout: &Layout| match evidence {
            Evidence::Sharded { origin, .. } if !origin.is_empty() => layout.fit(Side::Hf, origin),
            _ => 0,
        };
        let (mut best, mut failure) = (None::<(isize, (isize, Setting, Layout))>, None);
        for setting in self.candidates(config, base, evidence)? {
            match judge(setting).map(|judged| (named_as_origin(&judged.2), judged)) {
                Ok(next) if best.as_ref().is_none_or(|best| (next.1.0, next.0) > (best.1.0, best.0)) => {
                    best = Some(next)
                }
                Ok(_) => {}
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        let (_, mut best) = match failure {
            Some(error) if best.is_none() => return Err(error),
            _ => best.with_context(|| format!("{} has no layout of this kind", self.name()))?,
        };
        // The config is no guide to MTP: add layers for as long as their tensors are there.
        while best.1.mtp_layers < MAX_MTP_LAYERS {
            match judge(Setting { mtp_layers: best.1.mtp_layers + 1, ..best.1.clone() }) {
                Ok(next) if next.0 > best.0 => best = next,
                _ => break,
            }
        }
        let (_, mut setting, layout) = best;
        if let Evidence::Hf(tensors) = evidence {
            setting.vision = layout.sections_in(Side::Hf, tensors).contains(&Section::Vision);
        }
        Ok((setting, layout))
    }
}
