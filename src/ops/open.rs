//! `zoo open`.
