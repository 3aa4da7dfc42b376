//! Python's pickle format, as data. Nothing is imported or called: a call is kept as a record of
//! the callee's name, the arguments and the state, for the caller to recognise or pass over.

mod input;
mod item;
mod read;
#[cfg(test)]
mod tests;
mod tree;
mod write;

use std::ops::Range;

pub use self::input::MOST_BYTES;
pub use self::item::Item;
pub use self::tree::Tree;
pub use self::write::Writer;
use crate::error::Error;

/// A parsed pickle. Objects refer to each other by index, so the memo shares them, cycles are
/// harmless, and nothing recurses when it is dropped.
#[derive(Default)]
pub struct Pickle {
    nodes: Vec<Node>,
    /// The elements of all tuples.
    elements: Vec<Value>,
    /// The characters of all strings.
    text: String,
    /// Counting each of the tuples that share a node.
    objects: usize,
    root: Value,
    end: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
enum Value {
    #[default]
    None,
    Bool(bool),
    Int(i32),
    Node(u32),
}

enum Node {
    Long(i64),
    /// An integer of more than 64 bits.
    Huge,
    Float(f64),
    Text(Range<usize>),
    /// Where the bytes lie in the source. They can be gigabytes, so they are not read.
    Bytes(Range<u64>),
    Tuple(Range<usize>),
    /// A list or a set.
    List(Vec<Value>),
    /// Keys and values in turn.
    Dict(Vec<Value>),
    Global {
        module: Value,
        name: Value,
    },
    /// `content` is the list or dict that holds what was added to the result of the call, if any was.
    Call {
        callee: Value,
        args: Value,
        state: Value,
        content: Value,
    },
    Persistent(Value),
}

impl Pickle {
    pub fn root(&self) -> Item<'_> {
        Item { pickle: self, value: self.root }
    }

    /// The offset in the source just after the pickle.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// The ids of all that is stored outside the pickle.
    pub fn persistent_ids(&self) -> impl Iterator<Item = Item<'_>> {
        let item = |index| Item { pickle: self, value: Value::Node(index as u32) };
        (0..self.nodes.len()).map(item).filter_map(Item::persistent_id)
    }

    /// How many objects it holds. A walk that visits many more has met shared ones too often.
    pub fn objects(&self) -> usize {
        self.objects
    }
}

fn malformed(what: &str) -> Error {
    Error::damaged(format!("malformed pickle: {what}"))
}

fn past_limit(what: String) -> Error {
    Error::damaged(format!("the pickle exceeds a limit: {what}"))
}

/// The opcodes of protocols 2 to 5.
mod op {
    pub const MARK: u8 = b'(';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const STOP: u8 = b'.';
    pub const POP: u8 = b'0';
    pub const POP_MARK: u8 = b'1';
    pub const DUP: u8 = b'2';
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const BINFLOAT: u8 = b'G';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const BINPERSID: u8 = b'Q';
    pub const REDUCE: u8 = b'R';
    pub const BINSTRING: u8 = b'T';
    pub const SHORT_BINSTRING: u8 = b'U';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const BUILD: u8 = b'b';
    pub const GLOBAL: u8 = b'c';
    pub const DICT: u8 = b'd';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
    pub const LIST: u8 = b'l';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const EMPTY_DICT: u8 = b'}';
    pub const PROTO: u8 = 0x80;
    pub const NEWOBJ: u8 = 0x81;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8a;
    pub const LONG4: u8 = 0x8b;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const BINUNICODE8: u8 = 0x8d;
    pub const BINBYTES8: u8 = 0x8e;
    pub const EMPTY_SET: u8 = 0x8f;
    pub const ADDITEMS: u8 = 0x90;
    pub const FROZENSET: u8 = 0x91;
    pub const NEWOBJ_EX: u8 = 0x92;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
    pub const BYTEARRAY8: u8 = 0x96;
    pub const READONLY_BUFFER: u8 = 0x98;
}
