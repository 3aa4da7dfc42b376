//! `zoo inspect`.
