//! The settings of the run that bear on its optimizer's state, from its `args` or its `run_config.yaml`.

use std::path::Path;

use serde_json::Value;

use crate::checkpoint::MAX_RANKS;
use crate::config::Object;
use crate::error::{AddContext, Result, bail};
use crate::format::hf::Folder;
use crate::format::pickle::Item;
use crate::open::{RUN_CONFIG, parse_run_config};

const QUANTIZED: &str = "its weights were quantized in memory, so they are not the rounded master weights";
const INTERLEAVED: &str =
    "its master weights have gate and up rows in turns, which zoo does not put in order";
const CUT_FURTHER: &str = "its weights were cut further than by TP, which zoo does not follow";

/// With any of these on, a sound master weight does not round to the weight that zoo would pair it with.
const OBSTACLES: [(&str, &str); 8] = [
    ("fp8_param_gather", QUANTIZED),
    ("fp8_param", QUANTIZED),
    ("fp4_param_gather", QUANTIZED),
    ("fp4_param", QUANTIZED),
    ("moe_mlp_glu_interleave_size", INTERLEAVED),
    ("moe_shared_expert_glu_interleave_size", INTERLEAVED),
    ("gtp_weight_remat_size", CUT_FURTHER),
    ("expert_gtp_weight_remat_size", CUT_FURTHER),
];

/// A bare `dist_checkpointing.save` leaves none.
pub struct RunSettings(Object);

impl RunSettings {
    pub fn read(dir: &Path, common: Option<Item>) -> Result<Self> {
        let mut sections =
            Vec::from_iter(common.and_then(|it| it.get("args")).map(Item::to_json).transpose()?);
        let folder = Folder::from(dir);
        if folder.has(RUN_CONFIG) {
            let file: Value = parse_run_config(&folder.read(RUN_CONFIG)?).context(RUN_CONFIG)?;
            let own = [&file["ddp"], &file["optimizer"], &file["model"], &file["model"]["transformer"]];
            sections.extend(own.map(Value::clone));
        }
        let fields = sections.iter().filter_map(Value::as_object).flatten();
        let stated = fields.filter(|(_, value)| !value.is_null());
        Ok(Self(stated.map(|(name, value)| (name.clone(), value.clone())).collect()))
    }

    /// A parallel size, such as that of `tensor_model`.
    pub fn size(&self, kind: &str) -> Option<usize> {
        let size = self.0.get(&format!("{kind}_parallel_size"))?.as_u64()?;
        usize::try_from(size).ok().filter(|size| (1..=MAX_RANKS).contains(size))
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| *value == true || value.as_u64().is_some_and(|size| size > 1))
    }

    /// Fails if the master weights of this run cannot be held against its weights.
    pub fn check_provable(&self) -> Result<()> {
        match OBSTACLES.iter().find(|(name, _)| self.is_on(name)) {
            Some((name, why)) => bail!("the run has {name}: {why}"),
            None => Ok(()),
        }
    }
}
