//! `run_config.yaml`, in which Megatron-Bridge keeps what its adapters' tensors do not say.

use std::num::NonZeroU16;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

use crate::checkpoint::leaf_of;
use crate::config::{Object, as_integer};
use crate::error::{AddContext, Result, bail, ensure};
use crate::format::hf::Folder;
use crate::lora::bridge::Run;
use crate::open::{RUN_CONFIG, parse_run_config};
use crate::settings::Catalog;

/// The classes whose adapters only add to a weight.
const PLAIN_KINDS: [&str; 4] = ["LoRA", "VLMLoRA", "CanonicalLoRA", "DoRA"];

static PEFT: LazyLock<Catalog> = LazyLock::new(|| Catalog::built_in(include_str!("bridge_peft.yaml")));

#[derive(Deserialize)]
struct RunConfig {
    peft: Option<Object>,
    model: Option<Sizes>,
}

#[derive(Default, Deserialize)]
struct Sizes {
    tensor_model_parallel_size: Option<NonZeroU16>,
    expert_tensor_parallel_size: Option<NonZeroU16>,
    /// From Bridge 0.8 on, a model with a builder has its sizes in here.
    transformer: Option<Box<Sizes>>,
}

pub fn read(folder: &Folder) -> Result<Run> {
    let read = || {
        ensure!(folder.has(RUN_CONFIG), "it is missing, and only it has the adapter's alpha");
        parse(&folder.read(RUN_CONFIG)?)
    };
    read().context(RUN_CONFIG).map_err(|error| {
        error.hint(format!(
            "write the run's values to {folder}/{RUN_CONFIG}, as the lines `peft: {{alpha: 32}}` and \
             `model: {{tensor_model_parallel_size: 1}}`"
        ))
    })
}

fn parse(text: &[u8]) -> Result<Run> {
    let RunConfig { peft, model } = parse_run_config(text)?;
    let (peft, mut sizes) = (peft.unwrap_or_default(), model.unwrap_or_default());
    let inner = sizes.transformer.take().unwrap_or_default();
    let class = peft.get("_target_").and_then(Value::as_str).map(leaf_of).map(String::from);
    if let Some(class) = &class {
        ensure!(PLAIN_KINDS.contains(&class.as_str()), "{class:?} is not a plain merge"; "merge it with Megatron-Bridge");
    }
    let warning = PEFT.review("its peft section", &peft)?;
    let Some(alpha) = peft.get("alpha").and_then(Value::as_f64) else {
        bail!("it has no number at peft.alpha")
    };
    ensure!(alpha != 0.0, "peft.alpha is 0, so the adapter would change nothing");
    let targets = peft.get("target_modules").and_then(Value::as_array).into_iter().flatten();
    let mut targets: Vec<String> = targets.filter_map(Value::as_str).map(leaf_of).map(String::from).collect();
    if targets.iter().any(|target| target.contains('*')) {
        targets.clear();
    }
    let tp = sizes.tensor_model_parallel_size.or(inner.tensor_model_parallel_size).unwrap_or(NonZeroU16::MIN);
    let expert_tp = sizes.expert_tensor_parallel_size.or(inner.expert_tensor_parallel_size).unwrap_or(tp);
    Ok(Run {
        alpha,
        tp: tp.get().into(),
        expert_tp: expert_tp.get().into(),
        rank: peft.get("dim").and_then(as_integer).map(|dim| dim as usize),
        shrinks_experts: peft.get("normalize_moe_lora") == Some(&Value::Bool(true)),
        class,
        targets,
        warnings: Vec::from_iter(warning.map(|warning| format!("{RUN_CONFIG}: {warning}"))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_style_of_the_file_says_the_same() {
        // As PyYAML dumps it: with anchors, tags and infinities among the values that are passed over.
        let block = "model:\n  alpha: 1\n  bound: .inf\n  dtype: &id001\n    _target_: torch.bfloat16\n  \
                     expert_tensor_parallel_size: null\n  tensor_model_parallel_size: 2\n\
                     peft:\n  _target_: a.LoRA\n  alpha: 16 # x\n  dtype: *id001\n  more:\n    alpha: 2\n  \
                     names: !!set\n    a: null\n  shape: !!python/tuple\n  - 1\n";
        let flow = "model: {tensor_model_parallel_size: 2}\npeft: {alpha: 16}";
        let with_builder = "model: {transformer: {tensor_model_parallel_size: 2}}\npeft: {alpha: 16}";
        for text in [block, flow, with_builder] {
            let Run { alpha, tp, expert_tp, .. } = parse(text.as_bytes()).unwrap();
            assert_eq!((alpha, tp, expert_tp), (16.0, 2, 2));
        }
    }

    #[test]
    fn a_size_that_cannot_be_read_is_not_taken_for_one() {
        for size in ["0", "two", "${tp}"] {
            let text = format!("peft:\n  alpha: 16\nmodel:\n  tensor_model_parallel_size: {size}\n");
            assert!(parse(text.as_bytes()).is_err(), "{size}");
        }
    }
}
