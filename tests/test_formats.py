"""Pickles, torch.save files and distributed checkpoints as PyTorch writes them, whole and damaged."""

import dataclasses
import json
import multiprocessing
import os
import pickle
import zipfile
from io import BytesIO

import pytest
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex

from support import FIXTURES, assert_same, copy_of, read_dist, read_hf, refused, weights_dir, write_hf, zoo

DENSE = FIXTURES / "megatron" / "qwen3-tp2-pp2"
MOE = FIXTURES / "megatron" / "qwen3-moe-tp2-ep2"
FSDP = FIXTURES / "megatron" / "qwen3-fsdp"
FC1 = "decoder.layers.mlp.linear_fc1.weight"


def config_only(hf, to):
    """An origin that cannot lend any weights."""
    (copy_of(hf, to) / "model.safetensors").unlink()
    return to


def exported(source, hf, tmp_path):
    zoo("convert", "dist-to-hf", source, tmp_path / "out", "--origin", hf)
    return read_hf(tmp_path / "out")


def edit_metadata(folder, change, protocol=4):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata, protocol))


def chunk_of(folder, key=FC1):
    """The file and the range of one chunk."""
    places = pickle.loads((folder / ".metadata").read_bytes()).storage_data
    place = next(place for index, place in places.items() if index.fqn == key)
    return folder / place.relative_path, place.offset, place.length


def test_written_chunks_are_valid_archives_in_the_files_of_their_ranks(tmp_path):
    zoo("convert", "hf-to-dist", DENSE / "hf", tmp_path / "dist", "--tp=2", "--pp=2")
    folder = weights_dir(tmp_path / "dist")
    places = dcp.FileSystemReader(folder).read_metadata().storage_data
    for place in places.values():
        item = (folder / place.relative_path).read_bytes()[place.offset :][: place.length]
        assert zipfile.ZipFile(BytesIO(item)).testzip() is None  # It checks the CRCs, which PyTorch does not.
        torch.load(BytesIO(item), weights_only=True)
    assert places[MetadataIndex(FC1, (3, 120, 0))].relative_path == "__3_0.distcp"


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_metadata_of_any_protocol_is_read(tmp_path, protocol):
    root = copy_of(DENSE / "megatron", tmp_path / "dist")
    edit_metadata(weights_dir(root), lambda _: None, protocol)
    assert_same(exported(root, DENSE / "hf", tmp_path), read_hf(DENSE / "hf"))


def test_chunks_without_a_crc_or_with_strides_are_read(tmp_path):
    root = copy_of(DENSE / "megatron", tmp_path / "dist")
    tensors = {key: t.mT.contiguous().mT if t.ndim > 1 else t for key, t in read_dist(root)[0].items()}
    torch.serialization.set_crc32_options(False)
    try:
        (weights_dir(root) / ".metadata").unlink()
        dcp.save(tensors, checkpoint_id=weights_dir(root), no_dist=True)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(exported(root, DENSE / "hf", tmp_path), read_hf(DENSE / "hf"))


def flip_a_value(folder):
    path, offset, length = chunk_of(folder)
    data = bytearray(path.read_bytes())
    data[offset + length // 2] ^= 1
    path.write_bytes(data)


def zero_a_chunk(folder):
    path, offset, length = chunk_of(folder)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(length))


def chunks(change):
    return lambda folder: edit_metadata(folder, lambda m: change(m.state_dict_metadata[FC1].chunks))


def places(**fields):
    def change(metadata):
        for index, place in metadata.storage_data.items():
            if index.fqn == FC1:
                metadata.storage_data[index] = dataclasses.replace(place, **fields)

    return lambda folder: edit_metadata(folder, change)


def other_dtype(metadata):
    metadata.state_dict_metadata[FC1].properties.dtype = torch.float16


def cut(name, length):
    return lambda folder: os.truncate(folder / name, length % (folder / name).stat().st_size)


DAMAGE = {
    "no data file": (lambda folder: (folder / "__2_1.distcp").unlink(), ["__2_1.distcp", "missing"]),
    "short data file": (cut("__1_0.distcp", -1), ["__1_0.distcp", "truncated"]),
    "empty data file": (cut("__0_0.distcp", 0), ["__0_0.distcp", "truncated"]),
    "pointer": (
        lambda folder: (folder / "__3_0.distcp").write_text("version https://git-lfs.github.com/spec/v1\n"),
        "git lfs pull",
    ),
    "flipped bit": (flip_a_value, ["CRC", FC1, ".distcp"]),
    "zeroed chunk": (zero_a_chunk, ["corrupt", FC1, ".distcp"]),
    "gap": (chunks(list.pop), ["no chunk covers", FC1]),
    "chunk twice": (chunks(lambda all: all.append(all[0])), ["twice", FC1]),
    "other dtype": (lambda folder: edit_metadata(folder, other_dtype), ["bfloat16", FC1]),
    "parent path": (places(relative_path="../iter_0000010/__0_0.distcp"), "outside the checkpoint"),
    "absolute path": (places(relative_path=str(DENSE / "hf/model.safetensors")), "outside the checkpoint"),
    "compressed": (places(transform_descriptors=["stream.zstd/1"]), "compressed"),
    "no metadata": (lambda folder: (folder / ".metadata").unlink(), [".metadata", "missing"]),
    "short metadata": (cut(".metadata", -100), [".metadata", "truncated"]),
    "unfinished": (lambda folder: (folder / "metadata.json").unlink(), ["metadata.json", "did not finish"]),
    "zarr": (lambda folder: (folder / "metadata.json").write_text('{"sharded_backend": "zarr"}'), "zarr"),
    "short common.pt": (cut("common.pt", -100), ["common.pt", "truncated"]),
    "stale tracker": (
        lambda folder: (folder.parent / "latest_checkpointed_iteration.txt").write_text("11\n"),
        "iter_0000011",
    ),
}


@pytest.mark.parametrize("damage, saying", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_and_leaves_no_output(tmp_path, damage, saying):
    root, out = copy_of(DENSE / "megatron", tmp_path / "dist"), tmp_path / "out"
    damage(weights_dir(root))
    refused("convert", "dist-to-hf", root, out, "--origin", DENSE / "hf", output=out, saying=saying)


@pytest.mark.parametrize("name", [".metadata", "common.pt", "pytorch_model.bin"])
def test_a_pickle_is_never_run(tmp_path, name):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    root, out = copy_of(DENSE / "megatron", tmp_path / "dist"), tmp_path / "out"
    if name == "pytorch_model.bin":
        root = config_only(DENSE / "hf", tmp_path / "hf")
        torch.save({"lm_head.weight": MakesAFolder()}, root / name)
    elif name == "common.pt":
        torch.save(MakesAFolder(), weights_dir(root) / name)
    else:
        (weights_dir(root) / name).write_bytes(pickle.dumps(MakesAFolder()))
    refused(
        "convert",
        "reshard",
        root,
        out,
        "--origin",
        DENSE / "hf",
        output=out,
        saying=[name, "nothing was executed"],
    )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("below", ["", "iter_0000010", "iter_0000010/model"])
def test_the_fsdp_fixture_gives_its_model(tmp_path, below):
    origin = config_only(FSDP / "hf", tmp_path / "origin")
    zoo("convert", "dist-to-hf", FSDP / "dcp" / below, tmp_path / "out", "--origin", origin, "--dtype=bf16")
    assert_same(read_hf(tmp_path / "out"), read_hf(FSDP / "hf"))


def moments(weights):
    return {"state": {name: {"exp_avg": t + 1, "step": torch.tensor(3)} for name, t in weights.items()}}


def wrapped(name):
    return "_orig_mod." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")


STATES = {
    "beside the optimizer": lambda w: {"model": w, "optimizer": moments(w), "step": 7},
    "nested": lambda w: {"app": {"model": w, "optim": moments(w), "ema": {k: t * 2 for k, t in w.items()}}},
    "flat, as torchtitan": lambda w: (
        w
        | {"optimizer": {f"state.{name}.exp_avg": t + 1 for name, t in w.items()}}
        | {"train_state": {"step": torch.tensor(7)}, "dataloader": {"dp_rank_0": b"x"}}
    ),
    "compiled": lambda w: {"model": {wrapped(name): t for name, t in w.items()}},
    "ddp": lambda w: {"state_dict": {f"module.{name}": t for name, t in w.items()}},
}


@pytest.mark.parametrize("state", STATES.values(), ids=STATES)
def test_the_model_is_found_in_a_plain_checkpoint(tmp_path, state):
    weights = read_hf(FSDP / "hf")
    dcp.save(state(weights), checkpoint_id=tmp_path / "run/step-7", no_dist=True)
    assert_same(exported(tmp_path / "run", config_only(FSDP / "hf", tmp_path / "origin"), tmp_path), weights)


def test_a_module_called_adapter_is_no_lora_checkpoint(tmp_path):
    weights = read_hf(FSDP / "hf") | {"model.adapter.weight": torch.ones(2, 2)}
    origin = write_hf(copy_of(FSDP / "hf", tmp_path / "origin", model_type="unmapped"), weights)
    dcp.save({"model": weights}, checkpoint_id=tmp_path / "run", no_dist=True)
    assert_same(exported(tmp_path / "run", origin, tmp_path), weights)


def test_two_models_in_one_checkpoint_are_refused(tmp_path):
    weights, out = read_hf(FSDP / "hf"), tmp_path / "out"
    dcp.save({"actor": weights, "critic": weights}, checkpoint_id=tmp_path / "run", no_dist=True)
    refused(
        "convert", "dist-to-hf", tmp_path / "run", out, "--origin", FSDP / "hf", output=out, saying="critic"
    )


def test_experts_that_are_fused_in_memory_are_stored_as_in_the_origin(tmp_path):
    from transformers import AutoModelForCausalLM

    state = AutoModelForCausalLM.from_pretrained(MOE / "hf", dtype=torch.float32).state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in state
    dcp.save({"model": state}, checkpoint_id=tmp_path / "run", no_dist=True)
    assert_same(exported(tmp_path / "run", MOE / "hf", tmp_path), read_hf(MOE / "hf"))


def save_with_fsdp_and_tp(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    from transformers import AutoModelForCausalLM

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=4, rank=rank)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = AutoModelForCausalLM.from_pretrained(FSDP / "hf")
    for layer in model.model.layers:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(layer.mlp, mesh["tp"], plan)
    fully_shard(model, mesh=mesh["dp"])
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "run")


@pytest.mark.slow
def test_chunks_that_fsdp_and_tp_interleave_are_read(tmp_path):
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        pool.starmap(save_with_fsdp_and_tp, [(rank, tmp_path) for rank in range(4)], chunksize=1)
    entries = dcp.FileSystemReader(tmp_path / "run").read_metadata().state_dict_metadata
    assert len(entries["model.model.layers.0.mlp.up_proj.weight"].chunks) == 4
    origin = config_only(FSDP / "hf", tmp_path / "origin")
    assert_same(exported(tmp_path / "run", origin, tmp_path), read_hf(FSDP / "hf"))


def as_views(weights):
    """Parameters, transposed storage, and views into one buffer, as pickled models have them."""
    buffer, views, at = torch.cat([t.flatten() for t in weights.values()]), {}, 0
    for name, t in weights.items():
        views[name] = buffer[at : (at := at + t.numel())].view(t.shape)
    views["lm_head.weight"] = torch.nn.Parameter(weights["lm_head.weight"].t().contiguous().t())
    views["model.norm.weight"].sequence_parallel = True
    return views


@pytest.mark.parametrize("archive", [True, False], ids=["zip", "before 1.6"])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_pickled_folder_is_a_source(tmp_path, archive, shards):
    hf, weights = config_only(DENSE / "hf", tmp_path / "hf"), as_views(read_hf(DENSE / "hf"))
    files = [f"pytorch_model-{n + 1:05}-of-{shards:05}.bin" for n in range(shards)]
    files = files if shards > 1 else ["pytorch_model.bin"]
    places = {name: files[index % shards] for index, name in enumerate(weights)}
    for file in files:
        held = {name: t for name, t in weights.items() if places[name] == file}
        torch.save(held, hf / file, _use_new_zipfile_serialization=archive)
    if shards > 1:
        (hf / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    zoo("convert", "hf-to-dist", hf, tmp_path / "dist")
    theirs = read_dist(DENSE / "megatron")[0]
    assert_same(
        read_dist(tmp_path / "dist")[0], {key: t[:200] if len(t) == 256 else t for key, t in theirs.items()}
    )
    assert not list((tmp_path / "dist").rglob("*.bin*"))
