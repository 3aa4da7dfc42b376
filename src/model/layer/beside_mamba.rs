//! Layers in which Mamba-2 and attention read one input, with constant factors all over, as muP has them.

use serde_json::Value;

use super::{Block, Layer, Sublayer};
use crate::config::Settings;
use crate::device::Norm;
use crate::error::Result;
use crate::mapping::Head;
use crate::model::blocks::branches::Branch;
use crate::model::blocks::{GroupedAttention, Mamba, Mlp, spans};
use crate::model::multipliers::Multipliers;

/// The blocks of such a layer, with no factors yet.
pub(in crate::model) struct Parts {
    pub first_norm: Norm,
    pub mamba: Mamba,
    pub attention: GroupedAttention,
    pub second_norm: Norm,
    pub mlp: Mlp,
}

/// config.json and the trainer's settings have the same names for the factors. A mapping puts `zoo_` first.
pub(in crate::model) struct Factors<'a>(pub &'a Settings<'a>);

impl Factors<'_> {
    fn one(&self, name: &str) -> Result<f32> {
        Ok(self.0.number(&format!("zoo_{name}_multiplier|{name}_multiplier"))?.unwrap_or(1.0) as f32)
    }

    fn list<const N: usize>(&self, name: &str) -> Result<[f32; N]> {
        let numbers = |list: &Value| {
            let each = list.as_array()?.iter().map(|factor| Some(factor.as_f64()? as f32));
            each.collect::<Option<Vec<_>>>()?.try_into().ok()
        };
        let key = format!("zoo_{name}_multipliers|{name}_multipliers");
        Ok(self.0.read(&key, &format!("a list of {N} numbers"), numbers)?.unwrap_or([1.0; N]))
    }

    pub fn layer(&self, parts: Parts) -> Result<Layer> {
        let Parts { first_norm, mut mamba, mut attention, second_norm, mut mlp } = parts;
        let widths = mamba.space.sizes.parts().map(|(_, width)| width);
        let by_part = widths.into_iter().zip(self.list::<5>("ssm")?);
        mamba.input.multiply(by_part.flat_map(|(width, factor)| vec![factor; width]).collect());

        let (key, mut factors) = (self.one("key")?, vec![1.0; attention.qkv.outputs()]);
        for column in spans(&attention.layout.keys, attention.layout.key_size) {
            factors[column as usize] = key;
        }
        attention.qkv.multiply(factors);

        let ([gate, down], width) = (self.list("mlp")?, mlp.down.inputs());
        mlp.up
            .multiply((0..mlp.up.outputs()).map(|column| if column < width { gate } else { 1.0 }).collect());

        let branch = |name: &str, block| -> Result<Branch> {
            let input_scale = self.one(&format!("{name}_in"))?;
            let output_scale = self.one(&format!("{name}_out"))?;
            Ok(Branch { input_scale, output_scale, ..Branch::new(block) })
        };
        let mixers =
            vec![branch("ssm", Block::Mamba(mamba))?, branch("attention", Block::Grouped(attention))?];
        let mlp = vec![Branch { output_scale: down, ..Branch::new(Block::Mlp(mlp)) }];
        let sublayer = |norm, branches| Sublayer {
            connection: None,
            before: Some(norm),
            block: Block::Parallel(branches),
            after: None,
        };
        Ok(Layer::new(vec![sublayer(first_norm, mixers), sublayer(second_norm, mlp)]))
    }

    /// Those of the embedding and of the logits.
    pub fn of_ends(&self, head: Head) -> Result<Multipliers> {
        let logits = if head == Head::Vocabulary { self.one("lm_head")? } else { 1.0 };
        Ok(Multipliers {
            embedding: self.one("embedding")?.into(),
            logits: logits.into(),
            ..Multipliers::NONE
        })
    }
}
