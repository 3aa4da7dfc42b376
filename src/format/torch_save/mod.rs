//! What `torch.save` writes: a pickle whose tensors are views of storages kept beside it.
//!
//! [`Loaded`] is an opened file, and a [`View`] says where one of its tensors lies. [`save`] writes one.

mod read;
mod rebuild;
mod write;

pub use self::read::{Loaded, View, read_state_dict};
pub use self::rebuild::dtype_of;
pub use self::write::{Series, frame_of_tensor, frame_of_value, save};
use crate::tensor::DType;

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

/// The function that rebuilds a tensor from a storage of one of those classes.
const REBUILD_TYPED: &str = "_rebuild_tensor_v2";
/// The one that takes the dtype as one more argument.
const REBUILD_UNTYPED: &str = "_rebuild_tensor_v3";
