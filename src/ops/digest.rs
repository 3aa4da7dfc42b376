//! `zoo digest`.
