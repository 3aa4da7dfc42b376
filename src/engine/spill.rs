//! Scratch files for what would make memory grow with the model or the calibration set.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::error::{AddContext, Result};
use crate::tensor::{ByteSource, DType, Tensor, crc_join};

/// A file that has no name, and so is gone however the process ends.
pub struct Spill {
    file: File,
    name: String,
    /// The length and CRC-32 of what was appended.
    size: AtomicU64,
    crc: AtomicU32,
}

impl Spill {
    pub fn new(folder: &Path) -> Result<Self> {
        let name = format!("a scratch file in {}", folder.display());
        let file = tempfile::tempfile_in(folder).context(&name)?;
        Ok(Self { file, name, size: 0.into(), crc: 0.into() })
    }

    /// The same tensor, from the end of this file.
    pub fn keep(self: &Arc<Self>, tensor: Tensor) -> Result<Tensor> {
        self.append(&tensor.to_bytes()?, tensor.dtype())?.reshape(tensor.shape().to_vec())
    }

    /// Some elements as a tensor of one axis, from the end of this file.
    pub fn append(self: &Arc<Self>, bytes: &[u8], dtype: DType) -> Result<Tensor> {
        let offset = self.size.fetch_add(bytes.len() as u64, Relaxed);
        self.file.write_all_at(bytes, offset).context(&self.name)?;
        self.crc.store(crc_join(self.crc.load(Relaxed), crc32fast::hash(bytes), bytes.len() as u64), Relaxed);
        Tensor::stored(self.clone(), offset, dtype, vec![bytes.len() / dtype.size()])
    }

    /// Writes values from number `first` on.
    pub fn put(&self, first: usize, values: &[f32]) -> Result<()> {
        self.file.write_all_at(bytemuck::cast_slice(values), first as u64 * 4).context(&self.name)
    }

    pub fn get(&self, first: usize, values: &mut [f32]) -> Result<()> {
        self.read_at(first as u64 * 4, bytemuck::cast_slice_mut(values))
    }
}

/// Where a job keeps its scratch files: the nearest folder that exists above the destination, which is
/// likely on the same disk.
pub fn scratch_folder(destination: &Path) -> Result<PathBuf> {
    let absolute = std::path::absolute(destination).context(destination.display())?;
    let folder = absolute.ancestors().skip(1).find(|folder| folder.is_dir());
    folder.map(Path::to_owned).with_context(|| format!("there is no folder above {}", destination.display()))
}

impl ByteSource for Spill {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(out, offset).context(&self.name)
    }

    fn version(&self) -> String {
        format!("scratch {} {:08x}", self.size(), self.crc.load(Relaxed))
    }
}
