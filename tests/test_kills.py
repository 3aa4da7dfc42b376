"""A command that is killed at any moment leaves the earlier output or the new one, and then completes."""

import random
import shutil
import signal
import time

import pytest

from runs import (
    LARGE,
    MEDIUM,
    SMALL,
    alone,
    files_of,
    lora_for,
    mounted,
    same_files,
    start,
    synthetic,
    with_faults,
)
from support import ZOO, copy_of, tiny, zoo

DELTA = ["--format=slime", "--version=1"]
# Each command that writes, up to its destination. A capital word is one of the `Inputs`.
COMMANDS = {
    "import": "convert hf-to-dist --tp=2 MODEL",
    "export": "convert dist-to-hf --max-shard-size=1MB DIST",
    "export by map": "convert dist-to-hf --threads=16 --no-sync DIST",
    "reshard": "convert reshard --format=legacy --tp=2 DIST",
    "cut": "convert hf-to-hf --layers=0,1 MODEL",
    "INT4 by map": "quantize --int4 --threads=16 --no-sync MODEL",
    "to Paddle": "convert hf-to-paddle MODEL",
    "from Paddle": "convert paddle-to-hf PADDLE",
    "to ComfyUI": "convert hf-to-comfyui DIFFUSION",
    "from ComfyUI": "convert comfyui-to-hf SINGLE",
    "INT4": "quantize --int4 MODEL",
    "FP8": "quantize --fp8 --strategy=tensor MODEL",
    "dequantize": "dequantize QUANTIZED",
    "LoRA": "merge lora MODEL LORA",
    "MTP": "merge mtp PLAIN DONOR",
    "models": "merge models MODEL TUNED",
    "delta make": f"delta make {' '.join(DELTA)} MODEL TUNED",
    "delta apply": "delta apply MODEL DELTAS",
}
SAMPLE = ["import", "INT4", "LoRA", "export", "FP8"]
# Their tensors can share blocks with the source.
SHARING = ["import", "cut", "LoRA", "INT4", "to ComfyUI"]
DIFFUSION = '{"_class_name": "QwenImage21Transformer2DModel", "num_layers": 2, "num_attention_heads": 4}'


class Inputs:
    """What the commands read, each made when it is first needed."""

    def __init__(self, folder, *options, **sizes):
        self.folder = folder
        folder.mkdir()
        synthetic(folder / "MODEL", "dense", *options, **sizes)

    def __getitem__(self, name):
        path = self.folder / (f"{name}.safetensors" if name == "SINGLE" else name)
        if not path.exists():
            self.make(name, path)
        return path

    def make(self, name, path):
        if name == "LORA":
            lora_for(self["MODEL"], path)
        elif name in ("PLAIN", "DONOR"):
            copy_of(tiny("glm4_moe", num_nextn_predict_layers=int(name == "DONOR")), path)
        elif name == "DIFFUSION":
            (self.folder / "diffusion.json").write_text(DIFFUSION)
            synthetic(path, self.folder / "diffusion.json", f"--zoo={ZOO}")
        else:
            made_by = dict(DIST="import", PADDLE="to Paddle", SINGLE="to ComfyUI", QUANTIZED="FP8")
            zoo(*self.command((made_by | dict(TUNED="LoRA", DELTAS="delta make"))[name]), path, "--no-sync")

    def command(self, name):
        return [self[word] if word.isupper() and word.isalpha() else word for word in COMMANDS[name].split()]


def is_same(expected, found):
    if expected.is_file():
        return found.is_file() and found.read_bytes() == expected.read_bytes()
    return same_files(expected, found)


def kill_at_random(name, inputs, earlier, scratch, kills):
    ending, rng = ".safetensors" * (name == "to ComfyUI"), random.Random(7)
    command, clean, out = (
        inputs.command(name),
        scratch / f"clean{ending}",
        scratch / "outputs" / f"out{ending}",
    )
    began = time.monotonic()
    zoo(*command, clean)
    duration, landed = time.monotonic() - began, 0
    # A delta is a new version within its destination, and replaces no model.
    within = "weight_v000001" * (name == "delta make")
    while landed < kills:
        shutil.rmtree(out.parent, ignore_errors=True)
        out.parent.mkdir()
        replacing = rng.random() < 0.5 and not within and not ending
        if replacing:
            shutil.copytree(earlier, out)
        # Sometimes the resumed run is killed too.
        for _ in range(rng.choice([1, 2, 3])):
            process = start(*command, out, "--force")
            time.sleep(rng.uniform(0, duration))
            process.kill()
            process.communicate()
            assert process.returncode in (0, -signal.SIGKILL)
            landed += process.returncode != 0
            duration *= 1 if process.returncode else 0.9
            untouched = same_files(earlier, out) if replacing else not (out / within).exists()
            assert untouched or is_same(clean / within, out / within)
        zoo(*command, out, "--force")
        assert is_same(clean, out), files_of(out.parent)
        assert alone(out), files_of(out.parent)
    shutil.rmtree(scratch)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("kills"))
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def earlier(store):
    return synthetic(store / "earlier", "dense", "--layers=1", "--seed=9", **SMALL)


@pytest.fixture(scope="module")
def small(store):
    return Inputs(store / "small", "--layers=4", "--shard-gb=0.0005", **SMALL)


@pytest.fixture(scope="module")
def medium(store):
    return Inputs(store / "medium", "--layers=3", **MEDIUM)


@pytest.fixture(scope="module")
def large(store):
    """300 MB: more than two batches of the journal."""
    return Inputs(store / "large", "--layers=3", "--shard-gb=0.1", **LARGE)


@pytest.mark.parametrize("name", SAMPLE)
def test_a_few_kills(name, small, earlier, tmp_path):
    kill_at_random(name, small, earlier, tmp_path, kills=2)


def test_a_kill_leaves_no_scratch_file(small, tmp_path):
    """One that was made with a name would be left if the kill came before its `unlink`."""
    command = [*small.command("delta make"), tmp_path / "out"]
    assert with_faults(["unlink:signal=KILL:when=1"], *command).returncode != 0
    zoo(*command, "--force")
    assert alone(tmp_path / "out")


# These three make over 2,000 kills.
@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_kills_of_every_command(name, medium, earlier, tmp_path):
    kill_at_random(name, medium, earlier, tmp_path, kills=90)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SAMPLE, "export by map", "INT4 by map"])
def test_kills_between_the_journals_batches(name, large, earlier, tmp_path):
    kill_at_random(name, large, earlier, tmp_path, kills=20)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHARING)
def test_kills_while_blocks_are_shared(name, earlier, tmp_path):
    with mounted("xfs", 1024, tmp_path) as place:
        (place / "scratch").mkdir()
        kill_at_random(
            name, Inputs(place / "inputs", "--layers=3", **MEDIUM), earlier, place / "scratch", kills=70
        )
