"""Diffusion transformers as pipelines, components and single files, against diffusers and SGLang."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from diffusion_models import (
    KINDS,
    build,
    class_of,
    comfyui_tensors,
    inputs,
    load,
    other_files,
    output,
    read_folder,
    save_like_miles,
    save_pipeline,
    save_single_file,
)
from manual import blocks, run
from mock_hub import REPOSITORY, MockHub
from support import MAPPINGS, assert_same, copy_of, read_hf, refused, tiny, write_hf, zoo, zoo_json

FIRST, NEW = KINDS
WEIGHTS = "diffusion_pytorch_model.safetensors"
PREFIX = "model.diffusion_model."


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each kind: the model, its pipeline in shards, its component, and a file that zoo did not write."""
    found = {}
    for kind in KINDS:
        model, folder = build(kind), tmp_path_factory.mktemp(kind)
        pipeline = save_pipeline(model, folder / "pipeline", max_shard_size="4MB")
        file = save_single_file(comfyui_tensors(model), folder / "comfy.safetensors", PREFIX)
        found[kind] = SimpleNamespace(
            kind=kind, model=model, pipeline=pipeline, component=pipeline / "transformer", file=file
        )
    return found


@pytest.fixture(params=KINDS)
def each(request, saved):
    return saved[request.param]


@pytest.fixture
def new(saved):
    return saved[NEW]


def from_single_file(it, file):
    return class_of(it.kind).from_single_file(str(file), config=str(it.component), local_files_only=True)


def not_proved(report):
    return {entry["what"] for entry in report["not_proved"]}


def test_each_kind_of_source_is_the_same_model(each, tmp_path):
    plain = save_single_file(each.model.state_dict(), tmp_path / "plain.safetensors")
    sources = [each.pipeline, each.component, each.file, plain]
    for found in [zoo_json("inspect", source) for source in sources]:
        assert (found["model_type"], found["problems"]) == (type(each.model).__name__, [])
        assert found["parameters"] == each.model.num_parameters()
    assert len({zoo("digest", source).stdout for source in sources}) == 1
    assert zoo("inspect", each.pipeline).stderr == ""


@pytest.mark.parametrize("kind", KINDS)
def test_the_defaults_are_those_of_diffusers(kind, tmp_path):
    with torch.device("meta"):
        model = class_of(kind)()
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": type(model).__name__}))
    listed = zoo_json("inspect", tmp_path, "--tensors")["tensors"]
    assert {name: it["shape"] for name, it in listed.items()} == {
        name: list(tensor.shape) for name, tensor in model.state_dict().items()
    }


def test_diffusers_takes_our_single_file(each, tmp_path):
    file = tmp_path / "out.safetensors"
    done = zoo("convert", "hf-to-comfyui", each.pipeline, file)
    assert "without model_index.json, scheduler, text_encoder" in done.stdout
    assert list(tmp_path.iterdir()) == [file]
    assert torch.equal(output(from_single_file(each, file)), output(each.model))
    assert_same(load_file(file), comfyui_tensors(each.model))

    report = zoo_json("verify", each.component, file)
    assert not_proved(report) == (set() if each.kind == NEW else {"the forward pass"})
    zoo("verify", each.component, file, "--strict", status=int(each.kind != NEW))


def test_a_wrong_order_in_gate_up_is_caught(new, tmp_path):
    mapping, file = tmp_path / "wrong.zoo", tmp_path / "wrong.safetensors"
    mapping.write_text(MAPPINGS[NEW].read_text().replace("gate:F @tp + up:F @tp", "up:F @tp + gate:F @tp"))
    zoo("convert", "hf-to-comfyui", new.component, file, "--mapping", mapping)
    assert_same(load_file(file), comfyui_tensors(new.model, order=("proj", "gate_layer")))
    assert not torch.allclose(output(from_single_file(new, file)), output(new.model), atol=1e-4)
    differing = zoo_json("verify", new.component, file, status=1)["weights"]["differing"]
    assert {it["name"].split(".")[-2] for it in differing} == {"gate_layer", "proj"}


def test_the_config_of_a_single_file_follows_from_its_shapes(each, tmp_path):
    done = zoo("convert", "comfyui-to-hf", each.file, tmp_path / "out", "--max-shard-size=4MB")
    assert "its shapes do not show these: axes_dims_rope" in done.stderr
    loaded = load(each.kind, tmp_path / "out")
    assert torch.equal(output(loaded), output(each.model))
    for key, value in json.loads((each.component / "config.json").read_text()).items():
        assert key.startswith("_") or loaded.config[key] == value, key
    assert "some settings" in not_proved(zoo_json("verify", each.file))


def test_an_origin_makes_a_pipeline_of_a_single_file(new, tmp_path):
    file = save_single_file(comfyui_tensors(build(NEW, seed=1).bfloat16()), tmp_path / "tuned.safetensors")
    done = zoo("convert", "comfyui-to-hf", file, tmp_path / "out", "--origin", new.pipeline)
    assert done.stderr == ""
    assert_same(read_folder(tmp_path / "out"), build(NEW, seed=1).bfloat16().state_dict())
    assert other_files(tmp_path / "out") == other_files(new.pipeline)


def test_settings_that_no_shape_shows_survive_a_single_file(tmp_path):
    model = build(FIRST, zero_cond_t=True, use_additional_t_cond=True, use_layer3d_rope=True)
    model.save_pretrained(tmp_path / "hf")
    done = zoo("convert", "hf-to-comfyui", tmp_path / "hf", tmp_path / "ours.safetensors")
    assert done.stderr.strip().endswith("the config has use_layer3d_rope = true")
    zoo("convert", "comfyui-to-hf", tmp_path / "ours.safetensors", tmp_path / "back")
    assert (tmp_path / "back/config.json").read_bytes() == (tmp_path / "hf/config.json").read_bytes()

    # Without its header, the tensors still show two of the three.
    tensors = load_file(tmp_path / "ours.safetensors")
    assert tensors["__index_timestep_zero__"].shape == (0,)
    bare = save_single_file(tensors, tmp_path / "bare.safetensors")
    settings = zoo_json("verify", tmp_path / "hf", bare, status=1)["settings"]
    assert [it["name"] for it in settings] == ["use_layer3d_rope"]


def test_assumed_settings_are_not_recorded_as_known(new, tmp_path):
    zoo("convert", "hf-to-comfyui", new.file, tmp_path / "half.safetensors", "--dtype=bf16")
    assert "has no config" in zoo("inspect", tmp_path / "half.safetensors").stderr


def test_a_head_of_another_width_needs_an_origin(tmp_path):
    model, out = build(NEW, attention_head_dim=16, axes_dims_rope=(4, 6, 6)), tmp_path / "out"
    model.save_pretrained(tmp_path / "hf")
    file = save_single_file(comfyui_tensors(model), tmp_path / "comfy.safetensors")
    refused("convert", "comfyui-to-hf", file, out, output=out, saying=["axes_dims_rope", "--origin"])
    zoo("convert", "comfyui-to-hf", file, out, "--origin", tmp_path / "hf")
    assert torch.equal(output(load(NEW, out)), output(model))
    # diffusers' own file has its config beside it.
    assert zoo("digest", tmp_path / "hf" / WEIGHTS).stdout == zoo("digest", out).stdout


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "4MB"}], ids=["whole", "shards"])
def test_variants(new, tmp_path, options):
    folder, out, half = tmp_path / "hf", tmp_path / "out", build(NEW).half()
    half.save_pretrained(folder, variant="fp16", **options)
    zoo("convert", "hf-to-hf", folder, out)
    assert sorted(path.name for path in out.iterdir()) == ["config.json", WEIGHTS]
    assert_same(read_folder(out), half.state_dict())

    build(NEW).bfloat16().save_pretrained(folder, variant="bf16", **options)
    refused("convert", "hf-to-hf", folder, out, "--force", output=out, saying="several variants: bf16, fp16")

    # The usual files come first, and the others would be stale beside a changed model.
    new.model.save_pretrained(folder, **options)
    done = zoo("convert", "hf-to-hf", folder, out, "--force")
    assert "left behind other copies of the model's weights: diffusion_pytorch_model.bf16" in done.stdout
    assert_same(read_folder(out), new.model.state_dict())


def test_pickled_weights_become_safetensors(new, tmp_path):
    new.model.save_pretrained(tmp_path / "hf", safe_serialization=False)
    zoo("convert", "hf-to-hf", tmp_path / "hf", tmp_path / "out")
    assert_same(read_folder(tmp_path / "out"), new.model.state_dict())


def test_a_pipeline_is_carried_and_replaced_whole(new, tmp_path):
    out = copy_of(new.pipeline, tmp_path / "out")
    (out / "vae" / "stale.safetensors").touch()
    (out / "notes.txt").touch()
    done = zoo("convert", "hf-to-hf", new.pipeline, out, "--force", "--dtype=bf16")
    assert "carried unchanged: text_encoder, vae" in done.stdout
    (out / "notes.txt").unlink()
    assert other_files(out) == other_files(new.pipeline)
    assert (out / "transformer/config.json").read_bytes() == (new.component / "config.json").read_bytes()
    assert_same(read_folder(out), build(NEW).bfloat16().state_dict())


def test_the_other_components_do_not_pass_in_silence(new, tmp_path):
    assert zoo_json("inspect", new.pipeline)["components"]["vae"] == "AutoencoderKLQwenImage"
    assert not_proved(zoo_json("verify", new.pipeline)) == {"the shapes of vae"}
    assert "other files" in not_proved(zoo_json("verify", new.pipeline, new.file))
    assert "only the pipeline's transformer" in zoo("digest", new.pipeline).stderr
    (tmp_path / "list").write_text(zoo("digest", new.pipeline, "--stored").stdout)

    other = copy_of(new.pipeline, tmp_path / "other")
    (other / "tokenizer" / "merges.txt").write_text("#version: 0.2\n")
    assert "tokenizer/merges.txt differs" in zoo("verify", new.pipeline, other).stdout
    vae = load_file(other / "vae" / WEIGHTS)
    vae["quant_conv.bias"][0] = torch.nan
    save_single_file(vae, other / "vae" / WEIGHTS)
    assert "vae/quant_conv.bias: NaN" in zoo("verify", other, status=1).stdout
    assert "differs in quant_conv.bias" in zoo("verify", new.pipeline, other, status=1).stdout
    assert "vae/quant_conv.bias" in zoo("digest", other, "--check", tmp_path / "list", status=1).stdout

    shutil.rmtree(other / "text_encoder")
    assert "lacks the text_encoder" in zoo("verify", other, status=1).stdout
    out = tmp_path / "out"
    refused("convert", "hf-to-hf", other, out, output=out, saying="lacks the text_encoder")
    done = zoo("convert", "comfyui-to-hf", new.file, out, "--origin", other)
    assert "the origin is no whole pipeline" in done.stdout
    encoder = copy_of(new.pipeline / "text_encoder", other / "text_encoder")
    write_hf(encoder, dict(list(read_hf(encoder).items())[:-1]))
    assert "text_encoder: a tensor is missing" in zoo("verify", other, status=1).stdout


def test_an_export_from_fsdp(each, tmp_path):
    trained, out = build(each.kind, seed=1), tmp_path / "out"
    save_like_miles(trained.state_dict(), tmp_path / "run")
    zoo("convert", "dist-to-hf", tmp_path / "run", out, "--origin", each.pipeline)
    assert torch.equal(output(load(each.kind, out)), output(trained))
    assert other_files(out) == other_files(each.pipeline)
    zoo("verify", tmp_path / "run", out)

    file = tmp_path / "out.safetensors"
    zoo("convert", "dist-to-hf", tmp_path / "run", file, "--origin", each.pipeline, "--dtype=bf16")
    assert_same(load_file(file), comfyui_tensors(trained.bfloat16()))


FP8_CASES = {
    "blocks": [],
    "tensor": ["--strategy=tensor"],
    "first block plain": ["--keep-first=1"],
    "some modules plain": ["--ignore=to_q", "--ignore=img_mod", "--ignore=img_mlp"],
}


@pytest.mark.parametrize(
    "case", [case if case == "blocks" else pytest.param(case, marks=pytest.mark.slow) for case in FP8_CASES]
)
def test_sglang_loads_fp8(each, case, judges, tmp_path):
    out, loaded = tmp_path / "out", tmp_path / "loaded.safetensors"
    zoo("quantize", each.pipeline, out, "--fp8", "--dtype=bf16", *FP8_CASES[case])
    assert any(tensor.dtype == torch.float8_e4m3fn for tensor in read_folder(out).values())
    verdict = judges.verdict("diffusion", out / "transformer", "--save", loaded)
    assert verdict.startswith("PASS"), verdict

    # SGLang's kernels need a GPU, so diffusers computes with the values that SGLang holds.
    served = build(each.kind, seed=1)
    served.load_state_dict(load_file(loaded))
    exact = output(each.model)
    assert (output(served) - exact).norm() < 0.03 * exact.norm()
    zoo("dequantize", out, tmp_path / "plain")
    assert_same(load(each.kind, tmp_path / "plain").state_dict(), served.state_dict())


@pytest.mark.slow
def test_the_judge_finds_a_plain_module_that_is_not_listed(saved, judges, tmp_path):
    zoo("quantize", saved[FIRST].component, tmp_path / "out", "--fp8", "--ignore=img_mod")
    path = tmp_path / "out" / "config.json"
    path.write_text(path.read_text().replace('.img_mod"', '.img_mod.1"'))
    verdict = judges.verdict("diffusion", tmp_path / "out")
    assert verdict.startswith("FAIL") and "img_mod" in verdict, verdict


def test_fp8_from_a_single_file(new, tmp_path):
    done = zoo("quantize", new.file, tmp_path / "fp8", "--fp8")
    assert "diffusers does not load it" in done.stdout
    with pytest.raises(ValueError, match="Unknown quantization type"):
        load(NEW, tmp_path / "fp8")
    zoo("verify", new.component, tmp_path / "fp8", "--strict")


def test_the_file_is_written_in_parts_and_replaced_only_when_asked(new, tmp_path):
    file = tmp_path / "out.safetensors"
    command = ["convert", "hf-to-comfyui", new.component, file]
    assert [it["path"] for it in zoo_json(*command, "--dry-run")["files"]] == [file.name]
    zoo(*command, "--part=0/2")
    assert not file.exists()
    zoo(*command, "--part=1/2")
    assert_same(load_file(file), comfyui_tensors(new.model))
    refused(*command, output=file, saying="--force")
    refused("convert", "hf-to-comfyui", file, file, "--force", output=file, saying="one of the inputs")
    zoo(*command, "--force", "--dtype=bf16")
    assert list(tmp_path.iterdir()) == [file]
    assert_same(load_file(file), comfyui_tensors(build(NEW).bfloat16()))


QUERY = "transformer_blocks.0.attn.to_q"
MARKER = torch.tensor(list(b'{"format": "int8_tensorwise", "convrot": true}'), dtype=torch.uint8)
BAD_FILES = {
    "INT8 form, whose rows may be rotated": {
        f"{PREFIX}{QUERY}.weight": torch.zeros(256, 256, dtype=torch.int8),
        f"{PREFIX}{QUERY}.weight_scale": torch.ones(256, 1),
        f"{PREFIX}{QUERY}.comfy_quant": MARKER,
    },
    "FP8 in a single file": {f"{PREFIX}{QUERY}.weight": torch.zeros(256, 256, dtype=torch.float8_e4m3fn)},
    "more than the diffusion model: vae": {"vae.conv.weight": torch.ones(2)},
    "no rule of the mapping knows extra.weight": {f"{PREFIX}extra.weight": torch.ones(2)},
    f"missing: {QUERY}.weight": {f"{PREFIX}{QUERY}.weight": None},
    "missing: img_in.weight": {f"{PREFIX}img_in.weight": None},
    "has the shape [3, 256]": {f"{PREFIX}{QUERY}.weight": torch.ones(3, 256)},
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_single_file_is_refused(new, message, tmp_path):
    tensors = {name: it for name, it in (load_file(new.file) | BAD_FILES[message]).items() if it is not None}
    file, out = save_single_file(tensors, tmp_path / "bad.safetensors"), tmp_path / "out"
    refused("convert", "comfyui-to-hf", file, out, output=out, saying=message)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert hf-to-dist SRC DST", "no layout for Megatron"),
        ("convert hf-to-paddle SRC DST", "no layout for Megatron or Paddle"),
        ("convert hf-to-hf SRC DST --layers=1", "cuts only language models"),
        ("convert hf-to-comfyui SRC DST", "end in .safetensors"),
        ("convert hf-to-comfyui LLAMA FILE", "for diffusion models"),
        ("convert hf-to-comfyui VAE FILE", "no mapping has the model_type AutoencoderKLQwenImage"),
        ("merge mtp --strip SRC DST", "no MTP layers"),
        ("quantize SRC DST --int4", "nothing would load it"),
        ("quantize SRC DST --fp8 --strategy=channel", "nothing would load it"),
        ("quantize SRC DST --fp8 --calibration TEXT", "text cannot calibrate"),
        ("quantize SRC FILE --fp8", "needs a Hugging Face folder"),
        ("digest SRC --logits", "no logits"),
        ("verify SRC SRC --max-kl=1", "reads no tokens"),
        ("inspect SRC --tp=2", "no layout for a diffusion model"),
        ("inspect SHARD", "give the folder that holds it"),
        ("args SRC", "no Megatron layout"),
    ],
)
def test_what_makes_no_sense_is_refused(new, command, message, tmp_path):
    out, llama = tmp_path / "out", tiny("llama")
    paths = dict(SRC=new.pipeline, VAE=new.pipeline / "vae", TEXT=new.pipeline / "tokenizer/merges.txt")
    paths |= dict(DST=out, FILE=tmp_path / "out.safetensors", LLAMA=llama, SHARD=llama / "model.safetensors")
    refused(*(paths.get(word, word) for word in command.split()), output=out, saying=message)


def test_a_pipeline_on_the_hub(new, tmp_path):
    hub = MockHub(new.pipeline)
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
    try:
        assert zoo_json("inspect", REPOSITORY, env=env) == zoo_json("inspect", new.pipeline)
        for name, options in {"streamed": ["--stream"], "downloaded": []}.items():
            assert not list((tmp_path / "home").rglob("*.safetensors"))
            zoo("convert", "hf-to-hf", REPOSITORY, tmp_path / name, *options, env=env)
            assert_same(read_folder(tmp_path / name), new.model.state_dict())
            assert other_files(tmp_path / name) == other_files(new.pipeline)
    finally:
        hub.close()
    zoo("verify", REPOSITORY, env=env | {"HF_HUB_OFFLINE": "1"})


def test_the_manuals_example(new, tmp_path):
    copy_of(new.pipeline, tmp_path / "Qwen-Image-2.1")
    factors = {"lora_down.weight": torch.randn(2, 256), "lora_up.weight": torch.randn(256, 2)}
    save_single_file(factors, tmp_path / "style.safetensors", f"diffusion_model.{QUERY}.")
    save_like_miles(new.model.state_dict(), tmp_path / "run")
    step = inputs(new.model)
    save_file(step | dict(img_shapes=torch.tensor(step["img_shapes"])), tmp_path / "step.safetensors")
    assert run("".join(blocks("docs/diffusion.md")), tmp_path).count("PASS") == 3
