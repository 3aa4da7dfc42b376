//! `zoo quantize`.
