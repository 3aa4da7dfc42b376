//! What the programs that load a quantized model do with its modules, as its mapping states it.

use crate::checkpoint::{leaf_of, module_of, parents_of};
use crate::config::Config;
use crate::error::{Result, bail};
use crate::mapping::{Family, Library};

/// The lists of `mappings/loaders.zoo`, each after the family's own list of that name.
#[derive(Clone, Debug)]
pub struct Loaders {
    fused: Vec<Vec<String>>,
    kv: Vec<String>,
    experts: Vec<String>,
    /// As stored, and as loaded.
    prefixes: Vec<[String; 2]>,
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
            kv: list("loaders.kv_modules")?,
            experts: list("loaders.expert_modules")?,
            prefixes: list("loaders.loaded_prefixes")?.iter().map(pair).collect::<Result<_>>()?,
            skipped: list("loaders.skipped_modules")?,
            mxfp4_skipped: list("loaders.mxfp4_skipped_modules")?,
            mxfp4_owners: usual.texts("loaders.mxfp4_owners", config)?,
        })
    }

    /// The module that engines fuse a weight into: for `attn.k_proj.weight`, `attn` and its three parts.
    pub fn fused_module<'a>(&'a self, name: &'a str) -> Option<FusedModule<'a>> {
        let module = name.strip_suffix(".weight")?;
        let leaf = leaf_of(module);
        let parts = self.fused.iter().find(|parts| parts.iter().any(|part| part == leaf))?;
        (parts.len() > 1).then_some(FusedModule { parent: module_of(module), parts })
    }

    /// Whether a weight gives keys or values.
    pub fn is_kv(&self, name: &str) -> bool {
        self.kv.iter().any(|module| module == leaf_of(module_of(name)))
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

impl FusedModule<'_> {
    /// The weights whose rows follow those of the weight `name`.
    pub fn weights_after(&self, name: &str) -> impl Iterator<Item = String> {
        let later = self.parts.iter().skip_while(move |part| *part != leaf_of(module_of(name))).skip(1);
        later.map(|part| format!("{}.{part}.weight", self.parent))
    }
}
