//! The tensors from which a setting and a head are worked out.

use std::collections::BTreeSet;

use super::terms::Framework;
use crate::checkpoint::Tensors;

/// What a setting is judged by.
#[derive(Clone, Copy)]
pub enum Evidence<'a> {
    Hf(&'a Tensors),
    /// A sharded checkpoint in one of these layouts. The origin's tensors say only how they are named.
    Sharded {
        tensors: &'a Tensors,
        frameworks: &'a [Framework],
        origin: &'a Tensors,
    },
    /// The names in a Megatron run's memory: each as it is, and [`unnumbered`](super::unnumbered).
    Ranks {
        names: &'a BTreeSet<String>,
        origin: &'a Tensors,
    },
}

impl<'a> Evidence<'a> {
    /// The tensors that show the Hugging Face names. An origin may list none.
    pub(super) fn hf(self) -> &'a Tensors {
        match self {
            Self::Hf(tensors) => tensors,
            Self::Sharded { origin, .. } | Self::Ranks { origin, .. } => origin,
        }
    }
}
