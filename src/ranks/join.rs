//! The inverse of a rank's view: from the ranks' shares to the stored tensors.

use std::collections::BTreeMap;
use std::mem::take;

use crate::checkpoint::Tensors;
use crate::error::{AddContext, Error, Result};
use crate::mapping::{Piece, Share};
use crate::tensor::Tensor;

/// Tensors that should be equal, each with the name of its holder.
pub type Copies = Vec<(String, Tensor)>;

/// Collects pieces. It is for the caller to add every share of a parameter, and to check the result
/// against the layout.
#[derive(Default)]
pub struct Joiner {
    /// By key, and by where they start in the stored tensor.
    pieces: BTreeMap<String, BTreeMap<Vec<usize>, Copies>>,
}

impl Joiner {
    /// Takes the tensor that `holder` has for this share.
    pub fn add(&mut self, holder: &str, share: &Share, tensor: &Tensor) -> Result<()> {
        for Piece { key, of_stored, of_share } in &share.pieces {
            let piece = match share.pieces.len() {
                // Only the files show how far a vocabulary is padded. Any other misfit is for the layout's check.
                1 if !share.is_cut || share.is_padded => tensor.clone(),
                _ if tensor.shape() == share.shape => tensor.crop(of_share)?,
                _ => {
                    let cause =
                        format!("{holder} holds {tensor:?}, but config.json calls for {:?}", share.shape);
                    return Err(Error::damaged(cause).hint("check that the config is this model's"));
                }
            };
            let leading = &of_stored.shape[..of_stored.shape.len() - of_share.shape.len()];
            let piece = piece.reshape([leading, piece.shape()].concat())?;
            let of_key = self.pieces.entry(key.clone()).or_default();
            of_key.entry(of_stored.start.clone()).or_default().push((holder.into(), piece));
        }
        Ok(())
    }

    /// The stored tensors, lazily. Reading one fails where two ranks hold the same piece and differ.
    pub fn finish(self) -> Result<Tensors> {
        let join = |(key, mut pieces): (String, BTreeMap<Vec<usize>, Copies>)| {
            let tiles =
                pieces.iter_mut().map(|(start, copies)| Ok((&start[..], agreed(&key, take(copies))?)));
            let whole = tiled(&mut tiles.collect::<Result<Vec<_>>>()?, 0);
            let whole = whole.map_err(Error::into_damaged).context(&key)?;
            Ok((key, whole))
        };
        self.pieces.into_iter().map(join).collect()
    }
}

/// The tensor that some tiles form, each with its own start. They start alike on the axes before `axis`.
pub fn tiled(tiles: &mut [(&[usize], Tensor)], axis: usize) -> Result<Tensor> {
    if let [(_, only)] = tiles {
        return Ok(only.clone());
    }
    tiles.sort_by_key(|(start, _)| start[axis]);
    let slabs = tiles.chunk_by_mut(|a, b| a.0[axis] == b.0[axis]).map(|slab| tiled(slab, axis + 1));
    Tensor::concat(slabs.collect::<Result<_>>()?, axis)
}

/// The tensor of which these are copies. They are compared as it is read, so that opening a checkpoint
/// reads no weights.
pub fn agreed(key: &str, copies: Copies) -> Result<Tensor> {
    if let [(_, only)] = &copies[..] {
        return Ok(only.clone());
    }
    let (holders, copies): (Vec<String>, Vec<Tensor>) = copies.into_iter().unzip();
    let first = copies.first().context("no rank holds it")?;
    let key = key.to_owned();
    let differs = move |index: usize| {
        Error::damaged(format!(
            "{key} differs between {} and {}, which should be copies",
            holders[0], holders[index]
        ))
        .hint("the ranks drifted apart in training, or the files come from different saves")
    };
    let is_unlike = |copy: &Tensor| (copy.dtype(), copy.shape()) != (first.dtype(), first.shape());
    if let Some(index) = copies.iter().position(is_unlike) {
        return Err(differs(index));
    }
    Ok(Tensor::first_of_equal(copies, differs))
}
