//! One share of a job that several processes do together.

use std::fmt;
use std::ops::Range;

use serde::Serialize;

/// No job is shared out among more processes.
pub const MOST_PARTS: usize = 1 << 20;

/// Share number `index`, from 0, of `count`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Part {
    pub index: usize,
    pub count: usize,
}

impl Part {
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// This part's items, such that all parts get about the same size.
    pub fn share(self, sizes: &[u64]) -> Range<usize> {
        let total = sizes.iter().map(|&size| u128::from(size)).sum::<u128>();
        let mut before = 0;
        let owner = |&size: &u64| {
            let middle = 2 * before + u128::from(size);
            before += u128::from(size);
            (middle * self.count as u128 / (2 * total + 1)) as usize
        };
        let owners: Vec<usize> = sizes.iter().map(owner).collect();
        owners.partition_point(|&owner| owner < self.index)
            ..owners.partition_point(|&owner| owner <= self.index)
    }

    pub(super) fn overlaps(self, other: Self) -> bool {
        self.index * other.count < (other.index + 1) * self.count
            && other.index * self.count < (self.index + 1) * other.count
    }

    /// The part as it stands in a file's name.
    pub(super) fn label(self) -> String {
        format!("{}-of-{}", self.index, self.count)
    }

    pub(super) fn from_label(label: &str) -> Option<Self> {
        let (index, count) = label.split_once("-of-")?;
        Some(Self { index: index.parse().ok()?, count: count.parse().ok()? })
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}
