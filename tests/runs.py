"""Synthetic models, and ways to catch a run in the middle."""

import contextlib
import filecmp
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import ROOT, ZOO

SMALL = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 16, "num_attention_heads": 8}
SMALL |= {"num_key_value_heads": 4, "vocab_size": 512}
# Its projections are long enough to share blocks with an output.
MEDIUM = dict(
    hidden_size=512, intermediate_size=2048, num_attention_heads=4, num_key_value_heads=4, vocab_size=1024
)
LARGE = dict(hidden_size=2048, intermediate_size=4096, vocab_size=2048)


def synthetic(folder, preset="dense", *options, **config):
    """A model from make_model.py, which needs no torch."""
    changes = [f"--set={key}={value}" for key, value in config.items()]
    command = [sys.executable, ROOT / "tools" / "make_model.py", preset, folder, *options, *changes]
    subprocess.run(command, check=True, capture_output=True)
    return folder


def lora_for(model, folder, alpha=8):
    config, rng = json.loads((model / "config.json").read_text()), np.random.default_rng(0)
    shapes = {"A": (4, config["hidden_size"]), "B": (config["intermediate_size"], 4)}
    factors = {
        f"base_model.model.model.layers.{layer}.mlp.up_proj.lora_{side}.weight": rng.normal(
            size=shape
        ).astype("f4")
        for layer in range(config["num_hidden_layers"])
        for side, shape in shapes.items()
    }
    folder.mkdir(exist_ok=True)
    if not (folder / "adapter_model.safetensors").exists():
        save_file(factors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": alpha, "target_modules": ["up_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def put(folder, *names, text=None):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text or name)


def files_of(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def same_files(a, b):
    names = files_of(a)
    filecmp.clear_cache()
    return bool(names) and names == files_of(b) and filecmp.cmpfiles(a, b, names, shallow=False)[0] == names


def alone(output):
    """Whether nothing lies beside an output."""
    return list(output.parent.iterdir()) == [output]


def start(*args):
    return subprocess.Popen([ZOO, *map(str, args)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def written_in(path):
    """The bytes of a file that are no holes. Its blocks would not tell, being allocated ahead."""
    total = end = 0
    with path.open("rb") as file, contextlib.suppress(OSError):  # Seeking fails after the last data.
        while True:
            start = os.lseek(file.fileno(), end, os.SEEK_DATA)
            end = os.lseek(file.fileno(), start, os.SEEK_HOLE)
            total += end - start
    return total


def written_beside(output):
    try:
        return sum(
            written_in(path) for path in output.parent.glob(".*.zoo-work/*/out/**/*") if path.is_file()
        )
    except FileNotFoundError:
        return 0


def paused(*args, when):
    """A run, stopped with SIGSTOP once `when()` holds. It runs in short bursts, so it cannot slip past."""
    process = start(*args)
    while True:
        time.sleep(0.002)
        os.kill(process.pid, signal.SIGSTOP)
        state = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert state.si_code == os.CLD_STOPPED, process.communicate()
        if when():
            return process
        os.kill(process.pid, signal.SIGCONT)


def resumed(process):
    """Let a paused run end, and return its status and messages."""
    process.send_signal(signal.SIGCONT)
    _, stderr = process.communicate(timeout=60)
    assert "panicked" not in stderr
    return process.returncode, stderr


@functools.cache
def can_trace():
    return shutil.which("strace") and subprocess.run(["strace", "true"], capture_output=True).returncode == 0


def with_faults(faults, *args, log="/dev/null"):
    """Run zoo with system calls failing or killing it, written as for `strace -e inject`."""
    if not can_trace():
        pytest.skip("strace is not installed, or may not trace")
    injected = [f"-einject={fault}" for fault in faults]
    traced = ",".join(fault.partition(":")[0] for fault in faults)
    command = ["strace", "-f", f"-o{log}", f"-etrace={traced}", *injected, ZOO, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@contextlib.contextmanager
def mounted(kind, size, folder):
    """A new file system of so many MiB."""
    image, place = folder / "image", folder / "mounted"
    place.mkdir()
    with image.open("wb") as file:
        file.truncate(size << 20)
    steps = [[f"mkfs.{kind}", "-q", image], ["mount", "-o", "loop", image, place]]
    if not all(
        shutil.which(step[0]) and subprocess.run(step, capture_output=True).returncode == 0 for step in steps
    ):
        pytest.skip(f"no {kind} can be made and mounted")
    try:
        yield place
    finally:
        subprocess.run(["umount", "--lazy", place], check=True)
        image.unlink()
