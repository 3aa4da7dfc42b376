"""What the tests of `zoo verify` and `zoo digest` share: checkpoints, ways to damage them, and verdicts."""

import torch

from support import FIXTURES, copy_of, read_hf, tiny, write_hf, zoo, zoo_json

LAYER = "model.layers.2."
Q, K, V, OUT = (f"{LAYER}self_attn.{name}_proj.weight" for name in "qkvo")
GATE, UP = (f"{LAYER}mlp.{name}_proj.weight" for name in ("gate", "up"))
NORM = f"{LAYER}input_layernorm.weight"

OTHERS_CHECKPOINTS = [
    folder
    for kind in ("megatron", "native", "slime", "paddle")
    for folder in sorted((FIXTURES / kind).glob("*/*"))
    if folder.name in ("megatron", "dcp", "paddle") and (folder.parent / "hf").is_dir()
]


def verify(*args, passes=True):
    report = zoo_json("verify", *args, status=0 if passes else 1)
    assert report["verdict"] == ("PASS" if passes else "FAIL")
    return report


def causes(report):
    return {one["name"]: (one["cause"] or {}).get("kind") for one in report["weights"]["differing"]}


def edited(model, to, change):
    """A copy of a model with the tensors that `change` returns; None takes one out."""
    tensors = read_hf(model)
    tensors |= change(tensors)
    return write_hf(copy_of(model, to), {name: t for name, t in tensors.items() if t is not None})


def sensitive_to_latent_epsilon(to):
    """A GLM with the published epsilon, and latents small enough for the epsilon of their norms to show."""

    def shrink(tensors):
        return {name: tensor / 32 for name, tensor in tensors.items() if "_a_proj" in name}

    return edited(tiny("glm4_moe_lite", rms_norm_eps=1e-5, num_nextn_predict_layers=1), to, shrink)


def to_dist(model, to, *options):
    zoo("convert", "hf-to-dist", model, to, "--no-sync", *options)
    return to


def flipped(tensor, index, bit=0):
    tensor = tensor.clone()
    tensor.view({2: torch.int16, 4: torch.int32}[tensor.element_size()])[index] ^= 1 << bit
    return tensor
