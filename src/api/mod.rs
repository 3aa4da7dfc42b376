//! The library beside its jobs: a [`Model`] to read tensors from, [`Verify`] and [`Digest`].

mod model;

pub use self::model::{MegatronOptions, Model, Written};
pub use crate::digest::{Digest, DigestCheck, DigestList};
pub use crate::verify::{Verification, Verify};
