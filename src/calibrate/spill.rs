//! Scratch files for what would make memory grow with the model or the calibration set.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::engine::unique_name;
use crate::error::{AddContext, Result};
use crate::tensor::{ByteSource, Tensor, crc_join};

/// A file that has no name, and so is gone however the process ends.
pub struct Spill {
    file: File,
    name: String,
    /// The length and CRC-32 of what [`Spill::keep`] has appended.
    size: AtomicU64,
    crc: AtomicU32,
}

impl Spill {
    pub fn new(folder: &Path) -> Result<Self> {
        let name = format!("a scratch file in {}", folder.display());
        let path = folder.join(format!(".zoo-scratch-{}", unique_name()));
        let file = File::create_new(&path).context(&name)?;
        fs::remove_file(&path).context(&name)?;
        Ok(Self { file, name, size: 0.into(), crc: 0.into() })
    }

    /// The same tensor, from the end of this file.
    pub fn keep(self: &Arc<Self>, tensor: Tensor) -> Result<Tensor> {
        let bytes = tensor.to_bytes()?;
        let offset = self.size.fetch_add(bytes.len() as u64, Relaxed);
        self.file.write_all_at(&bytes, offset).context(&self.name)?;
        self.crc
            .store(crc_join(self.crc.load(Relaxed), crc32fast::hash(&bytes), bytes.len() as u64), Relaxed);
        Tensor::stored(self.clone(), offset, tensor.dtype(), tensor.shape().to_vec())
    }

    /// Writes values from number `first` on.
    pub fn put(&self, first: usize, values: &[f32]) -> Result<()> {
        self.file.write_all_at(bytemuck::cast_slice(values), first as u64 * 4).context(&self.name)
    }

    pub fn get(&self, first: usize, values: &mut [f32]) -> Result<()> {
        self.read_at(first as u64 * 4, bytemuck::cast_slice_mut(values))
    }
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
        format!("calibrated {} {:08x}", self.size(), self.crc.load(Relaxed))
    }
}
