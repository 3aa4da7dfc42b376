"""Tiny models with vision towers, and prompts with two images as their processors would give them."""

import functools
import json

import torch
from safetensors.torch import load_file, save_file

from support import newer_transformers, tiny, zoo
from test_forward import load

# By `model_type`: what its tiny model has other than the usual.
TOWERS = {
    "gemma3": dict(vision_config=dict(image_size=48), outer=dict(mm_tokens_per_image=9)),
    "gemma4": {},
    "gemma4_unified": {},
    "glm4v": {},
    "glm4v_moe": {},
    "glm_ocr": {},
    # transformers resamples the positions rightly only where their grid is square.
    "kimi_k25": dict(vision_config=dict(init_pos_emb_width=5)),
    "mistral3": {},
    "qwen2_5_vl": {},
    "qwen2_vl": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_vl": {},
    "qwen3_vl_moe": {},
    "qwen4": {},
    "qwen4_exp": {},
    "qwen4_moe": {},
}
# In tokens. The first is larger than a window of the tiny models, and than their grids of positions.
SIZES = [(5, 3), (2, 4)]


def with_tower(family, **changes):
    return tiny(family, **TOWERS[family] | changes)


def in_grids(vision, noise, patch):
    merge = vision.get("spatial_merge_size", 2)
    grids = torch.tensor([(1, high * merge, wide * merge) for high, wide in SIZES])
    return dict(pixel_values=noise(grids.prod(1).sum(), *patch), image_grid_thw=grids)


def padded(config, noise):
    """Its images end in patches that fill no token."""
    side = config["vision_config"]["patch_size"]
    sizes = torch.tensor(SIZES) * side * config["spatial_merge_size"] + torch.tensor([side, 1])
    return dict(pixel_values=noise(2, 3, *sizes.amax(0)), image_sizes=sizes)


def placed(noise, cell, values):
    places = torch.full((2, 16 * cell * cell, 2), -1)
    for own, (high, wide) in zip(places, SIZES, strict=True):
        found = torch.cartesian_prod(torch.arange(high * cell), torch.arange(wide * cell)).flip(1)
        own[: len(found)] = found
    return dict(pixel_values=noise(*places.shape[:2], values).sigmoid(), image_position_ids=places)


def image_inputs(config, noise):
    """The tensors of two images, and how many tokens each becomes."""
    kind, vision = config["model_type"], config["vision_config"]
    side, counts = vision["patch_size"], [high * wide for high, wide in SIZES]
    if kind == "gemma3":
        pixels = noise(2, 3, vision["image_size"], vision["image_size"])
        return dict(pixel_values=pixels), [config["mm_tokens_per_image"]] * 2
    if kind == "gemma4":
        return placed(noise, vision["pooling_kernel_size"], 3 * side**2), counts
    if kind == "gemma4_unified":
        return placed(noise, 1, 3 * (side * vision["pooling_kernel_size"]) ** 2), counts
    if kind == "mistral3":
        return padded(config, noise), counts
    if kind == "kimi_k25":
        return in_grids(vision, noise, [3, side, side]), counts
    return in_grids(vision, noise, [3 * vision["temporal_patch_size"] * side**2]), counts


def prompt_for(folder):
    config, generator = json.loads((folder / "config.json").read_text()), torch.Generator().manual_seed(1)
    inputs, counts = image_inputs(config, lambda *shape: torch.randn(shape, generator=generator))
    token = config.get("image_token_index") or config["image_token_id"]
    text = torch.randint(11, 100, (21,), generator=generator).tolist()
    ids = torch.tensor([text[:5] + [token] * counts[0] + text[5:8] + [token] * counts[1] + text[8:]])
    inputs |= dict(input_ids=ids, attention_mask=torch.ones_like(ids))
    if config["model_type"] not in ("kimi_k25", "mistral3"):
        name = "token_type_ids" if config["model_type"] == "gemma3" else "mm_token_type_ids"
        inputs[name] = (ids == token).long()
    return inputs


@torch.no_grad()
def logits_of_transformers(folder, inputs):
    if newer_transformers.is_needed_for(folder):
        others = {name: tensor for name, tensor in inputs.items() if name != "input_ids"}
        return newer_transformers.call(
            "newer_transformers.logits", folder, inputs["input_ids"][0].tolist(), others
        )
    return load(folder)(**inputs, use_cache=False).logits[0]


@functools.cache
def expected_logits(folder):
    return logits_of_transformers(folder, prompt_for(folder))


def saved(inputs, folder):
    save_file({name: tensor.contiguous() for name, tensor in inputs.items()}, folder / "inputs.safetensors")
    return folder / "inputs.safetensors"


def run_on(model, inputs, tmp_path, *options, device="cpu"):
    out = tmp_path / "result.safetensors"
    zoo("forward", model, "--inputs", saved(inputs, tmp_path), "--device", device, "--out", out, *options)
    return {name: tensor.clone() for name, tensor in load_file(out).items()}
