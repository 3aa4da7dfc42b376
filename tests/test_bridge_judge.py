"""Every family that Megatron-Bridge builds, against the real Bridge on CPU (tools/bridge-judge)."""

import json
import re
import subprocess

import pytest
import torch
import yaml

from support import (
    BRIDGE_JUDGE,
    assert_same,
    bridge_judge,
    copy_of,
    dist_metadata,
    read_dist,
    read_hf,
    tiny,
    usual_tp,
    write_hf,
    zoo,
    zoo_json,
)

MTP = dict(num_nextn_predict_layers=1)
# Bridge takes these from the releases, whatever the config says.
GEMMA3 = dict(sliding_window_pattern=6, num_hidden_layers=6)
QWEN2_5_VL = dict(
    hidden_size=256,
    num_attention_heads=2,
    rope_parameters=dict(rope_type="default", rope_theta=10000, mrope_section=[16, 24, 24]),
)
MISTRAL3 = dict(rope_parameters=None)  # transformers' default is the releases'.
GLM4V = dict(
    head_dim=128,
    rope_parameters=dict(
        rope_type="default", rope_theta=10000, mrope_section=[8, 12, 12], partial_rotary_factor=0.5
    ),
)
# Megatron-Core 0.21 has one RoPE for all layers, and clamps before the activation.
STEP = dict(rope_theta=5000.0, partial_rotary_factors=None, swiglu_limits=None, swiglu_limits_shared=None)
STEP_LAYERS = ["full_attention", "sliding_attention"] * 2
# By `model_type`: what its tiny model has other than the usual.
FAMILIES = {
    "deepseek_v3": MTP,
    "deepseek_v4": {},
    "ernie4_5_moe": {},
    "exaone4": {},
    "exaone4_5": {},
    "exaone_moe": {},
    "falcon_h1": {},
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3,
    "gemma4": dict(num_global_key_value_heads=2),
    "gemma4_text": {},
    "glm4_moe": MTP,
    "glm4_moe_lite": MTP,
    "glm4v_moe": GLM4V,
    "glm5_next": {},
    "glm_moe_dsa": dict(indexer_rope_interleave=True),
    "gpt_oss": {},
    "hy_v3": {},
    "joyai_llm_flash": MTP | dict(n_group=1, topk_group=1),
    "kimi_k2": dict(n_group=1, topk_group=1, scoring_func="sigmoid"),
    "kimi_k25": {},
    "llama": {},
    "mimo": {},
    # Bridge and its transformers take this key for different windows, so neither may show.
    "mimo_v2_flash": dict(sliding_window=30, sliding_window_size=30),
    "minimax_m2": {},
    "minimax_m3_vl": dict(index_topk_blocks=5),  # All of the judge's tokens: Bridge runs no indexer.
    "mistral": {},
    "mistral3": MISTRAL3,
    "muse_glimmer": {},
    "nemotron_h": dict(layer_norm_epsilon=1e-5, rms_norm_eps=1e-5, time_step_min=1e-9),
    "olmoe": {},
    "qwen2": {},
    "qwen2_5_omni": {},
    "qwen2_5_vl": QWEN2_5_VL,
    "qwen2_audio": {},
    "qwen3": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_5_moe_text": {},
    "qwen3_5_text": {},
    "qwen3_asr": {},
    "qwen3_moe": {},
    "qwen3_next": dict(mtp_num_hidden_layers=1),  # Bridge builds no MTP layer that is not announced.
    "qwen3_omni_moe": {},
    "qwen3_vl": {},
    "qwen3_vl_moe": {},
    "qwen4_exp": {},
    "qwen4_exp_text": {},
    "step3p5": STEP | dict(layer_types=STEP_LAYERS + ["full_attention"] * 2),  # See the test of its MTP.
    "step3p7": STEP | dict(attention_output_gate=True, num_nextn_predict_layers=0, layer_types=STEP_LAYERS),
}
# Bridge builds these from a run_config.yaml, and has no import for them. Other files judge their logits.
NOT_IMPORTED = {"minimax_m3", "minimax_m3_vl_text", "qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"}
# Above that, Bridge can neither save nor load it: its ranks all claim to own the norms.
TP = dict(falcon_h1=1)


def model(family, to):
    """A tiny model of the family, which may be changed."""
    if family == "joyai_llm_flash":
        return copy_of(tiny("deepseek_v3", **FAMILIES[family]), to, model_type=family)
    if family == "kimi_k2":
        deepseek = tiny("deepseek_v3", **FAMILIES[family])
        return copy_of(deepseek, to, model_type=family, architectures=["KimiK2ForCausalLM"])
    if family in ("qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text"):
        return text_half(model(family.removesuffix("_text"), to))
    return copy_of(tiny(family, **FAMILIES[family]), to)


def text_half(hf):
    whole = json.loads((hf / "config.json").read_text())
    architecture = whole["architectures"][0].replace("ConditionalGeneration", "CausalLM")
    (hf / "config.json").write_text(json.dumps(whole["text_config"] | dict(architectures=[architecture])))
    text = {name: tensor for name, tensor in read_hf(hf).items() if ".visual." not in name}
    return write_hf(hf, {name.replace(".language_model.", "."): tensor for name, tensor in text.items()})


def expert_parallel(hf):
    return ["--ep", 2] if any(re.search(r"\.(experts|moe)\.", name) for name in read_hf(hf)) else []


def to_dist(hf, out, *options, trainer="bridge"):
    zoo("convert", "hf-to-dist", hf, out, "--no-sync", "--trainer", trainer, *options)
    return out


def held_by_bf16(name, tensor):
    """Bridge's import casts to bf16, and subtracts 1 from one norm. These values lose nothing by it."""
    if name.endswith(("linear_attn.norm.weight", "language_model.norm.weight")):
        return (tensor * 64).round() / 64
    return tensor.bfloat16().to(tensor.dtype) if tensor.is_floating_point() else tensor


def in_bf16(hf):
    return write_hf(hf, {name: held_by_bf16(name, tensor) for name, tensor in read_hf(hf).items()})


def weight_keys(dist):
    return {key for key, entry in dist_metadata(dist).items() if hasattr(entry, "size")}


def parallel_sizes(family, hf):
    stages = 1 if family.startswith("qwen4") or family == "gemma4_text" else 2  # Bridge has none for these.
    return ["--tp", TP.get(family, usual_tp(family)), "--pp", stages, *expert_parallel(hf)]


def assert_the_module_fills_its_model(bridge, family, folder):
    hf = model(family, folder / "hf")
    assert "tensors equal Bridge's import" in bridge_judge(
        bridge, "live", hf, hf, *parallel_sizes(family, hf)
    )


def assert_bridge_loads(bridge, family, folder):
    hf = model(family, folder / "hf")
    sizes = parallel_sizes(family, hf)
    dist = to_dist(hf, folder / "dist", *sizes)
    assert "tensors equal Bridge's import" in bridge_judge(bridge, "check", hf, dist, *sizes)


def assert_bridge_builds_it_from_the_run_config(bridge, family, folder):
    hf = model(family, folder / "hf")
    dist = to_dist(hf, folder / "dist")
    printed = bridge_judge(bridge, "autoload", dist, "--hf", hf)
    # The attention of Gemma 3 with its tower needs Transformer Engine.
    assert ("tensors equal" if family == "gemma3" else "logits agree") in printed, printed


def assert_zoo_reads_bridges_save(bridge, family, folder):
    hf, saved = in_bf16(model(family, folder / "hf")), folder / "saved"
    original = {name: tensor.clone() for name, tensor in read_hf(hf).items()}
    bridge_judge(bridge, "import", hf, saved, "--tp", TP.get(family, usual_tp(family)), *expert_parallel(hf))
    # Bridge's loader passes over keys that it does not know, so `check` would not see one too many.
    assert weight_keys(to_dist(hf, folder / "dist")) == weight_keys(saved)
    write_hf(hf, {name: torch.zeros_like(tensor) for name, tensor in original.items()})
    zoo("convert", "dist-to-hf", saved, folder / "back", "--no-sync", "--origin", hf)
    assert_same(read_hf(folder / "back"), original)


def assert_a_wrong_layout_fails(bridge, family, folder):
    hf = model(family, folder / "hf")
    tensors = read_hf(hf)
    gate = min(name for name in tensors if name.endswith(("gate_proj.weight", "w1.weight")))
    up = gate.replace("gate_proj", "up_proj").replace("w1", "w3")
    swapped = write_hf(copy_of(hf, folder / "swapped"), tensors | {gate: tensors[up], up: tensors[gate]})
    printed = bridge_judge(bridge, "check", hf, to_dist(swapped, folder / "dist"), passes=False)
    assert re.search(r": 1 of \d+ tensors differ from Bridge's import: .*linear_fc1", printed), printed


def test_a_sample(bridge, tmp_path_factory):
    """One test, so that only one worker pays for the judge's imports."""
    # A HybridModel with experts, an MTP layer and a vision tower.
    assert_bridge_loads(bridge, "qwen3_5_moe", tmp_path_factory.mktemp("loads"))
    assert_the_module_fills_its_model(bridge, "qwen3_5_moe", tmp_path_factory.mktemp("fills"))
    assert_zoo_reads_bridges_save(bridge, "qwen3_5_moe", tmp_path_factory.mktemp("reads"))
    assert_zoo_reads_bridges_save(bridge, "nemotron_h", tmp_path_factory.mktemp("reads"))
    for family in ("qwen3_5_moe", "glm_moe_dsa", "qwen3"):
        assert_bridge_builds_it_from_the_run_config(bridge, family, tmp_path_factory.mktemp("builds"))
    assert_a_wrong_layout_fails(bridge, "qwen3_5_moe", tmp_path_factory.mktemp("wrong"))


@pytest.mark.slow
def test_steps_mtp_layers_have_their_window_at_pp_1_and_a_note_above(bridge, tmp_path):
    hf = tiny("step3p5", **STEP)
    dist = to_dist(hf, tmp_path / "dist")
    assert "logits agree" in bridge_judge(bridge, "check", hf, dist, "--tp", 2)
    assert "mtp.layers.0" in bridge_judge(bridge, "check", hf, dist, "--pp", 2, passes=False)
    report = zoo_json("convert", "hf-to-dist", hf, tmp_path / "staged", "--trainer", "bridge", "--pp", 2)
    assert "PP above 1" in str(report)


@pytest.mark.slow
def test_steps_gates_follow_the_last_group_as_bridge_merges_them(bridge_python, tmp_path):
    """No released Megatron has `head_wise_attn_gate`, so only Bridge's function can be asked."""
    hf = copy_of(tiny("step3p5"), tmp_path / "hf", attention_output_gate=False)
    key = "decoder.layers.1.self_attention.linear_qkv.weight"
    parts = [read_hf(hf)[f"model.layers.1.self_attn.{part}_proj.weight"] for part in "qkvg"]
    torch.save((parts, read_dist(to_dist(hf, tmp_path / "dist"))[0][key]), tmp_path / "tensors.pt")
    script = f"""if True:
        import cpu_bridge, torch, types
        from megatron.bridge.models.conversion.param_mapping import merge_qkvg_weights
        parts, ours = torch.load("{tmp_path}/tensors.pt")
        sizes = dict(num_attention_heads=10, num_query_groups=2, kv_channels=16, hidden_size=48)
        assert torch.equal(merge_qkvg_weights(types.SimpleNamespace(**sizes), *parts), ours)"""
    subprocess.run([bridge_python, "-c", script], cwd=BRIDGE_JUDGE, check=True)


@pytest.mark.slow
def test_zoo_follows_the_lists_that_bridge_saves_for_step(bridge, tmp_path):
    hf, saved = in_bf16(copy_of(tiny("step3p5"), tmp_path / "hf")), tmp_path / "saved"
    bridge_judge(bridge, "import", hf, saved)
    assert zoo_json("convert", "dist-to-hf", saved, tmp_path / "back", "--origin", hf)["warnings"] == []
    assert zoo_json("verify", hf, saved, "--seq-len", 24)["forward"]
    other = copy_of(hf, tmp_path / "other", partial_rotary_factors=[0.5] * 6, swiglu_limits=[0.0] * 6)
    said = zoo("convert", "dist-to-hf", saved, tmp_path / "out", "--origin", other, status=2).stderr
    assert "rope_local_percent" in said and "swiglu_limits" in said


def test_gemma_3_gets_its_tower_and_no_note_on_megatron_lm(tmp_path):
    hf, dist = model("gemma3", tmp_path / "hf"), tmp_path / "dist"
    assert zoo_json("convert", "hf-to-dist", hf, dist, "--trainer", "bridge")["notes"] == []
    fields = yaml.safe_load((dist / "iter_0000000/run_config.yaml").read_text())["model"]
    tower = json.loads((hf / "config.json").read_text())["vision_config"]
    assert fields["_target_"].endswith("Gemma3VLModelProvider")
    assert fields["vision_projector_config"]["input_size"] == tower["hidden_size"]
    assert fields["vision_config"]["patch_size"] == tower["patch_size"]


def test_the_families_here_are_those_that_name_bridge():
    models = zoo_json("models")
    assert {entry["model_type"] for entry in models if "bridge" in entry["trainers"]} == {
        *FAMILIES,
        *NOT_IMPORTED,
        "deepseek_ref",  # SGLang's name for deepseek_v4.
    }


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "glm_moe_dsa"])
def test_bridge_does_not_load_a_hybrid_model_in_gpt_models_numbering(family, bridge, tmp_path):
    hf = model(family, tmp_path / "hf")
    dist = to_dist(hf, tmp_path / "dist", trainer="megatron")
    assert "decoder." in bridge_judge(bridge, "check", hf, dist, passes=False)


@pytest.mark.slow
def test_a_wrong_layout_of_deepseek_v4_fails(bridge, tmp_path):
    assert_a_wrong_layout_fails(bridge, "deepseek_v4", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_zoo_reads_bridges_save_exactly(family, bridge, tmp_path):
    assert_zoo_reads_bridges_save(bridge, family, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_bridge_loads_its_own_tensors_at_tp_pp_and_ep_2(family, bridge, tmp_path):
    assert_bridge_loads(bridge, family, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_module_fills_bridges_model_at_tp_pp_and_ep_2(family, bridge, tmp_path):
    assert_the_module_fills_its_model(bridge, family, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_bridge_builds_the_model_from_the_run_config(family, bridge, tmp_path):
    assert_bridge_builds_it_from_the_run_config(bridge, family, tmp_path)
