//! Checks a Megatron checkpoint against the model that Megatron would build from its arguments.
//!
//! A mapping states keys, cuts and flags, and may be wrong in any of them. So these checks go by the
//! Megatron pass, which knows them on its own. They read no weights.

use super::report::{Report, Setting};
use crate::compare::settings::compare_computed;
use crate::error::{Error, Result};
use crate::format::Format;
use crate::forward::{self, is_megatron};
use crate::mapping::{self, Framework};
use crate::model::megatron::{Run, RunArguments, has_stacks};
use crate::model::{Network, hf};
use crate::open::Model;

const KEYS: &str = "the trainer's keys";

impl Report {
    /// With the checkpoint's own arguments.
    pub(super) fn check_run(&mut self, side: &'static str, model: &Model) -> Result<()> {
        if !is_megatron(model) {
            return Ok(());
        }
        let flags = model.expected_args()?;
        let source = forward::source_of(model, &flags);
        let Some([ours, theirs]) =
            self.build(side, model, source, "Megatron cannot load it with its arguments")
        else {
            return Ok(());
        };
        // A window or a top-k may be too wide to show on the tokens of a pass.
        if model.disagreements.is_empty() {
            let between = Some(["the config".into(), format!("{side}'s Megatron arguments")]);
            for difference in compare_computed(&ours.settings(), &theirs.settings()) {
                let setting = Setting { between: between.clone(), ..difference };
                self.settings.get_or_insert_default().push(setting);
            }
        }
        if let Some(why) = other_layer_keys(model, source)?.filter(|_| source.usual_names) {
            let why =
                format!("{side}'s saved args {why}; `zoo args` on the checkpoint gives flags that load it");
            self.unproved(KEYS, why);
        }
        Ok(())
    }

    /// With the flags that the mapping gives a trainer.
    pub(super) fn check_trainer(
        &mut self,
        side: &'static str,
        model: &Model,
        setting: &mapping::Setting,
    ) -> Result<()> {
        let flags = model.args_under(setting)?;
        let source = RunArguments {
            saved: None,
            saved_all: false,
            usual_names: true,
            ..forward::source_of(model, &flags)
        };
        let failure = format!("{} cannot load it with its usual flags", setting.framework);
        if self.build(side, model, source, &failure).is_none() {
            return Ok(());
        }
        let foreign_spec =
            Run::new(source).listed_spec()?.filter(|_| setting.framework.parent() == Framework::Megatron);
        let fault = match foreign_spec {
            Some(spec) => Some(format!("name the spec `{spec}`, which is another trainer's")),
            None => other_layer_keys(model, source)?,
        };
        if let Some(fault) = fault {
            self.damage(side, &Error::damaged(format!("{failure}: they {fault}")));
        }
        Ok(())
    }

    /// The Hugging Face network and Megatron's, or none if the report now says why not.
    fn build(
        &mut self,
        side: &'static str,
        model: &Model,
        source: RunArguments,
        failure: &str,
    ) -> Option<[Network; 2]> {
        let error = match (forward::hf_network(model), forward::megatron_network(model, source)) {
            (Ok(ours), Ok(theirs)) => return Some([ours, theirs]),
            // A family of the user's may have blocks that neither pass knows, and is not damaged by that.
            (Err(error), _) if !error.is_damage() || !hf::knows(source.config) => error,
            (_, Err(error)) if error.is_damage() => {
                let way_out = "if a mapping of your own wrote it, correct its keys, `@tp` marks and flags";
                self.damage(side, &error.context(failure).hint(way_out));
                return None;
            }
            (Err(error), _) | (_, Err(error)) => error,
        };
        self.unproved(KEYS, format!("{side}'s keys were held only against the mapping: {error}"));
        None
    }
}

/// What the arguments ask for, if that is not how the checkpoint has its layers.
fn other_layer_keys(model: &Model, source: RunArguments) -> Result<Option<String>> {
    let stacks = Run::new(source).stacks_layers()?.filter(|_| model.format == Format::TorchDist);
    Ok(stacks.filter(|stacks| *stacks != has_stacks(&model.stored.tensors)).map(|stacks| match stacks {
        true => "ask for stacked layers, and it has keys for each layer".into(),
        false => "ask for keys for each layer, and it has stacked layers".into(),
    }))
}
