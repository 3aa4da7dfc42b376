//! What a run writes: every output byte has its file and offset before the first is written.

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

#[derive(Clone, Debug)]
pub enum Span {
    Bytes(Vec<u8>),
    Tensor {
        /// What messages call it.
        name: String,
        tensor: Tensor,
        /// Offsets in the file that get the CRC-32 of the tensor's bytes, little-endian.
        crc_at: Vec<u64>,
    },
}
