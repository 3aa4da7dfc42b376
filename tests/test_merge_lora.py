"""`zoo merge lora` against PEFT."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from adapters import PROJECTIONS, TOKENS, assert_close, assert_one_rounding, edit, load, logits, train
from support import assert_same, copy_of, read_hf, refused, tiny, write_hf, zoo, zoo_json

EXPERTS = dict(target_parameters=["experts.down_proj", "experts.gate_up_proj"])
Q = "base_model.model.model.layers.0.self_attn.q_proj"

CASES = {
    "all linear layers": ("llama", dict(target_modules="all-linear")),
    "rslora": ("llama", dict(use_rslora=True, r=9)),
    "dora": ("qwen2", dict(use_dora=True, target_modules=PROJECTIONS)),
    "patterns": (
        "llama",
        dict(
            target_modules=PROJECTIONS,
            rank_pattern={
                r"1\.self_attn\.q_proj": 2,
                "q_proj": 7,
                "proj": 3,
                r"^model\.layers\.(?!0).*up_proj": 5,
            },
            alpha_pattern={"v_proj": 13, r"layers\.2\..*": 1},
        ),
    ),
    "embedding and head": ("llama", dict(target_modules=["embed_tokens", "lm_head"])),
    "dora embedding": ("llama", dict(target_modules=["embed_tokens", "lm_head"], use_dora=True)),
    "lora_bias": ("qwen2", dict(lora_bias=True)),
    "all biases": ("qwen2", dict(bias="all")),
    "lora_only biases": ("qwen2", dict(bias="lora_only", lora_bias=True)),
    "modules_to_save": ("llama", dict(modules_to_save=["lm_head", "input_layernorm", "layers.1.mlp"])),
    "trainable tokens": (
        "llama",
        dict(trainable_token_indices={"embed_tokens": [7, 3, 199], "lm_head": [0]}),
    ),
    "fused projections": ("phi3", dict(target_modules=["qkv_proj", "gate_up_proj"])),
    "experts stored one by one": ("qwen3_moe", EXPERTS),
    "one expert parameter": (
        "qwen3_moe",
        dict(target_parameters=["gate_up_proj"], rank_pattern={"gate_up_proj": 3}),
    ),
    "experts by module name": ("qwen3_moe", dict(target_modules=[*PROJECTIONS, "gate"])),
    "whole experts": ("qwen3_moe", dict(modules_to_save=["experts"])),
    "renamed experts and router": ("mixtral", dict(target_modules=["w1", "w2", "w3", "gate"])),
    "shared experts and latent attention": ("deepseek_v3", dict(target_modules="all-linear")),
    "a shared expert of another name": ("hy_v3", EXPERTS | dict(target_modules=PROJECTIONS)),
    "a renamed router": ("hy_v3", dict(target_modules=[], target_parameters=["mlp.gate.weight"])),
    "a nested text model": ("kimi_k25", EXPERTS | dict(target_modules=["q_b_proj", "o_proj", "up_proj"])),
    "norms after each block": ("exaone4", dict(target_modules="all-linear", modules_to_save=["q_norm"])),
    "a dense MTP layer": ("exaone_moe", EXPERTS | dict(target_modules=PROJECTIONS)),
    "experts under other names": ("granitemoe", EXPERTS | dict(target_modules=["q_proj"])),
    "softmax experts and latent attention": (
        "deepseek_v2",
        EXPERTS | dict(target_modules=["q_b_proj", "o_proj"]),
    ),
    "an ungated MLP": ("arcee", dict(target_modules="all-linear")),
    "norms across heads": ("olmoe", EXPERTS | dict(modules_to_save=["q_norm"])),
    "gates of linear attention": (
        "glm5_next",
        EXPERTS | dict(target_modules=["q_proj", "b_proj", "f_a_proj", "g_b_proj", "q_b_proj", "wk"]),
    ),
    "factors after the adapter": ("falcon_h1", dict(target_modules=["in_proj", "k_proj", "gate_proj"])),
    "a tower with a merger": ("glm4v_moe", EXPERTS | dict(target_modules=["q_proj", "qkv", "merger.proj"])),
    "a gate on attention": ("muse_glimmer", dict(target_modules=[*PROJECTIONS, "vision_projection"])),
    "a gate for each head": ("step3p7", EXPERTS | dict(target_modules=r".*(language.*_proj|mlp\.fc1)")),
    "stacked experts": ("step3p5", EXPERTS),
    "weighted inputs": ("llama4", EXPERTS | dict(target_modules=PROJECTIONS)),
    "fused experts": ("qwen3_5_moe", EXPERTS | dict(target_modules=["q_proj", "in_proj_qkv", "qkv"])),
    "transposed experts": ("qwen3_vl_moe", EXPERTS),
    "interleaved experts": ("gpt_oss", EXPERTS),
    "expert biases": ("gpt_oss", dict(target_parameters=["gate_up_proj_bias", "down_proj"])),
    "multimodal prefixes": (
        "qwen2_5_vl",
        dict(target_modules=["q_proj", "up_proj", "qkv", "proj", "merger.mlp.0"]),
    ),
    "exaone4_5": ("exaone4_5", dict(target_modules=["q_proj", "up_proj", "qkv"])),
    "glm4v": ("glm4v", dict(target_modules=["q_proj", "gate_up_proj", "qkv"])),
    "glm_ocr": ("glm_ocr", dict(target_modules=["q_proj", "down_proj"])),
    "internvl": ("internvl", dict(target_modules=["q_proj", "linear_1"])),
    "ministral3": ("ministral3", dict(target_modules="all-linear")),
    "mistral3": ("mistral3", dict(target_modules=["q_proj", "up_proj", "linear_2", "lm_head"])),
    "qwen2_5_omni": ("qwen2_5_omni", dict(target_modules=["q_proj", "up_proj", "attn.q", "lm_head"])),
    "qwen2_audio": ("qwen2_audio", dict(target_modules=["q_proj", "linear"])),
    "qwen2_vl": ("qwen2_vl", dict(target_modules=["q_proj", "fc1"])),
    "qwen3_asr": ("qwen3_asr", dict(target_modules=["q_proj", "up_proj", "fc1"])),
    "qwen3_omni_moe": ("qwen3_omni_moe", EXPERTS | dict(target_modules=["q_proj", "qkv"])),
    "mamba and ungated experts": (
        "nemotron_h",
        dict(
            target_modules=["in_proj", "q_proj", "fc1_latent_proj", "shared_experts.up_proj"],
            target_parameters=["experts.up_proj", "experts.down_proj"],
        ),
    ),
    "experts beside an MLP": ("gemma4", EXPERTS | dict(target_modules=r".*language_model.*(proj|gate)")),
    "per-layer embeddings and shared keys": ("gemma4_text", dict(target_modules="all-linear")),
    "narrower values": ("mimo_v2_flash", EXPERTS | dict(target_modules=PROJECTIONS)),
    "scaled embedding": ("gemma3_text", dict(target_modules=["embed_tokens"])),
}

# The options, and whether the merged model can still tie its head.
TIED = {
    "untouched": (dict(), True),
    "head": (dict(target_modules=["lm_head"]), False),
    "embedding": (dict(target_modules=["embed_tokens"]), False),
    "both": (dict(target_modules=["embed_tokens", "lm_head"]), False),
    "both as one": (dict(target_modules=["embed_tokens"], ensure_weight_tying=True), True),
    "saved head": (dict(modules_to_save=["lm_head"]), False),
    "saved embedding": (dict(modules_to_save=["embed_tokens"]), False),
    "saved as one": (dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True), True),
    "tokens": (dict(trainable_token_indices=[7, 3]), True),
    "tokens of the head": (dict(trainable_token_indices={"lm_head": [7, 3]}), False),
    "other tokens on each side": (
        dict(trainable_token_indices={"embed_tokens": [3], "lm_head": [7, 1]}),
        False,
    ),
    "tokens under an adapted head": (dict(trainable_token_indices=[7, 3], target_modules=["lm_head"]), False),
}


def merge(base, adapter, out, *options):
    zoo("merge", "lora", base, adapter, out, "--no-sync", *options)
    return out


def check_merge(base, adapter, unmerged, tmp_path, **inputs):
    """The f32 merge computes what PEFT does unmerged, and the bf16 one is that, rounded."""
    exact = merge(base, adapter, tmp_path / "f32", "--dtype", "f32")
    expected = logits(unmerged, **inputs)
    assert_close(logits(load(exact), **inputs), expected)
    before = logits(load(base), **inputs)
    width = min(before.shape[-1], expected.shape[-1])
    assert (before[..., :width] - expected[..., :width]).abs().max() > 0.01
    rounded, stored = merge(base, adapter, tmp_path / "bf16"), read_hf(base)
    dtype = {name: tensor.dtype for name, tensor in stored.items()}
    sums = read_hf(exact)
    assert_same(read_hf(rounded), {name: t.to(dtype.get(name, torch.bfloat16)) for name, t in sums.items()})
    return rounded


def check_weights(rounded, unmerged):
    """Against PEFT's own merge in f64, which also covers what no token reaches."""
    exact = unmerged.double().merge_and_unload().state_dict()
    for name, tensor in load(rounded).state_dict().items():
        if not torch.equal(tensor.double(), exact[name]):
            assert torch.equal(tensor.bfloat16().float(), tensor), name
            assert_one_rounding(tensor.bfloat16(), exact[name])


@pytest.mark.parametrize("case", CASES)
def test_merged_model_is_the_unmerged_one(case, tmp_path):
    family, options = CASES[case]
    unmerged = train(tiny(family), tmp_path / "adapter", **options)
    rounded = check_merge(tiny(family), tmp_path / "adapter", unmerged, tmp_path)
    if family != "gemma3_text":  # PEFT's own merge changes a tied head too.
        check_weights(rounded, unmerged)


@pytest.mark.parametrize("resize", [None, 208])
@pytest.mark.parametrize("case", TIED)
def test_tied_head_is_untied_when_it_must_be(case, resize, tmp_path):
    (options, stays_tied), base = TIED[case], tiny("llama", tie_word_embeddings=True)
    unmerged = train(base, tmp_path / "adapter", resize=resize, **options)
    if resize and case == "tokens under an adapted head":  # PEFT saves the new rows nowhere.
        out = tmp_path / "out"
        refused("merge", "lora", base, tmp_path / "adapter", out, output=out, saying="[208, 4]")
        return
    out = check_merge(base, tmp_path / "adapter", unmerged, tmp_path)
    config = json.loads((out / "config.json").read_text())
    assert (config["tie_word_embeddings"], config["vocab_size"]) == (stays_tied, resize or 200)
    assert ("lm_head.weight" in read_hf(out)) != stays_tied


def test_resized_vocabulary_brings_its_tokenizer(tmp_path):
    base, adapter = copy_of(tiny("llama"), tmp_path / "base"), tmp_path / "adapter"
    unmerged = train(base, adapter, resize=203, trainable_token_indices=[201, 3])
    for name in ["tokenizer.json", "vocab.json", "tokenizer_config.json", "README.md"]:
        (base / name).write_text('"base"')
    (adapter / "additional_chat_templates").mkdir()
    brought = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    for name in [*brought, "additional_chat_templates/tools.jinja"]:
        (adapter / name).write_text('"adapter"')
    out = check_merge(base, adapter, unmerged, tmp_path)
    assert_close(logits(load(tmp_path / "f32"), TOKENS + 3), logits(unmerged, TOKENS + 3))
    files = [path for path in out.rglob("*") if path.is_file()]
    texts = {path.name: path.read_text() for path in files if path.stat().st_size < 10}
    assert texts == {"README.md": '"base"'} | dict.fromkeys([*brought, "tools.jinja"], '"adapter"')
    assert not (out / "adapter_config.json").exists()


@pytest.mark.parametrize("template", ["the adapter's", None])
def test_chat_template_within_the_tokenizers_config(template, tmp_path):
    base, adapter = copy_of(tiny("llama"), tmp_path / "base"), tmp_path / "adapter"
    train(base, adapter, modules_to_save=["lm_head"])
    (base / "chat_template.jinja").write_text("the base's")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    Tokenizer(WordLevel({"a": 0}, "a")).save(str(adapter / "tokenizer.json"))
    (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    out = merge(base, adapter, tmp_path / "out")
    merged = transformers.PreTrainedTokenizerFast.from_pretrained(out)
    assert merged.chat_template == (template or "the base's")
    assert (out / "chat_template.json").exists()


@torch.no_grad()
def unmapped(folder, auto, config):
    """A model of a family that zoo has no mapping for."""
    torch.manual_seed(0)
    model = auto.from_config(config)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("options", [dict(), dict(use_dora=True), dict(target_modules=["c_proj", "lm_head"])])
def test_gpt2_stores_its_weights_transposed(options, tmp_path):
    config = transformers.GPT2Config(vocab_size=200, n_embd=32, n_layer=2, n_head=4, n_positions=32)
    base = unmapped(tmp_path / "base", transformers.AutoModelForCausalLM, config)
    options = dict(target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True) | options
    check_merge(base, tmp_path / "adapter", train(base, tmp_path / "adapter", **options), tmp_path)


def test_llava_has_other_prefixes_on_disk(tmp_path):
    sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=200, **sizes),
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        image_token_index=4,
    )
    base = unmapped(tmp_path / "base", transformers.AutoModelForImageTextToText, config)
    assert "language_model.model.layers.0.self_attn.q_proj.weight" in read_hf(base)
    targets = ["q_proj", "linear_1", "lm_head", "patch_embedding"]
    unmerged = train(base, tmp_path / "adapter", target_modules=targets, use_dora=True)
    image = dict(tokens=torch.tensor([[5, 4, 4, 4, 4, 9, 3]]), pixel_values=torch.randn(1, 3, 8, 8))
    check_merge(base, tmp_path / "adapter", unmerged, tmp_path, **image)


def early_layout(tensors, experts=4):
    """Fused experts as PEFT saved them before 0.19.1, which multiply to the transpose."""
    tensors = dict(tensors)
    for key in [key for key in tensors if ".experts." in key and "lora_A" in key]:
        partner = key.replace("lora_A", "lora_B")
        a, b = tensors[key].unflatten(0, (experts, -1)), tensors[partner].unflatten(1, (-1, experts))
        tensors[key], tensors[partner] = b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1)
    return tensors


@pytest.mark.parametrize(
    ("width", "parameters", "version"),
    [(20, EXPERTS, None), (24, EXPERTS, None), (48, dict(target_parameters=["down_proj"]), "0.19.0")],
)
def test_early_layout_of_fused_experts(width, parameters, version, tmp_path):
    base, adapter = tiny("qwen3_moe", moe_intermediate_size=width), tmp_path / "adapter"
    unmerged = train(base, adapter, **parameters)
    expected = read_hf(check_merge(base, adapter, unmerged, tmp_path))
    edit(adapter, early_layout, peft_version=version)
    assert_same(read_hf(merge(base, adapter, tmp_path / "early")), expected)
    if version:
        edit(adapter, peft_version=None)
        refused(
            "merge", "lora", base, adapter, tmp_path / "out", output=tmp_path / "out", saying="peft_version"
        )


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_factors_of_fused_experts_in_groups(family, tmp_path):
    """A small budget holds the factors of only some of the five experts at a time."""
    base, adapter = tiny(family, num_experts=5), tmp_path / "adapter"
    expected = read_hf(check_merge(base, adapter, train(base, adapter, **EXPERTS), tmp_path))
    for budget in (1, 8000, 16000):
        out = merge(base, adapter, tmp_path / str(budget), "--threads=1", f"--max-memory={budget}")
        assert_same(read_hf(out), expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "qwen3_vl_moe"])
def test_adapter_with_a_pair_for_each_expert(family, tmp_path):
    def one_by_one(tensors):
        for key in [key for key in tensors if ".experts." in key and "lora_A" in key]:
            a, b = tensors.pop(key).chunk(4), tensors.pop(key.replace("lora_A", "lora_B"))
            names = ["gate_proj", "up_proj"] if "base_layer" in key else ["down_proj"]
            for expert in range(4):
                for name, rows in zip(names, b[:, expert::4].chunk(len(names)), strict=True):
                    module = f"{key.split('.experts.')[0]}.experts.{expert}.{name}"
                    tensors |= {f"{module}.lora_A.weight": a[expert], f"{module}.lora_B.weight": rows}
        return tensors

    unmerged = train(tiny(family), tmp_path / "adapter", **EXPERTS)
    edit(tmp_path / "adapter", one_by_one, target_parameters=None)
    check_merge(tiny(family), tmp_path / "adapter", unmerged, tmp_path)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    train(tiny("llama"), folder)
    return folder


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "adapter")


def test_untouched_tensors_keep_their_bytes_at_any_thread_count(plain, tmp_path):
    base = tiny("llama")
    account = zoo_json("merge", "lora", base, plain, tmp_path / "out", "--threads", 1)
    before, after = read_hf(base), read_hf(tmp_path / "out")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if re.search("[qv]_proj", name)}
    assert account["tensor_counts"] == {"converted": 8, "copied": len(before) - 8, "left_out": 0}
    assert (tmp_path / "out/config.json").read_bytes() == (base / "config.json").read_bytes()
    assert_same(read_hf(merge(base, plain, tmp_path / "again", "--threads", 5)), after)


def test_several_adapters_each_with_its_scale(tmp_path):
    base, first, second = tiny("llama"), tmp_path / "first", tmp_path / "second"
    unmerged = train(base, first, target_modules=["q_proj", "embed_tokens"])
    train(base, second, seed=1, r=3, target_modules=["q_proj", "up_proj", "embed_tokens"])
    unmerged.load_adapter(second, "second")
    unmerged.base_model.set_adapter(["default", "second"])
    for scales, options in [
        ((1, 1), []),
        ((0.5, 0.5), ["--scale", 0.5]),
        ((2, -1), ["--scale", 2, "--scale", -1]),
    ]:
        for module in unmerged.modules():
            if hasattr(module, "set_scale"):
                module.set_scale("default", scales[0])
                module.set_scale("second", scales[1])
        out = merge(base, first, tmp_path / "out", "--lora", second, "--dtype", "f32", "--force", *options)
        assert_close(logits(load(out)), logits(unmerged))


def test_later_adapter_may_not_replace_what_an_earlier_one_changed(tmp_path):
    base, out = tiny("llama"), tmp_path / "out"
    train(base, tmp_path / "low", target_modules=["lm_head"])
    train(base, tmp_path / "whole", modules_to_save=["lm_head"])
    command = "merge", "lora", base, tmp_path / "low", out, "--lora", tmp_path / "whole"
    refused(*command, output=out, saying=["lm_head.weight", "earlier adapter"])
    both = read_hf(merge(base, tmp_path / "whole", out, "--lora", tmp_path / "low", "--dtype", "f32"))
    low, whole = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("low", "whole"))
    head = "base_model.model.lm_head"
    product = low[f"{head}.lora_B.weight"] @ low[f"{head}.lora_A.weight"]
    assert_close(both["lm_head.weight"], whole[f"{head}.weight"] + 1.5 * product, 1e-6)


def test_pickled_adapter(plain, adapter, tmp_path):
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    merged = [
        read_hf(merge(tiny("llama"), folder, tmp_path / f"{folder.name}.out")) for folder in (plain, adapter)
    ]
    assert_same(*merged)


def renamed(old, new):
    return lambda tensors: {key.replace(old, new): tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize("prefix", ["", "model.model.", "model.language_model.", "policy.model."])
def test_prefix_one_level_off_is_resolved_with_a_message(prefix, plain, adapter, tmp_path):
    edit(adapter, renamed("model.model.layers", f"model.{prefix}layers"))
    done = zoo("merge", "lora", tiny("llama"), adapter, tmp_path / "out")
    assert f'its prefix "{prefix}" is "model." in the base' in done.stderr
    assert_same(read_hf(tmp_path / "out"), read_hf(merge(tiny("llama"), plain, tmp_path / "expected")))


def test_ambiguous_prefix_is_refused(adapter, tmp_path):
    base = copy_of(tiny("llama"), tmp_path / "base", model_type="twins")
    tensors = read_hf(base)
    write_hf(base, tensors | renamed("model.", "reward.")(tensors))
    edit(adapter, renamed("model.model.layers", "model.layers"))
    out = tmp_path / "out"
    refused("merge", "lora", base, adapter, out, output=out, saying=["ambiguous", '"model."', '"reward."'])


def without(suffix):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != Q + suffix}


def holding(key, tensor):
    return lambda tensors: tensors | {key: tensor}


BAD = {
    "unknown layer": (renamed("layers.3.", "layers.9."), {}, ["nothing in the base", "layers.9.self_attn"]),
    "unknown module": (renamed("v_proj", "w_proj"), {}, ["nothing in the base", "w_proj"]),
    "unknown whole tensor": (holding("base_model.model.score.weight", torch.ones(2, 48)), {}, "score.weight"),
    "unknown parameter": (holding(f"{Q}.base_layer.bias", torch.ones(48)), {}, "q_proj.bias"),
    "stray prefix": (renamed("model.layers.3.", "model.other.layers.3."), {}, "other.layers.3"),
    "no A": (without(".lora_A.weight"), {}, [Q, "partner lora_A"]),
    "no B": (without(".lora_B.weight"), {}, [Q, "partner lora_B"]),
    "no magnitude": (None, dict(use_dora=True), "lora_magnitude_vector"),
    "no tensors": (lambda tensors: {}, {}, "no tensors"),
    "wrong columns": (holding(f"{Q}.lora_A.weight", torch.ones(4, 47)), {}, ["q_proj", "[4, 47]", "[4, 48]"]),
    "wrong rows": (holding(f"{Q}.lora_B.weight", torch.ones(16, 4)), {}, ["q_proj", "[16, 4]", "[48, 4]"]),
    "empty factor": (holding(f"{Q}.lora_B.weight", torch.ones(0)), {}, ["q_proj", "shapes"]),
    "wrong rank": (None, dict(r=8), "rank 8"),
    "wrong whole shape": (
        holding("base_model.model.model.norm.weight", torch.ones(40)),
        {},
        ["norm.weight", "[40]"],
    ),
    "one side resized": (holding("base_model.model.lm_head.weight", torch.ones(204, 48)), {}, "only one"),
    "diverged": (holding(f"{Q}.lora_B.weight", torch.full((48, 4), torch.nan)), {}, ["q_proj", "NaN"]),
    "bad pattern": (None, dict(rank_pattern={"(": 4}), "rank_pattern"),
    "other method": (None, dict(peft_type="IA3"), "IA3"),
    **{
        start: (None, dict(init_lora_weights=start), [start, "not a plain merge"])
        for start in ["pissa", "pissa_niter_4", "olora", "corda", "astra", "loftq", "lora_ga"]
    },
    **{
        key: (None, {key: value}, [key, "not a plain merge"])
        for key, value in dict(
            layer_replication=[[0, 2], [1, 4]],
            alora_invocation_tokens=[3],
            use_qalora=True,
            use_bdlora={"nblocks": 2},
            arrow_config={"top_k": 2},
            kasa_config={"beta": 0.1},
        ).items()
    },
}


@pytest.mark.parametrize("case", BAD)
def test_bad_adapter_is_refused(case, adapter, tmp_path):
    change, config, saying = BAD[case]
    edit(adapter, change, **config)
    refused("merge", "lora", tiny("llama"), adapter, tmp_path / "out", output=tmp_path / "out", saying=saying)


def test_router_bias_of_an_unmapped_family_is_not_narrowed(adapter, tmp_path):
    base, name = copy_of(tiny("llama"), tmp_path / "base", model_type="other"), "gate.e_score_correction_bias"
    write_hf(base, read_hf(base) | {name: torch.zeros(4)})
    trained = torch.full([4], 1.001)
    edit(adapter, holding(f"base_model.model.{name}", trained))
    assert torch.equal(read_hf(merge(base, adapter, tmp_path / "out", "--dtype", "bf16"))[name], trained)


def test_diverged_bias_is_refused(tmp_path):
    adapter, out = tmp_path / "adapter", tmp_path / "out"
    train(tiny("qwen2"), adapter, lora_bias=True)
    edit(adapter, lambda tensors: tensors | {f"{Q}.lora_B.bias": tensors[f"{Q}.lora_B.bias"] * torch.nan})
    refused("merge", "lora", tiny("qwen2"), adapter, out, output=out, saying=["lora_B.bias", "NaN"])


def test_tokenizer_that_is_a_git_lfs_pointer_is_refused(adapter, tmp_path):
    (adapter / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    out = tmp_path / "out"
    refused("merge", "lora", tiny("llama"), adapter, out, output=out, saying="git lfs pull")


def test_adapter_in_the_folder_of_its_base_is_not_passed_on(plain, tmp_path):
    both = shutil.copytree(plain, copy_of(tiny("llama"), tmp_path / "both"), dirs_exist_ok=True)
    out = merge(both, both, tmp_path / "out")
    assert not list(out.glob("adapter*"))
    assert_same(read_hf(out), read_hf(merge(tiny("llama"), plain, tmp_path / "expected")))


def test_untrained_adapter_gets_a_warning(tmp_path):
    train(tiny("llama"), tmp_path / "adapter", noise=0)
    assert "is zero" in zoo("merge", "lora", tiny("llama"), tmp_path / "adapter", tmp_path / "out").stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        dict(target_modules="all-linear", r=16),
        dict(target_modules=[*PROJECTIONS, "lm_head"], use_dora=True, use_rslora=True),
        dict(resize=49160, trainable_token_indices=[49155, 7], modules_to_save=["norm"]),
    ],
)
def test_smollm2(options, smollm2, tmp_path):
    unmerged = train(smollm2, tmp_path / "adapter", noise=0.01, **options)
    exact = merge(smollm2, tmp_path / "adapter", tmp_path / "f32", "--dtype", "f32")
    ours, theirs = logits(load(exact)), logits(unmerged)
    ours_wide, theirs_wide = logits(load(exact, torch.float64)), logits(unmerged.double())
    error, wide_error = (ours - theirs).abs().max(), (ours_wide - theirs_wide).abs().max()
    noise = (theirs - theirs_wide).abs().max()
    print(f"errors: f32 {error:.1e}, f64 {wide_error:.1e}, PEFT's own in f32 {noise:.1e}")
    # Evaluated in f32, PEFT differs from itself in f64 by more than 1e-4, so there the bound is relative.
    assert error <= 1e-4 * theirs.abs().max() and wide_error <= 1e-4
    rounded = merge(smollm2, tmp_path / "adapter", tmp_path / "bf16")
    assert_same(read_hf(rounded), {name: tensor.bfloat16() for name, tensor in read_hf(exact).items()})
    if "lm_head" not in options.get("target_modules", []):
        check_weights(rounded, unmerged)
