"""Qwen4: gated residual streams, a block indexer, and but for the dense one an n-gram table."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers

from .qwen import QWEN3_5, Qwen35, Qwen35Moe
from .recipe import Tensors, last_attention_layer, numbered, under
from .sizes import SHARED_MOE, Options

# With few index heads, scores tie at zero at the cut and the logits depend on how ties are broken.
QWEN4: Options = QWEN3_5 | dict(
    mtp_num_hidden_layers=0,
    output_gate_type="sigmoid",
    hc_count=3,
    hc_lowrank=10,
    indexer_n_heads=24,
    indexer_kv_heads=1,
    indexer_head_dim=14,
    indexer_budget=12,
    indexer_compress_ratio=4,
)
# Tables of 456 and 600 rows, each with a shorter last part. The tests' tokens have the one that ends a text.
N_GRAMS: Options = dict(
    ple_layer_ids=[1, 3],
    ple_embed_dim=40,
    ple_conv_kernel_size=5,
    ngram_size=3,
    heads_per_ngram=2,
    ngram_vocab_size_base=107,
    make_ngram_vocab_size_divisible_by=8,
    split_ngram_parts=7,
    eos_token_id=17,
)
# transformers takes 10 experts for a token unless it is told otherwise.
QWEN4_MOE: Options = QWEN4 | SHARED_MOE | N_GRAMS | dict(num_experts=10)


class Qwen4(Qwen35):
    def mtp(self, config: Any, tensors: Tensors) -> Tensors:
        if not (count := config.mtp_num_hidden_layers):
            return {}
        hidden, last = config.hidden_size, last_attention_layer(tensors)
        norm = torch.empty(hidden, dtype=torch.bfloat16)
        mixer = under(re.sub(r"layers\.\d+", "hyper_connection_mixer", last), tensors)
        return (
            numbered("mtp.layers", range(count), under(last, tensors))
            | {f"mtp.hyper_connection_mixer.{name}": tensor for name, tensor in mixer.items()}
            | {f"mtp.fc_{name}.weight": norm.repeat(hidden, 1) for name in ("embedding", "hidden")}
            | {"mtp.pre_fc_norm_embedding.weight": norm}
            | {"mtp.pre_fc_norm_hidden.weight": norm.repeat(config.hc_count)}
        )

    def randomise(self, name: str, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        if not like.is_floating_point():  # The hash's constants.
            return like
        # Streams are averaged before these, which would leave their gates near a half.
        gain = 4 if re.search("input_mix_weight|block_inject_weight", name) else 1
        return gain * super().randomise(name, like, generator)


class Qwen4Moe(Qwen4, Qwen35Moe):
    def as_released(self, name: str, like: torch.Tensor, config: Any) -> Tensors:
        # Unlike Qwen3.5's, the experts of an MTP layer are fused too.
        nested = super().as_released(f"model.{name}", like, config)
        return {name.removeprefix("model."): tensor for name, tensor in nested.items()}


RECIPES = {
    "qwen4_exp": Qwen4Moe(QWEN4_MOE, zero_centred=True),
    "qwen4": Qwen4(QWEN4, zero_centred=True),
    "qwen4_moe": Qwen4Moe(QWEN4_MOE, zero_centred=True),
}


@torch.no_grad()
def mtp_logits(folder: Path, tokens: list[int]) -> torch.Tensor:
    """Those of the first MTP layer, at the positions and with the next tokens that `zoo forward` takes."""
    from transformers.modeling_layers import MtpModel

    loading = dict(dtype=torch.float32, attn_implementation="eager")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, **loading)
    streams: list[torch.Tensor] = []
    model.get_decoder().layers[-1].register_forward_hook(lambda _, __, output: streams.append(output))
    model(input_ids=torch.tensor([tokens]), use_cache=False)
    draft = MtpModel.from_pretrained(model)
    draft.layers[0].hnorm.group_size = None  # vLLM and SGLang have one norm over all streams.
    positions, ahead = torch.arange(len(tokens))[None], torch.tensor([[*tokens[1:], 0]])
    return model.lm_head(draft.forward_layer(0, streams[0], positions, None, input_ids=ahead))[0]
