//! An opened model, and the views of it that commands share.

use std::collections::BTreeMap;

use super::glu_rows::Interleaved;
use super::origin::Origin;
use crate::checkpoint::Checkpoint;
use crate::config::Object;
use crate::error::{Error, Result};
use crate::format::{Format, Saved};
use crate::mapping::{Class, Evidence, Family, FormChoice, Head, Kind, Layout, Section, Setting, Side};
use crate::megatron::saved;
use crate::megatron::stated::Disagreement;
use crate::quant::Quantization;
use crate::tensor::Tensor;

#[derive(Clone, Debug)]
pub struct Model {
    pub format: Format,
    /// Hugging Face names and plain floats, in the dtypes that are stored, with the family's
    /// defaults behind the config. A section, such as MTP or a tower, may be absent.
    pub checkpoint: Checkpoint,
    /// As the files hold it: a trainer's keys, or codes and scales.
    pub stored: Saved,
    pub quantization: Option<Quantization>,
    /// Where loaders would misread its quantized weights, since the config says otherwise of them.
    pub quantization_faults: Vec<String>,
    /// Why there is no mapping, if there is none. Some commands do without.
    pub mapped: Result<Mapped>,
    /// Present for a trainer's checkpoint.
    pub origin: Option<Origin>,
    /// Between the saved `args` and the config. Only a lenient open leaves any.
    pub disagreements: Vec<Disagreement>,
    /// What its user must hear of, whatever the command: settings that zoo does not know, for one.
    pub warnings: Vec<String>,
    /// How it was read: that interleaved rows were put in order, for example.
    pub notes: Vec<String>,
    /// How the files order gate and up rows. `stored` has them in the usual order.
    pub interleaved: Interleaved,
}

/// A model's family, and the layout that its tensors fit.
#[derive(Clone, Debug)]
pub struct Mapped {
    pub family: Family,
    pub setting: Setting,
    pub layout: Layout,
}

impl Mapped {
    pub fn of_hf(family: Family, checkpoint: &Checkpoint) -> Result<Self> {
        let evidence = Evidence::Hf(&checkpoint.tensors);
        let (setting, layout) = family.detect(&checkpoint.config, &Setting::default(), evidence)?;
        Ok(Self { family, setting, layout })
    }
}

/// A tensor of [`Model::weights`].
#[derive(Clone, Debug)]
pub struct Weight {
    pub tensor: Tensor,
    /// Absent if no rule knows it.
    pub kind: Option<Kind>,
    /// The tensor that it should repeat, as a tied head does the embedding.
    pub copy_of: Option<String>,
}

impl Model {
    pub fn mapped(&self) -> Result<&Mapped> {
        self.mapped.as_ref().map_err(Error::clone)
    }

    /// What it ends in. Without a mapping, it is taken for a language model.
    pub fn head(&self) -> Head {
        self.mapped.as_ref().map_or(Head::Vocabulary, |mapped| mapped.layout.head)
    }

    /// Whether it has a head that its mapping does not know.
    pub fn has_own_head(&self) -> bool {
        self.mapped.as_ref().is_ok_and(|mapped| !mapped.layout.own_head.is_empty())
    }

    /// A note if it has a bias that transformers' class has no place for.
    pub fn note_on_bias(&self) -> Option<String> {
        let Ok(Mapped { family, layout, .. }) = &self.mapped else { return None };
        let config = &self.checkpoint.config;
        let has_bias = matches!(layout.head, Head::Scores { bias: true, .. });
        let is_lost = has_bias && family.class(config).ok()? == Class::Sequence;
        let module = family.classifier_module(config).ok().filter(|_| is_lost)?;
        Some(format!(
            "transformers passes over {module}.bias in a sequence classifier, and zoo applies it; a token \
             classifier has one"
        ))
    }

    /// Finds the layout again, after tensors were added or taken away, or the config was changed.
    pub fn remap(&mut self) {
        if let Ok(Mapped { family, .. }) = &self.mapped {
            self.mapped = Mapped::of_hf(family.clone(), &self.checkpoint);
        }
    }

    /// Checks the tensors' names and shapes against the mapping, and lists those that it leaves out.
    pub fn check(&self) -> Result<Vec<String>> {
        self.mapped()?.layout.check(Side::Hf, &self.checkpoint.tensors)
    }

    pub fn has(&self, section: Section) -> bool {
        let holds = |mapped: &Mapped| {
            mapped.layout.sections_in(Side::Hf, &self.checkpoint.tensors).contains(&section)
        };
        self.mapped.as_ref().is_ok_and(holds)
    }

    /// The Megatron `args` that the config and the mapping's flags give.
    pub fn expected_args(&self) -> Result<Object> {
        self.args_under(&self.mapped()?.setting)
    }

    /// The same for another trainer, or other choices than the model's own.
    pub fn args_under(&self, setting: &Setting) -> Result<Object> {
        let flags = self.mapped()?.family.flags(&self.checkpoint.config, setting)?;
        Ok(saved::from_flags(&flags, &setting.parallelism))
    }

    /// The one view that is the same for the same model in any format: the family's usual names,
    /// experts one by one, and nothing that the mapping leaves out.
    pub fn weights(&self) -> Result<BTreeMap<String, Weight>> {
        let Checkpoint { tensors, config, .. } = &self.checkpoint;
        let (tensors, usual) = match &self.mapped {
            Ok(Mapped { family, setting, layout }) => {
                let usual = Setting { variants: BTreeMap::new(), bare: false, ..setting.clone() };
                let usual = family.expand(config, &usual)?;
                let mut tensors = layout.restate(tensors, &usual, FormChoice::Split)?;
                tensors.take_if(|name| layout.ignores(name).is_some());
                (tensors, usual)
            }
            Err(_) => (tensors.clone(), Layout::default()),
        };
        let kinds = usual.kinds();
        let weight = |(name, tensor): (String, Tensor)| {
            let alias = usual.aliases_on(Side::Hf).find(|alias| alias.name == name);
            let (kind, copy_of) = (kinds.get(&name).copied(), alias.map(|alias| alias.of.clone()));
            (name, Weight { tensor, kind, copy_of })
        };
        Ok(tensors.into_iter().map(weight).collect())
    }
}
