//! Quantization schemes.
