"""`zoo args`, against slime's flags, the judge's own reading of a config, and transformers' defaults."""

import itertools
import json
import subprocess
import sys

import pytest

from support import FIXTURES, JUDGE, ZOO, copy_of, read_dist, refused, tiny, zoo, zoo_json

sys.path.append(str(JUDGE))
import newer_transformers  # noqa: E402
from tiny_families import FAMILIES  # noqa: E402

SLIME = sorted(path for path in (FIXTURES / "slime").iterdir() if path.is_dir())
# The settings that a config cannot do without, since the tensors' shapes follow from them.
SIZES = """model_type text_config vision_config vocab_size hidden_size intermediate_size num_hidden_layers
    num_attention_heads max_position_embeddings moe_intermediate_size num_experts num_local_experts
    n_routed_experts moe_num_experts""".split()
NO_DEFAULT = dict.fromkeys(["deepseek_v2", "dots1"], ["num_experts_per_tok"])
HEADS = dict(glm5_next=64, helium=40)  # A multiple of its default number of KV heads.


def flags_of(model, *options):
    return zoo_json("args", model, *options)["flags"]


def disagreements(model, words):
    done = zoo("--json", "args", model, "--check", "--", *words, status=None)
    found = {one["flag"]: (one["given"], one["expected"]) for one in json.loads(done.stdout)["disagreements"]}
    assert done.returncode == bool(found), done.stdout
    return found


def slime_words(name):
    return (FIXTURES / "slime" / name / "flags.txt").read_text().split()


def config_file(path, config):
    path.write_text(json.dumps(config))
    return path


@pytest.mark.parametrize("fixture", SLIME, ids=lambda path: path.name)
def test_slimes_flags_are_accepted_until_one_is_changed(fixture):
    hf, words = fixture / "hf", slime_words(fixture.name)
    assert disagreements(hf, words) == {}
    for flag in ["--rotary-base", "--num-query-groups"]:
        changed, was = [*words, flag, "3"], 4  # Latent attention has a KV head for each query head.
        if flag in words:
            at = words.index(flag) + 1
            changed, was = [*words[:at], "3", *words[at + 1 :]], int(words[at])
        assert disagreements(hf, changed) == {flag: (3, was)}


@pytest.mark.parametrize("fixture", SLIME, ids=lambda path: path.name)
def test_the_printed_flags_load_what_slimes_own_do(fixture):
    words = slime_words(fixture.name)
    options = ["--vision"] * ("vision" in fixture.name) + ["--no-mtp"] * ("--mtp-num-layers" not in words)
    printed = zoo("args", fixture / "hf", "--trainer", "slime", *options).stdout.split()
    ours, theirs = (zoo_json("args", fixture / "hf", "--check", "--", *it)["run"] for it in (printed, words))
    for key in ["trainer", "layer_keys", "mtp_layers", "vision"]:
        assert ours[key] == theirs[key], key
    of_checkpoint = flags_of(fixture / "megatron", "--origin", fixture / "hf", "--trainer", "slime")
    assert of_checkpoint == flags_of(fixture / "hf", "--trainer", "slime", *options)


def test_the_message_has_the_flag_and_both_values():
    words = [word for word in slime_words("glm4_moe") if word != "--qk-layernorm"]
    done = zoo("args", FIXTURES / "slime/glm4_moe/hf", "--check", "--", *words, "--rotary-base=7", status=1)
    assert done.stdout.splitlines() == [
        "--qk-layernorm (norms on queries and keys) is absent, but config.json calls for it",
        "--rotary-base (RoPE base) is 7, but config.json calls for 10000",
    ]


@pytest.mark.parametrize(
    ("name", "more", "found"),
    [
        ("glm4_moe", "--lr 1e-4 --use-distributed-optimizer --rollout-batch-size 8 --eps-clip -0.2", []),
        ("glm4_moe", "--moe-layer-freq [0]*2+[1]*2", ["--moe-layer-freq"]),
        ("glm4_moe", "--mtp-num-layers 2", ["--mtp-num-layers"]),
        ("glm4_moe", "--spec slime_plugins.models.glm4 get_glm_spec", ["--spec"]),
        ("glm4", "--mtp-num-layers 1", ["--mtp-num-layers"]),
        ("qwen3_5", "--spec slime_plugins.models.qwen3_next get_qwen3_next_spec", ["--spec"]),
        ("mimo", "--num-experts 8 --vocab-size 256", ["--vocab-size", "--num-experts"]),
    ],
)
def test_further_flags(name, more, found):
    assert list(disagreements(FIXTURES / "slime" / name / "hf", slime_words(name) + more.split())) == found


def test_flags_that_are_no_whole_model_or_no_flags():
    hf = FIXTURES / "slime/mimo/hf"
    assert "absent were not checked" in zoo("args", hf, "--check", "--", "--num-layers", 4).stderr
    assert disagreements(hf, ["--num-layers", 5]) == {"--num-layers": (5, 4)}
    assert "TP 4" in zoo("args", hf, "--check", "--", "--tensor-model-parallel-size", 4, status=1).stdout
    for words in [[], ["--moe-layer-freq", "[exit()]"], ["--num-layers"], ["--tensor-model-parallel-size=0"]]:
        assert "error" in zoo("args", hf, "--check", "--", *words, status=2).stderr


def megatron_builds(layers, pp, virtual, **settings):
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

    sizes = dict(pipeline_model_parallel_size=pp, virtual_pipeline_model_parallel_size=virtual)
    try:
        config = TransformerConfig(
            num_layers=layers, hidden_size=8, num_attention_heads=2, pipeline_dtype=float, **sizes, **settings
        )
        chunks = itertools.product(range(virtual) if virtual else [None], range(pp))
        return sum(get_num_layers_to_build(config, chunk, rank) for chunk, rank in chunks) == layers
    except (AssertionError, ValueError):
        return False


def test_a_pipeline_is_refused_where_megatron_refuses_it(tmp_path):
    hf, verdicts = copy_of(tiny("llama"), tmp_path / "hf", num_hidden_layers=14), []
    options = [2, 3, 4], [None, 2], [None, 4], [None, 2, 10], [False, True], [False, True]
    for pp, virtual, first, last, embedding, loss in itertools.product(*options):
        flags = {
            "pipeline-model-parallel-size": pp,
            "num-virtual-stages-per-pipeline-rank": virtual,
            "decoder-first-pipeline-num-layers": first,
            "decoder-last-pipeline-num-layers": last,
            "account-for-embedding-in-pipeline-split": embedding,
            "account-for-loss-in-pipeline-split": loss,
        }
        words = [f"--{flag}" + f"={value}" * (value is not True) for flag, value in flags.items() if value]
        builds = megatron_builds(
            14,
            pp,
            virtual,
            num_layers_in_first_pipeline_stage=first,
            num_layers_in_last_pipeline_stage=last,
            account_for_embedding_in_pipeline_split=embedding,
            account_for_loss_in_pipeline_split=loss,
        )
        zoo("args", hf / "config.json", "--check", "--", *words, status=int(not builds))
        verdicts.append(builds)
    assert min(verdicts.count(True), verdicts.count(False)) > 10


def test_a_dense_model_has_no_expert_parallelism():
    assert not megatron_builds(4, 1, None, expert_model_parallel_size=2)
    done = zoo("args", tiny("llama"), "--check", "--", "--expert-model-parallel-size=2", status=1)
    assert "EP 2" in done.stdout


def test_no_flags_are_guessed_for_a_checkpoint_whose_keys_cannot_be_read(tmp_path):
    fixture = FIXTURES / "slime/qwen3_next"
    damaged = copy_of(fixture / "megatron", tmp_path / "damaged")
    (damaged / "release/.metadata").unlink()
    assert ".metadata" in zoo("args", damaged, "--origin", fixture / "hf", status=2).stderr


def test_a_file_of_weights_is_no_config():
    weights = FIXTURES / "slime/mimo/hf/model.safetensors"
    assert "give the folder that holds it" in zoo("args", weights, status=2).stderr


def test_conversion_refuses_flags_that_disagree(tmp_path):
    hf, out = FIXTURES / "slime/mimo/hf", tmp_path / "out"
    words = [*slime_words("mimo"), "--rotary-base", "7"]
    refused(
        "convert", "hf-to-dist", hf, out, "--", *words, output=out, saying=["--rotary-base", "7", "10000"]
    )


@pytest.mark.parametrize(("frequency", "key"), [("1", "layers.mlp"), ("[1]*4", "layers.3.mlp")])
def test_the_flags_settle_the_layer_keys(frequency, key, tmp_path):
    words = [*zoo_json("args", tiny("qwen3_moe"))["words"], "--moe-layer-freq", frequency]
    zoo("convert", "hf-to-dist", tiny("qwen3_moe"), tmp_path / "out", "--", *words)
    assert f"decoder.{key}.router.weight" in read_dist(tmp_path / "out")[0]
    assert flags_of(tmp_path / "out")["--moe-layer-freq"] == (1 if frequency == "1" else [1] * 4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_flags_survive_a_shell_array_and_their_own_check(family, tmp_path):
    script = 'FLAGS=($("$0" args "$1" $2)) && "$0" args "$1" --check -- "${FLAGS[@]}"'
    for trainer in next(it["trainers"] for it in zoo_json("models") if it["model_type"] == family):
        command = ["bash", "-c", script, ZOO, tiny(family), f"--trainer={trainer}"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0 and "agree" in done.stdout and "warning" not in done.stderr, done


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "mimo"])
def test_what_a_config_leaves_out_is_what_transformers_fills_in(family, tmp_path):
    def sizes_of(config):
        kept = {key: value for key, value in config.items() if key in SIZES + NO_DEFAULT.get(family, [])}
        if "thinker_config" in config:
            return kept | dict(thinker_config=sizes_of(config["thinker_config"]))
        if "text_config" in kept:
            return kept | dict(text_config=sizes_of(kept["text_config"]))
        return kept | dict(num_attention_heads=HEADS.get(family, 32), hidden_size=64, num_hidden_layers=8)

    bare = sizes_of(json.loads((tiny(family) / "config.json").read_text()))
    if family == "qwen3_asr":  # transformers knows its config only without a thinker.
        bare = dict(model_type=family, text_config=bare["thinker_config"]["text_config"])
    if family in ("internvl", "mistral3", "qwen3_asr"):
        # Releases that are silent on it have a head of their own, which transformers then does not tie.
        bare["tie_word_embeddings"] = False
    if family in newer_transformers.MODEL_TYPES:
        filled = newer_transformers.call("newer_transformers.filled_config", bare)
    else:
        filled = newer_transformers.filled_config(json.loads(json.dumps(bare)))
    ours, theirs = (flags_of(config_file(tmp_path / "config.json", it), "--no-mtp") for it in (bare, filled))
    assert ours == theirs


@pytest.mark.parametrize(
    ("family", "scaling", "flag"),
    [
        ("qwen3", None, "--rotary-base"),
        ("qwen3", dict(type="yarn", factor=4, original_max_position_embeddings=64), "--yarn-beta-fast"),
        ("llama", dict(type="linear", factor=2.0), "--rotary-seq-len-interpolation-factor"),
        (
            "llama",
            dict(
                rope_type="llama3",
                factor=32.0,
                low_freq_factor=1.0,
                high_freq_factor=4.0,
                original_max_position_embeddings=8192,
            ),
            "--rope-scaling-factor",
        ),
        ("deepseek_v3", dict(type="yarn", factor=40, mscale=1.0, mscale_all_dim=1.0), "--mscale-all-dim"),
        ("gemma3_text", dict(rope_type="linear", factor=8.0), "--rotary-base"),
    ],
)
def test_transformers_4_and_5_give_the_same_flags(family, scaling, flag, tmp_path):
    import transformers

    old = json.loads((tiny(family) / "config.json").read_text()) | dict(rope_theta=5e5, rope_scaling=scaling)
    del old["rope_parameters"]
    new = transformers.AutoConfig.for_model(**json.loads(json.dumps(old))).to_dict()
    assert "rope_parameters" in new and not {"rope_theta", "rope_scaling"} & set(new)
    flags = flags_of(config_file(tmp_path / "old.json", old))
    assert flags == flags_of(config_file(tmp_path / "new.json", new))
    assert flags["--rotary-base"] == 500000 and flag in flags


# The judge's TransformerConfig has these under other names.
FIELDS = {
    "--norm-epsilon": "layernorm_epsilon",
    "--num-experts": "num_moe_experts",
    "--apply-layernorm-1p": "layernorm_zero_centered_gamma",
}
SWITCHES = """--add-qkv-bias --qk-layernorm --rotary-interleaved --apply-layernorm-1p --attention-output-gate
    --multi-latent-attention --moe-router-pre-softmax --moe-router-enable-expert-bias
    --moe-shared-expert-gate"""
UNCOMPARED = "--moe-grouped-gemm --moe-router-dtype --mtp-num-layers --window-size --position-embedding-type"


@pytest.mark.parametrize(
    "family",
    """llama mixtral phi3 qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe deepseek_v3 glm4_moe
    glm4_moe_lite gpt_oss ernie4_5 ernie4_5_moe""".split(),
)
def test_the_flags_are_the_settings_with_which_the_judge_gets_the_right_logits(family):
    import transformers

    from megatron_config import Layout, transformer_config

    hf = transformers.AutoConfig.from_pretrained(tiny(family)).get_text_config()
    settings = vars(transformer_config(hf, Layout()))
    flags = dict.fromkeys(SWITCHES.split(), False) | flags_of(tiny(family))
    if "--linear-attention-freq" in flags and "--num-experts" in flags:
        # Every layer has experts, which a list says too, and so no layer has the dense width.
        assert flags.pop("--moe-layer-freq") == [settings["moe_layer_freq"]] * 4
        del flags["--ffn-hidden-size"]
    ours = {
        FIELDS.get(flag, flag[2:].replace("-", "_")): v
        for flag, v in flags.items()
        if flag not in UNCOMPARED.split()
    }
    shared = [field for field in ours if field in settings]
    assert len(shared) > 15
    assert {field: ours[field] for field in shared} == {field: settings[field] for field in shared}
    assert settings["add_bias_linear"] == ("--disable-bias-linear" not in flags)


@pytest.mark.parametrize(
    ("family", "config", "saying"),
    [
        ("ernie4_5_moe", {}, "cannot compute ERNIE's routing"),
        ("deepseek_v3", dict(norm_topk_prob=False), "cannot compute this routing"),
        ("deepseek_v3", dict(num_experts_per_tok=2), "rates a group by 1"),
        ("llama", dict(rope_parameters=dict(rope_type="dynamic", factor=2.0)), "RoPE (dynamic)"),
        ("llama", dict(hidden_act="gelu"), "gated gelu"),
        ("gemma3_text", {}, "Megatron-Bridge"),
    ],
)
def test_what_megatron_cannot_compute_is_said(family, config, saying, tmp_path):
    done = zoo("args", copy_of(tiny(family), tmp_path / "hf", **config))
    assert saying in done.stderr and "--zoo" not in done.stdout


def test_every_published_config_has_flags(published_configs):
    for path in published_configs.glob("*.json"):
        if not path.name.endswith(".index.json"):
            assert disagreements(path, zoo_json("args", path)["words"]) == {}, path.name
