//! Quantized weights: INT4, FP8 and MXFP4.
//!
//! A [`Scheme`] encodes a weight lazily as [`Packed`] codes and scales, and names the tensors that
//! hold them. [`dequantize()`] goes the other way for a whole checkpoint, and returns the
//! [`Quantization`] that can put a changed model back in the same form.

mod amax;
mod audit;
mod config;
mod declaration;
mod decode;
mod dequantize;
mod encode;
mod importance;
mod input;
mod kernels;
mod loaders;
mod parts;
mod restore;
mod scheme;
mod skip;
mod stored;

pub use self::amax::SharedAmax;
pub use self::audit::{Module, Modules, disagreements, scale_faults, wrongly_skipped};
pub use self::config::{quantization_config, with_quantization};
pub use self::declaration::Declaration;
pub use self::dequantize::{Dequantized, dequantize};
pub use self::encode::Encoding;
pub use self::input::checked_finite;
pub use self::kernels::{Code, Grid};
pub use self::loaders::Loaders;
pub use self::scheme::{Fp8, Int4, Method, Packed, Scheme, Strategy};
pub use self::skip::SkipList;
pub use self::stored::{Quantization, QuantizedWeight};
