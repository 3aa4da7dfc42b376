//! What zoo knows of Megatron's arguments. `megatron.yaml` says what they mean, and `arguments.json`
//! lists all that Megatron's parser has.
//!
//! A *flag* is written as on a command line, `--rotary-base`. Its *field* is its name in the `args` that a
//! run saves, `rotary_base`.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

use crate::config::{Object, as_integer};
use crate::mapping::{Flags, Framework, LayerKeys};
use crate::settings::{Catalog, Entry};

pub const SPEC: &str = "--spec";
pub const MOE_LAYERS: &str = "--moe-layer-freq";
pub const LINEAR_LAYERS: &str = "--linear-attention-freq";
pub const WINDOW_LAYERS: &str = "--window-attn-skip-freq";
pub const NO_ROPE_LAYERS: &str = "--no-rope-freq";
pub const HYBRID_PATTERN: &str = "--hybrid-layer-pattern";
/// A trainer's own stack of layers, which has a key for each.
pub const BESIDE_MAMBA: &str = "--zoo-mamba-beside-attention";
/// Bounds the lists that have an item for each layer.
pub const MAX_LAYERS: usize = 1 << 16;

/// The models in which a flag has an effect.
#[derive(Clone, Copy, Deserialize, PartialEq)]
pub enum When {
    #[serde(rename = "")]
    Always,
    /// It does not concern the weights or what is computed from them, or is checked apart.
    Never,
    DenseLayers,
    PlainAttention,
    LatentAttention,
    Windows,
    /// A run that places image tokens.
    Mrope,
    /// A run with `--use-rope-scaling`.
    ScaledRope,
    Yarn,
    LatentYarn,
    /// YaRN in either kind of attention, with a factor above 1.
    Stretched,
    Mamba,
    Mup,
    Experts,
    SoftmaxRouter,
    SharedExpert,
    DeltaNet,
    /// Hyper-connections.
    Streams,
    /// An indexer that chooses pools of keys.
    KeyPools,
    Indexer,
    /// Megatron-Core's compressed attention.
    Compressed,
    /// That of a spec.
    CompressedBySpec,
}

/// What `tools/megatron_arguments.py` derives from Megatron's parser.
#[derive(Deserialize)]
pub(super) struct Derived {
    pub defaults: Object,
    harmless: Vec<String>,
    /// Of the flags that are not spelled like their field, such as `--no-bias-gelu-fusion`.
    fields_of_flags: HashMap<String, String>,
}

pub(super) static DERIVED: LazyLock<Derived> = LazyLock::new(|| {
    serde_json::from_str(include_str!("arguments.json")).expect("a valid list of arguments")
});

pub static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
    let mut catalog = Catalog::built_in(include_str!("megatron.yaml"));
    catalog.defaults.extend(DERIVED.defaults.clone());
    catalog.harmless.names.extend(DERIVED.harmless.iter().cloned());
    catalog
});

/// The flags that zoo understands, in the order in which it prints them.
pub static KNOWN: LazyLock<Vec<Known>> = LazyLock::new(|| {
    let known = |(field, entry): (&'static String, &'static Entry)| Known {
        flag: flag(field),
        field,
        when: serde_json::from_value(entry.when.as_str().into()).expect("a name of `When`"),
        entry,
    };
    CATALOG.understood.iter().map(known).collect()
});

pub struct Known {
    pub flag: String,
    pub field: &'static str,
    pub when: When,
    pub entry: &'static Entry,
}

impl Known {
    /// By any spelling of its flag or its field.
    pub fn find(name: &str) -> Option<&'static Self> {
        let (usual, _) = CATALOG.find(&field(name))?;
        KNOWN.get(CATALOG.understood.get_index_of(usual)?)
    }

    pub fn is_switch(&self) -> bool {
        self.entry.default == false
    }

    /// Its fields, in the order in which they count.
    pub fn fields(&self) -> impl Iterator<Item = &'static str> {
        self.entry.also.iter().map(String::as_str).chain([self.field])
    }
}

pub fn field(flag: &str) -> String {
    flag.trim_start_matches('-').replace('-', "_")
}

pub fn flag(field: &str) -> String {
    format!("--{}", field.replace('_', "-"))
}

/// The spelling of a flag under which zoo compares it.
pub fn usual(flag: &str) -> &str {
    Known::find(flag).map_or(flag, |known| &known.flag)
}

pub fn respelled(flags: &Flags) -> Flags {
    flags.iter().map(|(flag, value)| (usual(flag).to_owned(), value.clone())).collect()
}

/// Whether Megatron's parser has this flag, or zoo understands it.
pub fn is_megatrons(flag: &str) -> bool {
    let field = field_set_by(flag);
    Known::find(flag).is_some() || DERIVED.defaults.contains_key(&field) || DERIVED.harmless.contains(&field)
}

/// Whether a flag is known to take no value.
pub fn is_switch(flag: &str) -> bool {
    let by_default = || DERIVED.defaults.get(&field_set_by(flag)).map(Value::is_boolean);
    Known::find(flag).map(Known::is_switch).or_else(by_default).unwrap_or(flag.starts_with("--no-"))
}

/// The field that a flag sets in Megatron's parser.
pub fn field_set_by(flag: &str) -> String {
    DERIVED.fields_of_flags.get(flag).cloned().unwrap_or_else(|| field(flag))
}

/// Whether a mapping's flag states what Megatron, or some trainer's Megatron, has no flag for.
pub fn is_zoos_own(flag: &str) -> bool {
    flag.starts_with("--zoo-")
}

/// Whether a run of slime or miles has a spec that goes by config.json. That of compressed attention has flags.
pub fn spec_reads_config(flags: &Flags) -> bool {
    flags.contains_key(SPEC)
        && flags.get("--experimental-attention-variant").is_none_or(|kind| kind != "dsv4")
}

/// Whether slime's specs take this from config.json, for modules of their own.
pub fn is_read_by_slime_spec(flag: &str) -> bool {
    flag == "--experimental-attention-variant"
        || Known::find(flag).is_some_and(|known| matches!(known.when, When::DeltaNet | When::Indexer))
}

/// A spec is known by its function, since forks of slime keep it in modules of other names.
pub fn spec_function(flags: &Flags) -> Option<&Value> {
    flags.get(SPEC)?.as_array()?.last()
}

/// The trainer whose package holds a spec's module: `miles_plugins.models.…` is miles's.
pub fn spec_owner(spec: Option<&Value>) -> Option<Framework> {
    let module = spec?.get(0)?.as_str()?;
    [Framework::Slime, Framework::Miles].into_iter().find(|trainer| module.starts_with(trainer.name()))
}

pub fn layers(flags: &Flags) -> usize {
    let count = flags.get("--num-layers").and_then(as_integer);
    count.and_then(|count| usize::try_from(count).ok()).unwrap_or(0).min(MAX_LAYERS)
}

/// The keys that Megatron asks for under these flags. Any list counts, even one of like layers.
pub fn layer_keys(flags: &Flags) -> LayerKeys {
    let is_mixed = |value: &Value| value.is_array() || as_integer(value).is_some_and(|period| period > 1);
    let per_layer = [MOE_LAYERS, LINEAR_LAYERS].iter().any(|flag| flags.get(*flag).is_some_and(is_mixed));
    let has_own_stack = flags.contains_key(HYBRID_PATTERN) || flags.contains_key(BESIDE_MAMBA);
    if per_layer || has_own_stack { LayerKeys::PerLayer } else { LayerKeys::Stacked }
}

/// Makes flags ask for these keys, if there is a choice, without changing the model that they describe.
pub fn ask_for(keys: Option<LayerKeys>, flags: &mut Flags) {
    let frequency = flags.get(MOE_LAYERS);
    match keys {
        Some(LayerKeys::PerLayer) if layer_keys(flags) == LayerKeys::Stacked => {
            let kind = u8::from(frequency.is_some());
            flags.insert(MOE_LAYERS.into(), vec![kind; layers(flags)].into());
        }
        Some(LayerKeys::Stacked) if frequency.is_some_and(Value::is_array) => {
            flags.insert(MOE_LAYERS.into(), 1.into());
        }
        _ => {}
    }
}

/// Whether these are a `HybridModel`'s flags whose layers are attention and an MLP in turns.
pub fn has_paired_layers(flags: &Flags) -> bool {
    let Some(pattern) = flags.get(HYBRID_PATTERN).and_then(Value::as_str) else { return false };
    let letters = pattern.split('/').next().unwrap_or_default().replace('|', "");
    letters
        .as_bytes()
        .chunks(2)
        .all(|pair| matches!(pair, [b'*' | b'G' | b'K' | b'+' | b'D' | b'W' | b'C' | b'H', b'-' | b'E']))
}
