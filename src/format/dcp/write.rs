//! Lays out `.distcp` files and the `.metadata` that describes them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::METADATA;
use crate::engine::PlannedFile;
use crate::error::{Context, Result, ensure};
use crate::format::files::FileBuilder;
use crate::format::pickle::Writer;
use crate::format::torch_save::{frame_of_tensor, save};
use crate::format::zip::Frame;
use crate::tensor::{DType, Region, Tensor};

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

struct DataFile {
    name: String,
    content: FileBuilder,
}

/// The data files, filled rank by rank.
struct DataFiles<'a> {
    folder: &'a str,
    files: Vec<DataFile>,
    /// Each rank's files, as indices. The last is being filled.
    of_rank: BTreeMap<usize, Vec<usize>>,
    /// A large model has 100,000s of chunks in a few dozen shapes.
    frames: HashMap<(DType, &'a [usize]), Frame>,
}

impl<'a> DataFiles<'a> {
    /// The file of a rank that takes `bytes` more.
    fn with_room(&mut self, rank: usize, bytes: u64) -> usize {
        let own = self.of_rank.entry(rank).or_default();
        let has_room = |size: u64| size <= NEARLY_EMPTY || size + bytes <= FILE_BYTES;
        if let Some(&file) = own.last().filter(|&&file| has_room(self.files[file].content.size())) {
            return file;
        }
        let name = format!("__{rank}_{}.distcp", own.len());
        own.push(self.files.len());
        self.files.push(DataFile { content: FileBuilder::new(format!("{}{name}", self.folder)), name });
        self.files.len() - 1
    }

    /// Adds `[None]`, which every object can point at.
    fn add_empty_object(&mut self) -> Location {
        let file = self.with_room(0, 0);
        let content = &mut self.files[file].content;
        let offset = content.size();
        save(content, |w, _| w.list([()], |w, ()| w.none()));
        Location { file, offset, length: content.size() - offset }
    }

    fn add_chunks(&mut self, entry: &'a Chunked, locations: &mut Vec<Location>) -> Result<()> {
        let (name, tensor) = (Arc::<str>::from(entry.key.as_str()), &entry.tensor);
        let covered: usize = entry.stored().map(|(region, _)| region.elements()).sum();
        ensure!(covered == tensor.elements(), "chunks of {covered} elements do not cover {tensor:?}");
        for (region, rank) in entry.stored() {
            let chunk = tensor.crop(region)?;
            let file = self.with_room(*rank, chunk.bytes() as u64);
            let frame = self.frames.entry((tensor.dtype(), &region.shape));
            let frame = frame.or_insert_with(|| frame_of_tensor(tensor.dtype(), &region.shape));
            let content = &mut self.files[file].content;
            locations.push(Location { file, offset: content.size(), length: frame.size() });
            frame.append_to(content, [(name.clone(), chunk)]);
        }
        Ok(())
    }
}

/// The files of a checkpoint under `folder`, which ends in a slash. Each object is `[None]`.
pub fn plan_files(folder: &str, tensors: &[Chunked], objects: &[String]) -> Result<Vec<PlannedFile>> {
    let mut keys = HashSet::new();
    for key in tensors.iter().map(|entry| &entry.key).chain(objects) {
        ensure!(keys.insert(key), "the key {key} would be written twice");
    }
    let mut data = DataFiles { folder, files: Vec::new(), of_rank: BTreeMap::new(), frames: HashMap::new() };
    let empty_object = data.add_empty_object();
    let mut locations = Vec::new();
    for entry in tensors {
        data.add_chunks(entry, &mut locations).context(&entry.key)?;
    }

    let chunks = tensors.iter().flat_map(|entry| entry.stored().map(|(region, _)| (&entry.key, region)));
    let chunks =
        chunks.zip(locations).map(|((key, region), at)| Stored { key, start: Some(&region.start), at });
    let stored = chunks.chain(objects.iter().map(|key| Stored { key, start: None, at: empty_object }));
    let metadata = metadata(tensors, objects, stored, &data.files);

    let mut files: Vec<_> = data.files.into_iter().map(|file| file.content.finish()).collect();
    files.push(PlannedFile::bytes(format!("{folder}{METADATA}"), metadata));
    Ok(files)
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
) -> Vec<u8> {
    let tensors = tensors.iter().map(|tensor| (&tensor.key, Some(tensor)));
    let entries = tensors.chain(objects.iter().map(|key| (key, None)));
    let mut writer = Writer::new(2);
    writer.object(CLASSES, "Metadata", |w| {
        w.text("state_dict_metadata").dict(entries, |w, (key, tensor)| match tensor {
            Some(tensor) => tensor_entry(w.text(key), tensor),
            None => w.text(key).instance(CLASSES, "BytesStorageMetadata"),
        });
        w.text("planner_data").none();
        w.text("storage_data").dict(stored, |w, stored| storage_entry(w, &stored, files));
        w.text("storage_meta").object(CLASSES, "StorageMeta", |w| {
            w.text("checkpoint_id").none().text("save_id").none().text("load_id").none();
            w.text("modules").list([(); 0], |w, ()| w)
        });
        w.text("version").text("1.0.0")
    });
    writer.finish()
}

fn torch_size<'w>(w: &'w mut Writer, sizes: &[usize]) -> &'w mut Writer {
    w.call("torch", "Size", |w| w.sizes(sizes))
}

fn tensor_entry<'w>(w: &'w mut Writer, entry: &Chunked) -> &'w mut Writer {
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
            w.object(CLASSES, "ChunkStorageMetadata", |w| {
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
