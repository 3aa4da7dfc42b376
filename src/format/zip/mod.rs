//! Zip archives of uncompressed members, as `torch.save` uses them. An archive may be any range of
//! a file: its offsets count from its own first byte.

mod read;
mod write;

pub use self::read::Archive;
pub use self::write::{Content, Frame};

pub const LOCAL_HEADER: &[u8] = b"PK\x03\x04";
const CENTRAL_HEADER: &[u8] = b"PK\x01\x02";
const END: &[u8] = b"PK\x05\x06";
const END64: &[u8] = b"PK\x06\x06";
const END64_LOCATOR: &[u8] = b"PK\x06\x07";

/// A 32-bit field with this value has its real one in a zip64 record.
const SEE_ZIP64: u64 = 0xffff_ffff;
/// The tag of the extra field that holds a member's 64-bit sizes and offset.
const ZIP64_TAG: u64 = 1;

/// A little-endian number at a fixed place in a record.
#[derive(Clone, Copy)]
struct Field {
    at: usize,
    width: usize,
}

impl Field {
    const fn new(at: usize, width: usize) -> Self {
        Self { at, width }
    }

    fn get(self, record: &[u8]) -> u64 {
        let mut bytes = [0; 8];
        bytes[..self.width].copy_from_slice(&record[self.at..][..self.width]);
        u64::from_le_bytes(bytes)
    }
}

/// What precedes a member's data. Its name and extra fields follow.
mod local {
    use super::Field;
    pub const LEN: usize = 30;
    pub const VERSION_NEEDED: Field = Field::new(4, 2);
    pub const DATE: Field = Field::new(12, 2);
    pub const CRC: Field = Field::new(14, 4);
    pub const STORED_SIZE: Field = Field::new(18, 4);
    pub const SIZE: Field = Field::new(22, 4);
    pub const NAME_LEN: Field = Field::new(26, 2);
    pub const EXTRA_LEN: Field = Field::new(28, 2);
}

/// An entry of the central directory. Its name, extra fields and comment follow.
mod central {
    use super::Field;
    pub const LEN: usize = 46;
    pub const VERSION_MADE_BY: Field = Field::new(4, 2);
    pub const VERSION_NEEDED: Field = Field::new(6, 2);
    pub const FLAGS: Field = Field::new(8, 2);
    pub const METHOD: Field = Field::new(10, 2);
    pub const DATE: Field = Field::new(14, 2);
    pub const CRC: Field = Field::new(16, 4);
    pub const STORED_SIZE: Field = Field::new(20, 4);
    pub const SIZE: Field = Field::new(24, 4);
    pub const NAME_LEN: Field = Field::new(28, 2);
    pub const EXTRA_LEN: Field = Field::new(30, 2);
    pub const COMMENT_LEN: Field = Field::new(32, 2);
    pub const HEADER_AT: Field = Field::new(42, 4);
}

/// What precedes the data of an extra field.
mod extra {
    use super::Field;
    pub const LEN: usize = 4;
    pub const TAG: Field = Field::new(0, 2);
    pub const DATA_LEN: Field = Field::new(2, 2);
}

/// The last record of an archive.
mod end {
    use super::Field;
    pub const LEN: usize = 22;
    pub const ENTRIES_ON_DISK: Field = Field::new(8, 2);
    pub const ENTRIES: Field = Field::new(10, 2);
    pub const DIRECTORY_LEN: Field = Field::new(12, 4);
    pub const DIRECTORY_AT: Field = Field::new(16, 4);
}

/// The same with 64-bit fields.
mod end64 {
    use super::Field;
    pub const LEN: usize = 56;
    /// Of what follows this field.
    pub const REST_LEN: Field = Field::new(4, 8);
    pub const VERSION_MADE_BY: Field = Field::new(12, 2);
    pub const VERSION_NEEDED: Field = Field::new(14, 2);
    pub const ENTRIES_ON_DISK: Field = Field::new(24, 8);
    pub const ENTRIES: Field = Field::new(32, 8);
    pub const DIRECTORY_LEN: Field = Field::new(40, 8);
    pub const DIRECTORY_AT: Field = Field::new(48, 8);
}

/// Stands just before the last record, and says where the 64-bit one is.
mod locator {
    use super::Field;
    pub const LEN: usize = 20;
    pub const END64_AT: Field = Field::new(8, 8);
    pub const DISKS: Field = Field::new(16, 4);
}
