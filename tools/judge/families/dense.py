"""Text families that are made of the common blocks: EXAONE, OLMo, Granite, DeepSeek-V2 and others."""

from typing import Any

from .recipe import Recipe, Tensors, mtp_joint, numbered, under
from .sizes import DEEPSEEK_MOE, LOCAL_MOE, MLA, MOE, Options

EXAONE: Options = dict(head_dim=16, rms_norm_eps=1e-5, sliding_window=4, sliding_window_pattern=2)
EXAONE_MTP: Options = dict(
    num_nextn_predict_layers=1, mtp_layer_types=["full_attention"], mtp_sliding_windows=[0]
)
EXPERTS: Options = {key: value for key, value in DEEPSEEK_MOE.items() if key != "num_nextn_predict_layers"}
# Megatron rates a group by its share of the top k, so it computes this routing only with a share of one.
GREEDY_GROUPS: Options = dict(
    topk_method="group_limited_greedy", num_experts_per_tok=3, topk_group=2, routed_scaling_factor=3.0
)
SOLAR: Options = dict(
    head_dim=16,
    n_routed_experts=4,
    n_shared_experts=2,
    num_experts_per_tok=2,
    moe_intermediate_size=20,
    routed_scaling_factor=2.5,
)
MULTIPLIERS: Options = dict(
    embedding_multiplier=6.0, attention_multiplier=0.5, residual_multiplier=0.6, logits_scaling=5.0
)


class DenseMtp(Recipe):
    def mtp(self, config: Any, tensors: Tensors) -> Tensors:
        """Under `mtp.`, with an MLP in place of experts."""
        if not (count := getattr(config, "num_nextn_predict_layers", 0)):
            return {}
        hidden, norm = config.hidden_size, tensors["model.norm.weight"]
        up = norm.repeat(config.intermediate_size, 1)
        layer = {name: t for name, t in under("model.layers.0.", tensors).items() if "mlp." not in name}
        layer |= {"mlp.gate_proj.weight": up, "mlp.up_proj.weight": up, "mlp.down_proj.weight": up.T}
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
        return numbered("mtp.layers", range(count), layer) | mtp_joint(hidden, "mtp.fc", *norms)


RECIPES = {
    "arcee": Recipe(dict(head_dim=16)),
    "deepseek_v2": Recipe(MLA | EXPERTS | GREEDY_GROUPS),
    "dots1": Recipe(EXPERTS | dict(head_dim=16, norm_topk_prob=True, routed_scaling_factor=2.5)),
    "exaone4": Recipe(EXAONE),
    "exaone_moe": DenseMtp(EXAONE | MOE | EXAONE_MTP | dict(num_shared_experts=2)),
    "glm": Recipe(dict(head_dim=16, pad_token_id=None)),
    "granite": Recipe(MULTIPLIERS | dict(tie_word_embeddings=True)),
    "granitemoe": Recipe(MULTIPLIERS | LOCAL_MOE),
    "helium": Recipe(dict(head_dim=8, pad_token_id=None)),  # Its o_proj is square, whatever head_dim says.
    "ministral": Recipe(dict(head_dim=16, sliding_window=4)),
    "olmo2": Recipe(),
    "olmo3": Recipe(dict(sliding_window=4)),
    "seed_oss": Recipe(dict(head_dim=16)),
    "smollm3": Recipe(dict(pad_token_id=None, tie_word_embeddings=True, no_rope_layer_interval=3)),
    "solar_open": Recipe(SOLAR),
    "youtu": Recipe(MLA | dict(tie_word_embeddings=True)),
}
