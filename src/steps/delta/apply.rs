//! Applies a chain of deltas to a base, and checks the result before any of it is written.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::patcher::Patcher;
use super::{Spills, ZSTD_LEVEL, tile_bytes, tiles, xor};
use crate::checkpoint::Tensors;
use crate::context::{self, Task, check_cancelled};
use crate::engine::{Spill, visit_each};
use crate::error::{AddContext, Error, Result, bail, ensure};
use crate::format::delta::{self, Change, Checksum, Seal, Version, slime};
use crate::tensor::{DType, Scratch, Tensor, settle};

const WRONG_BASE: &str = "give the checkpoint that the first delta was made from, and every version after it";

/// Versions that follow each other. There is at least one.
pub struct Chain(Vec<Version>);

impl Chain {
    /// Reads the deltas' headers, and holds them against the `base`, which lies in `folder`.
    pub fn open(paths: &[PathBuf], folder: &Path, base: &Tensors) -> Result<Self> {
        let (noted, mut versions) = (slime::read_state(folder)?, Vec::new());
        for path in paths {
            if delta::is_version(path) {
                versions.push(delta::read(path)?);
                continue;
            }
            for (_, path) in delta::versions_in(path)?.iter().filter(|(number, _)| Some(*number) > noted) {
                versions.push(delta::read(path)?);
            }
        }
        ensure!(!versions.is_empty(), "there is no delta after the base's version");
        let mut at = noted.map(|number| (number, folder));
        for version in &versions {
            let (path, needed) = (version.path.display(), version.number - 1);
            if let Some((number, previous)) = at.filter(|(number, _)| *number != needed) {
                bail!(
                    "{path} builds on version {needed}, and {} is version {number}", previous.display();
                    "give every version in order, with no gap"
                );
            }
            check_fit(version, base).context(path).map_err(|error| error.hint(WRONG_BASE))?;
            at = Some((version.number, &version.path));
        }
        Ok(Self(versions))
    }

    pub fn changed(&self) -> BTreeSet<&String> {
        self.0.iter().flat_map(|version| version.changes.keys()).collect()
    }

    /// The last version that has a seal. That vouches for the base, and for the versions before it.
    fn sealed(&self) -> Option<usize> {
        self.0.iter().rposition(|version| version.seal.is_some())
    }

    /// On what no seal vouches for.
    pub fn warnings(&self) -> Option<String> {
        let unsealed = &self.0[self.sealed().map_or(0, |index| index + 1)..];
        let path = unsealed.iter().find(|version| version.checksums.is_none())?.path.display();
        Some(format!("{path} has no checksum, so nothing shows that it is whole, or was made from this base"))
    }

    pub fn notes(&self) -> Vec<String> {
        let (first, last) = (&self.0[0], &self.0[self.0.len() - 1]);
        let mut notes = vec![format!("went from version {} to version {}", first.number - 1, last.number)];
        notes.extend(match (&last.seal, &last.checksums) {
            (Some(_), None) => {
                Some("vLLM's format has no checksum; the result is held to the seal that zoo added".into())
            }
            (None, Some(_)) => Some("the checksums cover only the tensors that changed".into()),
            _ => None,
        });
        notes
    }

    /// The side file by which the result knows its version.
    pub fn state_file(&self) -> Result<(String, Tensor)> {
        slime::state_file(self.0[self.0.len() - 1].number)
    }

    /// Reads the base once, and gives the lazy result if every checksum holds.
    pub fn apply(&self, base: &Tensors, scratch: &Path) -> Result<Tensors> {
        let spills = Spills::new(scratch)?;
        let (named, sizes): (Vec<_>, Vec<_>) = base.iter().map(|named| (named, named.1.bytes())).unzip();
        let results = context::during(Task::Reading, |progress| {
            visit_each(&sizes, progress, |index| self.apply_to(named[index], spills.of(index)))
        })?;
        settle(base.values().chain(self.changed().iter().flat_map(|name| self.stored_changes(name))))?;
        if let Some(version) = self.sealed().map(|index| &self.0[index])
            && version.seal != Some(Seal::of(base.iter().zip(results.iter().map(|(_, sum)| sum.as_str()))))
        {
            let cause = "the result does not have the checksum of the model that it was made for";
            return Err(Error::damaged(format!("{}: {cause}", version.path.display())).hint(WRONG_BASE));
        }
        Ok(base.keys().cloned().zip(results.into_iter().map(|(tensor, _)| tensor)).collect())
    }

    fn stored_changes(&self, name: &str) -> Vec<&Tensor> {
        let changes = self.0.iter().filter_map(|version| version.changes.get(name));
        let stored = changes.flat_map(|change| match change {
            Change::Xor(frame) | Change::Overwrite(frame) => vec![frame],
            Change::Sparse { indices, values, .. } => vec![indices, values],
        });
        stored.collect()
    }

    /// One tensor after all versions, and its checksum for the seal.
    fn apply_to(&self, (name, base): (&String, &Tensor), spill: &Arc<Spill>) -> Result<(Tensor, String)> {
        let stages = self.0.iter().map(|version| Stage::new(version, name, base.bytes()));
        let mut stages: Vec<Option<Stage>> = stages.collect::<Result<_>>()?;
        let (sealed, is_changed) = (self.sealed(), stages.iter().any(Option::is_some));
        let (tile, mut for_seal, mut differences) = (tile_bytes(base), Checksum::default(), BTreeMap::new());
        for bytes in tiles(base.bytes(), tile).filter(|_| is_changed || sealed.is_some()) {
            check_cancelled()?;
            let [mut old, mut new] = [(); 2].map(|()| Scratch::new(bytes.len()));
            base.fill_flat(bytes.start / base.dtype().size(), &mut old)?;
            new.copy_from_slice(&old);
            for (index, stage) in stages.iter_mut().enumerate() {
                stage.iter_mut().try_for_each(|stage| stage.apply(bytes.start, &mut new))?;
                if sealed == Some(index) {
                    for_seal.update(&new);
                }
            }
            if *old != *new {
                xor(&mut old, &new);
                differences
                    .insert(bytes.start, spill.append(&zstd::bulk::compress(&old, ZSTD_LEVEL)?, DType::U8)?);
            }
        }
        stages.into_iter().flatten().try_for_each(Stage::finish)?;
        Ok((self.patched(name, base, tile, differences)?, for_seal.hex()))
    }

    /// `differences` has the compressed XOR of each changed tile, by its first byte.
    fn patched(
        &self,
        name: &str,
        base: &Tensor,
        tile: usize,
        differences: BTreeMap<usize, Tensor>,
    ) -> Result<Tensor> {
        if differences.is_empty() {
            return Ok(base.clone());
        }
        // The scratch file differs from run to run. The deltas stand for it, so that a run can resume.
        let inputs = [base].into_iter().chain(self.stored_changes(name)).cloned().collect();
        let (old, size) = (base.clone(), base.dtype().size());
        let flat = Tensor::computed(base.dtype(), vec![base.elements()], inputs, move |region, out| {
            old.fill_flat(region.start[0], out)?;
            let (start, end) = (region.start[0] * size, region.start[0] * size + out.len());
            for (&first, packed) in differences.range(start / tile * tile..end) {
                let difference = zstd::bulk::decompress(&packed.to_bytes()?, tile)?;
                xor(&mut out[first.saturating_sub(start)..], &difference[start.saturating_sub(first)..]);
            }
            Ok(())
        });
        flat.with_tile_bytes(tile).reshape(base.shape().into())
    }
}

fn check_fit(version: &Version, base: &Tensors) -> Result<()> {
    for (name, change) in &version.changes {
        let tensor = base.get(name).with_context(|| format!("it changes {name}, which the base lacks"))?;
        if let Change::Sparse { shape, values, .. } = change {
            ensure!(
                (values.dtype(), &shape[..]) == (tensor.dtype(), tensor.shape()),
                "it has {name} as {} {shape:?}, and the base as {tensor:?}",
                values.dtype()
            );
        }
    }
    Ok(())
}

/// One version's work on one tensor.
struct Stage<'a> {
    patcher: Patcher,
    /// The checksum so far, and what it must come to.
    sum: Option<(Checksum, &'a String)>,
    subject: String,
}

impl<'a> Stage<'a> {
    fn new(version: &'a Version, name: &str, bytes: usize) -> Result<Option<Self>> {
        let Some(change) = version.changes.get(name) else { return Ok(None) };
        let subject = format!("{}: {name}", version.path.display());
        let sum = version.checksums.as_ref().map(|(checksum, sums)| (checksum.clone(), &sums[name]));
        Ok(Some(Self { patcher: Patcher::new(change, bytes).map_err(damage(&subject))?, sum, subject }))
    }

    fn apply(&mut self, start: usize, tile: &mut [u8]) -> Result<()> {
        self.patcher.apply(start, tile).map_err(damage(&self.subject))?;
        self.sum.iter_mut().for_each(|(sum, _)| sum.update(tile));
        Ok(())
    }

    fn finish(self) -> Result<()> {
        self.patcher.finish().map_err(damage(&self.subject))?;
        match self.sum {
            Some((sum, stated)) if sum.hex() != *stated => {
                Err(damage(&self.subject)(Error::new("the result does not have the delta's checksum")))
            }
            _ => Ok(()),
        }
    }
}

fn damage(subject: &str) -> impl Fn(Error) -> Error {
    move |error| error.context(subject).into_damaged().hint(format!("{WRONG_BASE}; or the delta is damaged"))
}
