"""Each spelling of a diffusion model's LoRA merges as diffusers fuses it."""

import json

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file

from diffusion_models import (
    KINDS,
    build,
    comfyui_tensors,
    other_files,
    read_folder,
    save_like_miles,
    save_pipeline,
    save_single_file,
)
from support import assert_same, refused, tiny, zoo

FIRST, NEW = KINDS
QUERY = "transformer_blocks.0.attn.to_q"
MLP = "transformer_blocks.1.img_mlp"
# The prefix, the two endings, and whether the modules have alphas.
SPELLINGS = {
    "diffusers": ("transformer.", "lora_A.weight", "lora_B.weight", False),
    "ai-toolkit": ("diffusion_model.", "lora_A.weight", "lora_B.weight", False),
    "A and B with alphas": ("diffusion_model.", "lora_A.weight", "lora_B.weight", True),
    "ComfyUI": ("diffusion_model.", "lora_down.weight", "lora_up.weight", True),
    "down and up without alphas": ("diffusion_model.", "lora_down.weight", "lora_up.weight", False),
    "bare": ("", "lora_down.weight", "lora_up.weight", True),
    "named default": ("", "lora_A.default.weight", "lora_B.default.weight", False),
    "kohya": ("lora_unet_", "lora_down.weight", "lora_up.weight", True),
    "dotted": ("transformer.", "lora.down.weight", "lora.up.weight", False),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in KINDS}
    for kind, folder in folders.items():
        build(kind).save_pretrained(folder)
    return folders


def factors(kind, wanted=lambda module: True):
    """A, B and alpha for the linear layers. The ranks and alphas differ, and some modules have no alpha."""
    linear = [
        it for it in build(kind).named_modules() if isinstance(it[1], torch.nn.Linear) and wanted(it[0])
    ]
    found = {}
    for index, (name, module) in enumerate(linear):
        rank, alpha = (
            2 + index % 3,
            [torch.tensor(1.5), torch.tensor(7), None, torch.tensor(3.0).half()][index % 4],
        )
        found[name] = (
            0.1 * torch.randn(rank, module.in_features),
            0.1 * torch.randn(module.out_features, rank),
            alpha,
        )
    return found


def spelled(modules, spelling):
    prefix, down, up, has_alphas = SPELLINGS[spelling]
    tensors = {}
    for name, (a, b, alpha) in modules.items():
        module = prefix + (name.replace(".", "_") if spelling == "kohya" else name)
        tensors |= {f"{module}.{down}": a.clone(), f"{module}.{up}": b.clone()}
        if has_alphas and alpha is not None:
            tensors[f"{module}.alpha"] = alpha.clone()
    return tensors


def fused(kind, file, scale=1.0):
    """The weights once diffusers' pipeline has loaded and fused a LoRA."""
    parts = dict.fromkeys(["scheduler", "vae", "text_encoder", "tokenizer"])
    pipeline = diffusers.QwenImagePipeline(transformer=build(kind), **parts)
    pipeline.load_lora_weights(str(file.parent), weight_name=file.name)
    pipeline.fuse_lora(lora_scale=scale)
    pipeline.unload_lora_weights()
    return pipeline.transformer.state_dict()


def assert_merged(ours, theirs, kind, changed):
    """Equal but for the order of sums in f32, with just so many tensors changed."""
    torch.testing.assert_close(ours, dict(theirs), rtol=0, atol=1e-6)
    base = build(kind).state_dict()
    assert sum(not torch.equal(theirs[name], base[name]) for name in base) == changed


def diffusers_reads(kind, spelling, module):
    if spelling == "kohya" and kind == NEW:
        return module.startswith("transformer_blocks.") and "gate_layer" not in module
    return spelling != "dotted" or module.endswith(("to_q", "to_k", "to_v", "to_out.0"))


@pytest.mark.parametrize(
    ("kind", "spelling"),
    [
        pytest.param(kind, spelling, marks=[pytest.mark.slow] * (kind == FIRST and spelling != "kohya"))
        for kind in KINDS
        for spelling in SPELLINGS
    ],
)
def test_a_spelling_merges_as_diffusers_fuses_it(kind, spelling, bases, tmp_path):
    modules = factors(kind, lambda module: diffusers_reads(kind, spelling, module))
    file = save_single_file(spelled(modules, spelling), tmp_path / "lora.safetensors")
    done = zoo("merge", "lora", bases[kind], file, tmp_path / "out", "--scale=0.75")
    assert "warning" not in done.stderr
    assert_merged(read_folder(tmp_path / "out"), fused(kind, file, 0.75), kind, len(modules))


@pytest.mark.parametrize(("spelling", "like"), [("kohya", "bare"), ("dotted", "diffusers")])
def test_modules_that_diffusers_reads_only_in_another_spelling(spelling, like, bases, tmp_path):
    modules = factors(NEW)
    ours, theirs = (
        save_single_file(spelled(modules, it), tmp_path / f"{it}.safetensors") for it in (spelling, like)
    )
    zoo("merge", "lora", bases[NEW], ours, tmp_path / "out")
    assert_merged(read_folder(tmp_path / "out"), fused(NEW, theirs), NEW, len(modules))


def trained(kind, **options):
    """A config of PEFT's, and the model that it wraps, with factors that are not zero."""
    config = peft.LoraConfig(r=4, lora_alpha=10, target_modules=["to_q", "to_out.0", "proj"], **options)
    model = peft.get_peft_model(build(kind), config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return config, model


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        (dict(alpha_pattern={"to_q": 3}, rank_pattern={"proj": 2}), 8),
        pytest.param(dict(use_rslora=True), 8, marks=pytest.mark.slow),
        (dict(use_dora=True), 8),
        pytest.param(dict(lora_bias=True), 16, marks=pytest.mark.slow),
    ],
    ids=["patterns", "rslora", "dora", "bias"],
)
def test_the_settings_in_the_header_count(options, changed, bases, tmp_path):
    config, model = trained(FIRST, **options)
    tensors = peft.get_peft_model_state_dict(model)
    tensors = {key.removeprefix("base_model.model."): tensor for key, tensor in tensors.items()}
    diffusers.QwenImagePipeline.save_lora_weights(
        tmp_path / "lora", tensors, transformer_lora_adapter_metadata=config.to_dict()
    )
    zoo("merge", "lora", bases[FIRST], tmp_path / "lora", tmp_path / "out")
    theirs = fused(FIRST, tmp_path / "lora" / "pytorch_lora_weights.safetensors")
    assert_merged(read_folder(tmp_path / "out"), theirs, FIRST, changed)


def test_what_peft_and_miles_save(bases, tmp_path):
    config, model = trained(NEW)
    model.save_pretrained(tmp_path / "peft")
    model.base_model.model.save_lora_adapter(tmp_path / "of-the-model")
    adapter = {key: tensor for key, tensor in model.state_dict().items() if "lora_" in key}
    step = save_like_miles(adapter, tmp_path / "run")
    out = tmp_path / "out"
    refused("merge", "lora", bases[NEW], tmp_path / "run", out, output=out, saying="gives its alpha")
    settings = json.dumps({"r": config.r, "lora_alpha": config.lora_alpha})
    (step / "lora_train_meta.json").write_text(settings)

    # miles' export has the alpha both in its header and in a file beside it.
    exported = {
        key.replace("base_model.model", "transformer").replace(".default", ""): it
        for key, it in adapter.items()
    }
    header = {"lora_rank": str(config.r), "lora_alpha": str(config.lora_alpha)}
    save_single_file(exported, tmp_path / "header.safetensors", metadata=header)
    (tmp_path / "beside").mkdir()
    (tmp_path / "beside" / "adapter_config.json").write_text(settings)
    save_single_file(exported, tmp_path / "beside" / "lora.safetensors")

    theirs = model.merge_and_unload().state_dict()
    for source in [
        "peft",
        "peft/adapter_model.safetensors",
        "of-the-model",
        "run",
        "header.safetensors",
        "beside",
    ]:
        zoo("merge", "lora", bases[NEW], tmp_path / source, out, "--force")
        assert_merged(read_folder(out), theirs, NEW, 6)


def test_a_base_with_gate_up_fused(tmp_path):
    base = save_single_file(comfyui_tensors(build(NEW)), tmp_path / "base.safetensors")
    lora, out = tmp_path / "lora.safetensors", tmp_path / "out.safetensors"
    save_single_file(spelled(factors(NEW), "ComfyUI"), lora)
    zoo("merge", "lora", base, lora, out)
    theirs = build(NEW)
    theirs.load_state_dict(fused(NEW, lora))
    torch.testing.assert_close(load_file(out), comfyui_tensors(theirs), rtol=0, atol=1e-6)
    zoo("verify", base, out, "--lora", lora)
    zoo("verify", base, out, "--lora", lora, "--scale=0.5", status=1)


@pytest.mark.parametrize("spelling", ["ComfyUI", "kohya"])
def test_a_lora_with_gate_up_fused(spelling, bases, tmp_path):
    tensors = comfyui_tensors(build(NEW))
    a, b = 0.1 * torch.randn(4, 256), 0.1 * torch.randn(2 * 768, 4)
    lora = save_single_file(
        spelled({f"{MLP}.gate_up": (a, b, torch.tensor(2.0))}, spelling), tmp_path / "l.safetensors"
    )
    zoo("merge", "lora", bases[NEW], lora, tmp_path / "out")

    tensors[f"{MLP}.gate_up.weight"] += 0.5 * b @ a
    theirs = diffusers.QwenImage21Transformer2DModel.from_single_file(tensors, config=str(bases[NEW]))
    assert_merged(read_folder(tmp_path / "out"), theirs.state_dict(), NEW, 2)


def test_into_a_pipeline_and_on_the_way_to_fp8(tmp_path):
    base = save_pipeline(build(NEW).bfloat16(), tmp_path / "base")
    lora = save_single_file(spelled(factors(NEW), "kohya"), tmp_path / "lora.safetensors")
    zoo("merge", "lora", base, lora, tmp_path / "merged")
    assert other_files(tmp_path / "merged") == other_files(base)
    zoo("verify", base, tmp_path / "merged", "--lora", lora)
    zoo("quantize", tmp_path / "merged", tmp_path / "after", "--fp8")
    zoo("quantize", base, tmp_path / "at-once", "--fp8", "--lora", lora)
    assert_same(read_folder(tmp_path / "at-once"), read_folder(tmp_path / "after"))


DOWN, UP, ONE = torch.ones(2, 256), torch.ones(256, 2), torch.tensor(1.0)
PAIR = {f"{QUERY}.lora_down.weight": DOWN, f"{QUERY}.lora_up.weight": UP}
GATE_UP = {f"{MLP}.gate_up.lora_down.weight": DOWN, f"{MLP}.gate_up.lora_up.weight": torch.ones(1536, 2)}
FLAT = QUERY.replace(".", "_")
BAD_LORAS = {
    f"LyCORIS adapter (lycoris_{FLAT}.lokr_w1)": {f"lycoris_{FLAT}.lokr_w1": DOWN},
    f"LyCORIS adapter (lora_unet_{FLAT}.hada_w1_a)": PAIR | {f"lora_unet_{FLAT}.hada_w1_a": DOWN},
    f"cannot apply: {QUERY}.dora_scale": PAIR | {f"{QUERY}.dora_scale": torch.ones(256, 1)},
    f"cannot apply: {QUERY}.diff_b": PAIR | {f"{QUERY}.diff_b": torch.ones(256)},
    f"cannot apply: {QUERY}.lora_mid.weight": PAIR | {f"{QUERY}.lora_mid.weight": torch.ones(2, 2)},
    "matches text_encoder.q_proj.lora_A.weight": PAIR | {"text_encoder.q_proj.lora_A.weight": DOWN},
    "matches transformer_blocks.2.attn.to_q": {key.replace(".0.", ".2."): it for key, it in PAIR.items()},
    "img_in.alpha, and not both of the factors": PAIR | {"img_in.alpha": ONE},
    "lora_down.weight, and not both of the factors": {f"{QUERY}.lora_down.weight": DOWN},
    "the base's matrix is [256, 256]": PAIR | {f"{QUERY}.lora_up.weight": torch.ones(256, 3)},
    "are the same tensor": PAIR | {f"lora_unet_{FLAT}.lora_up.weight": UP},
    "an alpha is one number": PAIR | {f"{QUERY}.alpha": torch.ones(2)},
    "alpha: it is NaN": PAIR | {f"{QUERY}.alpha": torch.tensor(torch.nan)},
    "every alpha is 0": PAIR | {f"{QUERY}.alpha": torch.tensor(0.0)},
    "nothing gives its alpha": {f"base_model.model.{key}": it for key, it in PAIR.items()},
    f"two pairs of factors for {MLP}.proj": GATE_UP
    | {f"{MLP}.proj.lora_down.weight": DOWN, f"{MLP}.proj.lora_up.weight": torch.ones(768, 2)},
    "holds no tensors": {},
}
BAD_SETTINGS = {
    "programs differ in which they apply": (PAIR | {f"{QUERY}.alpha": ONE}, {}),
    "would not match the parts of the fused": (GATE_UP, {"alpha_pattern": {"gate_up": 4}}),
    "zoo merges only LORA": (PAIR, {"peft_type": "LOKR"}),
    "at rank 3": (PAIR, {"r": 3}),
}


@pytest.mark.parametrize("message", [*BAD_LORAS, *BAD_SETTINGS])
def test_a_bad_lora_is_refused(message, bases, tmp_path):
    tensors, header = BAD_LORAS.get(message), None
    if tensors is None:
        tensors, settings = BAD_SETTINGS[message]
        header = {"lora_adapter_metadata": json.dumps({"r": 2, "lora_alpha": 2} | settings)}
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    file, out = save_single_file(tensors, tmp_path / "lora.safetensors", metadata=header), tmp_path / "out"
    refused("merge", "lora", bases[NEW], file, out, output=out, saying=message)


def test_a_lora_in_the_wrong_place_is_refused(bases, tmp_path):
    file, out = save_single_file(PAIR, tmp_path / "a.safetensors"), tmp_path / "out"
    refused("merge", "lora", file, bases[NEW], out, output=out, saying="it is a LoRA, and no whole model")
    refused("merge", "lora", tiny("llama"), file, out, output=out, saying="is not a folder")
    (tmp_path / "two").mkdir()
    for name in "ab":
        save_single_file(PAIR, tmp_path / "two" / f"{name}.safetensors")
    refused("merge", "lora", bases[NEW], tmp_path / "two", out, output=out, saying="give the one to merge")
