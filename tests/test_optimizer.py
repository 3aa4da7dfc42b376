"""Megatron's optimizer state: naming it, checking it, exporting it, and resharding it.

The reference is always the `fully_reshardable` save that Megatron itself made of the same state.
"""

import io
import pickle
import types

import pytest
import torch
from torch.distributed import checkpoint

from support import (
    FIXTURES,
    assert_same,
    bridge_judge,
    copy_of,
    dist_metadata,
    judge_process,
    read_hf,
    refused,
    tiny,
    weights_dir,
    zoo,
    zoo_json,
)

RUN = FIXTURES / "optimizer"
FORMATS = ["dp_reshardable", "fully_reshardable"]
ORIGIN = ["--origin", RUN / "hf"]
# Megatron-LM saved this one, with `args` and a scheduler, and with the older spelling of a bucket's key.
MEGATRON_LM = FIXTURES / "megatron" / "llama-main-optimizer"
BUCKET = "optimizer.distributed.dp_group_idx_{}.gbuf_idx_0.dtype_param_torch:bfloat16.bucket_idx_0.{}"


def tensors_of(root):
    """The weights and the optimizer's states, by PyTorch."""
    entries = {key: entry for key, entry in dist_metadata(root).items() if hasattr(entry, "size")}
    tensors = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries.items()}
    checkpoint.load(tensors, checkpoint_id=weights_dir(root), no_dist=True)
    return tensors


class Unpickler(pickle.Unpickler):
    """Reads Megatron's enums as (name, value), since the Megatron of these tests lacks the newer ones."""

    def find_class(self, module, name):
        if module.startswith("megatron."):
            return lambda value: (f"{module}.{name}", value)
        return super().find_class(module, name)


def load(file):
    module = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
    return torch.load(file, weights_only=False, pickle_module=module)


def load_item(folder, place):
    with open(folder / place.relative_path, "rb") as file:
        file.seek(place.offset)
        return load(io.BytesIO(file.read(place.length)))


def common_of(root):
    """The dict with the iteration, the scheduler and the parameter groups."""
    folder = weights_dir(root)
    if (folder / "common.pt").exists():
        return load(folder / "common.pt")
    places = pickle.loads((folder / ".metadata").read_bytes()).storage_data
    return next(load_item(folder, place)[0] for at, place in places.items() if "common_state" in at.fqn)


def edited(root, to, changes, without=None):
    """A copy with sound CRCs in which each function of `changes` has changed the tensor under its key."""
    folder, tensors = weights_dir(copy_of(root, to)), tensors_of(root)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for key, change in changes.items():
        tensor = change(tensors[key])
        entry = metadata.state_dict_metadata[key]
        entry.properties.dtype = tensor.dtype
        for chunk in entry.chunks:
            box = tuple(
                slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True)
            )
            place = metadata.storage_data[checkpoint.metadata.MetadataIndex(key, chunk.offsets)]
            torch.save(tensor[box].clone(), saved := io.BytesIO())
            with open(folder / place.relative_path, "ab") as file:
                place.offset = file.tell()
                place.length = file.write(saved.getvalue())
    for key in [key for key in metadata.state_dict_metadata if without and without in key]:
        del metadata.state_dict_metadata[key]
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return to


def set_at(index, value):
    def change(tensor):
        tensor[index] = value
        return tensor

    return change


def reshard(source, output, *options):
    return ["convert", "reshard", source, output, "--optimizer", *options]


@pytest.mark.parametrize(
    ("kind", "may_change"), [(FORMATS[0], ["DP"]), (FORMATS[1], ["TP", "PP", "EP", "ETP", "DP"])]
)
def test_inspect_names_the_format_with_or_without_an_origin(kind, may_change):
    expected = {"format": kind, "states": ["exp_avg", "exp_avg_sq", "param"], "may_change": may_change}
    assert zoo_json("inspect", RUN / kind)["optimizer"] == expected
    printed = zoo("inspect", RUN / kind, *ORIGIN).stdout
    assert kind in printed and f"{', '.join(may_change)} may change" in printed
    assert ("reshard --optimizer" in printed) == (kind == "dp_reshardable")
    assert zoo_json("inspect", FIXTURES / "megatron" / "qwen3-tp2-pp2" / "megatron")["optimizer"] is None


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("sizes", [[], ["--tp", 2, "--pp", 2]])
def test_reshard_writes_what_megatron_saved_as_fully_reshardable(kind, sizes, tmp_path):
    out, own = tmp_path / "out", RUN / "fully_reshardable"
    zoo(*reshard(RUN / kind, out, *ORIGIN, *sizes))
    assert_same(tensors_of(out), tensors_of(own))
    assert common_of(out) == common_of(own)
    assert weights_dir(out).name == "iter_0000005"
    for name in ["latest_train_state.pt", "iter_0000005/train_state.pt"]:
        assert (out / name).read_bytes() == (own / name).read_bytes()
    assert "save_rng: false" in (weights_dir(out) / "run_config.yaml").read_text()
    assert "master weights round to the weights" in zoo_json("verify", out)["checked"]


def test_the_sizes_are_found_where_the_checkpoint_states_none(tmp_path):
    bare = copy_of(RUN / "dp_reshardable", tmp_path / "bare")
    (weights_dir(bare) / "run_config.yaml").unlink()
    zoo(*reshard(bare, tmp_path / "out", *ORIGIN))
    assert_same(tensors_of(tmp_path / "out"), tensors_of(RUN / "fully_reshardable"))


def test_the_scheduler_and_the_args_of_megatron_lm_are_kept(tmp_path):
    source, out = MEGATRON_LM / "megatron", tmp_path / "out"
    account = zoo_json(*reshard(source, out, "--origin", MEGATRON_LM / "hf"))
    assert "left behind: rng_state" in account["notes"]
    ours, theirs = common_of(out), common_of(source)
    assert vars(ours["args"]) == vars(theirs["args"]) | {"no_save_rng": True}
    assert ours["args"].params_dtype is torch.bfloat16
    assert (ours["iteration"], ours["opt_param_scheduler"]) == (10, theirs["opt_param_scheduler"])
    assert [group["step"] for group in ours["optimizer"]["optimizer"]["param_groups"]] == [10, 10]


@pytest.mark.parametrize("kind", FORMATS)
def test_master_weights_are_exported_in_f32(kind, tmp_path):
    out = tmp_path / "out"
    zoo("convert", "dist-to-hf", RUN / kind, out, "--master-weights", *ORIGIN)
    exported, saved = read_hf(out), tensors_of(RUN / "fully_reshardable")
    assert {tensor.dtype for tensor in exported.values()} == {torch.float32}
    assert '"float32"' in (out / "config.json").read_text()
    assert_same({name: tensor.bfloat16() for name, tensor in exported.items()}, read_hf(RUN / "hf"))
    for name, master in {
        "lm_head.weight": saved["optimizer.state.param.output_layer.weight"][:60],
        "model.layers.1.mlp.up_proj.weight": saved[
            "optimizer.state.param.decoder.layers.mlp.linear_fc1.weight"
        ][1, 36:],
    }.items():
        assert torch.equal(exported[name], master)
        assert not torch.equal(master, master.bfloat16().float())
    zoo("verify", RUN / kind, out, *ORIGIN, "--weights-only")


@pytest.mark.parametrize(
    ("kind", "index", "saying"),
    [
        (FORMATS[0], (1, 23, 35), "linear_fc2.weight does not round to the weight, at [1, 23, 35]"),
        (FORMATS[0], (1, 0, 0), "round to no weight of their size"),
        (FORMATS[1], (1, 0, 0), "linear_fc2.weight does not round to the weight, at [1, 0, 0]"),
    ],
)
def test_a_weight_that_is_not_its_master_weight_is_damage(kind, index, saying, tmp_path):
    source = edited(RUN / kind, tmp_path / "in", {"decoder.layers.mlp.linear_fc2.weight": set_at(index, 3)})
    out = tmp_path / "out"
    assert saying in zoo("verify", source, *ORIGIN, status=1).stdout
    assert saying in zoo(*reshard(source, out, *ORIGIN), status=2).stderr
    assert saying in zoo("convert", "dist-to-hf", source, out, "--master-weights", *ORIGIN, status=2).stderr
    assert not out.exists()
    zoo("convert", "dist-to-hf", source, out, *ORIGIN)
    assert saying in zoo("verify", source, out, "--weights-only", status=1).stdout


def test_a_moment_that_is_nan_is_damage_and_a_gap_is_not(tmp_path):
    assert tensors_of(RUN / FORMATS[0])[BUCKET.format(1, "exp_avg")].isnan().any()
    zoo("verify", RUN / FORMATS[0], *ORIGIN)
    source = edited(RUN / FORMATS[0], tmp_path / "in", {BUCKET.format(1, "exp_avg"): set_at(0, torch.nan)})
    assert "exp_avg.output_layer.weight: NaN" in zoo("verify", source, *ORIGIN, status=1).stdout


def test_replicas_that_disagree_are_refused(tmp_path):
    final_norm = 768
    source = edited(RUN / FORMATS[0], tmp_path / "in", {BUCKET.format(1, "exp_avg"): set_at(final_norm, 1)})
    assert (
        "final_layernorm.weight differs" in zoo(*reshard(source, tmp_path / "out", *ORIGIN), status=2).stderr
    )
    assert not (tmp_path / "out").exists()


def test_equal_shares_are_told_apart_by_another_rank_of_the_stage(tmp_path):
    """As with a small vocabulary, of which the second rank holds only padding."""
    keys, padding = ["embedding.word_embeddings.weight", "output_layer.weight"], set_at(slice(32, 64), 0)
    weights = dict.fromkeys(keys, padding)
    both_ends = set_at([*range(768), *range(6336, 7104)], 0)
    source = edited(RUN / FORMATS[0], tmp_path / "in", weights | {BUCKET.format(1, "param"): both_ends})
    zoo(*reshard(source, tmp_path / "out", *ORIGIN))
    expected = tensors_of(RUN / FORMATS[1])
    for key in keys:
        padding(expected[key])
        padding(expected[f"optimizer.state.param.{key}"])
    assert_same(tensors_of(tmp_path / "out"), expected)


def with_equal_norms(to):
    k_norm, q_norm = slice(2240, 2248), slice(2304, 2312)  # Of the second layer.
    changes = {f"decoder.layers.self_attention.{name}_layernorm.weight": set_at(1, 1) for name in "qk"}
    for rank in (0, 1):
        changes[BUCKET.format(rank, "param")] = lambda flat: set_at(q_norm, 1)(set_at(k_norm, 1)(flat))
    return edited(RUN / FORMATS[0], to, changes)


def with_remainders(to):
    return edited(RUN / FORMATS[0], to, {BUCKET.format(rank, "param"): torch.Tensor.short for rank in (0, 1)})


def with_fp8_weights(to):
    path = weights_dir(copy_of(RUN / FORMATS[1], to)) / "run_config.yaml"
    path.write_text(path.read_text().replace("fp8_param_gather: false", "fp8_param_gather: true"))
    return to


@pytest.mark.parametrize(
    ("make", "saying"),
    [
        (with_equal_norms, "have equal weights, so nothing proves"),
        (with_remainders, "store_param_remainders"),
        (with_fp8_weights, "fp8_param_gather"),
        (lambda to: edited(RUN / FORMATS[0], to, {}, without="dp_group_idx_1"), "rank 1 of TP 2"),
    ],
)
def test_what_cannot_be_proved_is_refused(make, saying, tmp_path):
    source, out = make(tmp_path / "in"), tmp_path / "out"
    refused(*reshard(source, out, *ORIGIN), output=out, saying=saying)
    refused("convert", "dist-to-hf", source, out, "--master-weights", *ORIGIN, output=out, saying=saying)
    unproved = {entry["what"]: entry["why"] for entry in zoo_json("verify", source, *ORIGIN)["not_proved"]}
    assert saying in unproved["the master weights"]


def test_options_that_would_part_the_state_from_its_weights_are_refused(tmp_path):
    out = tmp_path / "out"
    for options, saying in [
        (["--dtype", "f32"], "cannot go with"),
        (["--format", "legacy"], "only torch_dist"),
        (["--layer-keys", "per-layer"], "keeps the checkpoint's keys"),
    ]:
        refused(*reshard(RUN / FORMATS[0], out, *ORIGIN, *options), output=out, saying=saying)
    refused(*reshard(RUN / "hf", out), output=out, saying="optimizer of a Megatron torch_dist checkpoint")
    plain = FIXTURES / "megatron" / "qwen3-tp2-pp2"
    refused(
        *reshard(plain / "megatron", out, "--origin", plain / "hf"), output=out, saying="no optimizer state"
    )


@pytest.fixture(scope="module")
def megatron(bridge_python):
    with judge_process(bridge_python, "optimizer_judge.py") as process:
        yield process


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config", "saved_at", "resumed_at"),
    [
        ("qwen3", {"tie_word_embeddings": False}, "--tp 2 --pp 2", "--tp 1 --pp 1"),
        ("qwen3", {"tie_word_embeddings": True}, "--pp 2 --dp 2 --bucket-size 5000", "--tp 2"),
        ("qwen3_moe", {}, "--tp 2 --pp 2 --ep 2", "--tp 1"),
        ("qwen3_moe", {}, "--tp 1", "--ep 2"),
        ("qwen3_moe", {}, "--tp 2 --etp 2", "--ep 2"),
        ("qwen3_moe", {}, "--ep 2 --etp 2", "--tp 2 --etp 2"),
        ("qwen3", {}, "--pp 2 --vpp 2", "--tp 2"),
        ("deepseek_v3", {"num_nextn_predict_layers": 1}, "--tp 2 --pp 2 --ep 2", "--ep 2"),
    ],
)
def test_megatron_resumes_at_other_sizes(megatron, family, config, saved_at, resumed_at, tmp_path):
    hf, out = tiny(family, **config), tmp_path / "out"
    bridge_judge(megatron, "train", hf, tmp_path / "run", *saved_at.split())
    source, own = (tmp_path / "run" / kind for kind in FORMATS)
    resume = ["resume", hf, tmp_path / "resumed"]
    bridge_judge(megatron, *resume, source, *resumed_at.split(), passes=False)

    zoo(*reshard(source, out, "--origin", hf, *resumed_at.split()))
    expected = tensors_of(own)
    zoo(*reshard(source, tmp_path / "as-saved", "--origin", hf))
    assert common_of(tmp_path / "as-saved") == common_of(own)
    assert_same(tensors_of(out), expected)

    bridge_judge(megatron, *resume, out, *resumed_at.split())
    resumed = tmp_path / "resumed" / "fully_reshardable"
    held = tensors_of(resumed)
    assert held.keys() == expected.keys()
    for key, tensor in held.items():
        rows = min(len(tensor), len(expected[key]))  # Each TP pads the vocabulary in its own way.
        assert torch.equal(tensor[:rows], expected[key][:rows]), key
    ours, theirs = common_of(resumed), common_of(own)
    assert (ours["iteration"], ours["opt_param_scheduler"]) == (3, theirs["opt_param_scheduler"])
    chain = [ours["optimizer"]] if "optimizer" in ours["optimizer"] else ours["optimizer"].values()
    assert {group["step"] for one in chain for group in one["optimizer"]["param_groups"]} == {3}


@pytest.mark.slow
def test_an_optimizer_that_is_not_distributed_is_read_and_needs_no_resharding(megatron, tmp_path):
    run, out = tmp_path / "run" / "not_distributed", tmp_path / "out"
    bridge_judge(megatron, "train", tiny("qwen3"), run.parent, "--tp", 2, "--not-distributed")
    assert zoo_json("inspect", run)["optimizer"]["format"] == "not_distributed"
    assert "master weights round to the weights" in zoo_json("verify", run)["checked"]
    refused(*reshard(run, out), output=out, saying="as it is")
    zoo("convert", "dist-to-hf", run, out, "--master-weights")
    master = tensors_of(run)["optimizer.state.fp32_param.decoder.layers.mlp.linear_fc2.weight"][1]
    assert not torch.equal(master, master.bfloat16().float())
    assert torch.equal(read_hf(out)["model.layers.1.mlp.down_proj.weight"], master)
