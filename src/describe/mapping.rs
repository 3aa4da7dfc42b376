//! `zoo mapping check`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use crate::config::Config;
use crate::error::Result;
use crate::mapping::{Framework, Setting};
use crate::open::mappings::{load, name_of};

#[derive(Serialize)]
pub struct Checked {
    pub model_types: Vec<String>,
    #[serde(rename = "targets")]
    pub frameworks: Vec<Framework>,
    /// How many rules each framework expands to, where there was a config to expand with.
    pub rules: Option<BTreeMap<Framework, usize>>,
}

/// Checks a file's syntax, names and algebra, and with a config, all that it expands to.
pub fn check(path: &Path, config: Option<&Config>) -> Result<Checked> {
    let family = load(&[path.to_owned()])?.0.load(&name_of(path))?;
    let expand = |config: &Config| {
        let config = family.complete(config)?;
        let (mtp_layers, vision) = (family.announced_mtp_layers(&config)?, family.is_multimodal(&config)?);
        let count = |&framework: &Framework| -> Result<(Framework, usize)> {
            let setting = Setting { framework, mtp_layers, vision, ..Setting::default() };
            let layout = family.expand(&config, &setting)?;
            family.flags(&config, &setting)?;
            layout.stored()?;
            Ok((framework, layout.rules.len()))
        };
        family.frameworks().iter().map(count).collect()
    };
    Ok(Checked {
        model_types: family.model_types().map(str::to_owned).collect(),
        frameworks: family.frameworks().to_vec(),
        rules: config.map(expand).transpose()?,
    })
}
