//! Experts, which an adapter and a checkpoint may each keep fused or one by one.

use super::Delta;
use super::held::held;
use super::keys::Pair;
use super::settings::Settings;
use crate::checkpoint::Tensors;
use crate::error::{Result, bail, ensure};
use crate::tensor::Tensor;

pub const GATE_UP: &str = "gate_up_proj";
pub const DOWN: &str = "down_proj";

/// The parameters of transformers' module of experts, in its own order, which PEFT's wrappers follow.
pub const PARAMETERS: [&str; 4] = [GATE_UP, "gate_up_proj_bias", DOWN, "down_proj_bias"];

/// One expert's gate, up and down projections, in both spellings.
const PROJECTIONS: [[&str; 3]; 2] = [["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"]];

/// Splits the path of one expert's projection: the module of experts, the expert, and which projection.
pub fn parse(path: &str) -> Option<(&str, usize, usize)> {
    let (rest, projection) = path.rsplit_once('.')?;
    let (module, expert) = rest.rsplit_once('.')?;
    let projection =
        PROJECTIONS.iter().find_map(|names| names.iter().position(|name| *name == projection))?;
    Some((module.ends_with("experts").then_some(module)?, expert.parse().ok()?, projection))
}

/// The path of an expert's down projection, given that of its gate.
pub fn down_beside_gate(path: &str) -> Option<String> {
    let (module, expert, _) = parse(path)?;
    let [.., down] = PROJECTIONS.iter().find(|[gate, ..]| path.ends_with(gate))?;
    Some(format!("{module}.{expert}.{down}"))
}

/// A delta, with the stored tensor and the index in it that it changes.
pub type Placed = (String, Option<usize>, Delta);

/// How a checkpoint stores one layer's experts.
pub struct Experts {
    module: String,
    pub count: usize,
    hidden: usize,
    width: usize,
    storage: Storage,
}

#[derive(PartialEq)]
enum Storage {
    OneByOne([&'static str; 3]),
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
        let (count, hidden, width, storage) = match (shape(GATE_UP), shape(DOWN)) {
            (Some(&[count, a, b]), Some(&[_, c, d])) if (a, b) == (2 * d, c) => (count, c, d, Storage::Fused),
            (Some(&[count, a, b]), Some(&[_, c, d])) if (a, b) == (d, 2 * c) => (
                count,
                d,
                c,
                if shape(PARAMETERS[1]).is_some() { Storage::Interleaved } else { Storage::Transposed },
            ),
            _ => {
                let down = |names: [&str; 3], expert: usize| shape(&format!("{expert}.{}.weight", names[2]));
                let names = PROJECTIONS.into_iter().find(|names| down(*names, 0).is_some())?;
                let &[hidden, width] = down(names, 0)? else { return None };
                let count = (0..).take_while(|&expert| down(names, expert).is_some()).count();
                (count, hidden, width, Storage::OneByOne(names))
            }
        };
        Some(Self { module: module.into(), count, hidden, width, storage })
    }

    pub fn is_fused(&self) -> bool {
        !matches!(self.storage, Storage::OneByOne(_))
    }

    /// One expert's share of a fused parameter, as `[out, in]`.
    fn matrix(&self, parameter: &str) -> [usize; 2] {
        if parameter == GATE_UP { [2 * self.width, self.hidden] } else { [self.hidden, self.width] }
    }

    /// Whether the factors of a fused parameter multiply to `[in, out]`, where their shapes tell.
    pub fn swapped_by_shape(&self, parameter: &str, pair: &Pair) -> Option<bool> {
        let [outputs, inputs] = self.matrix(parameter);
        let product = [*pair.b.shape().first()?, *pair.a.shape().last()?];
        let (plain, swapped) = (product == [outputs, inputs], product == [inputs, outputs]);
        (plain != swapped).then_some(swapped)
    }

    /// The same for square matrices, by the version of PEFT.
    pub fn swapped_by_version(&self, settings: &Settings) -> Result<bool> {
        let version = settings.version();
        let undecided = matches!(version, Some(([0, 18, 2..=u32::MAX] | [0, 19, 0 | 1], true)));
        Ok(match (&self.storage, version.map(|(release, _)| release)) {
            (Storage::Interleaved, release) if !undecided => release == Some([0, 19, 0]),
            (Storage::Fused | Storage::OneByOne(_), Some(release)) if !undecided => release < [0, 19, 1],
            (Storage::Transposed, _) => bail!(
                "the experts' matrices are square, and their layout in the adapter depends on the version of transformers";
                "merge into the base as that version's save_pretrained(save_original_format=False) writes it"
            ),
            _ => bail!(
                "the experts' matrices are square, and PEFT changed their layout in 0.19.1";
                "set peft_version in adapter_config.json to the release that trained the adapter"
            ),
        })
    }

    /// The deltas of a pair that covers all experts of a fused parameter.
    pub fn place_fused(
        &self,
        parameter: &str,
        pair: &Pair,
        rank: usize,
        scale: f32,
        swapped: bool,
    ) -> Result<Vec<Placed>> {
        let [outputs, inputs] = self.matrix(parameter);
        let [rows, columns] = if swapped { [inputs, outputs] } else { [outputs, inputs] };
        let all = rank.saturating_mul(self.count);
        super::bind::check_shapes(pair, &[all, columns], &[rows, all], rank)?;
        let a = pair.a.reshape(vec![self.count, rank, columns])?;
        // An expert owns every `count`th column of B, so each would read all of it.
        let b = held(pair.b.reshape(vec![rows, rank, self.count])?.permute(&[2, 0, 1])?);
        let mut placed = Vec::new();
        for expert in 0..self.count {
            let delta = Delta::new(b.select(0, expert)?, a.select(0, expert)?, scale);
            placed.extend(self.place(
                parameter,
                expert,
                if swapped { delta.transposed()? } else { delta },
            )?);
        }
        Ok(placed)
    }

    /// The shape of one expert's gate (0), up (1) or down (2) projection.
    pub fn projection(&self, projection: usize) -> [usize; 2] {
        if projection < 2 { [self.width, self.hidden] } else { [self.hidden, self.width] }
    }

    /// The delta of one expert's projection, in a fused checkpoint.
    pub fn place_one(&self, expert: usize, projection: usize, mut delta: Delta) -> Result<Vec<Placed>> {
        ensure!(expert < self.count, "the base has only {} experts", self.count);
        if projection < 2 {
            let mut halves = vec![delta.left.clone(); 2];
            halves[1 - projection] = Tensor::zeros(delta.left.dtype(), delta.left.shape().to_vec());
            let axis = usize::from(self.storage == Storage::Interleaved);
            delta.left = Tensor::concat(halves, axis)?.reshape(vec![2 * self.width, delta.rank()])?;
        }
        self.place(if projection < 2 { GATE_UP } else { DOWN }, expert, delta)
    }

    /// The stored tensors for a fused parameter that was saved whole.
    pub fn stored(&self, parameter: &str, tensor: &Tensor) -> Result<Vec<(String, Tensor)>> {
        let [outputs, inputs] = self.matrix(parameter);
        let whole = |tensor| Ok(vec![(format!("{}.{parameter}", self.module), tensor)]);
        let is_plain = tensor.shape() == [self.count, outputs, inputs];
        match self.storage {
            Storage::Transposed if is_plain && outputs != inputs => whole(tensor.permute(&[0, 2, 1])?),
            Storage::OneByOne(_) => {
                ensure!(
                    is_plain,
                    "{parameter} is {tensor:?}, and the base needs {:?}",
                    [self.count, outputs, inputs]
                );
                let parts = (0..self.count)
                    .flat_map(|expert| self.parts(parameter, expert).map(move |part| (expert, part)));
                parts
                    .map(|(expert, (name, rows))| Ok((name, tensor.select(0, expert)?.slice(0, rows)?)))
                    .collect()
            }
            _ => whole(tensor.clone()),
        }
    }

    /// Places an `[out, in]` delta of one expert's share of a fused parameter.
    fn place(&self, parameter: &str, expert: usize, delta: Delta) -> Result<Vec<Placed>> {
        let fused = |delta| Ok(vec![(format!("{}.{parameter}", self.module), Some(expert), delta)]);
        match self.storage {
            Storage::Fused => fused(delta),
            Storage::Transposed | Storage::Interleaved => fused(delta.transposed()?),
            Storage::OneByOne(_) => self
                .parts(parameter, expert)
                .map(|(name, rows)| Ok((name, None, delta.rows(rows)?)))
                .collect(),
        }
    }

    /// A delta of one expert's share of a stored fused parameter, as deltas of its projections.
    pub fn split(&self, parameter: &str, expert: usize, delta: Delta) -> Result<Vec<(String, Delta)>> {
        let mut delta = if self.storage == Storage::Fused { delta } else { delta.transposed()? };
        if self.storage == Storage::Interleaved && parameter == GATE_UP {
            let pairs = delta.left.reshape(vec![self.width, 2, delta.rank()])?;
            delta.left = pairs.permute(&[1, 0, 2])?.reshape(delta.left.shape().to_vec())?;
        }
        self.parts(parameter, expert).map(|(name, rows)| Ok((name, delta.rows(rows)?))).collect()
    }

    /// The tensors of one expert that a fused parameter stands for, with their rows in it.
    fn parts(
        &self,
        parameter: &str,
        expert: usize,
    ) -> impl Iterator<Item = (String, std::ops::Range<usize>)> {
        let names = if let Storage::OneByOne(names) = self.storage { names } else { PROJECTIONS[0] };
        let parts = match parameter {
            GATE_UP => vec![(names[0], 0..self.width), (names[1], self.width..2 * self.width)],
            _ => vec![(names[2], 0..self.hidden)],
        };
        parts.into_iter().map(move |(name, rows)| (format!("{}.{expert}.{name}.weight", self.module), rows))
    }
}
