//! A data file in the pickled form: a dict of NumPy arrays whose bytes lie inline.

use std::sync::Arc;

use crate::checkpoint::Tensors;
use crate::engine::PlannedFile;
use crate::error::{AddContext, Error, Result};
use crate::format::files::{FileBuilder, refuse_pointer};
use crate::format::pickle::{Item, Pickle, Writer};
use crate::tensor::{ByteSource, DType, Tensor, checked_bytes, strides};

/// Paddle's table of the names that the tensors had at run time.
const NAME_TABLE: &str = "StructuredToParameterName@@";

/// NumPy has no bfloat16, and Paddle no use for uint16, so one stands for the other.
const NUMPY_CODES: [(DType, &str); 10] = [
    (DType::Bool, "b1"),
    (DType::U8, "u1"),
    (DType::I8, "i1"),
    (DType::I16, "i2"),
    (DType::I32, "i4"),
    (DType::I64, "i8"),
    (DType::BF16, "u2"),
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
];

pub fn read(source: Arc<dyn ByteSource>) -> Result<Tensors> {
    refuse_pointer(source.as_ref())?;
    arrays(&source).with_context(|| source.name())
}

fn arrays(source: &Arc<dyn ByteSource>) -> Result<Tensors> {
    let pickle = Pickle::read(source.as_ref(), 0..source.size())?;
    let entries = pickle.root().entries().ok_or_else(|| Error::damaged("it holds no dict of arrays"))?;
    let mut tensors = Tensors::new();
    for (key, value) in entries {
        let key = key.name().ok_or_else(|| Error::damaged("a key is not a name"))?;
        if key != NAME_TABLE {
            // Outside a state dict, Paddle saves a tensor as (name, array).
            tensors.insert(key.into(), array(source, value.element(1).unwrap_or(value)).context(key)?);
        }
    }
    Ok(tensors)
}

fn array(source: &Arc<dyn ByteSource>, item: Item) -> Result<Tensor> {
    let parts = || match item.call()? {
        ("_reconstruct", _) => {
            let [shape, dtype, by_column, bytes] = [1, 2, 3, 4].map(|index| item.state()?.element(index));
            Some((shape?.sizes()?, dtype?, by_column?.is_true(), bytes?.bytes()?))
        }
        ("_frombuffer", args) => {
            let [bytes, dtype, shape, order] = [0, 1, 2, 3].map(|index| args.element(index));
            let order = order?.text().filter(|order| matches!(*order, "C" | "F"))?;
            Some((shape?.sizes()?, dtype?, order == "F", bytes?.bytes()?))
        }
        _ => None,
    };
    let (shape, dtype, by_column, bytes) = parts().ok_or_else(|| {
        Error::damaged("it is no NumPy array of pickle protocol 4 or 5; nothing was executed")
    })?;
    let dtype = element_type(dtype).context("its dtype or byte order is not supported")?;
    if checked_bytes(dtype, &shape)? as u64 != bytes.end - bytes.start {
        return Err(Error::damaged(format!("{} bytes are no {dtype} {shape:?}", bytes.end - bytes.start)));
    }
    let by_column_steps = || (0..shape.len()).map(|axis| shape[..axis].iter().product()).collect();
    let steps = if by_column { by_column_steps() } else { strides(&shape) };
    Tensor::strided(source.clone(), bytes.start, dtype, shape, &steps)
}

fn element_type(dtype: Item) -> Option<DType> {
    let (code, byte_order) = (dtype.call()?.1.element(0)?.text()?, dtype.state()?.element(1)?.text()?);
    NUMPY_CODES.iter().find(|entry| entry.1 == code && byte_order != ">").map(|entry| entry.0)
}

pub fn plan_file(path: &str, tensors: &[(&str, &Tensor)]) -> Result<PlannedFile> {
    let code = |(key, tensor): &(&str, &Tensor)| {
        let entry = NUMPY_CODES.iter().find(|entry| entry.0 == tensor.dtype());
        entry.map(|entry| entry.1).with_context(|| format!("{key}: Paddle's pickles cannot hold {tensor:?}"))
    };
    let codes = tensors.iter().map(code).collect::<Result<Vec<_>>>()?;
    let (mut file, mut writer) = (FileBuilder::new(path), Writer::new(4));
    let entries = tensors.iter().zip(codes).map(Some).chain([None]);
    writer.dict(entries, |w, entry| {
        let Some((&(key, tensor), code)) = entry else {
            return w.text(NAME_TABLE).dict(tensors, |w, (key, _)| w.text(key).text(key));
        };
        // NumPy 2 still answers to this module's name, for the sake of pickles.
        w.text(key).call("numpy.core.multiarray", "_reconstruct", |w| {
            w.global("numpy", "ndarray").sizes(&[0]).byte(b'b')
        });
        w.with_state(|w| {
            w.tuple(|w| {
                let (version, by_column) = (1, false);
                write_element_type(w.int(version).sizes(tensor.shape()), code).bool(by_column);
                file.bytes(w.break_for_bytes(tensor.bytes()));
                file.tensor(key.into(), tensor.clone(), None);
                w
            })
        })
    });
    file.bytes(writer.finish());
    Ok(file.finish())
}

/// A plain `numpy.dtype` as NumPy pickles it: a state of version 3, with no fields and no own size.
fn write_element_type<'w>(w: &'w mut Writer, code: &str) -> &'w mut Writer {
    let byte_order = if code.ends_with('1') { "|" } else { "<" };
    w.call("numpy", "dtype", |w| w.text(code).bool(false).bool(true));
    w.with_state(|w| w.tuple(|w| w.int(3).text(byte_order).none().none().none().int(-1).int(-1).int(0)))
}
