//! What engines cannot take, as the mappings state it.
//!
//! A rule `loaders.limit_NAME` becomes a [`Limit`] in the account of each output that meets its condition.
//! A rule `loaders.keep_NAME` leaves a module plain, so that no limit arises.

use std::fmt;

use serde::Serialize;

use super::conditions::{Condition, Output};
use crate::config::Config;
use crate::error::{AddContext, Result, bail};
use crate::glob::has_parts;
use crate::mapping::{Family, Library, Section};
use crate::quant::{Clash, Engine};

/// An engine does not load an output as it is.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Limit {
    pub engine: Engine,
    /// Whether only speculative decoding with the MTP layers is affected.
    pub draft_only: bool,
    /// The engine's option that cures it.
    pub flag: Option<String>,
    /// Or the hardware that does: "a GPU".
    pub hardware: Option<String>,
    /// Follows the engine's name: "passes over per-tensor scales".
    pub reason: String,
}

impl Limit {
    pub fn cure(&self) -> Option<&str> {
        self.flag.as_deref().or(self.hardware.as_deref())
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { engine, reason, .. } = self;
        let what = if self.draft_only { "its MTP layers" } else { "it" };
        match self.cure() {
            Some(cure) => write!(f, "load {what} in {engine} with {cure}, or {engine} {reason}"),
            None => write!(f, "do not load {what} in {engine}, which {reason}"),
        }
    }
}

/// A family's rules, and then the usual ones that it does not replace.
pub struct Rules {
    limits: Vec<(Condition, Limit)>,
    kept: Vec<Kept>,
}

struct Kept {
    module: String,
    condition: Condition,
    reason: String,
}

impl Rules {
    pub fn new(family: &Family, config: &Config) -> Result<Self> {
        let usual = Library::default().load("loaders")?;
        let named = |prefix: &str| -> Result<Vec<(String, Vec<String>)>> {
            let own = family.names_after(prefix).map(|name| (name, family));
            let is_usual = |name: &&str| family.names_after(prefix).all(|own| own != *name);
            let all = own.chain(usual.names_after(prefix).filter(is_usual).map(|name| (name, &usual)));
            all.map(|(name, family)| Ok((name.to_owned(), family.texts(name, config)?))).collect()
        };
        let mut rules = Self { limits: Vec::new(), kept: Vec::new() };
        for (name, texts) in named("loaders.limit_")? {
            rules.add_limit(&texts).context(format!("the mapping's {name}"))?;
        }
        for (name, texts) in named("loaders.keep_")? {
            rules.add_kept(&texts).context(format!("the mapping's {name}"))?;
        }
        if config.is_diffusers() {
            // vLLM and transformers have no class for such a model, whatever its form.
            rules.limits.retain(|(_, limit)| limit.engine == Engine::Sglang);
        }
        Ok(rules)
    }

    fn add_limit(&mut self, texts: &[String]) -> Result<()> {
        let (engines, condition, reason, cure) = match texts {
            [] => return Ok(()),
            [engines, condition, reason] => (engines, condition, reason, None),
            [engines, condition, reason, cure] => (engines, condition, reason, Some(cure)),
            _ => bail!("expected engines, a condition, a reason and perhaps a cure"),
        };
        for engine in engines.split(' ') {
            let limit = Limit {
                engine: Engine::parse(engine)?,
                draft_only: false,
                flag: cure.filter(|cure| cure.starts_with("--")).cloned(),
                hardware: cure.filter(|cure| !cure.starts_with("--")).cloned(),
                reason: reason.clone(),
            };
            self.limits.push((Condition::parse(condition)?, limit));
        }
        Ok(())
    }

    fn add_kept(&mut self, texts: &[String]) -> Result<()> {
        match texts {
            [] => {}
            [module, condition, reason] => {
                let condition = Condition::parse(condition)?;
                self.kept.push(Kept { module: module.clone(), condition, reason: reason.clone() });
            }
            _ => bail!("expected a module, a condition and a reason"),
        }
        Ok(())
    }

    /// The chosen weights that must stay plain, by their reasons.
    pub fn kept(&self, output: &Output) -> Vec<(&str, Vec<String>)> {
        let weights = |kept: &Kept| {
            let is_meant = has_parts(&kept.module);
            output.selection.chosen.iter().filter(|name| is_meant(name)).cloned().collect()
        };
        let draft = Output { is_draft: true, ..*output };
        let has_mtp = draft.weights().next().is_some();
        let holds = |kept: &&Kept| kept.condition.holds(output) || (has_mtp && kept.condition.holds(&draft));
        let rules = self.kept.iter().filter(holds);
        rules.map(|kept| (kept.reason.as_str(), weights(kept))).collect()
    }

    /// For each engine, what it needs, or else one reason why it cannot load the output. Then
    /// the same for the MTP layers, which transformers does not load.
    pub fn limits(&self, output: Output, clashes: &[Clash]) -> Vec<Limit> {
        let Output { selection, .. } = output;
        let is_mtp = |name: &str| selection.kinds.get(name).is_some_and(|kind| kind.section == Section::Mtp);
        let has_mtp = selection.tensors.keys().any(|name| is_mtp(name));
        let mut limits: Vec<Limit> = Vec::new();
        for engine in Engine::ALL {
            for is_draft in [false, true] {
                if is_draft && (!has_mtp || engine == Engine::Transformers) {
                    break;
                }
                let has_clash =
                    clashes.iter().any(|it| it.engine == engine && is_mtp(&it.tensor) == is_draft);
                let output = Output { is_draft, has_clash, ..output };
                let rules = self.limits.iter().filter(|(_, limit)| limit.engine == engine);
                let met = rules.filter(|(condition, _)| condition.holds(&output));
                let met =
                    Vec::from_iter(met.map(|(_, limit)| Limit { draft_only: is_draft, ..limit.clone() }));
                if let Some(incurable) = met.iter().find(|limit| limit.cure().is_none()) {
                    limits.push(incurable.clone());
                    break;
                }
                for limit in met {
                    if !limits.iter().any(|known| known.engine == engine && known.cure() == limit.cure()) {
                        limits.push(limit);
                    }
                }
            }
        }
        limits
    }
}
