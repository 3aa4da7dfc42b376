//! Lays out a checkpoint in the pickled form, which Paddle saves by default.

use super::{CLASSES, arrays};
use crate::checkpoint::Tensors;
use crate::engine::{Plan, PlannedFile};
use crate::error::Result;
use crate::format::files::copies;
use crate::format::pickle::Writer;
use crate::tensor::Tensor;

/// A global tensor as the shards of ranks 0, 1, … side by side along one axis.
pub struct Sharded {
    pub key: String,
    pub axis: usize,
    /// Of one shape. A tensor that every rank holds whole has one.
    pub shards: Vec<Tensor>,
}

impl Sharded {
    fn offsets(&self, rank: usize) -> Vec<usize> {
        let shape = self.shards[rank].shape().iter().enumerate();
        shape.map(|(axis, len)| if axis == self.axis { rank * len } else { 0 }).collect()
    }

    fn global_shape(&self) -> Vec<usize> {
        let last = self.shards.len() - 1;
        self.offsets(last).iter().zip(self.shards[last].shape()).map(|(start, len)| start + len).collect()
    }

    /// Writes the fields that a shard's description and its index share.
    fn write_place<'w>(&self, w: &'w mut Writer, rank: usize) -> &'w mut Writer {
        w.text("global_offset").sizes(&self.offsets(rank));
        w.text("local_shape").sizes(self.shards[rank].shape());
        w.text("is_flattened").bool(false).text("flattened_range").none()
    }
}

fn file_name(rank: usize) -> String {
    format!("{rank}_0.distcp")
}

/// `extra` are further files by their path in the folder.
pub fn plan(tensors: &[Sharded], extra: &Tensors) -> Result<Plan> {
    let mut files = Vec::new();
    for rank in 0..tensors.iter().map(|tensor| tensor.shards.len()).max().unwrap_or(1) {
        let held = tensors.iter().filter_map(|tensor| Some((tensor.key.as_str(), tensor.shards.get(rank)?)));
        files.push(arrays::plan_file(&file_name(rank), &held.collect::<Vec<_>>())?);
    }
    files.extend(copies("", extra).chain([PlannedFile::bytes("0.metadata", metadata(tensors))]));
    Ok(Plan { files })
}

fn metadata(tensors: &[Sharded]) -> Vec<u8> {
    let mut writer = Writer::new(4);
    writer.object(CLASSES, "Metadata", |w| {
        w.text("state_dict_metadata").dict(tensors, |w, tensor| {
            w.text(&tensor.key).list(tensor.shards.iter().enumerate(), |w, (rank, shard)| {
                w.object(CLASSES, "LocalTensorMetadata", |w| {
                    tensor.write_place(w, rank).text("dtype").text(shard.dtype().torch_name());
                    w.text("global_shape").sizes(&tensor.global_shape())
                })
            })
        });
        let shards =
            tensors.iter().flat_map(|tensor| (0..tensor.shards.len()).map(move |rank| (tensor, rank)));
        w.text("storage_metadata").dict(shards, |w, (tensor, rank)| {
            w.object(CLASSES, "LocalTensorIndex", |w| {
                tensor.write_place(w, rank).text("tensor_key").text(&tensor.key).text("replica_id").none()
            });
            w.text(&file_name(rank))
        });
        w.text("flat_mapping").dict(tensors, |w, tensor| w.text(&tensor.key).tuple(|w| w.text(&tensor.key)))
    });
    writer.finish()
}
