//! Hands out a checkpoint's tensors by name and expected shape, and notices any that are left over.
//!
//! The Hugging Face pass takes a module as it finds it. The Megatron pass is *exact*: nothing is
//! optional, and it asks for all that it wants before it reports what is missing and what is left over.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::Bound;

use super::blocks::{Projection, stack_rows};
use crate::checkpoint::Tensors;
use crate::device::Norm;
use crate::error::{Error, Result, bail, ensure, some_of};
use crate::option::VERIFY_WEIGHTS;
use crate::tensor::{DType, Tensor, checked_bytes};

pub struct WeightLoader<'a> {
    tensors: &'a Tensors,
    used: RefCell<HashSet<&'a str>>,
    exact: bool,
    /// The tensors that an exact loader was asked for and did not find.
    missing: RefCell<Vec<String>>,
}

/// How a model's RMSNorms work.
#[derive(Clone, Copy)]
pub struct NormStyle {
    pub epsilon: f32,
    /// The scale is 1 plus the weight.
    pub zero_centred: bool,
}

/// The norms of queries and of keys. A block has at most one of the two kinds.
#[derive(Default)]
pub struct HeadNorms {
    pub each_head: Option<[Norm; 2]>,
    pub across_heads: Option<[Norm; 2]>,
}

/// The tensors under one prefix.
#[derive(Clone)]
pub struct Scope<'a> {
    weights: &'a WeightLoader<'a>,
    prefix: String,
}

impl<'a> WeightLoader<'a> {
    pub fn new(tensors: &'a Tensors) -> Self {
        Self { tensors, used: RefCell::default(), exact: false, missing: RefCell::default() }
    }

    /// Zeros stand in for a missing tensor, until [`Scope::check_exact`] reports it.
    pub fn exact(tensors: &'a Tensors) -> Self {
        Self { exact: true, ..Self::new(tensors) }
    }

    pub fn root(&'a self) -> Scope<'a> {
        Scope { weights: self, prefix: String::new() }
    }

    /// Fails if a tensor was neither asked for nor is `irrelevant`.
    pub fn check_all_used(&'a self, irrelevant: impl Fn(&str) -> bool) -> Result<()> {
        let left = self.root().unused(irrelevant);
        ensure!(
            left.is_empty(),
            "the forward pass has no use for {}", some_of(left);
            "the model has a block that zoo cannot compute; {VERIFY_WEIGHTS} compares without it"
        );
        Ok(())
    }
}

impl<'a> Scope<'a> {
    pub fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn at(&self, module: impl std::fmt::Display) -> Self {
        Self { weights: self.weights, prefix: format!("{}{module}.", self.prefix) }
    }

    /// The tensors under this prefix that hold values. transformers saves absent shared experts as empty ones.
    fn names(&self) -> impl Iterator<Item = &'a str> {
        let later = self.weights.tensors.range::<str, _>((Bound::Included(&*self.prefix), Bound::Unbounded));
        let ours = later.take_while(|(name, _)| name.starts_with(&self.prefix));
        ours.filter(|(_, tensor)| tensor.elements() > 0).map(|(name, _)| name.as_str())
    }

    pub fn exists(&self) -> bool {
        self.names().next().is_some()
    }

    fn unused(&self, irrelevant: impl Fn(&str) -> bool) -> Vec<&'a str> {
        let used = self.weights.used.borrow();
        self.names().filter(|name| !used.contains(name) && !irrelevant(name)).collect()
    }

    /// Fails if a tensor was missing so far, or one under this prefix was neither asked for nor is
    /// `irrelevant`. The message has the names as `shown` gives them.
    pub fn check_exact(
        &self,
        irrelevant: impl Fn(&str) -> bool,
        shown: impl Fn(&str) -> String,
    ) -> Result<()> {
        let (missing, unused) = (self.weights.missing.borrow(), self.unused(irrelevant));
        let mut faults = Vec::new();
        if !missing.is_empty() {
            faults.push(format!("it lacks {}", some_of(missing.iter().map(|name| shown(name)))));
        }
        if !unused.is_empty() {
            faults.push(format!("no module reads {}", some_of(unused.into_iter().map(shown))));
        }
        if faults.is_empty() { Ok(()) } else { Err(Error::damaged(faults.join("; and "))) }
    }

    /// The length of a tensor's first axis, if there is such a tensor.
    pub fn rows(&self, name: &str) -> Option<usize> {
        self.weights.tensors.get(&self.name(name))?.shape().first().copied()
    }

    /// The first of these modules that exists.
    pub fn any(&self, modules: &[&str]) -> Option<Self> {
        modules.iter().map(|module| self.at(module)).find(Self::exists)
    }

    pub fn has(&self, name: &str) -> bool {
        self.weights.tensors.contains_key(&self.name(name))
    }

    /// The first of these names that a tensor has, or else the very first, to be reported as missing.
    pub fn either<'n>(&self, names: &[&'n str]) -> &'n str {
        names.iter().find(|name| self.has(name)).unwrap_or(&names[0])
    }

    pub fn of_any_shape(&self, name: &str) -> Result<&'a Tensor> {
        self.find(name, DType::is_float)
    }

    /// A float tensor of any shape with this many axes.
    pub fn of_rank(&self, name: &str, rank: usize) -> Result<&'a Tensor> {
        let tensor = self.of_any_shape(name)?;
        ensure!(
            tensor.shape().len() == rank,
            "{} is {tensor:?}; the forward pass expects {rank} axes",
            self.name(name)
        );
        Ok(tensor)
    }

    fn find(&self, name: &str, is_right: fn(DType) -> bool) -> Result<&'a Tensor> {
        let name = self.name(name);
        let Some((name, tensor)) = self.weights.tensors.get_key_value(&name) else {
            bail!("the forward pass needs {name}, which is missing");
        };
        ensure!(
            is_right(tensor.dtype()) && tensor.elements() > 0,
            "{name} is {tensor:?}, which is no weight"
        );
        self.weights.used.borrow_mut().insert(name);
        Ok(tensor)
    }

    /// A float tensor of this shape. Unless the loader is exact, `[1, 8]` passes for `[8]`.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.of_shape(name, shape, DType::is_float)
    }

    /// The same for a table of indices.
    pub fn indices(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.of_shape(name, shape, DType::is_index)
    }

    fn of_shape(&self, name: &str, shape: &[usize], is_right: fn(DType) -> bool) -> Result<Tensor> {
        if self.weights.exact && !self.has(name) {
            self.weights.missing.borrow_mut().push(self.name(name));
            checked_bytes(DType::F32, shape)?;
            return Ok(Tensor::zeros(DType::F32, shape.to_vec()));
        }
        let tensor = self.find(name, is_right)?;
        let long = |size: &&usize| self.weights.exact || **size != 1;
        if !tensor.shape().iter().filter(long).eq(shape.iter().filter(long)) {
            let message = format!(
                "{} has the shape {:?}, but the settings give {shape:?}",
                self.name(name),
                tensor.shape()
            );
            return Err(Error::damaged(message));
        }
        tensor.reshape(shape.to_vec())
    }

    /// A tensor of whole numbers of this shape.
    pub fn integers(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let full = self.name(name);
        let found =
            self.weights.tensors.get_key_value(&full).filter(|(_, tensor)| !tensor.dtype().is_float());
        match found {
            Some((name, tensor)) if tensor.shape() == shape => {
                self.weights.used.borrow_mut().insert(name);
                Ok(tensor.clone())
            }
            None if self.weights.exact && !self.has(name) => self.tensor(name, shape),
            _ => Err(Error::damaged(format!(
                "the forward pass needs {full} as integers of the shape {shape:?}"
            ))),
        }
    }

    /// A tensor that is stored in `parts`, each with its name and its number of rows of the shape `row`.
    pub fn joined(&self, name: &str, parts: &[(&str, usize)], row: &[usize]) -> Result<Tensor> {
        let part = |&(part, rows): &(&str, usize)| self.at(name).tensor(part, &[&[rows], row].concat());
        stack_rows(parts.iter().map(part).collect::<Result<_>>()?)
    }

    pub fn optional(&self, name: &str, shape: &[usize]) -> Result<Option<Tensor>> {
        self.has(name).then(|| self.tensor(name, shape)).transpose()
    }

    /// A module's `weight`. Unless exact, also its `bias` if it has one.
    pub fn linear(&self, module: &str, outputs: usize, inputs: usize) -> Result<Projection> {
        self.biased(module, outputs, inputs, !self.weights.exact && self.at(module).has("bias"))
    }

    /// A module's `weight`, and its `bias` if it should have one.
    pub fn biased(&self, module: &str, outputs: usize, inputs: usize, bias: bool) -> Result<Projection> {
        let module = self.at(module);
        let weight = module.tensor("weight", &[outputs, inputs])?;
        let bias = bias.then(|| module.tensor("bias", &[outputs])).transpose()?;
        Ok(Projection::new(module.name("weight"), weight, bias))
    }

    /// The outputs and inputs of a linear module, as stored.
    pub fn linear_shape(&self, module: &str) -> Result<[usize; 2]> {
        let shape = self.at(module).of_rank("weight", 2)?.shape();
        Ok([shape[0], shape[1]])
    }

    pub fn norm(&self, name: &str, size: usize, style: NormStyle) -> Result<Norm> {
        let mut scale = self.tensor(name, &[size])?;
        if style.zero_centred {
            scale = scale.map(DType::F32, |weights| weights.iter_mut().for_each(|weight| *weight += 1.0))?;
        }
        Ok(Norm { scale, bias: None, epsilon: style.epsilon })
    }

    pub fn optional_norm(&self, name: &str, size: usize, style: NormStyle) -> Result<Option<Norm>> {
        self.has(name).then(|| self.norm(name, size, style)).transpose()
    }

    pub fn layer_norm(&self, module: &str, size: usize, epsilon: f32) -> Result<Norm> {
        let module = self.at(module);
        Ok(Norm {
            scale: module.tensor("weight", &[size])?,
            bias: Some(module.tensor("bias", &[size])?),
            epsilon,
        })
    }

    /// The norms of queries and keys under these names: of one head, or else `across` all heads.
    pub fn head_norms(
        &self,
        [query, key]: [&str; 2],
        [heads, groups, size]: [usize; 3],
        across: bool,
        style: NormStyle,
    ) -> Result<HeadNorms> {
        let pair = |queries, keys| -> Result<_> {
            Ok(Some([self.norm(query, queries, style)?, self.norm(key, keys, style)?]))
        };
        Ok(match across {
            true => HeadNorms { each_head: None, across_heads: pair(heads * size, groups * size)? },
            false => HeadNorms { each_head: pair(size, size)?, across_heads: None },
        })
    }
}
