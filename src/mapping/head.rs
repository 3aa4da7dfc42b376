//! What a model ends in: the vocabulary, a score for each label, or nothing.
//!
//! A family states only its language model. The *class* in config.json and the tensors say which [`Head`] a
//! checkpoint has, and `mappings/blocks/heads.zoo` has the endings of the classes and the rules of the other heads.
//! A checkpoint is *bare* if its names lack the backbone's prefix: `layers.0` for `model.layers.0`.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};

use super::evidence::Evidence;
use super::family::{Family, Flags};
use super::layout::{Layout, Rule};
use super::setting::Setting;
use super::surgery::{OUTPUT_LAYER, has_role};
use super::terms::{Head, Role, Side};
use crate::checkpoint::{Tensors, module_of};
use crate::config::{Config, Object, Settings};
use crate::error::{AddContext, Result, ensure};
use crate::glob::matches;

const UNTIED: &str = "--untie-embeddings-and-output-weights";
/// transformers leaves the labels out of a config that has this many.
const USUAL_LABELS: usize = 2;

/// The kinds of transformers' classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// It scores a sequence by its last token.
    Sequence,
    /// It scores each token.
    Token,
    Generative,
    /// Its head may be anything.
    Custom,
    Backbone,
    /// The config names none, or one that no list has.
    Unknown,
}

/// In the order in which they count.
const CLASSES: [(Class, &str); 5] = [
    (Class::Sequence, "classes.sequence"),
    (Class::Token, "classes.token"),
    (Class::Generative, "classes.generative"),
    (Class::Custom, "classes.custom"),
    (Class::Backbone, "classes.backbone"),
];

impl Head {
    /// The head that a module of these tensors is, if its weight is a matrix.
    pub fn of_module(tensors: &Tensors, module: &str) -> Option<Self> {
        let &[labels @ (1..), _] = tensors.get(&format!("{module}.weight"))?.shape() else { return None };
        Some(Self::Scores { labels, bias: tensors.contains_key(&format!("{module}.bias")) })
    }

    /// The value head among Megatron's tensors: an output layer of one row.
    pub fn of_critic(tensors: &Tensors) -> Option<Self> {
        let head = Self::of_module(tensors, output_layer(tensors)?)?;
        matches!(head, Self::Scores { labels: 1, .. }).then_some(head)
    }

    pub fn is_scores(self) -> bool {
        matches!(self, Self::Scores { .. })
    }

    /// Megatron would overwrite a tied value head with the embedding, and look in vain for an untied absent one.
    pub(super) fn settle_tying(self, flags: &mut Flags) {
        match self {
            Self::Vocabulary => {}
            Self::Scores { .. } => drop(flags.insert(UNTIED.into(), true.into())),
            Self::Absent => drop(flags.shift_remove(UNTIED)),
        }
    }
}

/// The module of Megatron's output layer, which a multimodal model has under a prefix.
fn output_layer(tensors: &Tensors) -> Option<&str> {
    tensors.keys().map(|key| module_of(key)).find(|module| module.ends_with(OUTPUT_LAYER))
}

fn class_name(config: &Config) -> Option<&str> {
    config.json().get("architectures")?.get(0)?.as_str()
}

/// The outer model's count: a `text_config` may have transformers' default beside it.
fn labels(config: &Config) -> Result<usize> {
    let named = config.json().get("id2label").and_then(Json::as_object).map(Object::len);
    let stated = Settings::new("config.json", [config.json()]).whole("num_labels")?;
    let labels = stated.or(named).unwrap_or(USUAL_LABELS);
    ensure!(labels > 0, "config.json names a classifier, and gives it no labels");
    Ok(labels)
}

impl Family {
    pub fn class(&self, config: &Config) -> Result<Class> {
        Ok(self.class_and_stem(config)?.0)
    }

    /// The kind of a config's class, and its name without the ending.
    fn class_and_stem<'a>(&self, config: &'a Config) -> Result<(Class, &'a str)> {
        let name = class_name(config).unwrap_or_default();
        for (class, list) in CLASSES {
            if let Some(stem) = self.texts(list, config)?.iter().find_map(|end| name.strip_suffix(end)) {
                return Ok((class, stem));
            }
        }
        Ok((Class::Unknown, name))
    }

    /// The name of a classifier's head in Hugging Face.
    pub fn classifier_module(&self, config: &Config) -> Result<String> {
        let name = self.constant("classifier_module", config, &Setting::default())?;
        name.as_str().map(String::from).context("the mapping's classifier_module must be a text")
    }

    /// The setting's head, or else the one that the config alone stands for.
    pub(super) fn head(&self, config: &Config, setting: &Setting) -> Result<Head> {
        if let Some(head) = setting.head {
            return Ok(head);
        }
        Ok(match self.class(config)? {
            Class::Sequence => Head::Scores { labels: labels(config)?, bias: false },
            Class::Token => {
                let bias = self.constant("token_classifier_has_bias", config, setting)? == true;
                Head::Scores { labels: labels(config)?, bias }
            }
            Class::Backbone => Head::Absent,
            _ => Head::Vocabulary,
        })
    }

    /// The head of a checkpoint. `language_model` is the family's own layout, under the checkpoint's names.
    pub(super) fn detect_head(
        &self,
        config: &Config,
        setting: &Setting,
        language_model: &Layout,
        evidence: Evidence,
    ) -> Result<Head> {
        let class = self.class(config)?;
        if class == Class::Generative && !setting.bare {
            return Ok(Head::Vocabulary);
        }
        let (module, hf) = (self.classifier_module(config)?, evidence.hf());
        if language_model.states_classifier(&module) {
            return Ok(Head::Vocabulary);
        }
        if Head::of_module(hf, &module).is_none() && !self.own_head(config, language_model, hf)?.is_empty() {
            // The rest is checked as a language model where it can be one.
            let lacks = |rule: &Rule| has_role(rule, Role::Head) && !rule.is_in(Side::Hf, hf);
            return Ok(if language_model.rules.iter().any(lacks) { Head::Absent } else { Head::Vocabulary });
        }
        let by_class = self.head(config, &Setting::default())?;
        if let Head::Scores { labels, bias } = by_class {
            let has_bias = |tensors: &Tensors, module: &str| tensors.contains_key(&format!("{module}.bias"));
            let is_stored = match evidence {
                Evidence::Hf(tensors) => has_bias(tensors, &module),
                Evidence::Sharded { tensors, .. } => {
                    output_layer(tensors).is_some_and(|module| has_bias(tensors, module))
                }
                // Joining ranks passes over a rule whose tensors are not there.
                Evidence::Ranks { .. } => true,
            };
            return Ok(Head::Scores { labels, bias: bias || is_stored });
        }
        if let Some(head) = Head::of_module(hf, &module).filter(|_| class != Class::Generative) {
            return Ok(head);
        }
        let has_vocabulary_head = match evidence {
            Evidence::Sharded { tensors, .. } if hf.is_empty() => output_layer(tensors).is_some(),
            _ => language_model.vocabulary_heads().iter().any(|name| hf.contains_key(name)),
        };
        // Embedding models are published bare, under the class of the language model that they came from.
        let may_lack_it = class == Class::Backbone || (setting.bare && class != Class::Custom);
        Ok(if may_lack_it && !has_vocabulary_head { Head::Absent } else { Head::Vocabulary })
    }

    /// The tensors of a head that `layout` does not know. They lie outside every module that it has.
    pub(super) fn own_head(
        &self,
        config: &Config,
        layout: &Layout,
        hf: &Tensors,
    ) -> Result<BTreeSet<String>> {
        let is_custom = match self.class(config)? {
            Class::Generative => false,
            Class::Sequence | Class::Token => config.json().contains_key("auto_map"),
            Class::Custom | Class::Backbone | Class::Unknown => class_name(config).is_some(),
        };
        let (module, usual) = (self.classifier_module(config)?, self.texts("own_heads", config)?);
        let slots = layout.rules.iter().flat_map(|rule| &rule.hf).flat_map(|form| &form.slots);
        let copies = layout.aliases_on(Side::Hf).map(|alias| &alias.name);
        let known: BTreeSet<&str> =
            slots.map(|slot| &slot.pattern).chain(copies).map(|it| first_word(it)).collect();
        let is_own = |name: &&String| {
            !known.contains(first_word(name))
                && module_of(name) != module
                && (is_custom || usual.iter().any(|pattern| matches(pattern, name)))
                && layout.ignores(name).is_none()
        };
        // Where no backbone is found, these may be all the tensors.
        let has_backbone = layout.rules.iter().any(|rule| rule.is_in(Side::Hf, hf));
        Ok(hf.keys().filter(|name| has_backbone && is_own(name)).cloned().collect())
    }

    /// The config of the same model as a classifier of this `class`, which is `Sequence` or `Token`.
    pub fn as_classifier(&self, config: &Config, class: Class, head: Head) -> Result<Config> {
        let Head::Scores { labels: count, bias } = head else { return Ok(config.clone()) };
        let list = if class == Class::Token { "classes.token" } else { "classes.sequence" };
        let ending =
            self.texts(list, config)?.into_iter().next().context("the mapping lists no such class")?;
        let (model_type, stem) = (config.model_type()?, self.class_and_stem(config)?.1);
        let mut stem = if stem.is_empty() { camel_case(model_type) } else { stem.to_owned() };
        // Beside a multimodal model, the plain name is that one's.
        if class == Class::Sequence && model_type.ends_with("_text") && !stem.ends_with("Text") {
            stem += "Text";
        }
        let keeps_labels =
            config.json().contains_key("id2label") && labels(config).is_ok_and(|it| it == count);
        Ok(config.edit(|json| {
            json.insert("architectures".into(), json!([format!("{stem}{ending}")]));
            if !keeps_labels {
                let labels = (0..count).map(|label| (label, format!("LABEL_{label}")));
                let names = labels.clone().map(|(label, name)| (label.to_string(), name));
                json.insert("id2label".into(), names.collect());
                json.insert("label2id".into(), labels.map(|(label, name)| (name, label)).collect());
                json.shift_remove("num_labels");
            }
            if class == Class::Token && (!bias || json.contains_key("token_classification_bias")) {
                json.insert("token_classification_bias".into(), bias.into());
            }
        }))
    }
}

fn first_word(name: &str) -> &str {
    name.split_once('.').map_or(name, |(first, _)| first)
}

fn camel_case(name: &str) -> String {
    let capitalised = |word: &str| {
        let mut letters = word.chars();
        letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect::<String>()
    };
    name.split('_').map(capitalised).collect()
}
