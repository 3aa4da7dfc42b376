//! Applies one change to a tensor, tile after tile.

use std::io::{self, BufReader, Read};

use zstd::stream::read::Decoder;

use super::xor;
use crate::error::{Error, Result, ensure};
use crate::format::delta::Change;
use crate::tensor::{Scratch, Tensor};

type Stream = Box<dyn Read>;

pub enum Patcher {
    Xor(Stream),
    Sparse(Sparse),
}

/// Places that rise, each with its new value.
pub struct Sparse {
    places: Stream,
    /// The bytes of a place.
    width: usize,
    values: Stream,
    /// The bytes of a value, which are also the unit of the places.
    size: usize,
    left: u64,
    /// The first byte of the next value.
    next: Option<u64>,
}

fn unpacked(frame: &Tensor) -> Result<Stream> {
    Ok(Box::new(BufReader::new(Decoder::with_buffer(frame.reader())?)))
}

fn read_number(stream: &mut Stream, width: usize) -> io::Result<u64> {
    let mut bytes = [0; 8];
    stream.read_exact(&mut bytes[..width]).map(|()| u64::from_le_bytes(bytes))
}

impl Patcher {
    /// `bytes` are those of the tensor.
    pub fn new(change: &Change, bytes: usize) -> Result<Self> {
        let mut sparse = match change {
            Change::Xor(frame) => return Ok(Self::Xor(unpacked(frame)?)),
            Change::Overwrite(frame) => {
                let (mut places, mut values) = (unpacked(frame)?, unpacked(frame)?);
                let left = read_number(&mut places, 4)?;
                ensure!(left <= bytes as u64, "it overwrites {left} bytes of {bytes}");
                io::copy(&mut values.by_ref().take(4 + 4 * left), &mut io::sink())?;
                Sparse { places, width: 4, values, size: 1, left, next: None }
            }
            Change::Sparse { indices, values, .. } => Sparse {
                places: Box::new(indices.reader()),
                width: indices.dtype().size(),
                values: Box::new(values.reader()),
                size: values.dtype().size(),
                left: indices.elements() as u64,
                next: None,
            },
        };
        sparse.advance()?;
        Ok(Self::Sparse(sparse))
    }

    /// Changes the next tile, whose first byte is number `start`.
    pub fn apply(&mut self, start: usize, tile: &mut [u8]) -> Result<()> {
        match self {
            Self::Xor(stream) => {
                let mut difference = Scratch::new(tile.len());
                stream.read_exact(&mut difference).map_err(|error| match error.kind() {
                    io::ErrorKind::UnexpectedEof => Error::new("the change is shorter than the tensor"),
                    _ => error.into(),
                })?;
                xor(tile, &difference);
            }
            Self::Sparse(sparse) => {
                while let Some(at) = sparse.next.filter(|at| *at < (start + tile.len()) as u64) {
                    sparse.values.read_exact(&mut tile[at as usize - start..][..sparse.size])?;
                    sparse.advance()?;
                }
            }
        }
        Ok(())
    }

    /// Fails if anything is left after the last tile.
    pub fn finish(self) -> Result<()> {
        let (Self::Xor(mut rest) | Self::Sparse(Sparse { values: mut rest, next: None, .. })) = self else {
            return Err(Error::new("the change has an index beyond the tensor"));
        };
        ensure!(rest.read(&mut [0])? == 0, "the change is longer than the tensor");
        Ok(())
    }
}

impl Sparse {
    fn advance(&mut self) -> Result<()> {
        let last = self.next.take();
        if self.left > 0 {
            self.left -= 1;
            let place = read_number(&mut self.places, self.width)?;
            self.next = Some(place.saturating_mul(self.size as u64));
            ensure!(last < self.next, "the change's indices do not rise");
        }
        Ok(())
    }
}
