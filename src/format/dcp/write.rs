//! Lays out `.distcp` files and the `.metadata` that describes them.

use std::collections::{BTreeMap, HashSet};

use super::METADATA;
use crate::engine::PlannedFile;
use crate::error::{Context, Result, ensure};
use crate::format::files::FileBuilder;
use crate::format::pickle::Writer;
use crate::format::torch_save::save;
use crate::tensor::{Region, Tensor};

/// Writes to one file take turns in most file systems, so threads need many files.
const FILE_BYTES: u64 = 256 << 20;
const CLASSES: &str = "torch.distributed.checkpoint.metadata";

/// A global tensor, and how it is cut.
pub struct Chunked {
    pub key: String,
    pub tensor: Tensor,
    /// Boxes that cover it once, each with the rank whose files hold it.
    pub chunks: Vec<(Region, usize)>,
}

/// Where an archive was put.
#[derive(Clone, Copy)]
struct Place {
    file: usize,
    offset: u64,
    length: u64,
}

/// The data files, filled rank by rank.
#[derive(Default)]
struct DataFiles {
    files: Vec<(String, FileBuilder)>,
    /// For each rank, the file being filled and how many it has.
    current: BTreeMap<usize, (usize, usize)>,
}

impl DataFiles {
    fn append(
        &mut self,
        folder: &str,
        rank: usize,
        bytes: u64,
        write: impl FnOnce(&mut FileBuilder),
    ) -> Place {
        let (file, count) = self.current.entry(rank).or_default();
        // A few small items may share the file of a chunk that fills one by itself.
        let full = |size: u64| size > 1 << 20 && size + bytes > FILE_BYTES;
        if *count == 0 || full(self.files[*file].1.size()) {
            let name = format!("__{rank}_{count}.distcp");
            (*file, *count) = (self.files.len(), *count + 1);
            self.files.push((name.clone(), FileBuilder::new(format!("{folder}{name}"))));
        }
        let builder = &mut self.files[*file].1;
        let offset = builder.size();
        write(builder);
        Place { file: *file, offset, length: builder.size() - offset }
    }
}

/// The files of a checkpoint under `folder`, which ends in a slash. Each object is `[None]`.
pub fn plan_files(folder: &str, tensors: &[Chunked], objects: &[String]) -> Result<Vec<PlannedFile>> {
    let mut keys = HashSet::new();
    for key in tensors.iter().map(|entry| &entry.key).chain(objects) {
        ensure!(keys.insert(key), "the key {key} would be written twice");
    }
    let mut data = DataFiles::default();
    let nothing = data.append(folder, 0, 0, |file| save(file, |w, _| w.list([()], |w, ()| w.none())));
    let mut items = Vec::new();
    for Chunked { key, tensor, chunks } in tensors {
        let covered: usize = chunks.iter().map(|(region, _)| region.elements()).sum();
        ensure!(covered == tensor.elements(), "{key}: chunks of {covered} elements do not cover {tensor:?}");
        for (region, rank) in chunks.iter().filter(|(region, _)| region.elements() > 0) {
            let chunk = tensor.crop(region).context(key)?;
            let write = |file: &mut FileBuilder| save(file, |w, saver| saver.tensor(w, key, &chunk));
            items.push((key, Some(&region.start), data.append(folder, *rank, chunk.bytes() as u64, write)));
        }
    }
    items.extend(objects.iter().map(|key| (key, None, nothing)));

    let mut w = Writer::new(2);
    w.object(CLASSES, "Metadata", |w| {
        let entries = tensors.iter().map(Ok).chain(objects.iter().map(Err));
        w.text("state_dict_metadata").dict(entries, |w, entry| match entry {
            Ok(tensor) => tensor_entry(w.text(&tensor.key), tensor),
            Err(object) => w.text(object).instance(CLASSES, "BytesStorageMetadata"),
        });
        w.text("planner_data").none();
        w.text("storage_data").dict(items, |w, (key, offsets, place)| {
            storage_entry(w, key, offsets.map(Vec::as_slice), &data.files[place.file].0, place)
        });
        w.text("storage_meta").object(CLASSES, "StorageMeta", |w| {
            w.text("checkpoint_id").none().text("save_id").none().text("load_id").none();
            w.text("modules").list([(); 0], |w, ()| w)
        });
        w.text("version").text("1.0.0")
    });
    let mut files: Vec<_> = data.files.into_iter().map(|(_, file)| file.finish()).collect();
    files.push(PlannedFile::bytes(format!("{folder}{METADATA}"), w.finish()));
    Ok(files)
}

fn torch_size<'w>(w: &'w mut Writer, sizes: &[usize]) -> &'w mut Writer {
    w.call("torch", "Size", |w| w.sizes(sizes))
}

fn tensor_entry<'w>(w: &'w mut Writer, Chunked { tensor, chunks, .. }: &Chunked) -> &'w mut Writer {
    w.object(CLASSES, "TensorStorageMetadata", |w| {
        w.text("properties").instance(CLASSES, "TensorProperties").with_state(|w| {
            w.tuple(|w| {
                w.global("torch", tensor.dtype().torch_name());
                w.call("torch.serialization", "_get_layout", |w| w.text("torch.strided")).bool(false);
                w.call(CLASSES, "_MEM_FORMAT_ENCODING", |w| w.int(0)).bool(false)
            })
        });
        torch_size(w.text("size"), tensor.shape());
        let regions = chunks.iter().map(|(region, _)| region).filter(|region| region.elements() > 0);
        w.text("chunks").list(regions, |w, region| {
            w.object(CLASSES, "ChunkStorageMetadata", |w| {
                torch_size(w.text("offsets"), &region.start);
                torch_size(w.text("sizes"), &region.shape)
            })
        })
    })
}

fn storage_entry<'w>(
    w: &'w mut Writer,
    key: &str,
    offsets: Option<&[usize]>,
    file: &str,
    place: Place,
) -> &'w mut Writer {
    w.object(CLASSES, "MetadataIndex", |w| {
        w.text("fqn").text(key).text("index").none();
        if let Some(offsets) = offsets { torch_size(w.text("offset"), offsets) } else { w }
    });
    w.object("torch.distributed.checkpoint.filesystem", "_StorageInfo", |w| {
        w.text("relative_path").text(file);
        w.text("offset").int(place.offset as i64).text("length").int(place.length as i64)
    })
}
