//! Lays out the archive of a value with tensors in it.

use std::sync::Arc;

use super::{REBUILD_TYPED, REBUILD_UNTYPED, STORAGE_CLASSES};
use crate::format::files::FileBuilder;
use crate::format::pickle::Writer;
use crate::format::zip::{Content, Frame};
use crate::tensor::{DType, Tensor, strides};

const PROTOCOL: u8 = 2;

/// The tensors of an archive under way, each with what messages call it.
#[derive(Default)]
pub struct Saver {
    tensors: Vec<(Arc<str>, Tensor)>,
}

impl Saver {
    /// Writes a tensor that has a storage of its own.
    pub fn tensor<'w>(
        &mut self,
        w: &'w mut Writer,
        name: impl Into<Arc<str>>,
        tensor: &Tensor,
    ) -> &'w mut Writer {
        let storage = self.tensors.len();
        self.tensors.push((name.into(), tensor.clone()));
        write_tensor(w, storage, tensor.dtype(), tensor.shape())
    }
}

/// Appends to a file an archive of the value that `value` writes.
pub fn save(
    file: &mut FileBuilder,
    value: impl for<'w> FnOnce(&'w mut Writer, &mut Saver) -> &'w mut Writer,
) {
    Series::default().save(file, value);
}

/// Archives that are saved in turn. One that differs from the last only in its tensors' values shares all its
/// other bytes, as the ranks of a pipeline stage do.
#[derive(Default)]
pub struct Series {
    /// With its pickle, which states every type and shape.
    last: Option<(Vec<u8>, Frame)>,
}

impl Series {
    /// As [`save`].
    pub fn save(
        &mut self,
        file: &mut FileBuilder,
        value: impl for<'w> FnOnce(&'w mut Writer, &mut Saver) -> &'w mut Writer,
    ) {
        let (mut writer, mut saver) = (Writer::new(PROTOCOL), Saver::default());
        value(&mut writer, &mut saver);
        let (pickle, sizes) = (writer.finish(), saver.tensors.iter().map(|(_, tensor)| tensor.bytes()));
        self.last.take_if(|(last, _)| *last != pickle);
        let (_, frame) = self.last.get_or_insert_with(|| (pickle.clone(), frame(pickle, sizes)));
        frame.append_to(file, saver.tensors);
    }
}

/// The archive of a value with no tensors in it.
pub fn frame_of_value(value: impl FnOnce(&mut Writer) -> &mut Writer) -> Frame {
    let mut writer = Writer::new(PROTOCOL);
    value(&mut writer);
    frame(writer.finish(), [])
}

/// The archive of any one tensor of this type and shape.
pub fn frame_of_tensor(dtype: DType, shape: &[usize]) -> Frame {
    let mut writer = Writer::new(PROTOCOL);
    write_tensor(&mut writer, 0, dtype, shape);
    frame(writer.finish(), [shape.iter().product::<usize>() * dtype.size()])
}

fn frame(pickle: Vec<u8>, storage_bytes: impl IntoIterator<Item = usize>) -> Frame {
    let mut members = vec![("archive/data.pkl".into(), Content::Bytes(pickle))];
    for (storage, bytes) in storage_bytes.into_iter().enumerate() {
        members.push((format!("archive/data/{storage}"), Content::Hole(bytes as u64)));
    }
    members.push(("archive/version".into(), Content::Bytes(b"3\n".into())));
    Frame::new(members)
}

/// A view of all of the storage with this number.
fn write_tensor<'w>(w: &'w mut Writer, storage: usize, dtype: DType, shape: &[usize]) -> &'w mut Writer {
    let elements: usize = shape.iter().product();
    let typed = STORAGE_CLASSES.iter().find(|(known, _)| *known == dtype);
    let (rebuild, module, class, count) = match typed {
        Some((_, class)) => (REBUILD_TYPED, "torch", *class, elements),
        None => (REBUILD_UNTYPED, "torch.storage", "UntypedStorage", elements * dtype.size()),
    };
    let (key, first_element, requires_grad) = (storage.to_string(), 0, false);
    w.call("torch._utils", rebuild, |w| {
        w.tuple(|w| w.text("storage").global(module, class).text(&key).text("cpu").int(count as i64));
        w.persistent().int(first_element).sizes(shape).sizes(&strides(shape)).bool(requires_grad);
        w.call("collections", "OrderedDict", |w| w);
        if typed.is_none() { w.global("torch", dtype.torch_name()) } else { w }
    })
}
