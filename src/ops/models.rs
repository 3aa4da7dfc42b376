//! `zoo models`.
