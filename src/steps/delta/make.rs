//! Finds what differs between the stored tensors of two versions.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;
use std::sync::Arc;

use zstd::stream::write::Encoder;

use super::{Spills, TILE, ZSTD_LEVEL, tile_bytes, tiles, xor};
use crate::checkpoint::Tensors;
use crate::context::{self, Task, check_cancelled};
use crate::engine::{Plan, Spill, visit_each};
use crate::error::{AddContext, Result, bail, ensure, some_of};
use crate::format::delta::{Checksum, DeltaFormat, Seal, slime, vllm};
use crate::option::{ADD_MISSING, DTYPE, LIKE};
use crate::tensor::{DType, Scratch, Tensor, settle};

/// One thread would still be compressing such a tensor when the others have done all the rest.
const LONG_FRAME: usize = 256 << 20;

/// A delta only overwrites bytes, so the two must have the same tensors.
pub fn check_alike(old: &Tensors, new: &Tensors) -> Result<()> {
    let only_in = |ours: &'_ Tensors, theirs: &Tensors| -> Vec<String> {
        ours.keys().filter(|name| !theirs.contains_key(*name)).cloned().collect()
    };
    let (gone, added) = (only_in(old, new), only_in(new, old));
    let way_out = format!(
        "store them alike: {LIKE} quantizes the new one as the old one is, {DTYPE} casts, and {ADD_MISSING} \
         completes a trainer's checkpoint"
    );
    ensure!(gone.is_empty(), "only the old version has {}", some_of(gone); "{way_out}");
    ensure!(added.is_empty(), "only the new version has {}", some_of(added); "{way_out}");
    for ((name, old), new) in old.iter().zip(new.values()) {
        if (old.dtype(), old.shape()) != (new.dtype(), new.shape()) {
            bail!("{name} is {old:?} in the old version, and {new:?} in the new"; "{way_out}");
        }
    }
    Ok(())
}

/// The plan of one version, and how many tensors it changes. The two have passed [`check_alike`].
pub fn make(
    [old, new]: [&Tensors; 2],
    format: DeltaFormat,
    version: u64,
    max_shard_size: u64,
    scratch: &Path,
) -> Result<(Plan, usize)> {
    let spills = Spills::new(scratch)?;
    match format {
        DeltaFormat::Slime => {
            let (found, seal) = compare(old, new, |index, name, old, new| {
                let mut frame = Frame { spill: spills.of(index), bytes: new.bytes(), encoder: None };
                let sum = each_changed_tile(old, new, |start, old, new| frame.add(start, old, new))?;
                Ok((frame.finish()?.map(|frame| (name.into(), frame, sum.clone())), sum))
            })?;
            Ok((slime::plan(version, &found, &seal, max_shard_size), found.len()))
        }
        DeltaFormat::Vllm => {
            let mut largest = BTreeMap::<DType, usize>::new();
            for tensor in new.values() {
                let elements = largest.entry(tensor.dtype()).or_default();
                *elements = tensor.elements().max(*elements);
            }
            let (found, seal) = compare(old, new, |index, name, old, new| {
                let dtypes = [vllm::index_type(largest[&new.dtype()]), new.dtype()];
                let mut lists = Lists::new(spills.of(index), dtypes);
                let sum = each_changed_tile(old, new, |start, old, new| lists.add(start, old, new))?;
                Ok((lists.finish()?.map(|lists| (name.into(), new.shape().into(), lists)), sum))
            })?;
            Ok((vllm::plan(version, &found, &seal)?, found.len()))
        }
    }
}

/// `look` takes a tensor's number, name and two versions. It gives any change, and the new one's checksum.
fn compare<E: Send>(
    old: &Tensors,
    new: &Tensors,
    look: impl Fn(usize, &str, &Tensor, &Tensor) -> Result<(Option<E>, String)> + Sync,
) -> Result<(Vec<E>, Seal)> {
    let (named, sizes): (Vec<_>, Vec<_>) = new.iter().map(|named| (named, named.1.bytes())).unzip();
    let found = context::during(Task::Reading, |progress| {
        visit_each(&sizes, progress, |index| {
            let (name, tensor) = named[index];
            look(index, name, &old[name], tensor).context(name)
        })
    })?;
    settle(old.values().chain(new.values()))?;
    let seal = Seal::of(new.iter().zip(found.iter().map(|(_, sum)| sum.as_str())));
    Ok((found.into_iter().filter_map(|(change, _)| change).collect(), seal))
}

/// Calls `take` with the first byte and both versions of each tile that differs. Gives the new one's checksum.
fn each_changed_tile(
    old: &Tensor,
    new: &Tensor,
    mut take: impl FnMut(usize, &mut [u8], &[u8]) -> Result<()>,
) -> Result<String> {
    let (tile, mut sum) = (tile_bytes(old).max(tile_bytes(new)), Checksum::default());
    let [mut before, mut after] = [(); 2].map(|()| Scratch::<u8>::new(tile.min(new.bytes())));
    for bytes in tiles(new.bytes(), tile) {
        check_cancelled()?;
        let (before, after) = (&mut before[..bytes.len()], &mut after[..bytes.len()]);
        new.fill_flat(bytes.start / new.dtype().size(), after)?;
        sum.update(after);
        old.fill_flat(bytes.start / old.dtype().size(), before)?;
        if before != after {
            take(bytes.start, before, after)?;
        }
    }
    Ok(sum.hex())
}

/// A stream of elements into a scratch file, which other streams share.
struct Sink<'a> {
    spill: &'a Arc<Spill>,
    dtype: DType,
    parts: Vec<Tensor>,
}

impl Write for Sink<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.parts.push(self.spill.append(bytes, self.dtype).map_err(io::Error::other)?);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<'a> Sink<'a> {
    /// Takes writes of whole elements.
    fn buffered(spill: &'a Arc<Spill>, dtype: DType) -> BufWriter<Self> {
        BufWriter::with_capacity(2 * TILE, Self { spill, dtype, parts: Vec::new() })
    }

    /// All that was written, if anything was.
    fn finish(mut buffered: BufWriter<Self>) -> Result<Option<Tensor>> {
        buffered.flush()?;
        let parts = std::mem::take(&mut buffered.get_mut().parts);
        (!parts.is_empty()).then(|| Tensor::concat(parts, 0)).transpose()
    }
}

/// slime's form of one tensor. It is begun at the first change, so an unchanged tensor costs no compression.
struct Frame<'a> {
    spill: &'a Arc<Spill>,
    bytes: usize,
    /// With the bytes that it has been given.
    encoder: Option<(Encoder<'static, BufWriter<Sink<'a>>>, usize)>,
}

impl Frame<'_> {
    fn add(&mut self, start: usize, old: &mut [u8], new: &[u8]) -> Result<()> {
        let (encoder, given) = match &mut self.encoder {
            Some(begun) => begun,
            None => {
                let mut encoder = Encoder::new(Sink::buffered(self.spill, DType::U8), ZSTD_LEVEL)?;
                encoder.set_pledged_src_size(Some(self.bytes as u64))?;
                if self.bytes > LONG_FRAME {
                    // zstd gives the same bytes with any number of workers from 1.
                    encoder.multithread(rayon::current_num_threads().min(4) as u32)?;
                }
                self.encoder.insert((encoder, 0))
            }
        };
        add_zeros(encoder, start - *given)?;
        xor(old, new);
        *given = start + new.len();
        Ok(encoder.write_all(old)?)
    }

    fn finish(self) -> Result<Option<Tensor>> {
        let Some((mut encoder, given)) = self.encoder else { return Ok(None) };
        add_zeros(&mut encoder, self.bytes - given)?;
        Sink::finish(encoder.finish()?)
    }
}

fn add_zeros(out: &mut impl Write, count: usize) -> io::Result<()> {
    io::copy(&mut io::repeat(0).take(count as u64), out).map(drop)
}

/// vLLM's form of one tensor: the indices, and the values.
struct Lists<'a> {
    sinks: [BufWriter<Sink<'a>>; 2],
    /// Those of the tile in hand.
    found: [Vec<u8>; 2],
}

impl<'a> Lists<'a> {
    fn new(spill: &'a Arc<Spill>, dtypes: [DType; 2]) -> Self {
        Self { sinks: dtypes.map(|dtype| Sink::buffered(spill, dtype)), found: Default::default() }
    }

    fn add(&mut self, start: usize, old: &[u8], new: &[u8]) -> Result<()> {
        let [width, size] = self.sinks.each_ref().map(|sink| sink.get_ref().dtype.size());
        let find = match size {
            1 => find_changes::<1>,
            2 => find_changes::<2>,
            4 => find_changes::<4>,
            _ => find_changes::<8>,
        };
        find(old, new, start / size, width == 8, &mut self.found);
        for (sink, found) in self.sinks.iter_mut().zip(&mut self.found) {
            sink.write_all(found)?;
            found.clear();
        }
        Ok(())
    }

    fn finish(self) -> Result<Option<[Tensor; 2]>> {
        let [indices, values] = self.sinks.map(Sink::finish);
        Ok(indices?.zip(values?).map(Into::into))
    }
}

/// Elements are compared by their bits, so that a NaN equals itself and -0 differs from 0.
fn find_changes<const SIZE: usize>(
    old: &[u8],
    new: &[u8],
    first: usize,
    is_wide: bool,
    [indices, values]: &mut [Vec<u8>; 2],
) {
    let runs = old.as_chunks::<SIZE>().0.chunks(64).zip(new.as_chunks::<SIZE>().0.chunks(64));
    for (run, (old, new)) in runs.enumerate() {
        // A mask first, since a branch for each element would be mispredicted at every change.
        let mut differs = [0u8; 64];
        differs
            .iter_mut()
            .zip(old.iter().zip(new))
            .for_each(|(flag, (old, new))| *flag = u8::from(old != new));
        let eight_bits =
            |flags: &[u8; 8]| u64::from_le_bytes(*flags).wrapping_mul(0x0102_0408_1020_4080) >> 56;
        let mut mask = differs.as_chunks().0.iter().rfold(0, |mask, flags| mask << 8 | eight_bits(flags));
        while mask != 0 {
            let at = mask.trailing_zeros() as usize;
            let index = first + 64 * run + at;
            match is_wide {
                true => indices.extend((index as u64).to_le_bytes()),
                false => indices.extend((index as u32).to_le_bytes()),
            }
            values.extend(new[at]);
            mask &= mask - 1;
        }
    }
}
