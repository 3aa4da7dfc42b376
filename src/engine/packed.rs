//! Keeps a plan's own bytes compressed. The headers and the index of a large model take up to 100 MB, and
//! repeat themselves so much that a twentieth is left.

/// Fewer are kept as they are.
const SMALLEST: usize = 16 << 10;
const ZSTD_LEVEL: i32 = 1;

#[derive(Debug)]
pub struct Packed {
    size: usize,
    pub(super) compressed: Box<[u8]>,
}

impl Packed {
    /// None if that is not worthwhile.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let compressed = (bytes.len() >= SMALLEST).then(|| zstd::bulk::compress(bytes, ZSTD_LEVEL))?.ok()?;
        Some(Self { size: bytes.len(), compressed: compressed.as_slice().into() })
    }

    pub(super) fn size(&self) -> u64 {
        self.size as u64
    }

    pub(super) fn unpack(&self) -> std::io::Result<Vec<u8>> {
        zstd::bulk::decompress(&self.compressed, self.size)
    }
}
