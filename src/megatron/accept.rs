//! The settings in which the user means a run to differ from the config.

use super::table::{Known, field};
use crate::option::ACCEPT;

/// Names of settings, as flags or as fields.
#[derive(Clone, Debug, Default)]
pub struct Accepted(pub Vec<String>);

impl Accepted {
    pub fn has(&self, flag: &str) -> bool {
        self.0.iter().any(|name| setting_name(name) == setting_name(flag))
    }
}

/// What messages call a setting, whichever way it is spelled.
pub fn setting_name(flag: &str) -> String {
    let usual = Known::find(flag).map_or_else(|| field(flag), |known| known.field.into());
    usual.trim_start_matches("zoo_").into()
}

/// The option that accepts these settings.
pub fn option_for<'a>(flags: impl IntoIterator<Item = &'a str>) -> String {
    format!("{ACCEPT} {}", flags.into_iter().map(setting_name).collect::<Vec<_>>().join(","))
}
