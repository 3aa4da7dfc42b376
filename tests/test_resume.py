"""Runs that are killed, stopped, starved of disk or split into parts give the bytes of a plain run."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from runs import (
    LARGE,
    SMALL,
    alone,
    lora_for,
    paused,
    resumed,
    same_files,
    start,
    synthetic,
    with_faults,
    written_beside,
)
from support import zoo, zoo_json
from test_kills import SAMPLE, Inputs

MB = 1 << 20


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def small(store):
    return synthetic(store / "small", "dense", "--layers=4", "--shard-gb=0.0005", **SMALL)


@pytest.fixture(scope="module")
def large(store):
    """300 MB: more than two batches of the journal."""
    return synthetic(store / "large", "dense", "--layers=3", "--shard-gb=0.1", **LARGE)


@pytest.fixture(scope="module")
def large_dist(store, large):
    zoo("convert", "hf-to-dist", large, store / "large-dist", "--no-sync")
    return store / "large-dist"


@pytest.fixture(scope="module")
def earlier(store):
    return synthetic(store / "earlier", "dense", "--layers=1", "--seed=9", **SMALL)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "outputs").mkdir()
    yield tmp_path / "outputs" / "out"
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("like_nfs", [False, True])
def test_a_kill_at_each_step_of_the_commit(small, earlier, out, tmp_path, like_nfs):
    command = ["convert", "hf-to-dist", small, out, "--force", "--no-sync"]
    zoo("convert", "hf-to-dist", small, tmp_path / "clean", "--no-sync")
    lacking = ["renameat2:error=EINVAL", "flock:error=ENOSYS"] if like_nfs else []
    kills = set_aside = 0
    for call in ["rename", "rmdir", "unlink"] + ["renameat2"] * (not like_nfs):
        for number in range(1, 100):
            shutil.rmtree(out, ignore_errors=True)
            shutil.copytree(earlier, out)
            done = with_faults([*lacking, f"{call}:signal=KILL:when={number}"], *command)
            if done.returncode == 0:
                break
            kills += 1
            if not out.exists():
                set_aside += 1
                assert same_files(earlier, out.parent / ".out.zoo-work" / "earlier")
                assert "already exists" in zoo("convert", "hf-to-dist", small, out, status=2).stderr
            assert same_files(earlier, out) or same_files(tmp_path / "clean", out)
            assert with_faults(lacking or ["msync:error=EIO"], *command).returncode == 0
            assert same_files(tmp_path / "clean", out) and alone(out)
    assert kills >= 6 and set_aside == like_nfs


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_work_and_says_how_to_go_on(large, large_dist, out, sent):
    command = ["convert", "hf-to-dist", large, out, "--no-sync"]
    process = paused(*command, "--threads=2", when=lambda: written_beside(out) > 60 * MB)
    assert "another run is writing" in zoo(*command, status=2).stderr
    process.send_signal(sent)
    status, message = resumed(process)
    assert status == 2 and "interrupted" in message and "same command again" in message
    assert not out.exists()
    account = zoo_json(*command, "--threads=3")
    assert account["bytes_reused"] > 20 * MB and account["bytes_written"] > 20 * MB
    assert same_files(large_dist, out) and alone(out)


def test_synced_work_survives_a_kill(large, large_dist, out):
    command = ["convert", "hf-to-dist", large, out]
    journaled = lambda: any(path.stat().st_size for path in out.parent.glob(".*/*/journal-*/*"))  # noqa: E731
    process = paused(*command, when=journaled)
    process.kill()
    process.communicate()
    assert zoo_json(*command)["bytes_reused"] >= 128 * MB
    assert same_files(large_dist, out) and alone(out)


@pytest.mark.parametrize("change", ["nothing", "option", "adapter", "weights", "config"])
def test_changed_options_or_input_reuse_nothing(small, out, tmp_path, change):
    base = shutil.copytree(small, tmp_path / "base")
    command = ["merge", "lora", base, lora_for(base, tmp_path / "lora"), "--no-sync"]
    zoo(*command, out, "--part=0/2")
    if change == "option":
        command.append("--scale=0.5")
    elif change == "adapter":
        lora_for(base, tmp_path / "lora", alpha=9)
    elif change == "weights":
        shard = min(base.glob("*.safetensors"))
        before = shard.stat()
        shard.write_bytes(shard.read_bytes()[:-2] + b"\x80\x3f")
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "config":
        (base / "config.json").write_text((base / "config.json").read_text().replace("1e-06", "1e-05"))
    assert (zoo_json(*command, out)["bytes_reused"] > 0) == (change == "nothing")
    zoo(*command, tmp_path / "clean")
    assert same_files(tmp_path / "clean", out) and alone(out)


def test_a_full_disk(large, large_dist, earlier, out):
    mount = ["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", out.parent]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted")
    try:
        shutil.copytree(earlier, out)
        command, filler = ["convert", "hf-to-dist", large, out, "--force"], out.parent / "filler"
        filler.write_bytes(bytes(200 * MB))
        assert "not enough disk space" in zoo(*command, "--dry-run").stderr
        assert "not enough disk space" in zoo(*command, status=2).stderr
        filler.unlink()
        assert alone(out)
        process = paused(*command, "--threads=2", when=lambda: written_beside(out) > 20 * MB)
        filler.write_bytes(bytes(200 * MB))
        status, message = resumed(process)
        assert status == 2 and "disk is full" in message and same_files(earlier, out)
        filler.unlink()
        assert zoo_json(*command)["bytes_reused"] > 100 * MB
        assert same_files(large_dist, out) and alone(out)
    finally:
        subprocess.run(["umount", "--lazy", out.parent], check=True)


@pytest.fixture(scope="module")
def commands(store):
    """Some commands that write, up to their destinations."""
    inputs = Inputs(store / "inputs", "--layers=4", "--shard-gb=0.0005", **SMALL)
    return [inputs.command(name) for name in SAMPLE]


def test_writes_and_syncs_that_fail(commands, earlier, out, tmp_path):
    faults = ["pwrite64:error=ENOSPC:when=3+", "fdatasync:error=EIO", "ftruncate:error=EDQUOT:when=2"]
    for number, command in enumerate(commands[:3]):
        zoo(*command, tmp_path / f"clean-{number}", "--no-sync")
        for fault in faults:
            shutil.rmtree(out, ignore_errors=True)
            shutil.copytree(earlier, out)
            done = with_faults([fault], *command, out, "--force")
            assert done.returncode == 2 and "cannot write" in done.stderr and same_files(earlier, out)
            zoo(*command, out, "--force", "--no-sync")
            assert same_files(tmp_path / f"clean-{number}", out) and alone(out)


@pytest.mark.parametrize("harm", ["truncated", "changed"])
def test_a_source_that_is_harmed_during_the_run(large, large_dist, earlier, out, tmp_path, harm):
    source = shutil.copytree(large, tmp_path / "source")
    shutil.copytree(earlier, out)
    command = ["convert", "hf-to-dist", source, out, "--force", "--no-sync"]
    process = paused(*command, "--threads=2", when=lambda: written_beside(out) > 10 * MB)
    for shard in source.glob("*.safetensors"):
        with shard.open("r+b") as file:
            file.truncate(MB) if harm == "truncated" else os.pwrite(file.fileno(), bytes(MB), MB)
    status, message = resumed(process)
    assert status == 2 and harm in message and ".safetensors" in message and same_files(earlier, out)
    shutil.copytree(large, source, dirs_exist_ok=True)
    zoo(*command)
    assert same_files(large_dist, out) and alone(out)


def test_threads_budget_and_parts_change_no_byte(commands, out, tmp_path):
    for number, command in enumerate(commands):
        clean = tmp_path / f"clean-{number}"
        zoo(*command, clean, "--no-sync")
        for options in (["--threads=1", "--max-memory=2MiB"], ["--threads=13"]):
            zoo(*command, out, "--force", "--no-sync", *options)
            assert same_files(clean, out)
        shutil.rmtree(out)
        for index in (2, 0, 1):
            assert not out.exists()
            zoo(*command, out, "--no-sync", "--part=auto", env={"RANK": str(index), "WORLD_SIZE": "3"})
        assert same_files(clean, out) and alone(out)
        together = [start(*command, out, "--force", "--json", f"--part={index}/5") for index in range(5)]
        assert sum(json.loads(process.communicate()[0])["committed"] for process in together) == 1
        assert same_files(clean, out) and alone(out)


RESPELLED = {
    "order": (
        "quantize {src} {out} --int4 --group-size 32 --ignore o_proj down_proj",
        "quantize --ignore=down_proj,o_proj --group-size=32 --int4 {src}/ {out}",
    ),
    "defaults": (
        "quantize {src} {out} --int4",
        "quantize {src} {out} --int4 --method rtn --group-size 128 --device cpu --max-shard-size 5000000000",
    ),
    "pattern": (
        "quantize {src} {out} --fp8 --ignore layers.0",
        r"quantize {src} {out} --fp8 --ignore re:.*layers\.0\..*",
    ),
    "aliases": (
        "convert hf-to-dist {src} {out} --tp 2 --dtype f16",
        "convert hf-to-dist --save {out} --dtype float16 --hf-checkpoint {src} "
        "--tensor-model-parallel-size 2 --pp 1",
    ),
    "flags": (
        "convert hf-to-dist {src} {out} --tp 2 --pp 2 --format torch_dist",
        "convert reshard {src} {out} -- --pipeline-model-parallel-size 2 --tensor-model-parallel-size 2",
    ),
    "commands": (
        "merge lora {src} {lora} {out} --scale 0.5 --max-shard-size 1MB",
        "merge lora --chunk-size 1000000 --lora-scale=5e-1 {src} {lora}/../lora {out}",
    ),
}


@pytest.mark.parametrize("case", RESPELLED)
def test_parts_meet_however_their_options_are_spelled(small, out, tmp_path, case):
    paths = dict(src=small, lora=lora_for(small, tmp_path / "lora"))
    first, second = (line.format(out=out, **paths).split() for line in RESPELLED[case])
    assert not zoo_json(*first, "--part=0/2")["committed"]
    end = second.index("--") if "--" in second else len(second)
    account = zoo_json(*second[:end], "--part=1/2", *second[end:])
    assert account["committed"] and not any("discarded" in warning for warning in account["warnings"])
    zoo(*RESPELLED[case][0].format(out=tmp_path / "clean", **paths).split())
    assert same_files(tmp_path / "clean", out) and alone(out)


@pytest.mark.parametrize("other", ["--method=minmax", "--method=mse", "--dtype=f16", "--ignore=o_proj"])
def test_parts_that_would_write_other_bytes_do_not_meet(small, out, other):
    zoo("quantize", small, out, "--int4", "--no-sync", "--part=0/2")
    account = zoo_json("quantize", small, out, "--int4", "--no-sync", "--part=1/2", other)
    assert not account["committed"] and "discarded" in account["warnings"][0]
