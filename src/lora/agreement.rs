//! Holds what `adapter_config.json` says was trained against the tensors that are there.
//!
//! Where PEFT would load another model than the one merged, or trained values are lost, that is an error.
//! Where PEFT would load the same model, it is a warning.

use std::collections::{BTreeSet, HashSet};

use fancy_regex::Regex;
use serde_json::Value;

use super::Adapted;
use super::config::{AdapterConfig, endings, lineage};
use super::experts::holds_experts;
use super::keys::AdaptedModule;
use super::patterns::{is_match, whole};
use crate::checkpoint::module_of;
use crate::config::as_integer;
use crate::error::{AddContext, Result, bail, ensure, some_of};

/// The warnings about an adapter that has been laid over `model`.
pub fn check(model: &Adapted, settings: &AdapterConfig, targets: &[AdaptedModule]) -> Result<Vec<String>> {
    let selection = Selection::parse(settings).context("adapter_config.json")?;
    let adapted = || targets.iter().filter(|target| !target.pairs.is_empty());
    for target in adapted().filter(|target| is_chosen_by_name(model, settings, target)) {
        selection.require(target)?;
    }
    check_saved_modules(model, settings, targets)?;
    check_biases(model, settings, targets)?;
    ensure!(
        !settings.is_on("trainable_token_indices") || targets.iter().any(|target| target.tokens.is_some()),
        "adapter_config.json has {}, and the adapter has no trainable_tokens_delta",
        settings.stated("trainable_token_indices");
        "{LOST}"
    );

    let mut warnings = Vec::new();
    let bare = selection.without_factors(model, targets)?;
    if !bare.is_empty() {
        warnings.push(format!(
            "adapter_config.json has {}, and the adapter has no factors for {}, which stay as in the base",
            settings.stated("target_modules"),
            some_of(bare)
        ));
    }
    let unannounced = unannounced(model, settings, targets);
    if !unannounced.is_empty() {
        warnings.push(format!(
            "it replaces {}, as it does in PEFT, though adapter_config.json has {} and {}",
            some_of(unannounced),
            settings.stated("modules_to_save"),
            settings.stated("bias")
        ));
    }
    Ok(warnings)
}

const LOST: &str = "save the adapter again; to merge it without them, take that out of adapter_config.json";

/// Experts are not held against `target_modules`: it may say `w1` where the keys say `gate_up_proj`.
fn is_among_experts(model: &Adapted, path: &str) -> bool {
    model.experts.has_module(path)
        || path.split('.').any(|word| holds_experts(word) && !word.starts_with("shared"))
}

/// Whether a module can have got its factors only from `target_modules`.
fn is_chosen_by_name(model: &Adapted, settings: &AdapterConfig, target: &AdaptedModule) -> bool {
    let is_tied = settings.is_on("ensure_weight_tying") && model.has_row_for_each_token(&target.name);
    let is_by_parameter = model
        .parameters_of(&target.name)
        .any(|name| settings.targets_parameter(&format!("{}.{name}", target.path)));
    !(is_tied || is_by_parameter || is_among_experts(model, &target.name))
}

/// The value of `target_modules` or `exclude_modules`.
enum Modules<'a> {
    Pattern(Regex),
    Endings(HashSet<&'a str>),
}

impl<'a> Modules<'a> {
    fn parse(settings: &AdapterConfig<'a>, key: &str) -> Result<Option<Self>> {
        Ok(match settings.get(key) {
            Some(Value::String(text)) if text.is_empty() || text.eq_ignore_ascii_case("all-linear") => None,
            Some(Value::String(text)) => Some(Self::Pattern(whole(text).context(key)?)),
            _ if settings.is_on(key) => Some(Self::Endings(settings.names(key).collect())),
            _ => None,
        })
    }

    fn has(&self, path: &str) -> Result<bool> {
        match self {
            Self::Pattern(regex) => is_match(regex, path),
            Self::Endings(names) => Ok(endings(path).any(|ending| names.contains(ending))),
        }
    }
}

/// The modules to which PEFT gives factors.
struct Selection<'a> {
    settings: &'a AdapterConfig<'a>,
    /// None if the config leaves them to PEFT.
    targeted: Option<Modules<'a>>,
    excluded: Option<Modules<'a>>,
    layers: HashSet<i64>,
    /// What stands before a layer's number in a path. Empty for any word.
    lists_of_layers: Vec<Regex>,
}

impl<'a> Selection<'a> {
    fn parse(settings: &'a AdapterConfig<'a>) -> Result<Self> {
        let list = |name: &str| whole(&format!(r"(?:.*\.)?{name}")).context("layers_pattern");
        let patterns = settings.names("layers_pattern").filter(|name| !name.is_empty());
        Ok(Self {
            settings,
            targeted: Modules::parse(settings, "target_modules")?,
            excluded: Modules::parse(settings, "exclude_modules")?,
            layers: settings.items("layers_to_transform").iter().filter_map(as_integer).collect(),
            lists_of_layers: patterns.map(list).collect::<Result<_>>()?,
        })
    }

    /// The setting that leaves a module out, if one does.
    fn against(&self, path: &str) -> Result<Option<&'static str>> {
        if let Some(excluded) = &self.excluded
            && excluded.has(path)?
        {
            return Ok(Some("exclude_modules"));
        }
        Ok(match &self.targeted {
            Some(targeted) if !targeted.has(path)? => Some("target_modules"),
            Some(Modules::Endings(names)) if !names.contains(path) && !self.has_layer_of(path)? => {
                Some("layers_to_transform")
            }
            _ => None,
        })
    }

    fn has_layer_of(&self, path: &str) -> Result<bool> {
        if self.layers.is_empty() {
            return Ok(true);
        }
        for (list, layer) in numbers_in(path) {
            let named =
                self.lists_of_layers.iter().map(|regex| is_match(regex, list)).collect::<Result<Vec<_>>>()?;
            if named.is_empty() || named.contains(&true) {
                return Ok(self.layers.contains(&layer));
            }
        }
        Ok(false)
    }

    fn require(&self, target: &AdaptedModule) -> Result<()> {
        let Some(key) = self.against(&target.path)? else { return Ok(()) };
        // The config may name modules as they were before or after a wrapper came around them.
        for other in [&target.compiled_path, &target.name] {
            if key != "exclude_modules" && self.against(other)?.is_none() {
                return Ok(());
            }
        }
        bail!(
            "it has factors for {}, which PEFT would not load, as adapter_config.json has {}",
            target.path, self.settings.stated(key);
            "give it the adapter_config.json that it was trained with, or correct {key}"
        )
    }

    /// The matrices that are selected and have no factors. Only the lists of layers that the adapter reaches
    /// are searched, since training may not have loaded a vision tower or MTP layers.
    fn without_factors(&self, model: &Adapted, targets: &[AdaptedModule]) -> Result<Vec<String>> {
        if self.targeted.is_none() {
            return Ok(Vec::new());
        }
        let list_of = |path| numbers_in(path).next().map(|(list, _)| list);
        let lists: BTreeSet<_> = targets
            .iter()
            .filter(|target| !target.pairs.is_empty())
            .filter_map(|target| list_of(&target.name).zip(list_of(&target.path)))
            .collect();
        let present: HashSet<&str> = targets.iter().map(|target| target.name.as_str()).collect();
        let mut bare = Vec::new();
        for (name, tensor) in &model.checkpoint.tensors {
            let Some(module) = name.strip_suffix(".weight").filter(|_| tensor.shape().len() == 2) else {
                continue;
            };
            if present.contains(module) || is_among_experts(model, module) || model.is_past_the_layers(module)
            {
                continue;
            }
            for (theirs, ours) in lists.iter().filter(|(theirs, _)| list_of(module) == Some(theirs)) {
                let path = module.replacen(theirs, ours, 1);
                if self.against(&path)?.is_none() {
                    bare.push(path);
                }
            }
        }
        Ok(bare)
    }
}

/// Each number in a path, with the path of the list that it indexes.
fn numbers_in(path: &str) -> impl Iterator<Item = (&str, i64)> {
    path.match_indices('.')
        .filter_map(|(at, _)| Some((&path[..at], path[at + 1..].split('.').next()?.parse().ok()?)))
}

impl Adapted {
    fn has_row_for_each_token(&self, module: &str) -> bool {
        self.vocabulary.as_ref().is_some_and(|names| names.is_resizable(&format!("{module}.weight")))
    }

    /// Some families number their MTP layers on from the decoder's, and transformers loads none of them.
    fn is_past_the_layers(&self, module: &str) -> bool {
        let layers = self.checkpoint.config.get("num_hidden_layers").and_then(as_integer);
        numbers_in(module).next().zip(layers).is_some_and(|((_, layer), layers)| layer >= layers)
    }
}

/// Each entry of `modules_to_save` that names something in the base must have been saved.
fn check_saved_modules(model: &Adapted, settings: &AdapterConfig, targets: &[AdaptedModule]) -> Result<()> {
    let head = model.vocabulary.as_ref().map(|names| &names.head);
    let mut unsaved: HashSet<&str> = settings.names("modules_to_save").collect();
    for target in targets.iter().filter(|target| !target.whole.is_empty()) {
        let is_tied = settings.is_on("ensure_weight_tying") && model.has_row_for_each_token(&target.name);
        let tied_head = head.filter(|_| is_tied).map(|head| module_of(head));
        for module in [target.path.as_str(), &target.name].into_iter().chain(tied_head) {
            settings.entries_saving(module).for_each(|entry| _ = unsaved.remove(entry));
        }
    }
    if unsaved.is_empty() {
        return Ok(());
    }
    for name in model.checkpoint.tensors.keys().chain(head) {
        if let Some(entry) = lineage(module_of(name)).flat_map(endings).find(|entry| unsaved.contains(entry))
        {
            bail!("modules_to_save has {entry:?} in adapter_config.json, and the adapter has no {name}"; "{LOST}");
        }
    }
    Ok(())
}

/// Under `bias`, the biases of the adapted modules were trained, and must have been saved.
fn check_biases(model: &Adapted, settings: &AdapterConfig, targets: &[AdaptedModule]) -> Result<()> {
    for target in targets.iter().filter(|target| settings.trains_biases() && !target.pairs.is_empty()) {
        let name = format!("{}.bias", target.name);
        ensure!(
            target.whole.contains_key("bias") || !model.checkpoint.tensors.contains_key(&name),
            "adapter_config.json has {}, and the adapter has no {name}", settings.stated("bias"); "{LOST}"
        );
    }
    Ok(())
}

/// The tensors that the adapter's own file replaces, and of which its config says nothing.
fn unannounced(model: &Adapted, settings: &AdapterConfig, targets: &[AdaptedModule]) -> Vec<String> {
    let mut names = Vec::new();
    for target in targets.iter().filter(|target| !model.has_row_for_each_token(&target.name)) {
        for (parameter, saved) in &target.whole {
            let name = format!("{}.{parameter}", target.name);
            let is_trained_bias = settings.trains_biases() && parameter.contains("bias");
            if model.replaced.contains(&name)
                && !(saved.is_beside || is_trained_bias || settings.saves_module(&target.path))
            {
                names.push(name);
            }
        }
    }
    names
}
