"""Checkpoints of real size, as sparse files, and a real Ray cluster."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time

import pytest

from runs import SMALL, alone, same_files, synthetic, written_beside
from support import ROOT, ZOO, zoo

MIB = 1 << 20
# A child's peak memory starts from its parent's, so a small process goes between.
MEASURE = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
sys.exit(status)
"""
RAY_STAND_IN = """
import contextlib, os, types

def init(**_):
    del os.environ["HF_HUB_CACHE"]  # HF_HUB_OFFLINE stays, so that a failure asks no server.
    return contextlib.nullcontext()

def remote(function):
    return types.SimpleNamespace(options=lambda **_: types.SimpleNamespace(remote=function))

get = put = lambda value: value
wait = lambda tasks: (tasks[:1], tasks[1:])
nodes = lambda: [{"Resources": {"CPU": 1}, "Alive": True}]
exceptions = types.SimpleNamespace(RayError=OSError)
"""


def peak_memory(*args, status=0):
    done = subprocess.run(
        [sys.executable, "-c", MEASURE, ZOO, *map(str, args)], capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return int(done.stdout), done.stderr


@pytest.fixture(autouse=True)
def nothing_large_is_kept(tmp_path):
    yield
    shutil.rmtree(tmp_path)


@pytest.mark.slow
def test_one_part_of_deepseek_v3_in_fp8(tmp_path):
    model = synthetic(tmp_path / "model", "deepseek_v3", "--sparse")
    command = ["convert", "hf-to-dist", model, tmp_path / "out", "--trainer=slime", "--no-sync"]
    assert peak_memory(*command, "--dry-run")[0] <= 1024 * MIB
    assert peak_memory(*command, "--part=200/512")[0] <= 1024 * MIB
    assert 2.6e9 < written_beside(tmp_path / "out") < 2.8e9


@pytest.mark.slow
def test_a_plan_of_deepseek_v4(published_configs, tmp_path):
    config = published_configs / "more" / "aic.deepseek-ai--DeepSeek-V4-Pro.json"
    model = synthetic(tmp_path / "model", config, "--sparse", "--zoo", ZOO, quantization_config="null")
    command = ["convert", "hf-to-dist", model, tmp_path / "out", "--trainer=megatron", "--dry-run"]
    assert peak_memory(*command)[0] <= 512 * MIB


def test_more_files_than_may_be_open(tmp_path):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    sizes = SMALL | {"num_experts": 64, "moe_intermediate_size": 32}
    model = synthetic(tmp_path / "model", "moe", "--layers=2", "--shard-gb=1e-9", **sizes)
    options = ["--no-sync", "--threads=64"]
    there = ["convert", "hf-to-dist", "--trainer=megatron", "--ep=64", "--pp=2", "--tp=2", *options]
    zoo(*there, model, tmp_path / "dist", preexec_fn=few_files)
    back = ["convert", "dist-to-hf", tmp_path / "dist", tmp_path / "back", "--max-shard-size=1", *options]
    zoo(*back, preexec_fn=few_files)
    zoo(*there, tmp_path / "back", tmp_path / "again", preexec_fn=few_files)
    assert len(list((tmp_path / "back").iterdir())) > 400
    assert same_files(tmp_path / "dist", tmp_path / "again")


@pytest.mark.parametrize("limit", ["limit is 100000000", "400000 tensors", "16 axes"])
def test_a_header_past_a_limit_takes_little_memory(tmp_path, limit):
    model = synthetic(tmp_path / "model", "dense", "--layers=1", **SMALL)
    entry = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},'
    header = b'{"a":{"dtype":"U8","shape":[' + b"1," * 45_000_000 if "axes" in limit else b"{"
    if "tensors" in limit:
        header += b"".join(entry % number for number in range(400_001))
    length = 1 << 31 if "limit is" in limit else len(header)
    with (model / "model.safetensors").open("wb") as file:
        file.write(length.to_bytes(8, "little") + header)
        file.truncate(8 + length)
    peak, message = peak_memory("convert", "hf-to-dist", model, tmp_path / "out", status=2)
    assert limit in message and peak <= 256 * MIB


def test_the_ray_driver_passes_the_hub_variables_on(tmp_path):
    """Ray's stand-in runs each task at once, in an environment that lacks the driver's HF_HUB_CACHE."""
    (tmp_path / "ray.py").write_text(RAY_STAND_IN)
    model = synthetic(tmp_path / "model", "dense", "--layers=1", **SMALL)
    shutil.copytree(model, tmp_path / "cache/models--lab--model/snapshots/c0ffee")
    env = {"PYTHONPATH": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    command = ["--zoo", ZOO, "--parts=2", "convert", "hf-to-dist", "lab/model@c0ffee", tmp_path / "out"]
    script = [sys.executable, ROOT / "tools" / "zoo_ray.py"]
    done = subprocess.run([*script, *command], env=os.environ | env, capture_output=True, text=True)
    if "without Hub support" in done.stderr:
        pytest.skip("zoo was built without the feature `hub`")
    assert done.returncode == 0, done.stderr
    zoo("convert", "hf-to-dist", model, tmp_path / "local")
    assert same_files(tmp_path / "local", tmp_path / "out")


@pytest.mark.slow
def test_two_ray_nodes_with_a_worker_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Despite its name: stay on loopback.
    cluster_utils = pytest.importorskip("ray.cluster_utils")
    import psutil

    model = synthetic(tmp_path / "model", "dense", "--layers=1", vocab_size=4096)
    command = ["convert", "hf-to-dist", str(model), "--tp=2"]
    zoo(*command, tmp_path / "clean", "--no-sync")
    out = tmp_path / "shared" / "out"
    node = {"num_cpus": 1, "object_store_memory": 80 * MIB, "node_ip_address": "127.0.0.1"}
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        script = [sys.executable, ROOT / "tools" / "zoo_ray.py", "--address", cluster.address, "--zoo", ZOO]
        driver = subprocess.Popen([*script, "--parts=4", "--json", *command, out], stdout=subprocess.PIPE)
        raylets, killed = set(), False
        while driver.poll() is None and not (killed and len(raylets) >= 2):
            for process in psutil.Process(os.getpid()).children(recursive=True):
                try:
                    if any(word.startswith("--part=") for word in process.cmdline()):
                        raylets.add(process.parent().ppid())
                        if not killed and written_beside(out) > 100 * MIB:
                            process.parent().kill()
                            killed = True
                except psutil.Error:
                    pass
            time.sleep(0.05)
        assert driver.wait() == 0 and json.load(driver.stdout)["committed"]
        assert killed and len(raylets) >= 2
        assert same_files(tmp_path / "clean", out) and alone(out)
        again = subprocess.run([*script, *command, out], capture_output=True, text=True)
        assert again.returncode == 2 and "already exists" in again.stderr
    finally:
        cluster.shutdown()
