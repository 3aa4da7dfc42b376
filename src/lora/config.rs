//! `adapter_config.json`: whether an adapter is a plain merge, and what its settings say.

use std::collections::HashSet;
use std::sync::LazyLock;

use serde_json::Value;

use crate::checkpoint::parents_of;
use crate::config::{Object, as_integer};
use crate::error::{AddContext, Result, bail, ensure};
use crate::settings::{Catalog, shown};

pub const FILE: &str = "adapter_config.json";

static CATALOG: LazyLock<Catalog> = LazyLock::new(|| Catalog::built_in(include_str!("adapter_config.yaml")));

/// Initialisations that leave the base weights as they are.
const PLAIN_INITIALISATIONS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

pub struct AdapterConfig<'a> {
    json: &'a Object,
    target_parameters: HashSet<&'a str>,
    modules_to_save: HashSet<&'a str>,
}

/// A version of PEFT.
#[derive(Clone, Copy)]
pub struct Version {
    pub release: [u32; 3],
    /// It is a build on the way to that release.
    pub is_development: bool,
}

/// Fails unless every value has its type and nothing but a plain merge is asked for. Gives the warning
/// about unknown keys.
pub fn review(json: &Object) -> Result<Option<String>> {
    refuse_other_kinds(json).context(FILE)?;
    CATALOG.review(FILE, json)
}

/// A path, and what follows each of its dots. PEFT's lists name modules by any of these.
pub fn endings(path: &str) -> impl Iterator<Item = &str> {
    [path].into_iter().chain(path.match_indices('.').map(|(at, _)| &path[at + 1..]))
}

/// The modules that hold a module, and then itself: `a`, `a.b`, `a.b.c`.
pub fn lineage(path: &str) -> impl Iterator<Item = &str> {
    parents_of(path).chain([path])
}

impl<'a> AdapterConfig<'a> {
    /// Of a config that has passed [`review`].
    pub fn new(json: &'a Object) -> Result<Self> {
        ensure!(json.contains_key("peft_type"), "{FILE}: peft_type is missing");
        let mut settings = Self { json, target_parameters: HashSet::new(), modules_to_save: HashSet::new() };
        settings.target_parameters = settings.names("target_parameters").collect();
        settings.modules_to_save = settings.names("modules_to_save").collect();
        Ok(settings)
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.json.get(key).filter(|value| !value.is_null())
    }

    /// `key = value`, for a message.
    pub fn stated(&self, key: &str) -> String {
        format!("{key} = {}", shown(self.get(key).unwrap_or(&Value::Null)))
    }

    pub fn trains_biases(&self) -> bool {
        self.get("bias").is_some_and(|bias| bias != "none")
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.json.get(key).is_some_and(is_set)
    }

    pub fn targets_parameter(&self, path: &str) -> bool {
        endings(path).any(|ending| self.target_parameters.contains(ending))
    }

    /// Whether the adapter trained a copy of this module, or of one that holds it.
    pub fn saves_module(&self, path: &str) -> bool {
        self.entries_saving(path).next().is_some()
    }

    /// The entries of `modules_to_save` that cover a module. PEFT matches an ending even within a word, so
    /// `norm` covers `input_layernorm`.
    pub fn entries_saving<'p>(&self, path: &'p str) -> impl Iterator<Item = &'p str> {
        let endings = lineage(path).flat_map(|module| module.char_indices().map(|(at, _)| &module[at..]));
        endings.filter(|ending| self.modules_to_save.contains(ending))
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

    /// The version of PEFT that saved the adapter. Early versions do not record it.
    pub fn version(&self) -> Option<Version> {
        let text = self.json.get("peft_version")?.as_str()?;
        let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
        let release = [numbers.next()??, numbers.next()??, numbers.next().flatten().unwrap_or(0)];
        Some(Version { release, is_development: text.contains("dev") })
    }

    /// The items of a list. A value that stands alone counts as a list of one.
    pub fn items(&self, key: &str) -> &'a [Value] {
        match self.get(key) {
            Some(Value::Array(items)) => items,
            other => other.map_or(&[], std::slice::from_ref),
        }
    }

    pub fn names(&self, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.items(key).iter().filter_map(Value::as_str)
    }
}

/// Python's idea of true.
pub(super) fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}

fn refuse_other_kinds(json: &Object) -> Result<()> {
    if let Some(Value::String(kind)) = json.get("peft_type") {
        ensure!(kind.eq_ignore_ascii_case("LORA"), "peft_type is {kind:?}, and zoo merges only LORA"; "merge it with PEFT");
    }
    if let Some(Value::String(start)) = json.get("init_lora_weights") {
        ensure!(
            PLAIN_INITIALISATIONS.contains(&start.to_lowercase().as_str()),
            "init_lora_weights is {start:?}, which changes the base weights too, so this is not a plain merge";
            "save the adapter with PEFT's path_initial_model_for_weight_conversion; or, if the base is the \
             changed model that it was trained on, set init_lora_weights to true"
        );
    }
    const WAY_OUT: &str = "serve the adapter unmerged, or merge it with PEFT";
    if let Some((stated, entry)) = CATALOG.unsupported_in(json).next() {
        bail!("{stated} asks for {}, so this is not a plain merge", entry.meaning; "{WAY_OUT}");
    }
    // PEFT names each new variant in one of two ways, so such a key is more than unknown.
    let is_variant = |key: &str| key.starts_with("use_") || key.ends_with("_config");
    let mut unknown = CATALOG.unknown_in(json).into_iter();
    match unknown.find(|stated| is_variant(&stated.key) && is_set(&stated.value)) {
        Some(stated) => {
            bail!("{stated} is a variant that zoo does not know, so this is not a plain merge"; "{WAY_OUT}")
        }
        None => Ok(()),
    }
}
