"""Every family's mapping, against Megatron-Core, slime's and Megatron's own files, and transformers."""

import json
import math
import re
import sys

import pytest
import torch
from safetensors.torch import load_file

from support import (
    FIXTURES,
    JUDGE,
    ROOT,
    assert_same,
    copy_of,
    judge,
    read_dist,
    read_hf,
    refused,
    tiny,
    usual_tp,
    write_hf,
    zoo,
    zoo_json,
)

sys.path.append(str(JUDGE))
from tiny_families import FAMILIES  # noqa: E402

# As released. Megatron has neither chunks nor queries that grow, which start at this position.
ONE_CHUNK = dict(attention_chunk_size=8192, floor_scale=8192)
# test_convert.py judges llama, mistral, qwen2, qwen3 and qwen3_moe.
JUDGED = {
    "mixtral": {},
    "qwen2_moe": {},
    "qwen3_next": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "deepseek_v3": dict(num_nextn_predict_layers=1),
    "glm4_moe": dict(num_nextn_predict_layers=1),
    "glm4_moe_lite": {},
    "glm4v": {},
    "glm_ocr": {},
    "gpt_oss": {},
    "internvl": {},
    "ministral3": {},
    "phi3": {},
    "qwen2_vl": {},
    **dict.fromkeys(["llama4", "llama4_text"], ONE_CHUNK),
    "ernie4_5": {},
    "ernie4_5_moe": {},
    **dict.fromkeys(["arcee", "deepseek_v2", "dots1", "glm", "granite", "granitemoe", "helium"], {}),
    **dict.fromkeys(["ministral", "olmo2", "olmo3", "seed_oss", "smollm3", "solar_open", "youtu"], {}),
}
YARN = dict(rope_type="yarn", rope_theta=10000, factor=4.0, original_max_position_embeddings=64)
OPTIONS = [
    ("llama4_text", ONE_CHUNK | dict(use_qk_norm=False, interleave_moe_layer_step=1)),
    ("llama", dict(attention_bias=False, num_key_value_heads=6, head_dim=16)),
    ("mixtral", dict(sliding_window=5, tie_word_embeddings=True)),
    ("qwen2", dict(use_sliding_window=True, sliding_window=5, max_window_layers=2)),
    ("qwen2_moe", dict(mlp_only_layers=[0], decoder_sparse_step=2, norm_topk_prob=True)),
    ("qwen3_next", dict(mlp_only_layers=[1], linear_num_value_heads=2)),
    ("qwen3_5", dict(tie_word_embeddings=True, layer_types=["linear_attention"] * 3 + ["full_attention"])),
    ("qwen3_5_moe", dict(mtp_num_hidden_layers=2)),
    ("deepseek_v3", dict(q_lora_rank=None, first_k_dense_replace=0)),
    ("deepseek_v3", dict(n_shared_experts=0, rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=1.0))),
    ("glm4_moe", dict(attention_bias=False, use_qk_norm=False, num_nextn_predict_layers=2)),
    ("glm4_moe_lite", dict(mlp_layer_types=["sparse", "dense", "sparse", "sparse"])),
    ("ernie4_5_moe", dict(moe_num_shared_experts=0, moe_layer_start_index=0, moe_layer_end_index=2)),
]
SLIME = sorted(path for path in (FIXTURES / "slime").iterdir() if path.is_dir())
NATIVE = sorted(path for path in (FIXTURES / "native").iterdir() if path.is_dir())
SAVED = [*SLIME, *NATIVE, FIXTURES / "megatron" / "deepseek-v3-mtp-pp2-ep2"]
PADDED = ("word_embeddings.weight", "output_layer.weight")


def folder_id(path):
    return f"{path.parent.name}-{path.name}"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def to_dist(hf, out, *options):
    zoo("convert", "hf-to-dist", hf, out, "--no-sync", *options)
    return out


def to_hf(dist, out, *options):
    zoo("convert", "dist-to-hf", dist, out, "--no-sync", *options)
    return read_hf(out)


def digest(folder):
    return zoo_json("digest", folder)["digest"]


@pytest.fixture(scope="module")
def models():
    return {entry["model_type"]: entry for entry in zoo_json("models")}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_round_trip_keeps_every_bit(family, models, tmp_path):
    hf = tiny(family)
    for trainer in {"megatron", "slime"} & set(models[family]["trainers"]):
        dist = to_dist(hf, tmp_path / trainer, "--trainer", trainer, "--tp", usual_tp(family), "--vision")
        assert_same(to_hf(dist, tmp_path / f"{trainer}-hf"), read_hf(hf))
        assert config_of(tmp_path / f"{trainer}-hf") == config_of(hf)


@pytest.mark.parametrize(
    "layers",
    [
        dict(index_topk_pattern="FSSF"),
        dict(index_topk_freq=2),  # slime and transformers assume other offsets.
    ],
)
def test_indexers_that_slime_would_not_find_are_refused(layers, tmp_path):
    hf = copy_of(tiny("glm_moe_dsa", **layers), tmp_path / "hf", indexer_types=None)
    out = tmp_path / "out"
    refused("convert", "hf-to-dist", hf, out, "--trainer=slime", output=out, saying="index_skip_topk_offset")
    assert_same(to_hf(to_dist(hf, out, "--trainer=megatron"), tmp_path / "back"), read_hf(hf))


def passes_the_judge(hf, tmp_path, *sizes):
    judge(hf, to_dist(hf, tmp_path / "dist", "--trainer", "megatron", *sizes), "--portable", *sizes)


@pytest.mark.parametrize("family", JUDGED)
def test_megatron_computes_the_right_logits_at_tp_2(family, tmp_path):
    passes_the_judge(tiny(family, **JUDGED[family]), tmp_path, "--tp", 2)


@pytest.mark.slow
@pytest.mark.parametrize("family", JUDGED)
def test_megatron_computes_the_right_logits_in_stages(family, tmp_path):
    experts = (
        ["--ep", 2]
        if "moe_intermediate_size" in FAMILIES[family] or "num_local_experts" in FAMILIES[family]
        else []
    )
    passes_the_judge(tiny(family, **JUDGED[family]), tmp_path, "--pp", 2, *experts)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "config"), OPTIONS)
def test_megatron_computes_the_right_logits_with_other_options(family, config, tmp_path):
    hf = tiny(family, **config)
    passes_the_judge(hf, tmp_path)
    assert_same(
        to_hf(tmp_path / "dist", tmp_path / "back"), {k: t for k, t in read_hf(hf).items() if t.numel()}
    )


@pytest.mark.parametrize(
    ("family", "twin"),
    [
        pytest.param("qwen2_5_vl", "qwen2", marks=pytest.mark.slow),
        pytest.param("qwen3_vl", "qwen3", marks=pytest.mark.slow),
        ("qwen3_vl_moe", "qwen3_moe"),
    ],
)
def test_the_text_half_of_a_multimodal_model_passes_the_judge(family, twin, tmp_path):
    """The judge knows the text family, so transformers loads the model and saves it as one of those."""
    import transformers

    whole = transformers.AutoModelForImageTextToText.from_pretrained(tiny(family), dtype=torch.bfloat16)
    config = whole.config.text_config.to_dict() | dict(norm_topk_prob=True, tie_word_embeddings=False)
    config["rope_parameters"] = dict(rope_type="default", rope_theta=10000)
    del config["model_type"]
    text = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(twin, **config))
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.lm_head.load_state_dict(whole.lm_head.state_dict())
    text.save_pretrained(tmp_path / "text")
    judge(tmp_path / "text", to_dist(tiny(family), tmp_path / "dist", "--text-only", "--trainer", "megatron"))


def assert_writes(fixture, dist):
    """The fixture's keys and values, padding and dtype aside, and each of its objects."""
    (ours, our_states), (theirs, their_states) = read_dist(dist), read_dist(fixture / "megatron")
    assert sorted(ours) == sorted(theirs)
    for key, tensor in theirs.items():
        unpadded = tensor[: len(ours[key])] if key.endswith(PADDED) else tensor
        assert torch.equal(ours[key].float(), unpadded.float()), key
    assert their_states <= our_states


def options_of(fixture):
    if fixture in SLIME:
        return ["--", *(fixture / "flags.txt").read_text().split()]
    return ["--trainer", "megatron", "--text-only"]


@pytest.mark.parametrize("fixture", SAVED, ids=folder_id)
def test_zoo_writes_what_the_trainer_wrote(fixture, tmp_path):
    assert_writes(fixture, to_dist(fixture / "hf", tmp_path / "dist", *options_of(fixture)))


@pytest.mark.parametrize("fixture", SAVED, ids=folder_id)
def test_what_the_trainer_wrote_gives_back_the_original(fixture, tmp_path):
    original, keys = read_hf(fixture / "hf"), read_dist(fixture / "megatron")[0]
    absent = tuple(part for part in ("model.visual.", "mtp.") if not any(part in key for key in keys))
    blank = {name: t if name.startswith(absent) else torch.zeros_like(t) for name, t in original.items()}
    origin = write_hf(copy_of(fixture / "hf", tmp_path / "origin"), blank)
    assert_same(to_hf(fixture / "megatron", tmp_path / "out", "--origin", origin, "--add-missing"), original)


@pytest.mark.parametrize(
    ("fixture", "model_type"),
    [
        (FIXTURES / "slime" / "glm_moe_dsa_mtp", "deepseek_v32"),
        (FIXTURES / "native" / "deepseek_v3", "joyai_llm_flash"),
        (FIXTURES / "native" / "deepseek_v3", "kimi_k2"),
    ],
)
def test_families_that_share_a_layout_write_it(fixture, model_type, tmp_path):
    hf = copy_of(fixture / "hf", tmp_path / "hf", model_type=model_type)
    assert_writes(fixture, to_dist(hf, tmp_path / "dist", *options_of(fixture)))


@pytest.mark.parametrize("model_type", ["joyai_llm_flash", "kimi_k2"])
def test_both_passes_compute_its_kin_as_transformers_does_deepseek_v3(model_type, tmp_path):
    """transformers has no classes of these names. Their releases have DeepSeek's code."""
    import transformers

    deepseek = copy_of(tiny("deepseek_v3"), tmp_path / "deepseek", n_group=1, topk_group=1)
    kimi, tokens = copy_of(deepseek, tmp_path / "kimi", model_type=model_type), list(range(7, 40))
    model = transformers.AutoModelForCausalLM.from_pretrained(deepseek, dtype=torch.float32)
    expected = model(torch.tensor([tokens])).logits[0]
    for source in (kimi, to_dist(kimi, tmp_path / "dist")):
        out = tmp_path / f"{source.name}.safetensors"
        zoo("forward", source, "--tokens", ",".join(map(str, tokens)), "--device=cpu", "--out", out)
        assert (load_file(out)["logits"] - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize(
    ("fixture", "right", "wrong"),
    [
        ("slime/qwen3_next", "[H @tp, hidden:H + embedding:H]", "[H @tp, embedding:H + hidden:H]"),
        ("native/qwen3_next", "[N*(b:M + a:M), H]", "[b:N*M + a:N*M, H]"),
    ],
)
def test_the_fixtures_catch_a_wrong_layout(fixture, right, wrong, tmp_path):
    mapping, fixture = tmp_path / "wrong.zoo", FIXTURES / fixture
    mapping.write_text((ROOT / "mappings" / "qwen3_next.zoo").read_text().replace(right, wrong))
    dist = to_dist(fixture / "hf", tmp_path / "dist", "--mapping", mapping, *options_of(fixture))
    with pytest.raises(AssertionError, match=r"eh_proj|in_proj\.weight\.(alpha|beta)"):
        assert_writes(fixture, dist)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("width", [20, 24, 48])  # Shapes alone hide a transpose at half of H, and at H.
def test_fused_experts_are_the_same_model(width, transposed, tmp_path):
    generator, tensors = torch.Generator().manual_seed(0), read_hf(tiny("qwen3_moe"))
    apart, fused = ({k: t for k, t in tensors.items() if ".experts." not in k} for _ in range(2))
    for prefix in (f"model.layers.{layer}.mlp.experts" for layer in range(4)):
        gate, up, down = torch.randn(3, 4, width, 48, generator=generator).bfloat16()
        for name, stack in dict(gate=gate, up=up, down=down.mT).items():
            apart |= {f"{prefix}.{e}.{name}_proj.weight": matrix for e, matrix in enumerate(stack)}
        for name, stack in dict(gate_up_proj=torch.cat([gate, up], 1), down_proj=down.mT).items():
            fused[f"{prefix}.{name}"] = stack.mT if transposed else stack
    written = []
    for name, weights in dict(apart=apart, fused=fused).items():
        hf = write_hf(copy_of(tiny("qwen3_moe"), tmp_path / name, moe_intermediate_size=width), weights)
        written.append(read_dist(to_dist(hf, tmp_path / f"{name}-dist", "--trainer", "slime"))[0])
    assert_same(*written)
    assert_same(to_hf(tmp_path / "fused-dist", tmp_path / "back"), fused)


@pytest.mark.parametrize("family", ["mixtral", "minimax_m2", "ernie4_5_moe", "qwen2_5_vl", "qwen3_vl_moe"])
def test_the_names_in_transformers_memory_are_the_same_model(family, tmp_path):
    import transformers

    auto = transformers.AutoModelForImageTextToText if "_vl" in family else transformers.AutoModelForCausalLM
    in_memory = auto.from_pretrained(tiny(family), dtype=torch.float32).state_dict()
    on_disk = {name: tensor.float() for name, tensor in read_hf(tiny(family)).items()}
    assert {k: t.shape for k, t in in_memory.items()} != {k: t.shape for k, t in on_disk.items()}
    folders = [
        write_hf(copy_of(tiny(family), tmp_path / str(i)), it) for i, it in enumerate([in_memory, on_disk])
    ]
    assert digest(folders[0]) == digest(folders[1])


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_text_model_cut_out_of_qwen3_5_has_the_same_keys(family, prefix, tmp_path):
    whole = tiny(family)
    tensors = {
        k.replace("model.language_model.", prefix): t for k, t in read_hf(whole).items() if "visual" not in k
    }
    text = write_hf(copy_of(whole, tmp_path / "text"), tensors)
    (text / "config.json").write_text(json.dumps(config_of(whole)["text_config"]))
    ours = to_dist(text, tmp_path / "ours", "--trainer", "megatron")
    theirs = to_dist(whole, tmp_path / "theirs", "--trainer", "megatron", "--text-only")
    assert_same(read_dist(ours)[0], read_dist(theirs)[0])
    assert_same(to_hf(ours, tmp_path / "back"), tensors)


def test_megatrons_tower_is_stacked_and_has_qkv_by_head(tmp_path):
    hf = read_hf(tiny("qwen3_vl"))
    dist, states = read_dist(to_dist(tiny("qwen3_vl"), tmp_path / "dist", "--trainer=megatron"))
    for part in ["weight", "bias"]:
        q, k, v = (each.chunk(2) for each in hf[f"model.visual.blocks.1.attn.qkv.{part}"].chunk(3))
        by_head = torch.cat([q[0], k[0], v[0], q[1], k[1], v[1]])
        assert torch.equal(dist[f"vision_model.decoder.layers.self_attention.linear_qkv.{part}"][1], by_head)
    mergers = dist["vision_model.decoder.deepstack_merger_list.patch_norm.weight"]
    assert torch.equal(mergers[1], hf["model.visual.deepstack_merger_list.1.norm.weight"])
    assert "vision_model.decoder.layers.mlp.linear_fc1._extra_state/shard_2_3" in states
    assert all(key.startswith(("vision_model.", "language_model.")) for key in dist)


@pytest.mark.parametrize("head", [False, True])
def test_gemma_3_with_its_tower_under_each_of_its_namings(head, tmp_path):
    import transformers

    config = transformers.AutoConfig.from_pretrained(tiny("gemma3"))
    config.vision_config.vision_use_head = head
    model = transformers.Gemma3ForConditionalGeneration(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model.save_pretrained(tmp_path / "saved")
    saved = read_hf(tmp_path / "saved")
    released = {
        re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", k): t
        for k, t in saved.items()
    }
    written = []
    for index, tensors in enumerate([saved, released, model.state_dict()]):
        dist = to_dist(
            write_hf(copy_of(tmp_path / "saved", tmp_path / f"hf{index}"), tensors), tmp_path / f"dist{index}"
        )
        assert_same(to_hf(dist, tmp_path / f"back{index}"), tensors)
        written.append(read_dist(dist)[0])
        assert_same(written[-1], written[0])
    projector = saved["multi_modal_projector.mm_input_projection_weight"]
    assert torch.equal(written[0]["multi_modal_projector.proj.weight"], projector.T)
    assert "vision_tower.encoder.layers.1.mlp.fc1.weight" in written[0]


def as_local_layers_save(key, tensor):
    key = re.sub(r"linear_(k?[qv])_up_proj\.layer_norm_weight", r"\1_layernorm.weight", key)
    return {key.replace("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"): tensor}


def as_singleton_shards(key, tensor):
    if ".experts.experts.linear" in key:
        each = {
            key.replace("experts.linear", f"experts.{e}.linear"): matrix for e, matrix in enumerate(tensor)
        }
        return {k: t for pair in each.items() for k, t in as_singleton_shards(*pair).items()}
    if key.endswith("linear_fc1.weight"):
        return dict(zip([f"{key}_w", f"{key}_v"], tensor.chunk(2), strict=True))
    return {key: tensor}


def as_earlier_slime_saves(key, tensor):
    return {key.replace("linear_qkv", "linear_qgkv"): tensor}


@pytest.mark.parametrize(
    ("name", "respell"),
    [
        ("native/deepseek_v3", as_local_layers_save),
        ("native/deepseek_v3", as_singleton_shards),
        ("slime/qwen3_next", as_earlier_slime_saves),
    ],
)
def test_other_keys_for_the_same_tensors_are_read(name, respell, tmp_path):
    fixture = FIXTURES / name
    usual = read_dist(fixture / "megatron")[0]
    tensors = {key: tensor.clone() for pair in usual.items() for key, tensor in respell(*pair).items()}
    assert tensors.keys() != usual.keys()
    torch.distributed.checkpoint.save(tensors, checkpoint_id=tmp_path / "dist", no_dist=True)
    (tmp_path / "dist" / "metadata.json").write_text(
        '{"sharded_backend": "torch_dist", "sharded_backend_version": 1}'
    )
    # Without saved args, nothing tells slime's order of halves from miles's.
    options = ["--origin", fixture / "hf", *["--source-trainer=slime"] * name.startswith("slime")]
    assert_same(to_hf(tmp_path / "dist", tmp_path / "out", *options), read_hf(fixture / "hf"))


@pytest.mark.parametrize(
    ("family", "config", "options", "saying"),
    [
        ("gpt_oss", {}, ["--tp=2", "--etp=2"], "expert TP must be 1"),
        ("glm4", {}, ["--trainer=megatron"], "no layout for megatron"),
        ("qwen3_next", {}, [], "--trainer"),
        ("qwen3_next", {}, ["--trainer=megatron", "--tp=6"], "2 key heads"),
        ("deepseek_v3", dict(rope_interleave=False), [], "rope_interleave"),
        ("deepseek_v3", dict(scoring_func="softmax"), [], "scoring_func"),
    ],
)
def test_what_megatron_cannot_hold_is_refused(family, config, options, saying, tmp_path):
    hf, out = copy_of(tiny(family), tmp_path / "hf", **config), tmp_path / "out"
    refused("convert", "hf-to-dist", hf, out, *options, output=out, saying=saying)


def test_ernies_mtp_is_left_out_and_comes_back_from_the_origin(tmp_path):
    tensors = read_hf(tiny("ernie4_5_moe")) | {"model.mtp_emb_norm.0.weight": torch.ones(48).bfloat16()}
    hf = write_hf(copy_of(tiny("ernie4_5_moe"), tmp_path / "hf", num_nextn_predict_layers=1), tensors)
    done = zoo("convert", "hf-to-dist", hf, tmp_path / "dist")
    assert all(text in done.stdout + done.stderr for text in ["MTP", "cannot compute ERNIE's routing"])
    assert_same(to_hf(tmp_path / "dist", tmp_path / "back", "--origin", hf, "--add-missing"), tensors)


def write_hollow(folder, config, shapes):
    """A bf16 checkpoint of any size whose file is one hole."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = dict(dtype="BF16", shape=list(shape), data_offsets=[start, end])
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k != "quantization_config"})
    )
    with open(folder / "model.safetensors", "wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


PUBLISHED = """DeepSeek-V3 GLM-5 Llama-3.1-8B MiMo-7B MiniMax-M2.7 Qwen3-0.6B Qwen3-30B-A3B Qwen3-30B-A3B-FP8
    Qwen3-Next-80B-A3B Qwen3-VL-30B-A3B-Instruct Qwen3.5-27B Qwen3.5-35B-A3B gpt-oss-20b
    more/veomni.deepseek-DeepseekV2_236B""".split()


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_plans_with_the_shapes_of_transformers(name, models, published_configs, tmp_path):
    import transformers

    config = json.loads((published_configs / f"{name}.json").read_text())
    settings = {k: v for k, v in config.items() if k not in ("model_type", "quantization_config", "auto_map")}
    auto = (
        transformers.AutoModelForImageTextToText
        if "vision_config" in config
        else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        model = auto.from_config(
            transformers.AutoConfig.for_model(config["model_type"].replace("mimo", "qwen2"), **settings)
        )
    write_hollow(tmp_path / "hf", config, {name: tensor.shape for name, tensor in model.state_dict().items()})
    for trainer in {"megatron", "slime"} & set(models[config["model_type"]]["trainers"]):
        to_dist(tmp_path / "hf", tmp_path / "out", "--dry-run", "--trainer", trainer, "--tp=2")


@pytest.mark.parametrize("name", ["MiMo-7B", "gpt-oss-20b"])
def test_a_published_index_has_the_mappings_names_and_bytes(name, published_configs):
    index = json.loads((published_configs / f"{name}.index.json").read_text())
    listed = zoo_json("inspect", published_configs / f"{name}.json", "--tensors")["tensors"]
    sizes = {}
    for key, tensor in listed.items():
        count = math.prod(tensor["shape"])
        if name == "gpt-oss-20b" and key.endswith("_proj"):  # MXFP4: nibbles, and a scale for each 32.
            sizes |= {f"{key}_blocks": count // 2, f"{key}_scales": count // 32}
        else:
            sizes[key] = 2 * count
    assert sorted(sizes) == sorted(index["weight_map"])
    assert sum(sizes.values()) == index["metadata"]["total_size"]


@pytest.mark.parametrize(("files", "limit"), [(["qwen3_moe"], 30), (["qwen3_5", "qwen3_5_moe"], 120)])
def test_a_family_needs_few_lines_of_its_own(files, limit):
    assert sum(len((ROOT / "mappings" / f"{name}.zoo").read_text().splitlines()) for name in files) <= limit


def test_no_mapping_is_crammed():
    for path in (ROOT / "mappings").rglob("*.zoo"):
        assert max(map(len, path.read_text().splitlines())) <= 110, path.name


def test_families_lie_apart_from_shared_blocks():
    paths = list((ROOT / "mappings").rglob("*.zoo"))
    assert len({path.name for path in paths}) == len(paths)
    for path in paths:
        assert ("\nfamily " in path.read_text()) == (path.parent.name != "blocks"), path


def test_the_table_of_models_is_current(models):
    assert set(FAMILIES) < set(models)
    assert zoo("models", "--markdown").stdout in (ROOT / "docs" / "models.md").read_text()
    assert [models[name]["mtp"] for name in ("mimo", "qwen3_next", "ernie4_5_moe", "llama")] == [1, 1, 0, 0]
    assert [models[name]["vision"] for name in ("qwen3_5", "qwen3_5_text", "gemma3", "llama")] == [1, 0, 1, 0]


def test_the_guides_mapping_converts_its_model(tmp_path):
    import transformers

    mapping, guide = tmp_path / "cwm.zoo", (ROOT / "docs" / "add-a-model.md").read_text()
    mapping.write_text(re.search(r"```\n(zoo 1\n.*?)```", guide, re.S)[1])
    sizes = dict(vocab_size=200, hidden_size=48, intermediate_size=80, num_hidden_layers=4, pad_token_id=0)
    config = transformers.CwmConfig(**sizes, sliding_window=5, num_attention_heads=6, num_key_value_heads=2)
    transformers.CwmForCausalLM(config).save_pretrained(tmp_path / "hf")
    dist = to_dist(tmp_path / "hf", tmp_path / "dist", "--mapping", mapping)
    assert_same(to_hf(dist, tmp_path / "back", "--mapping", mapping), read_hf(tmp_path / "hf"))
    assert "--window-attn-skip-freq [0]+[1]*3\n" in zoo("args", tmp_path / "hf", "--mapping", mapping).stdout
    zoo("verify", tmp_path / "hf", dist, "--mapping", mapping)
    assert "cwm" in zoo("models", "--mapping", mapping).stdout and "cwm" not in zoo("models").stdout
