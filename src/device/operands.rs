//! What the common operations of a [`Device`](super::Device) take and give.

use std::any::Any;
use std::ops::Range;

use crate::error::{AddContext, Result};
use crate::tensor::{DType, Tensor};

/// Memory whose form only the device that made it knows.
pub struct Storage(Box<dyn Any>);

impl Storage {
    pub fn new(content: impl Any) -> Self {
        Self(Box::new(content))
    }

    pub fn get<T: Any>(&self) -> Result<&T> {
        self.0.downcast_ref().context("a value belongs to another device")
    }

    pub fn get_mut<T: Any>(&mut self) -> Result<&mut T> {
        self.0.downcast_mut().context("a value belongs to another device")
    }
}

/// Row-major activations.
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub storage: Storage,
}

impl Matrix {
    /// The same values in rows of another length, which must divide their number.
    pub fn with_columns(self, columns: usize) -> Self {
        Self { rows: self.rows * self.columns / columns, columns, storage: self.storage }
    }
}

/// Queries, keys and values, packed as the device's attention wants them.
pub struct Heads {
    pub rows: usize,
    pub length: usize,
    pub query_heads: usize,
    pub key_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub storage: Storage,
}

#[derive(Clone, Debug)]
pub struct Linear {
    /// [out, in].
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

/// `x / sqrt(mean(x²) + epsilon) * scale`: RMSNorm. With a `bias` it is LayerNorm, which takes the
/// mean off first and adds the bias last.
#[derive(Clone, Debug)]
pub struct Norm {
    pub scale: Tensor,
    pub bias: Option<Tensor>,
    pub epsilon: f32,
}

impl Norm {
    /// An RMSNorm whose scale is all ones.
    pub fn weightless(size: usize, epsilon: f32) -> Result<Self> {
        let scale = Tensor::zeros(DType::F32, vec![size]).map(DType::F32, |scales| scales.fill(1.0))?;
        Ok(Self { scale, bias: None, epsilon })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Sigmoid,
    Silu,
    /// GELU by the error function.
    Gelu,
    /// GELU by its tanh approximation.
    GeluTanh,
    /// `x * sigmoid(1.702 x)`.
    QuickGelu,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Glu {
    pub activation: Activation,
    /// Infinite where nothing is clamped.
    pub limit: f32,
    pub offset: f32,
}

/// Where each head starts among the columns of a packed projection.
#[derive(Clone, Debug)]
pub struct HeadLayout {
    pub queries: Vec<u32>,
    pub keys: Vec<u32>,
    /// One for each key head, or none at all with a `value_size` of 0.
    pub values: Vec<u32>,
    /// The size of a query too.
    pub key_size: usize,
    pub value_size: usize,
    /// RMSNorms of one head, for queries and for keys.
    pub norms: Option<[Norm; 2]>,
}

/// Turns pair `i` of a head, `(a, b)`, into `(a cos - b sin, b cos + a sin)` where it stands.
#[derive(Clone, Debug)]
pub struct Rope {
    /// f32 [length, pairs, 2]: the cosine and sine of each position and pair. There may be no pairs.
    pub table: Tensor,
    /// Where the rotated part starts within a head.
    pub start: usize,
    /// Pairs are `(2i, 2i + 1)` rather than `(i, i + pairs)`.
    pub interleaved: bool,
}

pub struct Attention<'a> {
    /// Multiplies `query · key`.
    pub scale: f32,
    /// Scaled scores become `cap * tanh(score / cap)`. Sinks stay as they are.
    pub cap: Option<f32>,
    /// How many keys a query sees, its own included.
    pub window: Option<usize>,
    /// For each query head, a score that joins the softmax and has no value.
    pub sinks: Option<&'a Tensor>,
    /// From [`super::Device::select_keys`]: the only keys that each query sees.
    pub selected: Option<&'a Matrix>,
    /// The keys that each position sees, in place of those up to itself and of the window.
    /// A query that sees none gives zeros.
    pub ranges: Option<&'a [Range<usize>]>,
}

impl Attention<'_> {
    /// Causal, with none of the options.
    pub fn scaled(scale: f32) -> Self {
        Self { scale, cap: None, window: None, sinks: None, selected: None, ranges: None }
    }

    /// The keys that each position of a sequence sees.
    pub(super) fn keys_seen(&self, length: usize) -> Vec<Range<usize>> {
        let causal = |query: usize| (query + 1).saturating_sub(self.window.unwrap_or(length))..query + 1;
        self.ranges.map_or_else(|| (0..length).map(causal).collect(), <[_]>::to_vec)
    }
}

/// A range that is not empty, and has all the keys of these.
pub(super) fn hull(ranges: &[Range<usize>]) -> Range<usize> {
    let hull = ranges.iter().cloned().reduce(|hull, keys| hull.start.min(keys.start)..hull.end.max(keys.end));
    hull.filter(|hull| !hull.is_empty()).unwrap_or(0..1)
}

/// For each value head, from a zero state `S` [key_size, value_size], token by token:
/// `S *= exp(-exp(a_log) * softplus(alpha + dt_bias))`; `S += k ⊗ sigmoid(beta) * (v - k·S)`;
/// out `= q·S / sqrt(key_size)`. Before that, `q` and `k` are each divided by `sqrt(Σx² + 1e-6)`.
/// Consecutive value heads share a key head.
#[derive(Clone, Debug)]
pub struct DeltaRule {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub a_log: Tensor,
    pub dt_bias: Tensor,
}
