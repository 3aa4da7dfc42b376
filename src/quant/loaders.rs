//! What the programs that load a quantized model do with its modules, as its mapping states it.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use crate::checkpoint::{leaf_of, module_of, parents_of};
use crate::config::Config;
use crate::error::{Result, bail};
use crate::mapping::{Family, Library};

/// A program that loads quantized models.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Vllm,
    Sglang,
    Transformers,
}

impl Engine {
    pub const ALL: [Self; 3] = [Self::Vllm, Self::Sglang, Self::Transformers];

    pub fn parse(name: &str) -> Result<Self> {
        match Self::ALL.into_iter().find(|engine| engine.to_string().to_lowercase() == name) {
            Some(engine) => Ok(engine),
            None => bail!("{name:?} is no engine"; "use vllm, sglang or transformers"),
        }
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Vllm => "vLLM",
            Self::Sglang => "SGLang",
            Self::Transformers => "transformers",
        })
    }
}

/// Whole parts of a module's name, and what an engine has in their place. Both have a dot at each end.
#[derive(Clone, Debug)]
struct Rename {
    engine: Engine,
    stored: String,
    served: String,
}

impl Rename {
    fn parse(entry: &str) -> Result<Self> {
        let (engine, stored, served) = match entry.split_whitespace().collect::<Vec<_>>()[..] {
            [engine, stored] => (engine, stored, ".".to_owned()),
            [engine, stored, served] => (engine, stored, format!(".{served}.")),
            _ => bail!("the mapping's engine_names has {entry:?}, which is not an engine and two names"),
        };
        Ok(Self { engine: Engine::parse(engine)?, stored: format!(".{stored}."), served })
    }
}

/// The lists of `mappings/blocks/loaders.zoo`, each after the family's own list of that name.
#[derive(Clone, Debug)]
pub struct Loaders {
    fused: Vec<Vec<String>>,
    sent_together: Vec<Vec<String>>,
    kv: Vec<String>,
    experts: Vec<String>,
    /// As stored, and as loaded.
    prefixes: Vec<[String; 2]>,
    renames: Vec<Rename>,
    pub(super) expert_probes: Vec<String>,
    scalar_scales: Vec<String>,
    /// What the scales of FP8 blocks are called beside their weight, if not `weight_scale_inv`.
    block_scale: Option<String>,
    pub expert_dtype_key: Option<String>,
    unlisted: Vec<String>,
    pub skipped: Vec<String>,
    pub mxfp4_skipped: Vec<String>,
    pub mxfp4_owners: Vec<String>,
}

impl Loaders {
    pub fn new(family: Option<&Family>, config: &Config) -> Result<Self> {
        let usual = Library::default().load("loaders")?;
        let list = |name: &str| -> Result<Vec<String>> {
            let own = family.map(|family| family.texts(name, config)).transpose()?.unwrap_or_default();
            Ok([own, usual.texts(name, config)?].concat())
        };
        let words = |entry: &String| -> Vec<String> { entry.split_whitespace().map(String::from).collect() };
        let pair = |entry: &String| match words(entry).try_into() {
            Ok(pair) => Ok(pair),
            Err(_) => bail!("the mapping's loaded_prefixes has {entry:?}, which is not two prefixes"),
        };
        Ok(Self {
            fused: list("loaders.fused_modules")?.iter().map(words).collect(),
            sent_together: list("loaders.sent_together")?.iter().map(words).collect(),
            kv: list("loaders.kv_modules")?,
            experts: list("loaders.expert_modules")?,
            prefixes: list("loaders.loaded_prefixes")?.iter().map(pair).collect::<Result<_>>()?,
            renames: list("loaders.engine_names")?
                .iter()
                .map(|it| Rename::parse(it))
                .collect::<Result<_>>()?,
            expert_probes: list("loaders.expert_probes")?,
            scalar_scales: list("loaders.scalar_scales")?,
            block_scale: list("loaders.block_scale")?.into_iter().next(),
            expert_dtype_key: list("loaders.expert_dtype_key")?.into_iter().next(),
            unlisted: list("loaders.unlisted_modules")?,
            skipped: list("loaders.skipped_modules")?,
            mxfp4_skipped: list("loaders.mxfp4_skipped_modules")?,
            mxfp4_owners: usual.texts("loaders.mxfp4_owners", config)?,
        })
    }

    /// The module that engines fuse a weight into: for `attn.k_proj.weight`, `attn` and its three parts.
    pub fn fused_module<'a>(&'a self, name: &'a str) -> Option<FusedModule<'a>> {
        FusedModule::among(&self.fused, name)
    }

    /// The same for the modules that an engine must get in one update.
    pub fn sent_with<'a>(&'a self, name: &'a str) -> Option<FusedModule<'a>> {
        FusedModule::among(&self.sent_together, name)
    }

    /// Whether a weight gives keys or values.
    pub fn is_kv(&self, name: &str) -> bool {
        self.kv.iter().any(|module| module == leaf_of(module_of(name)))
    }

    /// Whether a scale of a whole weight is stored with the shape `[]`, and not `[1]`.
    pub fn has_scalar_scales(&self, name: &str) -> bool {
        self.scalar_scales.iter().any(|module| module == leaf_of(module_of(name)))
    }

    /// Whether a weight may be plain though no skip list says so.
    pub fn may_be_unlisted(&self, name: &str) -> bool {
        self.unlisted.iter().any(|module| module == leaf_of(module_of(name)))
    }

    /// The name under which loaders want a part of a quantized weight.
    pub fn part_name(&self, usual: String) -> String {
        match usual.strip_suffix(".weight_scale_inv").zip(self.block_scale.as_ref()) {
            Some((module, leaf)) => format!("{module}.{leaf}"),
            None => usual,
        }
    }

    /// The name that an engine looks for in a skip list.
    pub(super) fn engine_name(&self, engine: Engine, module: &str) -> String {
        let renames = self.renames.iter().filter(|rename| rename.engine == engine);
        let name = renames.fold(format!(".{module}."), |name, it| name.replacen(&it.stored, &it.served, 1));
        name.trim_matches('.').to_owned()
    }

    /// Some modules under their own names and under those of each engine.
    pub(super) fn all_names(&self, modules: BTreeSet<&str>) -> BTreeSet<String> {
        let served = modules.iter().flat_map(|module| Engine::ALL.map(|it| self.engine_name(it, module)));
        served.chain(modules.iter().map(|&module| module.to_owned())).collect()
    }

    /// The module of experts that a tensor lies in: `mlp.experts` for `mlp.experts.3.up_proj.weight`.
    pub fn experts_of<'a>(&self, name: &'a str) -> Option<&'a str> {
        parents_of(name).skip(1).find(|parent| self.experts.iter().any(|module| module == leaf_of(parent)))
    }

    /// What transformers calls a module that is stored under an older name.
    pub fn loaded_names(&self, module: &str) -> impl Iterator<Item = String> {
        let renamed =
            move |[stored, loaded]: &[String; 2]| Some(format!("{loaded}{}", module.strip_prefix(stored)?));
        self.prefixes.iter().filter_map(renamed)
    }
}

/// Modules that engines join into one matrix.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FusedModule<'a> {
    parent: &'a str,
    parts: &'a [String],
}

impl<'a> FusedModule<'a> {
    fn among(lists: &'a [Vec<String>], name: &'a str) -> Option<Self> {
        let module = name.strip_suffix(".weight")?;
        let leaf = leaf_of(module);
        let parts = lists.iter().find(|parts| parts.iter().any(|part| part == leaf))?;
        (parts.len() > 1).then_some(Self { parent: module_of(module), parts })
    }

    /// The weights whose rows follow those of the weight `name`.
    pub fn weights_after(&self, name: &str) -> impl Iterator<Item = String> {
        let later = self.parts.iter().skip_while(move |part| *part != leaf_of(module_of(name))).skip(1);
        later.map(|part| format!("{}.{part}.weight", self.parent))
    }
}
