//! Quantized weights: INT4, FP8 and MXFP4.
//!
//! A [`Scheme`] encodes a weight lazily as [`Packed`] codes and scales, and names the tensors that
//! hold them. [`dequantize`] goes the other way for a whole checkpoint, and returns the
//! [`Quantization`] that can put a changed model back in the same form.

mod amax;
mod config;
mod decode;
mod encode;
mod importance;
mod kernels;
mod restore;
mod scheme;
mod skip;
mod stored;

pub use self::amax::SharedAmax;
pub use self::config::{quantization_config, with_quantization};
pub use self::decode::{Code, Decoder};
pub use self::encode::{Encoding, Packed, checked_finite};
pub use self::kernels::Grid;
pub use self::scheme::{Fp8, Int4, Method, Scheme, Strategy, module_of};
pub use self::skip::{SkipList, disagreements};
pub use self::stored::{Dequantized, Quantization, QuantizedWeight, dequantize};
