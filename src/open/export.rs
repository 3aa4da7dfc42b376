//! Readies a model for writing: its dtypes, and the sections that it lacks and its origin has.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::copies::guard_copies;
use super::model::{Mapped, Model};
use super::origin::Origin;
use crate::checkpoint::{Checkpoint, Tensors};
use crate::error::{Result, ensure, some_of};
use crate::format::hf;
use crate::mapping::{Section, Side, is_router_bias};
use crate::option::{ADD_MISSING, DTYPE, ORIGIN, VOCAB_SIZE};
use crate::tensor::{DType, Tensor};

/// What was done to a model that its user should hear of.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    pub notes: Vec<String>,
    /// An export's notes on its MTP layers, which no longer hold once a donor's are grafted on.
    pub mtp_notes: Vec<String>,
    pub narrowed: Vec<String>,
    /// The tensors taken from the origin.
    pub added: Vec<String>,
}

impl Model {
    /// Readies a trainer's checkpoint for a Hugging Face folder. Tensors get the origin's dtypes, or `dtype`.
    /// A section that training left out, such as a vision tower, is taken from the origin or reported.
    /// Call it before any step that changes values.
    pub fn export(&mut self, add_missing: bool, dtype: Option<DType>) -> Result<Changes> {
        let mut changes = Changes::default();
        if let Some(origin) = self.origin.clone() {
            match self.mapped.clone() {
                Ok(mapped) => self.settle_sections(mapped, &origin, add_missing, &mut changes)?,
                // Without a mapping, only the origin can vouch for a state dict.
                Err(_) if shapes(&self.checkpoint.tensors) == shapes(&origin.inventory) => {}
                Err(error) => return Err(error),
            }
            if dtype.is_none() {
                let of_head = self.dtypes_of_new_head(&origin)?;
                let wanted =
                    |name: &str| origin.inventory.get(name).map(Tensor::dtype).or(of_head.get(name).copied());
                self.convert_dtypes(&mut changes, wanted)?;
                changes.notes.extend(self.note_on_master_weights(&origin));
            }
        }
        changes.notes.extend(self.notes_on_source()?);
        if let Ok(mapped) = &self.mapped {
            changes.notes.extend(mapped.layout.note_on_trained(&self.stored.tensors)?);
        }
        self.cast(dtype, &mut changes)?;
        Ok(changes)
    }

    /// A critic's origin may have no value head, which then gets the dtype of the origin's weights.
    fn dtypes_of_new_head(&self, origin: &Origin) -> Result<BTreeMap<String, DType>> {
        let largest = origin.inventory.values().max_by_key(|tensor| tensor.elements());
        let Some(largest) = largest.filter(|_| self.head().is_scores()) else { return Ok(BTreeMap::new()) };
        let module = self.mapped()?.family.classifier_module(&self.checkpoint.config)?;
        Ok(["weight", "bias"].map(|name| (format!("{module}.{name}"), largest.dtype())).into())
    }

    /// FSDP and ZeRO save fp32, and an origin that is only a config has no dtypes to return to.
    fn note_on_master_weights(&self, origin: &Origin) -> Option<String> {
        let largest = self.checkpoint.tensors.values().max_by_key(|tensor| tensor.bytes())?;
        (self.format.is_state_dict() && origin.inventory.is_empty() && largest.dtype() == DType::F32).then(|| {
            format!("the weights stay in float32, as they were saved; {DTYPE} gives another type, such as bf16")
        })
    }

    /// Takes out the side files that declare the source's quantization, unless an output is to keep that.
    pub fn forget_quantization(&mut self, changes: &mut Changes) {
        let was_quantized = self.quantization.is_some();
        changes.notes.extend(hf::remove_quantization_files(&mut self.checkpoint.side_files, was_quantized));
    }

    /// Notes on what is left behind, such as `optimizer.pt`. Fails on a shard that the index does not list.
    pub fn notes_on_source(&self) -> Result<Vec<String>> {
        self.stored.left_behind.check_nothing_is_lost()?;
        let left_behind = self.origin.as_ref().map_or(&self.stored.left_behind, |origin| &origin.left_behind);
        let mut notes = self.notes.clone();
        notes.extend(self.origin.as_ref().and_then(|origin| origin.note.clone()));
        notes.extend(self.other_vocabulary());
        notes.extend(self.note_on_bias());
        notes.extend(hf::note_on_other_weights(&self.checkpoint.side_files));
        notes.extend(left_behind.notes());
        Ok(notes)
    }

    /// A note if the run's `vocab_size` is not the config's, since rows beyond that count as padding.
    fn other_vocabulary(&self) -> Option<String> {
        let trained = self.stored.args.as_ref()?.get("vocab_size")?.as_u64()?;
        let kept = self.checkpoint.config.get("vocab_size")?.as_u64()?;
        match trained.cmp(&kept) {
            Ordering::Equal => None,
            Ordering::Greater => Some(format!(
                "the run had {trained} tokens, and only the config's {kept} are kept; {VOCAB_SIZE} {trained} keeps all"
            )),
            Ordering::Less => Some(format!(
                "the run had {trained} tokens, and the config has {kept}: the other rows were the run's padding"
            )),
        }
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
            if let Some(to) = wanted(name).filter(|to| to.is_index() && from.is_index()) {
                *tensor = tensor.cast_indices(to)?;
            }
            let Some(to) = wanted(name).filter(|to| to.is_float() && from.is_float()) else { continue };
            if !to.holds(from) {
                if is_router_bias(name, kinds.get(name)) {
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
        mut mapped: Mapped,
        origin: &Origin,
        add_missing: bool,
        changes: &mut Changes,
    ) -> Result<()> {
        if self.format.is_state_dict() {
            // A state dict has a tied head, whether or not the origin's files do.
            self.checkpoint.tensors = guard_copies(&mapped.layout, Side::Hf, &self.checkpoint.tensors)?;
            mapped.layout.restore_copies(&mut self.checkpoint.tensors, &origin.inventory);
        }
        for (section, names) in self.absent_sections(&mapped, origin)? {
            if add_missing {
                self.take_from(origin, section, names, changes)?;
                continue;
            }
            ensure!(
                !section.goes_with_towers(),
                "the checkpoint has no {}, and its origin has one", section.describe();
                "take it from the origin with {ORIGIN} and {ADD_MISSING}"
            );
            changes.mtp_notes.push(format!(
                "the origin's MTP layers are not in the checkpoint; {ADD_MISSING} takes them from the origin"
            ));
        }
        if !changes.added.is_empty() {
            mapped = Mapped::of_hf(mapped.family, &self.checkpoint)?;
            // The copies in the origin's MTP layers are of an embedding that has since been trained.
            mapped.layout.restore_copies(&mut self.checkpoint.tensors, &origin.inventory);
            mapped.layout.check(Side::Hf, &self.checkpoint.tensors)?;
        }
        changes.mtp_notes.extend(self.announce_mtp_layers(&mapped)?);
        self.mapped = Ok(mapped);
        Ok(())
    }

    /// The sections that the origin has and this model lacks, each with the names that the origin lists.
    fn absent_sections(&self, mapped: &Mapped, origin: &Origin) -> Result<Vec<(Section, Vec<String>)>> {
        let listed = Checkpoint { tensors: origin.inventory.clone(), ..self.checkpoint.clone() };
        let theirs = Mapped::of_hf(mapped.family.clone(), &listed)?.layout;
        // Of an origin that lists no tensors, the config vouches for a tower, but not for MTP layers.
        let unlisted_tower =
            mapped.family.main_tower(&listed.config)?.filter(|_| origin.inventory.is_empty());
        let (mut absent, mut sections) = (Vec::new(), theirs.optional_sections());
        sections.insert(Section::Vision);
        for section in sections.into_iter().filter(|section| !self.has(*section)) {
            let names: Vec<String> =
                theirs.tensors_of(section, &origin.inventory).map(|(name, _)| name.clone()).collect();
            if !names.is_empty() || unlisted_tower == Some(section) {
                absent.push((section, names));
            }
        }
        Ok(absent)
    }

    fn take_from(
        &mut self,
        origin: &Origin,
        section: Section,
        names: Vec<String>,
        changes: &mut Changes,
    ) -> Result<()> {
        let (readable, what) = (&origin.checkpoint.tensors, section.describe());
        ensure!(
            !names.is_empty() && names.iter().all(|name| readable.contains_key(name)),
            "{ADD_MISSING} needs the weights of the origin's {what}";
            "give {ORIGIN}, a model that has them"
        );
        self.checkpoint.tensors.extend(names.iter().map(|name| (name.clone(), readable[name].clone())));
        let notes = if section == Section::Mtp { &mut changes.mtp_notes } else { &mut changes.notes };
        notes.push(format!("took the {what} from the origin: {}", some_of(&names)));
        changes.added.extend(names);
        Ok(())
    }

    /// Makes the config state how many MTP layers there are, and says so if that changes it.
    fn announce_mtp_layers(&mut self, Mapped { family, setting, layout }: &Mapped) -> Result<Option<String>> {
        let Checkpoint { tensors, config, .. } = &mut self.checkpoint;
        let count = setting.mtp_layers;
        // Layers that the mapping leaves out are not counted, so the config knows best.
        if count == 0 && layout.tensors_of(Section::Mtp, tensors).next().is_some() {
            return Ok(None);
        }
        let corrected = family.with_mtp_layers(config, count)?;
        let is_changed = corrected.bytes() != config.bytes();
        *config = corrected;
        let change = if count == 0 { "MTP is switched off" } else { "the number of MTP layers is corrected" };
        let key = family.mtp_key(config)?.filter(|_| is_changed);
        Ok(key.map(|key| format!("{change} in config.json: {key} is now {count}")))
    }
}

fn shapes(tensors: &Tensors) -> Vec<(&String, &[usize])> {
    tensors.iter().map(|(name, tensor)| (name, tensor.shape())).collect()
}
