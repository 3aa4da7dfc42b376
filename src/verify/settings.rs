//! What a verification makes of the settings of two models.

use serde_json::Value;

use super::SIDES;
use super::report::Report;
use crate::compare::settings::{self, Setting};
use crate::error::some_of;
use crate::open::Model;

impl Report {
    pub(super) fn compare_settings(&mut self, models: &[Model; 2]) {
        let known = self.settings.take().unwrap_or_default();
        let found = settings::compare(models.each_ref(), known, self.problems.is_empty());
        if !found.harmless.is_empty() {
            let agree = found.differences.is_empty();
            let how = if agree { "differ, with no effect on zoo's passes," } else { "also differ" };
            self.note(format!("the configs {how} in {}", some_of(found.harmless)));
        }
        if !found.doubtful.is_empty() {
            let keys = some_of(found.doubtful);
            let why = format!("only one config states {keys}; the other was taken to mean the same");
            self.unproved("some settings", why);
        }
        self.settings = Some(found.differences);
    }

    /// Both sides may store a bias, and only one config ask for it. `unknown` is what each has no use for.
    pub(super) fn compare_uses(&mut self, models: &[Model; 2], unknown: &[Vec<String>]) {
        for (ours, theirs) in [(0, 1), (1, 0)] {
            let is_used = |name: &&String| models[theirs].checkpoint.tensors.contains_key(*name);
            if let Some(name) = unknown[ours].iter().find(is_used).filter(|_| models[theirs].mapped.is_ok()) {
                let used = |side: usize| Value::Bool(side == theirs);
                let setting = Setting::of_configs(&format!("the use of {name}"), used(0), used(1));
                self.settings.get_or_insert_default().push(setting);
            }
        }
    }

    /// No pass quantizes activations, so their settings are checked only if both sides are quantized alike.
    pub(super) fn compare_activations(&mut self, models: &[Model; 2]) {
        let sides = models.each_ref().map(|model| model.quantization.as_ref());
        if let [Some(ours), Some(theirs)] = sides
            && ours.has_weights_like(theirs)
        {
            let [a, b] = [ours, theirs].map(|side| Value::from_iter(side.activations()));
            if a != b {
                let setting = Setting::of_configs("quantization_config (activations)", a, b);
                self.settings.get_or_insert_default().push(setting);
            }
            return;
        }
        for (side, quantization) in SIDES.into_iter().zip(sides) {
            if let Some(name) =
                quantization.and_then(|all| all.extras.keys().find(|name| name.ends_with("scale")))
            {
                let why = format!("{side} has calibrated scales, such as {name}, which no pass applies");
                self.unproved("the scales of activations", why);
            }
        }
    }
}
