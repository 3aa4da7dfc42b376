//! `zoo models`: what the mappings say of each family.

use serde::Serialize;
use serde_json::{Value, json};

use crate::config::Config;
use crate::error::Result;
use crate::mapping::{Family, Framework, Library, Setting};

/// A `model_type` that has a mapping.
#[derive(Serialize)]
pub struct Entry {
    pub model_type: String,
    /// The first model type of its mapping.
    pub family: String,
    pub trainers: Vec<Framework>,
    pub paddle: bool,
    /// Whether its MTP layers have a place in Megatron.
    pub mtp: bool,
    pub vision: bool,
    /// The outside references that the mapping names.
    pub checked_against: Vec<String>,
}

/// By model type. A user's mapping hides the built-in one.
pub fn list(library: &Library) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for family in [library.families()?, library.diffusion_families()?].concat() {
        for model_type in family.model_types() {
            entries.push(entry(&family, model_type)?);
        }
    }
    entries.sort_by(|a, b| a.model_type.cmp(&b.model_type));
    entries.dedup_by(|later, first| later.model_type == first.model_type);
    Ok(entries)
}

fn entry(family: &Family, model_type: &str) -> Result<Entry> {
    let config = Config::parse(json!({ "model_type": model_type }).to_string().as_bytes())?;
    // What a user's mapping computes from a real config is not known here.
    let constant = |name| family.constant(name, &config, &Setting::default()).unwrap_or_default();
    let checked_against = match constant("checked_against") {
        Value::Array(references) => references,
        reference => vec![reference],
    };
    Ok(Entry {
        model_type: model_type.to_owned(),
        family: family.name().to_owned(),
        trainers: family.all_trainers(),
        paddle: family.frameworks().contains(&Framework::Paddle),
        mtp: constant("has_mtp").as_bool().unwrap_or(constant("mtp_key").is_string()),
        vision: family.has_vision(&config).unwrap_or(false),
        checked_against: checked_against.iter().filter_map(Value::as_str).map(str::to_owned).collect(),
    })
}
