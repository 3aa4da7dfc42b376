//! One safetensors file: a length, a JSON header, then the tensors end to end.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::{Dtype, TensorInfo};
use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::files::{FileBuilder, refuse_pointer};
use super::packer::Packer;
use super::phases;
use crate::checkpoint::Tensors;
use crate::engine::PlannedFile;
use crate::error::{AddContext, Error, Result};
use crate::tensor::{BLOCK, ByteSource, DType, FileSource, Tensor, checked_bytes};

/// The header follows its length, which takes this many bytes.
pub const HEADER_START: u64 = 8;
/// The reference implementation's limit. 90,000 tensors in one file need 12 MB.
const LONGEST_HEADER: u64 = 100_000_000;
const MOST_TENSORS: usize = 400_000;
const MOST_AXES: usize = 16;

/// The tensors of a file. The header is checked against the file's size; no value is read.
pub fn read(source: Arc<dyn ByteSource>) -> Result<Tensors> {
    let (header, file) = (header_bytes(source.as_ref())?, source.name());
    let start = HEADER_START + header.len() as u64;
    let damaged = |cause: String| Error::damaged(cause).context(&file);
    let mut entries = parse(header).map_err(|error| damaged(format!("bad header: {error}")))?;
    entries.sort_by_key(|(_, info)| info.data_offsets);

    let (mut tensors, mut at) = (Tensors::new(), 0);
    for (name, TensorInfo { dtype, shape, data_offsets: (begin, end) }) in entries {
        let dtype = DType::from_safetensors(dtype).context(&name).context(&file)?;
        let bytes = checked_bytes(dtype, &shape).context(&name).context(&file)?;
        if end.checked_sub(begin) != Some(bytes) {
            return Err(damaged(format!("{name}: bytes {begin}..{end} do not hold {dtype} {shape:?}")));
        }
        if begin != at {
            let fault = if begin < at { "overlaps" } else { "leaves a gap after" };
            return Err(damaged(format!("{name} starts at byte {begin}, which {fault} the data before it")));
        }
        at = end;
        if tensors.contains_key(&name) {
            return Err(damaged(format!("the header lists {name} twice")));
        }
        tensors.insert(name, Tensor::stored(source.clone(), start + begin as u64, dtype, shape)?);
    }
    match source.size() - start - at as u64 {
        0 => Ok(tensors),
        extra => Err(damaged(format!("{extra} bytes follow the last tensor"))),
    }
}

pub fn read_file(path: &Path) -> Result<Tensors> {
    read(FileSource::open(path)?)
}

/// The text that the header's `__metadata__` has under a key.
pub fn metadata(source: &dyn ByteSource, key: &str) -> Result<Option<String>> {
    Ok(all_metadata(source)?.remove(key))
}

pub fn all_metadata(source: &dyn ByteSource) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Header {
        #[serde(rename = "__metadata__")]
        metadata: Option<BTreeMap<String, String>>,
    }
    let header: Header = serde_json::from_slice(&header_bytes(source)?)
        .map_err(|error| Error::damaged(format!("{}: bad header: {error}", source.name())))?;
    Ok(header.metadata.unwrap_or_default())
}

fn header_bytes(source: &dyn ByteSource) -> Result<Vec<u8>> {
    refuse_pointer(source)?;
    let damaged = |cause: String| {
        Error::damaged(format!("{} {cause}", source.name())).hint("copy or download it again")
    };
    if source.size() < HEADER_START {
        return Err(damaged(format!("is truncated: it has only {} bytes", source.size())));
    }
    let mut length = [0; 8];
    source.read_at(0, &mut length)?;
    let length = u64::from_le_bytes(length);
    if length > LONGEST_HEADER {
        return Err(damaged(format!(
            "is no safetensors file: its header would take {length} bytes, and the limit is {LONGEST_HEADER}"
        )));
    }
    if length > source.size() - HEADER_START {
        return Err(damaged(format!("is truncated: it ends within its header of {length} bytes")));
    }
    let mut header = vec![0; length as usize];
    source.read_at(HEADER_START, &mut header)?;
    Ok(header)
}

/// The entries as listed. The crate's own `Metadata` would hide a repeated name, and has no limits.
fn parse(header: Vec<u8>) -> serde_json::Result<Vec<(String, TensorInfo)>> {
    let mut json = serde_json::Deserializer::from_slice(&header);
    let entries = json.deserialize_map(Entries(Vec::new()))?;
    json.end().map(|()| entries)
}

struct Entries(Vec<(String, TensorInfo)>);

impl<'de> Visitor<'de> for Entries {
    type Value = Vec<(String, TensorInfo)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("tensors by name")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self::Value, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
            } else if self.0.len() == MOST_TENSORS {
                return Err(de::Error::custom(format!("it passes the limit of {MOST_TENSORS} tensors")));
            } else {
                let named = |error: String| de::Error::custom(format!("{name:.200}: {error:.400}"));
                let Entry(info) = map.next_value().map_err(|error| named(error.to_string()))?;
                self.0.push((name, info));
            }
        }
        Ok(self.0)
    }
}

#[derive(Deserialize)]
struct Entry(#[serde(with = "FewAxes")] TensorInfo);

/// Reads a [`TensorInfo`], but stops at the limit: a shape of 100 MB would take 400 MB of memory.
#[derive(Deserialize)]
#[serde(remote = "TensorInfo")]
struct FewAxes {
    dtype: Dtype,
    #[serde(deserialize_with = "shape")]
    shape: Vec<usize>,
    data_offsets: (usize, usize),
}

fn shape<'de, D: Deserializer<'de>>(json: D) -> Result<Vec<usize>, D::Error> {
    json.deserialize_seq(Shape(Vec::new()))
}

struct Shape(Vec<usize>);

impl<'de> Visitor<'de> for Shape {
    type Value = Vec<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a shape")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut lengths: A) -> Result<Self::Value, A::Error> {
        while let Some(length) = lengths.next_element()? {
            if self.0.len() == MOST_AXES {
                return Err(de::Error::custom(format!("it passes the limit of {MOST_AXES} axes")));
            }
            self.0.push(length);
        }
        Ok(self.0)
    }
}

/// A file that holds these tensors, each aligned: the large ones by their phases, and then the widest types first.
pub fn plan_file<'a>(path: &str, tensors: impl IntoIterator<Item = (&'a String, &'a Tensor)>) -> PlannedFile {
    plan_file_with(path, tensors, &json!({"format": "pt"}))
}

/// The same with this `__metadata__`, an object of strings.
pub fn plan_file_with<'a>(
    path: &str,
    tensors: impl IntoIterator<Item = (&'a String, &'a Tensor)>,
    metadata: &Value,
) -> PlannedFile {
    let mut tensors: Vec<_> = tensors.into_iter().collect();
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let (phase, aligned) = phases::take_aligned(&mut tensors).unzip();
    tensors.splice(..0, aligned.into_iter().flatten());

    let mut text = Packer::default();
    text.push(format!(r#"{{"__metadata__":{metadata}"#));
    let mut at = 0;
    for (name, tensor) in &tensors {
        let offsets = [at, at + tensor.bytes()];
        let entry = json!({"dtype": tensor.dtype(), "shape": tensor.shape(), "data_offsets": offsets});
        text.push(format!(",{}:{entry}", json!(name)));
        at = offsets[1];
    }
    text.push("}");
    let (phase, period) = phase.map_or((0, 8), |phase| (phase, BLOCK));
    text.push(" ".repeat(((phase + period - (HEADER_START + text.size()) % period) % period) as usize));

    let (length, header) = (text.size(), text.finish());
    let mut file = FileBuilder::with_capacity(path, 1 + header.len() + tensors.len());
    file.bytes(length.to_le_bytes().to_vec());
    file.spans(header);
    for (name, tensor) in tensors {
        file.tensor(name.as_str().into(), tensor.clone(), None);
    }
    file.finish()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::tests::bytes_of;

    fn open(entries: &str, data: usize) -> Result<Tensors> {
        let header = format!("{{{entries}}}");
        read(Arc::new([&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data]].concat()))
    }

    fn entry(name: &str, shape: &str, begin: u64, end: u64) -> String {
        format!(r#""{name}":{{"dtype":"F16","shape":{shape},"data_offsets":[{begin},{end}]}}"#)
    }

    #[test]
    fn the_reference_crate_reads_what_is_written() {
        let tensor = |dtype, shape: &[usize], bytes: &[u8]| {
            Tensor::from_bytes(dtype, shape.to_vec(), bytes.to_vec()).unwrap()
        };
        let tensors = Tensors::from([
            ("a \"é\"".into(), tensor(DType::U8, &[3], &[1, 2, 3])),
            ("empty".into(), tensor(DType::BF16, &[0, 4], &[])),
            ("scalar".into(), tensor(DType::F32, &[], &[4, 5, 6, 7])),
        ]);
        let file = bytes_of(&plan_file("", &tensors));
        let theirs = ::safetensors::SafeTensors::deserialize(&file).unwrap();
        let ours = read(Arc::new(file.clone())).unwrap();
        for (name, tensor) in &tensors {
            let view = theirs.tensor(name).unwrap();
            assert_eq!((view.shape(), view.data()), (tensor.shape(), &tensor.to_bytes().unwrap()[..]));
            assert_eq!((view.data().as_ptr().addr() - file.as_ptr().addr()) % tensor.dtype().size(), 0);
            assert!(ours[name].same_bytes(tensor).unwrap());
        }
    }

    #[test]
    fn each_fault_of_a_header_is_named() {
        let first = entry("a", "[2]", 0, 4);
        for (entries, data, cause) in [
            (first.clone(), 3, "truncated"),
            (first.clone(), 5, "1 bytes follow"),
            (entry("a", "[3]", 0, 4), 4, "do not hold"),
            (entry("a", "[2]", 4, 0), 4, "do not hold"),
            (entry("a", "[-2]", 0, 4), 4, "bad header: a:"),
            (entry("a", "[4294967296,4294967296]", 0, 0), 0, "impossibly large"),
            (entry("a", &format!("{:?}", [1; 17]), 0, 2), 2, "limit of 16 axes"),
            (format!("{first},{}", entry("b", "[2]", 2, 6)), 6, "overlaps"),
            (format!("{first},{}", entry("b", "[2]", 6, 10)), 10, "gap"),
            (format!("{first},{}", entry("a", "[2]", 4, 8)), 8, "twice"),
            (first.replace("F16", "F5"), 4, "a: unknown variant `F5`"),
            (format!("{first}}}"), 4, "trailing"),
        ] {
            let error = open(&entries, data).unwrap_err();
            assert!(error.is_damage() && error.to_string().contains(cause), "{error}");
        }
        let error = open(&first.replace("F16", "C64"), 4).unwrap_err();
        assert!(!error.is_damage() && error.to_string().contains("a: the dtype C64 is valid"), "{error}");
        // The reference crate refuses metadata other than strings, which some writers store.
        open(&format!(r#""__metadata__":{{"step":[7]}},{first}"#), 4).unwrap();
    }

    #[test]
    fn other_files_are_recognised() {
        let way_out = |file: &[u8]| read(Arc::new(file.to_vec())).unwrap_err().way_out().unwrap().to_owned();
        assert!(way_out(b"version https://git-lfs.github.com/spec/v1\nsize 5\n").contains("git lfs pull"));
        assert!(way_out(b"<!DOCTYPE html>").contains("download"));
        assert!(way_out(b"").contains("download"));
    }
}
