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
mod local_heads;
mod mamba;
mod mlp;
mod mup;
mod norms_after;
mod positions;
mod scaled_layers;
mod spec;
mod stored_indexers;
mod streams;

use std::cell::RefCell;

use indexmap::IndexSet;
use serde_json::json;

use self::attention::Place;
use self::beside_mamba::BESIDE_MAMBA;
pub use self::cuts::Cut;
use self::gated_attention::WHOLE_LAYERS;
use self::hybrid::{Letter, Pattern};
pub use self::keys::{extra_states, has_stacks, rank_states};
use self::spec::Spec;
use super::blocks::{Embedding, Projection};
use super::layer::{Block, Layer, Sublayer};
use super::rope::Rotaries;
use super::weights::{NormStyle, Scope, WeightLoader};
use super::{MtpLayer, Network, hf};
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

/// The mapping's flags for what Megatron-LM would compute otherwise.
const UNSTATED: &[(&str, &str)] = &[
    ("zoo_rope_from_config", "RoPE"),
    ("zoo_hc_eps", "epsilon of the hyper-connections"),
    (BESIDE_MAMBA, "layers and their factors"),
    ("zoo_activation", "activation"),
    ("zoo_attention_chunks", "chunked attention"),
    (WHOLE_LAYERS, "layers"),
    ("zoo_normalise_embedding", "norm of the embedding"),
    ("zoo_qk_l2_norm_only_with_rope", "layers without L2 norms"),
    ("zoo_swiglu_limits|zoo_swiglu_limits_shared", "limits after the activation"),
    ("zoo_window_heads", "heads of layers with a window"),
    ("zoo_scale_embedding", "embedding scale"),
    ("zoo_query_pre_attn_scalar", "attention scale"),
    ("zoo_query_scale_strength", "scale of queries by position"),
    ("zoo_qk_norm_across_heads", "norms across heads"),
    ("zoo_post_layernorms", "norms after each block"),
    ("zoo_only_post_layernorms", "norms after each block and none before"),
    ("zoo_dense_mtp_windows", "MTP layers"),
    ("zoo_residual_multiplier", "residual multiplier"),
    ("zoo_post_layernorms_in_blocks", "norms at the end of each block"),
    ("zoo_final_logit_softcapping", "logit cap"),
    ("zoo_global_kv_channels", "global heads"),
    ("zoo_local_query_groups", "local heads"),
    ("zoo_router_score_function", "router scores"),
    ("zoo_router_weights", "router weights"),
    ("zoo_router_group_best", "expert groups"),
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

    /// Tells of the settings that come from the mapping alone, if there are any.
    fn unstated(&self) -> Option<String> {
        let by_spec = |key: &str| key == "zoo_qk_norm_across_heads" && self.spec.wide_norms;
        let unstated = UNSTATED.iter().filter(|(key, _)| self.args.get(key).is_some() && !by_spec(key));
        let unstated: Vec<&str> = unstated.map(|(_, what)| *what).collect();
        (!unstated.is_empty()).then(|| {
            format!(
                "Megatron-LM has no arguments for this model's {}; the forward pass follows the mapping, \
                 so it checks the weights and not what a training run computes",
                unstated.join(", ")
            )
        })
    }

    /// The usual name of a tensor, which is the first, unless a trainer has written it under another.
    fn spelling<'n>(&self, scope: &Scope, names: &[&'n str]) -> &'n str {
        if self.source.usual_names { names[0] } else { scope.either(names) }
    }

    fn hidden_norm(&self, scope: &Scope, names: &[&str]) -> Result<Norm> {
        scope.norm(self.spelling(scope, names), self.hidden, self.norms)
    }

    /// The norm after a block: that of a spec, if `argument` asks for it, or else that of Megatron-Bridge.
    fn post_norm(&self, scope: &Scope, argument: &'static str, last_linear: &str) -> Result<Option<Norm>> {
        let name = if self.spec.post_norms && self.args.is_set(argument)? {
            format!("{argument}.weight")
        } else if self.args.is_set("zoo_post_layernorms")? {
            format!("{last_linear}.post_layernorm.weight")
        } else if self.args.is_set("zoo_post_layernorms_in_blocks")? {
            // ms-swift's are modules of the attention and of the MLP.
            format!("{}.{argument}.weight", last_linear.split('.').next().unwrap_or_default())
        } else {
            return Ok(None);
        };
        self.hidden_norm(scope, &[&name]).map(Some)
    }

    fn decoder_layer(&self, root: &Scope, index: usize) -> Result<Layer> {
        let scope = |number: usize| root.at(format_args!("decoder.layers.{number}"));
        if let Some(layer) = self.gated_layer(&scope(index), index)? {
            return Ok(layer);
        }
        let place = Place { index, is_mtp: false, letter: None };
        if self.args.is_set(WHOLE_LAYERS)? {
            let layer = self.whole_layer(&scope(index), place)?;
            return self.check_keys(&scope(index)).map(|()| layer);
        }
        let Some(Pattern { decoder, per_layer, .. }) = &self.pattern else {
            let layer = self.layer(&scope(index), place)?;
            return self.check_keys(&scope(index)).map(|()| layer);
        };
        let numbers = index * per_layer..(index + 1) * per_layer;
        let sublayer = |number| self.lettered(&scope(number), decoder[number], place);
        let sublayers = numbers.clone().map(sublayer).collect::<Result<_>>()?;
        numbers.into_iter().try_for_each(|number| self.check_keys(&scope(number)))?;
        Ok(Layer::new(sublayers))
    }

    /// A layer of a `GPTModel`.
    fn layer(&self, scope: &Scope, place: Place) -> Result<Layer> {
        if self.args.is_set(BESIDE_MAMBA)? {
            return self.layer_with_mamba(scope, place.index);
        }
        if self.args.is_set("zoo_only_post_layernorms")? {
            return self.layer_with_norms_after(scope, place);
        }
        let connected = |stem, sublayer| {
            self.spec_connection(scope, stem).map(|connection| Sublayer { connection, ..sublayer })
        };
        Ok(Layer::new(vec![
            connected("hc_attn", self.attention_sublayer(scope, place)?)?,
            connected("hc_ffn", self.mlp_sublayer(scope, place)?)?,
        ]))
    }

    /// A layer of a `HybridModel`.
    fn lettered(&self, scope: &Scope, letter: Letter, place: Place) -> Result<Sublayer> {
        let place = Place { letter: Some(letter), ..place };
        let (connection, scope) = self.connection(scope)?;
        Ok(Sublayer { connection, ..self.unconnected(&scope, letter, place)? })
    }

    fn unconnected(&self, scope: &Scope, letter: Letter, place: Place) -> Result<Sublayer> {
        match letter {
            Letter::Attention(_) => self.attention_sublayer(scope, place),
            Letter::Mlp | Letter::Experts => self.mlp_sublayer(scope, place),
            Letter::Mamba => Ok(Sublayer {
                connection: None,
                before: Some(self.hidden_norm(scope, &["mixer.in_proj.layer_norm_weight", "norm.weight"])?),
                block: Block::Mamba(self.mamba(&scope.at("mixer"))?),
                after: None,
            }),
        }
    }

    fn attention_sublayer(&self, scope: &Scope, place: Place) -> Result<Sublayer> {
        let (before, block) = self.mixer(scope, place)?;
        let after = self.post_norm(scope, "post_self_attn_layernorm", "self_attention.linear_proj")?;
        Ok(Sublayer { connection: None, before: Some(before), block, after })
    }

    fn mlp_sublayer(&self, scope: &Scope, place: Place) -> Result<Sublayer> {
        let mut block = self.feed_forward(&scope.at("mlp"), place)?;
        block.limit_after_activation(
            self.args,
            ["zoo_swiglu_limits", "zoo_swiglu_limits_shared"],
            place.index,
        )?;
        // Transformer Engine keeps a norm in the next linear layer, where only one follows.
        let (fused, apart) = ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight");
        let names = if matches!(block, Block::Mlp(_)) { [fused, apart] } else { [apart, fused] };
        Ok(Sublayer {
            connection: None,
            before: Some(self.hidden_norm(scope, &names)?),
            block,
            after: self.post_norm(scope, "post_mlp_layernorm", "mlp.linear_fc2")?,
        })
    }

    /// A `GPTModel` builds it like the last layer of the decoder, and a `HybridModel` by its pattern.
    fn layer_within_mtp(&self, scope: &Scope, depth: usize) -> Result<Layer> {
        let place = Place { index: self.layers - 1, is_mtp: true, letter: None };
        if let Some(pattern) = &self.pattern {
            let letters =
                pattern.mtp.as_ref().ok_or_else(|| unfit("the hybrid pattern has no MTP layers"))?;
            let inner = scope.at("mtp_model_layer.layers");
            let sublayer = |(number, &letter)| self.lettered(&inner.at(number), letter, place);
            return Ok(Layer::new(letters.iter().enumerate().map(sublayer).collect::<Result<_>>()?));
        }
        let renamed = scope.any(&["mtp_model_layer"]).filter(|_| !self.source.usual_names);
        let layer = renamed.unwrap_or_else(|| scope.at("transformer_layer"));
        if self.args.get("zoo_dense_mtp_windows").is_none() {
            return self.layer(&layer, self.place_of_mtp(place)?);
        }
        self.layer(&layer, Place { index: self.layers + depth, letter: Some(Letter::Mlp), ..place })
    }

    fn mtp(&self, scope: &Scope, depth: usize) -> Result<MtpLayer> {
        if self.spec.hidden_first {
            self.notes.borrow_mut().insert(
                "the trainer of this layer spec stores eh_proj with its halves swapped, and the forward \
                 pass undoes that; the training run does not, so its MTP logits differ from these",
            );
        }
        let streams = self.mtp_streams(scope)?;
        let (join, inputs) =
            if streams.is_some() { ("e_proj", self.hidden) } else { ("eh_proj", 2 * self.hidden) };
        Ok(MtpLayer {
            embedding_norm: self.hidden_norm(scope, &["enorm.weight"])?,
            hidden_norm: self.hidden_norm(scope, &["hnorm.weight"])?,
            hidden_first: self.spec.hidden_first,
            join: scope.linear(join, self.hidden, inputs)?,
            streams,
            layer: self.layer_within_mtp(scope, depth)?,
            norm: Some(self.hidden_norm(scope, &["final_layernorm.weight"])?),
        })
    }
}
