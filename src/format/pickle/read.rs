//! Runs the opcodes, within limits.

use std::ops::Range;

use ahash::AHashMap;

use super::input::{Input, MOST_BYTES};
use super::{Node, Pickle, Value, malformed, op, past_limit};
use crate::error::{AddContext, Error, Result};
use crate::format::files::refuse_pointer;
use crate::tensor::ByteSource;

const MOST_STRING: u64 = 16 << 20;
const MOST_DEPTH: usize = 1000;
/// Python adds to a list or a dict a thousand values at a time, so real stacks are low.
const MOST_STACK: usize = 1 << 20;
/// Objects may number this many plus one for every four bytes read. Real files spend six bytes or
/// more on each, so memory stays in proportion to the file.
const FREE_OBJECTS: u64 = 1 << 20;
/// As [`FREE_OBJECTS`] for the values in containers, with one for every two bytes.
const FREE_VALUES: u64 = 1 << 22;
/// Python memoizes an object once, so the memo is no larger than their number.
const SPARE_MEMO: u64 = 1 << 16;
/// Equal tuples of up to this length share a node: a `.metadata` has the same sizes and offsets over and over.
const SHORT_TUPLE: usize = 4;
/// Beyond this many, the tuples seen so far are forgotten.
const MOST_KNOWN_TUPLES: usize = 1 << 15;

impl Pickle {
    /// Parses the pickle that starts `range` of the source.
    pub fn read(source: &dyn ByteSource, range: Range<u64>) -> Result<Self> {
        let mut machine = Machine {
            input: Input::new(source, range),
            pickle: Self::default(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: Vec::new(),
            tuples: AHashMap::new(),
            contained: 0,
        };
        if machine.input.byte()? != op::PROTO || !(2..=5).contains(&machine.input.byte()?) {
            return Err(Error::damaged("not a pickle of protocol 2 to 5"));
        }
        loop {
            match machine.input.byte()? {
                op::STOP => break,
                code => machine.step(code)?,
            }
        }
        Ok(Self { root: machine.pop()?, end: machine.input.position(), ..machine.pickle })
    }

    /// Parses a file of metadata, which has no arrays in it. Errors name the file.
    pub fn read_metadata(file: &dyn ByteSource) -> Result<Self> {
        refuse_pointer(file)?;
        let read = match file.size() {
            size @ ..=MOST_BYTES => Self::read(file, 0..size),
            size => Err(past_limit(format!("{size} bytes, where {MOST_BYTES} are the most"))),
        };
        read.with_context(|| file.name())
    }

    pub fn parse(bytes: Vec<u8>) -> Result<Self> {
        Self::read(&bytes, 0..bytes.len() as u64)
    }
}

struct Machine<'a> {
    input: Input<'a>,
    pickle: Pickle,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
    /// The nodes of short tuples, by their length and their elements.
    tuples: AHashMap<(usize, [Value; SHORT_TUPLE]), u32>,
    /// How many values went into containers.
    contained: u64,
}

impl Machine<'_> {
    fn step(&mut self, code: u8) -> Result<()> {
        match code {
            op::NONE => self.push(Value::None),
            op::NEWTRUE | op::NEWFALSE => self.push(Value::Bool(code == op::NEWTRUE)),
            op::BININT1 => self.int(1),
            op::BININT2 => self.int(2),
            op::BININT => self.int(4),
            op::LONG1 => self.long(1),
            op::LONG4 => self.long(4),
            op::BINFLOAT => {
                let bits = self.input.number(8)?.swap_bytes();
                self.push_node(Node::Float(f64::from_bits(bits)))
            }
            op::SHORT_BINUNICODE | op::SHORT_BINSTRING => self.string(1),
            op::BINUNICODE | op::BINSTRING => self.string(4),
            op::BINUNICODE8 => self.string(8),
            op::SHORT_BINBYTES => self.bytes(1),
            op::BINBYTES => self.bytes(4),
            op::BINBYTES8 | op::BYTEARRAY8 => self.bytes(8),
            op::EMPTY_TUPLE => self.tuple(self.stack.len()),
            op::TUPLE1..=op::TUPLE3 => self.tuple(self.last(usize::from(code - op::TUPLE1) + 1)?),
            op::TUPLE | op::FROZENSET => self.pop_mark().and_then(|from| self.tuple(from)),
            op::EMPTY_LIST | op::EMPTY_SET => self.push_node(Node::List(Vec::new())),
            op::EMPTY_DICT => self.push_node(Node::Dict(Vec::new())),
            op::LIST | op::DICT => {
                let from = self.pop_mark()?;
                let kind = if code == op::DICT { Node::Dict } else { Node::List };
                let container = self.node(kind(Vec::new()))?;
                self.stack.insert(from, Value::Node(container));
                self.add(from + 1, code == op::DICT)
            }
            op::APPEND => self.add(self.last(1)?, false),
            op::SETITEM => self.add(self.last(2)?, true),
            op::APPENDS | op::ADDITEMS => self.pop_mark().and_then(|from| self.add(from, false)),
            op::SETITEMS => self.pop_mark().and_then(|from| self.add(from, true)),
            op::GLOBAL => {
                for _ in 0..2 {
                    let line = self.input.line()?;
                    let node = text_node(&mut self.pickle.text, &line);
                    self.push_node(node)?;
                }
                self.step(op::STACK_GLOBAL)
            }
            op::STACK_GLOBAL => {
                let (name, module) = (self.pop()?, self.pop()?);
                self.push_node(Node::Global { module, name })
            }
            op::NEWOBJ_EX => self.pop().and_then(|_keywords| self.step(op::NEWOBJ)),
            op::REDUCE | op::NEWOBJ => {
                let (args, callee) = (self.pop()?, self.pop()?);
                self.push_node(Node::Call { callee, args, state: Value::None, content: Value::None })
            }
            op::BUILD => self.build(),
            op::BINPERSID => self.pop().and_then(|id| self.push_node(Node::Persistent(id))),
            op::MEMOIZE => self.put(self.memo.len() as u64),
            op::BINPUT => self.input.number(1).and_then(|index| self.put(index)),
            op::LONG_BINPUT => self.input.number(4).and_then(|index| self.put(index)),
            op::BINGET => self.get(1),
            op::LONG_BINGET => self.get(4),
            op::MARK if self.marks.len() == MOST_DEPTH => {
                Err(past_limit(format!("a nesting depth of more than {MOST_DEPTH}")))
            }
            op::MARK => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            op::POP if self.marks.last() == Some(&self.stack.len()) => self.pop_mark().map(drop),
            op::POP => self.pop().map(drop),
            op::POP_MARK => self.pop_mark().map(|from| self.stack.truncate(from)),
            op::DUP => self.push(self.stack[self.last(1)?]),
            op::FRAME => self.input.number(8).map(drop),
            op::READONLY_BUFFER => Ok(()),
            _ => Err(malformed(&format!("unknown opcode {code:#04x} at byte {}", self.input.position() - 1))),
        }
    }

    fn push(&mut self, value: Value) -> Result<()> {
        if self.stack.len() >= MOST_STACK {
            return Err(past_limit(format!("a stack depth of more than {MOST_STACK}")));
        }
        self.stack.push(value);
        Ok(())
    }

    /// Where the last `count` values of the stack start.
    fn last(&self, count: usize) -> Result<usize> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let from = self.stack.len().checked_sub(count).filter(|&from| from >= floor);
        from.ok_or_else(|| malformed("an opcode lacks its operands"))
    }

    fn pop(&mut self) -> Result<Value> {
        Ok(self.stack.swap_remove(self.last(1)?))
    }

    fn pop_mark(&mut self) -> Result<usize> {
        self.marks.pop().ok_or_else(|| malformed("an opcode lacks its mark"))
    }

    fn contain(&mut self, from: usize) -> Result<()> {
        self.contained += (self.stack.len() - from) as u64;
        if self.contained > FREE_VALUES + self.input.taken() / 2 {
            return Err(past_limit(format!("{} values in {} bytes", self.contained, self.input.taken())));
        }
        Ok(())
    }

    fn count_object(&mut self) -> Result<()> {
        let objects = self.pickle.objects;
        if objects as u64 >= FREE_OBJECTS + self.input.taken() / 4 {
            return Err(past_limit(format!("{objects} objects in {} bytes", self.input.taken())));
        }
        self.pickle.objects += 1;
        Ok(())
    }

    fn node(&mut self, node: Node) -> Result<u32> {
        self.count_object()?;
        self.pickle.nodes.push(node);
        Ok(self.pickle.nodes.len() as u32 - 1)
    }

    fn push_node(&mut self, node: Node) -> Result<()> {
        let index = self.node(node)?;
        self.push(Value::Node(index))
    }

    fn int(&mut self, width: usize) -> Result<()> {
        let bits = self.input.number(width)?;
        self.push(Value::Int(bits as i32))
    }

    fn long(&mut self, width: usize) -> Result<()> {
        let node = match self.input.number(width)? {
            0 => Node::Long(0),
            len @ 1..=8 => {
                let spare = 64 - 8 * len;
                Node::Long((self.input.number(len as usize)? << spare) as i64 >> spare)
            }
            len => self.input.skip(len).map(|_| Node::Huge)?,
        };
        self.push_node(node)
    }

    fn string(&mut self, width: usize) -> Result<()> {
        let len = self.input.number(width)?;
        if len > MOST_STRING {
            return Err(past_limit(format!("a string of {len} bytes, where {MOST_STRING} are the most")));
        }
        let node = text_node(&mut self.pickle.text, self.input.take(len as usize)?);
        self.push_node(node)
    }

    fn bytes(&mut self, width: usize) -> Result<()> {
        let len = self.input.number(width)?;
        let range = self.input.skip(len)?;
        self.push_node(Node::Bytes(range))
    }

    fn tuple(&mut self, from: usize) -> Result<()> {
        self.contain(from)?;
        let elements = &self.stack[from..];
        let padded = std::array::from_fn(|at| elements.get(at).copied().unwrap_or_default());
        let key = (elements.len() <= SHORT_TUPLE).then_some((elements.len(), padded));
        if let Some(&known) = key.and_then(|key| self.tuples.get(&key)) {
            self.count_object()?;
            self.stack.truncate(from);
            return self.push(Value::Node(known));
        }
        let start = self.pickle.elements.len();
        self.pickle.elements.extend(self.stack.drain(from..));
        let index = self.node(Node::Tuple(start..self.pickle.elements.len()))?;
        if self.tuples.len() == MOST_KNOWN_TUPLES {
            self.tuples.clear();
        }
        self.tuples.extend(key.map(|key| (key, index)));
        self.push(Value::Node(index))
    }

    /// Moves the stack from `from` on into the container just below: a dict if they are `pairs`.
    fn add(&mut self, from: usize, pairs: bool) -> Result<()> {
        self.contain(from)?;
        let wrong = || malformed("values are added to what cannot hold them");
        let Some(&Value::Node(mut index)) = self.stack[..from].last() else { return Err(wrong()) };
        match self.pickle.nodes[index as usize] {
            Node::Call { content: Value::Node(content), .. } => index = content,
            Node::Call { callee, args, state, .. } => {
                let content =
                    self.node(if pairs { Node::Dict(Vec::new()) } else { Node::List(Vec::new()) })?;
                self.pickle.nodes[index as usize] =
                    Node::Call { callee, args, state, content: Value::Node(content) };
                index = content;
            }
            _ => {}
        }
        let added = self.stack.drain(from..);
        match &mut self.pickle.nodes[index as usize] {
            Node::Dict(values) if pairs && added.len().is_multiple_of(2) => values.extend(added),
            Node::List(values) if !pairs => values.extend(added),
            _ => return Err(wrong()),
        }
        Ok(())
    }

    fn build(&mut self) -> Result<()> {
        let given = self.pop()?;
        if let Value::Node(index) = self.stack[self.last(1)?]
            && let Node::Call { state, .. } = &mut self.pickle.nodes[index as usize]
        {
            *state = given;
            return Ok(());
        }
        Err(malformed("state is given to what is no object"))
    }

    fn put(&mut self, index: u64) -> Result<()> {
        let objects = self.pickle.objects as u64;
        if index >= objects + SPARE_MEMO {
            return Err(past_limit(format!("{index} memo entries for {objects} objects")));
        }
        let (index, value) = (index as usize, self.stack[self.last(1)?]);
        if index >= self.memo.len() {
            self.memo.resize(index + 1, Value::None);
        }
        self.memo[index] = value;
        Ok(())
    }

    fn get(&mut self, width: usize) -> Result<()> {
        let index = self.input.number(width)? as usize;
        let value = self.memo.get(index).ok_or_else(|| malformed("a memo entry is used before it is set"))?;
        self.push(*value)
    }
}

fn text_node(text: &mut String, bytes: &[u8]) -> Node {
    let start = text.len();
    text.push_str(&String::from_utf8_lossy(bytes));
    Node::Text(start..text.len())
}
