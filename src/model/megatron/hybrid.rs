//! Megatron's `HybridModel`, whose layers each hold one block.
//!
//! Its pattern has a [`Letter`] for each layer. `|` ends a pipeline stage, and `/` starts an MTP depth.
//! A pattern of *pairs*, such as `G-*-`, is a kind of attention and then a kind of MLP, over and over.
//! Hugging Face counts such a pair as one layer, and so does the pass.

use super::gated_attention::WHOLE_LAYERS;
use crate::config::Settings;
use crate::error::Result;

const PATTERN: &str = "hybrid_layer_pattern|hybrid_override_pattern";
const MTP_PATTERN: &str = "mtp_hybrid_override_pattern";

#[derive(Clone, Copy, PartialEq)]
pub enum AttentionKind {
    Grouped,
    /// With the length of the runs that it pools, or 0.
    Compressed(usize),
    ChannelDelta,
    Delta,
    Latent,
    Sparse,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Letter {
    Attention(AttentionKind),
    Mamba,
    Mlp,
    Experts,
}

pub struct Pattern {
    pub decoder: Vec<Letter>,
    /// How many letters are one layer of the pass.
    pub per_layer: usize,
    /// What each MTP depth holds.
    pub mtp: Option<Vec<Letter>>,
    pub mtp_depths: usize,
}

pub fn is_hybrid(args: &Settings) -> bool {
    args.get(PATTERN).is_some()
}

impl Pattern {
    /// None for a `GPTModel`. With `single_blocks`, Hugging Face counts each block as a layer too.
    pub fn of(args: &Settings, single_blocks: bool) -> Result<Option<Self>> {
        let Some(text) = args.text(PATTERN)? else { return Ok(None) };
        let mut parts = text.split('/');
        let Some(decoder) = parts.next().and_then(letters) else { return args.refuse(PATTERN) };
        let depths: Vec<&str> = parts.collect();
        let mtp = match depths.first().copied().or(args.text(MTP_PATTERN)?).map(letters) {
            None => None,
            Some(Some(one)) if depths.iter().all(|depth| *depth == depths[0]) => Some(one),
            Some(_) => return args.refuse(PATTERN),
        };
        // These count the layers of a `GPTModel`.
        if !args.is_set(WHOLE_LAYERS)? {
            args.allow("window_size", &[])?;
            args.allow("no_rope_freq", &[])?;
        } else if decoder.iter().any(|letter| *letter != Letter::Attention(AttentionKind::Grouped)) {
            return args.refuse(PATTERN);
        }
        let is_pair = |pair: &[Letter]| matches!(pair, [Letter::Attention(_), Letter::Mlp | Letter::Experts]);
        let per_layer = if !single_blocks && decoder.chunks(2).all(is_pair) { 2 } else { 1 };
        Ok(Some(Self { decoder, per_layer, mtp, mtp_depths: depths.len() }))
    }
}

/// None if there are none, or one is unknown.
fn letters(text: &str) -> Option<Vec<Letter>> {
    let letter = |letter| match letter {
        '*' => Some(Letter::Attention(AttentionKind::Grouped)),
        'G' => Some(Letter::Attention(AttentionKind::Delta)),
        'K' => Some(Letter::Attention(AttentionKind::ChannelDelta)),
        '+' => Some(Letter::Attention(AttentionKind::Latent)),
        'D' => Some(Letter::Attention(AttentionKind::Sparse)),
        'W' => Some(Letter::Attention(AttentionKind::Compressed(0))),
        'C' => Some(Letter::Attention(AttentionKind::Compressed(4))),
        'H' => Some(Letter::Attention(AttentionKind::Compressed(128))),
        'M' => Some(Letter::Mamba),
        '-' => Some(Letter::Mlp),
        'E' => Some(Letter::Experts),
        _ => None,
    };
    let all: Vec<Letter> = text.chars().filter(|letter| *letter != '|').map(letter).collect::<Option<_>>()?;
    (!all.is_empty()).then_some(all)
}
