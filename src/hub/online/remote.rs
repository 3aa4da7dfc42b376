//! A file that stays on the Hub, read through ranged requests.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::checksum::Checksum;
use super::client::{Client, Link};
use super::listing::Listed;
use crate::error::{AddContext, Result, ensure};
use crate::format::hf;
use crate::format::safetensors::HEADER_START;
use crate::tensor::ByteSource;

/// Weights are fetched in blocks, since a tile or a row is too little for a request.
const BLOCK: u64 = 4 << 20;
const MOST_BYTES_KEPT: u64 = 96 << 20;
/// Up to this size, a tokenizer or the like is fetched as one block, so that its hash can be checked.
const LARGEST_CHECKED: u64 = 64 << 20;
/// Reading a large file from its start for every block would never end.
const MOST_SKIPPED: u64 = 32 << 20;

struct Block {
    /// The hash of its file.
    blob: String,
    range: Range<u64>,
    /// Fetched by the first thread that wants it, while the others wait.
    bytes: OnceLock<Result<Vec<u8>>>,
}

/// The blocks used last, of all files of a snapshot, oldest first.
#[derive(Default)]
pub struct Blocks(Mutex<VecDeque<Arc<Block>>>);

impl Blocks {
    fn get(&self, blob: &str, range: Range<u64>) -> Arc<Block> {
        let mut recent = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = recent.iter().rposition(|block| block.range == range && block.blob == blob);
        let new = || Arc::new(Block { blob: blob.into(), range, bytes: OnceLock::new() });
        let block = known.and_then(|index| recent.remove(index)).unwrap_or_else(new);
        recent.push_back(block.clone());
        while recent.iter().map(|block| block.range.end - block.range.start).sum::<u64>() > MOST_BYTES_KEPT {
            recent.pop_front();
        }
        block
    }
}

pub struct RemoteFile {
    client: Arc<Client>,
    blocks: Arc<Blocks>,
    link: Link,
    file: Listed,
    is_one_block: bool,
}

impl RemoteFile {
    pub fn new(client: Arc<Client>, blocks: Arc<Blocks>, commit: &str, file: Listed) -> Self {
        let is_weights = !file.path.ends_with(".json") && !hf::is_side_file(&file.path);
        let is_one_block = file.size <= LARGEST_CHECKED && !is_weights && !hf::is_other_weights(&file.path);
        Self { link: client.link(commit, &file.path), client, blocks, file, is_one_block }
    }

    fn request(&self, offset: u64, mut out: &mut [u8]) -> Result<()> {
        let range = offset..offset + out.len() as u64;
        let keep = |bytes: &[u8]| Ok(std::io::Write::write_all(&mut out, bytes)?);
        self.client.read(&self.link, self.size(), range, MOST_SKIPPED, keep).with_context(|| self.name())
    }

    /// A block that is a whole file is checked.
    fn fetch(&self, range: &Range<u64>) -> Result<Vec<u8>> {
        let length = range.end - range.start;
        let mut bytes = vec![0; length as usize];
        self.request(range.start, &mut bytes)?;
        if length == self.size() {
            let mut checksum = Checksum::new(self.file.hash, length);
            checksum.update(&bytes);
            checksum.check(&self.file.blob).with_context(|| self.name())?;
        }
        Ok(bytes)
    }
}

impl ByteSource for RemoteFile {
    fn name(&self) -> String {
        format!("{}/{}", self.client.id, self.file.path)
    }

    fn size(&self) -> u64 {
        self.file.size
    }

    fn is_whole_file(&self) -> bool {
        true
    }

    fn read_at(&self, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        ensure!(offset.saturating_add(out.len() as u64) <= self.size(), "{} ends early", self.name());
        // Whoever reads a header may want nothing else.
        if !self.is_one_block && (offset <= HEADER_START || !self.file.path.ends_with(".safetensors")) {
            return self.request(offset, out);
        }
        let length = if self.is_one_block { self.size() } else { BLOCK };
        while !out.is_empty() {
            let start = offset / length * length;
            let block =
                self.blocks.get(&self.file.blob, start..self.size().min(start.saturating_add(length)));
            let bytes = block.bytes.get_or_init(|| self.fetch(&block.range));
            let mut rest = &bytes.as_ref().map_err(Clone::clone)?[(offset - start) as usize..];
            let copied = std::io::Read::read(&mut rest, out)?;
            offset += copied as u64;
            out = &mut out[copied..];
        }
        Ok(())
    }

    fn version(&self) -> String {
        format!("{} {}", self.file.blob, self.size())
    }
}
