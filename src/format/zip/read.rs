//! Finds the members of an archive.

use std::collections::HashMap;
use std::ops::Range;

use super::{
    CENTRAL_HEADER, END, END64, END64_LOCATOR, Field, LOCAL_HEADER, SEE_ZIP64, ZIP64_TAG, central, end,
    end64, extra, local, locator,
};
use crate::error::{Error, Result, bail};
use crate::format::files::Place;
use crate::tensor::CrcChecked;

const MOST_ENTRIES: u64 = 500_000;
const MOST_DIRECTORY: u64 = 64 << 20;
/// For an archive of one tensor, this much at each end is all but the data.
const KEPT_END: u64 = 1536;
const ENCRYPTED_FLAG: u64 = 1;
const CORRUPT: &str = "the file is corrupt; copy it again";

/// The directory of an archive.
pub struct Archive {
    window: Window,
    /// By name, without the top folder.
    entries: HashMap<Box<[u8]>, Entry>,
}

struct Entry {
    header_at: u64,
    size: u64,
    /// Zero where PyTorch was told to leave it out.
    crc: u32,
    /// Neither compressed nor encrypted.
    is_plain: bool,
}

/// The bytes of an archive.
struct Window {
    place: Place,
    /// Its first and last bytes, each with their offset, so that opening it takes two reads.
    ends: Vec<(u64, Vec<u8>)>,
}

fn malformed(what: &str) -> Error {
    Error::damaged(format!("malformed zip archive: {what}")).hint(CORRUPT)
}

impl Window {
    fn new(place: Place) -> Result<Self> {
        let (size, len) = (place.size(), place.size().min(KEPT_END));
        let mut window = Self { place, ends: Vec::new() };
        for at in [0, size - len] {
            window.ends.push((at, window.read(at, len as usize)?));
        }
        Ok(window)
    }

    /// A stretch of the archive, as a range of the source.
    fn locate(&self, at: u64, len: u64) -> Result<Range<u64>> {
        let start = self.place.range.start;
        match at.checked_add(len) {
            Some(end) if end <= self.place.size() => Ok(start + at..start + end),
            _ => Err(malformed("a record reaches past the end")),
        }
    }

    fn read(&self, at: u64, len: usize) -> Result<Vec<u8>> {
        let range = self.locate(at, len as u64)?;
        let kept = |(start, bytes): &(u64, Vec<u8>)| {
            bytes.get(at.checked_sub(*start)? as usize..)?.get(..len).map(Vec::from)
        };
        if let Some(bytes) = self.ends.iter().find_map(kept) {
            return Ok(bytes);
        }
        let mut bytes = vec![0; len];
        self.place.source.read_at(range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// Where the end record starts. A comment may follow it.
    fn find_end(&self) -> Result<u64> {
        for longest_comment in [0, usize::from(u16::MAX)] {
            let start = self.place.size().saturating_sub((end::LEN + longest_comment) as u64);
            let tail = self.read(start, (self.place.size() - start) as usize)?;
            if let Some(at) = tail.windows(end::LEN).rposition(|record| record.starts_with(END)) {
                return Ok(start + at as u64);
            }
        }
        Err(Error::damaged("the zip archive has no directory at its end: it is truncated or corrupt")
            .hint("copy or download the file again"))
    }

    /// The central directory, and its number of entries.
    fn directory(&self) -> Result<(Vec<u8>, u64)> {
        let end_at = self.find_end()?;
        let before = self.read(end_at.saturating_sub(locator::LEN as u64), locator::LEN)?;
        let [entries, len, at] = if before.starts_with(END64_LOCATOR) {
            let record = self.read(locator::END64_AT.get(&before), end64::LEN)?;
            if !record.starts_with(END64) {
                return Err(malformed("the zip64 end record is missing"));
            }
            [end64::ENTRIES, end64::DIRECTORY_LEN, end64::DIRECTORY_AT].map(|field| field.get(&record))
        } else {
            let record = self.read(end_at, end::LEN)?;
            [end::ENTRIES, end::DIRECTORY_LEN, end::DIRECTORY_AT].map(|field| field.get(&record))
        };
        if entries > MOST_ENTRIES || len > MOST_DIRECTORY {
            return Err(Error::damaged(format!(
                "the zip archive exceeds a limit: {entries} entries in a directory of {len} bytes, \
                 where {MOST_ENTRIES} entries and {MOST_DIRECTORY} bytes are the most"
            )));
        }
        Ok((self.read(at, len as usize)?, entries))
    }
}

/// Takes one member's path and entry off the front of the central directory.
fn next_entry<'a>(directory: &mut &'a [u8]) -> Option<(&'a [u8], Entry)> {
    let record = directory.split_off(..central::LEN).filter(|record| record.starts_with(CENTRAL_HEADER))?;
    let mut take = |len: Field| directory.split_off(..len.get(record) as usize);
    let (path, mut extras, _comment) =
        (take(central::NAME_LEN)?, take(central::EXTRA_LEN)?, take(central::COMMENT_LEN)?);
    // In the order in which the zip64 field has those that did not fit.
    let mut values = [central::SIZE, central::STORED_SIZE, central::HEADER_AT].map(|field| field.get(record));
    while let Some(header) = extras.split_off(..extra::LEN) {
        let data = extras.split_off(..extra::DATA_LEN.get(header) as usize)?;
        if extra::TAG.get(header) == ZIP64_TAG {
            let mut wide = data.as_chunks().0.iter();
            for value in values.iter_mut().filter(|value| **value == SEE_ZIP64) {
                *value = u64::from_le_bytes(*wide.next()?);
            }
        }
    }
    let [size, _stored_size, header_at] = values;
    let is_plain = central::METHOD.get(record) == 0 && central::FLAGS.get(record) & ENCRYPTED_FLAG == 0;
    Some((path, Entry { header_at, size, crc: central::CRC.get(record) as u32, is_plain }))
}

impl Archive {
    pub fn open(place: Place) -> Result<Self> {
        let window = Window::new(place)?;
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
        if !entry.is_plain {
            bail!(
                "the member {name} is compressed or encrypted";
                "load the file in PyTorch and write it again with torch.save"
            );
        }
        let header = self.window.read(entry.header_at, local::LEN)?;
        if !header.starts_with(LOCAL_HEADER) {
            return Err(malformed(&format!("the header of {name} is not where the directory says")));
        }
        let header_len = local::LEN as u64 + local::NAME_LEN.get(&header) + local::EXTRA_LEN.get(&header);
        Ok((entry, entry.header_at + header_len))
    }

    /// A member whose CRC is checked as it is read. `subject` names the content in messages.
    pub fn member(&self, name: &str, subject: &str) -> Result<Place> {
        let (entry, at) = self.find(name)?;
        let (source, range) = (self.window.place.source.clone(), self.window.locate(at, entry.size)?);
        Ok(match entry.crc {
            0 => Place { source, range },
            crc => Place::whole(CrcChecked::new(source, range, crc, subject)),
        })
    }

    /// All of a member of at most `most` bytes.
    pub fn read(&self, name: &str, most: u64) -> Result<Vec<u8>> {
        let (&Entry { size, crc, .. }, at) = self.find(name)?;
        if size > most {
            return Err(Error::damaged(format!(
                "{name} has {size} bytes, which exceeds the limit of {most}"
            )));
        }
        let bytes = self.window.read(at, size as usize)?;
        if crc != 0 && crc != crc32fast::hash(&bytes) {
            return Err(Error::damaged(format!("bad CRC in {name}")).hint(CORRUPT));
        }
        Ok(bytes)
    }
}
