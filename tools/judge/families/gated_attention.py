"""Muse Glimmer and Step 3.5, whose attention has a gate of its own, and Llama 4."""

import json
from pathlib import Path
from typing import Any

import torch

import text_models  # noqa: F401 - it gives two of these their output layer.

from .recipe import Recipe, Tensors, mtp_joint, numbered, under
from .sizes import Options

MUSE: Options = dict(
    head_dim=16,
    sliding_window=4,
    post_norm_eps=1e-2,
    qk_scale_factor=1.7,
    output_multiplier=0.6,
    final_logit_softcapping=3.0,
)
MUSE_TOWER: Options = dict(
    num_hidden_layers=2,
    hidden_size=16,
    intermediate_size=36,
    num_attention_heads=2,
    patch_size=4,
    pos_emb_height=5,
    pos_emb_width=5,
)
# As the releases spell them. Lists go on into the MTP layer.
STEP: Options = dict(
    head_dim=16,
    sliding_window=4,
    layer_types=["full_attention", "sliding_attention", "sliding_attention"] * 2,
    attention_other_setting=dict(attention_type="sliding_attention", num_attention_heads=10),
    rope_theta=[50000.0, 1000.0, 1000.0] * 2,
    partial_rotary_factors=[0.5, 1.0, 1.0] * 2,
    num_nextn_predict_layers=2,
    moe_layers_enum="1,2,3",
    moe_num_experts=4,
    moe_top_k=2,
    moe_intermediate_size=20,
    share_expert_dim=28,
    moe_router_scaling_factor=2.5,
    swiglu_limits=[0.0, 0.0, 0.0, 0.7, 0.0, 0.0],
    swiglu_limits_shared=[1.1, 0.0, 0.9, 0.0, 0.0, 0.0],
    moe_router_activation="sigmoid",
    norm_expert_weight=True,
    use_moe_router_bias=True,
    need_fp32_gate=True,
    use_head_wise_attn_gate=True,
    use_qk_norm=True,
)
STEP_TOWER: Options = dict(width=16, layers=2, heads=2, mlp_ratio=2.25, image_size=20, patch_size=4)
LLAMA4: Options = dict(
    head_dim=16,
    intermediate_size=20,
    intermediate_size_mlp=80,
    num_local_experts=4,
    interleave_moe_layer_step=2,
    no_rope_layer_interval=3,
    attention_chunk_size=9,
    floor_scale=7,
    attn_scale=0.4,
)
LLAMA4_TOWER: Options = dict(
    num_hidden_layers=2,
    hidden_size=16,
    intermediate_size=64,
    num_attention_heads=2,
    image_size=16,
    patch_size=4,
    projector_input_dim=24,
    projector_output_dim=24,
    vision_output_dim=24,
)


class Muse(Recipe):
    def nest(self, text: Options, vision: Options) -> Options:
        projector = dict(out_hidden_size=4 * vision["hidden_size"], projector_hidden_size=24)
        tied = dict(tie_word_embeddings=text["tie_word_embeddings"])
        return (
            dict(text_config=text, vision_config=vision, image_token_id=3, video_token_id=4)
            | projector
            | tied
        )

    def randomise(self, name: str, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        values = super().randomise(name, like, generator)
        is_last_norm = name.endswith("model.norm.weight")  # It alone is not zero-centred.
        return values + 1 if is_last_norm else values


class Step(Recipe):
    def nest(self, text: Options, vision: Options) -> Options:
        tied = dict(tie_word_embeddings=text["tie_word_embeddings"])
        return dict(text_config=text, vision_config=vision, image_token_id=3) | tied

    def save_skeleton(self, family: str, options: Options, out: Path) -> Any:
        """transformers saves its own spelling of the config, which Megatron-Bridge does not read."""
        config = super().save_skeleton(family, json.loads(json.dumps(options)), out)
        text: Options = options | dict(model_type="step3p5", dtype="bfloat16")
        text["num_attention_groups"] = text.pop("num_key_value_heads")
        sizes = {key: text[key] for key in ("num_attention_groups", "head_dim")}
        text["attention_other_setting"] = sizes | text["attention_other_setting"]
        released = text
        if vision := text.pop("vision_config", None):
            released = self.nest(text, STEP_TOWER | vision) | dict(model_type=family, dtype="bfloat16")
        path = out / "config.json"
        released["architectures"] = json.loads(path.read_text())["architectures"]
        path.write_text(json.dumps(released, indent=2))
        return config

    def mtp(self, config: Any, tensors: Tensors) -> Tensors:
        """Each has the attention of its kind and a dense MLP, but not the releases' own output layer."""
        hidden, width = config.hidden_size, config.intermediate_size
        found: Tensors = {}
        matrix = torch.empty(width, hidden, dtype=torch.bfloat16)
        for number, kind in enumerate(config.mtp_layer_types or [], config.num_hidden_layers):
            like = under(f"model.layers.{config.layer_types.index(kind)}.", tensors)
            layer = {
                name: t for name, t in like.items() if name.startswith("self_attn") or "layernorm" in name
            }
            layer |= {"mlp.gate_proj.weight": matrix, "mlp.up_proj.weight": matrix}
            layer |= {"mlp.down_proj.weight": matrix.T}
            layer |= mtp_joint(hidden, "eh_proj", "enorm", "hnorm", "transformer.shared_head.norm")
            found |= numbered("model.layers", range(number, number + 1), layer)
        return found

    def randomise(self, name: str, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        return super().randomise(name.replace("router_bias", "expert_bias"), like, generator)


class Llama4(Recipe):
    def nest(self, text: Options, vision: Options) -> Options:
        tokens = dict(image_token_index=3, boi_token_index=4, eoi_token_index=5)
        return (
            dict(text_config=text, vision_config=vision, tie_word_embeddings=text["tie_word_embeddings"])
            | tokens
        )


RECIPES = {
    "llama4": Llama4(LLAMA4 | dict(vision_config=LLAMA4_TOWER)),
    "llama4_text": Llama4(LLAMA4),
    "muse_glimmer": Muse(MUSE | dict(vision_config=MUSE_TOWER), zero_centred=True),
    "muse_glimmer_text": Muse(MUSE, zero_centred=True),
    "step3p5": Step(STEP, zero_centred=True),
    "step3p7": Step(STEP | dict(vision_config=STEP_TOWER), zero_centred=True),
}
