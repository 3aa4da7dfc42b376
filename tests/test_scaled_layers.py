"""Gemma 4's layers: heads by kind, keys as values, shared keys, per-layer embeddings, parallel experts."""

import json

import pytest
import torch
from safetensors.torch import load_file

from adapters import TOKENS, assert_close, load, logits
from support import (
    MAPPINGS,
    assert_same,
    bridge_judge,
    copy_of,
    read_dist,
    read_hf,
    refused,
    tiny,
    write_hf,
    zoo,
    zoo_json,
)
from verifying import edited, to_dist, verify

TEXT = TOKENS[:1] + 7 * (TOKENS[:1] < 7)  # Lower ids stand for images and sounds.
LOCAL, GLOBAL = "sliding_attention", "full_attention"
AUDIO = dict(
    hidden_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    subsampling_conv_channels=[8, 4],
    output_proj_dims=12,
)
# As the small releases are: dense, with both towers. Its layers are stacked.
SMALL = dict(
    enable_moe_block=False,
    vocab_size=256,
    vocab_size_per_layer_input=256,
    hidden_size_per_layer_input=10,
    num_kv_shared_layers=3,
    num_hidden_layers=7,
    layer_types=[LOCAL, LOCAL, GLOBAL, LOCAL, LOCAL, LOCAL, GLOBAL],
    audio_config=AUDIO,
    vision_config=dict(use_clipped_linears=True, standardize=False),
)
ROPE = {
    LOCAL: dict(rope_type="default", rope_theta=300.0),
    GLOBAL: dict(rope_type="proportional", rope_theta=700.0, partial_rotary_factor=0.5),
}
OTHER_EXPERTS = dict(
    attention_k_eq_v=False,
    final_logit_softcapping=None,
    rope_parameters=ROPE,
    layer_types=[GLOBAL, LOCAL, LOCAL, GLOBAL],
    top_k_experts=3,
    head_dim=8,
    rms_norm_eps=1e-5,  # Megatron-Bridge has no other for the norm after attention.
)
VARIANTS = {"small": SMALL, "other experts": OTHER_EXPERTS}
HEADS = dict(head_dim=24, num_key_value_heads=1)
SHARING = "model.layers.3.self_attn."


def forward(model, tmp_path, *options):
    out, tokens = tmp_path / "logits.safetensors", ",".join(map(str, TEXT[0].tolist()))
    zoo("forward", model, "--tokens", tokens, "--device", "cpu", "--out", out, *options)
    return load_file(out)["logits"].clone()


def expected(model):
    return logits(load(model), TEXT)[0]


def with_text_config(model, to, **values):
    config = json.loads((model / "config.json").read_text())
    return copy_of(model, to, text_config=config["text_config"] | values)


@pytest.mark.parametrize("name", VARIANTS)
def test_both_passes_at_other_sizes_and_switches(name, tmp_path):
    hf = tiny("gemma4", **VARIANTS[name])
    dist = to_dist(hf, tmp_path / "dist", "--tp", 2, "--pp", 2)
    for model in (hf, dist):
        assert_close(forward(model, tmp_path), expected(hf))
    zoo("convert", "dist-to-hf", dist, tmp_path / "back", "--no-sync")
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        dict(hidden_size_per_layer_input=10, vocab_size_per_layer_input=200, num_kv_shared_layers=2),
        dict(attention_bias=True),
        dict(hidden_activation="silu"),
        dict(rope_parameters=ROPE | {GLOBAL: ROPE[GLOBAL] | dict(factor=4.0)}),
    ],
)
def test_what_bridge_cannot_build_is_computed_and_not_converted(options, tmp_path):
    hf, out = tiny("gemma4", **options), tmp_path / "out"
    assert_close(forward(hf, tmp_path), expected(hf))
    refused("convert", "hf-to-dist", hf, out, output=out, saying="Megatron")


def test_global_layers_hold_their_keys_again_as_values(tmp_path):
    hf, (dist, _) = read_hf(tiny("gemma4")), read_dist(to_dist(tiny("gemma4"), tmp_path / "dist"))
    queries, keys = (hf[f"model.language_model.layers.3.self_attn.{name}_proj.weight"] for name in "qk")
    stack = dist["language_model.decoder.layers.self_attention_global.linear_qkv.weight"]
    assert len(stack) == 2 and torch.equal(stack[1], torch.cat([queries, keys, keys]))


def test_what_transformers_saves_lacks_the_unused_keys_and_stays_so(tmp_path):
    hf = tmp_path / "hf"
    load(tiny("gemma4_text"), torch.bfloat16).save_pretrained(hf)
    assert f"{SHARING}k_proj.weight" in read_hf(tiny("gemma4_text")).keys() - read_hf(hf).keys()
    dist = to_dist(hf, tmp_path / "dist")
    for model in (hf, dist):
        assert_close(forward(model, tmp_path), expected(hf))
    stored = read_dist(dist)[0]
    groups = stored["decoder.layers.3.self_attention_global.linear_qkv.weight"].view(2, 5 * 24, -1)
    assert groups[:, 3 * 24 :].eq(0).all()
    assert stored["decoder.layers.3.self_attention_global.k_layernorm.weight"].eq(1).all()
    zoo("convert", "dist-to-hf", dist, tmp_path / "back", "--no-sync")
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))
    verify(hf, dist)
    zoo("quantize", hf, tmp_path / "int8", "--int8", "--no-sync")
    assert f"{SHARING}k_proj.weight" not in read_hf(tmp_path / "int8")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("[G*(q:R*D + k:D + v:D) @tp, H] spare v = k", "[G*(q:R*D + v:D + k:D) @tp, H] spare v = 0"),
        ("param router.scale [H]", "param router.scale [H] minus 1"),
    ],
)
def test_a_wrong_layout_fails(right, wrong, tmp_path):
    text, mapping = MAPPINGS["gemma4_layers"].read_text(), tmp_path / "gemma4_layers.zoo"
    assert right in text
    mapping.write_text(text.replace(right, wrong))
    options = ["--mapping", mapping]
    verify(tiny("gemma4"), to_dist(tiny("gemma4"), tmp_path / "dist", *options), *options, passes=False)


@pytest.mark.parametrize(
    ("config", "saying"),
    [
        (dict(use_bidirectional_attention="all"), "use_bidirectional_attention"),
        (dict(per_layer_config={"1": HEADS | dict(sliding_window=2), "3": HEADS}), "per_layer_config"),
        (dict(num_kv_shared_layers=3), "num_kv_shared_layers"),
    ],
)
def test_what_cannot_be_computed_is_refused(config, saying, tmp_path):
    hf, out = with_text_config(tiny("gemma4"), tmp_path / "hf", **config), tmp_path / "out"
    refused("forward", hf, "--tokens", 1, "--out", out, output=out, saying=saying)
    done = zoo("convert", "hf-to-dist", hf, out, status=None)
    assert saying in done.stderr, done.stderr


def test_calibration_carries_what_layers_leave_for_later_ones(tmp_path):
    """The last layer's scales are those of the inputs that it has in transformers."""
    hf, text, out = tiny("gemma4_text"), tmp_path / "text.jsonl", tmp_path / "out"
    text.write_text("".join(f"{row}\n" for row in TOKENS.tolist()))
    data = ["--calibration", text, "--samples", 2, "--seq-len", TOKENS.shape[1]]
    zoo("quantize", hf, out, "--no-sync", "--fp8", "--strategy", "channel", *data)
    model, largest = load(hf), {}
    for name in (f"{SHARING}o_proj", "model.layers.3.per_layer_projection"):
        record = lambda _, inputs, name=name: largest.update({name: inputs[0].abs().max()})  # noqa: E731
        model.get_submodule(name).register_forward_pre_hook(record)
    logits(model)
    for name, value in largest.items():
        assert read_hf(out)[f"{name}.input_scale"].item() * 448 == pytest.approx(value.item(), rel=1e-2)


def test_modelopts_nvfp4_converts_as_its_values(published_configs, tmp_path):
    """As NVIDIA's release of the 31B has it: only the MLPs, with scales of their inputs."""
    source = tiny("gemma4", enable_moe_block=False)
    plain, packed, generator = read_hf(source), read_hf(source), torch.Generator().manual_seed(0)
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in plain if "language_model" in name and ".mlp." in name]:
        rows, columns = plain[name].shape
        codes = torch.randint(16, (rows, columns), generator=generator)
        scales = 2.0 ** torch.randint(-2, 2, (rows, columns // 16), generator=generator)
        plain[name] = (torch.cat([grid, -grid])[codes] * scales.repeat_interleave(16, 1) / 32).bfloat16()
        packed[name] = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
        packed[f"{name}_scale"] = scales.to(torch.float8_e4m3fn)
        packed[f"{name}_scale_2"] = torch.tensor(1 / 32)
        packed[name.replace("weight", "input_scale")] = torch.tensor(0.01)
    published = json.loads((published_configs / "more" / "aic.nvidia--Gemma-4-31B-IT-NVFP4.json").read_text())
    release = copy_of(source, tmp_path / "release", quantization_config=published["quantization_config"])
    write_hf(release, packed)
    verify(release)
    dist = to_dist(release, tmp_path / "dist")
    plain = write_hf(copy_of(source, tmp_path / "plain"), plain)
    assert_same(read_dist(dist)[0], read_dist(to_dist(plain, tmp_path / "expected"))[0])
    verify(release, dist)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["aic.google--gemma-4-26B-A4B", "aic.nvidia--Gemma-4-31B-IT-NVFP4"])
def test_a_published_config_has_the_shapes_of_transformers(name, published_configs):
    import transformers

    path = published_configs / "more" / f"{name}.json"
    with torch.device("meta"):
        model = transformers.Gemma4ForConditionalGeneration(transformers.Gemma4Config.from_json_file(path))
    shapes = {
        key: list(tensor.shape) for key, tensor in model.state_dict().items() if key != "lm_head.weight"
    }
    listed = zoo_json("inspect", path, "--tensors")["tensors"]
    assert {key: tensor["shape"] for key, tensor in listed.items()} == shapes


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_bridge_builds_other_sizes_and_zoo_reads_its_save(name, bridge, tmp_path):
    hf = tiny("gemma4", **VARIANTS[name])
    dist = to_dist(hf, tmp_path / "dist", "--trainer", "bridge")
    assert "logits agree" in bridge_judge(bridge, "autoload", dist, "--hf", hf)
    bridge_judge(bridge, "import", hf, tmp_path / "saved")
    assert verify(hf, tmp_path / "saved")["forward"]


@pytest.mark.slow
def test_bridge_takes_the_unified_models_text_for_a_dense_gemma_4(bridge, tmp_path):
    whole = tiny("gemma4_unified", vocab_size=256)
    config = json.loads((whole / "config.json").read_text())["text_config"]
    config |= dict(
        model_type="gemma4_text", architectures=["Gemma4ForCausalLM"], hidden_size_per_layer_input=0
    )
    text = {
        name.replace(".language_model", ""): t for name, t in read_hf(whole).items() if "language" in name
    }
    twin = write_hf(copy_of(whole, tmp_path / "twin"), text)
    (twin / "config.json").write_text(json.dumps(config))
    assert_close(expected(twin), expected(whole))
    assert "logits agree" in bridge_judge(
        bridge, "check", twin, to_dist(whole, tmp_path / "dist", "--text-only")
    )


def test_a_clipped_layer_may_have_open_bounds(tmp_path):
    """transformers starts them so. The other infinity, or a NaN, is still damage."""
    made, out = tiny("gemma4", **SMALL), tmp_path / "out"
    ends = {"_min": -torch.inf, "_max": torch.inf}
    bounds = {n: torch.full_like(t, ends[n[-4:]]) for n, t in read_hf(made).items() if n[-4:] in ends}
    hf = edited(made, tmp_path / "hf", lambda _: bounds)
    dist = to_dist(hf, tmp_path / "dist", "--trainer", "bridge", "--dtype", "f32")
    zoo("quantize", hf, tmp_path / "fp8", "--fp8")
    for models in ([hf], [dist], [hf, dist], [hf, tmp_path / "fp8"]):
        verify(*models, "--weights-only")
    name = min(bounds)
    for place, value in enumerate([-bounds[name], bounds[name] * 0]):
        bad = write_hf(copy_of(hf, tmp_path / f"bad{place}"), read_hf(hf) | {name: value})
        for models in ([bad], [bad, bad], [hf, bad]):
            assert name in json.dumps(verify(*models, "--weights-only", passes=False))
        refused("quantize", bad, out, "--fp8", output=out, saying=name)
