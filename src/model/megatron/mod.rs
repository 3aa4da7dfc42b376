//! Reads a Megatron checkpoint as Megatron does.
//!
//! A [`Run`] is Megatron's arguments. They alone, with the [`spec`] that they name, decide which
//! blocks the model has, and so which [`keys`] and shapes it must have and how ranks [`cuts`] them.
//! A checkpoint that has others is damaged: the trainer could not load it.
//!
//! What Megatron has no argument for, the mapping states in flags that start with `zoo_`. config.json
//! gives the size of the vocabulary, and the settings that a spec's own modules read from it.

mod attention;
mod beside_mamba;
mod channel_delta;
mod compressed;
mod cuts;
mod gated_attention;
mod gated_streams;
mod hybrid;
mod keys;
mod layer;
mod local_heads;
mod mamba;
mod mlp;
mod mtp;
mod mup;
mod norms_after;
mod positions;
mod scaled_layers;
mod spec;
mod stored_indexers;
mod streams;
mod tower;
mod unstated;

use std::cell::RefCell;

use indexmap::IndexSet;
use serde_json::json;

use self::beside_mamba::BESIDE_MAMBA;
pub use self::cuts::Cut;
use self::gated_attention::WHOLE_LAYERS;
use self::hybrid::Pattern;
pub use self::keys::{extra_states, has_stacks, rank_states};
use self::spec::Spec;
pub use self::tower::tower_cuts;
use super::blocks::rope::Rotaries;
use super::blocks::{Embedding, Projection};
use super::weights::{NormStyle, Scope, WeightLoader};
use super::{Network, hf};
use crate::checkpoint::Tensors;
use crate::config::{Config, Object, Settings};
use crate::device::Norm;
use crate::error::{Error, Result, ensure};
use crate::mapping::Head;
use crate::tensor::Tensor;

const SUBJECT: &str = "Megatron's arguments";
const EMBEDDING: &str = "embedding.word_embeddings.weight";
const OUTPUT_LAYER: &str = "output_layer.weight";
const REPEATED_MTP: &str = "mtp_use_repeated_layer";
/// Megatron has no defaults for these.
const REQUIRED: [&str; 3] = ["num_layers", "hidden_size", "num_attention_heads"];
/// Arguments that change the result unless they are off, and are not computed here.
const FOREIGN: &[&str] = &[
    "apply_residual_connection_post_layernorm",
    "openai_gelu",
    "wide_residual|wide_residual_num_streams",
    "heterogeneous_layers_config_path|heterogeneous_layers_config_encoded_json",
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "moe_use_norm_before_up_proj",
    "moe_router_force_load_balancing",
    "moe_router_force_biased",
    "moe_shortcut_connection",
    "final_logit_softcapping",
];

/// Where a run's arguments come from. Both kinds are spelled like `num_layers`.
#[derive(Clone, Copy)]
pub struct RunArguments<'a> {
    pub saved: Option<&'a Object>,
    /// Whether an argument that was not saved has Megatron's default, whatever the mapping says.
    pub saved_all: bool,
    /// The mapping's, for any argument that was not saved.
    pub flags: &'a Object,
    pub config: &'a Config,
    /// No argument says that a trainer has put a value head in the output layer's place.
    pub head: Head,
    /// Whether only the names of Transformer Engine's layers will do. A trainer's own checkpoint may
    /// have those of other versions of Megatron, or of its layers without Transformer Engine.
    pub usual_names: bool,
    /// Whether the tensors were joined from per-rank files, whose padding must fit too.
    pub per_rank: bool,
}

/// The model that Megatron builds from its arguments.
pub struct Run<'a> {
    source: RunArguments<'a>,
    args: Settings<'a>,
}

impl<'a> Run<'a> {
    pub fn new(source: RunArguments<'a>) -> Self {
        let args = Settings::new(SUBJECT, source.saved.into_iter().chain([source.flags]));
        Self { source, args: if source.saved_all { args.falling_back_only_for("zoo_") } else { args } }
    }

    /// The name of its spec, if that is one that zoo knows, and not Megatron's own.
    pub fn listed_spec(&self) -> Result<Option<String>> {
        Ok(Spec::name(&self.args)?
            .filter(|name| Spec::find(name).is_some() && !name.starts_with("megatron.")))
    }

    /// `tensors` are whole and under their global keys, stacked or per layer.
    pub fn read(&self, tensors: &Tensors) -> Result<Network> {
        ensure!(
            !tensors.keys().any(|key| key.ends_with(".weight_w")) || self.source.usual_names,
            "the forward pass cannot read a checkpoint that was saved with singleton_local_shards"
        );
        if let Some(key) = REQUIRED.iter().find(|key| self.args.get(key).is_none()) {
            return Err(unfit(format!("{key} is missing")));
        }
        let config = hf::with_own_defaults(self.source.config)?;
        let by_layer = keys::by_layer(tensors, self.args.required_size("num_layers")?)?;
        let read = |spec| {
            let reader = Reader::new(self, &config, spec, has_stacks(tensors))?;
            reader.network(&reader.unstack_attention(&by_layer)?)
        };
        let Some(name) = Spec::name(&self.args)? else { return read(Spec::default()) };
        if let Some(spec) = Spec::find(&name) {
            return read(spec);
        }
        // Nothing says which keys are right for this spec, so others are no damage.
        let mut network = match Spec::all().find_map(|spec| read(spec).ok()) {
            Some(network) => network,
            None => read(Spec::default()).map_err(|error| {
                Error::new(format!("zoo does not know the spec `{name}`; without it, {error}"))
            })?,
        };
        let why =
            format!("zoo does not know the spec `{name}`, and ran the known modules that have these keys");
        network.unproved.push(("the layer spec", why));
        Ok(network)
    }
}

struct Reader<'a> {
    args: &'a Settings<'a>,
    source: RunArguments<'a>,
    spec: Spec,
    config: hf::ConfigView<'a>,
    /// Whether the stored keys have no layer numbers.
    stacked: bool,
    /// Present for a `HybridModel`.
    pattern: Option<Pattern>,
    /// As Hugging Face counts them.
    layers: usize,
    hidden: usize,
    /// Whether the linear layers of attention, the MLPs and the router have biases.
    biased: bool,
    norms: NormStyle,
    rotaries: Rotaries,
    notes: RefCell<IndexSet<&'static str>>,
}

/// Arguments with which Megatron would not start, or would not build the config's model.
fn unfit(cause: impl std::fmt::Display) -> Error {
    Error::damaged(format!("{SUBJECT}: {cause}"))
}

impl<'a> Reader<'a> {
    fn new(run: &'a Run<'a>, config: &'a Config, spec: Spec, stacked: bool) -> Result<Self> {
        let (args, source) = (&run.args, run.source);
        let config = hf::ConfigView::new(config, source.flags)?;
        FOREIGN.iter().try_for_each(|key| args.allow(key, &[json!(false), json!(0)]))?;
        let norms = NormStyle {
            epsilon: args.number("layernorm_epsilon|norm_epsilon")?.unwrap_or(1e-5) as f32,
            zero_centred: args.is_set("layernorm_zero_centered_gamma|apply_layernorm_1p")?,
        };
        let pattern = Pattern::of(args, config.single_blocks()?.is_some())?;
        // At one depth there is nothing to repeat.
        if pattern.is_none() && args.whole("mtp_num_layers")? != Some(1) {
            args.allow(REPEATED_MTP, &[json!(false), json!(0)])?;
        }
        if pattern.is_some() && stacked {
            return Err(unfit("a HybridModel has keys for each layer, and these are stacked"));
        }
        let layers = match &pattern {
            Some(pattern) => pattern.decoder.len() / pattern.per_layer,
            None => args.required_size("num_layers")?,
        };
        Ok(Self {
            args,
            source,
            spec,
            stacked,
            pattern,
            layers,
            hidden: args.required_size("hidden_size")?,
            biased: args.flag("add_bias_linear")?.unwrap_or(true),
            norms,
            rotaries: positions::rotaries(args, &config)?,
            config,
            notes: RefCell::default(),
        })
    }

    fn network(&self, tensors: &Tensors) -> Result<Network> {
        let (args, hidden, weights) = (self.args, self.hidden, WeightLoader::exact(tensors));
        let root = self.language_model(&weights.root(), tensors)?;
        self.check_kinds_of_modules(&root)?;
        let table = self.unpadded(&root, EMBEDDING)?;
        let output_layer = self.output_layer(&root, &table)?;
        let head = self.source.head;
        let logit_cap = args.positive("zoo_final_logit_softcapping")?.filter(|_| head == Head::Vocabulary);
        let mut layers = match args.get(scaled_layers::GLOBAL_HEAD_SIZE) {
            Some(_) => self.scaled_layers(&root)?,
            None => {
                (0..self.layers).map(|index| self.decoder_layer(&root, index)).collect::<Result<Vec<_>>>()?
            }
        };
        self.add_stored_indexers(&weights.root(), &mut layers)?;
        hf::check_first_indexer(&layers)?;
        let mtp = |index| {
            let scope = root.at(format_args!("mtp.layers.{index}"));
            let layer = self.as_released(self.mtp(&scope, index)?)?;
            self.check_keys(&scope).map(|()| layer)
        };
        let depths = self.pattern.as_ref().map_or(0, |pattern| pattern.mtp_depths);
        let mut depths = args.whole("mtp_num_layers")?.unwrap_or(depths);
        if depths > 1 && args.is_set(REPEATED_MTP)? {
            self.notes
                .borrow_mut()
                .insert("the run repeats its one MTP layer, and the forward pass runs it once");
            depths = 1;
        }
        let mtp = (0..depths).map(mtp).collect::<Result<_>>()?;
        let scale = if args.is_set("zoo_scale_embedding")? { (hidden as f32).sqrt() } else { 1.0 };
        let gated = self.gated_streams(&root.at("decoder"))?;
        let norm = || root.norm(&format!("{}.weight", self.final_norm()), hidden, self.norms);
        let multipliers = self.multipliers()?;
        let mut network = Network {
            embedding: Embedding::new(root.name(EMBEDDING), table, scale),
            layers,
            norm: gated.is_none().then(norm).transpose()?,
            streams: gated.or(self.streams(&root.at("decoder"))?),
            head,
            output_layer,
            logit_cap: logit_cap.map(|cap| cap as f32),
            logit_scale: 1.0,
            mtp,
            notes: self.notes.take().into_iter().map(String::from).collect(),
            unproved: Vec::from_iter(self.unstated().map(|why| ("what a training run computes", why))),
        };
        network.multiply(multipliers);
        network.embedding.norm_epsilon =
            args.is_set("zoo_normalise_embedding")?.then_some(self.norms.epsilon);
        let multiplier = args.positive("zoo_output_multiplier")?.filter(|_| head == Head::Vocabulary);
        network.logit_scale *= multiplier.unwrap_or(1.0) as f32;
        self.check_keys(&weights.root())?;
        Ok(network)
    }

    /// `table` is the embedding, which a tied model uses again.
    fn output_layer(&self, root: &Scope, table: &Tensor) -> Result<Vec<Projection>> {
        let name = root.name(OUTPUT_LAYER);
        if let Head::Scores { labels, .. } = self.source.head {
            let weight = root.tensor(OUTPUT_LAYER, &[labels, self.hidden])?;
            return Projection::head(&name, &weight, root.optional("output_layer.bias", &[labels])?);
        }
        // Megatron loads an output layer also where nothing uses it.
        let untied = self.args.is_set("untie_embeddings_and_output_weights")?;
        let weight = if untied { self.unpadded(root, OUTPUT_LAYER)? } else { table.clone() };
        if self.source.head == Head::Absent { Ok(Vec::new()) } else { Projection::head(&name, &weight, None) }
    }

    fn final_norm(&self) -> &'static str {
        let is_hybrid = self.pattern.is_some() || self.args.get(BESIDE_MAMBA).is_some();
        if is_hybrid { "decoder.final_norm" } else { "decoder.final_layernorm" }
    }

    /// A multimodal model has it as a module beside the tower.
    fn language_model<'w>(&self, root: &Scope<'w>, tensors: &Tensors) -> Result<Scope<'w>> {
        let nested = root.any(&["thinker.language_model"]).unwrap_or_else(|| root.at("language_model"));
        let is_announced = self.config.settings.get("vision_config|audio_config").is_some();
        // Megatron's own specs describe only the layers.
        let trainers_spec = Spec::name(self.args)?.filter(|name| !name.starts_with("megatron."));
        let is_multimodal = match trainers_spec.and_then(|name| Spec::find(&name)) {
            Some(spec) => spec.multimodal,
            // No argument speaks of a tower. A run that trains only the text may leave it out of its files.
            None => tensors.keys().any(|key| hf::is_vision(key)) || (nested.exists() && is_announced),
        };
        Ok(if is_multimodal && !self.args.is_set(WHOLE_LAYERS)? { nested } else { root.clone() })
    }

    /// Fails unless the keys under a scope are those that were asked for.
    fn check_keys(&self, scope: &Scope) -> Result<()> {
        let as_stored = |key: &str| match key.split_once("decoder.layers.0.").filter(|_| self.stacked) {
            Some((before, after)) => format!("{before}decoder.layers.{after}"),
            None => key.to_owned(),
        };
        scope.check_exact(hf::is_vision, as_stored)
    }

    /// Megatron's defaults are LayerNorm and learned positions. The pass computes neither, but can tell
    /// from the keys that such a run could not load the checkpoint.
    fn check_kinds_of_modules(&self, root: &Scope) -> Result<()> {
        let args = self.args;
        let check = |argument: &'static str, kind: &str, key: &str| match root.has(key) {
            true => args.refuse(argument),
            false => Err(unfit(format!("{argument} is {kind}, which needs the key {}", root.name(key)))),
        };
        if args.text("normalization")?.is_none_or(|kind| kind == "LayerNorm") {
            check("normalization", "LayerNorm", &format!("{}.bias", self.final_norm()))?;
        }
        args.allow("normalization", &[json!("RMSNorm")])?;
        let is_learned = args.text("position_embedding_type")?.is_none_or(|kind| kind == "learned_absolute");
        if is_learned && !args.is_set("use_rotary_position_embeddings")? {
            check("position_embedding_type", "learned_absolute", "embedding.position_embeddings.weight")?;
        }
        Ok(())
    }

    /// The rows of the config's vocabulary.
    fn unpadded(&self, root: &Scope, name: &str) -> Result<Tensor> {
        let vocab = self.config.settings.required("vocab_size", Settings::whole)?;
        ensure!(vocab > 0, "config.json: vocab_size is 0");
        // A run may count its tokenizer's tokens instead, so only the mapping's flag must agree.
        let flagged = Settings::new(SUBJECT, [self.source.flags]).whole("vocab_size")?;
        if let Some(other) = flagged.filter(|flagged| *flagged != vocab) {
            return Err(unfit(format!("the mapping gives a vocab_size of {other}, and config.json {vocab}")));
        }
        // `torch_dist` loads any number of rows, and a rank's file only that of the run.
        let padded = self.args.whole("padded_vocab_size")?.filter(|_| self.source.per_rank);
        let rows = padded.or(root.rows(name)).unwrap_or(vocab).max(vocab);
        root.tensor(name, &[rows, self.hidden])?.slice(0, 0..vocab)
    }

    /// The usual name of a tensor, which is the first, unless a trainer has written it under another.
    fn spelling<'n>(&self, scope: &Scope, names: &[&'n str]) -> &'n str {
        if self.source.usual_names { names[0] } else { scope.either(names) }
    }

    fn hidden_norm(&self, scope: &Scope, names: &[&str]) -> Result<Norm> {
        scope.norm(self.spelling(scope, names), self.hidden, self.norms)
    }
}
