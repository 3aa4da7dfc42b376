"""Both forward passes against transformers and Megatron, on the CPU and, where there is one, a GPU."""

import functools
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import FIXTURES, JUDGE, copy_of, read_hf, refused, tiny, write_hf, zoo, zoo_json
from verifying import sensitive_to_latent_epsilon, to_dist

sys.path.append(str(JUDGE))
import newer_transformers  # noqa: E402
from language_models import load_language_model  # noqa: E402
from tiny_families import FAMILIES  # noqa: E402

TOLERANCE = 1e-4
# More than one block of queries, and no multiple of anything.
TOKENS = torch.randint(7, 100, (71,), generator=torch.Generator().manual_seed(0)).tolist()


def rope(kind, **more):
    return dict(rope_parameters=dict(rope_type=kind, rope_theta=5000.0, **more))


def long_rope(original):
    factors = dict(short_factor=[1.0, 1.2, 1.7], long_factor=[1.5, 3.0, 9.0], partial_rotary_factor=0.75)
    return rope("longrope", **factors) | dict(original_max_position_embeddings=original)


SHORT = dict(original_max_position_embeddings=32)
OTHER_N_GRAMS = dict(
    ple_layer_ids=[3],
    ple_embed_dim=None,
    ngram_size=4,
    heads_per_ngram=1,
    split_ngram_parts=1,
    eos_token_id=[17, 2],
    hc_count=2,
    indexer_budget=15,
    indexer_compress_ratio=3,
    tie_word_embeddings=True,
)
VARIANTS = {
    "llama3-rope": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "linear-rope": ("llama", rope("linear", factor=4.0) | dict(attention_bias=True, mlp_bias=True)),
    "dynamic-rope": ("llama", rope("dynamic", factor=3.0) | dict(max_position_embeddings=32)),
    "yarn": ("qwen3", rope("yarn", factor=8.0, **SHORT) | dict(tie_word_embeddings=True)),
    "longrope-short": ("phi3", long_rope(128)),
    "longrope-long": ("phi3", long_rope(32)),
    "window": ("mistral", dict(sliding_window=5)),
    "late-window": ("qwen2", dict(use_sliding_window=True, sliding_window=5, max_window_layers=2)),
    "dense-among-moe": ("qwen3_moe", dict(mlp_only_layers=[1], norm_topk_prob=False)),
    "latent-yarn": ("deepseek_v3", rope("yarn", factor=8.0, mscale=1.0, mscale_all_dim=0.7, **SHORT)),
    "no-query-rank": ("deepseek_v3", dict(q_lora_rank=None, num_nextn_predict_layers=2)),
    "no-shared-expert": ("deepseek_v3", dict(n_shared_experts=0)),
    "shared-index": ("glm_moe_dsa", dict(index_topk_freq=2, index_skip_topk_offset=1)),
    "nested-mtp": ("glm4v_moe", dict(num_nextn_predict_layers=1)),
    "other-n-grams": ("qwen4_exp", OTHER_N_GRAMS),
    "no-n-grams": ("qwen4_exp", dict(ple_layer_ids=None, output_gate_type=None, norm_topk_prob=False)),
    "no-local-block": ("minimax_m3_vl", dict(index_local_blocks=0, index_block_size=1, index_topk_blocks=9)),
    "more-index-heads": ("minimax_m3_vl", dict(index_n_heads=3, index_local_blocks=2, rotary_dim=4)),
    "two-weighted-inputs": ("llama4_text", dict(num_experts_per_tok=2, no_rope_layers=[0, 1, 1, 0])),
    "gemma-scaled": (
        "gemma3_text",
        dict(rope_scaling=dict(rope_type="linear", factor=8), query_pre_attn_scalar=9),
    ),
}
MODELS = {family: (family, {}) for family in FAMILIES} | VARIANTS


@functools.cache
def missing_gpu():
    """Why `--device cuda` is refused, if it is."""
    model = FIXTURES / "megatron" / "qwen3-tp2-pp2" / "hf"
    done = zoo("forward", model, "--tokens", "99999999", "--device", "cuda", "--out", "unused", status=2)
    return done.stderr if "needs a GPU" in done.stderr else None


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and missing_gpu():
        assert not os.environ.get("ZOO_REQUIRE_GPU"), missing_gpu()
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture
def forward(tmp_path):
    def run(model, *options, tokens=TOKENS, device="cpu"):
        out = tmp_path / "result.safetensors"
        given = ["--tokens", ",".join(map(str, tokens))] if tokens else []
        zoo("forward", model, *given, "--device", device, "--out", out, *options)
        return {name: tensor.clone() for name, tensor in load_file(out).items()}

    return run


def load(folder):
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "mimo":  # Unknown to transformers: Qwen2 with MTP layers.
        settings = transformers.Qwen2Config.from_dict(config | dict(model_type="qwen2"))
        return transformers.Qwen2ForCausalLM.from_pretrained(folder, config=settings, dtype=torch.float32)
    return load_language_model(folder, dtype=torch.float32, attn_implementation="eager")


@functools.cache
@torch.no_grad()
def reference(folder, tokens=tuple(TOKENS)):
    if newer_transformers.is_needed_for(folder):
        return newer_transformers.call("newer_transformers.logits", folder, list(tokens))
    return load(folder)(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, torch.float32)
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def made(name):
    family, config = MODELS[name]
    return tiny(family, **config)


@pytest.mark.parametrize("name", MODELS)
def test_the_hugging_face_pass_is_transformers(name, device, forward):
    assert error(forward(made(name), device=device)["logits"], reference(made(name))) <= TOLERANCE


@pytest.mark.parametrize("name", MODELS)
def test_the_megatron_pass_is_transformers(name, device, forward, tmp_path):
    hf, trainers = made(name), []
    ours = forward(hf, device=device)
    for trainer in ("megatron", "slime"):
        dist = tmp_path / trainer
        done = zoo("convert", "hf-to-dist", hf, dist, "--trainer", trainer, "--no-sync", status=None)
        if f"no layout for {trainer}" in done.stderr:
            continue
        assert done.returncode == 0, done.stderr
        results = forward(dist, device=device)
        assert error(results["logits"], reference(hf)) <= TOLERANCE, trainer
        assert results.keys() == ours.keys()
        assert all(error(results[key], ours[key]) <= TOLERANCE for key in ours if "mtp" in key), trainer
        trainers.append(trainer)
    assert trainers


WRITTEN_BY_TRAINERS = sorted(
    path.relative_to(FIXTURES).as_posix()
    for kind in ("megatron", "native", "slime")
    for path in (FIXTURES / kind).iterdir()
    if (path / "megatron").is_dir()
)


@pytest.mark.parametrize("name", WRITTEN_BY_TRAINERS)
def test_checkpoints_that_trainers_wrote(name, device, forward):
    hf = FIXTURES / name / "hf"
    results, ours = (
        forward(FIXTURES / name / "megatron", "--origin", hf, device=device),
        forward(hf, device=device),
    )
    assert all(error(results[key], ours[key]) <= TOLERANCE for key in results if "logits" in key)
    # With so few index heads, scores tie at the cut; the first 8 queries keep every key.
    rows = slice(8 if "dsa" in name else None)
    assert error(results["logits"][rows], reference(hf)[rows]) <= TOLERANCE


@pytest.mark.parametrize("layout", ["hf", "megatron"])
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe", "qwen3_next"])
def test_mtp_logits_are_megatrons(name, layout, device, forward):
    folder = FIXTURES / "native" / name
    expected = load_file(folder / "logits.safetensors")
    for index in (0, 3):
        tokens = expected["input_ids"][index].tolist()
        results = forward(folder / layout, "--origin", folder / "hf", tokens=tokens, device=device)
        assert results.keys() == expected.keys()
        for key in ("logits", "mtp_logits.0"):
            assert error(results[key], expected[key][index]) <= TOLERANCE, key


@torch.no_grad()
def test_each_pass_has_its_own_epsilon_in_latent_attention(forward, tmp_path):
    hf = sensitive_to_latent_epsilon(tmp_path / "hf")
    assert error(forward(hf)["logits"], reference(hf)) <= TOLERANCE
    like_megatron = load(hf)
    for layer in like_megatron.model.layers:
        for norm in (layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm):
            norm.variance_epsilon = like_megatron.config.rms_norm_eps
    logits = forward(to_dist(hf, tmp_path / "dist", "--trainer", "megatron"))["logits"]
    assert error(logits, like_megatron(torch.tensor([TOKENS])).logits[0]) <= TOLERANCE
    assert error(logits, reference(hf)) > 10 * TOLERANCE


def test_smollm2_from_text(smollm2, forward):
    text = "The capital of France is Paris, and naïve 東京 is not."
    tokens = transformers.AutoTokenizer.from_pretrained(smollm2)(text).input_ids
    results = forward(smollm2, "--text", text, tokens=None)
    assert results["input_ids"].tolist() == tokens
    assert error(results["logits"], reference(smollm2, tuple(tokens))) <= TOLERANCE


@pytest.mark.slow
def test_smollm2_in_both_layouts_at_512_tokens(smollm2, device, forward, tmp_path):
    tokens = transformers.AutoTokenizer.from_pretrained(smollm2)(subprocess.__doc__ * 3).input_ids[:512]
    zoo("convert", "hf-to-dist", smollm2, tmp_path / "dist", "--no-sync")
    for model in (smollm2, tmp_path / "dist"):
        logits = forward(model, tokens=tokens, device=device)["logits"]
        assert error(logits, reference(smollm2, tuple(tokens))) <= TOLERANCE


@torch.no_grad()
def test_hidden_has_each_layers_output(forward):
    hf, expected = tiny("qwen3"), {}
    model = load(hf)
    modules = {f"hidden.{index}": layer for index, layer in enumerate(model.model.layers)}
    for name, module in (modules | dict(embedding=model.model.embed_tokens)).items():
        module.register_forward_hook(lambda _, __, output, name=name: expected.update({name: output[0]}))
    expected["logits"] = model(torch.tensor([TOKENS])).logits[0]
    results = forward(hf, "--hidden")
    assert results.keys() == expected.keys() | {"input_ids"}
    assert all(error(results[name], expected[name]) <= TOLERANCE for name in expected)


def test_one_token_and_any_threads_give_the_same_numbers(forward):
    hf = tiny("qwen3_moe")
    whole = forward(hf, "--threads", 1)["logits"]
    assert torch.equal(forward(hf, "--threads", 5)["logits"], whole)
    assert error(forward(hf, tokens=TOKENS[:1])["logits"], whole[:1]) <= TOLERANCE


def test_a_wrong_mapping_round_trips_but_changes_the_megatron_pass(forward, tmp_path):
    mapping, hf, dist = tmp_path / "wrong.zoo", tiny("llama"), tmp_path / "dist"
    mapping.write_text("""zoo 1
        family llama for megatron
        include decoder
        block qkv {
          linear q: q_proj.weight [G*R*D, H], k: k_proj.weight [G*D, H], v: v_proj.weight [G*D, H]
            <=> linear_qkv.weight [q:G*R*D + k:G*D + v:G*D, H]
        }
    """)
    zoo("convert", "hf-to-dist", hf, dist, "--mapping", mapping, "--no-sync")
    assert error(forward(dist, "--mapping", mapping)["logits"], reference(hf)) > 0.1


def test_a_users_family_runs_by_its_tensors_and_flags(forward, tmp_path):
    original = tiny("ernie4_5")
    hf = copy_of(original, tmp_path / "hf", model_type="mine", novel_setting=3)
    mapping = tmp_path / "mine.zoo"
    mapping.write_text("zoo 1\nfamily mine for megatron\ninclude decoder\nflag --rotary-interleaved = true\n")
    zoo("convert", "hf-to-dist", hf, tmp_path / "dist", "--mapping", mapping, "--no-sync")
    for model in (hf, tmp_path / "dist"):
        assert error(forward(model, "--mapping", mapping)["logits"], reference(original)) <= TOLERANCE
    account = zoo_json("forward", hf, "--mapping", mapping, "--tokens", 1, "--out", tmp_path / "out")
    assert any("does not use novel_setting" in note for note in account["notes"])


@pytest.mark.parametrize(
    "config, saying",
    [
        (dict(hidden_act="relu2"), "hidden_act"),
        (dict(attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        (dict(residual_multiplier=0.2), "residual_multiplier"),
        (dict(layer_types=["chunked_attention"] * 4), "layer_types"),
        (dict(rms_norm_eps="small"), "rms_norm_eps"),
        (dict(num_key_value_heads=3), "k_proj"),
        (dict(num_attention_heads=0), "config.json"),
        (dict(model_type="unheard_of"), "unheard_of"),
        (rope("spiral"), "spiral"),
        (rope("default", partial_rotary_factor=0.4), "RoPE cannot turn 3"),
    ],
)
def test_what_cannot_be_computed_is_refused(config, saying, tmp_path):
    hf, out = copy_of(tiny("llama"), tmp_path / "hf", **config), tmp_path / "out"
    refused("forward", hf, "--tokens", "1,2", "--out", out, output=out, saying=saying)


def test_a_weight_that_the_pass_does_not_use_is_refused(tmp_path):
    hf, out, mapping = copy_of(tiny("llama"), tmp_path / "hf"), tmp_path / "out", tmp_path / "more.zoo"
    write_hf(hf, read_hf(hf) | {"model.layers.1.mlp.scale": torch.ones(48)})
    mapping.write_text("zoo 1\nfamily llama for megatron\ninclude decoder\nblock limits { ignore *.scale }\n")
    options = ["--tokens", "1", "--mapping", mapping, "--out", out]
    refused("forward", hf, *options, output=out, saying="has no use for model.layers.1.mlp.scale")


@pytest.mark.parametrize(
    "options, saying",
    [
        (["--tokens", "1,200"], "token 200 is outside the vocabulary of 200"),
        (["--tokens", "1,-2"], "-2 is no token id"),
        (["--tokens", ""], "no tokens"),
        (["--text", "hello"], "no tokenizer.json"),
        (["--text", "hello", "--tokens", "1"], "cannot be used with"),
        ([], "--tokens"),
        (["--tokens", "1", "--device", "cpu", "--precision", "bf16"], "f32 only"),
    ],
)
def test_bad_input_is_refused(options, saying, tmp_path):
    out = tmp_path / "out"
    refused("forward", tiny("llama"), *options, "--out", out, output=out, saying=saying)


def test_only_an_earlier_result_is_replaced_unasked(tmp_path):
    hf, out = copy_of(tiny("llama"), tmp_path / "hf"), tmp_path / "out"
    command = ["forward", hf, "--tokens", "1,2", "--out"]
    out.write_text("notes")
    refused(*command, out, output=out, saying="--force")
    zoo(*command, out, "--force")
    assert zoo_json(*command, out)["tensors"] == dict(
        input_ids=dict(dtype="int64", shape=[2]), logits=dict(dtype="float32", shape=[2, 200])
    )
    refused(*command, hf / "model.safetensors", "--force", output=hf / "x", saying="holds a model's weights")


def test_without_a_gpu_auto_says_so_and_cuda_fails(tmp_path):
    command = ["forward", tiny("llama"), "--tokens", "1", "--out", tmp_path / "out"]
    hidden = dict(CUDA_VISIBLE_DEVICES="")
    assert "running on the CPU" in zoo(*command, env=hidden).stderr
    assert "needs a GPU" in zoo(*command, "--device", "cuda", env=hidden, status=2).stderr


def test_the_first_layer_with_nan_is_named(tmp_path):
    hf = copy_of(tiny("qwen3_moe"), tmp_path / "hf")
    weights = read_hf(hf)
    weights["model.layers.2.self_attn.k_proj.weight"][0, 0] = torch.nan
    done = zoo("forward", write_hf(hf, weights), "--tokens", "1,2,3", "--hidden", "--out", tmp_path / "out")
    assert "hidden.2 holds NaN" in done.stderr
