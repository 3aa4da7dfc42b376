//! `zoo verify`.
