//! Deltas: what changed in a model's stored tensors from one version to the next.
//!
//! An engine watches a folder, in which a trainer publishes one [`Version`] after another. [`slime`]'s are
//! folders of compressed bytes with checksums, and [`vllm`]'s are files of indices and values. Either holds
//! a [`Change`] for each tensor that differs. Neither says anything of the others, so zoo adds a [`Seal`].

mod checksum;
pub mod slime;
pub mod vllm;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::checksum::{Checksum, Seal};
use super::files::names_in;
use crate::error::{Result, ensure};
use crate::tensor::Tensor;

/// Whose form a delta has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeltaFormat {
    /// What slime and miles publish for SGLang: the folder `weight_v000001`.
    Slime,
    /// vLLM's `sparse_disk`: the file `patch-000000000001.safetensors`.
    Vllm,
}

/// The delta from version `number - 1` to `number`.
pub struct Version {
    pub path: PathBuf,
    pub number: u64,
    pub changes: BTreeMap<String, Change>,
    /// How the new bytes of each changed tensor are summed, and the sums. vLLM's form has none.
    pub checksums: Option<(Checksum, BTreeMap<String, String>)>,
    pub seal: Option<Seal>,
}

pub enum Change {
    /// A zstd frame of the new bytes XOR the old.
    Xor(Tensor),
    /// A zstd frame of a count, so many offsets, and so many new bytes.
    Overwrite(Tensor),
    /// New values at flat indices of a tensor of this shape.
    Sparse { shape: Vec<usize>, indices: Tensor, values: Tensor },
}

impl DeltaFormat {
    /// What a version is called in the folder that an engine watches.
    pub(crate) fn name(self, version: u64) -> String {
        match self {
            Self::Slime => format!("weight_v{version:06}"),
            Self::Vllm => format!("patch-{version:012}.safetensors"),
        }
    }

    /// The inverse of [`DeltaFormat::name`].
    pub(crate) fn version_of(self, path: &Path) -> Option<u64> {
        let name = path.file_name()?.to_str()?;
        let version = name.trim_matches(|c: char| !c.is_ascii_digit()).parse().ok()?;
        (self.name(version) == name).then_some(version)
    }
}

/// Whether a path is one version, and not a folder of them.
pub fn is_version(path: &Path) -> bool {
    !path.is_dir() || path.join(slime::INDEX).exists()
}

/// The numbers and paths of the versions in a folder, in their order.
pub fn versions_in(folder: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let numbered = |path: PathBuf| {
        let number = DeltaFormat::Slime.version_of(&path).or(DeltaFormat::Vllm.version_of(&path))?;
        Some((number, path))
    };
    let mut found = Vec::from_iter(names_in(folder)?.iter().filter_map(|name| numbered(folder.join(name))));
    ensure!(
        !found.is_empty(),
        "{} holds no delta", folder.display();
        "give {}, {}, or the folder that holds such versions", DeltaFormat::Slime.name(1), DeltaFormat::Vllm.name(1)
    );
    found.sort();
    Ok(found)
}

/// Reads one version's headers.
pub fn read(path: &Path) -> Result<Version> {
    if path.is_dir() { slime::read(path) } else { vllm::read(path) }
}
