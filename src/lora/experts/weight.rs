//! Carries an adapter's change of experts from the form that it names to the one that the base stores.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::form::{ExpertForm, Matrix};
use crate::checkpoint::Tensors;
use crate::context;
use crate::error::{Result, bail, ensure};
use crate::lora::config::Version;
use crate::lora::delta::{Delta, Placed};
use crate::lora::held::Held;
use crate::lora::kernel::TILE_BYTES;
use crate::lora::keys::Pair;
use crate::lora::scaling::Scaling;
use crate::mapping::{Rule, Side, Slot};
use crate::tensor::Tensor;

/// The first release of PEFT whose factors of stacked experts multiply to `[out, in]` for every model.
const SETTLED_LAYOUT: [u32; 3] = [0, 19, 1];

/// The bytes of factors that are held together. More would save little beside reading the weights.
const LARGEST_GROUP: usize = 16 << 20;

/// A `peft_version` that stands for that layout.
pub fn settled_version() -> String {
    SETTLED_LAYOUT.map(|number| number.to_string()).join(".")
}

/// The forms of one rule for experts.
pub struct Forms {
    /// The one that the base stores comes first.
    pub all: Vec<ExpertForm>,
}

impl Forms {
    /// None if the tensors are in no form of the rule that [`ExpertForm`] can follow.
    pub fn new(rule: &Rule, tensors: &Tensors) -> Option<Arc<Self>> {
        let stored = rule.form_in(Side::Hf, tensors).ok()??;
        let split = rule.hf.iter().find(|form| form.slots.iter().all(Slot::is_indexed));
        let upright = split.unwrap_or(&rule.sharded[0]);
        let mut all = vec![ExpertForm::new(stored, upright)?];
        let others = rule.hf.iter().filter(|form| *form != stored);
        all.extend(others.filter_map(|form| ExpertForm::new(form, upright)));
        Some(Arc::new(Self { all }))
    }

    pub fn stored(&self) -> &ExpertForm {
        &self.all[0]
    }

    pub fn split(&self) -> Option<&ExpertForm> {
        self.all.iter().find(|form| form.is_split())
    }

    /// The tensors of the `wanted` matrices. Upright forms come first: where a file may have a tensor
    /// either way, transformers has it upright in memory.
    pub fn weights(self: &Arc<Self>, wanted: impl Fn(&Matrix) -> bool) -> Vec<(String, ExpertWeight)> {
        let mut forms: Vec<_> = self.all.iter().enumerate().collect();
        forms.sort_by_key(|(_, form)| form.matrices.iter().any(|matrix| matrix.is_transposed));
        let mut weights = Vec::new();
        for (form, ExpertForm { matrices, .. }) in forms {
            for (matrix, Matrix { slot, .. }) in matrices.iter().enumerate().filter(|(_, it)| wanted(it)) {
                let weight = |expert| ExpertWeight { forms: self.clone(), form, matrix, expert };
                weights.extend(slot.names().zip((0..).map(weight)));
            }
        }
        weights
    }
}

/// A tensor that an adapter may name: one matrix of one expert, or that of all experts stacked.
pub struct ExpertWeight {
    forms: Arc<Forms>,
    form: usize,
    matrix: usize,
    /// 0 if it is stacked.
    expert: usize,
}

impl ExpertWeight {
    fn matrix(&self) -> &Matrix {
        &self.forms.all[self.form].matrices[self.matrix]
    }

    pub fn is_stacked(&self) -> bool {
        self.matrix().is_stacked()
    }

    fn place(&self, expert: usize, delta: &Delta) -> Result<Vec<Placed>> {
        self.forms.all[self.form].place(self.matrix, expert, delta, self.forms.stored())
    }

    /// The deltas of a pair on one expert's matrix.
    pub fn place_one(&self, pair: &Pair, Scaling { rank, scale }: Scaling) -> Result<Vec<Placed>> {
        let Matrix { outputs, inputs, is_transposed, .. } = *self.matrix();
        ensure!(!is_transposed, "the mapping has it as [in, out], which no linear layer is");
        pair.check_shapes(&[rank, inputs], &[outputs, rank], rank)?;
        self.place(self.expert, &Delta::new(pair.b.clone(), pair.a.clone(), scale))
    }

    /// The deltas of a pair on a stacked tensor. If `swapped`, its factors multiply to `[in, out]`.
    pub fn place_all(&self, pair: &Pair, scaling: Scaling, swapped: bool) -> Result<Vec<Placed>> {
        let Scaling { rank, scale } = scaling;
        let Matrix { experts, outputs, inputs, .. } = *self.matrix();
        let [rows, columns] = if swapped { [inputs, outputs] } else { [outputs, inputs] };
        let all = rank.saturating_mul(experts);
        pair.check_shapes(&[all, columns], &[rows, all], rank)?;
        let a = pair.a.reshape(vec![experts, rank, columns])?;
        // Of 4 experts, the second owns columns 1, 5, 9 and so on, so each would read all of B.
        let b = from_memory(pair.b.reshape(vec![rows, rank, experts])?.permute(&[2, 0, 1])?);
        let mut placed = Vec::new();
        for expert in 0..experts {
            let delta = Delta::new(b.select(0, expert)?, a.select(0, expert)?, scale);
            placed.extend(self.place(expert, &delta.transposed_if(swapped)?)?);
        }
        Ok(placed)
    }

    /// Whether the factors of a stacked tensor multiply to `[in, out]`, where their shapes tell.
    pub fn swapped_by_shape(&self, pair: &Pair) -> Option<bool> {
        let Matrix { outputs, inputs, .. } = *self.matrix();
        let product = [*pair.b.shape().first()?, *pair.a.shape().last()?];
        let (plain, swapped) = (product == [outputs, inputs], product == [inputs, outputs]);
        (plain != swapped).then_some(swapped)
    }

    /// The same for square matrices, by the version of PEFT.
    pub fn swapped_by_version(&self, version: Option<Version>) -> Result<bool> {
        let (matrix, stored) = (self.matrix(), self.forms.stored());
        let in_file = stored.find(&matrix.name()).map(|index| &stored.matrices[index]);
        ensure!(
            in_file.is_none_or(|in_file| in_file.is_transposed == matrix.is_transposed),
            "the experts' matrices are square, and their layout in the adapter depends on the version of transformers";
            "merge into the base as that version's save_pretrained(save_original_format=False) writes it"
        );
        // A development build towards these releases may have either layout.
        let in_flux = |version: Version| {
            version.is_development && ([0, 18, 2]..=SETTLED_LAYOUT).contains(&version.release)
        };
        let (undecided, release) = (version.is_some_and(in_flux), version.map(|version| version.release));
        match release {
            _ if matrix.is_transposed && !undecided => Ok(release == Some([0, 19, 0])),
            Some(release) if !undecided => Ok(release < SETTLED_LAYOUT),
            _ => bail!(
                "the experts' matrices are square, and PEFT changed their layout in 0.19.1";
                "set peft_version in adapter_config.json to the release that trained the adapter"
            ),
        }
    }

    /// The stored tensors for a stacked one that was saved whole. The shapes of all that was `saved` of
    /// its module tell which form it is in.
    pub fn as_stored(&self, tensor: &Tensor, saved: &Tensors) -> Result<Tensors> {
        let name = self.matrix().name();
        let fits = |it: &Matrix| saved.get(&it.name()).is_none_or(|saved| saved.shape() == it.slot.shape());
        let mut fitting = self.forms.all.iter().filter(|form| form.matrices.iter().all(fits));
        let Some((form, matrix)) = fitting.find_map(|form| Some((form, form.find(&name)?))) else {
            bail!("{name} is {tensor:?} in the adapter, and the base needs {:?}", self.matrix().slot.shape());
        };
        if std::ptr::eq(form, self.forms.stored()) {
            return Ok([(name, tensor.clone())].into());
        }
        let turned =
            |rows: Tensor, it: &Matrix| if it.is_transposed { rows.permute(&[1, 0]) } else { Ok(rows) };
        let source = &form.matrices[matrix];
        let (mut stored, mut stacks) = (Tensors::new(), BTreeMap::<String, Vec<Tensor>>::new());
        for expert in 0..source.experts {
            let moved =
                form.move_rows(matrix, &turned(tensor.select(0, expert)?, source)?, self.forms.stored())?;
            let filled: usize = moved.iter().map(|(target, _)| target.outputs).sum();
            ensure!(filled == source.outputs, "{name} is only a part of a tensor of the base");
            for (target, rows) in moved {
                if target.is_stacked() {
                    stacks.entry(target.name()).or_default().push(turned(rows, target)?);
                } else {
                    stored.insert(target.slot.name(expert), turned(rows, target)?);
                }
            }
        }
        for (name, each) in stacks {
            stored.insert(name, Tensor::stack(each)?);
        }
        Ok(stored)
    }
}

/// The same stack of experts' factors, for one whose experts lie scattered. It is read in groups of experts,
/// and then from memory. Each group costs a read of all, so they are as large as the memory budget allows.
fn from_memory(stack: Tensor) -> Tensor {
    let (input, experts) = (stack.clone(), stack.shape()[0]);
    // A thread has a group of each of a layer's two stacks in hand, and its tiles need the other half.
    let room = (context::budget() / rayon::current_num_threads() / 4).clamp(1, LARGEST_GROUP);
    let per_group = experts.div_ceil(stack.bytes().div_ceil(room).max(1)).max(1);
    let groups = Vec::from_iter((0..experts.div_ceil(per_group)).map(|_| Held::new()));
    Tensor::computed(stack.dtype(), stack.shape().to_vec(), vec![stack], move |region, out| {
        for (expert, out) in region.range(0).zip(out.chunks_mut(out.len() / region.shape[0])) {
            let (group, place) = (expert / per_group, expert % per_group);
            let load = || {
                let part = input.slice(0, group * per_group..experts.min((group + 1) * per_group))?;
                Tensor::from_bytes(part.dtype(), part.shape().to_vec(), part.to_bytes()?)
            };
            groups[group].get(load)?.fill(&region.clone().with(0, place..place + 1), out)?;
        }
        Ok(())
    })
    .with_tile_bytes(TILE_BYTES)
}
