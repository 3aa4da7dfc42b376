//! The operations of the library that write nothing: reading, verifying and digesting.

mod digest;
mod model;
mod verify;

pub use self::digest::{Digest, DigestCheck, DigestList};
pub use self::model::{MegatronOptions, Model, Written};
pub use self::verify::{Verification, Verify};
