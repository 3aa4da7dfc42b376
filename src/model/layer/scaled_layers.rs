//! What both layouts share of a *scaled layer*: one that ends in a `layer_scalar`.
//!
//! Such a layer has norms on both sides of each block, and one without weights on its values. It may have
//! an MLP beside its experts, an [input of its own](crate::model::blocks::layer_inputs), or the keys of an earlier layer.

use super::{Block, Layer};
use crate::device::Norm;
use crate::error::{Result, bail};
use crate::model::blocks::branches::Branch;
use crate::model::blocks::keys_values::Sharing;
use crate::model::blocks::{GroupedAttention, Mlp, Moe};
use crate::tensor::DType;

/// An MLP and experts side by side, each between two norms. The router divides its own norm's scale by the
/// root of the hidden size.
pub fn mlp_beside_experts(
    (mlp, [before_mlp, after_mlp]): (Mlp, [Norm; 2]),
    (moe, [before_experts, after_experts]): (Moe, [Norm; 2]),
    router_norm: Norm,
) -> Result<Block> {
    let factor = (router_norm.scale.elements() as f32).sqrt().recip();
    let scale = router_norm
        .scale
        .map(DType::F32, move |scales| scales.iter_mut().for_each(|scale| *scale *= factor))?;
    let moe = Moe { input_norms: Some([Norm { scale, ..router_norm }, before_experts]), ..moe };
    Ok(Block::Parallel(vec![
        Branch { before: Some(before_mlp), after: Some(after_mlp), ..Branch::new(Block::Mlp(mlp)) },
        Branch { after: Some(after_experts), ..Branch::new(Block::Moe(moe)) },
    ]))
}

fn attention(layer: &mut Layer) -> Option<&mut GroupedAttention> {
    layer.blocks_mut().find_map(|block| if let Block::Grouped(block) = block { Some(block) } else { None })
}

/// Gives each of the last `count` layers the keys and values of the last layer of its kind before those.
pub fn share_keys(layers: &mut [Layer], count: usize) -> Result<()> {
    let (own, sharing) = layers.split_at_mut(layers.len().saturating_sub(count));
    for reader in sharing.iter_mut().filter_map(attention) {
        let mut earlier = own.iter_mut().rev().filter_map(attention);
        let Some(source) = earlier.find(|block| block.window.is_some() == reader.window.is_some()) else {
            bail!("num_kv_shared_layers is {count}, which leaves a kind of layer with no keys to share");
        };
        (source.sharing, reader.sharing) = (Sharing::Keeps, Sharing::Reads);
        if let (Some([_, ours]), Some([_, theirs])) = (&mut reader.layout.norms, &source.layout.norms) {
            *ours = theirs.clone();
        }
    }
    Ok(())
}
