//! Zip archives of uncompressed members, as `torch.save` uses them. An archive may be any range of
//! a file: its offsets count from its own first byte.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::files::FileBuilder;
use crate::error::{Error, Result};
use crate::tensor::{CrcChecked, Source, Tensor};

const MOST_ENTRIES: u64 = 500_000;
const MOST_DIRECTORY: u64 = 64 << 20;

pub const LOCAL_HEADER: &[u8] = b"PK\x03\x04";
const CENTRAL_HEADER: &[u8] = b"PK\x01\x02";
const END: &[u8] = b"PK\x05\x06";
const END64: &[u8] = b"PK\x06\x06";
const END64_LOCATOR: &[u8] = b"PK\x06\x07";
/// A 32-bit field with this value has its real one in a zip64 record.
const SEE_ZIP64: u64 = 0xffff_ffff;
/// Data starts at a multiple of this, as in PyTorch's own files, so that it can be mapped.
const ALIGNMENT: u64 = 64;

/// The directory of an archive.
pub struct Archive {
    window: Window,
    /// By name, without the top folder.
    entries: HashMap<Box<[u8]>, Entry>,
}

struct Entry {
    header: u64,
    size: u64,
    crc: u32,
    compressed: bool,
}

/// The bytes of an archive. Its two ends are kept, which for one tensor is all but the data.
struct Window {
    source: Arc<dyn Source>,
    range: Range<u64>,
    ends: Vec<(u64, Vec<u8>)>,
}

fn malformed(what: &str) -> Error {
    Error::damaged(format!("malformed zip archive: {what}")).hint("the file is corrupt; copy it again")
}

/// The little-endian number at `at`, in bytes whose length was checked.
fn number(bytes: &[u8], at: usize, width: usize) -> u64 {
    bytes[at..at + width].iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

impl Window {
    fn new(source: Arc<dyn Source>, range: Range<u64>) -> Result<Self> {
        let mut window = Self { source, range, ends: Vec::new() };
        let len = window.size().min(1536);
        for at in [0, window.size() - len] {
            window.ends.push((at, window.read(at, len)?));
        }
        Ok(window)
    }

    fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// A stretch of the archive, as a range of the source.
    fn locate(&self, at: u64, len: u64) -> Result<Range<u64>> {
        match at.checked_add(len) {
            Some(end) if end <= self.size() => Ok(self.range.start + at..self.range.start + end),
            _ => Err(malformed("a record reaches past the end")),
        }
    }

    fn read(&self, at: u64, len: u64) -> Result<Vec<u8>> {
        let range = self.locate(at, len)?;
        for (start, bytes) in &self.ends {
            if *start <= at && at + len <= start + bytes.len() as u64 {
                return Ok(bytes[(at - start) as usize..][..len as usize].into());
            }
        }
        let mut bytes = vec![0; len as usize];
        self.source.read_at(range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// Where the end record starts. A comment of up to 64 KiB may follow it.
    fn find_end(&self) -> Result<u64> {
        for len in [22, 22 + 0xffff] {
            let start = self.size().saturating_sub(len);
            let tail = self.read(start, self.size() - start)?;
            if let Some(at) = tail.windows(22).rposition(|record| record.starts_with(END)) {
                return Ok(start + at as u64);
            }
        }
        Err(Error::damaged("the zip archive has no directory at its end: it is truncated or corrupt")
            .hint("copy or download the file again"))
    }

    /// The central directory, and its number of entries.
    fn directory(&self) -> Result<(Vec<u8>, u64)> {
        let end_at = self.find_end()?;
        let end = self.read(end_at, 22)?;
        let (mut count, mut len, mut at) = (number(&end, 10, 2), number(&end, 12, 4), number(&end, 16, 4));
        let locator = self.read(end_at.saturating_sub(20), 20)?;
        if locator.starts_with(END64_LOCATOR) {
            let end = self.read(number(&locator, 8, 8), 56)?;
            if !end.starts_with(END64) {
                return Err(malformed("the zip64 end record is missing"));
            }
            (count, len, at) = (number(&end, 32, 8), number(&end, 40, 8), number(&end, 48, 8));
        }
        if count > MOST_ENTRIES || len > MOST_DIRECTORY {
            return Err(Error::damaged(format!(
                "the zip archive exceeds a limit: {count} entries in a directory of {len} bytes, \
                 where {MOST_ENTRIES} entries and 64 MiB are the most"
            )));
        }
        Ok((self.read(at, len)?, count))
    }
}

/// Takes one record off the front of the central directory.
fn next_entry<'a>(directory: &mut &'a [u8]) -> Option<(&'a [u8], Entry)> {
    let fixed = directory.split_off(..46).filter(|fixed| fixed.starts_with(CENTRAL_HEADER))?;
    let [name, extra, _comment] = [28, 30, 32].map(|at| directory.split_off(..number(fixed, at, 2) as usize));
    let mut extra = extra?;
    let mut wide = [24, 20, 42].map(|at| number(fixed, at, 4));
    while let Some(header) = extra.split_off(..4) {
        let mut field = extra.split_off(..number(header, 2, 2) as usize)?;
        if number(header, 0, 2) == 1 {
            for value in wide.iter_mut().filter(|value| **value == SEE_ZIP64) {
                *value = number(field.split_off(..8)?, 0, 8);
            }
        }
    }
    let [size, _stored_size, header] = wide;
    let compressed = number(fixed, 10, 2) != 0 || number(fixed, 8, 2) & 1 != 0;
    Some((name?, Entry { header, size, crc: number(fixed, 16, 4) as u32, compressed }))
}

impl Archive {
    pub fn open(source: Arc<dyn Source>, range: Range<u64>) -> Result<Self> {
        let window = Window::new(source, range)?;
        let (directory, count) = window.directory()?;
        let (mut directory, mut entries) = (directory.as_slice(), HashMap::new());
        for _ in 0..count {
            let (path, entry) =
                next_entry(&mut directory).ok_or_else(|| malformed("a bad directory entry"))?;
            let name = path.splitn(2, |&byte| byte == b'/').last().unwrap_or(path);
            if entries.insert(name.into(), entry).is_some() {
                return Err(malformed("two members have one name"));
            }
        }
        Ok(Self { window, entries })
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name.as_bytes())
    }

    /// A member's entry, and where in the archive its data starts.
    fn find(&self, name: &str) -> Result<(&Entry, u64)> {
        let entry = self.entries.get(name.as_bytes());
        let entry = entry.ok_or_else(|| malformed(&format!("it has no member {name}")))?;
        if entry.compressed {
            return Err(Error::new(format!("the member {name} is compressed or encrypted"))
                .hint("load the file in PyTorch and write it again with torch.save"));
        }
        let header = self.window.read(entry.header, 30)?;
        if !header.starts_with(LOCAL_HEADER) {
            return Err(malformed(&format!("the header of {name} is not where the directory says")));
        }
        Ok((entry, entry.header + 30 + number(&header, 26, 2) + number(&header, 28, 2)))
    }

    /// A source and the range of it that is the member, whose CRC is checked as it is read.
    /// `subject` names the content in messages.
    pub fn member(&self, name: &str, subject: &str) -> Result<(Arc<dyn Source>, Range<u64>)> {
        let (entry, at) = self.find(name)?;
        let (source, range) = (self.window.source.clone(), self.window.locate(at, entry.size)?);
        Ok(match entry.crc {
            // PyTorch can be told to leave the CRC out.
            0 => (source, range),
            crc => (CrcChecked::new(source, range, crc, subject), 0..entry.size),
        })
    }

    /// All of a member of at most `most` bytes.
    pub fn read(&self, name: &str, most: u64) -> Result<Vec<u8>> {
        let (entry, at) = self.find(name)?;
        if entry.size > most {
            let size = entry.size;
            return Err(Error::damaged(format!(
                "{name} has {size} bytes, which exceeds the limit of {most}"
            )));
        }
        let bytes = self.window.read(at, entry.size)?;
        if entry.crc != 0 && entry.crc != crc32fast::hash(&bytes) {
            return Err(
                Error::damaged(format!("bad CRC in {name}")).hint("the file is corrupt; copy it again")
            );
        }
        Ok(bytes)
    }
}

/// What a member holds.
pub enum Content {
    Bytes(Vec<u8>),
    /// With what messages call it.
    Tensor(String, Tensor),
}

/// Appends numbers of the given widths.
fn put(out: &mut Vec<u8>, fields: &[(u64, usize)]) {
    for &(value, width) in fields {
        out.extend(&value.to_le_bytes()[..width]);
    }
}

/// The fields that a local header and a directory entry share, up to the name's length.
fn put_common(out: &mut Vec<u8>, name: &str, crc: u32, size: u64, zip64: bool) {
    const FIRST_OF_JANUARY_1980: u64 = 0x21;
    let (version, size) = if zip64 { (45, SEE_ZIP64) } else { (20, size) };
    put(out, &[(version, 2), (0, 2), (0, 2), (0, 2), (FIRST_OF_JANUARY_1980, 2)]);
    put(out, &[(crc.into(), 4), (size, 4), (size, 4), (name.len() as u64, 2)]);
}

/// Appends an archive of these members to a file.
pub fn write(file: &mut FileBuilder, members: Vec<(String, Content)>) {
    let (count, base) = (members.len() as u64, file.size());
    let (mut directory, mut laid_out, mut at) = (Vec::new(), Vec::new(), 0);
    for (name, content) in members {
        let (crc, size) = match &content {
            Content::Bytes(bytes) => (crc32fast::hash(bytes), bytes.len() as u64),
            Content::Tensor(_, tensor) => (0, tensor.bytes() as u64),
        };
        let zip64 = size.max(at) >= SEE_ZIP64;
        let crc_at = (at + 14, directory.len() as u64 + 16);

        let mut extra = Vec::new();
        if zip64 {
            put(&mut extra, &[(1, 2), (16, 2), (size, 8), (size, 8)]);
        }
        if let Content::Tensor(..) = content {
            let unpadded = at + (30 + name.len() + extra.len() + 4) as u64;
            let padding = unpadded.next_multiple_of(ALIGNMENT) - unpadded;
            put(&mut extra, &[(u16::from_le_bytes(*b"FB").into(), 2), (padding, 2)]);
            extra.resize(extra.len() + padding as usize, 0);
        }
        let mut header = LOCAL_HEADER.to_vec();
        put_common(&mut header, &name, crc, size, zip64);
        put(&mut header, &[(extra.len() as u64, 2)]);
        header.extend(name.as_bytes().iter().chain(&extra));

        directory.extend(CENTRAL_HEADER);
        put(&mut directory, &[(45, 2)]);
        put_common(&mut directory, &name, crc, size, zip64);
        let (extra_len, offset) = if zip64 { (28, SEE_ZIP64) } else { (0, at) };
        put(&mut directory, &[(extra_len, 2), (0, 2), (0, 2), (0, 2), (0, 4), (offset, 4)]);
        directory.extend(name.as_bytes());
        if zip64 {
            put(&mut directory, &[(1, 2), (24, 2), (size, 8), (size, 8), (at, 8)]);
        }
        at += header.len() as u64 + size;
        laid_out.push((header, content, crc_at));
    }
    for (header, content, (in_header, in_directory)) in laid_out {
        file.bytes(&header);
        match content {
            Content::Bytes(bytes) => file.bytes(&bytes),
            Content::Tensor(name, tensor) => {
                file.tensor(name, tensor, vec![base + in_header, base + at + in_directory]);
            }
        }
    }
    put_end(&mut directory, count, at);
    file.bytes(&directory);
}

/// Appends the end records to a directory that starts at `at`.
fn put_end(directory: &mut Vec<u8>, count: u64, at: u64) {
    let len = directory.len() as u64;
    if count >= 0xffff || at + len >= SEE_ZIP64 {
        directory.extend(END64);
        put(directory, &[(44, 8), (45, 2), (45, 2), (0, 8), (count, 8), (count, 8), (len, 8), (at, 8)]);
        directory.extend(END64_LOCATOR);
        put(directory, &[(0, 4), (at + len, 8), (1, 4)]);
    }
    let count = count.min(0xffff);
    directory.extend(END);
    put(directory, &[(0, 4), (count, 2), (count, 2), (len, 4), (at.min(SEE_ZIP64), 4), (0, 2)]);
}
