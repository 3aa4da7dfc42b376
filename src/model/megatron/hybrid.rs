//! Megatron's `HybridModel`, whose layers each hold one block.
//!
//! Its pattern has a letter for each layer. `|` ends a pipeline stage, and `/` starts an MTP depth. The pass
//! runs patterns of [`Pair`]s, such as `G-*-/*-`: a kind of attention, and then a kind of MLP.

use crate::config::Settings;
use crate::error::Result;

const PATTERN: &str = "hybrid_layer_pattern|hybrid_override_pattern";
const MTP_PATTERN: &str = "mtp_hybrid_override_pattern";

#[derive(Clone, Copy, PartialEq)]
pub enum Attention {
    Grouped,
    Delta,
    Latent,
    Sparse,
}

/// Two layers that together are one of a `GPTModel`.
#[derive(Clone, Copy)]
pub struct Pair {
    pub attention: Attention,
    pub has_experts: bool,
}

pub struct Pattern {
    pub decoder: Vec<Pair>,
    /// What each MTP depth holds.
    pub mtp: Option<Pair>,
    pub mtp_depths: usize,
}

pub fn is_hybrid(args: &Settings) -> bool {
    args.get(PATTERN).is_some()
}

impl Pattern {
    /// None for a `GPTModel`.
    pub fn of(args: &Settings) -> Result<Option<Self>> {
        let Some(text) = args.text(PATTERN)? else { return Ok(None) };
        let mut parts = text.split('/');
        let Some(decoder) = parts.next().and_then(pairs).filter(|pairs| !pairs.is_empty()) else {
            return args.refuse(PATTERN);
        };
        let depths: Vec<&str> = parts.collect();
        let mtp = match depths.first().copied().or(args.text(MTP_PATTERN)?).map(pairs) {
            None => None,
            Some(Some(one)) if one.len() == 1 && depths.iter().all(|depth| *depth == depths[0]) => {
                Some(one[0])
            }
            Some(_) => return args.refuse(PATTERN),
        };
        // These count the layers of a `GPTModel`.
        args.allow("window_size", &[])?;
        args.allow("no_rope_freq", &[])?;
        Ok(Some(Self { decoder, mtp, mtp_depths: depths.len() }))
    }
}

fn pairs(text: &str) -> Option<Vec<Pair>> {
    let letters: Vec<char> = text.chars().filter(|letter| *letter != '|').collect();
    let pair = |letters: &[char]| {
        let &[first, second @ ('-' | 'E')] = letters else { return None };
        let attention = match first {
            '*' => Attention::Grouped,
            'G' => Attention::Delta,
            '+' => Attention::Latent,
            'D' => Attention::Sparse,
            _ => return None,
        };
        Some(Pair { attention, has_experts: second == 'E' })
    };
    letters.chunks(2).map(pair).collect()
}
