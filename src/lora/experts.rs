//! Experts, which an adapter and a checkpoint may each keep fused or one by one.

use std::ops::Range;

use super::delta::{Delta, Placed};
use super::held::Held;
use super::kernel::TILE_BYTES;
use super::keys::Pair;
use super::scaling::Scaling;
use super::settings::Version;
use crate::checkpoint::Tensors;
use crate::error::{Result, bail, ensure};
use crate::tensor::Tensor;

pub const GATE_UP: &str = "gate_up_proj";
pub const DOWN: &str = "down_proj";
const GATE_UP_BIAS: &str = "gate_up_proj_bias";

/// The parameters of transformers' module of experts, in its own order, which PEFT's wrappers follow.
pub const PARAMETERS: [&str; 4] = [GATE_UP, GATE_UP_BIAS, DOWN, "down_proj_bias"];

/// The first release of PEFT whose factors of fused experts multiply to `[out, in]` for every model.
const SETTLED_LAYOUT: [u32; 3] = [0, 19, 1];

/// A `peft_version` that stands for that layout.
pub fn settled_version() -> String {
    SETTLED_LAYOUT.map(|number| number.to_string()).join(".")
}

/// A matrix that the module of experts holds for all of them in one tensor.
#[derive(Clone, Copy, PartialEq)]
pub enum Fused {
    GateUp,
    Down,
}

impl Fused {
    pub fn named(parameter: &str) -> Option<Self> {
        [Self::GateUp, Self::Down].into_iter().find(|fused| fused.name() == parameter)
    }

    fn name(self) -> &'static str {
        match self {
            Self::GateUp => GATE_UP,
            Self::Down => DOWN,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Projection {
    Gate,
    Up,
    Down,
}

/// The names of one expert's projections.
#[derive(Clone, Copy, PartialEq)]
struct Spelling {
    gate: &'static str,
    up: &'static str,
    down: &'static str,
}

const USUAL: Spelling = Spelling { gate: "gate_proj", up: "up_proj", down: "down_proj" };
const SPELLINGS: [Spelling; 2] = [USUAL, Spelling { gate: "w1", up: "w3", down: "w2" }];

/// The path of one expert's projection, such as `mlp.experts.3.up_proj`.
pub struct ExpertPath<'a> {
    pub module: &'a str,
    expert: usize,
    projection: Projection,
    spelling: Spelling,
}

impl<'a> ExpertPath<'a> {
    pub fn parse(path: &'a str) -> Option<Self> {
        let (rest, name) = path.rsplit_once('.')?;
        let (module, expert) = rest.rsplit_once('.').filter(|(module, _)| holds_experts(module))?;
        let expert = expert.parse().ok()?;
        SPELLINGS.into_iter().find_map(|spelling| {
            let Spelling { gate, up, down } = spelling;
            let all = [(gate, Projection::Gate), (up, Projection::Up), (down, Projection::Down)];
            let (_, projection) = all.into_iter().find(|(known, _)| *known == name)?;
            Some(Self { module, expert, projection, spelling })
        })
    }

    /// The path of the expert's down projection, if this is its gate.
    pub fn down_beside_gate(&self) -> Option<String> {
        let Self { module, expert, projection, spelling } = self;
        (*projection == Projection::Gate).then(|| format!("{module}.{expert}.{}", spelling.down))
    }
}

/// Whether a module is named as one of experts is.
pub fn holds_experts(module: &str) -> bool {
    module.ends_with("experts")
}

/// How a checkpoint stores one layer's experts.
pub struct Experts {
    module: String,
    count: usize,
    hidden: usize,
    width: usize,
    storage: ExpertStorage,
}

#[derive(PartialEq)]
enum ExpertStorage {
    OneByOne(Spelling),
    /// `[E, out, in]`.
    Fused,
    /// `[E, in, out]` in the file. In memory it depends on the version of transformers.
    Transposed,
    /// `[E, in, out]` in memory too, with gate and up alternating: the form that has biases.
    Interleaved,
}

impl Experts {
    pub fn find(tensors: &Tensors, module: &str) -> Option<Self> {
        let shape = |name: &str| tensors.get(&format!("{module}.{name}")).map(Tensor::shape);
        let found = |count, hidden, width, storage| {
            Some(Self { module: module.into(), count, hidden, width, storage })
        };
        if let (Some(gate_up), Some(&[count, rows, columns])) = (shape(GATE_UP), shape(DOWN)) {
            if gate_up == [count, 2 * columns, rows] {
                return found(count, rows, columns, ExpertStorage::Fused);
            }
            if gate_up == [count, columns, 2 * rows] {
                let storage = if shape(GATE_UP_BIAS).is_some() {
                    ExpertStorage::Interleaved
                } else {
                    ExpertStorage::Transposed
                };
                return found(count, columns, rows, storage);
            }
        }
        let down = |spelling: Spelling, expert: usize| shape(&format!("{expert}.{}.weight", spelling.down));
        let spelling = SPELLINGS.into_iter().find(|&spelling| down(spelling, 0).is_some())?;
        let &[hidden, width] = down(spelling, 0)? else { return None };
        let count = (0..).take_while(|&expert| down(spelling, expert).is_some()).count();
        found(count, hidden, width, ExpertStorage::OneByOne(spelling))
    }

    pub fn is_fused(&self) -> bool {
        !matches!(self.storage, ExpertStorage::OneByOne(_))
    }

    /// One expert's share of a fused parameter, as `[out, in]`.
    fn matrix(&self, fused: Fused) -> [usize; 2] {
        match fused {
            Fused::GateUp => [2 * self.width, self.hidden],
            Fused::Down => [self.hidden, self.width],
        }
    }

    /// Whether the factors of a fused parameter multiply to `[in, out]`, where their shapes tell.
    pub fn swapped_by_shape(&self, fused: Fused, pair: &Pair) -> Option<bool> {
        let [outputs, inputs] = self.matrix(fused);
        let product = [*pair.b.shape().first()?, *pair.a.shape().last()?];
        let (plain, swapped) = (product == [outputs, inputs], product == [inputs, outputs]);
        (plain != swapped).then_some(swapped)
    }

    /// The same for square matrices, by the version of PEFT.
    pub fn swapped_by_version(&self, version: Option<Version>) -> Result<bool> {
        // A development build towards these releases may have either layout.
        let in_flux = |version: Version| {
            version.is_development && ([0, 18, 2]..=SETTLED_LAYOUT).contains(&version.release)
        };
        let (undecided, release) = (version.is_some_and(in_flux), version.map(|version| version.release));
        match (&self.storage, release) {
            (ExpertStorage::Interleaved, release) if !undecided => Ok(release == Some([0, 19, 0])),
            (ExpertStorage::Fused | ExpertStorage::OneByOne(_), Some(release)) if !undecided => {
                Ok(release < SETTLED_LAYOUT)
            }
            (ExpertStorage::Transposed, _) => bail!(
                "the experts' matrices are square, and their layout in the adapter depends on the version of transformers";
                "merge into the base as that version's save_pretrained(save_original_format=False) writes it"
            ),
            _ => bail!(
                "the experts' matrices are square, and PEFT changed their layout in 0.19.1";
                "set peft_version in adapter_config.json to the release that trained the adapter"
            ),
        }
    }

    /// The deltas of a pair that covers all experts of a fused parameter.
    pub fn place_fused(
        &self,
        fused: Fused,
        pair: &Pair,
        scaling: Scaling,
        swapped: bool,
    ) -> Result<Vec<Placed>> {
        let (Scaling { rank, scale }, [outputs, inputs]) = (scaling, self.matrix(fused));
        let [rows, columns] = if swapped { [inputs, outputs] } else { [outputs, inputs] };
        let all = rank.saturating_mul(self.count);
        pair.check_shapes(&[all, columns], &[rows, all], rank)?;
        let a = pair.a.reshape(vec![self.count, rank, columns])?;
        // An expert owns every `count`th column of B, so each would read all of it.
        let b = from_memory(pair.b.reshape(vec![rows, rank, self.count])?.permute(&[2, 0, 1])?);
        let mut placed = Vec::new();
        for expert in 0..self.count {
            let delta = Delta::new(b.select(0, expert)?, a.select(0, expert)?, scale);
            let delta = if swapped { delta.transposed()? } else { delta };
            placed.extend(self.place(fused, expert, delta)?);
        }
        Ok(placed)
    }

    /// The delta of a pair on one expert's projection, in a fused checkpoint.
    pub fn place_one(
        &self,
        path: &ExpertPath,
        pair: &Pair,
        Scaling { rank, scale }: Scaling,
    ) -> Result<Vec<Placed>> {
        let (fused, outputs, inputs) = match path.projection {
            Projection::Gate | Projection::Up => (Fused::GateUp, self.width, self.hidden),
            Projection::Down => (Fused::Down, self.hidden, self.width),
        };
        pair.check_shapes(&[rank, inputs], &[outputs, rank], rank)?;
        ensure!(path.expert < self.count, "the base has only {} experts", self.count);
        let (b, zeros) = (pair.b.clone(), Tensor::zeros(pair.b.dtype(), vec![outputs, rank]));
        let left = match path.projection {
            Projection::Gate => self.joined_rows(b, zeros)?,
            Projection::Up => self.joined_rows(zeros, b)?,
            Projection::Down => b,
        };
        self.place(fused, path.expert, Delta::new(left, pair.a.clone(), scale))
    }

    /// The rows of a gate and an up projection in the order in which they are stored.
    fn joined_rows(&self, gate: Tensor, up: Tensor) -> Result<Tensor> {
        let shape = vec![2 * self.width, gate.shape()[1]];
        let axis = if self.storage == ExpertStorage::Interleaved { 1 } else { 0 };
        Tensor::concat(vec![gate, up], axis)?.reshape(shape)
    }

    /// The stored tensors for a fused parameter that was saved whole.
    pub fn stored(&self, fused: Fused, tensor: &Tensor) -> Result<Tensors> {
        let [outputs, inputs] = self.matrix(fused);
        let plain = [self.count, outputs, inputs];
        let whole = |tensor| Ok(Tensors::from([(self.name_of(fused), tensor)]));
        match self.storage {
            ExpertStorage::Transposed if tensor.shape() == plain && outputs != inputs => {
                whole(tensor.permute(&[0, 2, 1])?)
            }
            ExpertStorage::OneByOne(_) => {
                ensure!(
                    tensor.shape() == plain,
                    "{} is {tensor:?}, and the base needs {plain:?}",
                    fused.name()
                );
                let mut tensors = Tensors::new();
                for expert in 0..self.count {
                    for (name, rows) in self.parts(fused, expert) {
                        tensors.insert(name, tensor.select(0, expert)?.slice(0, rows)?);
                    }
                }
                Ok(tensors)
            }
            _ => whole(tensor.clone()),
        }
    }

    /// Places an `[out, in]` delta of one expert's share of a fused parameter.
    fn place(&self, fused: Fused, expert: usize, delta: Delta) -> Result<Vec<Placed>> {
        let delta = match self.storage {
            ExpertStorage::OneByOne(_) => return self.by_projection(fused, expert, &delta),
            ExpertStorage::Fused => delta,
            ExpertStorage::Transposed | ExpertStorage::Interleaved => delta.transposed()?,
        };
        Ok(vec![Placed { name: self.name_of(fused), expert: Some(expert), delta }])
    }

    /// A delta of one expert's share of a stored fused parameter, as deltas of its projections.
    pub fn split(&self, fused: Fused, expert: usize, delta: Delta) -> Result<Vec<Placed>> {
        let mut delta = if self.storage == ExpertStorage::Fused { delta } else { delta.transposed()? };
        if self.storage == ExpertStorage::Interleaved && fused == Fused::GateUp {
            let pairs = delta.left.reshape(vec![self.width, 2, delta.rank()])?;
            delta.left = pairs.permute(&[1, 0, 2])?.reshape(delta.left.shape().to_vec())?;
        }
        self.by_projection(fused, expert, &delta)
    }

    fn by_projection(&self, fused: Fused, expert: usize, delta: &Delta) -> Result<Vec<Placed>> {
        let place = |(name, rows)| Ok(Placed { name, expert: None, delta: delta.rows(rows)? });
        self.parts(fused, expert).into_iter().map(place).collect()
    }

    fn name_of(&self, fused: Fused) -> String {
        format!("{}.{}", self.module, fused.name())
    }

    /// The tensors of one expert that a fused parameter stands for, with their rows in it.
    fn parts(&self, fused: Fused, expert: usize) -> Vec<(String, Range<usize>)> {
        let Spelling { gate, up, down } =
            if let ExpertStorage::OneByOne(spelling) = self.storage { spelling } else { USUAL };
        let name = |projection| format!("{}.{expert}.{projection}.weight", self.module);
        match fused {
            Fused::GateUp => vec![(name(gate), 0..self.width), (name(up), self.width..2 * self.width)],
            Fused::Down => vec![(name(down), 0..self.hidden)],
        }
    }
}

/// The same tensor, read whole and then from memory: for a factor whose parts lie scattered.
fn from_memory(tensor: Tensor) -> Tensor {
    let (copy, input) = (Held::new(), tensor.clone());
    Tensor::computed(tensor.dtype(), tensor.shape().to_vec(), vec![tensor], move |region, out| {
        let load = || Tensor::from_bytes(input.dtype(), input.shape().to_vec(), input.to_bytes()?);
        copy.get(load)?.fill(region, out)
    })
    .with_tile_bytes(TILE_BYTES)
}
