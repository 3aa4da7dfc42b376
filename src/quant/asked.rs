//! What a `quantization_config` asks for, where no quantized tensors show it.

use serde_json::Value;

use super::codec::{MX_GROUP, NV_GROUP};
use super::declared::Declared;
use super::skip::{LINEAR, Targets};
use super::{Codec, Container, Exponent, Fp8, Int4, Loaders, Method, Scheme, SkipList, Strategy};
use crate::checkpoint::module_of;
use crate::error::{Result, bail, ensure};
use crate::settings::shown;
use crate::tensor::DType;

const WAY_OUT: &str = "zoo writes fp8, mxfp8, mxfp4 and compressed-tensors, as `zoo quantize` declares them";

pub struct Asked {
    pub scheme: Scheme,
    skipped: SkipList,
    targets: Targets,
}

impl Asked {
    pub fn of(block: &Value) -> Result<Self> {
        let declared = Declared::read(block)?;
        let block_of = |declared: &Declared| declared.blocks.first().copied().map(Strategy::Block);
        let codec = match (declared.container, block["quant_method"].as_str()) {
            (Container::Fp8, Some("fp8")) => Codec::Fp8(Fp8 {
                strategy: block_of(&declared).unwrap_or(Strategy::Tensor),
                power_of_two: declared.power_of_two,
                scale_dtype: DType::F32,
            }),
            (Container::Fp8, Some("mxfp8")) => Codec::Fp8(Fp8 {
                strategy: Strategy::Block([1, MX_GROUP]),
                power_of_two: true,
                scale_dtype: DType::U8,
            }),
            (Container::Blocks, _) => Codec::Mxfp4 { exponent: Exponent::Covering },
            (Container::CompressedTensors, _) => of_groups(block, &declared)?,
            _ => bail!("zoo does not write the quant_method {}", shown(&block["quant_method"]); "{WAY_OUT}"),
        };
        ensure!(block["fmt"].is_null() || block["fmt"] == "e4m3", "zoo writes FP8 only as e4m3");
        let scheme = Scheme::new(codec, declared.container);
        Ok(Self { scheme, skipped: SkipList::of(block)?, targets: Targets::of(block)? })
    }

    /// Whether a linear layer's weight is quantized. slime's lists name tensors, and others modules.
    pub fn quantizes(&self, name: &str, loaders: &Loaders) -> bool {
        let mut names = [name, module_of(name)].into_iter().chain(loaders.experts_of(name));
        !names.any(|name| self.skipped.skips(name)) && self.targets.include(module_of(name), LINEAR)
    }
}

fn of_groups(block: &Value, declared: &Declared) -> Result<Codec> {
    let groups = block["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let all: Vec<&Value> =
        groups.map(|group| &group["weights"]).filter(|weights| weights.is_object()).collect();
    let Some(&weights) = all.first().filter(|first| all.iter().all(|other| other == *first)) else {
        bail!("its groups do not ask for one scheme of weights"; "{WAY_OUT}");
    };
    ensure!(
        block["format"] != "dense" && ![&Value::from("group"), &Value::from(true)].contains(&&weights["actorder"]),
        "zoo writes neither uncompressed nor reordered weights"; "{WAY_OUT}"
    );
    let (is_float, bits) = (weights["type"] == "float", weights["num_bits"].as_u64().unwrap_or(8));
    let (group, asymmetric) = (declared.groups.first().copied(), declared.asymmetric);
    let fp8 = |strategy| Codec::Fp8(Fp8 { strategy, power_of_two: false, scale_dtype: DType::F32 });
    Ok(match (is_float, bits, group, declared.blocks.first()) {
        (false, 4, ..) if group.is_some() || declared.by_channel => {
            let usual = if asymmetric { Method::Minmax } else { Method::Rtn };
            Codec::Int4(Int4 { group, method: declared.method.unwrap_or(usual), asymmetric })
        }
        _ if asymmetric => bail!("zoo writes zero points only for INT4"; "{WAY_OUT}"),
        (false, 8, None, None) if declared.by_channel => Codec::Int8,
        (true, 8, Some(MX_GROUP), _) => Codec::Mxfp8,
        (true, 8, None, Some(&block)) => fp8(Strategy::Block(block)),
        (true, 8, None, None) => fp8(if declared.by_channel { Strategy::Channel } else { Strategy::Tensor }),
        (true, 4, Some(MX_GROUP), _) => Codec::Mxfp4 { exponent: Exponent::Nearest },
        (true, 4, Some(NV_GROUP), _) => Codec::nvfp4(declared.method.unwrap_or(Method::Minmax)),
        _ => bail!("zoo does not write weights as {weights}"; "{WAY_OUT}"),
    })
}
