//! What `torch.save` writes: a pickle whose tensors are views of storages kept beside it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::files::{FileBuilder, check_length, refuse_pointer};
use super::pickle::{Item, Pickle, Writer};
use super::zip::{self, Archive, Content};
use crate::checkpoint::Tensors;
use crate::error::{Context, Error, Result, bail, ensure};
use crate::tensor::{DType, Source, Tensor, checked_bytes, strides};

/// The pickle of an archive is read whole, for its CRC.
const MOST_PICKLE: u64 = 128 << 20;
/// The first pickle of a file from before PyTorch 1.6, which is no archive.
const OLD_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// The dtypes that have a storage class. The others are bytes, with the dtype beside them.
const STORAGE_CLASSES: [(DType, &str); 10] = [
    (DType::Bool, "BoolStorage"),
    (DType::U8, "ByteStorage"),
    (DType::I8, "CharStorage"),
    (DType::I16, "ShortStorage"),
    (DType::I32, "IntStorage"),
    (DType::I64, "LongStorage"),
    (DType::F16, "HalfStorage"),
    (DType::BF16, "BFloat16Storage"),
    (DType::F32, "FloatStorage"),
    (DType::F64, "DoubleStorage"),
];

/// A saved value, with the means to read its tensors.
pub struct Loaded {
    pickle: Pickle,
    storages: Storages,
    /// Tensors that share a storage share its source, so that its CRC is computed once.
    opened: RefCell<HashMap<String, Storage>>,
}

/// A source, and the range of it that holds the elements.
type Storage = (Arc<dyn Source>, Range<u64>);

enum Storages {
    Members(Archive),
    /// In the old form: where each lies in the file.
    Appended(Arc<dyn Source>, HashMap<String, Range<u64>>),
}

/// A tensor as a view of a storage.
pub struct View {
    pub source: Arc<dyn Source>,
    pub offset: u64,
    pub tensor: Tensor,
    /// Whether the elements lie row-major from `offset` on.
    pub contiguous: bool,
}

/// The tensors of a file that holds a state dict, such as `pytorch_model.bin`.
pub fn read_state_dict(source: Arc<dyn Source>) -> Result<Tensors> {
    let loaded = Loaded::open(source.clone())?;
    let read = || {
        let entries = loaded.root().entries().context("it holds no state dict")?;
        let mut tensors = Tensors::new();
        for (key, value) in entries {
            let key = key.name().context("it holds no state dict: a key is not a name")?;
            if !key.ends_with("._extra_state") {
                tensors.insert(key.into(), loaded.view(value, key).context(key)?.tensor);
            }
        }
        Result::<_>::Ok(tensors)
    };
    read().with_context(|| source.name())
}

/// The dtype that a global such as `torch.bfloat16` names.
pub fn dtype_of(global: Item) -> Result<DType> {
    let (_, name) = global.global().ok_or_else(|| Error::damaged("the dtype is malformed"))?;
    DType::from_torch_name(name).with_context(|| format!("the dtype {name:.64} is not supported"))
}

/// The key and element type in a persistent id, `("storage", class, key, device, count)`.
fn storage_of(id: Item<'_>) -> Option<(&str, Option<DType>)> {
    let (_, class) = id.element(1)?.global()?;
    let dtype = STORAGE_CLASSES.iter().find(|entry| entry.1 == class).map(|entry| entry.0);
    Some((id.element(2)?.name()?, dtype))
}

impl Loaded {
    /// A whole file. Errors name it.
    pub fn open(source: Arc<dyn Source>) -> Result<Self> {
        refuse_pointer(source.as_ref())?;
        let mut start = [0; 32];
        check_length(source.as_ref(), start.len() as u64)?;
        source.read_at(0, &mut start)?;
        let loaded = if start.starts_with(zip::LOCAL_HEADER) {
            Self::open_archive(source.clone(), 0..source.size())
        } else if start.windows(OLD_MAGIC.len()).any(|bytes| bytes == OLD_MAGIC) {
            Self::open_old(source.clone())
        } else {
            Err(Error::damaged("not a file that torch.save wrote"))
        };
        loaded.with_context(|| source.name())
    }

    /// An archive that is a range of a file.
    pub fn open_archive(source: Arc<dyn Source>, range: Range<u64>) -> Result<Self> {
        let archive = Archive::open(source, range)?;
        let little_endian = !archive.has("byteorder") || archive.read("byteorder", 16)? == b"little";
        ensure!(little_endian, "it was saved on a big-endian machine, which is not supported");
        let pickle = Pickle::parse(archive.read("data.pkl", MOST_PICKLE)?)?;
        Ok(Self { pickle, storages: Storages::Members(archive), opened: RefCell::default() })
    }

    /// Five pickles (magic, version, machine, the value, the storages' keys), then each storage
    /// as its element count and its elements.
    fn open_old(source: Arc<dyn Source>) -> Result<Self> {
        let mut at = 0;
        let mut next = || Pickle::read(source.as_ref(), at..source.size()).inspect(|read| at = read.end());
        let (_, _, machine, pickle, keys) = (next()?, next()?, next()?, next()?, next()?);
        let little_endian = machine.root().get("little_endian").is_some_and(Item::is_true);
        ensure!(little_endian, "it was saved on a big-endian machine, which is not supported");
        let dtypes: HashMap<_, _> = pickle.persistent_ids().filter_map(storage_of).collect();
        let mut ranges = HashMap::new();
        for key in keys.root().elements().into_iter().flatten() {
            let known = key.name().and_then(|key| dtypes.get_key_value(key));
            let (key, dtype) = known.ok_or_else(|| Error::damaged("a storage belongs to no tensor"))?;
            let mut count = [0; 8];
            check_length(source.as_ref(), at + 8)?;
            source.read_at(at, &mut count)?;
            let bytes = checked_bytes(dtype.unwrap_or(DType::U8), &[u64::from_le_bytes(count) as usize])?;
            let range = at + 8..at + 8 + bytes as u64;
            at = range.end;
            ranges.insert((*key).to_owned(), range);
        }
        check_length(source.as_ref(), at)?;
        Ok(Self { pickle, storages: Storages::Appended(source, ranges), opened: RefCell::default() })
    }

    pub fn root(&self) -> Item<'_> {
        self.pickle.root()
    }

    fn storage(&self, key: &str, subject: &str) -> Result<Storage> {
        if let Some(opened) = self.opened.borrow().get(key) {
            return Ok(opened.clone());
        }
        let opened = match &self.storages {
            Storages::Members(archive) => archive.member(&format!("data/{key}"), subject)?,
            Storages::Appended(source, ranges) => {
                let range = ranges.get(key).ok_or_else(|| Error::damaged("its storage is missing"))?;
                (source.clone(), range.clone())
            }
        };
        self.opened.borrow_mut().insert(key.into(), opened.clone());
        Ok(opened)
    }

    /// The tensor that an item stands for. `subject` names it if its CRC is wrong.
    pub fn view(&self, item: Item, subject: &str) -> Result<View> {
        let (version, args) = rebuild_call(item)?;
        let parts = || {
            let storage = storage_of(args.element(0)?.persistent_id()?)?;
            Some((storage, args.element(1)?.size()?, args.element(2)?.sizes()?, args.element(3)?.sizes()?))
        };
        let ((key, stored_dtype), first, shape, steps) =
            parts().ok_or_else(|| Error::damaged("the description of the tensor is malformed"))?;
        let dtype = match args.element(6) {
            Some(global) if version == "_rebuild_tensor_v3" => dtype_of(global)?,
            _ => stored_dtype.context("its dtype is not supported")?,
        };
        // The negative and conjugate bits change what the stored values mean.
        let flags = args.element(if version == "_rebuild_tensor_v3" { 7 } else { 6 });
        let flagged = flags.and_then(Item::entries).is_some_and(|flags| flags.len() > 0);
        ensure!(!flagged, "it is a negated or conjugated view"; "save it again after resolve_neg()");

        let (source, range) = self.storage(key, subject)?;
        let empty = checked_bytes(dtype, &shape)? == 0;
        let last = shape
            .iter()
            .zip(&steps)
            .try_fold(first, |at, (len, by)| at.checked_add(len.saturating_sub(1).checked_mul(*by)?));
        let held = ((range.end - range.start) / dtype.size() as u64) as usize;
        if steps.len() != shape.len() || !(empty || last.is_some_and(|last| last < held)) {
            return Err(Error::damaged(format!(
                "a view of {shape:?} lies outside its {held} stored elements"
            )));
        }
        let offset = range.start + if empty { 0 } else { (first * dtype.size()) as u64 };
        let row_major = strides(&shape);
        let contiguous = (0..shape.len()).all(|axis| shape[axis] == 1 || steps[axis] == row_major[axis]);
        let tensor = Tensor::strided(source.clone(), offset, dtype, shape, &steps)?;
        Ok(View { source, offset, tensor, contiguous })
    }
}

/// The function that rebuilds a plain tensor and its arguments, from under a `Parameter` too.
fn rebuild_call(mut item: Item<'_>) -> Result<(&str, Item<'_>)> {
    for _ in 0..4 {
        item = match item.call() {
            Some(call @ ("_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3", _)) => {
                return Ok(call);
            }
            Some(("_rebuild_parameter" | "_rebuild_parameter_with_state", args)) => {
                args.element(0).unwrap_or(args)
            }
            // A plain tensor with attributes, which Megatron sets on its weights.
            Some(("_rebuild_from_type_v2", args)) => {
                let [function, class] = [0, 1].map(|index| args.element(index).and_then(Item::global));
                match (function, class, args.element(2)) {
                    (
                        Some((_, name @ ("_rebuild_tensor_v2" | "_rebuild_tensor_v3"))),
                        Some((_, "Tensor" | "Parameter")),
                        Some(args),
                    ) => return Ok((name, args)),
                    _ => bail!(
                        "it is a {:.64}, not a plain tensor", class.map_or("subclass", |class| class.1);
                        "save the weights as plain tensors"
                    ),
                }
            }
            Some((name, _)) => bail!("it is made by {name:.64}, not a plain tensor; nothing was executed"),
            None => break,
        };
    }
    bail!("it is not a tensor")
}

/// The storages of an archive under way.
#[derive(Default)]
pub struct Saver {
    storages: Vec<(String, Tensor)>,
}

impl Saver {
    /// Writes a tensor that has a storage of its own. `name` is what messages call it.
    pub fn tensor<'w>(&mut self, w: &'w mut Writer, name: &str, tensor: &Tensor) -> &'w mut Writer {
        let key = self.storages.len().to_string();
        self.storages.push((name.into(), tensor.clone()));
        let class = STORAGE_CLASSES.iter().find(|entry| entry.0 == tensor.dtype());
        let (rebuild, module, storage, count) = match class {
            Some((_, class)) => ("_rebuild_tensor_v2", "torch", *class, tensor.elements()),
            None => ("_rebuild_tensor_v3", "torch.storage", "UntypedStorage", tensor.bytes()),
        };
        w.call("torch._utils", rebuild, |w| {
            w.tuple(|w| w.text("storage").global(module, storage).text(&key).text("cpu").int(count as i64));
            w.persistent().int(0).sizes(tensor.shape()).sizes(&strides(tensor.shape())).bool(false);
            w.call("collections", "OrderedDict", |w| w);
            if class.is_none() { w.global("torch", tensor.dtype().torch_name()) } else { w }
        })
    }
}

/// Appends to a file an archive of the value that `value` writes.
pub fn save(
    file: &mut FileBuilder,
    value: impl for<'w> FnOnce(&'w mut Writer, &mut Saver) -> &'w mut Writer,
) {
    let (mut writer, mut saver) = (Writer::new(2), Saver::default());
    value(&mut writer, &mut saver);
    let mut members = vec![("archive/data.pkl".into(), Content::Bytes(writer.finish()))];
    for (key, (name, tensor)) in saver.storages.into_iter().enumerate() {
        members.push((format!("archive/data/{key}"), Content::Tensor(name, tensor)));
    }
    members.push(("archive/version".into(), Content::Bytes(b"3\n".into())));
    zip::write(file, members);
}
