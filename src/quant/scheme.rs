//! A codec in a container: all that it takes to write a quantized weight.

use std::fmt;

use serde::Serialize;

use super::kernels::{e4m3, nvfp4};
use super::{Codec, Container, Encoding, Exponent, Packed, Strategy};
use crate::checkpoint::{Tensors, module_of};
use crate::error::{Result, ensure};
use crate::option::{GROUP_SIZE, IGNORE};
use crate::tensor::{DType, Tensor};

/// The most rows of stacked experts that are encoded together.
const STACKED_BAND: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Scheme {
    #[serde(flatten)]
    pub codec: Codec,
    pub container: Container,
    /// Whether each layer's inputs have a scale from calibration.
    pub static_inputs: bool,
    /// Whether the KV cache is declared FP8, with scales from calibration.
    pub kv_cache: bool,
}

impl Scheme {
    /// With no scales from calibration.
    pub fn new(codec: Codec, container: Container) -> Self {
        Self { codec, container, static_inputs: false, kv_cache: false }
    }

    /// The same for a family whose loaders take its experts stacked, which they do only in MXFP4.
    pub fn for_stacked_experts(self) -> Self {
        match self.codec {
            Codec::Mxfp4 { .. } => Self {
                codec: Codec::Mxfp4 { exponent: Exponent::Covering },
                container: Container::Blocks,
                ..self
            },
            _ => self,
        }
    }

    /// Whether it holds a layer's experts as one tensor, and nothing else.
    pub fn is_stacked(&self) -> bool {
        self.container == Container::Blocks
    }

    /// Whether its layers can have a static scale of their inputs. Engines take none beside blocks.
    pub fn takes_static_inputs(&self) -> bool {
        match self.codec {
            Codec::Fp8(fp8) => !matches!(fp8.strategy, Strategy::Block(_)),
            codec => matches!(codec, Codec::Nvfp4 { .. }),
        }
    }

    pub fn has_static_scales(&self) -> bool {
        self.static_inputs || self.kv_cache
    }

    /// Fails unless a weight of this shape can be written so.
    pub fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        let rank = if self.is_stacked() { 3 } else { 2 };
        ensure!(
            shape.len() == rank && !shape.contains(&0),
            "{name}: {self} cannot hold a tensor of the shape {shape:?}";
            "leave it out with {IGNORE}"
        );
        let Some(group) = self.codec.group() else { return Ok(()) };
        let is_chosen = matches!(self.codec, Codec::Int4(_));
        let way_out = if is_chosen { format!("choose a {GROUP_SIZE} that does, or ") } else { String::new() };
        ensure!(
            group > 0 && shape[1].is_multiple_of(group),
            "{name}: groups of {group} do not divide its {} input columns", shape[1];
            "{way_out}leave it out with {IGNORE}"
        );
        Ok(())
    }

    /// The codes and scales of a weight, lazily.
    pub fn encode(&self, name: &str, weight: &Tensor, encoding: &Encoding) -> Result<Packed> {
        self.check(name, weight.shape())?;
        let &[experts, columns, rows] = weight.shape() else {
            return self.codec.encode(name, weight, encoding);
        };
        let matrix = weight.permute(&[0, 2, 1])?.reshape(vec![experts * rows, columns])?;
        // The rows are columns of the source: a band must be wide to be read at any speed.
        let band_rows = (1..=rows.min(STACKED_BAND)).rfind(|&len| rows.is_multiple_of(len));
        self.codec.encode(name, &matrix, &Encoding { band_rows, ..encoding.clone() })
    }

    /// The tensors that stand in a checkpoint for the weight `name` of the given shape.
    pub fn store(&self, name: &str, shape: &[usize], packed: Packed) -> Result<Tensors> {
        self.container.store(self.codec, name, shape, packed)
    }

    /// The static scale of the inputs to the weight `name`, from their largest magnitude.
    pub fn input_scale(&self, name: &str, amax: f32) -> Result<(String, Tensor)> {
        let (leaf, scale) = match self.codec {
            Codec::Nvfp4 { .. } => ("input_global_scale", nvfp4::global_scale::<f32>(amax, e4m3::LARGEST)),
            _ => ("input_scale", fp8_scale(amax)),
        };
        Ok((format!("{}.{leaf}", module_of(name)), number(scale)?))
    }

    /// The scales of one attention's cache, from the largest magnitudes of its keys and of its values.
    pub fn cache_scales(&self, attention: &str, [keys, values]: [f32; 2]) -> Result<Tensors> {
        let scale = |leaf: &str, amax: f32| Ok((format!("{attention}.{leaf}"), number(fp8_scale(amax))?));
        [scale("k_scale", keys), scale("v_scale", values)].into_iter().collect()
    }
}

fn fp8_scale(amax: f32) -> f32 {
    let scale = amax / e4m3::LARGEST;
    if scale.is_normal() { scale } else { 1.0 }
}

fn number(value: f32) -> Result<Tensor> {
    Tensor::from_bytes(DType::F32, vec![1], value.to_le_bytes().into())
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.codec.fmt(f)
    }
}
