//! The checksums of deltas.

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use crate::error::{Result, ensure};
use crate::tensor::Tensor;

const SEAL_VERSION: u32 = 1;

/// A checksum in the making. It is read under the name that slime gives it.
#[derive(Clone)]
pub enum Checksum {
    Xxh3(Box<XxHash3_128>),
    Blake3(Box<blake3::Hasher>),
    Adler32(adler2::Adler32),
}

impl Default for Checksum {
    fn default() -> Self {
        Self::Xxh3(Box::default())
    }
}

impl Checksum {
    pub const DEFAULT: &str = "xxh3-128";

    pub fn named(name: &str) -> Option<Self> {
        match name {
            Self::DEFAULT => Some(Self::default()),
            "blake3" => Some(Self::Blake3(Box::default())),
            "adler32" => Some(Self::Adler32(adler2::Adler32::new())),
            _ => None,
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Xxh3(hasher) => hasher.write(bytes),
            Self::Blake3(hasher) => _ = hasher.update(bytes),
            Self::Adler32(hasher) => hasher.write_slice(bytes),
        }
    }

    pub fn hex(&self) -> String {
        match self {
            Self::Xxh3(hasher) => format!("{:032x}", hasher.finish_128()),
            Self::Blake3(hasher) => hasher.finalize().to_string(),
            Self::Adler32(hasher) => format!("{:08x}", hasher.checksum()),
        }
    }
}

/// One checksum of the whole model after a delta, changed tensors or not. Engines pass over it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seal {
    version: u32,
    model: String,
}

impl Seal {
    /// Takes each tensor in the order of the names, with the default [`Checksum`] of its bytes.
    pub fn of<'a>(tensors: impl IntoIterator<Item = ((&'a String, &'a Tensor), &'a str)>) -> Self {
        let mut model = Checksum::default();
        for ((name, tensor), sum) in tensors {
            model.update(format!("{name} {} {:?} {sum}\n", tensor.dtype(), tensor.shape()).as_bytes());
        }
        Self { version: SEAL_VERSION, model: model.hex() }
    }

    pub(super) fn checked(self) -> Result<Self> {
        let version = self.version;
        ensure!(version == SEAL_VERSION, "its seal has version {version}, and this zoo reads {SEAL_VERSION}"; "upgrade zoo");
        Ok(self)
    }
}
