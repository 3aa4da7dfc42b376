"""DeepSeek-V4: compressed attention, hash routers, its four sets of names, and miles's layout."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from adapters import assert_close, load, logits, train
from support import (
    MAPPINGS,
    assert_same,
    copy_of,
    read_dist,
    read_hf,
    refused,
    tiny,
    weights_dir,
    write_hf,
    zoo,
    zoo_json,
)
from verifying import edited, to_dist, verify

FAMILY = "deepseek_v4"
# Two runs of 128 and a part of a third.
TOKENS = torch.randint(7, 200, (1, 263), generator=torch.Generator().manual_seed(0))
TABLE = "layers.0.ffn.gate.tid2eid"
MEGATRON, MILES = "--trainer=megatron", "--trainer=miles"
slow = pytest.mark.slow


def forward(model, tmp_path, tokens=TOKENS):
    out = tmp_path / "result.safetensors"
    zoo("forward", model, "--tokens", tokens[0].tolist(), "--device", "cpu", "--out", out)
    return {name: tensor.clone() for name, tensor in load_file(out).items()}


def assert_run_as(hf, models, tmp_path, tokens=TOKENS):
    expected = logits(load(hf), tokens)[0]
    for model in models:
        assert_close(forward(model, tmp_path, tokens)["logits"], expected)


def as_released(to, **changes):
    """The tiny model with the keys of the release's config, in place of those that transformers saves."""
    hf = copy_of(tiny(FAMILY), to)
    config = json.loads((hf / "config.json").read_text())
    for key in "layer_types mlp_layer_types compress_rates rope_parameters partial_rotary_factor".split():
        config.pop(key, None)
    config |= dict(compress_ratios=[0, 4, 128, 4, 0], num_hash_layers=2, qk_rope_head_dim=12)
    config["rope_scaling"] = dict(type="yarn", factor=16, original_max_position_embeddings=2048)
    (hf / "config.json").write_text(json.dumps(config | changes))
    return hf


def test_every_layout_is_transformers_beyond_a_long_run(tmp_path):
    hf = as_released(tmp_path / "hf")
    dists = [to_dist(hf, tmp_path / option[2:], option) for option in (MEGATRON, MILES)]
    assert_run_as(hf, [hf, *dists], tmp_path)


@pytest.mark.parametrize("length", [1, 3, 4, 13])
def test_sequences_with_few_entries_or_none(length, tmp_path):
    assert_run_as(tiny(FAMILY), [tiny(FAMILY)], tmp_path, TOKENS[:, :length])


@slow
@pytest.mark.parametrize(
    "options",
    [
        dict(compress_ratios=[128, 128, 4, 0, 0], num_hash_layers=0, hc_mult=2, o_groups=3, index_topk=70),
        dict(scoring_func="sigmoid", num_experts_per_tok=3, rope_scaling=None, num_nextn_predict_layers=2),
        dict(tie_word_embeddings=True, sliding_window=40, qk_rope_head_dim=6, hc_sinkhorn_iters=3),
    ],
)
def test_other_sizes_and_switches(options, tmp_path):
    hf = tiny(FAMILY, **options)
    dist = to_dist(hf, tmp_path / "dist", MEGATRON, "--pp=2", "--ep=2")
    assert_run_as(hf, [hf, dist], tmp_path)
    verify(hf, dist)


@slow
def test_runs_of_other_lengths_have_no_megatron_form(tmp_path):
    rates = dict(compressed_sparse_attention=3, heavily_compressed_attention=10)
    hf, out = tiny(FAMILY, compress_rates=rates), tmp_path / "out"
    assert_run_as(hf, [hf], tmp_path)
    refused("convert", "hf-to-dist", hf, out, MEGATRON, output=out, saying="runs of 4 or 128")


@torch.no_grad()
def test_mtp_is_transformers_layer_on_the_joined_streams(tmp_path):
    """transformers drops the MTP layer, so it gets it as the one layer of another model."""
    hf, tokens = tiny(FAMILY), TOKENS[:, :20]
    stored = read_hf(hf)
    mtp = {name.removeprefix("mtp.0."): t for name, t in stored.items() if name.startswith("mtp.")}
    joint = {name: mtp.pop(f"{name}.weight").float() for name in ("enorm", "hnorm", "e_proj", "h_proj")}
    alone = {name if re.match("hc_head|norm", name) else f"layers.0.{name}": t for name, t in mtp.items()}
    alone |= {name: stored[name] for name in ("embed.weight", "head.weight")}
    one = dict(num_hidden_layers=1, layer_types=["sliding_attention"], mlp_layer_types=["moe"])
    model, draft = load(hf), load(write_hf(copy_of(hf, tmp_path / "draft", **one), alone))

    def joined(name, x):
        normed = torch.rms_norm(x, x.shape[-1:], joint[f"{name}norm"], model.config.rms_norm_eps)
        return normed @ joint[f"{name}_proj"].T

    streams = []
    model.model.layers[-1].register_forward_hook(lambda _, __, output: streams.append(output))
    logits(model, tokens[:, :-1])
    start = joined("e", model.model.embed_tokens(tokens[:, 1:]))[:, :, None] + joined("h", streams[0])
    draft.model.layers[0].register_forward_pre_hook(lambda _, inputs: (start, *inputs[1:]))
    for checkpoint in (hf, to_dist(hf, tmp_path / "dist", MEGATRON)):
        actual = forward(checkpoint, tmp_path, tokens)["mtp_logits.0"]
        assert_close(actual[:19], logits(draft, tokens[:, 1:])[0])


# What SGLang's `remap_weight_name_to_dpsk_hf_format` does, and so what miles exports.
IN_SGLANG = {
    r"^embed\.": "embed_tokens.",
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.gate\.tid2eid": ".topk.tid2eid",
    r"\.gate\.bias": ".gate.e_score_correction_bias",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"^": "model.",
    r"^model\.head\.": "lm_head.",
}


def in_sglang(name):
    for pattern, new in IN_SGLANG.items():
        name = re.sub(pattern, new, name)
    return name


@pytest.mark.parametrize(
    "spelling", ["saved", *(pytest.param(it, marks=slow) for it in ("memory", "sglang"))]
)
def test_other_names_are_the_same_model(spelling, tmp_path):
    hf, model = tmp_path / "hf", load(tiny(FAMILY))
    if spelling == "saved":
        model.save_pretrained(hf)
    else:
        released = {in_sglang(name): t for name, t in read_hf(tiny(FAMILY)).items() if "mtp" not in name}
        write_hf(copy_of(tiny(FAMILY), hf), model.state_dict() if spelling == "memory" else released)
    dist = to_dist(hf, tmp_path / "dist", MEGATRON)
    assert_run_as(tiny(FAMILY), [hf, dist], tmp_path, TOKENS[:, :30])
    zoo("convert", "dist-to-hf", dist, tmp_path / "back", "--no-sync")
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))


@slow
def test_sglangs_model_type_is_the_same_model(tmp_path):
    hf = as_released(tmp_path / "hf", model_type="deepseek_ref")
    assert_run_as(tiny(FAMILY), [hf, to_dist(hf, tmp_path / "dist", MEGATRON)], tmp_path, TOKENS[:, :30])


@slow
@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("compressed_attention", "<=> linear_wkv.weight", "<=> linear_wgate.weight"),
        ("compressed_attention", "rotary-base = null if miles else compress_base", "rotary-base = rope_base"),
    ],
)
def test_the_pass_finds_a_wrong_mapping(file, right, wrong, tmp_path):
    mapping, parts = tmp_path / f"{file}.zoo", MAPPINGS[file].read_text().split(right)
    assert len(parts) == 2
    mapping.write_text(wrong.join(part.replace(wrong, right) for part in parts))
    dist = to_dist(tiny(FAMILY), tmp_path / "dist", MEGATRON, "--mapping", mapping)
    verify(tiny(FAMILY), dist, "--mapping", mapping, passes=False)


def test_a_table_that_names_no_expert_is_damage(tmp_path):
    hf = edited(tiny(FAMILY), tmp_path / "hf", lambda tensors: {TABLE: tensors[TABLE] + 4})
    done = zoo("forward", hf, "--tokens", "5,6", "--out", tmp_path / "out.safetensors", status=None)
    assert done.returncode and "sends token 5 to expert" in done.stderr


def test_a_table_in_a_trainers_type_is_the_same_table(tmp_path):
    hf = tiny(FAMILY)
    narrow = edited(hf, tmp_path / "narrow", lambda tensors: {TABLE: tensors[TABLE].int()})
    assert zoo_json("digest", narrow)["digest"] == zoo_json("digest", hf)["digest"]
    dist = to_dist(narrow, tmp_path / "dist", MEGATRON)
    verify(hf, dist)
    zoo("convert", "dist-to-hf", dist, tmp_path / "back", "--no-sync", "--origin", hf)
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))


@pytest.mark.parametrize(
    ("config", "options", "saying"),
    [
        ({}, [], "--trainer miles or --trainer megatron"),
        ({}, [MEGATRON, "--tp=2"], "only at TP 1"),
        ({}, [MILES, "--tp=3"], "TP 3"),
        (dict(compress_ratios=[0, 4, 64, 4]), [MEGATRON], "layers.2.attn.compressor"),
        (dict(mlp_layer_types=["moe", "hash_moe", "moe", "moe"]), [MEGATRON], "layers.0.ffn.gate"),
    ],
)
def test_what_no_trainer_builds_is_refused(config, options, saying, tmp_path):
    hf, out = as_released(tmp_path / "hf", **config), tmp_path / "out"
    refused("convert", "hf-to-dist", hf, out, *options, output=out, saying=saying)


@slow
def test_miles_has_its_own_keys_and_cuts(tmp_path):
    hf, sizes = tiny(FAMILY), ["--tp=2", "--pp=2", "--ep=2"]
    stored = read_hf(hf)
    ranks = to_dist(hf, tmp_path / "ranks", MILES, "--format=legacy", *sizes)
    assert verify(hf, ranks)["forward"]
    path = weights_dir(ranks) / "mp_rank_01_000_000" / "model_optim_rng.pt"
    held = torch.load(path, weights_only=False)["model"]
    for name, axis in {"wq_b.weight": 0, "wo_a.weight": 0, "attn_sink": 0, "wo_b.weight": 1}.items():
        share = stored[f"layers.1.attn.{name}"].chunk(2, axis)[1]
        assert torch.equal(held[f"decoder.layers.1.self_attention.{name}"], share)

    dist = to_dist(hf, tmp_path / "dist", MILES, *sizes)
    tensors, states = read_dist(dist)
    assert torch.equal(tensors["decoder.hc_head_params.hc_head_fn"], stored["hc_head_fn"])
    assert not [state for state in states if "compressor" in state]
    assert zoo_json("inspect", dist)["trainer"] == "miles"
    zoo("convert", "dist-to-hf", dist, tmp_path / "back", "--no-sync", "--origin", hf, "--add-missing")
    assert_same(read_hf(tmp_path / "back"), stored)


# What miles's script for DeepSeek-V4-Flash gives.
RATIOS = "0 0" + " 4 128" * 20 + " 4 0"
OF_MILES = f"""
    --disable-bias-linear --num-layers 43 --hidden-size 4096 --ffn-hidden-size 2048
    --num-attention-heads 64 --normalization RMSNorm --position-embedding-type rope --norm-epsilon 1e-6
    --swiglu --untie-embeddings-and-output-weights --vocab-size 129280 --hidden-dropout 0.0
    --attention-dropout 0.0 --multi-latent-attention --q-lora-rank 1024 --kv-lora-rank 512
    --qk-head-dim 512 --qk-pos-emb-head-dim 64 --v-head-dim 512 --qk-layernorm --rotary-scaling-factor 16
    --rotary-base 10000 --original-max-position-embeddings 65536 --beta-fast 32 --beta-slow 1
    --attention-softmax-in-fp32 --no-rope-fusion --num-experts 256 --moe-layer-freq [1]*43
    --moe-ffn-hidden-size 2048 --moe-router-topk 6 --moe-shared-expert-intermediate-size 2048
    --moe-router-pre-softmax --moe-router-score-function sqrtsoftplus --moe-router-enable-expert-bias
    --moe-router-load-balancing-type seq_aux_loss --moe-token-dispatcher-type alltoall
    --moe-aux-loss-coeff 0 --moe-grouped-gemm --moe-router-topk-scaling-factor 1.5
    --experimental-attention-variant dsv4 --dsv4-hc-mult 4 --dsv4-hc-sinkhorn-iters 20
    --dsv4-compress-ratios {RATIOS} --dsv4-compress-rope-theta 160000 --dsv4-o-groups 8
    --dsv4-o-lora-rank 1024 --dsv4-n-hash-layers 3 --dsv4-window-size 128 --dsa-indexer-n-heads 64
    --dsa-indexer-head-dim 128 --dsa-indexer-topk 512 --spec miles_plugins.models.deepseek_v4.deepseek_v4
    get_dsv4_spec --activation-func-clamp-value 10 --no-bias-swiglu-fusion
    --no-activation-func-clamp-shared-expert
""".split()


def test_the_flags_of_miles_script_are_those_of_the_release(published_configs):
    config = published_configs / "more" / "aic.deepseek-ai--DeepSeek-V4-Flash.json"
    assert zoo_json("args", config, "--check", "--", *OF_MILES)["warnings"] == []
    done = zoo("args", config, "--check", "--", *OF_MILES, "--dsv4-o-groups", 4, status=1)
    assert "--dsv4-o-groups" in done.stdout + done.stderr


@slow
def test_an_adapter_of_peft_is_merged(tmp_path):
    targets = ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj", "gate_proj", "down_proj"]
    hf, adapter, out = tiny(FAMILY), tmp_path / "adapter", tmp_path / "merged"
    expected = logits(train(hf, adapter, target_modules=targets, noise=0.03), TOKENS[:, :30])
    zoo("merge", "lora", hf, adapter, out, "--no-sync", "--dtype", "float32")
    assert_close(logits(load(out), TOKENS[:, :30]), expected)
