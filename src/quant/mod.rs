//! Quantized weights.
//!
//! A [`Codec`] is arithmetic: it turns a matrix into [`Packed`] codes and scales, as INT4 in groups of
//! 128 does. A [`Container`] is how those lie on disk: their names, their packing and the config that
//! declares them. A [`Scheme`] is one of each. The same INT4 codes may be stored as compressed-tensors,
//! as AWQ or as GPTQ.
//!
//! [`dequantize()`] goes the other way for a whole checkpoint, and returns the [`Quantization`] that
//! can put a changed model back in the same form.

mod amax;
mod asked;
mod audit;
mod codec;
mod config;
mod container;
mod declaration;
mod declared;
mod decode;
mod dequantize;
mod encode;
mod importance;
mod input;
mod joint_blocks;
mod kernels;
mod loaders;
mod modelopt;
mod parts;
mod repack;
mod restore;
mod rounding;
mod scheme;
mod simulated;
mod skip;
mod stored;

pub use self::amax::SharedAmax;
pub use self::asked::Asked;
pub use self::audit::{Module, Modules, disagreements, scale_faults, wrongly_skipped};
pub use self::codec::{Codec, Exponent, Fp8, Int4, Method, Packed, Strategy};
pub use self::config::{quantization_config, with_inputs, with_quantization};
pub use self::container::Container;
pub use self::declaration::Declaration;
pub use self::dequantize::{Dequantized, dequantize};
pub use self::encode::Encoding;
pub use self::input::{checked_finite, is_open_bound};
pub use self::kernels::int4::range;
pub use self::kernels::{Code, Grid};
pub use self::loaders::{Engine, Loaders};
pub use self::rounding::Rounding;
pub use self::scheme::Scheme;
pub use self::skip::{Clash, SkipList};
pub use self::stored::{Quantization, QuantizedWeight};

/// The hint for a form that zoo does not read.
const PLAIN_WAY_OUT: &str = "start from the unquantized model";
