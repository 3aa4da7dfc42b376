//! `zoo merge`.
