"""Hugging Face to torch_dist, judged by Megatron-Core, and back from what Megatron-LM wrote."""

import json
import math

import pytest
import torch

from support import (
    FIXTURES,
    SMOLLM2,
    assert_same,
    copy_of,
    dist_metadata,
    judge,
    read_dist,
    read_hf,
    refused,
    tiny,
    write_hf,
    zoo,
    zoo_json,
)

DENSE = ["llama", "mistral", "qwen2", "qwen3"]
SAVED = FIXTURES / "megatron"


def judged_cases():
    """Every family, tied and untied, with both kinds of keys. CI runs one of each pair of choices."""
    for number, family in enumerate([*DENSE, "qwen3_moe"]):
        for tied in (False, True):
            for keys in ("stacked", "per-layer"):
                in_ci = (tied, keys == "stacked") == (number % 2 == 0, number < 2)
                in_ci |= (family, tied, keys) == ("qwen3_moe", False, "stacked")
                yield pytest.param(family, tied, keys, marks=[] if in_ci else pytest.mark.slow)


@pytest.mark.parametrize(("family", "tied", "keys"), list(judged_cases()))
def test_megatron_computes_the_right_logits(family, tied, keys, tmp_path):
    hf = tiny(family, tie_word_embeddings=True) if tied else tiny(family)
    options = ["--tp", 2, "--pp", 2, "--layer-keys", keys] + ([] if family in DENSE else ["--ep", 2])
    zoo("convert", "hf-to-dist", hf, tmp_path / "dist", *options)
    judge(hf, tmp_path / "dist", "--portable", *options)
    zoo("convert", "dist-to-hf", tmp_path / "dist", tmp_path / "back")
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))


def test_smollm2_from_the_hub_passes_the_judge(smollm2, tmp_path):
    done = zoo("convert", "hf-to-dist", SMOLLM2, tmp_path / "dist")
    assert f"--load {tmp_path / 'dist'}\n" in done.stdout
    judge(smollm2, tmp_path / "dist", "--portable")


def test_a_wrong_mapping_round_trips_and_fails_the_judge(tmp_path):
    mapping = tmp_path / "swapped.zoo"
    mapping.write_text("""zoo 1
family llama for megatron
include llama
block gated_mlp(F) {
  linear gate: gate_proj.weight [F, H], up: up_proj.weight [F, H] <=> linear_fc1.weight [up:F + gate:F, H]
  linear down_proj.weight <=> linear_fc2.weight [H, F]
}
""")
    hf = tiny("llama")
    assert "llama for megatron" in zoo("mapping", "check", mapping, "--config", hf).stdout
    zoo("convert", "hf-to-dist", hf, tmp_path / "dist", "--mapping", mapping)
    zoo("convert", "dist-to-hf", tmp_path / "dist", tmp_path / "back", "--mapping", mapping)
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))
    assert "relative_error" in judge(hf, tmp_path / "dist", passes=False)


@pytest.mark.parametrize("name", ["qwen3-tp2-pp2", "qwen3-moe-tp2-ep2", "llama-main-optimizer"])
def test_what_megatron_saved_gives_back_the_original(name, tmp_path):
    import transformers

    original = read_hf(SAVED / name / "hf")
    origin = copy_of(SAVED / name / "hf", tmp_path / "origin")
    write_hf(origin, {key: torch.zeros_like(tensor) for key, tensor in original.items()})
    zoo("convert", "dist-to-hf", SAVED / name / "megatron", tmp_path / "out", "--origin", origin)
    assert_same(read_hf(tmp_path / "out"), original)
    _, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]


def test_each_rank_reads_only_its_own_bytes(tmp_path):
    options = ["--trainer", "megatron", "--tp", 2, "--pp", 2, "--ep", 2]
    zoo("convert", "hf-to-dist", tiny("qwen3_moe"), tmp_path / "dist", *options)
    ours, theirs = dist_metadata(tmp_path / "dist"), dist_metadata(SAVED / "qwen3-moe-tp2-ep2" / "megatron")

    def boxes(entry):
        return sorted((tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks)

    for key, entry in ours.items():
        if key.startswith("decoder.") and hasattr(entry, "size"):
            assert boxes(entry) == boxes(theirs[key]), key
    assert boxes(ours["output_layer.weight"]) == [((0, 0), (128, 48)), ((128, 0), (72, 48))]


def test_stages_vocabulary_and_kv_heads_need_not_divide(tmp_path):
    hf = tiny("qwen3", num_hidden_layers=3, num_key_value_heads=1, vocab_size=201)
    done = zoo("convert", "hf-to-dist", hf, tmp_path / "dist", "--tp", 2, "--pp", 2)
    assert "--decoder-last-pipeline-num-layers 1" in done.stdout
    judge(hf, tmp_path / "dist", "--portable", "--tp", 2, "--pp", 2)


def test_slimes_spellings(tmp_path):
    hf, dist, back = tiny("qwen2"), tmp_path / "dist", tmp_path / "back"
    zoo("convert", "hf-to-dist", "--hf-checkpoint", hf, "--save", dist, "--tensor-model-parallel-size", 2)
    export = ["--input-dir", dist / "release", "--output-dir", back, "--origin-hf-dir", hf]
    for _ in range(2):
        zoo("convert", "dist-to-hf", *export, "--chunk-size", 50_000, "--vocab-size", 200, "-f", "-a")
    assert len(list(back.glob("*.safetensors"))) > 2
    assert_same(read_hf(back), read_hf(hf))


def test_tokens_that_training_added_are_kept_on_request(tmp_path):
    trained, dist = tiny("llama", vocab_size=2000, tie_word_embeddings=True), tmp_path / "dist"
    zoo("convert", "hf-to-dist", trained, dist)
    export = ["convert", "dist-to-hf", dist, "--origin", tiny("llama", tie_word_embeddings=True)]
    assert "--vocab-size 2000 keeps all" in zoo(*export, tmp_path / "trimmed").stdout
    assert len(read_hf(tmp_path / "trimmed")["model.embed_tokens.weight"]) == 200
    zoo(*export, tmp_path / "whole", "--vocab-size", 2000)
    assert_same(read_hf(tmp_path / "whole"), read_hf(trained))
    assert json.loads((tmp_path / "whole" / "config.json").read_text())["vocab_size"] == 2000


def test_tokens_that_an_fsdp_run_added_are_kept_on_request(tmp_path):
    from torch.distributed import checkpoint

    trained = read_hf(tiny("llama", vocab_size=2000, tie_word_embeddings=True))
    checkpoint.save(trained, checkpoint_id=tmp_path / "run", no_dist=True)
    origin = tiny("llama", tie_word_embeddings=True)
    zoo("convert", "dist-to-hf", tmp_path / "run", tmp_path / "hf", "--origin", origin, "--vocab-size", 2000)
    assert_same(read_hf(tmp_path / "hf"), trained)
    assert json.loads((tmp_path / "hf" / "config.json").read_text())["vocab_size"] == 2000


def test_side_files_travel_through_megatron(tmp_path):
    hf = copy_of(tiny("llama"), tmp_path / "hf")
    (hf / "code").mkdir()
    kept = {"tokenizer.json": b"{}\r\n", "code/model.py": b"\xff\x00"}
    for name, content in (kept | {"model.gguf": b"weights"}).items():
        (hf / name).write_bytes(content)
    zoo("convert", "hf-to-dist", hf, tmp_path / "dist")
    zoo("convert", "dist-to-hf", tmp_path / "dist", tmp_path / "back")
    files = {str(path.relative_to(tmp_path / "back")) for path in (tmp_path / "back").rglob("*.*")}
    assert files == {*kept, "config.json", "generation_config.json", "model.safetensors"}
    for name in files - {"model.safetensors"}:
        assert (tmp_path / "back" / name).read_bytes() == (hf / name).read_bytes()


def test_dtype_is_changed_only_when_asked(tmp_path):
    hf = tiny("llama")
    zoo("convert", "hf-to-dist", hf, tmp_path / "dist", "--dtype", "f32")
    assert {tensor.dtype for tensor in read_dist(tmp_path / "dist")[0].values()} == {torch.float32}
    account = zoo_json("convert", "dist-to-hf", tmp_path / "dist", tmp_path / "back", "--origin", hf)
    assert sorted(account["narrowed"]) == sorted(read_hf(hf))
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))
    zoo("convert", "dist-to-hf", tmp_path / "dist", tmp_path / "half", "--dtype", "f16")
    assert_same(read_hf(tmp_path / "half"), {name: tensor.half() for name, tensor in read_hf(hf).items()})
    assert json.loads((tmp_path / "half" / "config.json").read_text())["dtype"] == "float16"


def test_a_stored_head_of_a_tied_model_must_be_the_embedding(tmp_path):
    hf = copy_of(tiny("llama", vocab_size=2000, tie_word_embeddings=True), tmp_path / "hf")
    tensors = read_hf(hf)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    zoo("convert", "hf-to-dist", write_hf(hf, tensors), tmp_path / "dist")
    assert "output_layer.weight" not in dist_metadata(tmp_path / "dist")
    zoo("convert", "dist-to-hf", tmp_path / "dist", tmp_path / "back")
    assert_same(read_hf(tmp_path / "back"), tensors)
    tensors["lm_head.weight"][-1, -1] += 1
    write_hf(hf, tensors)
    out = tmp_path / "out"
    refused("convert", "hf-to-dist", hf, out, output=out, saying=["lm_head.weight", "differs"])


NORM = "model.layers.2.input_layernorm.weight"


@pytest.mark.parametrize(
    ("config", "change", "options", "saying"),
    [
        ({}, {"model.surprise.weight": torch.ones(2)}, [], "no rule of the mapping knows model.surprise"),
        ({}, {NORM: None}, [], f"missing: {NORM}"),
        ({}, {NORM: torch.ones(47)}, [], f"{NORM} has the shape [47], but config.json calls for [48]"),
        ({"num_hidden_layers": 3}, {}, [], "knows model.layers.3."),
        ({"num_key_value_heads": 3}, {}, [], "k_proj.weight has the shape"),
        ({"hidden_size": None}, {}, [], "config.json has no hidden_size"),
        ({"model_type": "okapi"}, {}, [], "unknown family: no mapping has the model_type okapi"),
        ({}, {}, ["--tp", 4], "6 attention heads do not divide by TP 4"),
        ({}, {}, ["--etp", 3], "a width of 20 does not divide by expert TP 3"),
        ({}, {}, ["--ep", 3], "4 experts do not divide by EP 3"),
        ({}, {}, ["--pp", 5], "PP 5 leaves a stage without"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(config, change, options, saying, tmp_path):
    hf = copy_of(tiny("qwen3_moe"), tmp_path / "hf", **config)
    write_hf(hf, {name: tensor for name, tensor in (read_hf(hf) | change).items() if tensor is not None})
    out = tmp_path / "out"
    refused("convert", "hf-to-dist", hf, out, "--trainer", "slime", *options, output=out, saying=saying)


@pytest.mark.parametrize(
    ("config", "saying"),
    [
        ({"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 8}, "attention heads"),
        ({"rms_norm_eps": 1e-5}, "norm epsilon"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "RoPE base"),
    ],
)
def test_an_origin_that_disagrees_with_the_run_is_refused(config, saying, tmp_path):
    origin, out = copy_of(SAVED / "qwen3-tp2-pp2" / "hf", tmp_path / "origin", **config), tmp_path / "out"
    source = SAVED / "qwen3-tp2-pp2" / "megatron"
    refused("convert", "dist-to-hf", source, out, "--origin", origin, output=out, saying=saying)


def test_what_cannot_be_guessed_is_asked_for(tmp_path):
    out = tmp_path / "out"
    refused("convert", "hf-to-dist", tiny("qwen3_moe"), out, output=out, saying="--trainer slime")
    refused("convert", "dist-to-hf", SAVED / "qwen3-tp2-pp2" / "megatron", out, output=out, saying="--origin")
    refused("convert", "dist-to-hf", tiny("llama"), out, output=out, saying="hf-to-dist")


def test_mapping_check_points_at_the_mistake(tmp_path):
    mapping = tmp_path / "mine.zoo"
    mapping.write_text("zoo 1\ninclude decoder\nblock extra {\n  linear a [F, H] <=> b [F, D]\n}\n")
    message = zoo("mapping", "check", mapping, status=2).stderr
    assert f"{mapping}:4:23" in message and "^^^^^^^^" in message


def test_two_mapping_files_of_one_name_are_refused(tmp_path):
    for family in ("okapi", "zebra"):
        (tmp_path / family).mkdir()
        (tmp_path / family / "mine.zoo").write_text(f"zoo 1\nfamily {family} for megatron\ninclude decoder\n")
    both = [f"--mapping={tmp_path / family / 'mine.zoo'}" for family in ("okapi", "zebra")]
    assert "are both the mapping `mine`" in zoo("models", *both, status=2).stderr


def test_a_save_in_hugging_faces_format_is_found_below_a_trainers_root(tmp_path):
    copy_of(tiny("llama"), tmp_path / "run" / "checkpoint-500")
    zoo("convert", "hf-to-dist", tmp_path / "run", tmp_path / "dist")
    zoo("convert", "dist-to-hf", tmp_path / "dist", tmp_path / "back")
    assert_same(read_hf(tmp_path / "back"), read_hf(tiny("llama")))


def test_inspect_counts_the_same_model_in_any_form():
    folder = SAVED / "qwen3-moe-tp2-ep2"
    parameters = sum(math.prod(tensor.shape) for tensor in read_hf(folder / "hf").values())
    saved = zoo_json("inspect", folder / "megatron", "--origin", folder / "hf")
    assert (saved["format"], saved["layer_keys"], saved["saved_parallelism"]["ep"]) == (
        "torch_dist",
        "stacked",
        2,
    )
    for found in (
        saved,
        zoo_json("inspect", folder / "hf"),
        zoo_json("inspect", folder / "hf" / "config.json"),
    ):
        assert (found["model_type"], found["parameters"]) == ("qwen3_moe", parameters)
        assert found["sizing"]["valid_sizes"] == {
            "tp": [1, 2, 6],
            "pp": [1, 2, 4],
            "ep": [1, 2, 4],
            "etp": [1, 2, 4, 5, 10, 20],
        }
    assert "--origin" in zoo_json("inspect", folder / "megatron")["problems"][0]["hint"]


def test_inspect_gives_the_bytes_that_megatrons_ranks_hold():
    folder = SAVED / "qwen2-legacy-tp2-pp2"
    ranks = [torch.load(path, weights_only=False)["model"] for path in folder.glob("megatron/*/*/*.pt")]
    held = max(sum(t.nbytes for t in rank.values() if t is not None) for rank in ranks)
    assert zoo_json("inspect", folder / "hf", "--tp", 2, "--pp", 2)["sizing"]["per_rank"][0]["bytes"] == held
