//! Opens a saved value, and finds where its tensors lie.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use super::rebuild::{Rebuild, StorageId};
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Error, Result, ensure};
use crate::format::files::{Place, check_length, refuse_pointer};
use crate::format::pickle::{Item, Pickle};
use crate::format::zip::{self, Archive};
use crate::tensor::{ByteSource, DType, Tensor, checked_bytes, strides};

/// The pickle of an archive is read whole, for its CRC.
const MOST_PICKLE: u64 = 128 << 20;
/// The first pickle of a file from before PyTorch 1.6, which is no archive.
const OLD_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const BIG_ENDIAN: &str = "it was saved on a big-endian machine, which is not supported";

/// A saved value, with the means to read its tensors.
pub struct Loaded {
    pickle: Pickle,
    /// None in the form from before PyTorch 1.6, whose storages are all found on opening.
    archive: Option<Archive>,
    /// Those found so far. Tensors that share one share its source, so that its CRC is computed once.
    storages: RefCell<HashMap<String, Place>>,
}

/// A tensor as a view of a storage.
pub struct View {
    pub source: Arc<dyn ByteSource>,
    pub offset: u64,
    pub tensor: Tensor,
    /// Whether the elements lie row-major from `offset` on.
    pub contiguous: bool,
}

/// The tensors of a file that holds a state dict, such as `pytorch_model.bin`.
pub fn read_state_dict(source: Arc<dyn ByteSource>) -> Result<Tensors> {
    Loaded::open(source.clone())?.state_dict().with_context(|| source.name())
}

impl Loaded {
    /// A whole file. Errors name it.
    pub fn open(source: Arc<dyn ByteSource>) -> Result<Self> {
        refuse_pointer(source.as_ref())?;
        let mut start = [0; 32];
        check_length(source.as_ref(), start.len() as u64)?;
        source.read_at(0, &mut start)?;
        let loaded = if start.starts_with(zip::LOCAL_HEADER) {
            Self::open_archive(Place::whole(source.clone()))
        } else if start.windows(OLD_MAGIC.len()).any(|bytes| bytes == OLD_MAGIC) {
            Self::open_old(&source)
        } else {
            Err(Error::damaged("not a file that torch.save wrote"))
        };
        loaded.with_context(|| source.name())
    }

    /// An archive that is a range of a file.
    pub fn open_archive(place: Place) -> Result<Self> {
        let archive = Archive::open(place)?;
        ensure!(!archive.has("byteorder") || archive.read("byteorder", 16)? == b"little", "{BIG_ENDIAN}");
        let pickle = Pickle::parse(archive.read("data.pkl", MOST_PICKLE)?)?;
        Ok(Self { pickle, archive: Some(archive), storages: RefCell::default() })
    }

    /// Five pickles, then each storage as its element count and its elements.
    fn open_old(source: &Arc<dyn ByteSource>) -> Result<Self> {
        let mut at = 0;
        let mut next = || Pickle::read(source.as_ref(), at..source.size()).inspect(|read| at = read.end());
        let (_magic, _version, machine, pickle, keys) = (next()?, next()?, next()?, next()?, next()?);
        ensure!(machine.root().get("little_endian").is_some_and(Item::is_true), "{BIG_ENDIAN}");
        let ids = pickle.persistent_ids().filter_map(StorageId::read);
        let dtypes: HashMap<_, _> = ids.map(|id| (id.key, id.dtype.unwrap_or(DType::U8))).collect();
        let mut storages = HashMap::new();
        for key in keys.root().elements().into_iter().flatten() {
            let known = key.name().and_then(|key| dtypes.get_key_value(key));
            let (&key, &dtype) = known.ok_or_else(|| Error::damaged("a storage belongs to no tensor"))?;
            let mut count = [0; 8];
            let start = at + count.len() as u64;
            check_length(source.as_ref(), start)?;
            source.read_at(at, &mut count)?;
            at = start + checked_bytes(dtype, &[u64::from_le_bytes(count) as usize])? as u64;
            storages.insert(key.to_owned(), Place { source: source.clone(), range: start..at });
        }
        check_length(source.as_ref(), at)?;
        Ok(Self { pickle, archive: None, storages: storages.into() })
    }

    pub fn root(&self) -> Item<'_> {
        self.pickle.root()
    }

    fn state_dict(&self) -> Result<Tensors> {
        let mut tensors = Tensors::new();
        for (key, value) in self.root().entries().context("it holds no state dict")? {
            let key = key.name().context("it holds no state dict: a key is not a name")?;
            if !key.ends_with("._extra_state") {
                tensors.insert(key.into(), self.view(value, key).context(key)?.tensor);
            }
        }
        Ok(tensors)
    }

    fn storage(&self, key: &str, subject: &str) -> Result<Place> {
        if let Some(known) = self.storages.borrow().get(key) {
            return Ok(known.clone());
        }
        let archive = self.archive.as_ref().ok_or_else(|| Error::damaged("its storage is missing"))?;
        let place = archive.member(&format!("data/{key}"), subject)?;
        self.storages.borrow_mut().insert(key.into(), place.clone());
        Ok(place)
    }

    /// The tensor that an item stands for. `subject` names it if its CRC is wrong.
    pub fn view(&self, item: Item, subject: &str) -> Result<View> {
        let rebuild = Rebuild::read(item)?;
        let storage = self.storage(rebuild.storage, subject)?;
        let stored = storage.size() as usize / rebuild.dtype.size();
        if !rebuild.lies_within(stored) {
            let cause = format!("a view of {:?} lies outside its {stored} stored elements", rebuild.shape);
            return Err(Error::damaged(cause));
        }
        let Rebuild { dtype, first, shape, steps, .. } = rebuild;
        let skipped = if checked_bytes(dtype, &shape)? == 0 { 0 } else { first * dtype.size() };
        let offset = storage.range.start + skipped as u64;
        let row_major = strides(&shape);
        let contiguous = (0..shape.len()).all(|axis| shape[axis] == 1 || steps[axis] == row_major[axis]);
        let tensor = Tensor::strided(storage.source.clone(), offset, dtype, shape, &steps)?;
        Ok(View { source: storage.source, offset, tensor, contiguous })
    }
}
