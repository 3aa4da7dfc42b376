//! Lays out `.distcp` files and the `.metadata` that describes them.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use ahash::AHashMap;

use super::METADATA;
use crate::engine::{PlannedFile, Span};
use crate::error::{AddContext, Result, ensure};
use crate::format::files::FileBuilder;
use crate::format::packer::Packer;
use crate::format::pickle::Writer;
use crate::format::torch_save::{frame_of_tensor, frame_of_value};
use crate::format::zip::Frame;
use crate::tensor::{BLOCK, DType, LONG_RUN, Region, Tensor};

/// Writes to one file take turns in most file systems, so threads need many files.
const FILE_BYTES: u64 = 256 << 20;
/// A file no larger than this still takes a chunk that would fill one by itself.
const NEARLY_EMPTY: u64 = 1 << 20;
const CLASSES: &str = "torch.distributed.checkpoint.metadata";

/// A global tensor, and how it is cut.
pub struct Chunked {
    pub key: String,
    pub tensor: Tensor,
    /// Boxes that cover it once, each with the rank whose files hold it.
    pub chunks: Vec<(Region, usize)>,
}

impl Chunked {
    /// The chunks that hold anything.
    fn stored(&self) -> impl Iterator<Item = &(Region, usize)> {
        self.chunks.iter().filter(|(region, _)| region.elements() > 0)
    }
}

/// Where an archive was put.
#[derive(Clone, Copy)]
struct Location {
    file: usize,
    offset: u64,
    length: u64,
}

/// The archive of each type and shape. A large model has 100,000s of chunks in a few dozen shapes.
#[derive(Default)]
struct Frames(BTreeMap<DType, AHashMap<Vec<usize>, Frame>>);

impl Frames {
    fn of(&mut self, dtype: DType, shape: &[usize]) -> &Frame {
        let frames = self.0.entry(dtype).or_default();
        if !frames.contains_key(shape) {
            frames.insert(shape.into(), frame_of_tensor(dtype, shape));
        }
        &frames[shape]
    }
}

struct DataFile {
    name: String,
    size: u64,
    spans: usize,
}

/// Shares archives out among the data files, rank by rank.
#[derive(Default)]
struct Placement {
    files: Vec<DataFile>,
    /// Each rank's files, as indices. The last is being filled.
    of_rank: BTreeMap<usize, Vec<usize>>,
}

impl Placement {
    /// Finds room for an archive that holds `bytes` of values. A gap before it gives them their `phase`.
    fn add(&mut self, rank: usize, frame: &Frame, bytes: u64, phase: Option<u64>) -> Location {
        let own = self.of_rank.entry(rank).or_default();
        let has_room = |size: u64| size <= NEARLY_EMPTY || size + bytes <= FILE_BYTES;
        if !own.last().is_some_and(|&file| has_room(self.files[file].size)) {
            self.files.push(DataFile { name: format!("__{rank}_{}.distcp", own.len()), size: 0, spans: 0 });
            own.push(self.files.len() - 1);
        }
        let index = own[own.len() - 1];
        let file = &mut self.files[index];
        let gap = phase.map_or(0, |phase| (phase + BLOCK - (file.size + frame.lead()) % BLOCK) % BLOCK);
        let location = Location { file: index, offset: file.size + gap, length: frame.size() };
        file.size += gap + frame.size();
        file.spans += frame.spans() + usize::from(gap > 0);
        location
    }

    fn add_chunks(&mut self, entry: &Chunked, frames: &mut Frames) -> Result<Vec<Location>> {
        let (tensor, dtype) = (&entry.tensor, entry.tensor.dtype());
        let covered: usize = entry.stored().map(|(region, _)| region.elements()).sum();
        ensure!(
            covered == tensor.elements(),
            "{}: chunks of {covered} elements do not cover {tensor:?}",
            entry.key
        );
        let add = |(region, rank): &(Region, usize)| {
            let bytes = region.elements() * dtype.size();
            let phase =
                if bytes < LONG_RUN { None } else { tensor.crop(region).context(&entry.key)?.phase() };
            Ok(self.add(*rank, frames.of(dtype, &region.shape), bytes as u64, phase))
        };
        entry.stored().map(add).collect()
    }
}

/// The files of a checkpoint under `folder`, which ends in a slash. Each object is `[None]`.
pub fn plan_files(folder: &str, tensors: Vec<Chunked>, objects: &[String]) -> Result<Vec<PlannedFile>> {
    let mut keys = HashSet::new();
    for key in tensors.iter().map(|entry| &entry.key).chain(objects) {
        ensure!(keys.insert(key), "the key {key} would be written twice");
    }
    let (mut placement, mut frames) = (Placement::default(), Frames::default());
    // All objects point at this one.
    let object = frame_of_value(|w| w.list([()], |w, ()| w.none()));
    let object_at = placement.add(0, &object, 0, None);
    let locations = tensors.iter().map(|entry| placement.add_chunks(entry, &mut frames));
    let locations = locations.collect::<Result<Vec<_>>>()?;

    let chunks = tensors.iter().zip(&locations).flat_map(|(entry, locations)| {
        let regions = entry.stored().zip(locations);
        regions.map(|((region, _), &at)| Stored { key: &entry.key, start: Some(&region.start), at })
    });
    let stored = chunks.chain(objects.iter().map(|key| Stored { key, start: None, at: object_at }));
    let metadata = metadata(&tensors, objects, stored, &placement.files);

    let start = |file: &DataFile| FileBuilder::with_capacity(format!("{folder}{}", file.name), file.spans);
    let mut files: Vec<_> = placement.files.iter().map(start).collect();
    object.append_to(&mut files[object_at.file], []);
    // Each tensor's boxes are freed as its chunks are made, so that the two never take room together.
    for (entry, locations) in tensors.into_iter().zip(locations) {
        let name = Arc::<str>::from(entry.key.as_str());
        for ((region, _), at) in entry.stored().zip(locations) {
            let chunk = entry.tensor.crop(region).context(&name)?;
            files[at.file].skip_to(at.offset);
            frames.of(chunk.dtype(), &region.shape).append_to(&mut files[at.file], [(name.clone(), chunk)]);
        }
    }
    let metadata = PlannedFile { path: format!("{folder}{METADATA}"), spans: metadata };
    Ok(files.into_iter().map(FileBuilder::finish).chain([metadata]).collect())
}

/// A chunk, or with no `start` an object, and where it is.
struct Stored<'a> {
    key: &'a str,
    start: Option<&'a [usize]>,
    at: Location,
}

fn metadata<'a>(
    tensors: &[Chunked],
    objects: &[String],
    stored: impl Iterator<Item = Stored<'a>>,
    files: &[DataFile],
) -> Vec<Span> {
    let tensors = tensors.iter().map(|tensor| (&tensor.key, Some(tensor)));
    let entries = tensors.chain(objects.iter().map(|key| (key, None)));
    let (mut writer, mut packer) = (Writer::new(2), Packer::default());
    writer.object(CLASSES, "Metadata", |w| {
        w.text("state_dict_metadata").dict(entries, |w, (key, tensor)| match tensor {
            Some(tensor) => tensor_entry(w.text(key), tensor, &mut packer),
            None => w.text(key).instance(CLASSES, "BytesStorageMetadata").drain_to(&mut packer),
        });
        w.text("planner_data").none();
        w.text("storage_data")
            .dict(stored, |w, stored| storage_entry(w, &stored, files).drain_to(&mut packer));
        w.text("storage_meta").object(CLASSES, "StorageMeta", |w| {
            w.text("checkpoint_id").none().text("save_id").none().text("load_id").none();
            w.text("modules").list([(); 0], |w, ()| w)
        });
        w.text("version").text("1.0.0")
    });
    packer.push(writer.finish());
    packer.finish()
}

fn torch_size<'w>(w: &'w mut Writer, sizes: &[usize]) -> &'w mut Writer {
    w.call("torch", "Size", |w| w.sizes(sizes))
}

fn tensor_entry<'w>(w: &'w mut Writer, entry: &Chunked, packer: &mut Packer) -> &'w mut Writer {
    let (requires_grad, contiguous_format, pin_memory) = (false, 0, false);
    w.object(CLASSES, "TensorStorageMetadata", |w| {
        w.text("properties").instance(CLASSES, "TensorProperties").with_state(|w| {
            w.tuple(|w| {
                w.global("torch", entry.tensor.dtype().torch_name());
                w.call("torch.serialization", "_get_layout", |w| w.text("torch.strided")).bool(requires_grad);
                w.call(CLASSES, "_MEM_FORMAT_ENCODING", |w| w.int(contiguous_format)).bool(pin_memory)
            })
        });
        torch_size(w.text("size"), entry.tensor.shape());
        w.text("chunks").list(entry.stored(), |w, (region, _)| {
            w.drain_to(packer).object(CLASSES, "ChunkStorageMetadata", |w| {
                torch_size(w.text("offsets"), &region.start);
                torch_size(w.text("sizes"), &region.shape)
            })
        })
    })
}

fn storage_entry<'w>(w: &'w mut Writer, stored: &Stored, files: &[DataFile]) -> &'w mut Writer {
    let Location { file, offset, length } = stored.at;
    w.object(CLASSES, "MetadataIndex", |w| {
        w.text("fqn").text(stored.key).text("index").none();
        if let Some(start) = stored.start { torch_size(w.text("offset"), start) } else { w }
    });
    w.object("torch.distributed.checkpoint.filesystem", "_StorageInfo", |w| {
        w.text("relative_path").text(&files[file].name);
        w.text("offset").int(offset as i64).text("length").int(length as i64)
    })
}
