//! Recognises the calls by which PyTorch would rebuild a tensor.

use super::{REBUILD_TYPED, REBUILD_UNTYPED, STORAGE_CLASSES};
use crate::error::{AddContext, Error, Result, bail, ensure};
use crate::format::pickle::Item;
use crate::tensor::DType;

/// A pickle can make a `Parameter` its own content.
const MOST_WRAPPERS: usize = 4;

/// What a persistent id, `("storage", class, key, device, count)`, says.
pub struct StorageId<'a> {
    pub key: &'a str,
    /// None for bytes that have no type.
    pub dtype: Option<DType>,
}

impl<'a> StorageId<'a> {
    pub fn read(id: Item<'a>) -> Option<Self> {
        let (_, class) = id.element(1)?.global()?;
        let dtype = STORAGE_CLASSES.iter().find(|(_, known)| *known == class).map(|(dtype, _)| *dtype);
        Some(Self { key: id.element(2)?.name()?, dtype })
    }
}

/// A tensor as a view of a storage, counted in elements.
pub struct Rebuild<'a> {
    pub storage: &'a str,
    pub dtype: DType,
    pub first: usize,
    pub shape: Vec<usize>,
    pub steps: Vec<usize>,
}

impl<'a> Rebuild<'a> {
    pub fn read(item: Item<'a>) -> Result<Self> {
        let (function, args) = rebuild_call(item)?;
        let mut args = args.elements().into_iter().flatten();
        let mut leading = || {
            let storage = StorageId::read(args.next()?.persistent_id()?)?;
            Some((storage, args.next()?.size()?, args.next()?.sizes()?, args.next()?.sizes()?))
        };
        let (storage, first, shape, steps) =
            leading().ok_or_else(|| Error::damaged("the description of the tensor is malformed"))?;
        let (_requires_grad, _hooks) = (args.next(), args.next());
        let named = if function == REBUILD_UNTYPED { args.next().map(dtype_of).transpose()? } else { None };
        let dtype = named.or(storage.dtype).context("its dtype is not supported")?;
        // The negative and conjugate bits change what the stored values mean.
        let has_bits = args.next().and_then(Item::entries).is_some_and(|bits| bits.len() > 0);
        ensure!(!has_bits, "it is a negated or conjugated view"; "save it again after resolve_neg()");
        Ok(Self { storage: storage.key, dtype, first, shape, steps })
    }

    /// Whether every element is among the first `stored` of the storage.
    pub fn lies_within(&self, stored: usize) -> bool {
        let advance =
            |at: usize, (len, step): (&usize, &usize)| at.checked_add((len - 1).checked_mul(*step)?);
        let last = || self.shape.iter().zip(&self.steps).try_fold(self.first, advance);
        self.steps.len() == self.shape.len()
            && (self.shape.contains(&0) || last().is_some_and(|last| last < stored))
    }
}

/// The dtype that a global such as `torch.bfloat16` names.
pub fn dtype_of(global: Item) -> Result<DType> {
    let (_, name) = global.global().ok_or_else(|| Error::damaged("the dtype is malformed"))?;
    DType::from_torch_name(name).with_context(|| format!("the dtype {name:.64} is not supported"))
}

/// The function that rebuilds a plain tensor and its arguments, from under a `Parameter` too.
fn rebuild_call(mut item: Item<'_>) -> Result<(&str, Item<'_>)> {
    for _ in 0..MOST_WRAPPERS {
        match item.call() {
            Some(call @ ("_rebuild_tensor" | REBUILD_TYPED | REBUILD_UNTYPED, _)) => return Ok(call),
            Some(("_rebuild_parameter" | "_rebuild_parameter_with_state", args)) => {
                item = args.element(0).unwrap_or(args);
            }
            Some(("_rebuild_from_type_v2", args)) => return with_attributes(args),
            Some((name, _)) => bail!("it is made by {name:.64}, not a plain tensor; nothing was executed"),
            None => break,
        }
    }
    bail!("it is not a tensor")
}

/// The same for a tensor with attributes, which Megatron sets on its weights.
fn with_attributes(args: Item<'_>) -> Result<(&str, Item<'_>)> {
    let name_at = |index| Some(args.element(index)?.global()?.1);
    match (name_at(0), name_at(1), args.element(2)) {
        (Some(function @ (REBUILD_TYPED | REBUILD_UNTYPED)), Some("Tensor" | "Parameter"), Some(args)) => {
            Ok((function, args))
        }
        (_, class, _) => bail!(
            "it is a {:.64}, not a plain tensor", class.unwrap_or("subclass");
            "save the weights as plain tensors"
        ),
    }
}
