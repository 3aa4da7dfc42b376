//! What an indexer has that chooses pools of keys. Its tensors have the same names in both layouts.

use super::Projection;
use crate::device::KeyPools;
use crate::error::{Result, ensure};
use crate::model::weights::Scope;

pub struct KeyPooling {
    /// Weighs the tokens of a pool.
    pub gate: Projection,
    pub pools: KeyPools,
}

impl KeyPooling {
    /// For pools of `size` keys of `width`, of which a query sees `tokens` in all.
    pub(in crate::model) fn read(
        indexer: &Scope,
        [size, tokens]: [usize; 2],
        [width, hidden]: [usize; 2],
    ) -> Result<Self> {
        const GATE: &str = "index_kpool_compress_gate";
        ensure!(
            tokens.is_multiple_of(size),
            "the indexer picks {tokens} tokens, which are not whole pools of {size}"
        );
        let position_bias = indexer.tensor("index_kpool_compress_ape", &[size, width])?;
        Ok(Self {
            gate: Projection::new(indexer.name(GATE), indexer.tensor(GATE, &[width, hidden])?, None),
            pools: KeyPools { size, position_bias, keep: tokens / size },
        })
    }
}
