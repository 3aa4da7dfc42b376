"""One step of Qwen-Image 2.1 against diffusers, and in `zoo verify`."""

import pytest
import torch

from diffusion_models import TEXT_WIDTH, build, comfyui_tensors, save_single_file
from image_prompts import run_on, saved
from support import MAPPINGS, refused, zoo, zoo_json
from test_forward import TOLERANCE, device, error  # noqa: F401
from verifying import verify

KIND = "qwen_image21"


@pytest.fixture(scope="module")
def model():
    return build(KIND)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save_pretrained(to := tmp_path_factory.mktemp("transformer"))
    return to


def arguments(slots, shapes, valid=None):
    """`slots` has a t for each token of text, and an i for each slot of an image that the encoder saw."""
    random, batch = torch.Generator().manual_seed(0), len(valid or [None])
    added = shapes[-1][0] * shapes[-1][1] // 4
    inputs = dict(
        hidden_states=torch.randn(batch, sum(high * wide for high, wide in shapes), 16, generator=random),
        encoder_hidden_states=torch.randn(batch, len(slots), TEXT_WIDTH, generator=random),
        timestep=torch.tensor([0.83, 0.2][:batch]),
        img_shapes=torch.tensor([[(1, *shape) for shape in shapes]] * batch),
        img_mask=torch.tensor([[slot == "i" for slot in slots] + [True] * added] * batch),
    )
    if valid:
        inputs["encoder_hidden_states_mask"] = torch.tensor([[int(bit) for bit in bits] for bits in valid])
    return inputs


@torch.no_grad()
def expected(model, inputs):
    return model(**inputs | dict(img_shapes=inputs["img_shapes"].tolist())).sample


CASES = {
    "text to image": arguments("t" * 7, [(4, 6)]),
    "more than a tile of keys": arguments("t" * 70, [(14, 18)]),
    "two images to edit": arguments("ttiiitiitt", [(2, 6), (4, 2), (3, 4)]),
    "images side by side": arguments("tiii", [(2, 2), (2, 4), (4, 4)]),
    "a batch with padding": arguments("ttiitttt", [(2, 4), (4, 4)], ["11111100", "01111011"]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_step_is_that_of_diffusers(name, model, folder, device, tmp_path):  # noqa: F811
    found = run_on(folder, CASES[name], tmp_path, device=device)
    assert found.keys() == {"sample"}
    assert error(found["sample"], expected(model, CASES[name])) <= TOLERANCE


def test_other_settings(device, tmp_path):  # noqa: F811
    sizes = dict(attention_head_dim=24, num_attention_heads=3, axes_dims_rope=(4, 8, 12), mlp_ratio=2)
    other = build(KIND, causal_condition=False, eps=1e-3, patch_size=2, in_channels=4, **sizes)
    other.save_pretrained(tmp_path / "other")
    inputs = CASES["two images to edit"]
    found = run_on(tmp_path / "other", inputs, tmp_path, device=device)
    assert error(found["sample"], expected(other, inputs)) <= TOLERANCE


def test_a_single_file_is_read_by_its_own_names(model, tmp_path):
    inputs = CASES["text to image"]
    file = save_single_file(comfyui_tensors(model), tmp_path / "one.safetensors", "model.diffusion_model.")
    assert error(run_on(file, inputs, tmp_path)["sample"], expected(model, inputs)) <= TOLERANCE


def test_each_block_is_written_and_one_sample_needs_no_axis(model, folder, tmp_path):
    inputs, blocks = CASES["two images to edit"], []
    hooks = [
        block.register_forward_hook(lambda *call: blocks.append(call[-1]))
        for block in model.transformer_blocks
    ]
    expected(model, inputs)
    for hook in hooks:
        hook.remove()
    found = run_on(folder, {name: tensor[0] for name, tensor in inputs.items()}, tmp_path, "--hidden")
    assert found.keys() == {"embedding", "hidden.0", "hidden.1", "sample"}
    assert all(error(found[f"hidden.{index}"], blocks[index]) <= TOLERANCE for index in range(2))


def test_in_bf16_it_is_as_near_as_diffusers_and_keeps_the_fused_kernel(device, tmp_path):  # noqa: F811
    if device == "cpu":
        pytest.skip("bf16 is for a GPU")
    narrow, inputs = build(KIND).bfloat16(), CASES["more than a tile of keys"]
    narrow.save_pretrained(tmp_path / "model")
    theirs = expected(
        narrow, {name: x.bfloat16() if x.is_floating_point() else x for name, x in inputs.items()}
    )
    exact = expected(build(KIND).requires_grad_(False), inputs)
    found = run_on(tmp_path / "model", inputs, tmp_path, "--precision=bf16", device=device)["sample"]
    assert error(found, exact) <= error(theirs.float(), exact)
    options = [
        "--inputs",
        saved(inputs, tmp_path),
        "--out",
        tmp_path / "out",
        "--precision=bf16",
        "--repeat=2",
    ]
    assert zoo_json("forward", tmp_path / "model", *options, "--device", device)["notes"] == []


def changed(name, change):
    return lambda inputs: inputs | {name: change(inputs[name])}


TAKES = "hidden_states [batch, latents, 16], encoder_hidden_states [batch, text tokens, 48], timestep [batch]"
WRONG = {
    "tokens": (lambda inputs: inputs | dict(input_ids=torch.ones(3)), ["no input input_ids", TAKES]),
    "no time": (
        lambda inputs: {k: v for k, v in inputs.items() if k != "timestep"},
        ["timestep is missing", TAKES],
    ),
    "other channels": (changed("hidden_states", lambda x: x[..., 1:]), ["[2, 24, 15]", TAKES]),
    "one time for two": (changed("timestep", lambda x: x[:1]), "expected timestep [batch], with batch = 2"),
    "too few latents": (changed("hidden_states", lambda x: x[:, 4:]), "expected the 24 of img_shapes"),
    "no slots for the target": (changed("img_mask", lambda x: x[:, :8]), "then 4 ones for the target"),
    "slots without an image": (changed("img_mask", lambda x: x | True), "marks 12 slots"),
    "a split image": (changed("img_mask", lambda x: x[:, [0, 2, 1, *range(3, 12)]]), "text among the slots"),
    "the scheduler's time": (changed("timestep", lambda x: x * 1000), "from 0 to 1"),
    "frames": (changed("img_shapes", lambda x: x.flip(-1)), "one frame"),
    "two layouts": (
        changed("img_shapes", lambda x: torch.stack([x[0], x[0].flip(0)])),
        "same for all samples",
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_inputs_are_refused_with_the_expected_ones(name, folder, tmp_path):
    change, saying = WRONG[name]
    inputs, out = saved(change(CASES["a batch with padding"]), tmp_path), tmp_path / "out"
    refused("forward", folder, "--inputs", inputs, "--out", out, output=out, saying=saying)


def test_tokens_and_the_model_with_two_streams_are_refused(folder, tmp_path):
    out, inputs = tmp_path / "out", saved(CASES["text to image"], tmp_path)
    build("qwen_image").save_pretrained(tmp_path / "first")
    refused("forward", folder, "--tokens", "1,2", "--out", out, output=out, saying="--inputs")
    refused("forward", tmp_path / "first", "--inputs", inputs, "--out", out, output=out, saying="one stream")


def test_verify_proves_a_single_file_and_sees_a_mapping_that_is_wrong_both_ways(folder, tmp_path):
    zoo("convert", "hf-to-comfyui", folder, tmp_path / "right.safetensors")
    assert "blocks and output agree" in verify(folder, tmp_path / "right.safetensors", "--strict")["summary"]

    right, wrong = "[gate:F @tp + up:F @tp, D]", "[up:F @tp + gate:F @tp, D]"
    (tmp_path / f"{KIND}.zoo").write_text(MAPPINGS[KIND].read_text().replace(right, wrong))
    mapping = ["--mapping", tmp_path / f"{KIND}.zoo"]
    for dtype in ("f32", "bf16"):
        zoo("convert", "hf-to-comfyui", folder, tmp_path / f"{dtype}.safetensors", "--dtype", dtype, *mapping)
        report = verify(folder, tmp_path / f"{dtype}.safetensors", *mapping, passes=False)
        assert not report["weights"]["differing"]
        assert "first divergence: block 0" in report["summary"]


def test_verify_measures_what_fp8_does_to_the_output(folder, tmp_path):
    zoo("quantize", folder, tmp_path / "fp8", "--fp8")
    output = verify(folder, tmp_path / "fp8")["forward"]["stages"][-1]
    assert output["name"] == "output" and 1e-4 < output["error"] < 0.1


def test_verify_runs_a_lora_beside_the_weights_as_a_control(folder, tmp_path):
    factors = {"lora_down.weight": torch.randn(2, 256), "lora_up.weight": torch.randn(768, 2)}
    lora = save_single_file(factors, tmp_path / "lora.safetensors", "transformer_blocks.1.img_mlp.proj.")
    zoo("merge", "lora", folder, lora, tmp_path / "merged")
    (control,) = verify(folder, tmp_path / "merged", "--lora", lora, "--strict")["forward"]["controls"]
    errors = [stage["error"] for stage in control["stages"]]
    assert errors[1] == 0 < errors[2] <= TOLERANCE
