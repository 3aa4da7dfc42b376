//! What ends a reply: `eos_token_id` in the two configs, and `stop_strings`.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Outcome, Sides, json, of_each};
use crate::checkpoint::Checkpoint;
use crate::config::as_integer;
use crate::error::{Result, some_of};
use crate::settings::same;

pub const FILE: &str = "generation_config.json";
const IDS: &str = "eos_token_id";
const STRINGS: &str = "stop_strings";
/// Keys of the file that say only how it was saved.
const STAMPS: [&str; 3] = ["transformers_version", "_from_model_config", "_commit_hash"];

/// Ids and strings, as JSON writes them. Their order means nothing.
type Set = BTreeSet<String>;

struct Stops {
    /// The file, or null.
    generation: Value,
    /// transformers' `generate` reads `config.json` only if there is no such file.
    of_generate: Set,
    /// Serving engines stop at the tokens of both.
    of_both: Set,
}

impl Stops {
    fn read(side: &Checkpoint) -> Result<Self> {
        let generation = json(side, FILE)?;
        let mut in_config = set(side.config.get(IDS).unwrap_or(&Value::Null));
        // A multimodal model may state others beside its text model's.
        in_config.extend(side.config.json().get(IDS).map(set).unwrap_or_default());
        let in_file = &set(&generation[IDS]) | &set(&generation[STRINGS]);
        let of_both = &in_config | &in_file;
        Ok(Self { of_generate: if generation.is_null() { in_config } else { in_file }, of_both, generation })
    }
}

fn set(value: &Value) -> Set {
    match value {
        Value::Null => Set::new(),
        Value::Array(items) => items.iter().flat_map(set).collect(),
        one => [as_integer(one).map_or_else(|| one.to_string(), |id| id.to_string())].into(),
    }
}

pub fn compare(sides: Sides) -> Result<Option<Outcome>> {
    let [ours, theirs] = of_each(sides, Stops::read)?;
    let mut outcome = Outcome::default();
    let describe = |a: &Set, b: &Set| {
        let [a, b] = [a, b].map(|set| Vec::from_iter(set.iter().map(String::as_str)).join(", "));
        format!("[{a}] in A, [{b}] in B")
    };
    let is_silent = |side: &Stops| side.generation.is_null() && side.of_both.is_empty();
    if ours.of_both.is_empty() && theirs.of_both.is_empty() {
        return Ok(None);
    } else if is_silent(&ours) || is_silent(&theirs) {
        outcome
            .doubts
            .push("only one side states its stop tokens, and the other has its family's default".into());
    } else if ours.of_generate != theirs.of_generate {
        outcome.differences.push(format!("{IDS} is {}", describe(&ours.of_generate, &theirs.of_generate)));
    } else if ours.of_both != theirs.of_both {
        let both = describe(&ours.of_both, &theirs.of_both);
        outcome.differences.push(format!("with those of config.json, {IDS} is {both}"));
    }

    let files = [&ours.generation, &theirs.generation];
    let keys: BTreeSet<&String> =
        files.iter().filter_map(|file| file.as_object()).flat_map(|file| file.keys()).collect();
    let differs = |key: &&String| {
        ![IDS, STRINGS].contains(&key.as_str())
            && !STAMPS.contains(&key.as_str())
            && !same(&files[0][key], &files[1][key])
    };
    let others: Vec<&String> = keys.into_iter().filter(differs).collect();
    if !others.is_empty() {
        outcome.notes.push(format!("the defaults for generating differ in {}", some_of(others)));
    }
    Ok(Some(outcome))
}
