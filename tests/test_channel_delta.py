"""KDA, hyper-connections and an indexer over pools of keys, as GLM-5.3-Flash has them."""

import json
import math

import pytest
import torch
import transformers

from adapters import load
from support import MAPPINGS, assert_same, copy_of, read_dist, read_hf, refused, tiny, write_hf, zoo, zoo_json
from test_families import write_hollow
from test_forward import TOKENS, TOLERANCE, error, forward, reference  # noqa: F401
from verifying import edited, to_dist, verify

# ruff: noqa: F811

FAMILY = "glm5_next"
LAYERS = "model.language_model.layers"
SOFTPLUS = dict(num_heads=2, head_dim=9, short_conv_kernel_size=3, gate_lower_bound=None, safe_gate=False)
OTHERS = {
    "softplus": dict(linear_attn_config=SOFTPLUS, hc_mult=2, hc_eps=0.05, index_kpool=2, index_topk=12),
    "own-keys": dict(
        linear_attn_config=None, linear_num_heads=6, linear_head_dim=5, hc_mult=4, rms_norm_eps=0.1
    ),
    "groups": dict(n_group=4, topk_group=2, n_shared_experts=2, hc_sinkhorn_iters=1, hc_mult=1),
    "sparse-first": dict(layer_types=["full_attention"] * 2 + ["linear_attention"] * 2, index_kpool=9),
}


def with_text_config(model, to, **values):
    config = json.loads((copy_of(model, to) / "config.json").read_text())
    config["text_config"] |= values
    (to / "config.json").write_text(json.dumps(config))
    return to


@pytest.mark.parametrize(
    "name", [name if name == "softplus" else pytest.param(name, marks=pytest.mark.slow) for name in OTHERS]
)
def test_other_sizes_and_switches(name, forward, tmp_path):
    hf = tiny(FAMILY, **OTHERS[name])
    dist = to_dist(hf, tmp_path / "dist", "--tp", 2, "--pp", 2)
    for model in (hf, dist):
        assert error(forward(model)["logits"], reference(hf)) <= TOLERANCE
    assert verify(hf, dist)["forward"]


@torch.no_grad()
def test_a_layers_output_is_all_its_streams(forward):
    outputs, model = [], load(tiny(FAMILY)).model.language_model
    for layer in model.layers:
        layer.register_forward_hook(lambda _module, _inputs, output: outputs.append(output[0][0].flatten(1)))
    model(torch.tensor([TOKENS]), use_cache=False)
    ours = forward(tiny(FAMILY), "--hidden")
    assert ours["embedding"].shape == ours["mtp_hidden.0"].shape == (len(TOKENS), 48)
    assert all(error(ours[f"hidden.{index}"], output) <= TOLERANCE for index, output in enumerate(outputs))


@torch.no_grad()
def test_the_mtp_layer_has_one_stream(forward, tmp_path):
    """transformers has no MTP layer. This one is put together from its modules, as vLLM's is."""
    hf = tiny(FAMILY)
    own = {name.split(".", 4)[4]: t for name, t in read_hf(hf).items() if name.startswith(f"{LAYERS}.4.")}
    in_layer_3 = {
        f"{LAYERS}.3.{name}": t for name, t in own.items() if name.startswith(("self", "mlp", "in", "post"))
    }
    layer = load(edited(hf, tmp_path / "moved", lambda _: in_layer_3)).model.language_model.layers[3]
    model, ids = load(hf), torch.tensor([TOKENS])

    def norm(name, x):
        return torch.nn.functional.rms_norm(x, [48], own[f"{name}.weight"].float(), 1e-6)

    last = model.model.language_model(ids, use_cache=False).last_hidden_state
    embedded = model.get_input_embeddings()(ids.roll(-1))
    x = torch.cat([norm("enorm", embedded), norm("hnorm", last)], -1) @ own["eh_proj.weight"].float().T
    x = x + layer.self_attn(layer.input_layernorm(x), attention_mask=torch.ones_like(ids).bool())[0]
    x = x + layer.mlp(layer.post_attention_layernorm(x))
    expected = model.lm_head(norm("shared_head.norm", x))[0]
    assert error(forward(hf)["mtp_logits.0"][:-1], expected[:-1]) <= TOLERANCE


def test_the_names_that_transformers_has_in_memory(forward, tmp_path):
    state = {name: tensor.bfloat16() for name, tensor in load(tiny(FAMILY)).state_dict().items()}
    assert {f"{LAYERS}.0.attn_hc.fn", f"{LAYERS}.0.self_attn.forget_gate.A_log"} <= state.keys()
    hf = write_hf(with_text_config(tiny(FAMILY), tmp_path / "hf", num_nextn_predict_layers=0), state)
    dist = to_dist(hf, tmp_path / "dist")
    for model in (hf, dist):
        assert error(forward(model)["logits"], reference(hf)) <= TOLERANCE
    zoo("convert", "dist-to-hf", dist, tmp_path / "back", "--no-sync")
    assert_same(read_hf(tmp_path / "back"), state)


@pytest.mark.parametrize(
    ("mapping", "right", "wrong"),
    [
        ("hyper_connections", "[pre:1 + post:1 + res:1]", "[post:1 + pre:1 + res:1]"),
        ("channel_delta", "q: q_conv1d.weight, k: k_conv1d.weight", "k: q_conv1d.weight, q: k_conv1d.weight"),
        (FAMILY, "[H, embedding:H + hidden:H]", "[H, hidden:H + embedding:H]"),
    ],
)
def test_the_pass_finds_a_wrong_layout(mapping, right, wrong, tmp_path):
    path = tmp_path / f"{mapping}.zoo"
    path.write_text(MAPPINGS[mapping].read_text().replace(right, wrong))
    dist = to_dist(tiny(FAMILY), tmp_path / "dist", "--mapping", path)
    report = verify(tiny(FAMILY), dist, "--mapping", path, passes=False)
    assert not report["weights"]["differing"]


def test_per_rank_files_are_cut_as_megatron_cuts_them(tmp_path):
    options = ["--format", "legacy", "--tp", 2, "--pp", 2, "--ep", 2]
    assert verify(tiny(FAMILY), to_dist(tiny(FAMILY), tmp_path / "ranks", *options))["forward"]


def test_what_only_megatrons_mtp_layer_has_is_kept_or_named(tmp_path):
    key = "language_model.mtp.layers.0.mtp_model_layer.layers.1.hyper_connection.alpha_res"
    fresh = to_dist(tiny(FAMILY), tmp_path / "fresh")
    assert read_dist(fresh)[0][key].tolist() == [pytest.approx(0.01)]
    assert "no place" not in str(zoo_json("convert", "dist-to-hf", fresh, tmp_path / "first")["notes"])

    mapping = tmp_path / f"{FAMILY}.zoo"
    mapping.write_text(MAPPINGS[FAMILY].read_text().replace("[1] = 0.01", "[1] = 0.5"))
    trained = to_dist(tiny(FAMILY), tmp_path / "trained", "--mapping", mapping)
    assert "no place" in str(zoo_json("convert", "dist-to-hf", trained, tmp_path / "second")["notes"])
    assert_same(read_hf(tmp_path / "second"), read_hf(tiny(FAMILY)))
    zoo("convert", "reshard", trained, tmp_path / "again", "--tp", 2)
    assert read_dist(tmp_path / "again")[0][key].tolist() == [0.5]


@pytest.mark.parametrize(
    ("statement", "saying"),
    [
        ("initial extra = 1", "shape"),
        ("initial extra.[H].weight [H] = 1", "plain name"),
        ('initial extra [H] = "one"', "must be a number"),
        ("initial decoder.final_layernorm.weight [H] = 1", "mapped twice"),
        ("for l in L { under a <=> b.{l @pp} { initial extra [H] = 1 } }", "stacked"),
    ],
)
def test_a_wrong_initial_tensor_is_refused(statement, saying, tmp_path):
    mapping, out = tmp_path / "llama.zoo", tmp_path / "out"
    mapping.write_text(f"zoo 1\nfamily llama for megatron\ninclude llama\nblock limits {{\n{statement}\n}}\n")
    refused("convert", "hf-to-dist", tiny("llama"), out, "--mapping", mapping, output=out, saying=saying)


@pytest.mark.parametrize(
    "values",
    [
        dict(index_kpool_always_select_tail=False),
        dict(hidden_act="gelu"),
        dict(hc_sinkhorn_iters=10**6),
    ],
    ids=lambda values: next(iter(values)),
)
def test_what_the_pass_does_not_compute_is_refused(values, tmp_path):
    hf, out = with_text_config(tiny(FAMILY), tmp_path / "hf", **values), tmp_path / "out"
    refused("forward", hf, "--tokens", 1, "--out", out, output=out, saying=next(iter(values)))


def test_a_layer_without_its_hyper_connection_is_refused(tmp_path):
    lost = {f"{LAYERS}.2.hc_ffn_{name}": None for name in ("fn", "base", "scale")}
    hf, out = edited(tiny(FAMILY), tmp_path / "hf", lambda _: lost), tmp_path / "out"
    refused("forward", hf, "--tokens", 1, "--out", out, output=out, saying="hc_ffn_base")


def test_calibration_carries_the_streams_from_layer_to_layer(tmp_path):
    hf, text = tiny(FAMILY), tmp_path / "text.jsonl"
    rows = [TOKENS[:32], TOKENS[32:64]]
    text.write_text("".join(f"{row}\n" for row in rows))
    options = ["--fp8", "--strategy", "tensor", "--calibration", text, "--samples", 2, "--seq-len", 32]
    zoo("quantize", hf, tmp_path / "out", "--no-sync", *options)
    model, name, seen = load(hf), f"{LAYERS}.3.self_attn.o_proj", []
    model.get_submodule(name).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].abs().max()))
    model(input_ids=torch.tensor(rows), use_cache=False)
    scale = read_hf(tmp_path / "out")[f"{name}.input_scale"].item()
    assert scale == pytest.approx(seen[0].item() / 448, rel=1e-2)


def test_the_releases_sizes_give_as_many_tensors_as_it_has(tmp_path):
    """GLM-5.3-Flash has 76,108 tensors, with the scales of its FP8 weights."""
    text = dict(index_kpool=4, num_nextn_predict_layers=1)
    config = transformers.Glm5NextConfig(text_config=text, vision_config=dict(out_hidden_size=4096))
    config.save_pretrained(tmp_path)
    listed = zoo_json("inspect", tmp_path / "config.json", "--tensors")["tensors"]
    shapes = {name: tensor["shape"] for name, tensor in listed.items()}
    write_hollow(tmp_path / "hf", json.loads((tmp_path / "config.json").read_text()), shapes)
    with torch.device("meta"):
        built = transformers.AutoModelForImageTextToText.from_config(config).state_dict()
    without_mtp = [shape for name, shape in shapes.items() if not name.startswith(f"{LAYERS}.45.")]
    assert sum(map(math.prod, without_mtp)) == sum(tensor.numel() for tensor in built.values())
    account = zoo_json("quantize", tmp_path / "hf", tmp_path / "out", "--fp8", "--dry-run")
    assert len(shapes) + account["quantization"]["quantized"] == 76_108
    to_dist(tmp_path / "hf", tmp_path / "out", "--dry-run", "--trainer=bridge", "--tp=2", "--ep=8")
