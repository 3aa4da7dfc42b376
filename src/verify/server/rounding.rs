//! Rounds a pass as a serving engine does, to learn how far that alone moves a model's results.
//!
//! An [`Arithmetic`] is what the checkpoint's config tells an engine to compute in. A [`RoundingDevice`]
//! applies it around another device's operations. It does not repeat an engine's errors, only their size:
//! that depends on the model, most of all where a near tie in a router lets rounding choose another expert.

use std::cell::Cell;
use std::collections::HashSet;
use std::fmt;
use std::ops::Range;

use rayon::prelude::*;
use serde_json::Value;

use crate::checkpoint::module_of;
use crate::device::{
    Activation, Attention, BlockChoice, ChannelDeltaRule, DeltaRule, Device, Entries, Glu, HeadLayout, Heads,
    KeyPools, Linear, Matrix, Norm, Precision, Rope, Router, RunPooling, StateSpace, StreamWeights,
    WindowAttention,
};
use crate::error::Result;
use crate::model::Network;
use crate::open::Model;
use crate::tensor::Tensor;

/// The number formats of activations, from the finest to the coarsest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Number {
    Bf16,
    Fp8,
    /// With a scale for each token, or one for all.
    Int8,
    StaticInt8,
    /// E2M1, with a scale for every 16 values.
    Fp4,
}

/// What is coarser than bf16. That is assumed of all else, since no reply tells what the server computes in.
#[derive(Default)]
pub struct Arithmetic {
    /// Of the inputs of quantized linear layers.
    quantized: Option<Number>,
    /// Of keys and values.
    cache: Option<Number>,
}

impl Arithmetic {
    pub fn of(model: &Model) -> Self {
        let Some(quantization) = &model.quantization else { return Self::default() };
        let has_cache_scales = quantization.extras.keys().any(|name| name.ends_with("k_scale"));
        let declared = Self::declared(quantization.declared());
        Self { cache: declared.cache.or(has_cache_scales.then_some(Number::Fp8)), ..declared }
    }

    /// How many times the noise a server's error may be. docs/server.md has the measurements behind it.
    pub fn margin(&self) -> f64 {
        // Engines round to bf16 in more places than we do. Quantized activations outweigh all of those.
        if self.quantized.is_some() { 2.0 } else { 3.0 }
    }

    /// From a `quantization_config`.
    fn declared(block: &Value) -> Self {
        let groups = block["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        let by_groups = groups.filter_map(|group| Number::declared(&group["input_activations"])).max();
        // The methods that quantize activations without saying so.
        let by_method = match (block["quant_algo"].as_str(), block["quant_method"].as_str()) {
            (Some("NVFP4" | "MIXED_PRECISION"), _) => Some(Number::Fp4),
            (Some("FP8"), _) | (_, Some("fp8" | "fbgemm_fp8" | "mxfp4" | "mxfp8")) => Some(Number::Fp8),
            _ => None,
        };
        Self { quantized: by_groups.or(by_method), cache: Number::declared(&block["kv_cache_scheme"]) }
    }
}

impl fmt::Display for Arithmetic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quantized = self.quantized.map(|number| format!(", {} activations", number.name()));
        let cache = self.cache.map(|number| format!(", {} cache", number.name()));
        write!(f, "bf16{}{}", quantized.unwrap_or_default(), cache.unwrap_or_default())
    }
}

impl Number {
    /// From compressed-tensors' arguments, such as `{"num_bits": 8, "type": "float"}`.
    fn declared(arguments: &Value) -> Option<Self> {
        let arguments = Some(arguments).filter(|arguments| arguments.is_object())?;
        match (arguments["num_bits"].as_u64().unwrap_or(8), arguments["type"] == "float") {
            (9.., _) => None,
            (8, true) => Some(Self::Fp8),
            (8, false) if arguments["strategy"] == "token" => Some(Self::Int8),
            (8, false) => Some(Self::StaticInt8),
            _ => Some(Self::Fp4),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Fp8 => "FP8",
            Self::Int8 | Self::StaticInt8 => "INT8",
            Self::Fp4 => "FP4",
        }
    }

    /// Rounds rows of `columns` values. A float's relative error does not depend on its scale.
    fn round(self, values: &mut [f32], columns: usize) {
        let to_bits = |bits| move |run: &mut [f32]| run.iter_mut().for_each(|x| *x = with_mantissa(*x, bits));
        let to_int8 = |run: &mut [f32]| round_scaled(run, 127.0, f32::round);
        let e2m1 = |x: f32| if x.abs() < 1.0 { (2.0 * x).round() / 2.0 } else { with_mantissa(x, 1) };
        match self {
            Self::Bf16 => values.par_chunks_mut(columns).for_each(to_bits(7)),
            Self::Fp8 => values.par_chunks_mut(columns).for_each(to_bits(3)),
            Self::Int8 => values.par_chunks_mut(columns).for_each(to_int8),
            Self::StaticInt8 => to_int8(values),
            Self::Fp4 => values.par_chunks_mut(16).for_each(|group| round_scaled(group, 6.0, e2m1)),
        }
    }
}

pub fn to_bf16(value: f32) -> f32 {
    with_mantissa(value, 7)
}

/// The nearest float that has this many bits after its leading one.
fn with_mantissa(value: f32, bits: u32) -> f32 {
    let step = 1u32 << (23 - bits);
    if value.is_finite() { f32::from_bits((value.to_bits() + step / 2) & !(step - 1)) } else { value }
}

/// Rounds values under the scale that takes the largest of them to `top`.
fn round_scaled(values: &mut [f32], top: f32, round: impl Fn(f32) -> f32) {
    let scale = values.iter().fold(f32::MIN_POSITIVE, |largest, value| largest.max(value.abs() / top));
    values.iter_mut().for_each(|value| *value = round(*value / scale) * scale);
}

/// Rounds what goes into and comes out of each linear layer, the heads, and the residual stream.
pub struct RoundingDevice<'a> {
    device: &'a dyn Device,
    arithmetic: &'a Arithmetic,
    /// The [`Tensor::id`] of each weight that the checkpoint holds quantized.
    quantized: HashSet<usize>,
    /// How many experts got no token, and how many there were.
    experts: Cell<[usize; 2]>,
}

impl<'a> RoundingDevice<'a> {
    pub fn new(device: &'a dyn Device, arithmetic: &'a Arithmetic, model: &Model, network: &Network) -> Self {
        let is_quantized = |name: &str| {
            // `experts.3.up_proj.weight` may lie in a tensor that holds all the experts.
            let stacked = format!("{}.down_proj", module_of(module_of(module_of(name))));
            let weights = model.quantization.as_ref().map(|quantization| &quantization.weights);
            weights.is_some_and(|weights| weights.contains_key(name) || weights.contains_key(&stacked))
        };
        let projections = network.layers.iter().flat_map(|layer| layer.projections());
        let quantized = projections
            .filter(|projection| projection.parts.iter().any(|part| is_quantized(&part.name)))
            .map(|projection| projection.linear.weight.id())
            .collect();
        Self { device, arithmetic, quantized, experts: Cell::default() }
    }

    /// How many experts got no token in its pass, and of how many.
    pub fn unreached_experts(&self) -> [usize; 2] {
        self.experts.get()
    }

    fn round(&self, x: &Matrix, number: Option<Number>) -> Result<Matrix> {
        let mut values = self.device.values(x)?;
        number.unwrap_or(Number::Bf16).round(&mut values, x.columns);
        self.device.upload(&values, x.columns)
    }
}

/// Methods that the other device answers as they are.
macro_rules! unchanged {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {
        $(fn $name(&self, $($argument: $kind),*) -> $result {
            self.device.$name($($argument),*)
        })*
    };
}

impl Device for RoundingDevice<'_> {
    fn grouped_linear(&self, x: &Matrix, groups: &[(usize, &Linear)]) -> Result<Matrix> {
        let is_quantized = groups.iter().any(|(_, linear)| self.quantized.contains(&linear.weight.id()));
        let x = self.round(x, self.arithmetic.quantized.filter(|_| is_quantized))?;
        self.round(&self.device.grouped_linear(&x, groups)?, None)
    }

    fn add(&self, x: &mut Matrix, y: &Matrix) -> Result<()> {
        self.device.add(x, y)?;
        *x = self.round(x, None)?;
        Ok(())
    }

    fn write_streams(
        &self,
        x: &mut Matrix,
        change: &Matrix,
        gains: &Matrix,
        mixing: Option<&Matrix>,
    ) -> Result<()> {
        self.device.write_streams(x, change, gains, mixing)?;
        *x = self.round(x, None)?;
        Ok(())
    }

    fn pack_heads(&self, x: &Matrix, layout: &HeadLayout, rope: &Rope, length: usize) -> Result<Heads> {
        self.device.pack_heads(&self.round(x, self.arithmetic.cache)?, layout, rope, length)
    }

    fn choose_experts(&self, logits: &Matrix, router: &Router) -> Result<(Vec<u32>, Vec<f32>)> {
        let (chosen, weights) = self.device.choose_experts(logits, router)?;
        let reached = HashSet::<&u32>::from_iter(&chosen).len();
        self.experts.update(|[unreached, all]| [unreached + router.experts - reached, all + router.experts]);
        Ok((chosen, weights))
    }

    unchanged! {
        fn name() -> String;
        fn precision() -> Precision;
        fn schedule(weights: Vec<Tensor>) -> ();
        fn finish() -> Result<()>;
        fn upload(values: &[f32], columns: usize) -> Result<Matrix>;
        fn download(x: &Matrix, out: &mut [f32]) -> Result<()>;
        fn norm(x: &Matrix, norm: &Norm) -> Result<Matrix>;
        fn gate(x: &mut Matrix, gate: &Matrix, activation: Activation) -> Result<()>;
        fn glu(x: &Matrix, glu: Glu) -> Result<Matrix>;
        fn clamped_swiglu(x: &Matrix, limit: f32) -> Result<Matrix>;
        fn squared_relu(x: &Matrix) -> Result<Matrix>;
        fn scale_columns(x: &mut Matrix, factors: &[f32]) -> Result<()>;
        fn pick_columns(x: &Matrix, beside: Option<&Matrix>, columns: &[u32]) -> Result<Matrix>;
        fn pick_rows(x: &Matrix, rows: &[u32]) -> Result<Matrix>;
        fn mix_rows(x: &Matrix, rows: &[u32], weights: &[f32], each: usize) -> Result<Matrix>;
        fn attend(heads: &Heads, attention: &Attention) -> Result<Matrix>;
        fn select_keys(heads: &Heads, weights: &Matrix, keep: usize) -> Result<Matrix>;
        fn choose_blocks(x: &Matrix, layout: &HeadLayout, rope: &Rope, choice: &BlockChoice, length: usize) -> Result<Matrix>;
        fn gate_by_keys(keys: &Matrix, queries: &Matrix, values: &Matrix) -> Result<Matrix>;
        fn rotate(x: &mut Matrix, size: usize, rope: &Rope) -> Result<()>;
        fn pool_runs(x: &Matrix, pooling: &RunPooling, length: usize) -> Result<Matrix>;
        fn select_entries(
            queries: &Matrix, weights: &Matrix, entries: Entries, keep: usize, length: usize
        ) -> Result<Matrix>;
        fn attend_window(
            queries: &Matrix, keys: &Matrix, attention: &WindowAttention, length: usize
        ) -> Result<Matrix>;
        fn select_pools(
            queries: &Matrix, keys: &Matrix, gates: &Matrix, weights: &Matrix, pools: &KeyPools, length: usize
        ) -> Result<Matrix>;
        fn convolve(x: &Matrix, taps: &Tensor, length: usize) -> Result<Matrix>;
        fn delta_rule(qkv: &Matrix, gates: &Matrix, rule: &DeltaRule, length: usize) -> Result<Matrix>;
        fn channel_delta_rule(
            qkv: &Matrix, alpha: &Matrix, beta: &Matrix, rule: &ChannelDeltaRule, length: usize
        ) -> Result<Matrix>;
        fn state_space(x: &Matrix, space: &StateSpace, length: usize) -> Result<Matrix>;
        fn stream_weights(x: &Matrix, logits: &Matrix, weights: &StreamWeights) -> Result<Matrix>;
        fn read_streams(x: &Matrix, weights: &Matrix) -> Result<Matrix>;
        fn add_gram(x: &Matrix, rows: Range<usize>, sum: &mut [f32]) -> Result<()>;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Arithmetic, Number};

    #[test]
    fn a_config_tells_the_arithmetic() {
        let with_inputs = |inputs| json!({"config_groups": {"group_0": {"input_activations": inputs}}});
        for (block, words) in [
            (json!({"quant_method": "awq"}), "bf16"),
            (json!({"quant_method": "fp8"}), "bf16, FP8 activations"),
            (json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}), "bf16, FP4 activations"),
            (json!({"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}), "bf16"),
            (json!({"kv_cache_scheme": {"num_bits": 8, "type": "float"}}), "bf16, FP8 cache"),
            (with_inputs(json!(null)), "bf16"),
            (
                with_inputs(json!({"num_bits": 8, "type": "int", "strategy": "token"})),
                "bf16, INT8 activations",
            ),
            (with_inputs(json!({"num_bits": 4, "type": "float"})), "bf16, FP4 activations"),
        ] {
            assert_eq!(Arithmetic::declared(&block).to_string(), words);
        }
    }

    #[test]
    fn each_format_rounds_to_its_own_grid() {
        let rounded = |number: Number, mut values: [f32; 4]| {
            number.round(&mut values, 2);
            values
        };
        let values = [0.1234567, -3.3333, 1000.1, 7e-3];
        assert_eq!(rounded(Number::Bf16, values), values.map(|x| half::bf16::from_f32(x).to_f32()));
        assert_eq!(rounded(Number::Fp8, [1.05, 1.07, -430.0, 0.0]), [1.0, 1.125, -416.0, 0.0]);
        assert_eq!(rounded(Number::Int8, [127.0, 1.4, 254.0, 2.8]), [127.0, 1.0, 254.0, 2.0]);
        assert_eq!(rounded(Number::StaticInt8, [128.0, 1.4, 254.0, 0.8]), [128.0, 2.0, 254.0, 0.0]);
        assert_eq!(rounded(Number::Fp4, [12.0, 9.0, -2.9, 0.7]), [12.0, 8.0, -3.0, 1.0]);
    }
}
