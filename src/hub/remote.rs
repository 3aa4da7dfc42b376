//! A file that stays on the Hub, read through ranged requests.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::client::{Client, Link};
use super::listing::Listed;
use crate::error::{AddContext, Result, ensure};
use crate::format::safetensors::HEADER_START;
use crate::tensor::Source;

/// Weights are fetched in blocks, since a tile or a row is too little for a request.
const BLOCK: u64 = 4 << 20;
const MOST_BLOCKS: usize = 24;
/// Reading a large file from its start for every block would never end.
const MOST_SKIPPED: u64 = 32 << 20;

struct Block {
    /// The hash of its file.
    blob: String,
    number: u64,
    /// Fetched by the first thread that wants it, while the others wait.
    bytes: OnceLock<Result<Vec<u8>>>,
}

/// The blocks used last, of all files, oldest first.
static RECENT: Mutex<VecDeque<Arc<Block>>> = Mutex::new(VecDeque::new());

pub struct RemoteFile {
    client: Arc<Client>,
    link: Link,
    file: Listed,
}

impl RemoteFile {
    pub fn new(client: Arc<Client>, commit: &str, file: Listed) -> Self {
        Self { link: client.link(commit, &file.path), client, file }
    }

    fn request(&self, offset: u64, mut out: &mut [u8]) -> Result<()> {
        let range = offset..offset + out.len() as u64;
        let keep = |bytes: &[u8]| Ok(std::io::Write::write_all(&mut out, bytes)?);
        self.client.read(&self.link, self.size(), range, MOST_SKIPPED, keep).with_context(|| self.name())
    }

    fn block(&self, number: u64) -> Arc<Block> {
        let mut recent = RECENT.lock().unwrap_or_else(PoisonError::into_inner);
        let known = recent.iter().rposition(|block| block.number == number && block.blob == self.file.blob);
        let new = || Arc::new(Block { blob: self.file.blob.clone(), number, bytes: OnceLock::new() });
        let block = known.and_then(|index| recent.remove(index)).unwrap_or_else(new);
        if recent.len() == MOST_BLOCKS {
            recent.pop_front();
        }
        recent.push_back(block.clone());
        block
    }
}

impl Source for RemoteFile {
    fn name(&self) -> String {
        format!("{}/{}", self.client.id, self.file.path)
    }

    fn size(&self) -> u64 {
        self.file.size
    }

    fn read_at(&self, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        ensure!(offset.saturating_add(out.len() as u64) <= self.size(), "{} ends early", self.name());
        // Whoever reads a header may want nothing else.
        if offset <= HEADER_START || !self.file.path.ends_with(".safetensors") {
            return self.request(offset, out);
        }
        while !out.is_empty() {
            let (block, start) = (self.block(offset / BLOCK), offset / BLOCK * BLOCK);
            let bytes = block.bytes.get_or_init(|| {
                let mut bytes = vec![0; BLOCK.min(self.size() - start) as usize];
                self.request(start, &mut bytes).map(|()| bytes)
            });
            let mut rest = &bytes.as_ref().map_err(Clone::clone)?[(offset - start) as usize..];
            let copied = std::io::Read::read(&mut rest, out)?;
            (offset, out) = (offset + copied as u64, &mut out[copied..]);
        }
        Ok(())
    }

    fn version(&self) -> String {
        format!("{} {}", self.file.blob, self.size())
    }
}
