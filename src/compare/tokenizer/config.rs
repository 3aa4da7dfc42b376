//! `tokenizer_config.json` and its older companions: special tokens, added tokens and options.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{Outcome, json};
use crate::checkpoint::Checkpoint;
use crate::config::Object;
use crate::error::{Result, some_of};
use crate::settings::{same, shown};

pub const FILE: &str = "tokenizer_config.json";
const SPECIAL_FILE: &str = "special_tokens_map.json";
const ADDED_FILE: &str = "added_tokens.json";
pub const FILES: [&str; 3] = [FILE, SPECIAL_FILE, ADDED_FILE];

const ADDED: &str = "added_tokens_decoder";
const CLASS: &str = "tokenizer_class";
/// The keys that list further special tokens, or name them.
const EXTRA: [&str; 3] =
    ["additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"];
/// Options that change the ids of a text, or the text of ids.
const DECISIVE: [&str; 7] = [
    "add_bos_token",
    "add_eos_token",
    "add_prefix_space",
    "legacy",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
    "do_lower_case",
];
/// Of those, the ones that are off in every class unless they are stated, and the ones that some have on.
const OFF_BY_DEFAULT: [&str; 1] = ["split_special_tokens"];
const MAY_BE_ON: [&str; 3] = ["add_bos_token", "add_prefix_space", "legacy"];
/// Options that only say how batches are padded and cut, or where the files came from.
const HARMLESS: &str = "backend is_local local_files_only name_or_path tokenizer_file special_tokens_map_file \
    model_max_length max_length max_len stride padding_side truncation_side truncation_strategy \
    pad_to_multiple_of pad_token_type_id model_input_names processor_class errors vocab_size chat_template";

/// How an added token is matched in a text. What a file does not say is `None`.
#[derive(Clone)]
pub struct AddedToken {
    pub id: u64,
    pub special: Option<bool>,
    switches: [Option<bool>; 4],
}

impl AddedToken {
    const SWITCHES: [&str; 4] = ["single_word", "lstrip", "rstrip", "normalized"];

    /// A token's text, and the token.
    pub fn of(id: u64, fields: &Value) -> Option<(String, Self)> {
        let (special, switches) =
            (fields["special"].as_bool(), Self::SWITCHES.map(|key| fields[key].as_bool()));
        Some((content(fields)?, Self { id, special, switches }))
    }

    /// The first field in which the two differ.
    fn difference(&self, other: &Self) -> Option<&'static str> {
        let switches = Self::SWITCHES.into_iter().zip(self.switches.into_iter().zip(other.switches));
        let mut flags = switches.chain([("special", (self.special, other.special))]);
        let flag =
            flags.find(|(_, (ours, theirs))| ours.zip(*theirs).is_some_and(|(ours, theirs)| ours != theirs));
        if self.id != other.id { Some("id") } else { flag.map(|(key, _)| key) }
    }
}

/// A token is written as its text, or as an object that holds it.
fn content(token: &Value) -> Option<String> {
    token.as_str().or(token["content"].as_str()).map(String::from)
}

/// How the added tokens that both sides have differ.
pub fn compare_added(
    ours: &BTreeMap<String, AddedToken>,
    theirs: &BTreeMap<String, AddedToken>,
) -> Option<String> {
    let describe = |(content, token): (&String, &AddedToken)| {
        Some(format!("{content:?} in {}", token.difference(theirs.get(content)?)?))
    };
    let differing: Vec<String> = ours.iter().filter_map(describe).collect();
    (!differing.is_empty()).then(|| format!("added tokens differ: {}", some_of(differing)))
}

/// The special tokens that one file names.
#[derive(Default)]
struct Special {
    /// By keys such as `eos_token`. `None` where the file says that there is none.
    roles: BTreeMap<String, Option<String>>,
    extra: Vec<String>,
}

impl Special {
    /// Takes them out of a file's `keys`.
    fn take(&mut self, keys: &mut Object) {
        for key in EXTRA {
            match keys.remove(key) {
                Some(Value::Array(tokens)) => self.extra.extend(tokens.iter().filter_map(content)),
                Some(Value::Object(named)) => keys.extend(named),
                _ => {}
            }
        }
        keys.retain(|key, value| {
            let is_role = key.ends_with("_token") && !value.is_boolean() && !key.starts_with("add_");
            if is_role {
                self.roles.insert(key.clone(), content(value));
            }
            !is_role
        });
    }
}

#[derive(Default)]
pub struct TokenizerConfig {
    /// As transformers loads them.
    special: Special,
    /// As `special_tokens_map.json` has them, which older programs read.
    in_map: Special,
    pub added: BTreeMap<String, AddedToken>,
    options: Object,
}

impl TokenizerConfig {
    pub fn read(side: &Checkpoint) -> Result<Self> {
        let object = |path| json(side, path).map(|file| file.as_object().cloned().unwrap_or_default());
        let mut config = Self { options: object(FILE)?, ..Self::default() };
        let mut map = object(SPECIAL_FILE)?;
        config.special.take(&mut config.options);
        config.in_map.take(&mut map.clone());
        if let Some(Value::Object(added)) = config.options.remove(ADDED) {
            config
                .added
                .extend(added.iter().filter_map(|(id, token)| AddedToken::of(id.parse().ok()?, token)));
        } else {
            // Only a config without that key sends transformers to the older files.
            config.special.take(&mut map);
            let added = object(ADDED_FILE)?.into_iter();
            config.added.extend(added.filter_map(|(token, id)| AddedToken::of(id.as_u64()?, &token.into())));
        }
        Ok(config)
    }

    pub fn special_tokens(&self) -> impl Iterator<Item = &String> {
        self.special.roles.values().flatten().chain(&self.special.extra)
    }

    /// The class that builds the tokenizer, unless it is one that only loads `tokenizer.json`.
    pub fn class(&self) -> Option<&str> {
        let class = self.options.get(CLASS)?.as_str()?.trim_end_matches("Fast");
        Some(class).filter(|class| !["PreTrainedTokenizer", "TokenizersBackend"].contains(class))
    }

    pub fn option(&self, key: &str) -> Option<&Value> {
        self.options.get(key).filter(|value| !value.is_null())
    }
}

/// Whether just one side was saved by transformers 5, which writes out its class's rules and defaults.
pub fn is_saved_anew(configs: &[TokenizerConfig; 2]) -> bool {
    configs[0].option("backend").is_some() != configs[1].option("backend").is_some()
}

pub fn compare(configs: &[TokenizerConfig; 2], outcome: &mut Outcome) {
    let [ours, theirs] = configs;
    // Where the ids differ, these would only say so again.
    if outcome.differences.is_empty() {
        outcome.differences.extend(compare_added(&ours.added, &theirs.added));
    }
    let known = outcome.differences.len();
    outcome.differences.extend(compare_roles(&ours.special, &theirs.special));
    if outcome.differences.len() == known {
        let lines = compare_roles(&ours.in_map, &theirs.in_map);
        outcome.differences.extend(lines.map(|line| format!("{SPECIAL_FILE}: {line}")));
    }

    compare_options(configs, outcome);
}

fn compare_options(configs: &[TokenizerConfig; 2], outcome: &mut Outcome) {
    let [ours, theirs] = configs;
    // What only one side states may be the default of the other's class.
    let mut one_sided = Vec::new();
    for (one, other) in [(ours, theirs), (theirs, ours)] {
        let is_alone = |(key, token): &(&String, &Option<String>)| {
            token.is_some() && !other.special.roles.contains_key(*key)
        };
        one_sided.extend(one.special.roles.iter().filter(is_alone).map(|(key, _)| key.as_str()));
    }
    let mut doubtful = Vec::new();
    let keys: BTreeSet<&str> = ours.options.keys().chain(theirs.options.keys()).map(String::as_str).collect();
    for key in keys.into_iter().filter(|key| !HARMLESS.split_whitespace().any(|harmless| harmless == *key)) {
        let default = OFF_BY_DEFAULT.contains(&key).then_some(&Value::Bool(false));
        match (ours.option(key).or(default), theirs.option(key).or(default)) {
            _ if key == CLASS => one_sided.extend((ours.class() != theirs.class()).then_some(key)),
            (Some(a), Some(b)) if same(a, b) => {}
            (Some(a), Some(b)) if DECISIVE.contains(&key) => {
                outcome.differences.push(format!("{key} is {} in A, {} in B", shown(a), shown(b)));
            }
            (Some(_), Some(_)) => doubtful.push(key),
            (Some(one), None) | (None, Some(one)) if *one != false || MAY_BE_ON.contains(&key) => {
                one_sided.push(key)
            }
            _ => {}
        }
    }
    if !is_saved_anew(configs) {
        doubtful.append(&mut one_sided);
    }
    if !one_sided.is_empty() {
        let keys = some_of(one_sided);
        outcome
            .notes
            .push(format!("transformers 5 saved one tokenizer again, and the configs now differ in {keys}"));
    }
    if !doubtful.is_empty() {
        outcome.doubts.push(format!("the tokenizers' configs differ in {}", some_of(doubtful)));
    }
}

/// The roles that both state, with different tokens.
fn compare_roles<'a>(ours: &'a Special, theirs: &'a Special) -> impl Iterator<Item = String> + 'a {
    ours.roles.iter().filter_map(|(key, our_token)| {
        let their_token = theirs.roles.get(key).filter(|token| *token != our_token)?;
        let [a, b] = [our_token, their_token].map(|token| shown(&token.clone().into()));
        Some(format!("{key} is {a} in A, {b} in B"))
    })
}
