"""MiMo-V2-Flash: values narrower than keys, and KV heads, sinks and RoPE by kind of layer."""

import json

import pytest
import torch
from safetensors.torch import load_file

from adapters import TOKENS, assert_close, load, logits
from support import assert_same, bridge_judge, copy_of, read_hf, refused, tiny, write_hf, zoo, zoo_json
from verifying import to_dist, verify

FAMILY = "mimo_v2_flash"
LOCAL, GLOBAL = "sliding_attention", "full_attention"
OTHER = dict(
    layer_types=[LOCAL, GLOBAL, LOCAL, LOCAL],
    mlp_layer_types=["sparse", "dense", "sparse", "dense"],
    v_head_dim=28,
    attention_bias=True,
    attention_value_scale=None,
    routed_scaling_factor=2.0,
    rope_parameters={
        LOCAL: dict(rope_type="default", rope_theta=300.0, partial_rotary_factor=0.5),
        GLOBAL: dict(rope_type="default", rope_theta=700.0, partial_rotary_factor=0.5),
    },
)
# The heads of the release, on which its FP8 blocks depend.
HEADS = dict(hidden_size=256, num_attention_heads=4, head_dim=192, v_head_dim=128, moe_intermediate_size=256)


def forward(model, tmp_path):
    out, tokens = tmp_path / "logits.safetensors", ",".join(map(str, TOKENS[0].tolist()))
    zoo("forward", model, "--tokens", tokens, "--device", "cpu", "--out", out)
    return load_file(out)["logits"].clone()


def assert_both_passes(hf, like, tmp_path):
    dist = to_dist(hf, tmp_path / "dist", "--tp", 2, "--pp", 2)
    for model in (hf, dist):
        assert_close(forward(model, tmp_path), logits(load(like), TOKENS[:1])[0])
    verify(hf, dist)


@pytest.mark.slow
def test_other_sizes_and_switches(tmp_path):
    assert_both_passes(tiny(FAMILY, **OTHER), tiny(FAMILY, **OTHER), tmp_path)


def test_the_releases_keys_say_what_those_of_transformers_do(tmp_path):
    hf = copy_of(tiny(FAMILY), tmp_path / "hf")
    config = json.loads((hf / "config.json").read_text())
    for key in ("layer_types", "mlp_layer_types", "rope_parameters", "rms_norm_eps"):
        del config[key]
    (hf / "config.json").write_text(
        json.dumps(config | dict(attention_chunk_size=4, routed_scaling_factor=None))
    )
    assert zoo_json("args", hf)["warnings"] == []
    assert_both_passes(hf, tiny(FAMILY), tmp_path)


@pytest.mark.parametrize(
    "config", [dict(swa_head_dim=16), dict(add_full_attention_sink_bias=True), dict(n_shared_experts=1)]
)
def test_what_bridge_cannot_build_is_refused(config, tmp_path):
    hf, out = copy_of(tiny(FAMILY), tmp_path / "hf", **config), tmp_path / "out"
    refused("convert", "hf-to-dist", hf, out, output=out, saying=next(iter(config)).split("_", 2)[-1])


def as_released(to):
    """FP8 in which a global layer's blocks run on from each head's keys into its values, and those values."""
    source, generator = tiny(FAMILY, **HEADS, intermediate_size=256), torch.Generator().manual_seed(0)
    plain, packed = read_hf(source), read_hf(source)

    def draw(rows, columns):
        codes = torch.randint(-15, 16, (rows, columns), generator=generator).float()
        scales = 2.0 ** torch.randint(-10, -5, (-(-rows // 128), columns // 128), generator=generator)
        values = codes * scales.repeat_interleave(128, 0)[:rows].repeat_interleave(128, 1)
        return codes.to(torch.float8_e4m3fn), scales, values.bfloat16()

    for name in [name for name in plain if name.endswith("_proj.weight") and "eh_proj" not in name]:
        packed[name], packed[f"{name}_scale_inv"], plain[name] = draw(*plain[name].shape)
    for attention in ("model.layers.0.self_attn", "model.layers.3.self_attn"):
        codes, scales, values = zip(*(draw(192 + 128, 256) for _ in range(2)), strict=True)
        for module, rows, blocks in [("k", slice(192), slice(2)), ("v", slice(192, None), slice(2, None))]:
            name = f"{attention}.{module}_proj.weight"
            packed[name] = torch.cat([head[rows] for head in codes])
            packed[f"{name}_scale_inv"] = torch.cat([head[blocks] for head in scales])
            plain[name] = torch.cat([head[rows] for head in values])
    block = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])
    return write_hf(copy_of(source, to, quantization_config=block), packed), plain


def test_fp8_blocks_that_span_keys_and_values(tmp_path):
    release, plain = as_released(tmp_path / "release")
    zoo("dequantize", release, tmp_path / "plain", "--no-sync")
    assert_same(read_hf(tmp_path / "plain"), plain)
    verify(release, to_dist(release, tmp_path / "dist"), "--weights-only")


@pytest.mark.slow
def test_bridge_computes_the_window_of_the_run_config(bridge, tmp_path):
    hf = tiny(FAMILY, sliding_window=5, sliding_window_size=4)  # As transformers 5.23 saves it.
    dist = to_dist(hf, tmp_path / "dist", "--trainer", "bridge")
    assert "logits agree" in bridge_judge(bridge, "autoload", dist, "--hf", hf)
