//! Readies a model for writing: the origin's dtypes, absent sections, and copies that are dropped.

use std::collections::BTreeMap;

use super::model::{Mapped, Model};
use super::origin::Origin;
use crate::checkpoint::{Checkpoint, Tensors};
use crate::error::{Error, Result, bail, ensure, some_of};
use crate::format::Format;
use crate::mapping::{Alias, Layout, Role, Section, Side};
use crate::tensor::{DType, Region, Scratch, Tensor};

/// A copy that differs at all mostly does so at once. This much is compared before any writing.
const SAMPLED_ELEMENTS: usize = 1 << 16;

/// What was done to a model that its user should hear of.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    pub notes: Vec<String>,
    pub narrowed: Vec<String>,
    /// The tensors taken from the origin.
    pub added: Vec<String>,
}

impl Model {
    /// Makes a model from a sharded source what its origin was: the same dtypes (or `dtype`), and MTP
    /// and the vision tower there, taken from the origin, or accounted for. Comes before any change
    /// to the values of a model that will be written as a Hugging Face folder.
    pub fn export(&mut self, add_missing: bool, dtype: Option<DType>) -> Result<Changes> {
        let mut changes = Changes::default();
        if let Some(origin) = self.origin.clone() {
            match self.mapped.clone() {
                Ok(mapped) => self.settle_sections(&mapped, &origin, add_missing, &mut changes)?,
                // Without a mapping, only the origin can vouch for a state dict.
                Err(_) if shapes(&self.checkpoint.tensors) == shapes(&origin.inventory) => {}
                Err(error) => return Err(error),
            }
            if dtype.is_none() {
                self.convert_dtypes(&mut changes, |name| origin.inventory.get(name).map(Tensor::dtype))?;
            }
        }
        changes.notes.extend(self.trimmed_tokens());
        self.cast(dtype, &mut changes)?;
        Ok(changes)
    }

    /// Rows that the run took for tokens, and the config for padding.
    pub fn trimmed_tokens(&self) -> Option<String> {
        let trained = self.stored.args.as_ref()?.get("vocab_size")?.as_u64()?;
        let kept = self.checkpoint.config.get("vocab_size")?.as_u64()?;
        (trained > kept).then(|| {
            format!("the run had {trained} tokens, and only the config's {kept} are kept; --vocab-size {trained} keeps all")
        })
    }

    /// Gives every float tensor `dtype`, if there is one, and says so in the config.
    pub fn cast(&mut self, dtype: Option<DType>, changes: &mut Changes) -> Result<()> {
        let Some(dtype) = dtype else { return Ok(()) };
        self.convert_dtypes(changes, |_| Some(dtype))?;
        self.checkpoint.config = self.checkpoint.config.with_dtype(dtype.torch_name());
        Ok(())
    }

    fn convert_dtypes(
        &mut self,
        changes: &mut Changes,
        wanted: impl Fn(&str) -> Option<DType>,
    ) -> Result<()> {
        let kinds = self.mapped.as_ref().map(|mapped| mapped.layout.kinds()).unwrap_or_default();
        let mut narrowed = BTreeMap::<(DType, DType), Vec<String>>::new();
        for (name, tensor) in &mut self.checkpoint.tensors {
            let from = tensor.dtype();
            let Some(to) = wanted(name).filter(|to| to.is_float() && from.is_float()) else { continue };
            if !to.holds(from) {
                let by_name = || name.ends_with("e_score_correction_bias");
                if kinds.get(name).map_or_else(by_name, |kind| kind.role == Role::RouterBias) {
                    continue;
                }
                narrowed.entry((from, to)).or_default().push(name.clone());
            }
            *tensor = tensor.cast(to)?;
        }
        for ((from, to), names) in narrowed {
            changes.notes.push(format!("narrowed from {from} to {to}: {}", some_of(&names)));
            changes.narrowed.extend(names);
        }
        Ok(())
    }

    fn settle_sections(
        &mut self,
        mapped: &Mapped,
        origin: &Origin,
        add_missing: bool,
        changes: &mut Changes,
    ) -> Result<()> {
        let family = &mapped.family;
        if self.format == Format::Dcp {
            self.checkpoint.tensors = guard_copies(&mapped.layout, Side::Hf, &self.checkpoint.tensors)?;
            mapped.layout.restore_copies(&mut self.checkpoint.tensors, &origin.inventory);
        }
        let listed = Checkpoint { tensors: origin.inventory.clone(), ..self.checkpoint.clone() };
        let theirs = Mapped::of_hf(family.clone(), &listed)?.layout;
        for section in [Section::Mtp, Section::Vision] {
            let names: Vec<&String> =
                theirs.tensors_of(section, &origin.inventory).map(|(name, _)| name).collect();
            let (what, is_tower) = (section.describe(), section == Section::Vision);
            let unlisted_tower =
                is_tower && origin.inventory.is_empty() && family.has_vision(&self.checkpoint.config)?;
            if self.has(section) || (names.is_empty() && !unlisted_tower) {
                continue;
            }
            if !add_missing {
                ensure!(
                    !is_tower,
                    "the checkpoint has no vision tower, and its origin has one";
                    "take it from the origin with --origin HF --add-missing"
                );
                changes.notes.push("the origin's MTP layers are not in the checkpoint; --add-missing takes them from the origin".into());
                continue;
            }
            let readable = &origin.checkpoint.tensors;
            if names.is_empty() || names.iter().any(|name| !readable.contains_key(*name)) {
                bail!("--add-missing needs the weights of the origin's {what}"; "give --origin, a model that has them");
            }
            self.checkpoint.tensors.extend(names.iter().map(|&name| (name.clone(), readable[name].clone())));
            changes.notes.push(format!("took the {what} from the origin: {}", some_of(&names)));
            changes.added.extend(names.into_iter().cloned());
        }
        let mut settled = mapped.clone();
        if !changes.added.is_empty() {
            settled = Mapped::of_hf(family.clone(), &self.checkpoint)?;
            // The copies in the origin's MTP layers are of an embedding that has since been trained.
            settled.layout.restore_copies(&mut self.checkpoint.tensors, &origin.inventory);
            settled.layout.check(Side::Hf, &self.checkpoint.tensors)?;
        }
        let count = settled.setting.mtp_layers;
        if count > 0 || settled.layout.tensors_of(Section::Mtp, &self.checkpoint.tensors).next().is_none() {
            let config = family.with_mtp_layers(&self.checkpoint.config, count)?;
            if let Some(key) =
                family.mtp_key(&config)?.filter(|_| config.bytes() != self.checkpoint.config.bytes())
            {
                let state =
                    if count == 0 { "MTP is switched off" } else { "the number of MTP layers is corrected" };
                changes.notes.push(format!("{state} in config.json: {key} is now {count}"));
            }
            self.checkpoint.config = config;
        }
        self.mapped = Ok(settled);
        Ok(())
    }
}

fn shapes(tensors: &Tensors) -> Vec<(&String, &[usize])> {
    tensors.iter().map(|(name, tensor)| (name, tensor.shape())).collect()
}

/// The tensors without their copies. Reading an original then fails where its copy differs.
pub fn guard_copies(layout: &Layout, side: Side, tensors: &Tensors) -> Result<Tensors> {
    let mut guarded = layout.with_originals(side, tensors);
    for (alias, copy, original) in layout.copies_in(side, tensors) {
        let differs = difference(alias);
        if copy.shape() != original.shape() {
            return Err(differs);
        }
        let original = guarded[&alias.of].clone();
        let (copy, inputs) = (copy.cast(original.dtype())?, vec![original.clone(), copy.clone()]);
        let (dtype, shape) = (original.dtype(), original.shape().to_vec());
        let compared = Tensor::computed(dtype, shape, inputs, move |region: &Region, out| {
            let mut other = Scratch::new(out.len());
            original.fill(region, out)?;
            copy.fill(region, &mut other)?;
            if *out == *other { Ok(()) } else { Err(differs.clone()) }
        });
        compared.fill_flat(0, &mut vec![0; compared.elements().min(SAMPLED_ELEMENTS) * dtype.size()])?;
        guarded.insert(alias.of.clone(), compared);
    }
    guarded.retain(|name, _| !layout.aliases.iter().any(|alias| alias.side == side && alias.name == *name));
    Ok(guarded)
}

fn difference(Alias { name, of, section, .. }: &Alias) -> Error {
    Error::damaged(format!("{name} should be a copy of {of}, but differs from it")).hint(match section {
        Section::Mtp => "Megatron's MTP layers use the model's own: refresh the copy with `zoo merge mtp`, or give --no-mtp",
        _ => "if the model is not tied, set tie_word_embeddings to false in config.json; if it is, delete the copy",
    })
}
