//! `zoo forward`.
