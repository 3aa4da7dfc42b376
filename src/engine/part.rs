//! One share of a job that several processes do together.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{Result, ensure};

/// No job is shared out among more processes.
const MOST_PARTS: usize = 1 << 20;

/// One of the equal shares of a job, for several processes or machines to do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    /// Which share, from 0.
    pub index: usize,
    /// How many there are.
    pub count: usize,
}

impl Part {
    pub(crate) const WHOLE: Self = Self { index: 0, count: 1 };

    pub(crate) fn check(self) -> Result<()> {
        let Self { index, count } = self;
        ensure!((1..=MOST_PARTS).contains(&count), "the number of parts must be from 1 to {MOST_PARTS}");
        ensure!(index < count, "there is no part {index} of {count}: they count from 0 to {}", count - 1);
        Ok(())
    }

    /// This part's items, such that all parts get about the same size.
    pub(crate) fn share(self, sizes: &[u64]) -> Range<usize> {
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
