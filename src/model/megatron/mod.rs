//! Reads a Megatron checkpoint as Megatron does, driven by Megatron's arguments.
//!
//! What Megatron has no argument for, the mapping states in flags that start with `zoo_`. config.json
//! gives the size of the vocabulary, and the settings that slime's own modules read from it.

mod attention;
mod mlp;
mod positions;

use std::cell::RefCell;

use serde_json::json;

use super::blocks::{Embedding, Layer, Projection};
use super::rope::Rotaries;
use super::settings::Settings;
use super::weights::{NormStyle, Scope, Weights};
use super::{MtpLayer, Network, hf};
use crate::checkpoint::Tensors;
use crate::config::{Config, Object};
use crate::error::{Result, ensure};

const SUBJECT: &str = "Megatron's arguments";
/// Switches that change the result, leave no trace in the tensors, and are not computed here.
const FOREIGN: [&str; 9] = [
    "apply_residual_connection_post_layernorm",
    "qk_l2_norm",
    "squared_relu",
    "use_mup",
    "moe_apply_probs_on_input",
    "moe_router_force_load_balancing",
    "mtp_use_repeated_layer",
    "attn_logit_softcapping",
    "final_logit_softcapping",
];

/// The mapping's flags for what Megatron-LM would compute otherwise.
const UNSTATED: [(&str, &str); 8] = [
    ("zoo_rope_from_config", "RoPE"),
    ("zoo_activation", "activation"),
    ("zoo_scale_embedding", "embedding scale"),
    ("zoo_query_pre_attn_scalar", "attention scale"),
    ("zoo_final_logit_softcapping", "logit cap"),
    ("zoo_router_score_function", "router scores"),
    ("zoo_router_weights", "router weights"),
    ("zoo_router_group_best", "expert groups"),
];

struct Reader<'a> {
    /// The saved arguments, and behind them the mapping's flags.
    args: Settings<'a>,
    config: hf::ConfigView<'a>,
    hidden: usize,
    norms: NormStyle,
    rotaries: Rotaries,
    notes: RefCell<Vec<String>>,
}

/// `tensors` are under their global keys, stacked or per layer. An argument that is not among the
/// `saved` ones is taken from the mapping's `flags`; both are spelled like `num_layers`.
pub fn read(tensors: &Tensors, saved: Option<&Object>, flags: &Object, config: &Config) -> Result<Network> {
    let reader = Reader::new(saved, flags, config)?;
    let (args, hidden) = (&reader.args, reader.hidden);
    let count = args.need("num_layers")?;
    let tensors = by_layer(tensors, count)?;
    let weights = Weights::new(&tensors);
    let root = weights.root().any(&["language_model"]).unwrap_or_else(|| weights.root());

    let vocab = reader.config.settings.required("vocab_size", Settings::whole)?;
    let unpadded = |name: &str| {
        let rows = root.of_rank(name, 2)?.shape()[0].max(vocab);
        root.tensor(name, &[rows, hidden])?.slice(0, 0..vocab)
    };
    ensure!(vocab > 0, "config.json: vocab_size is 0");
    let table = unpadded("embedding.word_embeddings.weight")?;
    let untied = root.has("output_layer.weight") || args.is_set("untie_embeddings_and_output_weights")?;
    let head = if untied { unpadded("output_layer.weight")? } else { table.clone() };
    let layer = |index| reader.layer(&root.at(format_args!("decoder.layers.{index}")), index);
    let layers = (0..count).map(layer).collect::<Result<Vec<_>>>()?;
    hf::check_first_indexer(&layers)?;
    let mtp_scopes = (0..).map(|index| root.at(format_args!("mtp.layers.{index}"))).take_while(Scope::exists);
    // Only slime's Qwen3-Next has this key.
    let hidden_first = tensors.keys().any(|key| key.ends_with(".linear_attn.in_proj_qkvz.weight"));
    let mtp = mtp_scopes.map(|scope| reader.mtp(&scope, count - 1, hidden_first)).collect::<Result<_>>()?;
    let scale = if args.is_set("zoo_scale_embedding")? { (hidden as f32).sqrt() } else { 1.0 };
    let network = Network {
        embedding: Embedding::new(root.name("embedding.word_embeddings.weight"), table, scale),
        layers,
        norm: root.norm("decoder.final_layernorm.weight", hidden, reader.norms)?,
        head: Projection::head(&root.name("output_layer.weight"), &head, None)?,
        logit_cap: args.positive("zoo_final_logit_softcapping")?.map(|cap| cap as f32),
        mtp,
        notes: reader.notes.take(),
    };
    weights.check_all_used(|key| hf::is_vision(key) || key.contains("._extra_state"))?;
    Ok(network)
}

/// The tensors with a key for each layer.
fn by_layer(tensors: &Tensors, count: usize) -> Result<Tensors> {
    let mut all = Tensors::new();
    for (key, tensor) in tensors {
        let stacked = key
            .split_once("decoder.layers.")
            .filter(|(_, rest)| !rest.starts_with(|c: char| c.is_ascii_digit()));
        match stacked.filter(|_| !hf::is_vision(key)) {
            None => drop(all.insert(key.clone(), tensor.clone())),
            Some((prefix, rest)) => {
                ensure!(
                    tensor.shape().first() == Some(&count),
                    "{key} is {tensor:?}, but there are {count} layers"
                );
                for layer in 0..count {
                    all.insert(format!("{prefix}decoder.layers.{layer}.{rest}"), tensor.select(0, layer)?);
                }
            }
        }
    }
    Ok(all)
}

/// Tells of the settings that come from the mapping alone, if there are any.
fn unstated_note(args: &Settings) -> Option<String> {
    let unstated: Vec<&str> =
        UNSTATED.iter().filter(|(key, _)| args.get(key).is_some()).map(|(_, what)| *what).collect();
    (!unstated.is_empty()).then(|| {
        format!(
            "Megatron-LM has no arguments for this model's {}; the forward pass follows the mapping, \
             so it checks the weights and not what a training run computes",
            unstated.join(", ")
        )
    })
}

impl<'a> Reader<'a> {
    fn new(saved: Option<&'a Object>, flags: &'a Object, config: &'a Config) -> Result<Self> {
        let args = Settings::new(SUBJECT, saved.into_iter().chain([flags]));
        let config = hf::ConfigView::new(config, flags)?;
        FOREIGN.iter().try_for_each(|key| args.allow(key, &[json!(false)]))?;
        args.allow("normalization", &[json!("RMSNorm")])?;
        let norms = NormStyle {
            epsilon: args.number("layernorm_epsilon|norm_epsilon")?.unwrap_or(1e-5) as f32,
            zero_centred: args.is_set("layernorm_zero_centered_gamma|apply_layernorm_1p")?,
        };
        let notes = Vec::from_iter(unstated_note(&args));
        let rotaries = positions::rotaries(&args, &config)?;
        Ok(Self { hidden: args.need("hidden_size")?, args, config, norms, rotaries, notes: notes.into() })
    }

    fn note(&self, text: &str) {
        let mut notes = self.notes.borrow_mut();
        if !notes.iter().any(|known| known == text) {
            notes.push(text.into());
        }
    }

    /// `index` chooses among the per-layer arguments.
    fn layer(&self, scope: &Scope, index: usize) -> Result<Layer> {
        let norm = |names: &[&str]| scope.norm(scope.either(names), self.hidden, self.norms);
        let optional = |names: &[&str]| scope.optional_norm(scope.either(names), self.hidden, self.norms);
        Ok(Layer {
            before_mixer: norm(&[
                "self_attention.linear_qkv.layer_norm_weight",
                "self_attention.linear_qgkv.layer_norm_weight",
                "self_attention.in_proj.layer_norm_weight",
                "self_attention.input_layernorm.weight",
                "input_layernorm.weight",
            ])?,
            mixer: self.mixer(&scope.at("self_attention"), index)?,
            after_mixer: optional(&[
                "post_self_attn_layernorm.weight",
                "self_attention.linear_proj.post_layernorm.weight",
            ])?,
            before_mlp: norm(&["mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"])?,
            mlp: self.feed_forward(&scope.at("mlp"))?,
            after_mlp: optional(&["post_mlp_layernorm.weight", "mlp.linear_fc2.post_layernorm.weight"])?,
        })
    }

    /// Its layer has the per-layer arguments of decoder layer `like`.
    fn mtp(&self, scope: &Scope, like: usize, hidden_first: bool) -> Result<MtpLayer> {
        let norm = |name| scope.norm(name, self.hidden, self.norms);
        let layer = scope.any(&["mtp_model_layer"]).unwrap_or_else(|| scope.at("transformer_layer"));
        if hidden_first {
            self.note(
                "slime stores Qwen3-Next's eh_proj with its halves swapped, and the forward pass undoes that; \
                 slime's training run does not, so its MTP logits differ from these",
            );
        }
        Ok(MtpLayer {
            embedding_norm: norm("enorm.weight")?,
            hidden_norm: norm("hnorm.weight")?,
            hidden_first,
            join: scope.linear("eh_proj", self.hidden, 2 * self.hidden)?,
            layer: self.layer(&layer, like)?,
            norm: norm("final_layernorm.weight")?,
        })
    }
}
