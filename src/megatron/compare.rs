//! Compares two sets of flags by the models that Megatron would build from them.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

use super::table::{
    self, CATALOG, HYBRID_PATTERN, KNOWN, Known, LINEAR_LAYERS, MOE_LAYERS, NO_ROPE_LAYERS, SPEC,
    WINDOW_LAYERS, When,
};
use super::words;
use crate::config::as_integer;
use crate::mapping::Flags;
use crate::settings::{Stated, is_default, same};

/// A flag with which a run would build another model than the config's.
#[derive(Clone, Debug, Serialize)]
pub struct Disagreement {
    pub flag: String,
    pub meaning: &'static str,
    /// What the run would have.
    pub given: Value,
    /// Whether that is Megatron's default, the flag being absent.
    pub absent: bool,
    pub expected: Value,
}

impl Disagreement {
    pub fn new(flag: &str, given: &Flags, expected: Value) -> Self {
        Self {
            flag: flag.to_owned(),
            meaning: Known::find(flag).map_or("a flag of the mapping", |known| &known.entry.meaning),
            given: given.get(flag).cloned().unwrap_or_default(),
            absent: !given.contains_key(flag),
            expected,
        }
    }
}

impl fmt::Display for Disagreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { flag, meaning, given, absent, expected } = self;
        let [given, expected] = [given, expected].map(|value| words::values(flag, value).join(" "));
        let given = match (absent, given.is_empty()) {
            (true, true) => "absent".to_owned(),
            (true, false) => format!("absent, which means {given}"),
            (false, true) => "given".to_owned(),
            (false, false) => given,
        };
        let expected = match self.expected {
            Value::Bool(true) => "calls for it".to_owned(),
            _ if expected.is_empty() => "calls for none".to_owned(),
            _ => format!("calls for {expected}"),
        };
        write!(f, "{flag} ({meaning}) is {given}, but config.json {expected}")
    }
}

/// Flags with Megatron's defaults behind them, and one spelling for each thing that they can mean.
struct Resolved(Flags);

impl Resolved {
    fn new(flags: &Flags) -> Self {
        let mut all: Flags =
            KNOWN.iter().map(|known| (known.flag.clone(), known.entry.default.clone())).collect();
        all.extend(flags.clone());
        let mut this = Self(all);
        this.resolve_hybrid_pattern();
        this.resolve_sizes(flags);
        this.resolve_positions(flags);
        this.resolve_compressed_attention();
        this.resolve_routing();
        this.list_layers();
        // transformers fixes this epsilon at 1e-6 and vLLM takes the model's, so either is right.
        const LATENT_EPSILON: &str = "--attention-latent-norm-epsilon";
        if [&1e-6.into(), this.get("--norm-epsilon")]
            .iter()
            .any(|usual| same(this.get(LATENT_EPSILON), usual))
        {
            this.set(LATENT_EPSILON, Value::Null);
        }
        // -1 stands for no limit.
        if this.get("--window-size").as_str().is_some_and(|sides| sides.starts_with("-1,")) {
            this.set("--window-size", Value::Null);
        }
        if this.get("--experimental-attention-variant") == "gdn" {
            this.set("--experimental-attention-variant", "gated_delta_net");
        }
        this
    }

    fn get(&self, flag: &str) -> &Value {
        self.0.get(flag).unwrap_or(&Value::Null)
    }

    fn has(&self, flag: &str) -> bool {
        !matches!(self.get(flag), Value::Null | Value::Bool(false))
    }

    fn set(&mut self, flag: &str, value: impl Into<Value>) {
        self.0.insert(flag.to_owned(), value.into());
    }

    fn set_if_absent(&mut self, flag: &str, value: impl Into<Value>) {
        if !self.has(flag) {
            self.set(flag, value);
        }
    }

    /// A `HybridModel` goes by its pattern, whatever other flags say. Stages (`|`) and MTP (`/`) do not count.
    fn resolve_hybrid_pattern(&mut self) {
        let Some(pattern) = self.get(HYBRID_PATTERN).as_str() else { return };
        let letters = pattern.split('/').next().unwrap_or_default().replace('|', "");
        self.set("--num-layers", letters.len());
        for (flag, wanted) in [(MOE_LAYERS, 'E'), (LINEAR_LAYERS, 'G')] {
            self.set(flag, letters.chars().map(|letter| u8::from(letter == wanted)).collect::<Value>());
        }
        if letters.contains('G') {
            self.set("--experimental-attention-variant", "gated_delta_net");
        }
        if letters.contains('D') {
            self.set("--experimental-attention-variant", "dsa");
            self.set("--multi-latent-attention", true);
        }
        // A repeated MTP layer is stored once, and the tensors say how many there are.
        self.set("--mtp-use-repeated-layer", false);
        self.set(HYBRID_PATTERN, letters);
    }

    fn resolve_sizes(&mut self, given: &Flags) {
        let (hidden, heads) =
            (as_integer(self.get("--hidden-size")), self.get("--num-attention-heads").clone());
        let head_size = hidden.zip(as_integer(&heads)).and_then(|(hidden, heads)| hidden.checked_div(heads));
        self.set_if_absent("--kv-channels", head_size);
        let mamba = hidden.zip(as_integer(self.get("--mamba-head-dim")));
        let mamba_heads = mamba.and_then(|(hidden, size)| hidden.checked_mul(2)?.checked_div(size));
        self.set_if_absent("--mamba-num-heads", mamba_heads);
        self.set_if_absent("--mup-base-hidden-size", hidden);
        self.set_if_absent("--mup-base-head-dim", 1);
        // The usual scale of attention is by the head's size.
        if same(self.get("--zoo-query-pre-attn-scalar"), self.get("--kv-channels")) {
            self.set("--zoo-query-pre-attn-scalar", Value::Null);
        }
        // Four times the hidden size; if gated, two thirds of that, rounded down to a multiple of 64.
        let gated = self.has("--swiglu");
        let width =
            hidden.map(|size| size.saturating_mul(4)).map(|wide| if gated { wide / 96 * 64 } else { wide });
        self.set_if_absent("--ffn-hidden-size", width);
        self.set_if_absent("--moe-ffn-hidden-size", self.get("--ffn-hidden-size").clone());
        self.set_if_absent("--dsa-indexer-k-norm-epsilon", self.get("--norm-epsilon").clone());
        self.set_if_absent("--add-qkv-bias", !self.has("--disable-bias-linear"));
        if !self.has("--group-query-attention") && !given.contains_key("--num-query-groups") {
            self.set("--num-query-groups", heads.clone());
        }
        // With as many KV heads as query heads the switch changes nothing, but latent attention forbids it.
        if !self.has("--multi-latent-attention") {
            self.set_if_absent("--group-query-attention", same(self.get("--num-query-groups"), &heads));
        }
    }

    fn resolve_positions(&mut self, given: &Flags) {
        const KIND: &str = "--position-embedding-type";
        let latent = self.has("--multi-latent-attention");
        // On text M-RoPE is RoPE, and latent attention has a flag of its own for YaRN.
        let is_rope = self.get(KIND) == "mrope" || latent && self.get(KIND) == "yarn";
        if is_rope || given.contains_key("--use-rotary-position-embeddings") {
            self.set(KIND, "rope");
        }
        let runs_yarn = if latent { self.get("--rope-type") != "rope" } else { self.get(KIND) == "yarn" };
        if !runs_yarn && !self.has_compressed_attention() {
            self.set("--rotary-scaling-factor", 1);
        }
    }

    /// Compressed attention has YaRN without a gain, whatever `--rope-type` says, and one size for a head.
    fn resolve_compressed_attention(&mut self) {
        const RATIOS: &str = "--dsv4-compress-ratios";
        if !self.has_compressed_attention() {
            return;
        }
        ["--mscale", "--mscale-all-dim", "--qk-head-dim"].iter().for_each(|flag| self.set(flag, Value::Null));
        if self.get("--experimental-attention-variant") == "dsv4_hybrid" {
            self.set("--kv-lora-rank", Value::Null);
        }
        // Scripts also list the MTP layer's.
        if let Some(ratios) = self.get(RATIOS).as_array() {
            self.set(RATIOS, ratios.iter().take(table::layers(&self.0)).cloned().collect::<Value>());
        }
    }

    fn has_compressed_attention(&self) -> bool {
        matches!(self.get("--experimental-attention-variant").as_str(), Some("dsv4" | "dsv4_hybrid"))
    }

    fn resolve_routing(&mut self) {
        const GROUPS: [&str; 2] = ["--moe-router-num-groups", "--moe-router-group-topk"];
        if !self.has(GROUPS[1]) || same(self.get(GROUPS[0]), self.get(GROUPS[1])) {
            GROUPS.iter().for_each(|flag| self.set(flag, Value::Null));
        }
        // The other kinds only add a loss.
        if self.get("--moe-router-load-balancing-type") != "sinkhorn" {
            self.set("--moe-router-load-balancing-type", "aux_loss");
        }
    }

    /// Turns each period into the list that it stands for.
    fn list_layers(&mut self) {
        let layers = table::layers(&self.0);
        self.set_if_absent(WINDOW_LAYERS, vec![1; layers]);
        for flag in [MOE_LAYERS, LINEAR_LAYERS, WINDOW_LAYERS, NO_ROPE_LAYERS] {
            let Some(period) = self.get(flag).as_u64().filter(|period| *period > 0) else { continue };
            let marked = |layer: u64| match flag {
                MOE_LAYERS => layer.is_multiple_of(period),
                NO_ROPE_LAYERS => (layer + 1).is_multiple_of(period),
                _ => !(layer + 1).is_multiple_of(period),
            };
            self.set(flag, (0..layers as u64).map(|layer| u8::from(marked(layer))).collect::<Value>());
        }
        if self.get(NO_ROPE_LAYERS).as_array().is_some_and(|marks| marks.iter().all(|mark| *mark == 0)) {
            self.set(NO_ROPE_LAYERS, Value::Null);
        }
    }

    /// Whether a flag of this kind has an effect in this model. `run` is the one that it is compared with.
    fn is_affected(&self, when: When, run: &Self) -> bool {
        let (latent, experts) = (self.has("--multi-latent-attention"), self.has("--num-experts"));
        let variant = self.get("--experimental-attention-variant");
        let stretches = |flags: &Self| flags.get("--rotary-scaling-factor").as_f64() != Some(1.0);
        match when {
            When::Always => true,
            When::Never => false,
            When::DenseLayers => {
                let by_list =
                    || self.get(MOE_LAYERS).as_array().is_none_or(|kinds| kinds.contains(&0.into()));
                !experts
                    || self.get(HYBRID_PATTERN).as_str().map_or_else(by_list, |letters| letters.contains('-'))
            }
            When::PlainAttention => !latent,
            When::LatentAttention => latent,
            When::Windows => self.has("--window-size"),
            When::Mrope => self.has("--mrope-section") && run.has("--mrope-section"),
            When::LatentYarn => latent && (stretches(self) || stretches(run)),
            When::ScaledRope => self.has("--use-rope-scaling"),
            When::Yarn => self.get("--position-embedding-type") == "yarn",
            When::Stretched => stretches(self) || stretches(run),
            When::Mamba => {
                self.has(table::BESIDE_MAMBA)
                    || self.get(HYBRID_PATTERN).as_str().is_some_and(|letters| letters.contains('M'))
            }
            When::Mup => self.has("--use-mup"),
            When::Experts => experts,
            When::SoftmaxRouter => experts && self.get("--moe-router-score-function") == "softmax",
            When::SharedExpert => self.has("--moe-shared-expert-intermediate-size"),
            When::DeltaNet => {
                variant == "gated_delta_net"
                    || self.get(HYBRID_PATTERN).as_str().is_some_and(|letters| letters.contains('K'))
            }
            When::Streams => self.has("--enable-mhc-connections"),
            When::KeyPools => self.get("--dsa-indexer-kpool").as_f64() > Some(1.0),
            When::Indexer => variant == "dsa" || self.has_compressed_attention(),
            When::Compressed => variant == "dsv4_hybrid",
            When::CompressedBySpec => variant == "dsv4",
        }
    }
}

/// Where a run with the flags `given` differs from the model that `expected` describes.
pub fn disagreements(given: &Flags, expected: &Flags) -> Vec<Disagreement> {
    let (run, model) = (Resolved::new(given), Resolved::new(expected));
    // These follow from a pattern, so a pattern that differs is named alone.
    let by_pattern = ["--num-layers", MOE_LAYERS, LINEAR_LAYERS, WINDOW_LAYERS];
    let pattern_differs = run.get(HYBRID_PATTERN) != model.get(HYBRID_PATTERN);
    let compare = |(flag, wanted): (&String, &Value)| {
        // A flag that only a mapping knows always counts. Without its flag, the vocabulary is the tokenizer's.
        let counts = Known::find(flag).is_none_or(|known| model.is_affected(known.when, &run))
            && !(pattern_differs && by_pattern.contains(&flag.as_str()))
            && (flag != "--vocab-size" || given.contains_key(flag));
        let disagreement = || Disagreement {
            given: run.get(flag).clone(),
            ..Disagreement::new(flag, given, wanted.clone())
        };
        (counts && !same(run.get(flag), wanted)).then(disagreement)
    };
    model.0.iter().filter_map(compare).collect()
}

/// The flags of a command line that neither zoo nor the mapping knows, and that change a default.
pub fn unknown_flags(given: &Flags, expected: &Flags) -> Vec<Stated> {
    let is_unknown = |(flag, value): &(&String, &Value)| {
        let field = table::field_set_by(flag);
        // A switch that is not spelled like its field turns the default off.
        let is_usual = field == table::field(flag)
            && CATALOG.defaults.get(&field).is_some_and(|default| is_default(value, default));
        !(is_usual || CATALOG.lists(&field) || expected.contains_key(*flag))
    };
    given.iter().filter(is_unknown).map(Stated::from).collect()
}

/// A run's spec, unless it is the mapping's or Megatron's own. Other code may build any model.
pub fn unknown_spec(run: &Flags, expected: &Flags) -> Option<Stated> {
    let (flag, spec) = run.get_key_value(SPEC)?;
    let is_alike = expected.get("--zoo-like-spec") == Some(&spec[0])
        && table::spec_function(expected) == table::spec_function(run);
    (expected.get(SPEC) != Some(spec) && !is_alike && spec[0] != "local").then(|| Stated::from((flag, spec)))
}
