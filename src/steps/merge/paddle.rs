//! The folder that PaddleFormers' `LoRAModel.save_pretrained` writes.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::checkpoint::Tensors;
use crate::config::parse_json;
use crate::error::{AddContext, Result, bail, ensure};
use crate::format::files::check_inside;
use crate::format::hf::Folder;
use crate::format::safetensors;
use crate::lora::{Adapter, paddle};
use crate::mapping::{Framework, Setting};
use crate::open::{Mapped, Model};

pub const CONFIG: &str = "lora_config.json";
const INDEX: &str = "peft_model.safetensors.index.json";
const SINGLE_FILE: &str = "peft_model.safetensors";

pub fn read(folder: &Folder, base: &Model) -> Result<Adapter> {
    let Value::Object(config) = parse_json(&folder.read(CONFIG)?).context(CONFIG)? else {
        bail!("{CONFIG}: expected a JSON object");
    };
    let tensors = read_tensors(folder)?;
    let Mapped { family, setting, .. } = base.mapped()?;
    ensure!(
        family.frameworks().contains(&Framework::Paddle),
        "it is PaddleFormers' adapter, and zoo does not know how Paddle lays out {}", family.name();
        "merge it with PaddleFormers"
    );
    let settings = family.variants_of(Setting { framework: Framework::Paddle, ..setting.clone() })?;
    let layouts = settings.iter().map(|setting| family.expand(&base.checkpoint.config, setting));
    let layouts = layouts.collect::<Result<Vec<_>>>()?;
    // `max_by_key` takes the last of equals, so reverse the list to let the usual layout win a tie.
    let best = layouts.iter().rev().max_by_key(|layout| paddle::fit(&tensors, layout));
    paddle::to_peft(&folder.to_string(), &config, tensors, best.context("the family has no layout")?)
}

fn read_tensors(folder: &Folder) -> Result<Tensors> {
    ensure!(
        folder.has(INDEX) || folder.has(SINGLE_FILE),
        "it is PaddleFormers' adapter without {INDEX}, and zoo does not read the older .pdparams form";
        "save it with save_checkpoint_format=\"flex_checkpoint\""
    );
    if !folder.has(INDEX) {
        return safetensors::read(folder.open(SINGLE_FILE)?);
    }
    let index = parse_json(&folder.read(INDEX)?).context(INDEX)?;
    let listed = index["weight_map"].as_object().with_context(|| format!("{INDEX} has no weight_map"))?;
    let mut tensors = Tensors::new();
    for file in listed.values().filter_map(Value::as_str).collect::<BTreeSet<_>>() {
        check_inside(file)?;
        tensors.extend(safetensors::read(folder.open(file)?)?);
    }
    match listed.keys().find(|name| !tensors.contains_key(*name)) {
        Some(name) => bail!("{INDEX} lists {name}, which is missing"; "copy the adapter again"),
        None => Ok(tensors),
    }
}
