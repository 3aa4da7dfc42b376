//! Chat templates, wherever transformers has kept them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{Outcome, Sides, config, have_same_files, json, of_each, text};
use crate::checkpoint::Checkpoint;
use crate::error::Result;

const FILE: &str = "chat_template.jinja";
const FOLDER: &str = "additional_chat_templates/";
/// Where the processor of a multimodal model kept its own.
const PROCESSORS_FILE: &str = "chat_template.json";
const KEY: &str = "chat_template";
const DEFAULT: &str = "default";
/// How much of each template a message shows.
const EXCERPT: usize = 40;

/// Templates by their names.
type Templates = BTreeMap<String, String>;

pub fn is_file(path: &str) -> bool {
    jinja_name(path).is_some() || path == PROCESSORS_FILE
}

fn jinja_name(path: &str) -> Option<&str> {
    if path == FILE { Some(DEFAULT) } else { path.strip_prefix(FOLDER)?.strip_suffix(".jinja") }
}

pub fn is_in(side: &Checkpoint) -> bool {
    Found::read(side).is_ok_and(|found| !found.of_processor().is_empty())
}

/// The templates in each place that may hold some.
struct Found {
    files: Templates,
    config: Templates,
    processor: Templates,
}

impl Found {
    fn read(side: &Checkpoint) -> Result<Self> {
        let mut files = Templates::new();
        for path in side.side_files.keys() {
            if let Some(name) = jinja_name(path) {
                files.insert(name.into(), as_jinja_reads(&text(side, path)?.unwrap_or_default()));
            }
        }
        let within = |path| json(side, path).map(|file| named(&file[KEY]));
        Ok(Self { files, config: within(config::FILE)?, processor: within(PROCESSORS_FILE)? })
    }

    /// Files of templates override the config.
    fn of_tokenizer(&self) -> &Templates {
        if self.files.is_empty() { &self.config } else { &self.files }
    }

    fn of_processor(&self) -> &Templates {
        if self.files.is_empty() && !self.processor.is_empty() {
            &self.processor
        } else {
            self.of_tokenizer()
        }
    }
}

/// A config has one template, or several with their names.
fn named(value: &Value) -> Templates {
    let entry = |name: &str, template: &Value| Some((name.to_owned(), as_jinja_reads(template.as_str()?)));
    match value {
        Value::Array(all) => {
            all.iter().filter_map(|one| entry(one["name"].as_str()?, &one["template"])).collect()
        }
        Value::Object(all) => all.iter().filter_map(|(name, template)| entry(name, template)).collect(),
        one => entry(DEFAULT, one).into_iter().collect(),
    }
}

/// Jinja reads every line ending as `\n`, and drops the last.
fn as_jinja_reads(template: &str) -> String {
    let template = template.replace("\r\n", "\n").replace('\r', "\n");
    template.strip_suffix('\n').unwrap_or(&template).to_owned()
}

pub fn compare(sides: Sides) -> Result<Option<Outcome>> {
    if have_same_files(sides, |path| is_file(path) || path == config::FILE)? {
        return Ok(is_in(sides[0]).then(Outcome::default));
    }
    let [ours, theirs] = of_each(sides, Found::read)?;
    if ours.of_processor().is_empty() && theirs.of_processor().is_empty() {
        return Ok(None);
    }
    let mut outcome = Outcome {
        differences: differences(ours.of_tokenizer(), theirs.of_tokenizer()),
        ..Outcome::default()
    };
    if outcome.differences.is_empty() {
        let lines = differences(ours.of_processor(), theirs.of_processor());
        outcome.differences.extend(lines.iter().map(|line| format!("for the processor, {line}")));
    }
    if !ours.config.is_empty() && !theirs.config.is_empty() && ours.config != theirs.config {
        outcome.notes.push(format!("the templates in {} differ, but {FILE} overrides that", config::FILE));
    }
    Ok(Some(outcome))
}

fn differences(ours: &Templates, theirs: &Templates) -> Vec<String> {
    let names: BTreeSet<&String> = ours.keys().chain(theirs.keys()).collect();
    let describe = |name: &String| match (ours.get(name), theirs.get(name)) {
        (Some(a), Some(b)) if a == b => None,
        (Some(a), Some(b)) => {
            let common = a.chars().zip(b.chars()).take_while(|(a, b)| a == b).count();
            let [a, b] =
                [a, b].map(|template| String::from_iter(template.chars().skip(common).take(EXCERPT)));
            Some(format!("after {common} characters, {name:?} goes on with {a:?} in A, {b:?} in B"))
        }
        (Some(_), None) => Some(format!("{name:?} is missing from B")),
        (None, _) => Some(format!("{name:?} is missing from A")),
    };
    names.into_iter().filter_map(describe).collect()
}
