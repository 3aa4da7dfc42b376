//! What a family's mapping says of a config: its defaults, its flags and its layout.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde_json::Value as Json;

use super::definitions::Definitions;
use super::eval::Evaluator;
use super::expand::expand;
use super::layout::Layout;
use super::setting::Setting;
use super::syntax::DefinitionKind;
use crate::config::{Config, Object};
use crate::error::Result;
use crate::settings;

/// Megatron's flags by their names, dashes and all, in the mapping's order. A switch is `true`.
pub type Flags = Object;

/// A family's [`Definitions`], shared, and evaluated against configs.
#[derive(Clone)]
pub struct Family(pub(super) Arc<Definitions>);

impl Deref for Family {
    type Target = Definitions;

    fn deref(&self) -> &Definitions {
        &self.0
    }
}

impl Family {
    /// The config with the family's defaults behind it. The other methods expect such a one.
    pub fn complete(&self, config: &Config) -> Result<Config> {
        settings::config::check_types(config, &self.reads())?;
        let (setting, mut defaults, mut config) = (Setting::default(), Object::new(), config.clone());
        for (key, expr) in self.assignments(DefinitionKind::Default) {
            // A default that cannot be computed is missed only if something asks for it.
            let Ok(value) = Evaluator::new(self, &config, &setting).eval(expr, &mut Vec::new()) else {
                continue;
            };
            if let Some((outer, inner)) = key.split_once('.') {
                if let Json::Object(object) = defaults.entry(outer).or_insert(Object::new().into()) {
                    object.insert(inner.to_owned(), value.to_json());
                }
            } else {
                defaults.insert(key.to_owned(), value.to_json());
            }
            // A later default may read an earlier one.
            config = config.with_defaults(defaults.clone());
        }
        Ok(config)
    }

    /// Names the settings of a config that this family does not know.
    pub fn warnings(&self, config: &Config) -> Result<Vec<String>> {
        let mut reads = self.reads();
        reads.built_in.extend(self.mtp_key(config)?);
        Ok(settings::config::warnings(config, &reads))
    }

    pub fn flags(&self, config: &Config, setting: &Setting) -> Result<Flags> {
        let (mut evaluator, mut flags) = (Evaluator::new(self, config, setting), Flags::new());
        for (flag, expr) in self.assignments(DefinitionKind::Flag) {
            let value = evaluator.eval(expr, &mut Vec::new())?.to_json();
            if !matches!(value, Json::Null | Json::Bool(false)) {
                flags.insert(flag.to_owned(), value);
            }
        }
        self.head(config, setting)?.settle_tying(&mut flags);
        Ok(flags)
    }

    /// Gives a layout the names in memory that zoo writes where no trainer is named.
    pub fn name_for_any_trainer(&self, layout: &mut Layout) {
        layout.memory = self.memory.without_built_in_exceptions().of(layout.framework).into();
    }

    pub fn expand(&self, config: &Config, setting: &Setting) -> Result<Layout> {
        self.check_framework(setting.framework)?;
        expand(Evaluator::new(self, config, setting), self.head(config, setting)?)
    }
}

impl fmt::Debug for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
