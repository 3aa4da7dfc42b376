"""Tiny Qwen-Image transformers and pipelines that diffusers builds, saves and runs."""

import json

import diffusers
import torch
from safetensors.torch import save_file
from torch.distributed import checkpoint

from support import copy_of, read_hf, tiny

# Heads of the real width: a single file has no config to give another RoPE, and FP8's blocks are as wide.
COMMON = dict(num_layers=2, num_attention_heads=2, attention_head_dim=128, in_channels=16)
TEXT_WIDTH = 48
# By the name of its mapping: the class, and its sizes.
KINDS = {
    "qwen_image": ("QwenImageTransformer2DModel", dict(out_channels=4, joint_attention_dim=TEXT_WIDTH)),
    "qwen_image21": ("QwenImage21Transformer2DModel", dict(out_channels=16, context_in_dim=TEXT_WIDTH)),
}


def class_of(kind):
    return getattr(diffusers, KINDS[kind][0])


def build(kind, seed=0, **config):
    """A transformer in f32. Its norms are random too, so that no two tensors are equal."""
    torch.manual_seed(seed)
    model = class_of(kind)(**COMMON | KINDS[kind][1] | config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def load(kind, folder, **options):
    """The transformer of a component's folder or a pipeline's. Each tensor must be there, and be used."""
    folder = folder / "transformer" if (folder / "model_index.json").exists() else folder
    model, found = class_of(kind).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(found.values()), found
    return model.eval().requires_grad_(False)


def inputs(model, seed=0):
    """The arguments of `forward` for 5 tokens of text and an image of 4 by 6."""
    random = torch.Generator().manual_seed(seed)
    text, height, width = 5, 4, 6
    arguments = dict(
        hidden_states=torch.randn(1, height * width, model.config.in_channels, generator=random),
        encoder_hidden_states=torch.randn(1, text, TEXT_WIDTH, generator=random),
        timestep=torch.tensor([0.6]),
        img_shapes=[[(1, height, width)]],
    )
    if "context_in_dim" in model.config:
        # Each place in the mask stands for four image tokens.
        arguments["img_mask"] = torch.tensor([[False] * text + [True] * (height * width // 4)])
    return arguments


@torch.no_grad()
def output(model):
    return model(**inputs(model), return_dict=False)[0]


def save_pipeline(model, to, **options):
    """The transformer with a text encoder, a VAE, a scheduler and a tokenizer's folder."""
    model.save_pretrained(to / "transformer", **options)
    copy_of(tiny("qwen2_5_vl"), to / "text_encoder")
    vae = diffusers.AutoencoderKLQwenImage(base_dim=4, dim_mult=[1, 1], temperal_downsample=[False])
    vae.save_pretrained(to / "vae")
    diffusers.FlowMatchEulerDiscreteScheduler().save_pretrained(to / "scheduler")
    (to / "tokenizer").mkdir()
    (to / "tokenizer" / "merges.txt").write_text("#version: 0.2\na b\n")
    index = {
        "_class_name": "QwenImagePipeline",
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        "text_encoder": ["transformers", "Qwen2_5_VLForConditionalGeneration"],
        "tokenizer": ["transformers", "Qwen2Tokenizer"],
        "transformer": ["diffusers", type(model).__name__],
        "vae": ["diffusers", "AutoencoderKLQwenImage"],
        "safety_checker": [None, None],
    }
    (to / "model_index.json").write_text(json.dumps(index))
    return to


def comfyui_tensors(model, order=("gate_layer", "proj")):
    """The tensors of ComfyUI's file, in which 2.1 has one matrix for the two inputs of each MLP."""
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for mlp in [name.removesuffix(".gate_layer.weight") for name in tensors if ".gate_layer." in name]:
        tensors[f"{mlp}.gate_up.weight"] = torch.cat([tensors.pop(f"{mlp}.{part}.weight") for part in order])
    return tensors


def save_single_file(tensors, to, prefix="", metadata=None):
    save_file({prefix + name: tensor.contiguous() for name, tensor in tensors.items()}, to, metadata)
    return to


def read_folder(folder):
    """The transformer's tensors in a component's folder or a pipeline's, by the safetensors library."""
    return read_hf(folder / "transformer" if (folder / "model_index.json").exists() else folder)


def other_files(pipeline):
    """The bytes of every file that is not the transformer's."""
    paths = [path.relative_to(pipeline) for path in pipeline.rglob("*") if path.is_file()]
    return {path: (pipeline / path).read_bytes() for path in paths if path.parts[0] != "transformer"}


def save_like_miles(tensors, root):
    """One step of an FSDP run, under the keys and in the folders that miles has."""
    folder = root / "iter_0000003" / "model"
    checkpoint.save({"model_state": {"model": tensors}}, checkpoint_id=folder, no_dist=True)
    (root / "latest_checkpointed_iteration.txt").write_text("3")
    return folder
