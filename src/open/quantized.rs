//! An opened model's declared quantization, held against its tensors.

use std::collections::BTreeSet;

use super::Model;
use crate::checkpoint::module_of;
use crate::error::Result;
use crate::hub::Download;
use crate::mapping::{Head, Kind, Role, Section, unnumbered};
use crate::quant::{self, Declaration, Module, Modules};

const HEAD: &str = "lm_head.weight";

impl Model {
    /// zoo goes by the tensors, so a wrong declaration is a warning. A lenient caller reports it itself.
    pub(super) fn audit_quantization(&mut self, declaration: Declaration, leniently: bool) -> Result<()> {
        if let (Some(quantization), Ok(mapped)) = (&mut self.quantization, &self.mapped) {
            quantization.loaders = quant::Loaders::new(Some(&mapped.family), &self.checkpoint.config)?;
        }
        let modules = if self.quantization.is_some() { self.modules(&declaration) } else { Modules::new() };
        self.quantization_faults = quant::disagreements(&declaration, self.quantization.as_ref(), &modules)?;
        self.warnings.extend(declaration.warnings);
        if !leniently {
            self.warnings.extend(self.quantization_faults.iter().cloned());
        }
        Ok(())
    }

    /// AutoGPTQ saves a bias of zeros for each layer that has none, and loaders pass over those.
    /// Where weights may not be read, they are taken for zeros.
    pub(super) fn set_aside_zero_biases(&mut self, download: Download) -> Result<()> {
        let (Some(quantization), Ok(mapped)) = (&mut self.quantization, &self.mapped) else { return Ok(()) };
        let theirs = quantization.weights.iter().filter(|(_, weight)| weight.has_qweight());
        let biases = theirs.map(|(name, _)| format!("{}.bias", module_of(name)));
        let tensors = &mut self.checkpoint.tensors;
        let biases: Vec<String> = biases.filter(|name| tensors.contains_key(name)).collect();
        if biases.is_empty() {
            return Ok(());
        }
        let (kinds, mut count) = (mapped.layout.kinds(), 0);
        for name in biases.iter().filter(|name| !kinds.contains_key(*name)) {
            if download == Download::Headers || tensors[name].to_f32()?.iter().all(|value| *value == 0.0) {
                quantization.extras.extend(tensors.remove_entry(name));
                count += 1;
            }
        }
        if count > 0 {
            self.notes.push(format!(
                "{count} biases of zeros, which the model's layers do not have, are passed over"
            ));
        }
        Ok(())
    }

    fn modules(&self, declaration: &Declaration) -> Modules<'_> {
        let tensors = &self.checkpoint.tensors;
        let kinds = self.mapped.as_ref().map(|mapped| mapped.layout.kinds_in(tensors)).unwrap_or_default();
        // If no rule knows `layers.2.x.weight` and `layers.1.x.weight` is quantized, both are linear layers.
        let quantized = self.quantization.iter().flat_map(|quantization| quantization.weights.keys());
        let known_linear: BTreeSet<String> = quantized
            .filter(|name| !kinds.contains_key(name.as_str()))
            .map(|name| unnumbered(name))
            .collect();
        let mut modules = Modules::new();
        for (name, tensor) in tensors {
            let is_matrix = name.ends_with(".weight") && tensor.shape().len() == 2;
            let module = match kinds.get(name.as_str()) {
                Some(kind) if declaration.is_for_text && kind.section.is_tower() => None,
                Some(kind) => module_by_role(name, kind, is_matrix),
                None if name == HEAD => Some(Module::Minor),
                None => known_linear.contains(&unnumbered(name)).then_some(Module::Linear),
            };
            modules.extend(module.map(|module| (name.as_str(), module)));
        }
        // A tied head has no tensor, but is a linear layer to whoever loads it. A draft model has neither.
        let has_role =
            |role| kinds.values().any(|kind| kind.role == role && kind.section == Section::Language);
        if has_role(Role::Embedding)
            && self.head() == Head::Vocabulary
            && !has_role(Role::Head)
            && !tensors.keys().any(|name| name.ends_with(HEAD))
        {
            modules.insert(HEAD, Module::Minor);
        }
        modules
    }
}

fn module_by_role(name: &str, kind: &Kind, is_matrix: bool) -> Option<Module> {
    match (kind.section, kind.role) {
        (Section::Language, Role::Linear) if module_of(name).ends_with(".k_proj") => Some(Module::Keys),
        (section, Role::Linear | Role::Precise) if section.is_tower() => is_matrix.then_some(Module::Minor),
        (_, Role::Linear | Role::Expert) => Some(Module::Linear),
        // transformers does not load MTP layers.
        (section, _) if section != Section::Language => None,
        _ if name.ends_with(HEAD) => Some(Module::Minor),
        (_, Role::Precise) if name.contains(".indexer.") => Some(Module::Widened),
        (_, Role::Head | Role::Precise) => is_matrix.then_some(Module::Minor),
        (_, Role::Embedding) => Some(Module::Embedding),
        _ => None,
    }
}
