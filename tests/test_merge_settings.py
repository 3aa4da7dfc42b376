"""Each setting of an adapter is applied as PEFT applies it, refused, or named in a warning."""

# ruff: noqa: F811  (the fixtures are imported)

import dataclasses
import json
import shutil

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file

from adapters import PROJECTIONS, assert_close, edit, load, logits, train
from support import (
    FIXTURES,
    ROOT,
    assert_same,
    copy_of,
    read_dist,
    read_hf,
    refused,
    tiny,
    write_hf,
    zoo,
    zoo_json,
)
from test_merge_bridge import factors, save, to_dist
from test_merge_lora import TIED, adapter, holding, merge, plain, renamed  # noqa: F401

ART = FIXTURES / "art"


def warnings_of(base, adapter, out, *options):
    return " ".join(zoo_json("merge", "lora", base, adapter, out, "--no-sync", *options)["warnings"])


def merge_is_refused(base, adapter, tmp_path, saying):
    refused("merge", "lora", base, adapter, tmp_path / "out", output=tmp_path / "out", saying=saying)


def test_every_field_of_the_installed_peft_is_in_one_list():
    lists = yaml.safe_load((ROOT / "src/lora/adapter_config.yaml").read_text())
    listed = [*lists["understood"], *lists["unsupported"], *lists["harmless"]]
    assert len(listed) == len(set(listed))
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= set(listed)
    defaults = peft.LoraConfig().to_dict()
    assert not any(defaults.get(key) for key in lists["unsupported"])


def test_an_unknown_key_is_named_by_each_command_unless_it_is_off(adapter, tmp_path):
    base = tiny("llama")
    assert not warnings_of(base, edit(adapter, off=False, unset=None, empty=[]), tmp_path / "quiet")
    edit(adapter, row_order="reversed")
    assert 'row_order = "reversed"' in warnings_of(base, adapter, tmp_path / "out")
    converted = zoo("convert", "hf-to-dist", base, tmp_path / "dist", "--lora", adapter, "--no-sync")
    verified = zoo("verify", base, tmp_path / "out", "--lora", adapter)
    assert "row_order" in converted.stderr and "row_order" in verified.stdout + verified.stderr


WRONG = {
    "text for a flag": (dict(use_rslora="false"), ["use_rslora must be true or false", '"false"']),
    "text for a number": (dict(lora_alpha="6"), "lora_alpha must be a number"),
    "text for a list": (dict(modules_to_save="lm_head"), "modules_to_save must be a list"),
    "unknown bias": (dict(bias="some"), "bias must be"),
    "unknown variant": (dict(use_mora=True), ["use_mora", "not a plain merge"]),
    "unknown format": (dict(art_lora_format="art-trainer-rank-v2"), ["art_lora_format", "rank-v2"]),
    "other sizes": (dict(num_attention_heads=3), ["num_attention_heads is 3", "in the base"]),
    "no alpha": (dict(lora_alpha=0), "lora_alpha is 0"),
    "no alpha by a pattern": (dict(alpha_pattern={".*": 0}), "alpha_pattern is 0"),
    "other rank by a pattern": (dict(rank_pattern={"v_proj": 2}), ["v_proj", "rank 2", "[4, 48]"]),
    "untargeted": (dict(target_modules=["q_proj"]), ["v_proj", 'target_modules = ["q_proj"]']),
    "untargeted by a pattern": (dict(target_modules=r".*\.q_proj"), ["v_proj", "target_modules"]),
    "excluded": (dict(exclude_modules=["1.self_attn.v_proj"]), ["layers.1", "exclude_modules"]),
    "other layers": (dict(layers_to_transform=[0, 1, 2]), ["layers.3", "layers_to_transform = [0,1,2]"]),
    "unsaved module": (dict(modules_to_save=["lm_head"]), ["modules_to_save", "no lm_head.weight"]),
    "unsaved tokens": (dict(trainable_token_indices=[3]), "no trainable_tokens_delta"),
    "linear layers as Conv1D": (dict(fan_in_fan_out=True), ["fan_in_fan_out", "q_proj"]),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_setting_is_refused(case, adapter, tmp_path):
    config, saying = WRONG[case]
    merge_is_refused(tiny("llama"), edit(adapter, **config), tmp_path, saying)


def test_biases_that_were_trained_must_be_there(tmp_path):
    train(tiny("qwen2"), tmp_path / "adapter")
    edit(tmp_path / "adapter", bias="all")
    merge_is_refused(tiny("qwen2"), tmp_path / "adapter", tmp_path, ['bias = "all"', "q_proj.bias"])


def scaled_down(tensors):
    return {key: tensor * 1e-3 for key, tensor in tensors.items()}


DOUBTFUL = {
    "some alphas are 0": (None, dict(alpha_pattern={"v_proj": 0}), "nothing is added to model.layers.0"),
    "alpha for nothing": (None, dict(alpha_pattern={"^layers.0.*": 9}), '"^layers.0.*" matches no module'),
    "rank for nothing": (None, dict(rank_pattern={"proj": 9}), '"proj" matches no module'),
    "missing factors": (None, dict(target_modules=["q_proj", "v_proj", "up_proj"]), "layers.0.mlp.up_proj"),
    "missing layer": (lambda all: {key: all[key] for key in all if ".3." not in key}, {}, "layers.3"),
    "missing parameter": (None, dict(target_parameters=["mlp.up_proj.weight"]), "target_parameters has"),
    "unannounced tensor": (holding("base_model.model.model.norm.weight", torch.ones(48)), {}, "norm.weight"),
    "lost in rounding": (scaled_down, {}, "survives rounding to bfloat16"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", DOUBTFUL)
def test_what_peft_loads_alike_is_merged_with_a_warning(case, adapter, tmp_path):
    (change, config, saying), base = DOUBTFUL[case], tiny("llama")
    edit(adapter, change, **config)
    assert saying in warnings_of(base, adapter, tmp_path / "out")
    merged = merge(base, adapter, tmp_path / "f32", "--dtype", "f32")
    assert_close(logits(load(merged)), logits(peft.PeftModel.from_pretrained(load(base), adapter)))


def test_a_merge_that_changes_nothing_says_so(adapter, tmp_path):
    base = tiny("llama")
    assert "scale is 0" in warnings_of(base, adapter, tmp_path / "unscaled", "--scale", 0)
    assert "changes no value" in warnings_of(base, edit(adapter, lora_alpha=1e-30), tmp_path / "faint")
    untrained = {"base_model.model.lm_head.weight": read_hf(base)["lm_head.weight"]}
    edit(adapter, lambda _: untrained, modules_to_save=["lm_head"])
    assert "changes no value" in warnings_of(base, adapter, tmp_path / "whole")


QUIET = {
    "some layers": ("llama", dict(layers_to_transform=[1, 3], layers_pattern="layers")),
    "one layer": ("llama", dict(layers_to_transform=0)),
    "exclusions": ("llama", dict(target_modules=PROJECTIONS, exclude_modules=r".*\.[12]\.mlp\..*")),
    "a pattern": ("llama", dict(target_modules=r"model\.layers\.(?!0).*\.(q|up)_proj")),
    "a classifier's names": ("qwen2", dict(modules_to_save=["score", "norm"], bias="all")),
    "experts": ("deepseek_v3", dict(target_modules="all-linear")),
    "a tower": ("qwen3_5_moe", dict(target_modules=["q_proj", "up_proj", "qkv"])),
}


@pytest.mark.parametrize("case", QUIET)
def test_what_peft_saves_gets_no_warning(case, tmp_path):
    family, options = QUIET[case]
    train(tiny(family), tmp_path / "adapter", **options)
    assert not warnings_of(tiny(family), tmp_path / "adapter", tmp_path / "out")


ANCHORED = dict(alpha_pattern={r"^model\.layers\.1\..*": 40}, rank_pattern={r"^model\.layers\.2\..*": 2})


@pytest.fixture(scope="module")
def anchored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("anchored")
    return folder, logits(train(tiny("llama"), folder, **ANCHORED))


@pytest.mark.parametrize(
    "old, new",
    [
        ("base_model.", "_orig_mod.base_model."),
        ("base_model.", "module._orig_mod.base_model."),
        ("base_model.", "pretrained_model.base_model."),
        ("base_model.", "_fsdp_wrapped_module.base_model._fsdp_wrapped_module."),
        ("base_model.model.", "base_model.model._orig_mod."),
        ("base_model.model.", "_orig_mod."),
        (".self_attn", "._checkpoint_wrapped_module._orig_mod.self_attn"),
    ],
)
def test_anchored_patterns_apply_under_wrappers(old, new, anchored, tmp_path):
    wrapped = edit(shutil.copytree(anchored[0], tmp_path / "adapter"), renamed(old, new))
    warnings = warnings_of(tiny("llama"), wrapped, tmp_path / "out", "--dtype", "f32")
    assert_close(logits(load(tmp_path / "out")), anchored[1])
    # With the base compiled first, PEFT would not have applied them.
    assert ("_orig_mod" in warnings) == (old == "base_model.model.")


@torch.no_grad()
def test_a_pattern_may_name_the_compiled_base(tmp_path):
    torch.manual_seed(0)
    pattern = {r"^_orig_mod\.model\.layers\.1\..*": 40}
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, alpha_pattern=pattern)
    base = load(tiny("llama"))
    peft.get_peft_model(torch.compile(base, backend="eager"), config).save_pretrained(tmp_path / "adapter")
    assert not warnings_of(tiny("llama"), tmp_path / "adapter", tmp_path / "out", "--dtype", "f32")
    assert_close(logits(load(tmp_path / "out")), logits(base))


def test_a_pattern_that_only_the_base_matches_is_refused(anchored, tmp_path):
    moved = shutil.copytree(anchored[0], tmp_path / "adapter")
    edit(moved, renamed("model.layers", "policy.model.layers"), rank_pattern={r"layers\.2\..*": 2})
    merge_is_refused(tiny("llama"), moved, tmp_path, ["alpha_pattern", "anchor"])


def storing(names, folder, **config):
    """A tied model that stores its one matrix under these names."""
    base = copy_of(tiny("llama", tie_word_embeddings=True), folder, **config)
    tensors = read_hf(base)
    shared = tensors.pop("model.embed_tokens.weight")
    return write_hf(base, tensors | dict.fromkeys(names, shared))


@pytest.mark.parametrize("stored", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
@pytest.mark.parametrize("case", ["untouched", "head", "embedding", "both as one", "saved head", "tokens"])
def test_a_tied_base_may_store_either_tensor(case, stored, tmp_path):
    (options, stays_tied), base = TIED[case], storing(stored, tmp_path / "base")
    unmerged, out = train(base, tmp_path / "adapter", **options), tmp_path / "out"
    assert not warnings_of(base, tmp_path / "adapter", out, "--dtype", "f32")
    assert_close(logits(load(out)), logits(unmerged))
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == stays_tied
    assert (read_hf(out).keys() == read_hf(base).keys()) or not stays_tied
    zoo("verify", base, out, "--lora", tmp_path / "adapter")


def test_the_lone_head_of_an_unmapped_family_is_refused(tmp_path):
    train(tiny("llama", tie_word_embeddings=True), tmp_path / "adapter", target_modules=["lm_head"])
    base = storing(["lm_head.weight"], tmp_path / "base", model_type="other")
    merge_is_refused(base, tmp_path / "adapter", tmp_path, "also uses as its embedding")


@pytest.mark.parametrize("form", ["checkpoint", "trainer-layout"])
def test_both_forms_of_art_give_the_same_model(form, tmp_path):
    assert not warnings_of(ART / "base", ART / form, tmp_path / "out")
    assert_same(read_hf(tmp_path / "out"), read_hf(ART / "hf"))
    zoo("verify", ART / "base", ART / "hf", "--lora", ART / form)


def test_arts_rows_are_put_in_order_without_experts_too(tmp_path):
    folder = shutil.copytree(ART / "trainer-layout", tmp_path / "adapter")
    edit(folder, lambda tensors: {key: tensors[key] for key in tensors if "q_proj" in key})
    name = "model.language_model.layers.1.self_attn.q_proj.weight"
    assert torch.equal(
        read_hf(merge(ART / "base", folder, tmp_path / "out"))[name], read_hf(ART / "hf")[name]
    )
    assert "no art_lora_format" in warnings_of(
        ART / "base", edit(folder, art_lora_format=None), tmp_path / "x"
    )


def test_arts_trainer_is_read_only_where_its_layout_is_known(adapter, tmp_path):
    expected = read_hf(merge(tiny("llama"), adapter, tmp_path / "expected"))
    edit(adapter, art_lora_format="art-trainer-rank-v1")
    assert_same(read_hf(merge(tiny("llama"), adapter, tmp_path / "marked")), expected)
    other = copy_of(tiny("llama"), tmp_path / "base", model_type="other")
    merge_is_refused(other, adapter, tmp_path, ["art_lora_format", '"other"', "for serving"])
    edit(adapter, art_lora_layout=dict(expert="shared_outer"))
    merge_is_refused(tiny("llama"), adapter, tmp_path, "shared_outer")


def test_a_pattern_for_each_module(tmp_path):
    names = [name for name, _ in load(tiny("llama")).named_modules() if name.endswith("_proj")]
    ranks = {name: 1 + index % 5 for index, name in enumerate(names)}
    alphas = {name.replace(".", r"\."): 3 + index for index, name in enumerate(names)}
    options = dict(target_modules=names, rank_pattern=ranks, alpha_pattern={r"0\..*": 2} | alphas)
    unmerged = train(tiny("llama"), tmp_path / "adapter", noise=0.03, **options)
    assert len({t.shape[0] for t in load_file(tmp_path / "adapter/adapter_model.safetensors").values()}) > 5
    assert not warnings_of(tiny("llama"), tmp_path / "adapter", tmp_path / "out", "--dtype", "f32")
    assert_close(logits(load(tmp_path / "out")), logits(unmerged))


@pytest.fixture(scope="module")
def bridge_factors(tmp_path_factory):
    return factors(read_dist(to_dist(tiny("qwen3"), tmp_path_factory.mktemp("bridge") / "dist"))[0])[0]


def with_peft_section(folder, tensors, **section):
    path = save(folder, tensors) / "iter_0000010" / "run_config.yaml"
    path.write_text(yaml.safe_dump(dict(peft=yaml.safe_load(path.read_text())["peft"] | section)))
    return folder


@pytest.mark.parametrize(
    "section, saying",
    [
        (dict(dim=8), ["peft.dim is 8", "rank 4"]),
        (dict(dim="4"), "dim must be"),
        (dict(alpha=0), "peft.alpha is 0"),
        (dict(_target_="megatron.bridge.peft.dora.DoRA"), ["DoRA", "no weight_magnitude"]),
        (dict(target_modules=["*.linear_qkv"]), ["target_modules", "linear_qkv"]),
    ],
)
def test_bridges_settings_must_fit_its_factors(section, saying, bridge_factors, tmp_path):
    folder = with_peft_section(tmp_path / "adapter", bridge_factors, **section)
    merge_is_refused(tiny("qwen3"), folder, tmp_path, saying)


def test_an_unknown_setting_of_bridge_is_named(bridge_factors, tmp_path):
    usual = dict(dim=4, dropout=0.1, lora_A_init_method="xavier", share_expert_adapters=True)
    known = with_peft_section(tmp_path / "known", bridge_factors, **usual)
    assert not warnings_of(tiny("qwen3"), known, tmp_path / "quiet")
    unknown = with_peft_section(tmp_path / "unknown", bridge_factors, use_rslora=True, **usual)
    assert "use_rslora = true" in warnings_of(tiny("qwen3"), unknown, tmp_path / "out")
    exported = zoo("convert", "dist-to-hf", unknown, tmp_path / "peft", "--origin", tiny("qwen3"))
    assert "use_rslora = true" in exported.stderr
