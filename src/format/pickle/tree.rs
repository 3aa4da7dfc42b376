//! A pickled value that can be changed and written again, with its Python types intact.
//!
//! JSON would turn `torch.bfloat16` into a string and a tuple into a list. A [`Tree`] keeps both. As
//! everywhere in this module, a call is only a record: nothing is executed.

use super::{Item, Node, Value, Writer, past_limit};
use crate::error::{Result, bail};
use crate::tensor::Tensor;

const MOST_DEPTH: usize = 32;
/// Shared objects are copied at each use, so a small pickle can stand for a huge tree.
const MOST_BYTES: usize = 64 << 20;

#[derive(Clone, Debug)]
pub enum Tree {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    Tuple(Vec<Tree>),
    List(Vec<Tree>),
    Dict(Vec<(Tree, Tree)>),
    /// A module, and a name in it.
    Global(String, String),
    Call(Box<Call>),
    Tensor(Tensor),
}

/// An object such as `AttnBackend(5)`, or a `Namespace` with the dict of its fields as its state.
#[derive(Clone, Debug)]
pub struct Call {
    module: String,
    name: String,
    args: Vec<Tree>,
    state: Tree,
}

/// Gives the tensor that a call stands for, if it stands for one.
type FindTensor<'a> = &'a dyn Fn(Item) -> Result<Option<Tensor>>;

struct Reader<'a> {
    find_tensor: FindTensor<'a>,
    budget: usize,
}

impl Reader<'_> {
    fn spend(&mut self, bytes: usize) -> Result<()> {
        let left = self.budget.checked_sub(bytes);
        self.budget =
            left.ok_or_else(|| past_limit(format!("it expands to more than {MOST_BYTES} bytes")))?;
        Ok(())
    }

    fn text(&mut self, text: &str) -> Result<String> {
        self.spend(text.len())?;
        Ok(text.into())
    }

    fn elements(&mut self, item: Item, depth: usize) -> Result<Vec<Tree>> {
        item.elements().into_iter().flatten().map(|element| self.read(element, depth + 1)).collect()
    }

    fn read(&mut self, item: Item, depth: usize) -> Result<Tree> {
        if depth == MOST_DEPTH {
            return Err(past_limit(format!("it is nested more than {MOST_DEPTH} deep")));
        }
        self.spend(size_of::<Tree>())?;
        let node = match item.value {
            Value::None => return Ok(Tree::None),
            Value::Bool(flag) => return Ok(Tree::Bool(flag)),
            Value::Int(int) => return Ok(Tree::Int(int.into())),
            Value::Node(index) => item.pickle.nodes.get(index as usize),
        };
        if let Some((module, name)) = item.global() {
            return Ok(Tree::Global(self.text(module)?, self.text(name)?));
        }
        if let Some(entries) = item.entries() {
            let entry = |(key, value)| Ok((self.read(key, depth + 1)?, self.read(value, depth + 1)?));
            return Ok(Tree::Dict(entries.map(entry).collect::<Result<_>>()?));
        }
        if let Some(tensor) = (self.find_tensor)(item)? {
            return Ok(Tree::Tensor(tensor));
        }
        Ok(match node {
            Some(Node::Long(long)) => Tree::Int(*long),
            Some(Node::Float(float)) => Tree::Float(*float),
            Some(Node::Text(_)) => Tree::Text(self.text(item.text().unwrap_or_default())?),
            Some(Node::Tuple(_)) => Tree::Tuple(self.elements(item, depth)?),
            Some(Node::List(_)) => Tree::List(self.elements(item, depth)?),
            Some(&Node::Call { callee, args, state, content: Value::None }) => {
                let Tree::Global(module, name) = self.read(Item { value: callee, ..item }, depth + 1)? else {
                    bail!("it holds an object without a class, which zoo cannot copy");
                };
                let args = self.elements(Item { value: args, ..item }, depth)?;
                let state = self.read(Item { value: state, ..item }, depth + 1)?;
                Tree::Call(Box::new(Call { module, name, args, state }))
            }
            _ => bail!("it holds a kind of value that zoo cannot copy"),
        })
    }
}

impl Tree {
    pub fn read(item: Item, find_tensor: FindTensor) -> Result<Self> {
        Reader { find_tensor, budget: MOST_BYTES }.read(item, 0)
    }

    /// The entries of a dict or the fields of an object. Anything else has none.
    pub fn entries(&self) -> &[(Self, Self)] {
        match self {
            Self::Dict(entries) => entries,
            Self::Call(call) => call.state.entries(),
            _ => &[],
        }
    }

    fn entries_mut(&mut self) -> Option<&mut Vec<(Self, Self)>> {
        match self {
            Self::Dict(entries) => Some(entries),
            Self::Call(call) => call.state.entries_mut(),
            _ => None,
        }
    }

    fn is_text(&self, wanted: &str) -> bool {
        matches!(self, Self::Text(text) if text == wanted)
    }

    pub fn get(&self, name: &str) -> Option<&Self> {
        self.entries().iter().find(|(key, _)| key.is_text(name)).map(|(_, value)| value)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut Self> {
        self.entries_mut()?.iter_mut().find(|(key, _)| key.is_text(name)).map(|(_, value)| value)
    }

    /// Sets an entry of a dict or a field of an object.
    pub fn set(&mut self, name: &str, value: Self) {
        if let Some(known) = self.get_mut(name) {
            *known = value;
        } else if let Some(entries) = self.entries_mut() {
            entries.push((Self::Text(name.into()), value));
        }
    }

    pub fn remove(&mut self, name: &str) {
        if let Some(entries) = self.entries_mut() {
            entries.retain(|(key, _)| !key.is_text(name));
        }
    }

    /// `tensor` writes each of its tensors.
    pub fn write<'w>(
        &self,
        w: &'w mut Writer,
        tensor: &mut dyn FnMut(&mut Writer, &Tensor),
    ) -> &'w mut Writer {
        match self {
            Self::None => w.none(),
            Self::Bool(flag) => w.bool(*flag),
            Self::Int(int) => w.int(*int),
            Self::Float(float) => w.float(*float),
            Self::Text(text) => w.text(text),
            Self::Tuple(elements) => w.tuple(|w| elements.iter().fold(w, |w, it| it.write(w, tensor))),
            Self::List(elements) => w.list(elements, |w, it| it.write(w, tensor)),
            Self::Dict(entries) => w.dict(entries, |w, (key, value)| {
                key.write(w, tensor);
                value.write(w, tensor)
            }),
            Self::Global(module, name) => w.global(module, name),
            Self::Call(call) => call.write(w, tensor),
            Self::Tensor(values) => {
                tensor(w, values);
                w
            }
        }
    }
}

impl Call {
    fn write<'w>(&self, w: &'w mut Writer, tensor: &mut dyn FnMut(&mut Writer, &Tensor)) -> &'w mut Writer {
        let Self { module, name, args, state } = self;
        let has_state = !matches!(state, Tree::None);
        // Python makes a plain object without calling `__init__`, and then gives it its fields.
        if has_state && args.is_empty() {
            w.instance(module, name);
        } else {
            w.call(module, name, |w| args.iter().fold(w, |w, it| it.write(w, tensor)));
        }
        if has_state { w.with_state(|w| state.write(w, tensor)) } else { w }
    }
}
