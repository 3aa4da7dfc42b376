//! `zoo args`.
