//! What a run writes: every output byte has its file and offset before the first is written.

use std::collections::HashSet;
use std::sync::Arc;

use super::packed::Packed;
use crate::error::{Result, ensure};
use crate::tensor::Tensor;

/// The files of an output folder. It is the same for the same input and options.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub files: Vec<PlannedFile>,
}

/// A file, as its spans end to end.
#[derive(Clone, Debug)]
pub struct PlannedFile {
    /// Relative to the output folder.
    pub path: String,
    pub spans: Vec<Span>,
}

/// A plan can have a million of these, so they are small and share what they can.
#[derive(Clone, Debug)]
pub enum Span {
    Bytes(Arc<Vec<u8>>),
    /// Bytes that hold no CRC, compressed.
    Packed(Arc<Packed>),
    /// So many zeros, which a new file has already.
    Gap(u64),
    Tensor {
        /// What messages call it.
        name: Arc<str>,
        tensor: Tensor,
        /// Offsets in the file that get the CRC-32 of the tensor's bytes, little-endian.
        crc_at: Option<[u64; 2]>,
    },
}

impl Plan {
    pub fn size(&self) -> u64 {
        self.files.iter().map(PlannedFile::size).sum()
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.files.iter().flat_map(|file| &file.spans).filter_map(|span| match span {
            Span::Tensor { tensor, .. } => Some(tensor),
            _ => None,
        })
    }

    /// Refuses paths that repeat or leave the output folder.
    pub(super) fn check_paths(&self) -> Result<()> {
        let mut seen = HashSet::new();
        for PlannedFile { path, .. } in &self.files {
            let inside = path.split('/').all(|name| !["", ".", ".."].contains(&name));
            ensure!(inside, "cannot write {path:?}: it is no path within the output folder");
            ensure!(seen.insert(path), "two files of the output would be called {path}");
        }
        Ok(())
    }
}

impl PlannedFile {
    /// A file whose content is known already.
    pub fn bytes(path: impl Into<String>, content: Vec<u8>) -> Self {
        Self { path: path.into(), spans: vec![Span::Bytes(content.into())] }
    }

    pub fn size(&self) -> u64 {
        self.spans.iter().map(Span::size).sum()
    }

    /// Each span with its offset.
    pub(super) fn placed(&self) -> impl Iterator<Item = (u64, &Span)> {
        self.spans.iter().scan(0, |at, span| Some((std::mem::replace(at, *at + span.size()), span)))
    }
}

impl Span {
    /// Its content, if the plan holds that.
    pub fn own_bytes(&self) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Bytes(bytes) => Ok(Some(bytes.to_vec())),
            Self::Packed(packed) => Ok(Some(packed.unpack()?)),
            Self::Gap(_) | Self::Tensor { .. } => Ok(None),
        }
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Packed(packed) => packed.size(),
            Self::Gap(length) => *length,
            Self::Tensor { tensor, .. } => tensor.bytes() as u64,
        }
    }
}
