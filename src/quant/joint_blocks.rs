//! FP8 blocks that run on from a head's keys into its values.
//!
//! Some models were quantized as an engine's rank holds them: one head's rows of `k_proj`, and then its rows
//! of `v_proj`. With 192 and 128 rows and blocks of 128, the second block has 64 rows of each. Its scale
//! is stored with the keys', which then have more rows of scales than their own rows call for.

use super::declared::Declared;
use super::decode::Decoder;
use super::parts::Found;
use super::stored::{Matrices, part_name};
use super::{Code, Packed};
use crate::checkpoint::Tensors;
use crate::config::Config;
use crate::error::Result;
use crate::tensor::{DType, Tensor};

const MODULES: [&str; 2] = ["k_proj.weight", "v_proj.weight"];

/// Takes the weights that are stored so out of `tensors`. zoo only reads this form.
pub(super) fn take_all(
    tensors: &mut Tensors,
    declared: &Declared,
    config: &Config,
) -> Result<Vec<(String, Found)>> {
    let heads = config.reader().size("num_key_value_heads").ok().flatten();
    let (Some(heads), &[block]) = (heads, &declared.blocks[..]) else { return Ok(Vec::new()) };
    let attentions =
        Vec::from_iter(tensors.keys().filter_map(|name| Some(name.strip_suffix(MODULES[0])?.to_owned())));
    let mut found = Vec::new();
    for attention in attentions {
        let names = MODULES.map(|module| format!("{attention}{module}"));
        let Some(pair) = Pair::find(tensors, &names, heads, block) else { continue };
        for (which, name) in names.into_iter().enumerate() {
            let matrices = Matrices::One(pair.decoder(&name, which)?.into());
            let take = |suffix| Some((suffix, tensors.remove(&part_name(&name, suffix))?));
            let parts = ["", "_scale_inv"].into_iter().filter_map(take).collect();
            found.push((name, Found { scheme: None, parts, matrices }));
        }
    }
    Ok(found)
}

/// Each array is for the keys and then the values.
struct Pair {
    codes: [Tensor; 2],
    scales: [Tensor; 2],
    /// Of one head.
    rows: [usize; 2],
    heads: usize,
    block: [usize; 2],
}

impl Pair {
    /// None unless the shapes fit this form, and not the usual one.
    fn find(tensors: &Tensors, names: &[String; 2], heads: usize, block: [usize; 2]) -> Option<Self> {
        let part = |which: usize, suffix: &str| {
            let tensor = tensors.get(&format!("{}{suffix}", names[which]))?;
            (tensor.shape().len() == 2 && tensor.elements() > 0).then(|| tensor.clone())
        };
        let (codes, scales) =
            ([part(0, "")?, part(1, "")?], [part(0, "_scale_inv")?, part(1, "_scale_inv")?]);
        let (rows, height) = (codes.each_ref().map(|codes| codes.shape()[0] / heads), block[0].max(1));
        let fits = |which: usize| {
            codes[which].dtype() == DType::F8E4M3
                && codes[which].shape()[0] == heads * rows[which]
                && scales[which].shape()[0] == heads * rows[which].div_ceil(height)
        };
        let is_usual = scales[0].shape()[0] == codes[0].shape()[0].div_ceil(height);
        let is_joint = fits(0) && fits(1) && rows[1].is_multiple_of(height) && !is_usual;
        is_joint.then_some(Self { codes, scales, rows, heads, block })
    }

    /// In bands of rows so low that none crosses a block's edge, each with a row of scales.
    fn decoder(&self, name: &str, which: usize) -> Result<Decoder> {
        let (height, keys) = (self.block[0], self.rows[0]);
        let band = (1..=height).rev().find(|band| height % band == 0 && keys % band == 0).unwrap_or(1);
        let blocks = self.rows.map(|rows| rows.div_ceil(height));
        let mut scales = Vec::new();
        for head in 0..self.heads {
            for row in (0..self.rows[which]).step_by(band) {
                let block = (which * keys + row) / height;
                let (owner, block) = if block < blocks[0] { (0, block) } else { (1, block - blocks[0]) };
                let index = head * blocks[owner] + block;
                scales.push(self.scales[owner].slice(0, index..index + 1)?);
            }
        }
        let (codes, shape) = (self.codes[which].clone(), self.codes[which].shape());
        let packed = Packed::new(codes, Tensor::concat(scales, 0)?);
        Decoder::new(name, Code::E4M3, [shape[0], shape[1]], [band, self.block[1]], packed)
    }
}
