"""Vision towers in both passes, against transformers, and in `zoo verify`."""

import pytest
import torch
import yaml

from adapters import train
from image_prompts import (
    TOWERS,
    expected_logits,
    logits_of_transformers,
    prompt_for,
    run_on,
    saved,
    with_tower,
)
from support import (
    FIXTURES,
    MAPPINGS,
    ROOT,
    bridge_judge,
    copy_of,
    newer_transformers,
    read_hf,
    refused,
    tiny,
    write_hf,
    zoo,
    zoo_json,
)
from test_bridge_judge import FAMILIES as OF_BRIDGE
from test_forward import TOLERANCE, device, error, load  # noqa: F401
from test_release_forms import with_config
from verifying import edited, to_dist, verify

RANKS = ["--format=legacy", "--tp=2", "--pp=2"]
VISION = ["--vision", "--trainer=megatron"]


def assert_is_transformers(model, hf, tmp_path, device="cpu"):  # noqa: F811
    found = run_on(model, prompt_for(hf), tmp_path, device=device)["logits"]
    assert error(found, expected_logits(hf)) <= TOLERANCE


def not_proved(report):
    return [entry["what"] for entry in report["not_proved"]]


@pytest.mark.parametrize("family", TOWERS)
def test_with_images_the_hugging_face_pass_is_transformers(family, device, tmp_path):  # noqa: F811
    assert_is_transformers(with_tower(family), with_tower(family), tmp_path, device)


@pytest.mark.parametrize("family", TOWERS)
def test_with_images_the_megatron_pass_is_transformers(family, device, tmp_path):  # noqa: F811
    hf, layouts = with_tower(family), []
    for trainer in ("megatron", "slime", "bridge"):
        for form in [[]] if trainer == "bridge" else [[], RANKS]:
            dist = tmp_path / f"{trainer}{len(form)}"
            options = ["--trainer", trainer, "--vision", "--no-sync", *form]
            done = zoo("convert", "hf-to-dist", hf, dist, *options, status=None)
            if f"no layout for {trainer}" in done.stderr:
                continue
            assert done.returncode == 0, done.stderr
            assert_is_transformers(dist, hf, tmp_path, device)
            layouts.append(dist.name)
    assert len(layouts) >= 2


VARIANTS = {
    "gemma3 with a head, and a row of patches that fills no token": (
        "gemma3",
        dict(vision_config=dict(image_size=54, vision_use_head=True), outer=dict(mm_tokens_per_image=9)),
    ),
    "gemma4 with bounds": (
        "gemma4",
        dict(vision_config=dict(use_clipped_linears=True, num_key_value_heads=1, standardize=False)),
    ),
    "gemma4 with inputs for each layer": (
        "gemma4",
        dict(
            enable_moe_block=False,
            hidden_size_per_layer_input=10,
            vocab_size_per_layer_input=200,
            use_bidirectional_attention=None,
            vision_config=dict(pooling_kernel_size=2),
        ),
    ),
    "mistral3 from an inner layer": (
        "mistral3",
        dict(
            outer=dict(vision_feature_layer=-2, multimodal_projector_bias=True, projector_hidden_act="silu")
        ),
    ),
    "qwen2_5_vl with other cells": (
        "qwen2_5_vl",
        dict(vision_config=dict(spatial_merge_size=3, window_size=24, depth=3, temporal_patch_size=1)),
    ),
    "qwen3_vl with DeepStack out of order": (
        "qwen3_vl",
        dict(vision_config=dict(deepstack_visual_indexes=[2, 0], hidden_size=64, num_heads=2)),
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_other_sizes_and_switches(name, device, tmp_path):  # noqa: F811
    hf = with_tower(VARIANTS[name][0], **VARIANTS[name][1])
    assert_is_transformers(hf, hf, tmp_path, device)
    assert_is_transformers(to_dist(hf, tmp_path / "dist", *VISION), hf, tmp_path, device)


@pytest.mark.parametrize("names", ["saved", "in memory"])
@pytest.mark.parametrize("family", ["gemma3", "gemma4_unified", "kimi_k25", "mistral3", "qwen2_5_vl"])
def test_transformers_own_names(family, names, tmp_path):
    model, hf = load(with_tower(family)).bfloat16(), tmp_path / "hf"
    model.save_pretrained(hf)
    if names == "in memory":
        write_hf(hf, {name: tensor.clone() for name, tensor in model.state_dict().items()})
    assert_is_transformers(hf, with_tower(family), tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_checkpoints_that_bridge_saved(family, device, tmp_path):  # noqa: F811
    folder = FIXTURES / "bridge" / family
    inputs = prompt_for(folder / "hf")
    found = run_on(folder / "megatron", inputs, tmp_path, "--origin", folder / "hf", device=device)
    assert error(found["logits"], expected_logits(folder / "hf")) <= TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(set(TOWERS) & set(OF_BRIDGE)))
def test_what_bridge_imports_now(family, bridge, tmp_path):
    options = OF_BRIDGE[family] | TOWERS[family]
    hf = tiny(family, **options)
    bridge_judge(bridge, "import", hf, tmp_path / "dist")
    found = run_on(tmp_path / "dist", prompt_for(hf), tmp_path, "--origin", hf)
    # Bridge rounds some of the text model's f32 tensors, so transformers gets them as it saved them.
    zoo(
        "convert",
        "dist-to-hf",
        tmp_path / "dist",
        tmp_path / "back",
        "--origin",
        hf,
        "--dtype=f32",
        "--add-missing",
    )
    back = read_hf(tmp_path / "back")
    rounded = {name: tensor for name, tensor in back.items() if "language_model" in name}
    as_saved = edited(
        hf, tmp_path / "hf", lambda _: rounded if family.startswith(("qwen3_5", "qwen4")) else {}
    )
    assert error(found["logits"], expected_logits(as_saved)) <= TOLERANCE


def test_each_stage_of_the_tower_is_written(tmp_path):
    hf = with_tower("qwen3_vl")
    inputs = prompt_for(hf)
    found = run_on(hf, inputs, tmp_path, "--hidden")
    with torch.no_grad():
        tower = load(hf).model.visual(
            inputs["pixel_values"], inputs["image_grid_thw"], output_hidden_states=True
        )
    expected = dict(vision_embedding=tower.hidden_states[0], image_features=tower.pooler_output)
    expected |= {f"vision_hidden.{index}": state for index, state in enumerate(tower.hidden_states[1:])}
    expected |= {f"deepstack.{index}": state for index, state in enumerate(tower.deepstack_features)}
    assert len(expected) == 7
    assert all(error(found[name], state) <= TOLERANCE for name, state in expected.items())
    assert found["input_ids"].equal(inputs["input_ids"][0])


def test_without_token_types_an_image_is_read_causally_as_in_transformers(tmp_path):
    hf = with_tower("gemma3")
    inputs = {name: tensor for name, tensor in prompt_for(hf).items() if name != "token_type_ids"}
    expected = logits_of_transformers(hf, inputs)
    assert error(expected, expected_logits(hf)) > 100 * TOLERANCE
    assert error(run_on(hf, inputs, tmp_path)["logits"], expected) <= TOLERANCE
    account = zoo_json("forward", hf, "--inputs", saved(inputs, tmp_path), "--out", tmp_path / "out")
    assert "without token_type_ids" in str(account["notes"])


def test_text_alone_may_come_as_tensors(tmp_path):
    ids = torch.tensor([[9, 8, 70]], dtype=torch.int32)
    found = run_on(tiny("llama"), dict(input_ids=ids, attention_mask=ids > 0), tmp_path)["logits"]
    assert error(found, logits_of_transformers(tiny("llama"), dict(input_ids=ids))) <= TOLERANCE


def changed(name, change):
    return lambda inputs: inputs | {name: change(inputs[name])}


def without(name):
    return lambda inputs: {key: tensor for key, tensor in inputs.items() if key != name}


def first_token_last(inputs):
    """The same number of image tokens, one of them apart from its image."""
    order = [*range(5), *range(6, inputs["input_ids"].shape[1]), 5]
    return inputs | {name: inputs[name][:, order] for name in ("input_ids", "mm_token_type_ids")}


TAKES = "input_ids [1, tokens]"
WRONG = {
    "an unknown name": ("qwen3_vl", lambda it: it | dict(pixels=torch.ones(1)), ["no input pixels", TAKES]),
    "a video": ("qwen3_vl", lambda it: it | dict(video_grid_thw=torch.ones(1)), "image_grid_thw [images, 3]"),
    "no tokens": ("qwen3_vl", without("input_ids"), ["input_ids is missing", TAKES]),
    "no grids": ("qwen3_vl", without("image_grid_thw"), ["image_grid_thw is missing", TAKES]),
    "no pixels": ("qwen3_vl", without("pixel_values"), "pixel_values is missing"),
    "narrow patches": (
        "qwen3_vl",
        changed("pixel_values", lambda x: x[:, 1:]),
        "expected pixel_values [patches, 96]",
    ),
    "too few patches": ("qwen3_vl", changed("pixel_values", lambda x: x[4:]), "expected the 92 of"),
    "pixels as bytes": ("qwen3_vl", changed("pixel_values", lambda x: x.byte()), "expected floats"),
    "NaN": ("qwen3_vl", changed("pixel_values", lambda x: x * torch.nan), "holds NaN"),
    "odd grids": ("qwen3_vl", changed("image_grid_thw", lambda x: x | 1), "multiples of [2, 2]"),
    "huge grids": ("qwen3_vl", changed("image_grid_thw", lambda x: x**5), "more than 1048576 patches"),
    "negative grids": ("qwen3_vl", changed("image_grid_thw", lambda x: -x), "expected sizes from 1"),
    "frames": ("qwen3_vl", changed("image_grid_thw", lambda x: x * 2), "runs no video"),
    "a batch": ("qwen3_vl", changed("input_ids", lambda x: x.repeat(2, 1)), f"expected {TAKES}"),
    "a short mask": ("qwen3_vl", changed("attention_mask", lambda x: x[:, 1:]), "with tokens = 44"),
    "padding": ("qwen3_vl", changed("attention_mask", lambda x: x * 0), "marks padding"),
    "other tokens": ("qwen3_vl", changed("input_ids", lambda x: x + 1), "token 3 0 times; expected 23"),
    "other types": ("qwen3_vl", changed("mm_token_type_ids", lambda x: 1 - x), "at just the image tokens"),
    "a split image": ("qwen3_vl", first_token_last, "text among the 15 tokens"),
    "a small image": ("gemma3", changed("pixel_values", lambda x: x[..., 4:]), "expected [48, 48]"),
    "sizes beyond the pixels": ("mistral3", changed("image_sizes", lambda x: x * 2), "has only"),
    "less than a token": ("mistral3", changed("image_sizes", lambda x: x * 0 + 5), "smaller than"),
    "a patch twice": (
        "gemma4",
        changed("image_position_ids", lambda x: x // 2),
        "each patch of a rectangle once",
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_inputs_are_refused_with_the_expected_ones(name, tmp_path):
    family, change, saying = WRONG[name]
    inputs, out = saved(change(prompt_for(with_tower(family))), tmp_path), tmp_path / "out"
    refused("forward", with_tower(family), "--inputs", inputs, "--out", out, output=out, saying=saying)


def test_images_need_a_tower_that_runs_and_the_inputs_are_kept(tmp_path):
    inputs, out = saved(prompt_for(with_tower("qwen3_vl")), tmp_path), tmp_path / "out"
    for model in (
        tiny("llama"),
        tiny("llama4"),
        to_dist(with_tower("qwen3_vl"), tmp_path / "text", "--text-only"),
    ):
        refused("forward", model, "--inputs", inputs, "--out", out, output=out, saying="no vision tower")
    onto_itself = ["--inputs", inputs, "--out", inputs, "--force"]
    refused("forward", with_tower("qwen3_vl"), *onto_itself, output=inputs, saying="holds the inputs")


@pytest.mark.parametrize("family", TOWERS)
def test_verify_runs_the_tower(family, tmp_path):
    hf = with_tower(family)
    report = verify(hf, to_dist(hf, tmp_path / "dist", *VISION), "--seq-len", 8)
    assert "the vision tower" not in not_proved(report)
    assert report["forward"]["patches"] > 0
    assert report["forward"]["stages"][-1]["name"] == "vision projector"


def mistaken(tmp_path, file, *changes):
    """The options for a copy of a built-in mapping file with these changes."""
    text = MAPPINGS[file].read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (tmp_path / f"{file}.zoo").write_text(text)
    return ["--mapping", tmp_path / f"{file}.zoo"]


END_TO_END = [("[tower_heads*3*Dw @tp", "[3*tower_heads*Dw @tp")]
KEYS_FOR_QUERIES = [
    ("unchanged { use siglip_encoder }", "use siglip_encoder"),
    (
        'for part in ["q", "k", "v", "out"] { use biased_linear("self_attn.{part}_proj", W, W) }',
        """for part in ["q", "k", "v", "out"] {
          let other = ("k" if part == "q" else "q" if part == "k" else part) if l == 1 else part
          under self_attn.{part}_proj <=> self_attn.{other}_proj { use biased_linear("", W, W) }
        }""",
    ),
]
# Mistakes that a round trip cannot show, with the block in which they act.
MISTAKES = {
    "QKV not by head": ("qwen3_vl", "qwen3_tower", END_TO_END, 0),
    "the same in a HybridModel": ("qwen3_5", "qwen3_tower", END_TO_END, 0),
    "layers backwards": ("qwen3_vl", "qwen3_tower", [("blocks.{l} <=>", "blocks.{2 - l} <=>")], 0),
    "Q and K swapped in one block": ("gemma3", "siglip_tower", KEYS_FOR_QUERIES, 1),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mapping_that_is_wrong_both_ways_fails_at_its_block(name, device, tmp_path):  # noqa: F811
    family, file, changes, block = MISTAKES[name]
    hf, mapping = with_tower(family), mistaken(tmp_path, file, *changes)
    dist = to_dist(hf, tmp_path / "dist", "--trainer=bridge", *mapping)
    report = verify(hf, dist, "--seq-len", 8, "--device", device, *mapping, passes=False)
    assert not report["weights"]["differing"]
    assert report["forward"]["first_divergent_stage"] == f"vision block {block}"
    assert f"first divergence: vision block {block}" in report["summary"]


def test_a_wrong_export_of_what_bridge_saved_fails_at_its_block(tmp_path):
    folder, mapping = FIXTURES / "bridge" / "qwen3_5", mistaken(tmp_path, "qwen3_tower", *END_TO_END)
    zoo("convert", "dist-to-hf", folder / "megatron", tmp_path / "hf", "--origin", folder / "hf", *mapping)
    report = verify(tmp_path / "hf", folder / "megatron", "--seq-len", 8, *mapping, passes=False)
    assert not report["weights"]["differing"]
    assert report["forward"]["first_divergent_stage"] == "vision block 0"


def test_a_wrong_key_or_cut_in_the_tower_is_damage(tmp_path):
    hf = with_tower("qwen3_vl")
    for number, (change, options) in enumerate(
        [
            (("<=> patch_norm.weight", "<=> norm.weight"), []),
            (("[Out, Inner @tp]", "[Out @tp, Inner]"), RANKS),
        ]
    ):
        mapping = mistaken(tmp_path, "qwen3_tower", change)
        dist = to_dist(hf, tmp_path / f"dist{number}", *VISION, *mapping, *options)
        report = verify(hf, dist, "--seq-len", 8, *mapping, passes=False)
        assert "cannot load its vision tower" in str(report["problems"])


def test_a_tower_with_a_module_that_the_pass_lacks_is_refused(tmp_path):
    hf, out = with_tower("qwen3_vl"), tmp_path / "out"
    other = copy_of(hf, tmp_path / "other")
    with_config(other, lambda config: config["vision_config"].update(hidden_act="mish"))
    inputs = saved(prompt_for(hf), tmp_path)
    refused("forward", other, "--inputs", inputs, "--out", out, output=out, saying='hidden_act = "mish"')
    report = verify(other, to_dist(other, tmp_path / "dist", *VISION), "--seq-len", 8)
    assert "the vision tower" in not_proved(report)
    assert "mish" in str(report["notes"])


def test_older_and_hidden_keys_count_as_in_transformers(tmp_path):
    def change(config):
        vision = config["vision_config"]
        del vision["rope_parameters"]
        vision |= dict(rope_theta=3.0, num_attention_heads=vision.pop("num_heads"))
        config["text_config"]["image_token_id"] = None
        config["rope_parameters"] = dict(rope_type="default", rope_theta=10000, mrope_section=[1, 1, 2])

    hf = copy_of(with_tower("qwen2_5_vl"), tmp_path / "hf")
    with_config(hf, change)
    assert_is_transformers(hf, hf, tmp_path)
    assert error(expected_logits(hf), expected_logits(with_tower("qwen2_5_vl"))) > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "module", "is_run"),
    [
        ("qwen3_vl", r".*visual.blocks.1.attn.qkv", True),
        ("gemma4", r".*tower.*\.1\.self_attn.q_proj.linear", False),
    ],
)
def test_an_adapter_of_the_tower_is_run_beside_it_or_not_proved(family, module, is_run, tmp_path):
    hf, adapter = with_tower(family), tmp_path / "adapter"
    train(hf, adapter, r=2, target_modules=module)
    zoo("merge", "lora", hf, adapter, tmp_path / "merged")
    report = verify(hf, tmp_path / "merged", "--lora", adapter, "--seq-len", 4)
    errors = {stage["name"]: stage["error"] for stage in report["forward"]["controls"][0]["stages"]}
    assert (errors["vision block 1"] > 0) == is_run != ("the merge in the vision tower" in not_proved(report))
    assert "the image features differ by" in report["summary"]


def leaves(tree, path=()):
    for key, value in tree.items():
        yield from leaves(value, (*path, key)) if isinstance(value, dict) else [((*path, key), value)]


def test_the_towers_defaults_are_transformers():
    entries = yaml.safe_load((ROOT / "src" / "model" / "tower" / "towers.yaml").read_text())
    assert set(entries) == set(TOWERS)

    def defaults(family):
        inherited = defaults(entries[family]["like"]) if "like" in entries[family] else {}
        return inherited | dict(leaves(entries[family].get("defaults", {})))

    for family in entries:
        bare = dict(model_type=family, vision_config={})
        if family in newer_transformers.MODEL_TYPES:
            theirs = dict(leaves(newer_transformers.call("newer_transformers.filled_config", bare)))
        else:
            theirs = dict(leaves(newer_transformers.filled_config(bare)))
        theirs |= {path[1:]: value for path, value in theirs.items() if path[0] == "text_config"}
        # The sections are a default of the model's code, and not of its config.
        for path, value in defaults(family).items():
            if path[-1] != "mrope_section":
                # PyYAML takes 1e-6 for a string.
                assert theirs[path] == (float(value) if path[-1].endswith("_eps") else value), (family, path)
