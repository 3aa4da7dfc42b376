"""DeepSeek-V4, with the release's names on disk."""

import re
from typing import Any

import torch

from .recipe import Recipe, Tensors, numbered, under
from .sizes import Options

DEEPSEEK_V4: Options = dict(
    intermediate_size=20,  # transformers takes it for moe_intermediate_size.
    moe_intermediate_size=20,
    n_routed_experts=4,
    num_experts_per_tok=2,
    num_hash_layers=2,
    swiglu_limit=1.5,  # Low enough to clamp.
    num_key_value_heads=1,
    head_dim=24,
    qk_rope_head_dim=12,
    q_lora_rank=28,
    o_groups=2,
    o_lora_rank=10,
    sliding_window=5,
    compress_ratios=[0, 4, 128, 4, 0],
    # With few index heads, scores tie at zero at the top-k cut.
    index_n_heads=32,
    index_head_dim=16,
    index_topk=3,
    hc_mult=3,
    rope_scaling=dict(type="yarn", factor=16, original_max_position_embeddings=2048),
    max_position_embeddings=32768,
)
RENAMED = {"embed_tokens.": "embed.", "hc_head.hc_": "hc_head_", ".attn.norm.": ".attn.kv_norm."}
IN_FP32 = re.compile(r"hc_|attn_sink|\.ape|gate\.bias")


class DeepseekV4(Recipe):
    def mtp(self, config: Any, tensors: Tensors) -> Tensors:
        """A layer with only the window and a learned router, and a collapse of the streams of its own."""
        layer = under("model.layers.0.", tensors)
        layer = {name: t for name, t in layer.items() if not re.search("compressor|indexer|tid2eid", name)}
        norm = layer["attn_norm.weight"]
        layer["ffn.gate.bias"] = torch.empty(config.n_routed_experts)
        layer |= {f"{name}.weight": norm for name in ("enorm", "hnorm", "norm")}
        square = torch.empty(config.hidden_size, config.hidden_size, dtype=torch.bfloat16)
        layer |= {"e_proj.weight": square, "h_proj.weight": square}
        layer |= {f"hc_head_{name}": t for name, t in under("model.hc_head.hc_", tensors).items()}
        return numbered("mtp", range(config.num_nextn_predict_layers), layer)

    def as_released(self, name: str, like: torch.Tensor, config: Any) -> Tensors:
        name = name.removeprefix("model.")
        for saved, released in RENAMED.items():
            name = name.replace(saved, released)
        if name.endswith("tid2eid"):  # `randomise` finds the number of experts here.
            return {name: torch.full_like(like, config.n_routed_experts)}
        if IN_FP32.search(name):
            return {name: like.float()}
        return {name: like.bfloat16()}

    def randomise(self, name: str, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        if name.endswith("tid2eid"):
            tokens, top_k = like.shape
            return torch.rand(tokens, int(like[0, 0]), generator=generator).argsort()[:, :top_k].contiguous()
        if name.endswith(("_base", ".ape")):
            return torch.randn(like.shape, generator=generator)
        return super().randomise(name.replace("gate.bias", "expert_bias"), like, generator)


RECIPES = {
    "deepseek_v4": DeepseekV4(DEEPSEEK_V4),
}
