//! Flags from the words of a command line, and back.

use serde_json::Value;

use super::pattern;
use super::table::{self, Known, LINEAR_LAYERS, MOE_LAYERS, NO_ROPE_LAYERS, SPEC, WINDOW_LAYERS};
use crate::config::as_integer;
use crate::error::{AddContext, Result, ensure};
use crate::mapping::Flags;
use crate::settings::shown;

const PATTERNS: [&str; 4] = [MOE_LAYERS, LINEAR_LAYERS, WINDOW_LAYERS, NO_ROPE_LAYERS];
const LISTS: [&str; 3] = [SPEC, "--mrope-section", "--dsv4-compress-ratios"];

/// The flags among these words, under their usual names. As in Megatron, the last of a name counts.
pub fn read(words: &[String]) -> Result<Flags> {
    // One word holds many flags where a script quotes "$(cat flags.txt)".
    let words = words.iter().flat_map(|word| match word.trim_start().starts_with("--") {
        true => word.split_whitespace().collect(),
        false => vec![word.trim()],
    });
    let mut given: Vec<(&str, Vec<&str>)> = Vec::new();
    for word in words {
        if word.starts_with("--") {
            given.push(word.split_once('=').map_or((word, Vec::new()), |(flag, value)| (flag, vec![value])));
        } else if let Some((_, values)) = given.last_mut() {
            values.push(word);
        }
    }
    let mut flags = Flags::new();
    for (flag, values) in given {
        let usual = if flag.contains('_') { flag } else { table::usual(flag) };
        let value = value_of(usual, &values).with_context(|| [&[flag], &values[..]].concat().join(" "))?;
        if flag == "--yarn-correction-range-round-to-int" {
            flags.shift_remove("--no-yarn-correction-range-round-to-int");
        }
        flags.insert(usual.to_owned(), value);
    }
    Ok(flags)
}

fn value_of(flag: &str, words: &[&str]) -> Result<Value> {
    let Some(known) = Known::find(flag) else {
        return Ok(match words {
            [] => true.into(),
            [word] => scalar(word),
            _ => words.iter().map(|word| scalar(word)).collect(),
        });
    };
    if known.is_switch() {
        let is_off = |word: &&str| word.eq_ignore_ascii_case("false") || *word == "0";
        ensure!(!words.first().is_some_and(is_off), "this switch takes no value"; "leave it out to turn it off");
        return Ok(true.into());
    }
    ensure!(!words.is_empty(), "this flag needs a value");
    let joined = words.concat();
    Ok(match flag {
        _ if PATTERNS.contains(&flag) => pattern::parse(unquoted(&joined))?,
        _ if LISTS.contains(&flag) => words.iter().map(|word| scalar(word)).collect(),
        "--window-size" => unquoted(&joined).replace(['(', ')', ' '], "").into(),
        _ => scalar(words[0]),
    })
}

/// Quotes stay on a word that a shell has read from a file.
fn unquoted(word: &str) -> &str {
    word.trim_matches(['"', '\''])
}

fn scalar(word: &str) -> Value {
    let word = unquoted(word);
    match word.replace('_', "").parse::<f64>().ok().filter(|number| number.is_finite()).map(Value::from) {
        Some(number) => as_integer(&number).map_or(number, Value::from),
        None => word.into(),
    }
}

/// A value as it stands after its flag.
pub fn values(flag: &str, value: &Value) -> Vec<String> {
    match value {
        Value::Bool(_) | Value::Null => Vec::new(),
        Value::String(text) => vec![text.clone()],
        Value::Array(items) if PATTERNS.contains(&flag) => vec![pattern::write(items)],
        Value::Array(items) => items.iter().flat_map(|item| values(flag, item)).collect(),
        _ => vec![value.to_string()],
    }
}

/// Fails on a value that a shell would take for more than a value.
pub fn check_plain(flag: &str, value: &Value) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-+.,:/=*[]|".contains(c);
    let is_word = |word: &String| !word.is_empty() && !word.starts_with("--") && word.chars().all(is_plain);
    ensure!(
        values(flag, value).iter().all(is_word),
        "by config.json, {flag} would be {}, which is no plain word",
        shown(value)
    );
    Ok(())
}

pub fn write(flag: &str, value: &Value) -> Vec<String> {
    // By itself, a shell would take `****` for all the files in its folder.
    if let Some(stars) = value.as_str().filter(|word| word.chars().all(|letter| letter == '*')) {
        return vec![format!("{flag}={stars}")];
    }
    [vec![flag.to_owned()], values(flag, value)].concat()
}
