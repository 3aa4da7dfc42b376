//! The settings in which the user means a run to differ from the config.

use super::table::{Known, field, flag, is_megatrons};
use crate::error::{Result, ensure, some_of};
use crate::mapping::Flags;
use crate::option::ACCEPT;

/// Names of settings, as flags or as fields.
#[derive(Clone, Debug, Default)]
pub struct Accepted(pub Vec<String>);

impl Accepted {
    pub fn has(&self, flag: &str) -> bool {
        self.0.iter().any(|name| setting_name(name) == setting_name(flag))
    }

    /// Fails on a name that is no setting at all, such as `rotary_bsae`. A mapping may have `own_flags`.
    pub fn check(&self, own_flags: impl FnOnce() -> Flags) -> Result<()> {
        let is_known = |name: &str| {
            is_megatrons(&flag(&field(name))) || Known::find(&format!("zoo_{}", field(name))).is_some()
        };
        let mut unknown: Vec<&String> = self.0.iter().filter(|name| !is_known(name)).collect();
        if !unknown.is_empty() {
            let own: Vec<String> = own_flags().keys().map(|flag| setting_name(flag)).collect();
            unknown.retain(|name| !own.contains(&setting_name(name)));
        }
        ensure!(
            unknown.is_empty(),
            "{ACCEPT} names no setting that zoo knows: {}", some_of(unknown);
            "leave it out: where a setting differs, the error gives its name"
        );
        Ok(())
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
