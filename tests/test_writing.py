"""Writing without `write`: blocks shared with the source, and a map for many threads."""

import os
import shutil
import subprocess

import pytest

from runs import MEDIUM, lora_for, mounted, same_files, synthetic, with_faults
from support import assert_same, judge, read_dist, read_hf, tiny, zoo

# Its experts are large enough to be shared, and the norms of its heads put each layer at another phase.
MOE = dict(hidden_size=512, moe_intermediate_size=512, num_experts=16, num_attention_heads=4, vocab_size=1024)


@pytest.fixture(scope="module", params=["xfs", pytest.param("btrfs", marks=pytest.mark.slow)])
def disk(request, tmp_path_factory):
    with mounted(request.param, 1024, tmp_path_factory.mktemp(request.param)) as place:
        yield place


@pytest.fixture
def here(disk):
    (disk / "work").mkdir()
    yield disk / "work"
    shutil.rmtree(disk / "work")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return synthetic(tmp_path_factory.mktemp("dense") / "model", "dense", "--layers=8", **MEDIUM)


def used(place):
    subprocess.run(["sync", "--file-system", place], check=True)
    status = os.statvfs(place)
    return (status.f_blocks - status.f_bfree) * status.f_frsize


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def new_room(command, source, here, elsewhere):
    """The share of its size that an output takes beside its source. Its bytes must be those of a copy."""
    shutil.copytree(source, here / "source")
    before = used(here)
    zoo(*command(here / "source"), here / "out")
    share = (used(here) - before) / size_of(here / "out")
    zoo(*command(source), elsewhere, "--no-sync")
    assert same_files(here / "out", elsewhere)
    return share


def overwrite(folder):
    for path in folder.glob("*.safetensors"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    used(folder)


def test_experts_keep_their_blocks_on_the_way_to_megatron(here, tmp_path):
    model = synthetic(tmp_path / "model", "moe", "--layers=4", "--shard-gb=0.04", **MOE)
    command = ["convert", "hf-to-dist", "--trainer=megatron"]
    assert new_room(lambda source: [*command, source], model, here, tmp_path / "copy") < 0.15
    overwrite(here / "source")
    assert same_files(here / "out", tmp_path / "copy")


@pytest.mark.parametrize("job", ["adapter", "cut"])
def test_what_a_change_leaves_alone_keeps_its_blocks(job, dense, here, tmp_path):
    lora = lora_for(dense, tmp_path / "lora")
    commands = dict(
        adapter=lambda source: ["merge", "lora", source, lora],
        cut=lambda source: ["convert", "hf-to-hf", "--layers=0,1,2,3", source],
    )
    # The adapter changes a quarter of the model.
    assert new_room(commands[job], dense, here, tmp_path / "copy") < dict(adapter=0.3, cut=0.05)[job]
    expected = {name: tensor.clone() for name, tensor in read_hf(tmp_path / "copy").items()}
    overwrite(here / "source")
    assert_same(read_hf(here / "out"), expected)


def test_a_graft_keeps_the_blocks_of_the_model(here, tmp_path):
    sizes = dict(hidden_size=512, moe_intermediate_size=1024, intermediate_size=2048)
    plain, donor = (tiny("glm4_moe", num_nextn_predict_layers=count, **sizes) for count in (0, 1))
    share = new_room(lambda source: ["merge", "mtp", source, donor], plain, here, tmp_path / "copy")
    # The donor is on another file system, so its layer is copied.
    assert share < 1 - 0.85 * size_of(plain) / size_of(here / "out")


def test_parts_and_failing_clones_change_no_byte(dense, here, tmp_path):
    source, command = shutil.copytree(dense, here / "source"), ["convert", "hf-to-dist", "--tp=2"]
    zoo(*command, dense, tmp_path / "copy", "--no-sync")
    for part in range(3):
        zoo(*command, source, here / "parts", f"--part={part}/3")
    assert same_files(here / "parts", tmp_path / "copy")
    assert (
        with_faults(["copy_file_range:error=ENOSPC:when=2+2"], *command, source, here / "out").returncode == 0
    )
    assert same_files(here / "out", tmp_path / "copy")


@pytest.mark.parametrize("disk", ["xfs"], indirect=True)  # Btrfs reports room that a filler has taken.
def test_shared_blocks_need_no_room(dense, here):
    source = shutil.copytree(dense, here / "source")
    os.sync()
    status = os.statvfs(here)
    with (here / "filler").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, status.f_bavail * status.f_frsize - size_of(dense) * 3 // 4)
    assert (
        "not enough disk space"
        in zoo("convert", "hf-to-hf", source, here / "out", "--dtype=f16", status=2).stderr
    )
    zoo("convert", "hf-to-hf", source, here / "out")
    assert_same(read_hf(here / "out"), read_hf(dense))


@pytest.mark.slow
@pytest.mark.parametrize("disk", ["xfs"], indirect=True)
def test_megatron_loads_shared_blocks(here):
    model = tiny("qwen3_moe", hidden_size=384, moe_intermediate_size=384, num_hidden_layers=2)
    command = ["convert", "hf-to-dist", "--trainer=megatron"]
    assert new_room(lambda source: [*command, source], model, here, here / "again") < 0.3
    overwrite(here / "source")
    judge(model, here / "out", "--ep=2")


def test_padding_leaves_the_tensors_as_they_are(dense, tmp_path):
    zoo("convert", "hf-to-dist", dense, tmp_path / "dist", "--no-sync")
    zoo("convert", "hf-to-dist", dense, tmp_path / "computed", "--no-sync", "--dtype=f32")
    widened = {key: tensor.float() for key, tensor in read_dist(tmp_path / "dist")[0].items()}
    assert_same(widened, read_dist(tmp_path / "computed")[0])


CROWDED = ["convert", "hf-to-hf", "--threads=16", "--no-sync", "--dtype=f32"]


PROBE = "MADV_POPULATE_WRITE"


@pytest.mark.parametrize("fault", ["delay_enter=1", "error=EFAULT:when=9+3", "error=EINVAL:when=9+"])
def test_a_file_written_through_a_map_has_the_same_bytes(fault, dense, tmp_path):
    """Slow reads keep many threads in one file. A probe that fails leaves its window to `write`."""
    with mounted("ext4", 512, tmp_path) as place:
        zoo(*CROWDED[:2], *CROWDED[3:], "--threads=1", dense, tmp_path / "plain")
        faults = ["pread64:delay_exit=3000", f"madvise:{fault}"]
        assert with_faults(faults, *CROWDED, dense, place / "out", log=tmp_path / "calls").returncode == 0
        assert PROBE in (tmp_path / "calls").read_text()
        assert same_files(tmp_path / "plain", place / "out")


@pytest.mark.parametrize("command", ["quantize --int4", "quantize --fp8", "convert hf-to-paddle"])
def test_codes_and_transposes_are_made_in_a_map(command, dense, tmp_path):
    with mounted("ext4", 512, tmp_path) as place:
        command = [*command.split(), "--no-sync", dense]
        zoo(*command, tmp_path / "plain", "--threads=1")
        for part in range(2):
            zoo(*command, place / "out", "--threads=16", f"--part={part}/2")
        assert same_files(tmp_path / "plain", place / "out")


def test_a_disk_that_fills_under_a_map_is_an_error(dense, tmp_path):
    """Blocks are not allocated ahead here, and the check for room is told nothing."""
    with mounted("ext4", 64, tmp_path) as place:
        (place / "outputs").mkdir()
        faults = ["pread64:delay_exit=3000", "fallocate:error=EOPNOTSUPP", "statfs:error=ENOSYS"]
        done = with_faults(
            [*faults, "madvise:delay_enter=1"], *CROWDED, dense, place / "outputs/out", log=tmp_path / "calls"
        )
        assert done.returncode == 2 and "disk is full" in done.stderr
        assert PROBE in (tmp_path / "calls").read_text()
        assert not (place / "outputs/out").exists()
