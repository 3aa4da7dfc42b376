//! Lays out an archive around tensors whose bytes come later.

use std::sync::Arc;

use super::{
    CENTRAL_HEADER, END, END64, END64_LOCATOR, Field, LOCAL_HEADER, SEE_ZIP64, ZIP64_TAG, central, end,
    end64, extra, local, locator,
};
use crate::format::files::FileBuilder;
use crate::tensor::Tensor;

/// Data starts at a multiple of this, as in PyTorch's own files, so that it can be mapped.
const ALIGNMENT: u64 = 64;
/// The tag of the extra field with which PyTorch pads.
const PADDING_TAG: u64 = u16::from_le_bytes(*b"FB") as u64;
const FIRST_OF_JANUARY_1980: u64 = 0x21;
const PLAIN_VERSION: u64 = 20;
const ZIP64_VERSION: u64 = 45;

/// What a member holds.
pub enum Content {
    Bytes(Vec<u8>),
    /// Room for a tensor of this many bytes.
    Hole(u64),
}

/// All bytes of an archive but those of its tensors. Archives of equal shapes can share one.
pub struct Frame {
    holes: Vec<Hole>,
    /// What follows the last hole.
    tail: Arc<Vec<u8>>,
    size: u64,
}

struct Hole {
    /// The bytes since the hole before.
    lead: Arc<Vec<u8>>,
    /// Where its CRC goes: in its local header and in the directory.
    crc_at: [u64; 2],
}

impl Frame {
    pub fn new(members: Vec<(String, Content)>) -> Self {
        let entries = members.len() as u64;
        let (mut holes, mut bytes, mut directory, mut at) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for (name, content) in members {
            let member = Member::new(&name, &content, at);
            let header = member.local_header();
            bytes.extend(&header);
            match content {
                Content::Bytes(content) => bytes.extend(content),
                // Half of a rank's tensors are empty states, which need no span.
                Content::Hole(0) => {}
                Content::Hole(_) => {
                    bytes.shrink_to_fit();
                    let crc_at = [at + local::CRC.at as u64, (directory.len() + central::CRC.at) as u64];
                    holes.push(Hole { lead: Arc::new(std::mem::take(&mut bytes)), crc_at });
                }
            }
            directory.extend(member.directory_entry());
            at += header.len() as u64 + member.size;
        }
        // Only now is it known where the directory starts.
        for hole in &mut holes {
            hole.crc_at[1] += at;
        }
        directory.extend(end_records(entries, at, directory.len() as u64));
        let size = at + directory.len() as u64;
        bytes.extend(directory);
        bytes.shrink_to_fit();
        Self { holes, tail: Arc::new(bytes), size }
    }

    /// The size of the archive, with its tensors.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Where its first tensor starts.
    pub fn lead(&self) -> u64 {
        self.holes.first().map_or(0, |hole| hole.lead.len() as u64)
    }

    /// How many spans it adds to a file, at most.
    pub fn spans(&self) -> usize {
        2 * self.holes.len() + 1
    }

    /// Appends the archive to a file, with a tensor, and what messages call it, for each hole.
    pub fn append_to(&self, file: &mut FileBuilder, tensors: impl IntoIterator<Item = (Arc<str>, Tensor)>) {
        let start = file.size();
        let tensors = tensors.into_iter().filter(|(_, tensor)| tensor.bytes() > 0);
        for (hole, (name, tensor)) in self.holes.iter().zip(tensors) {
            file.bytes(hole.lead.clone());
            file.tensor(name, tensor, Some(hole.crc_at.map(|at| start + at)));
        }
        file.bytes(self.tail.clone());
        debug_assert_eq!(file.size() - start, self.size, "the tensors do not fit the holes");
    }
}

struct Member<'a> {
    name: &'a str,
    /// Where its local header starts.
    at: u64,
    size: u64,
    crc: u32,
    is_aligned: bool,
}

impl<'a> Member<'a> {
    fn new(name: &'a str, content: &Content, at: u64) -> Self {
        match content {
            Content::Bytes(bytes) => {
                Self { name, at, size: bytes.len() as u64, crc: crc32fast::hash(bytes), is_aligned: false }
            }
            Content::Hole(size) => Self { name, at, size: *size, crc: 0, is_aligned: true },
        }
    }

    fn is_zip64(&self) -> bool {
        self.size.max(self.at) >= SEE_ZIP64
    }

    fn version(&self) -> u64 {
        if self.is_zip64() { ZIP64_VERSION } else { PLAIN_VERSION }
    }

    /// What a 32-bit field holds for a size or an offset.
    fn narrow(&self, value: u64) -> u64 {
        if self.is_zip64() { SEE_ZIP64 } else { value }
    }

    /// The extra field that holds the values for which [`Member::narrow`] has no room.
    fn wide(&self, values: &[u64]) -> Vec<u8> {
        let data: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        if self.is_zip64() { extra_field(ZIP64_TAG, &data) } else { Vec::new() }
    }

    fn local_header(&self) -> Vec<u8> {
        let mut extras = self.wide(&[self.size, self.size]);
        if self.is_aligned {
            let unpadded = self.at + (local::LEN + self.name.len() + extras.len() + extra::LEN) as u64;
            let padding = unpadded.next_multiple_of(ALIGNMENT) - unpadded;
            extras.extend(extra_field(PADDING_TAG, &vec![0; padding as usize]));
        }
        let fields = [
            (local::VERSION_NEEDED, self.version()),
            (local::DATE, FIRST_OF_JANUARY_1980),
            (local::CRC, self.crc.into()),
            (local::STORED_SIZE, self.narrow(self.size)),
            (local::SIZE, self.narrow(self.size)),
            (local::NAME_LEN, self.name.len() as u64),
            (local::EXTRA_LEN, extras.len() as u64),
        ];
        [&record(LOCAL_HEADER, local::LEN, &fields), self.name.as_bytes(), &extras].concat()
    }

    fn directory_entry(&self) -> Vec<u8> {
        let extras = self.wide(&[self.size, self.size, self.at]);
        let fields = [
            (central::VERSION_MADE_BY, ZIP64_VERSION),
            (central::VERSION_NEEDED, self.version()),
            (central::DATE, FIRST_OF_JANUARY_1980),
            (central::CRC, self.crc.into()),
            (central::STORED_SIZE, self.narrow(self.size)),
            (central::SIZE, self.narrow(self.size)),
            (central::NAME_LEN, self.name.len() as u64),
            (central::EXTRA_LEN, extras.len() as u64),
            (central::HEADER_AT, self.narrow(self.at)),
        ];
        [&record(CENTRAL_HEADER, central::LEN, &fields), self.name.as_bytes(), &extras].concat()
    }
}

/// A record whose other fields are zero.
fn record(signature: &[u8], len: usize, fields: &[(Field, u64)]) -> Vec<u8> {
    let mut record = signature.to_vec();
    record.resize(len, 0);
    for &(Field { at, width }, value) in fields {
        record[at..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
    }
    record
}

fn extra_field(tag: u64, data: &[u8]) -> Vec<u8> {
    [&record(&[], extra::LEN, &[(extra::TAG, tag), (extra::DATA_LEN, data.len() as u64)]), data].concat()
}

/// What follows a directory of `len` bytes that starts at `at`.
fn end_records(entries: u64, at: u64, len: u64) -> Vec<u8> {
    let most_entries = u16::MAX.into();
    let mut records = Vec::new();
    if entries >= most_entries || at + len >= SEE_ZIP64 {
        let fields = [
            (end64::REST_LEN, (end64::LEN - end64::REST_LEN.at - end64::REST_LEN.width) as u64),
            (end64::VERSION_MADE_BY, ZIP64_VERSION),
            (end64::VERSION_NEEDED, ZIP64_VERSION),
            (end64::ENTRIES_ON_DISK, entries),
            (end64::ENTRIES, entries),
            (end64::DIRECTORY_LEN, len),
            (end64::DIRECTORY_AT, at),
        ];
        records.extend(record(END64, end64::LEN, &fields));
        let fields = [(locator::END64_AT, at + len), (locator::DISKS, 1)];
        records.extend(record(END64_LOCATOR, locator::LEN, &fields));
    }
    let fields = [
        (end::ENTRIES_ON_DISK, entries.min(most_entries)),
        (end::ENTRIES, entries.min(most_entries)),
        (end::DIRECTORY_LEN, len),
        (end::DIRECTORY_AT, at.min(SEE_ZIP64)),
    ];
    records.extend(record(END, end::LEN, &fields));
    records
}
