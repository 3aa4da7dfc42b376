//! Builds a tower's blocks, each of attention and an MLP.

use super::{Reader, packed};
use crate::device::{HeadLayout, Norm};
use crate::error::{Result, ensure};
use crate::model::blocks::axial_rope::{AxialRope, Axis, frequencies};
use crate::model::blocks::keys_values::Values;
use crate::model::blocks::{GroupedAttention, Mlp, Projection, starts};
use crate::model::layer::{Block, Layer, Sublayer};
use crate::model::tower::TowerBlock;
use crate::model::tower::design::{Blocks, NormKind, RopeAxes, RopeDesign};
use crate::model::weights::Scope;

/// With [`RopeAxes::HalfAHeadEach`], a head's quarters are put in the order 0, 2, 1, 3. Its pairs are then
/// half a head apart, as usual. Queries and keys move alike, so no score changes.
const SWAP_QUARTERS: [usize; 4] = [0, 2, 1, 3];

#[derive(Clone, Copy)]
struct HeadSizes {
    heads: usize,
    key_heads: usize,
    size: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn blocks(
        &self,
        design: &Blocks,
        width: usize,
        cell: [usize; 2],
    ) -> Result<(Vec<TowerBlock>, Option<AxialRope>)> {
        let (settings, list) = (&self.settings, self.root.at(&design.list));
        let sizes = self.head_sizes(design, &list.at(0), width)?;
        let (mut window, mut whole) = (None, Vec::new());
        if let Some(windows) = &design.windows {
            let cells = settings.required_size(&windows.pixels)?
                / cell[0]
                / settings.required_size(&windows.patch)?;
            window = Some(if cells > 0 { cells } else { settings.refuse(&windows.pixels)? });
            whole = self.list(&windows.except)?;
        }
        let block = |index: usize| {
            let layer = self.layer(design, &list.at(index), width, sizes)?;
            Ok(TowerBlock { layer, window: window.filter(|_| !whole.contains(&index)) })
        };
        let blocks = (0..settings.required_size(&design.depth)?).map(block).collect::<Result<_>>()?;
        Ok((blocks, design.rope.as_ref().map(|rope| self.rope(rope, sizes.size)).transpose()?))
    }

    fn head_sizes(&self, design: &Blocks, first: &Scope<'a>, width: usize) -> Result<HeadSizes> {
        let heads = self.settings.required_size(&design.heads)?;
        let key_heads =
            design.key_heads.as_ref().map_or(Ok(heads), |key| self.settings.required_size(key))?;
        let rows = self.linear(first, &design.qkv[0], None, width)?.outputs();
        let count = if design.qkv.len() == 1 { heads + 2 * key_heads } else { heads };
        ensure!(
            rows.is_multiple_of(count) && heads.is_multiple_of(key_heads),
            "{} has {rows} rows, which do not fit {heads} heads and {key_heads} key heads",
            first.name(&design.qkv[0])
        );
        let size = rows / count;
        ensure!(
            design.rope.is_none() || size.is_multiple_of(4),
            "RoPE on two axes cannot turn a head of {size}"
        );
        Ok(HeadSizes { heads, key_heads, size })
    }

    fn rope(&self, design: &RopeDesign, size: usize) -> Result<AxialRope> {
        self.settings
            .allow("vision_config.rope_parameters.rope_type", &["axial".into(), "default".into()])?;
        let (base, interleaved) = (self.number(&design.base)?, design.interleaved);
        let halves = |[first, second]: [Axis; 2]| {
            AxialRope::by_axis(&[(first, size / 2), (second, size / 2)], base, interleaved)
        };
        let pairs = match design.axes {
            RopeAxes::HeightThenWidth => return halves([Axis::Height, Axis::Width]),
            RopeAxes::HalfAHeadEach => return halves([Axis::Width, Axis::Height]),
            RopeAxes::AlternatingAxes => {
                let both = |frequency| [(Axis::Width, frequency), (Axis::Height, frequency)];
                frequencies(size / 2, base)?.into_iter().flat_map(both).collect()
            }
            RopeAxes::AlternatingFrequencies => {
                let all = frequencies(size, base)?;
                let from = |first: usize, axis| all[first..].iter().step_by(2).map(move |&each| (axis, each));
                from(0, Axis::Height).chain(from(1, Axis::Width)).collect()
            }
        };
        Ok(AxialRope { pairs, interleaved, gain: 1.0 })
    }

    fn layer(&self, design: &Blocks, scope: &Scope<'a>, width: usize, sizes: HeadSizes) -> Result<Layer> {
        let (up, nonlinearity) = self.up(scope, &Vec::from_iter(&design.up), &design.activation, width)?;
        let down = self.linear(scope, &design.down, Some(width), up.outputs() / design.up.len())?;
        let blocks = [
            Block::Grouped(self.attention(design, scope, width, sizes)?),
            Block::Mlp(Mlp { up, nonlinearity, down }),
        ];
        let norm = |name: &String| self.norm(scope, name, design.norm, width, &design.epsilon);
        let sublayer = |(index, block): (usize, Block)| {
            let after = design.norms_after.as_ref().map(|names| norm(&names[index])).transpose()?;
            Ok(Sublayer { connection: None, before: Some(norm(&design.norms[index])?), block, after })
        };
        Ok(Layer::new(blocks.into_iter().enumerate().map(sublayer).collect::<Result<_>>()?))
    }

    fn attention(
        &self,
        design: &Blocks,
        scope: &Scope<'a>,
        width: usize,
        sizes: HeadSizes,
    ) -> Result<GroupedAttention> {
        let HeadSizes { heads, key_heads, size } = sizes;
        let swaps = design.rope.as_ref().is_some_and(|rope| rope.axes == RopeAxes::HalfAHeadEach);
        let linear = |module: &String, count: usize| self.linear(scope, module, Some(count * size), width);
        let turned = |module, count| -> Result<Projection> {
            let linear = linear(module, count)?;
            ensure!(
                !swaps || linear.linear.bias.is_none(),
                "the forward pass has no use for a bias of {module}"
            );
            if swaps {
                linear.rearranged(&[count, 2, 2, size / 4 * width], &SWAP_QUARTERS)
            } else {
                Ok(linear)
            }
        };
        let qkv = match design.qkv.as_slice() {
            [queries, keys, values] => {
                packed(&[turned(queries, heads)?, turned(keys, key_heads)?, linear(values, key_heads)?])?
            }
            all => linear(&all[0], heads + 2 * key_heads)?,
        };
        let mut layout = HeadLayout::end_to_end(heads, key_heads, size, size);
        if design.qkv_by_head {
            [layout.queries, layout.keys, layout.values] =
                [0, 1, 2].map(|part| starts(part * size, heads, 3 * size));
        }
        if let Some([queries, keys]) = &design.head_norms {
            let norm = |name| -> Result<Norm> {
                let mut norm = self.norm(scope, name, NormKind::Rms, size, &design.epsilon)?;
                if swaps {
                    let quarters = norm.scale.reshape(vec![1, 2, 2, size / 4])?;
                    norm.scale = quarters.permute(&SWAP_QUARTERS)?.reshape(vec![size])?;
                }
                Ok(norm)
            };
            layout.norms = Some([norm(queries)?, norm(keys)?]);
        }
        let output = self.linear(scope, &design.output, Some(width), heads * size)?;
        let mut attention = GroupedAttention::plain(qkv, layout, output);
        if design.normalised_values {
            attention.values =
                Values::Normalised(Norm::weightless(size, self.number(&design.epsilon)? as f32)?);
        }
        if design.unscaled_scores {
            attention.scale = 1.0;
        }
        Ok(attention)
    }
}
