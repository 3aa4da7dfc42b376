//! The rank and the scale of each module: `r` and `lora_alpha`, and the patterns that override them.

use std::collections::BTreeSet;

use serde_json::Value;

use super::config::AdapterConfig;
use super::keys::AdaptedModule;
use super::patterns::Patterns;
use crate::error::{AddContext, Result, ensure, some_of};
use crate::settings::shown;

/// The rank that the config gives a pair of factors, and what their product is multiplied by.
#[derive(Clone, Copy)]
pub struct Scaling {
    pub rank: usize,
    pub scale: f32,
}

/// Gives one adapter's modules their scalings, and notes each unused pattern and each alpha of 0.
pub struct Scaler {
    rank: Patterned,
    alpha: Patterned,
    divides_by_root: bool,
    /// The user's factor on every scale.
    factor: f32,
    modules: usize,
    /// The paths whose alpha is zero.
    silenced: Vec<String>,
}

/// A number, and the patterns of module paths that override it.
struct Patterned {
    /// The patterns' key in the config.
    key: &'static str,
    default: f64,
    patterns: Patterns,
    values: Vec<f64>,
    unmatched: BTreeSet<usize>,
    /// The patterns that match only once torch.compile's wrapper is taken out of a path.
    unwrapped: BTreeSet<usize>,
    /// The patterns that match a module's name in the base, and not its path in the adapter.
    misplaced: BTreeSet<usize>,
}

impl Scaler {
    pub fn new(settings: &AdapterConfig, factor: f32) -> Result<Self> {
        Ok(Self {
            rank: Patterned::parse(settings, "r", "rank_pattern")?,
            alpha: Patterned::parse(settings, "lora_alpha", "alpha_pattern")?,
            divides_by_root: settings.is_on("use_rslora"),
            factor,
            modules: 0,
            silenced: Vec::new(),
        })
    }

    /// The scaling of a module, or with a `suffix` such as `.down_proj`, of that parameter of it.
    pub fn scaling(&mut self, target: &AdaptedModule, suffix: &str) -> Result<Scaling> {
        let rank = self.rank.at(target, suffix)?;
        let alpha = self.alpha.at(target, suffix)?;
        ensure!(rank >= 1.0 && rank.fract() == 0.0, "adapter_config.json gives the rank {rank}");
        let divisor = if self.divides_by_root { rank.sqrt() } else { rank };
        let scale = (alpha / divisor * f64::from(self.factor)) as f32;
        ensure!(scale.is_finite(), "its scale is {scale}");
        self.modules += 1;
        if alpha == 0.0 {
            self.silenced.push(format!("{}{suffix}", target.path));
        }
        Ok(Scaling { rank: rank as usize, scale })
    }

    /// The warnings, once every module has had its scaling.
    pub fn finish(self) -> Result<Vec<String>> {
        let alpha = if self.alpha.default == 0.0 { "lora_alpha" } else { self.alpha.key };
        ensure!(
            self.modules == 0 || self.silenced.len() < self.modules,
            "{alpha} is 0 in adapter_config.json, so its factors would change nothing";
            "set it to the value that training used"
        );
        // A wrong rank shows in the shapes. A wrong alpha would pass unnoticed, so doubt is an error.
        let doubtful = self.alpha.misplaced.intersection(&self.alpha.unmatched);
        ensure!(
            doubtful.clone().next().is_none(),
            "alpha_pattern has {}, which matches modules as the base names them, but not as the adapter does",
            self.alpha.quoted(doubtful);
            "if it applied in training, take off its anchor; if not, remove it"
        );
        let mut warnings = Vec::new();
        for patterned in [&self.rank, &self.alpha].into_iter().filter(|it| !it.unmatched.is_empty()) {
            let (key, patterns) = (patterned.key, patterned.quoted(&patterned.unmatched));
            warnings
                .push(format!("in {key}, {patterns} matches no module of the adapter, and has no effect"));
        }
        if !self.alpha.unwrapped.is_empty() {
            warnings.push(format!(
                "in alpha_pattern, {} is applied as if its modules were not under _orig_mod; if the base was \
                 compiled before PEFT wrapped it, training did not apply that, and it should be removed",
                self.alpha.quoted(&self.alpha.unwrapped)
            ));
        }
        if !self.silenced.is_empty() {
            warnings.push(format!("{alpha} is 0, so nothing is added to {}", some_of(&self.silenced)));
        }
        if self.factor == 0.0 && self.modules > 0 {
            warnings.push("its scale is 0, so its factors change nothing".into());
        }
        Ok(warnings)
    }
}

impl Patterned {
    fn parse(settings: &AdapterConfig, default: &str, key: &'static str) -> Result<Self> {
        let number =
            |value: &Value| value.as_f64().with_context(|| format!("{} is not a number", shown(value)));
        let default = number(settings.get(default).with_context(|| format!("{default} is missing"))?)?;
        let entries = || settings.get(key).and_then(Value::as_object).into_iter().flatten();
        let patterns = Patterns::new(entries().map(|(pattern, _)| pattern)).context(key)?;
        let values: Vec<f64> =
            entries().map(|(_, value)| number(value)).collect::<Result<_>>().context(key)?;
        let unmatched = (0..values.len()).collect();
        let (unwrapped, misplaced) = Default::default();
        Ok(Self { key, default, patterns, values, unmatched, unwrapped, misplaced })
    }

    /// The value of the first pattern that matches.
    fn at(&mut self, target: &AdaptedModule, suffix: &str) -> Result<f64> {
        let matching = |path: &str| self.patterns.matching(&format!("{path}{suffix}")).context(self.key);
        let plain = matching(&target.path)?;
        let also = |path: &str| if path == target.path { Ok(plain.clone()) } else { matching(path) };
        let compiled = also(&target.compiled_path)?;
        self.misplaced.extend(also(&target.name)?);
        for index in plain.iter().chain(&compiled) {
            self.unmatched.remove(index);
        }
        let Some(&first) = plain.iter().chain(&compiled).min() else { return Ok(self.default) };
        if !compiled.contains(&first) {
            self.unwrapped.insert(first);
        }
        Ok(self.values[first])
    }

    fn quoted<'a>(&self, indices: impl IntoIterator<Item = &'a usize>) -> String {
        some_of(indices.into_iter().map(|&index| format!("{:?}", self.patterns.text(index))))
    }
}
