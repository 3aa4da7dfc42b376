"""What the tests share: the binary, tiny models, the judges and checkpoint readers that are not zoo's."""

import contextlib
import functools
import hashlib
import importlib
import json
import multiprocessing
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
MAPPINGS = {path.stem: path for path in sorted((ROOT / "mappings").rglob("*.zoo"))}
JUDGE = ROOT / "tools" / "judge"
BRIDGE_JUDGE = ROOT / "tools" / "bridge-judge"
ZOO = os.environ.get("ZOO", str(ROOT / "target" / "debug" / "zoo"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

sys.path.append(str(JUDGE))
# The Python module, for the tests and for every process that they start.
MODULE = os.environ.get("ZOO_MODULE", str(ROOT / "python"))
sys.path.append(MODULE)
if MODULE not in os.environ.get("PYTHONPATH", "").split(os.pathsep):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), MODULE]))

import newer_transformers  # noqa: E402


def zoo(*args, status=0, env=None, **options):
    """Run the binary and insist on its exit status (any, if None)."""
    command = [ZOO, *map(str, args)]
    env = os.environ | (env or {})
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=600, **options)
    assert "panicked" not in done.stderr, done.stderr
    assert status in (None, done.returncode), f"{command}: exit {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def zoo_json(*args, **options):
    """The result of a command under --json."""
    return json.loads(zoo("--json", *args, **options).stdout)


def refused(*args, output, saying):
    """Insist on exit 2, a message with each text of `saying`, and nothing new at or beside `output`."""
    before = set(output.parent.iterdir())
    done = zoo(*args, status=2)
    for text in [saying] if isinstance(saying, str) else saying:
        assert text in done.stderr, done.stderr
    assert set(output.parent.iterdir()) == before
    return done


def _run_script(module, args, log):
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = [module, *args]
    sys.exit(importlib.import_module(module).main())


def run_judge_script(module, *args):
    """Run a script of the judge in a fork of a process that has done its slow imports once."""
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if str(JUDGE) not in paths:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(JUDGE), *paths]))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["megatron_judge", "make_tiny", "transformers.models.llama.modeling_llama"]
    )
    with tempfile.NamedTemporaryFile("r") as log:
        process = context.Process(target=_run_script, args=(module, list(map(str, args)), log.name))
        process.start()
        process.join()
        return subprocess.CompletedProcess(args, process.exitcode, log.read())


def judge(hf, dist, *options, passes=True):
    """Have Megatron-Core load `dist`, and insist that its logits are (or are not) those of `hf`."""
    done = run_judge_script("megatron_judge", hf, dist, *options)
    assert done.returncode == (0 if passes else 1), done.stdout
    assert ("PASS" if passes else "FAIL") in done.stdout, done.stdout
    return done.stdout


@contextlib.contextmanager
def judge_process(python, script, *args):
    """A script of tools/bridge-judge that waits for jobs: its imports take longer than most of those."""
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    with subprocess.Popen([python, BRIDGE_JUDGE / script, *args], text=True, **pipes) as process:
        yield process
        process.communicate()


def bridge_judge(process, *job, passes=True):
    """Give a job to a `judge_process`, insist on its verdict, and return what it printed."""
    print(shlex.join(map(str, job)), file=process.stdin, flush=True)
    printed = ""
    for line in process.stdout:
        printed += line
        if line.startswith(("PASS: ", "FAIL: ")):
            assert line.startswith("PASS") == passes, printed
            return printed
    raise AssertionError(f"the judge ended with no verdict:\n{printed}")


@functools.cache
def recipe_source(family):
    """The code that a family's tiny models come from."""
    shared = [JUDGE / name for name in ("make_tiny.py", "families/recipe.py", "families/sizes.py")]
    modules = [path.read_text() for path in sorted((JUDGE / "families").glob("*.py"))]
    return [path.read_text() for path in shared] + [text for text in modules if f'"{family}"' in text]


def tiny(family, *options, **config):
    """A model from make_tiny.py, made once and shared: use `copy_of` before changing it."""
    args = [*(f"{key}={json.dumps(value)}" for key, value in config.items()), *map(str, options)]
    recipe = repr((args, recipe_source(family)))
    cache = Path(tempfile.gettempdir()) / f"zoo-tiny-models-{os.getuid()}"
    folder = cache / f"{family}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    if not folder.exists():
        cache.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            if family in newer_transformers.MODEL_TYPES:
                newer_transformers.call("make_tiny.main", [family, f"{scratch}/hf", *args])
            else:
                done = run_judge_script("make_tiny", family, f"{scratch}/hf", *args)
                assert done.returncode == 0, done.stdout
            try:
                os.rename(f"{scratch}/hf", folder)
            except OSError:  # Another worker was first.
                assert folder.exists()
    return folder


def usual_tp(family):
    """2, unless Megatron runs the family only whole."""
    return 1 if family == "deepseek_v4" else 2


def download(model):
    """A model's folder in the Hugging Face cache. The test is skipped if it cannot be had."""
    import pytest
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.safetensors", "*.txt"]
    try:
        return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")


def copy_of(folder, to, **config):
    """A copy of a checkpoint, with these top-level values of config.json changed."""
    shutil.copytree(folder, to)
    if config:
        path = to / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return to


def copy_of_mappings(to):
    """The built-in files in one folder, where a user's `include` finds them."""
    to.mkdir()
    for path in MAPPINGS.values():
        shutil.copy(path, to)
    return to


def read_hf(folder):
    """Every tensor of a Hugging Face folder, by the safetensors library."""
    from safetensors.torch import load_file

    return {name: t for path in sorted(folder.glob("*.safetensors")) for name, t in load_file(path).items()}


def write_hf(folder, tensors):
    """Replace the weights of a Hugging Face folder."""
    from safetensors.torch import save_file

    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def weights_dir(root):
    """The folder that a Megatron checkpoint's tracker selects."""
    tag = (root / "latest_checkpointed_iteration.txt").read_text().strip()
    return root / (tag if tag == "release" else f"iter_{int(tag):07d}")


def dist_metadata(root):
    """The entries of a torch_dist checkpoint, by PyTorch."""
    from torch.distributed.checkpoint import FileSystemReader

    return FileSystemReader(weights_dir(root)).read_metadata().state_dict_metadata


def read_dist(root):
    """The weights of a torch_dist checkpoint and the names of its _extra_state objects, by PyTorch."""
    import torch
    from torch.distributed import checkpoint

    entries = {key: entry for key, entry in dist_metadata(root).items() if "optimizer." not in key}
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if hasattr(entry, "size")
    }
    checkpoint.load(tensors, checkpoint_id=weights_dir(root), no_dist=True)
    return tensors, {key for key in entries if "_extra_state" in key}


def assert_same(actual, expected):
    """The same names, dtypes, shapes and bits."""
    import torch

    assert sorted(actual) == sorted(expected), sorted(set(actual) ^ set(expected))
    for name, want in expected.items():
        have = actual[name]
        assert (have.dtype, have.shape) == (want.dtype, want.shape), name
        bits = [tensor.contiguous().flatten().view(torch.uint8) for tensor in (have, want)]
        assert torch.equal(*bits), name
