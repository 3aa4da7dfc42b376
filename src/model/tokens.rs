//! The input of a forward pass.

use crate::error::{Result, bail, ensure};

/// Sequences of one length, end to end.
pub struct Tokens {
    pub ids: Vec<u32>,
    pub length: usize,
}

impl Tokens {
    pub fn sequence(ids: Vec<u32>) -> Self {
        Self { length: ids.len(), ids }
    }

    /// One sequence of random tokens, the same on every machine and in every version.
    pub fn seeded(seed: u64, length: usize, vocab: usize) -> Self {
        let first = split_mix(seed);
        let token = |position: u64| split_mix(first.wrapping_add(position)) % vocab.max(1) as u64;
        Self::sequence((0..length as u64).map(|position| token(position) as u32).collect())
    }

    pub fn check(&self, vocab: usize) -> Result<()> {
        ensure!(!self.ids.is_empty(), "there are no tokens to run");
        ensure!(self.ids.len().is_multiple_of(self.length), "the sequences differ in length");
        match self.ids.iter().find(|&&id| id as usize >= vocab) {
            Some(id) => {
                bail!("token {id} is outside the vocabulary of {vocab}"; "ids run from 0 to {}", vocab - 1)
            }
            None => Ok(()),
        }
    }

    /// Each position's token `by` places on, or token 0 past the end of its sequence.
    pub(super) fn ahead(&self, by: usize) -> Vec<u32> {
        let later =
            |index: usize| if index % self.length + by < self.length { self.ids[index + by] } else { 0 };
        (0..self.ids.len()).map(later).collect()
    }
}

/// Random values from -1 to 1, the same on every machine.
pub fn seeded_values(seed: u64, count: usize) -> Vec<f32> {
    let first = split_mix(seed);
    let value = |index: u64| (split_mix(first.wrapping_add(index)) >> 40) as f32 / (1 << 23) as f32 - 1.0;
    (0..count as u64).map(value).collect()
}

/// Output `number` of SplitMix64 from the seed 0. Saved fingerprints depend on it.
pub fn split_mix(number: u64) -> u64 {
    let bits = number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
