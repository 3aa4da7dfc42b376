//! Works out the setting of a checkpoint from the names of its tensors.

use std::collections::VecDeque;

use super::evidence::Evidence;
use super::family::Family;
use super::layout::{Layout, Rule};
use super::setting::Setting;
use super::syntax::Body;
use super::terms::{Framework, Head, LayerKeys, Section, Side};
use crate::config::Config;
use crate::error::{Error, Result};

const MAX_MTP_LAYERS: usize = 64;
/// Of the variants' values in all their combinations.
const MAX_VARIANTS: usize = 16;

/// How well a layout fits. A field decides only where those before it are equal.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Fit {
    rules: isize,
    /// Whether the setting has a vision tower just where the checkpoint has one.
    vision: bool,
    origin_rules: isize,
}

struct Candidate {
    setting: Setting,
    layout: Layout,
    fit: Fit,
}

impl Layout {
    /// The rules whose tensors are there, less those that the model must have and lacks.
    fn score(&self, is_there: impl Fn(&Rule) -> bool) -> isize {
        let points = |rule: &Rule| {
            if is_there(rule) { 1 } else { -isize::from(rule.section == Section::Language) }
        };
        self.rules.iter().map(points).sum()
    }

    /// Whether the vision tower is there, or the `main` tower of a model that does not see.
    fn has_tower(&self, main: Option<Section>, is_there: impl Fn(&Rule) -> bool) -> bool {
        self.rules.iter().any(|rule| rule.section == main.unwrap_or(Section::Vision) && is_there(rule))
    }

    /// The kind of layer keys that it does not have, if the kind makes a difference to it.
    fn other_layer_keys(&self) -> Option<LayerKeys> {
        self.pipelined_layer()
            .map(|layer| if layer.stacked { LayerKeys::PerLayer } else { LayerKeys::Stacked })
    }
}

/// Each setting with each of some values.
fn vary<T: Copy>(settings: Vec<Setting>, values: &[T], set: impl Fn(&mut Setting, T)) -> Vec<Setting> {
    let mut varied = Vec::new();
    for setting in settings {
        for &value in values {
            let mut setting = setting.clone();
            set(&mut setting, value);
            varied.push(setting);
        }
    }
    varied
}

impl Family {
    /// A setting with every combination of the variants' values.
    pub fn variants_of(&self, setting: Setting) -> Result<Vec<Setting>> {
        let mut all = vec![setting];
        for definition in self.definitions() {
            let Body::Variant(values) = &definition.body else { continue };
            if all.len() * values.len() > MAX_VARIANTS {
                let message = format!("the variants have more combinations than the limit of {MAX_VARIANTS}");
                return Err(definition.name.error(message));
            }
            all = vary(all, &Vec::from_iter(0..values.len()), |setting, index| {
                setting.variants.insert(definition.name.as_str().to_owned(), index);
            });
        }
        Ok(all)
    }

    /// Every setting to try at first: each with its trainer's own kind of layer keys, and no MTP.
    fn settings(&self, config: &Config, base: &Setting, evidence: Evidence) -> Result<Vec<Setting>> {
        let all = self.variants_of(Setting { mtp_layers: 0, ..base.clone() })?;
        // Bridge comes last, and so counts only for a `HybridModel`: its other models are Megatron's.
        let mut in_memory = self.trainers();
        in_memory.extend(self.has(Framework::Bridge).then_some(Framework::Bridge));
        let (frameworks, layer_keys) = match evidence {
            Evidence::Hf(_) => {
                return Ok(vary(all, &self.frameworks()[..1], |setting, framework| {
                    setting.framework = framework
                }));
            }
            Evidence::Sharded { frameworks, .. } => (frameworks, None),
            Evidence::Ranks { .. } => (&in_memory[..], Some(LayerKeys::PerLayer)),
        };
        let all = vary(all, frameworks, |setting, framework| {
            (setting.framework, setting.layer_keys) = (framework, layer_keys)
        });
        let towers: &[bool] = if self.is_multimodal(config)? { &[false, true] } else { &[false] };
        Ok(vary(all, towers, |setting, vision| setting.vision = vision))
    }

    fn judge(&self, config: &Config, setting: Setting, evidence: Evidence) -> Result<Candidate> {
        let layout = self.expand(config, &setting)?;
        let is_there = |rule: &Rule| match evidence {
            Evidence::Hf(tensors) => rule.is_in(Side::Hf, tensors),
            Evidence::Sharded { tensors, .. } => rule.is_in(Side::Sharded, tensors),
            Evidence::Ranks { names, .. } => layout.is_in_memory(rule, names),
        };
        let mut fit = Fit { rules: layout.score(is_there), ..Fit::default() };
        if !matches!(evidence, Evidence::Hf(_)) {
            fit.vision = layout.has_tower(self.main_tower(config)?, is_there) == setting.vision;
        }
        if let Evidence::Sharded { origin, .. } | Evidence::Ranks { origin, .. } = evidence
            && !origin.is_empty()
        {
            fit.origin_rules = layout.score(|rule| rule.is_in(Side::Hf, origin));
        }
        Ok(Candidate { setting, layout, fit })
    }

    /// The first of the best candidates without MTP. If none expands, the first one's error.
    fn best(&self, config: &Config, base: &Setting, evidence: Evidence) -> Result<Candidate> {
        let mut waiting = VecDeque::from(self.settings(config, base, evidence)?);
        let (mut best, mut failure) = (None::<Candidate>, None);
        while let Some(setting) = waiting.pop_front() {
            let next = match self.judge(config, setting, evidence) {
                Ok(next) => next,
                Err(error) => {
                    failure.get_or_insert(error);
                    continue;
                }
            };
            // The other kind of keys comes after every trainer's own, so that the kind tells trainers apart.
            if let (Evidence::Sharded { .. }, None) = (evidence, next.setting.layer_keys)
                && let Some(keys) = next.layout.other_layer_keys()
            {
                waiting.push_back(Setting { layer_keys: Some(keys), ..next.setting.clone() });
            }
            if best.as_ref().is_none_or(|best| next.fit > best.fit) {
                best = Some(next);
            }
        }
        let no_target = || Error::new(format!("{} has no layout of this kind", self.name()));
        best.ok_or_else(|| failure.unwrap_or_else(no_target))
    }

    /// The best candidate without MTP, with the checkpoint's own head and prefix.
    fn best_with_head(&self, config: &Config, base: &Setting, evidence: Evidence) -> Result<Candidate> {
        let usual = Setting { head: Some(Head::Vocabulary), bare: false, ..base.clone() };
        let (mut best, hf) = (self.best(config, &usual, evidence)?, evidence.hf());
        if !hf.is_empty() && best.layout.embedding().is_some_and(|rule| !rule.is_in(Side::Hf, hf)) {
            let bare = self.best(config, &Setting { bare: true, ..usual }, evidence)?;
            if bare.fit > best.fit {
                best = bare;
            }
        }
        let head = match base.head {
            Some(head) => head,
            None => self.detect_head(config, &best.setting, &best.layout, evidence)?,
        };
        if head == Head::Vocabulary {
            return Ok(best);
        }
        // Where no names show otherwise, a backbone has those that transformers saves.
        let bare = best.setting.bare || (hf.is_empty() && head == Head::Absent);
        self.judge(config, Setting { head: Some(head), bare, ..best.setting }, evidence)
    }

    /// The setting that fits best, with the parallelism of `base`, and its head if it has one.
    /// [`Layout::check`] says whether it fits.
    pub fn detect(&self, config: &Config, base: &Setting, evidence: Evidence) -> Result<(Setting, Layout)> {
        let mut best = self.best_with_head(config, base, evidence)?;
        // The config is no guide to MTP: add layers for as long as their tensors are there.
        for mtp_layers in 1..=MAX_MTP_LAYERS {
            match self.judge(config, Setting { mtp_layers, ..best.setting.clone() }, evidence) {
                Ok(next) if next.fit.rules > best.fit.rules => best = next,
                _ => break,
            }
        }
        let Candidate { mut setting, mut layout, .. } = best;
        if let Evidence::Hf(tensors) = evidence {
            setting.vision = layout.has_tower(self.main_tower(config)?, |rule| rule.is_in(Side::Hf, tensors));
            layout.own_head = self.own_head(config, &layout, tensors)?;
        }
        Ok((setting, layout))
    }
}
