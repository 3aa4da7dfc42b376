//! Where Hugging Face checkpoints keep the decoder, and the tensors that the pass leaves out.

use crate::model::weights::Scope;

/// Where checkpoints keep the decoder.
const DECODERS: &[&str] = &[
    "model.language_model",
    "language_model.model",
    "language_model.model.model",
    "model",
    "language_model",
    "backbone",
    "thinker.model",
];
pub const EMBEDDINGS: [&str; 4] =
    ["embed_tokens.weight", "embeddings.weight", "embedding.weight", "embed.weight"];
/// Modules that only images and video reach.
const TOWERS: &[&str] = &[
    "embed_vision.",
    "image_insert_embedding.",
    "mm_projector.",
    "multi_modal_projector.",
    "patch_merge_mlp.",
    "vision_adapter.",
    "vision_embedder.",
    "vision_model.",
    "vision_projection.",
    "vision_tower.",
    "visual.",
    "vit_large_projector.",
];
/// Ends of the names of buffers, and of MTP's copies of the embedding and the output layer.
pub const REDUNDANT: [&str; 3] = [".rotary_emb.inv_freq", ".embed_tokens.weight", ".shared_head.head.weight"];
/// The end of the name of an MTP layer's output layer, where that is no copy.
pub const OWN_MTP_HEAD: &str = ".transformer.shared_head.output.weight";

/// The scope that holds the embedding, or else the usual one, in which it is reported as missing.
pub fn find_decoder<'w>(root: &Scope<'w>) -> Scope<'w> {
    let mut scopes = DECODERS.iter().map(|prefix| root.at(prefix)).chain([root.clone()]);
    scopes.find(|scope| scope.has(scope.either(&EMBEDDINGS))).unwrap_or_else(|| root.at("model"))
}

/// MTP layers such as `model.mtp_block.0`, which have no Megatron form and which transformers does not run.
pub fn is_unknown_mtp(name: &str) -> bool {
    name.starts_with("model.mtp_") && !name.starts_with("model.mtp_layers.")
}

pub fn is_vision(name: &str) -> bool {
    TOWERS
        .iter()
        .any(|tower| name.trim_start_matches("thinker.").trim_start_matches("model.").starts_with(tower))
}
