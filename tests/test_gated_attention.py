"""Attention with a gate of its own, norms without weights or chunks: Muse Glimmer, Step and Llama 4."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from adapters import load
from support import MAPPINGS, assert_same, copy_of, read_dist, read_hf, refused, tiny, write_hf, zoo, zoo_json
from test_families import write_hollow
from test_forward import TOKENS, TOLERANCE, error, reference
from verifying import edited, to_dist, verify

slow = pytest.mark.slow
LLAMA3 = dict(
    rope_type="llama3",
    factor=2.0,
    low_freq_factor=1.0,
    high_freq_factor=32.0,
    original_max_position_embeddings=64,
)
QKV = "decoder.layers.1.self_attention.linear_qkv.weight"
OWN_HEAD = "model.layers.4.transformer.shared_head.output.weight"


def forward(model, tmp_path, name="logits"):
    out = tmp_path / "logits.safetensors"
    zoo("forward", model, "--tokens", ",".join(map(str, TOKENS)), "--device", "cpu", "--out", out)
    return load_file(out)[name].clone()


def to_hf(dist, out, *options):
    zoo("convert", "dist-to-hf", dist, out, "--no-sync", *options)
    return read_hf(out)


def assert_both_passes_are_transformers(hf, tmp_path, *options):
    dist = to_dist(hf, tmp_path / "dist", *options)
    for model in (hf, dist):
        assert error(forward(model, tmp_path), reference(hf)) <= TOLERANCE
    assert verify(hf, dist, "--seq-len", 24)["forward"]
    assert_same(to_hf(dist, tmp_path / "back"), read_hf(hf))


SWITCHES = [
    ("step3p5", dict(rope_scaling=LLAMA3, yarn_only_types=["full_attention"], attention_output_gate=False)),
    ("step3p5", dict(rope_theta=300.0, partial_rotary_factors=None, query_pre_attn_scalar=9)),
    (
        "step3p5",
        dict(layer_types=["sliding_attention"] * 6, rope_theta=300.0, partial_rotary_factors=[0.5] * 6),
    ),
    ("step3p7", dict(moe_layers_enum=[0, 2], moe_top_k=1, tie_word_embeddings=True, num_key_value_heads=1)),
    ("muse_glimmer", dict(num_hidden_layers=6, tie_word_embeddings=True, num_key_value_heads=3, head_dim=10)),
    ("muse_glimmer", dict(layer_rope_theta=[0, 10000, 0, 10000], layer_types=["full_attention"] * 4)),
    (
        "llama4",
        dict(use_qk_norm=False, attn_temperature_tuning=False, moe_layers=[0, 1], intermediate_size=48),
    ),
    ("llama4_text", dict(layer_types=["chunked_attention"] * 3 + ["full_attention"], intermediate_size=24)),
    ("llama4_text", dict(rope_parameters=LLAMA3 | dict(rope_theta=500.0, high_freq_factor=1.0))),
]


@pytest.mark.parametrize(("family", "config"), SWITCHES)
def test_other_sizes_and_switches(family, config, tmp_path):
    assert_both_passes_are_transformers(tiny(family, **config), tmp_path)


@pytest.mark.parametrize("family", ["muse_glimmer", "step3p5"])
def test_the_megatron_pass_reads_bridges_run_config(family, tmp_path):
    assert_both_passes_are_transformers(tiny(family), tmp_path, "--trainer", "bridge", "--tp", 2)


@pytest.mark.parametrize("family", ["llama4", "muse_glimmer", "step3p7"])
def test_per_rank_files(family, tmp_path):
    ranks = to_dist(tiny(family), tmp_path / "ranks", "--format", "legacy", "--tp", 2, "--pp", 2)
    assert verify(tiny(family), ranks, "--seq-len", 24)["forward"]


@pytest.mark.parametrize(("family", "twin"), [("muse_glimmer", "muse_glimmer_text"), ("step3p7", "step3p5")])
def test_a_text_model_cut_out_gives_the_logits_of_the_whole(family, twin, tmp_path):
    """transformers has no class with an output layer for these, so this checks tools/judge's too."""
    whole = tiny(family)
    config = json.loads((whole / "config.json").read_text())["text_config"]
    tensors = {k.replace(".language_model.", "."): t for k, t in read_hf(whole).items() if "vi" not in k}
    text = write_hf(copy_of(whole, tmp_path / "text"), tensors)
    (text / "config.json").write_text(json.dumps(config))
    assert config["model_type"] == twin
    assert error(reference(text), reference(whole)) <= 1e-6
    assert error(forward(text, tmp_path), reference(whole)) <= TOLERANCE


def test_chunks_in_sequences_side_by_side(tmp_path):
    """Calibration runs its samples together. The largest input of a layer is that of either sample alone."""

    def scales(*samples):
        text, out = tmp_path / "text.jsonl", tmp_path / f"out{len(samples)}-{samples[0][0]}"
        text.write_text("".join(f"{sample}\n" for sample in samples))
        options = ["--calibration", text, "--samples", len(samples), "--seq-len", 20, "--strategy", "tensor"]
        zoo("quantize", tiny("llama4_text"), out, "--no-sync", "--fp8", *options)
        found = read_hf(out)
        return torch.cat(
            [found[name].flatten() for name in sorted(found) if name.endswith("o_proj.input_scale")]
        )

    first, second = TOKENS[:20], TOKENS[20:40]
    torch.testing.assert_close(scales(first, second), torch.maximum(scales(first), scales(second)))


@pytest.mark.parametrize("in_memory", [False, pytest.param(True, marks=slow)])
def test_step_as_transformers_saves_and_holds_it(in_memory, tmp_path):
    model, hf = load(tiny("step3p7")), tmp_path / "hf"
    model.save_pretrained(hf)
    if in_memory:
        write_hf(hf, model.state_dict())
    assert "per_layer_config" in (hf / "config.json").read_text()
    assert zoo_json("args", hf)["warnings"] == []
    assert_both_passes_are_transformers(hf, tmp_path)
    released = to_dist(tiny("step3p7"), tmp_path / "released", "--no-mtp", "--dtype", "f32")
    assert_same(read_dist(tmp_path / "dist")[0], read_dist(released)[0])


@torch.no_grad()
def test_steps_mtp_layer_is_transformers_layer_of_its_kind(tmp_path):
    hf = tiny("step3p5")
    stored, model = read_hf(hf), load(hf)
    weight = {k.removeprefix("model.layers.4."): t.float() for k, t in stored.items() if ".layers.4." in k}
    # A model whose only layer is the MTP layer.
    config = json.loads((hf / "config.json").read_text())
    config |= dict(num_hidden_layers=1, num_nextn_predict_layers=0, layer_types=["sliding_attention"])
    config |= dict(
        rope_theta=1000.0, partial_rotary_factors=None, moe_layers_enum="", swiglu_limits_shared=None
    )
    one = type(model.model)(transformers.AutoConfig.for_model(**config))
    assert not one.layers[0].load_state_dict(weight, strict=False).missing_keys
    one.norm.weight.copy_(weight["transformer.shared_head.norm.weight"])

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, [48], 1 + weight[f"{name}.weight"], 1e-6)

    ids = torch.tensor([TOKENS])
    hidden = model.model(ids, use_cache=False).last_hidden_state[:, :-1]
    joined = torch.cat([norm(model.model.embed_tokens(ids[:, 1:]), "enorm"), norm(hidden, "hnorm")], -1)
    last = one(inputs_embeds=joined @ weight["eh_proj.weight"].T, use_cache=False).last_hidden_state
    assert error(forward(hf, tmp_path, "mtp_logits.0")[:-1], model.lm_head(last)[0]) <= TOLERANCE


def test_steps_own_mtp_heads_are_left_out_and_come_back_from_the_origin(tmp_path):
    hf = edited(
        tiny("step3p5"), tmp_path / "hf", lambda tensors: {OWN_HEAD: tensors["lm_head.weight"].flip(0)}
    )
    dist = tmp_path / "dist"
    assert "shared_head.output" in str(zoo_json("convert", "hf-to-dist", hf, dist, "--no-sync"))
    assert "mtp_heads" in str(verify(hf, dist, "--seq-len", 24)["not_proved"])
    zoo("convert", "dist-to-hf", dist, tmp_path / "back", "--origin", hf, status=2)
    assert_same(to_hf(dist, tmp_path / "back", "--origin", hf, "--add-missing"), read_hf(hf))


def test_gates_that_training_moved_apart_are_refused(tmp_path):
    hf, out = tiny("step3p5"), tmp_path / "out"
    tensors = read_dist(to_dist(hf, tmp_path / "dist"))[0]
    gates = tensors[QKV].view(2, 12, 16, 48)[:, 5:10]
    assert torch.equal(gates[:, :, 9].flatten(0, 1), read_hf(hf)["model.layers.1.self_attn.g_proj.weight"])
    gates[1, 4, 15, 47] += 1
    trained = tmp_path / "trained"
    torch.distributed.checkpoint.save(tensors, checkpoint_id=trained, no_dist=True)
    (trained / "metadata.json").write_text('{"sharded_backend": "torch_dist", "sharded_backend_version": 1}')
    done = zoo("convert", "dist-to-hf", trained, out, "--origin", hf, status=2)
    assert "16 copies of model.layers.1.self_attn.g_proj.weight" in done.stderr and not out.exists()


def test_steps_stacked_fp8_converts_as_its_values(tmp_path):
    """As released: the three stacks of experts, each with a scale for every block of every expert."""
    source = tiny("step3p5", hidden_size=192, moe_intermediate_size=256)
    plain, packed = read_hf(source), read_hf(source)
    generator = torch.Generator().manual_seed(0)
    for name in [name for name, tensor in plain.items() if tensor.ndim == 3]:
        codes = (16 * plain[name]).to(torch.float8_e4m3fn)
        scales = 2.0 ** torch.randint(-6, -2, (4, 2, 2), generator=generator)
        each = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[
            :, : codes.shape[1], : codes.shape[2]
        ]
        plain[name] = (codes.float() * each).bfloat16()
        packed |= {name: codes, f"{name}_scale_inv": scales}
    matrices = [name for name, tensor in plain.items() if tensor.ndim == 2]
    block = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])
    block["modules_to_not_convert"] = [name.removesuffix(".weight") for name in matrices]
    release = write_hf(copy_of(source, tmp_path / "release", quantization_config=block), packed)
    verify(release)
    expected = to_dist(write_hf(copy_of(source, tmp_path / "plain"), plain), tmp_path / "expected")
    assert_same(read_dist(to_dist(release, tmp_path / "dist"))[0], read_dist(expected)[0])
    again = tmp_path / "again"
    zoo("quantize", tmp_path / "plain", again, "--no-sync", "--like", release)
    assert {k: t.shape for k, t in read_hf(again).items()} == {k: t.shape for k, t in packed.items()}
    verify(tmp_path / "plain", again, "--weights-only")


def test_mavericks_fp8_converts_as_its_values(tmp_path):
    """As released: the routed experts one by one, in compressed-tensors' FP8 with a scale for each row."""
    source = tiny("llama4")
    plain, packed = read_hf(source), read_hf(source)
    for name in [name for name in plain if ".experts." in name]:
        codes = (16 * packed.pop(name)).to(torch.float8_e4m3fn)
        scales = 2.0 ** -(torch.arange(codes.shape[2]) % 3 + 3)
        plain[name] = (codes.float() * scales).bfloat16()
        prefix, module = name.rsplit(".", 1)
        modules = ["gate_proj", "up_proj"] if module == "gate_up_proj" else [module]
        for expert, matrix in enumerate(codes.mT):
            parts = zip(modules, matrix.chunk(len(modules)), scales.chunk(len(modules)), strict=True)
            for part, rows, own in parts:
                packed[f"{prefix}.{expert}.{part}.weight"] = rows
                packed[f"{prefix}.{expert}.{part}.weight_scale"] = own[:, None].bfloat16()
    weights = dict(num_bits=8, type="float", symmetric=True, strategy="channel", dynamic=False)
    block = dict(
        quant_method="compressed-tensors", format="float-quantized", quantization_status="compressed"
    )
    block["config_groups"] = dict(group_0=dict(targets=["Linear"], weights=weights))
    block["ignore"] = [
        k.removesuffix(".weight") for k, t in plain.items() if t.ndim == 2 and k.endswith("weight")
    ]
    release = write_hf(copy_of(source, tmp_path / "release", quantization_config=block), packed)
    verify(release)
    expected = to_dist(write_hf(copy_of(source, tmp_path / "plain"), plain), tmp_path / "expected")
    assert_same(read_dist(to_dist(release, tmp_path / "dist"))[0], read_dist(expected)[0])


@pytest.mark.parametrize(
    ("family", "right", "wrong"),
    [
        ("muse_glimmer_text", "q:R*D + gate:R*D", "gate:R*D + q:R*D"),
        ("muse_glimmer_text", " minus 1", ""),
        ("step3p5", "g:R*~D", "g:~D*R"),
        ("llama4", "flag --moe-apply-probs-on-input = true", ""),
    ],
)
def test_the_passes_find_a_wrong_mapping(family, right, wrong, tmp_path):
    mapping = tmp_path / f"{family}.zoo"
    mapping.write_text(MAPPINGS[family].read_text().replace(right, wrong))
    dist = to_dist(tiny(family), tmp_path / "dist", "--mapping", mapping)
    verify(tiny(family), dist, "--mapping", mapping, "--seq-len", 24, passes=False)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("step3p5", dict(norm_expert_weight=False)),
        ("step3p5", dict(moe_router_activation="softmax")),
        ("step3p5", dict(zero_centered=False)),
        ("step3p5", dict(use_rope_layers=[True, False, True, True])),
        ("step3p5", dict(rope_theta=[5.0, 6.0, 7.0, 5.0])),
        ("step3p5", dict(rope_theta=[5.0, "six"])),
        ("step3p5", dict(yarn_only_types=["sliding_attention"], rope_scaling=LLAMA3)),
        ("step3p5", dict(swiglu_limits=[0, 0, 0, -1])),
        ("muse_glimmer_text", dict(layer_rope_theta=[5, 0, 0, 0])),
        ("llama4_text", dict(attention_chunk_size=0)),
        ("qwen3", dict(rope_theta=[5.0] * 4)),
    ],
)
def test_what_is_not_computed_is_refused_by_name(family, config, tmp_path):
    hf, out = copy_of(tiny(family), tmp_path / "hf", **config), tmp_path / "out"
    refused("convert", "hf-to-dist", hf, out, output=out, saying=next(iter(config)))
    refused("forward", hf, "--tokens", "1,2", "--out", out, output=out, saying=next(iter(config)))


@slow
@pytest.mark.parametrize(
    "name",
    [
        "aic.meta-llama--Llama-4-Maverick-17B-128E-Instruct",
        "aic.meta-models--Muse-Glimmer-30B",
        "aic.stepfun-ai--Step-3.7-Flash",
        "ome.llama4_scout_17b_16e",
    ],
)
def test_a_published_config_plans_with_the_shapes_of_transformers(name, published_configs, tmp_path):
    config = json.loads((published_configs / "more" / f"{name}.json").read_text())
    # The keeper of Step's config took out its nesting.
    nested = config if "text_config" in config else dict(model_type="step3p7", text_config=config)
    with torch.device("meta"):
        settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(nested)))
        model = transformers.AutoModelForImageTextToText.from_config(settings)
    write_hollow(tmp_path / "hf", config, {key: tensor.shape for key, tensor in model.state_dict().items()})
    to_dist(tmp_path / "hf", tmp_path / "out", "--dry-run", "--tp=2")


@pytest.mark.parametrize("has_norms", [True, False])
def test_a_note_on_the_gain_of_yarn_that_llama4s_norm_removes(has_norms, tmp_path):
    yarn = dict(rope_type="yarn", rope_theta=500.0, factor=4.0, original_max_position_embeddings=32)
    hf = copy_of(tiny("llama4_text"), tmp_path / "hf", rope_parameters=yarn, use_qk_norm=has_norms)
    report = zoo_json("convert", "hf-to-dist", hf, tmp_path / "dist", "--dry-run")
    assert ("keeps a gain" in json.dumps(report)) == has_norms
