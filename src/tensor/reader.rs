//! A tensor's bytes as a stream.

use std::io::{self, BufReader, Read};

use super::Tensor;

const BUFFERED: usize = 256 << 10;

pub struct Reader {
    tensor: Tensor,
    /// The next element.
    at: usize,
}

impl Tensor {
    /// Its bytes from first to last.
    pub fn reader(&self) -> BufReader<Reader> {
        BufReader::with_capacity(BUFFERED.min(self.bytes()).max(8), Reader { tensor: self.clone(), at: 0 })
    }
}

impl Read for Reader {
    /// Gives whole elements only. The buffer in front of it always has room for one.
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let size = self.tensor.dtype().size();
        let count = (out.len() / size).min(self.tensor.elements() - self.at);
        self.tensor.fill_flat(self.at, &mut out[..count * size]).map_err(io::Error::other)?;
        self.at += count;
        Ok(count * size)
    }
}
