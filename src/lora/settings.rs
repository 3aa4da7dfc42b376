//! `adapter_config.json`: whether an adapter is a plain merge, and each module's rank and scale.

use fancy_regex::Regex;
use serde_json::Value;

use crate::config::{Object, as_integer};
use crate::error::{Context, Result, bail, ensure};

/// Initialisations that leave the base weights as they are.
const PLAIN_INITIALISATIONS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// The `use_*` and `*_config` options that zoo applies, or that matter only in training. PEFT names
/// each new variant in one of these two ways, so any other is refused.
const UNDERSTOOD: [&str; 11] = [
    "use_dora",
    "use_rslora",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "monteclora_config",
    "runtime_config",
    "velora_config",
];

pub struct Settings<'a> {
    json: &'a Object,
    rank: Patterned,
    alpha: Patterned,
}

/// The rank that the config gives a pair of factors, and what their product is multiplied by.
#[derive(Clone, Copy)]
pub struct Scaling {
    pub rank: usize,
    pub scale: f32,
}

/// A version of PEFT.
#[derive(Clone, Copy)]
pub struct Version {
    pub release: [u32; 3],
    /// It is a build on the way to that release.
    pub is_development: bool,
}

/// A number, and the patterns of module paths that override it.
struct Patterned {
    default: f64,
    overrides: Vec<(Regex, f64)>,
}

impl Patterned {
    fn parse(json: &Object, key: &str, patterns: &str) -> Result<Self> {
        let number = |value: &Value| value.as_f64().with_context(|| format!("{value} is not a number"));
        let given = json.get(key).with_context(|| format!("{key} is missing"))?;
        let compile = |(pattern, value): (&String, &Value)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).ok();
            Ok((regex.with_context(|| format!("{pattern:?} is not a regular expression"))?, number(value)?))
        };
        let overrides = match json.get(patterns) {
            None | Some(Value::Null) => Vec::new(),
            Some(Value::Object(entries)) => {
                entries.iter().map(compile).collect::<Result<_>>().context(patterns)?
            }
            Some(other) => bail!("{patterns} must be an object, not {other}"),
        };
        Ok(Self { default: number(given).context(key)?, overrides })
    }

    fn at(&self, path: &str) -> Result<f64> {
        for (pattern, value) in &self.overrides {
            if pattern.is_match(path).ok().with_context(|| format!("the pattern {pattern} is too complex"))? {
                return Ok(*value);
            }
        }
        Ok(self.default)
    }
}

impl<'a> Settings<'a> {
    pub fn parse(json: &'a Object) -> Result<Self> {
        refuse_other_kinds(json)?;
        let rank = Patterned::parse(json, "r", "rank_pattern")?;
        Ok(Self { json, rank, alpha: Patterned::parse(json, "lora_alpha", "alpha_pattern")? })
    }

    /// At the path of a module or of a targeted parameter, with the user's `factor` on the scale.
    pub fn scaling(&self, path: &str, factor: f32) -> Result<Scaling> {
        let rank = self.rank.at(path)?;
        ensure!(rank >= 1.0 && rank.fract() == 0.0, "adapter_config.json gives the rank {rank}");
        let divisor = if self.is_on("use_rslora") { rank.sqrt() } else { rank };
        let scale = (self.alpha.at(path)? / divisor * f64::from(factor)) as f32;
        ensure!(scale.is_finite(), "its scale is {scale}");
        Ok(Scaling { rank: rank as usize, scale })
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.json.get(key).is_some_and(is_set)
    }

    pub fn targets_parameter(&self, path: &str) -> bool {
        self.names("target_parameters").any(|target| path == target || path.ends_with(&format!(".{target}")))
    }

    /// Whether the adapter trained a copy of this module, or of one that holds it.
    pub fn saves_module(&self, path: &str) -> bool {
        self.names("modules_to_save").any(|name| format!("{path}.").contains(&format!("{name}.")))
    }

    /// The rows of a module that were trained, where the config lists them for it.
    pub fn trained_tokens(&self, path: &str) -> Result<Option<Vec<usize>>> {
        let list = match self.json.get("trainable_token_indices") {
            Some(Value::Object(lists)) => {
                lists.iter().find(|(name, _)| path.ends_with(*name)).map(|entry| entry.1)
            }
            other => other.filter(|list| !list.is_null()),
        };
        let index = |value: &Value| usize::try_from(as_integer(value)?).ok();
        let parse = |list: &Value| list.as_array()?.iter().map(index).collect::<Option<Vec<_>>>();
        list.map(|list| parse(list).context("trainable_token_indices must list token ids")).transpose()
    }

    /// The one that saved the adapter, which early ones do not record.
    pub fn version(&self) -> Option<Version> {
        let text = self.json.get("peft_version")?.as_str()?;
        let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
        let release = [numbers.next()??, numbers.next()??, numbers.next().flatten().unwrap_or(0)];
        Some(Version { release, is_development: text.contains("dev") })
    }

    fn names(&self, key: &str) -> impl Iterator<Item = &'a str> {
        self.json.get(key).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
    }
}

/// Python's idea of true.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}

fn refuse_other_kinds(json: &Object) -> Result<()> {
    let kind = json.get("peft_type").and_then(Value::as_str).context("peft_type is missing")?;
    ensure!(kind.eq_ignore_ascii_case("LORA"), "peft_type is {kind}, and zoo merges only LORA"; "merge it with PEFT");
    if let Some(Value::String(start)) = json.get("init_lora_weights") {
        ensure!(
            PLAIN_INITIALISATIONS.contains(&start.to_lowercase().as_str()),
            "init_lora_weights is {start:?}, which changes the base weights too, so this is not a plain merge";
            "save the adapter with PEFT's path_initial_model_for_weight_conversion; or, if the base is the \
             changed model that it was trained on, set init_lora_weights to true"
        );
    }
    for (key, value) in json {
        let variant =
            (key.starts_with("use_") || key.ends_with("_config")) && !UNDERSTOOD.contains(&key.as_str());
        ensure!(
            !(is_set(value) && (variant || key == "layer_replication" || key == "alora_invocation_tokens")),
            "{key} is set, so this is not a plain merge"; "serve the adapter unmerged, or merge it with PEFT"
        );
    }
    Ok(())
}
