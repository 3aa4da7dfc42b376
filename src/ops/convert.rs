//! `zoo convert`.
