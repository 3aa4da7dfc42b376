//! Lazy tensors by name.

use std::collections::{BTreeMap, btree_map};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::tensor::Tensor;

type Map = BTreeMap<String, Tensor>;

/// A map whose clones share their entries until one of them is changed. A large model has 200,000 names, and
/// most steps pass them on as they are.
#[derive(Clone, Debug, Default)]
pub struct Tensors(Arc<Map>);

impl Tensors {
    pub fn new() -> Self {
        Self::default()
    }

    /// As the map's own, but the entries stay shared if there is nothing to remove.
    pub fn remove(&mut self, name: &str) -> Option<Tensor> {
        if self.contains_key(name) { self.deref_mut().remove(name) } else { None }
    }

    /// Takes out the tensors whose names are picked. The entries stay shared if there are none.
    pub fn take_if(&mut self, is_picked: impl Fn(&str) -> bool) -> Self {
        let names: Vec<String> = self.keys().filter(|name| is_picked(name)).cloned().collect();
        names.iter().filter_map(|name| self.remove_entry(name)).collect()
    }

    pub fn into_keys(self) -> impl Iterator<Item = String> {
        self.into_iter().map(|(name, _)| name)
    }

    pub fn into_values(self) -> impl Iterator<Item = Tensor> {
        self.into_iter().map(|(_, tensor)| tensor)
    }
}

impl Deref for Tensors {
    type Target = Map;

    fn deref(&self) -> &Map {
        &self.0
    }
}

impl DerefMut for Tensors {
    fn deref_mut(&mut self) -> &mut Map {
        Arc::make_mut(&mut self.0)
    }
}

impl<const N: usize> From<[(String, Tensor); N]> for Tensors {
    fn from(entries: [(String, Tensor); N]) -> Self {
        Self::from_iter(entries)
    }
}

impl FromIterator<(String, Tensor)> for Tensors {
    fn from_iter<I: IntoIterator<Item = (String, Tensor)>>(entries: I) -> Self {
        Self(Arc::new(Map::from_iter(entries)))
    }
}

impl IntoIterator for Tensors {
    type Item = (String, Tensor);
    type IntoIter = btree_map::IntoIter<String, Tensor>;

    fn into_iter(self) -> Self::IntoIter {
        Arc::unwrap_or_clone(self.0).into_iter()
    }
}

impl<'a> IntoIterator for &'a Tensors {
    type Item = (&'a String, &'a Tensor);
    type IntoIter = btree_map::Iter<'a, String, Tensor>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a> IntoIterator for &'a mut Tensors {
    type Item = (&'a String, &'a mut Tensor);
    type IntoIter = btree_map::IterMut<'a, String, Tensor>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}
