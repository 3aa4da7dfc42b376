//! Emits opcodes, keeping to those that `torch.load(weights_only=True)` accepts.

use ahash::AHashMap;
use serde_json::Value as Json;

use super::op;
use crate::config::Object;
use crate::format::packer::Packer;

/// The stack of a reader stays low if containers are filled this many values at a time.
const BATCH: usize = 1000;

/// A pickle under way. Each method leaves one value on the reader's stack.
pub struct Writer {
    bytes: Vec<u8>,
    /// The memo index of each shared value, by its opcodes. A large `.metadata` asks it millions of times.
    memo: AHashMap<Vec<u8>, u32>,
}

impl Writer {
    pub fn new(protocol: u8) -> Self {
        Self { bytes: vec![op::PROTO, protocol], memo: AHashMap::new() }
    }

    /// Hands over what is written so far. The rest of the pickle follows it.
    pub fn drain_to(&mut self, packer: &mut Packer) -> &mut Self {
        packer.push(&self.bytes);
        self.bytes.clear();
        self
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.push(op::STOP);
        self.bytes
    }

    fn op(&mut self, code: u8, operand: &[u8]) -> &mut Self {
        self.bytes.push(code);
        self.bytes.extend(operand);
        self
    }

    /// Replaces the opcodes from `start` on by a reference, if they were written before.
    fn share(&mut self, start: usize) -> &mut Self {
        let next = self.memo.len() as u32;
        let (index, short, long) = if let Some(&index) = self.memo.get(&self.bytes[start..]) {
            self.bytes.truncate(start);
            (index, op::BINGET, op::LONG_BINGET)
        } else {
            self.memo.insert(self.bytes[start..].into(), next);
            (next, op::BINPUT, op::LONG_BINPUT)
        };
        match u8::try_from(index) {
            Ok(index) => self.op(short, &[index]),
            Err(_) => self.op(long, &index.to_le_bytes()),
        }
    }

    pub fn none(&mut self) -> &mut Self {
        self.op(op::NONE, &[])
    }

    pub fn bool(&mut self, flag: bool) -> &mut Self {
        self.op(if flag { op::NEWTRUE } else { op::NEWFALSE }, &[])
    }

    pub fn int(&mut self, int: i64) -> &mut Self {
        let bytes = int.to_le_bytes();
        match int {
            0..=0xff => self.op(op::BININT1, &bytes[..1]),
            0x100..=0xffff => self.op(op::BININT2, &bytes[..2]),
            _ if i32::try_from(int).is_ok() => self.op(op::BININT, &bytes[..4]),
            _ => self.op(op::LONG1, &[&[8], &bytes[..]].concat()),
        }
    }

    pub fn float(&mut self, float: f64) -> &mut Self {
        self.op(op::BINFLOAT, &float.to_be_bytes())
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        let start = self.bytes.len();
        self.op(op::BINUNICODE, &(text.len() as u32).to_le_bytes()).bytes.extend(text.as_bytes());
        self.share(start)
    }

    pub fn global(&mut self, module: &str, name: &str) -> &mut Self {
        let start = self.bytes.len();
        self.bytes.push(op::GLOBAL);
        for line in [module, name] {
            self.bytes.extend(line.as_bytes());
            self.bytes.push(b'\n');
        }
        self.share(start)
    }

    /// Starts a byte string (protocol 4) and hands over all that is written so far. The caller puts
    /// `len` bytes between that and the rest of the pickle.
    pub fn break_for_bytes(&mut self, len: usize) -> Vec<u8> {
        std::mem::take(&mut self.op(op::BINBYTES8, &(len as u64).to_le_bytes()).bytes)
    }

    /// A byte string (protocol 4) of one byte.
    pub fn byte(&mut self, byte: u8) -> &mut Self {
        self.op(op::SHORT_BINBYTES, &[1, byte])
    }

    /// A tuple of the values that `elements` writes.
    pub fn tuple(&mut self, elements: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        elements(self.op(op::MARK, &[])).op(op::TUPLE, &[])
    }

    pub fn sizes(&mut self, sizes: &[usize]) -> &mut Self {
        self.tuple(|w| sizes.iter().fold(w, |w, &size| w.int(size as i64)))
    }

    fn batches<T>(
        &mut self,
        close: u8,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        let mut items = items.into_iter().peekable();
        while items.peek().is_some() {
            self.op(op::MARK, &[]);
            for item in items.by_ref().take(BATCH) {
                write(self, item);
            }
            self.op(close, &[]);
        }
        self
    }

    pub fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        element: impl FnMut(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        self.op(op::EMPTY_LIST, &[]).batches(op::APPENDS, items, element)
    }

    /// A dict. `entry` writes a key and then its value.
    pub fn dict<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        entry: impl FnMut(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        self.op(op::EMPTY_DICT, &[]).batches(op::SETITEMS, items, entry)
    }

    /// A small dict. `entries` writes keys and values in turn.
    pub fn fields(&mut self, entries: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        entries(self.op(op::EMPTY_DICT, &[op::MARK])).op(op::SETITEMS, &[])
    }

    /// The result of calling a global with the values that `args` writes.
    pub fn call(&mut self, module: &str, name: &str, args: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        self.global(module, name).tuple(args).op(op::REDUCE, &[])
    }

    /// An instance with no state yet.
    pub fn instance(&mut self, module: &str, class: &str) -> &mut Self {
        self.global(module, class).op(op::EMPTY_TUPLE, &[op::NEWOBJ])
    }

    /// Gives the last value the state that `state` writes.
    pub fn with_state(&mut self, state: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        state(self).op(op::BUILD, &[])
    }

    /// An instance. `fields` writes names and values in turn.
    pub fn object(
        &mut self,
        module: &str,
        class: &str,
        fields: impl FnOnce(&mut Self) -> &mut Self,
    ) -> &mut Self {
        self.instance(module, class).with_state(|w| w.fields(fields))
    }

    /// Makes the last value the id of something that is stored outside the pickle.
    pub fn persistent(&mut self) -> &mut Self {
        self.op(op::BINPERSID, &[])
    }

    pub fn json(&mut self, value: &Json) -> &mut Self {
        match value {
            Json::Null => self.none(),
            Json::Bool(flag) => self.bool(*flag),
            Json::Number(number) => match number.as_i64() {
                Some(int) => self.int(int),
                None => self.float(number.as_f64().unwrap_or(f64::NAN)),
            },
            Json::String(text) => self.text(text),
            Json::Array(elements) => self.list(elements, Self::json),
            Json::Object(entries) => self.json_object(entries),
        }
    }

    pub fn json_object(&mut self, entries: &Object) -> &mut Self {
        self.dict(entries, |w, (key, value)| w.text(key).json(value))
    }
}
