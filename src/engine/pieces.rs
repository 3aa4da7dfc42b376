//! Cuts a plan into pieces: the unit of resuming and of sharing work.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::{Plan, Span};
use crate::error::Result;
use crate::tensor::{Joint, Tensor};

/// The size of a piece, unless its tensor asks for larger tiles.
const PIECE: usize = 8 << 20;

/// A tensor and its place in the output.
pub(super) struct Placed<'a> {
    pub name: &'a str,
    pub tensor: &'a Tensor,
    pub crc_at: &'a [u64],
    pub file: usize,
    pub offset: u64,
}

/// What is computed in one go: a tensor, counted in elements, or the outputs of a joint, in bands.
pub(super) struct Task<'a> {
    pub targets: Vec<Placed<'a>>,
    joint: Option<&'a Joint>,
}

/// Some units of a task.
pub(super) struct Piece {
    pub task: usize,
    pub units: Range<usize>,
}

pub(super) struct Pieces<'a> {
    pub tasks: Vec<Task<'a>>,
    pub all: Vec<Piece>,
}

impl<'a> Pieces<'a> {
    pub fn of(plan: &'a Plan) -> Self {
        let mut tasks: Vec<Task> = Vec::new();
        let mut joints = HashMap::new();
        for (file, planned) in plan.files.iter().enumerate() {
            for (offset, span) in planned.placed().filter(|(_, span)| span.size() > 0) {
                let Span::Tensor { name, tensor, crc_at } = span else { continue };
                let joint = tensor.joint().map(|(joint, _)| joint);
                let task = joint
                    .map_or(tasks.len(), |joint| *joints.entry(Arc::as_ptr(joint)).or_insert(tasks.len()));
                if task == tasks.len() {
                    tasks.push(Task { targets: Vec::with_capacity(1), joint: joint.map(Arc::as_ref) });
                }
                let crc_at = crc_at.as_slice().as_flattened();
                tasks[task].targets.push(Placed { name, tensor, crc_at, file, offset });
            }
        }
        let cut = |(task, whole): (usize, &Task)| {
            let (units, step) = (whole.units(), whole.units_in(PIECE.max(whole.tile_bytes())));
            (0..units).step_by(step).map(move |first| Piece { task, units: first..units.min(first + step) })
        };
        let all = tasks.iter().enumerate().flat_map(cut).collect();
        Self { tasks, all }
    }

    /// Each target of a piece, and the bytes of its file that the piece fills.
    pub fn extents(&self, piece: usize) -> impl Iterator<Item = (&Placed<'a>, Range<u64>)> {
        let Piece { task, units } = &self.all[piece];
        let task = &self.tasks[*task];
        task.targets.iter().map(move |target| (target, task.extent(target, units.clone())))
    }

    /// The bytes that a piece writes.
    pub fn size(&self, piece: usize) -> u64 {
        self.extents(piece).map(|(_, extent)| extent.end - extent.start).sum()
    }
}

impl Task<'_> {
    fn first(&self) -> &Tensor {
        self.targets[0].tensor
    }

    fn units(&self) -> usize {
        self.joint.map_or(self.first().elements(), Joint::bands)
    }

    pub fn tile_bytes(&self) -> usize {
        self.first().tile_bytes()
    }

    /// How many units take about this many bytes. Whole rows where one fits, as those are one read.
    pub fn units_in(&self, bytes: usize) -> usize {
        if let Some(joint) = self.joint {
            let made: usize = (0..joint.outputs()).map(|output| joint.byte_range(output, 0..1).len()).sum();
            return (bytes / joint.band_input_bytes().max(made).max(1)).max(1);
        }
        let most = (bytes / self.first().dtype().size()).max(1);
        let slabs = self.first().shape().iter().rev().scan(1, |slab, len| {
            *slab *= len;
            Some(*slab)
        });
        let slab = slabs.take_while(|&slab| slab <= most).last().unwrap_or(1);
        most / slab * slab
    }

    /// Where some units of a target lie in its file.
    pub fn extent(&self, target: &Placed, units: Range<usize>) -> Range<u64> {
        let size = target.tensor.dtype().size();
        let bytes = match target.tensor.joint() {
            Some((joint, output)) => joint.byte_range(output, units),
            None => units.start * size..units.end * size,
        };
        target.offset + bytes.start as u64..target.offset + bytes.end as u64
    }

    /// The sizes of the buffers that [`Task::fill`] needs.
    pub fn buffer_sizes(&self, units: Range<usize>) -> Vec<usize> {
        match self.joint {
            Some(joint) => {
                (0..joint.outputs()).map(|output| joint.byte_range(output, units.clone()).len()).collect()
            }
            None => vec![units.len() * self.first().dtype().size()],
        }
    }

    /// Whether a buffer may start this far into a page.
    pub fn can_fill_at(&self, offset: u64) -> bool {
        self.joint.is_none() || offset.is_multiple_of(8)
    }

    pub fn fill(&self, units: Range<usize>, buffers: &mut [&mut [u8]]) -> Result<()> {
        match self.joint {
            Some(joint) => joint.fill(units, buffers),
            None => self.first().fill_flat(units.start, buffers[0]),
        }
    }
}

impl Placed<'_> {
    /// Which of its task's buffers holds this target.
    pub fn buffer(&self) -> usize {
        self.tensor.joint().map_or(0, |(_, output)| output)
    }
}
