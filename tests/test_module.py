"""The Python module's calls on files: what they give is what the commands give."""

import os
import subprocess
import sys

import pytest
import torch

import zoo as module
from manual import blocks
from support import FIXTURES, ROOT, assert_same, copy_of, read_hf, tiny, write_hf, zoo, zoo_json

TRAINED = FIXTURES / "megatron" / "qwen3-tp2-pp2"
QUANT = FIXTURES / "quant"
EMBEDDING = "model.embed_tokens.weight"


def python(script, *args):
    done = subprocess.run([sys.executable, "-c", script, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


@pytest.fixture(scope="module")
def wide():
    """Its embedding is 6 MB, so it is read only when it is used."""
    return tiny("qwen3", vocab_size=65536)


def test_the_manual(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    os.symlink(TRAINED / "hf", "base")
    copy_of(TRAINED / "megatron", tmp_path / "trained")
    for block in blocks("docs/python.md", "python"):
        exec(block, {})
    assert "| choose another folder" in capsys.readouterr().out


def test_a_trainers_checkpoint_opens_under_hugging_faces_names():
    model = module.open(TRAINED / "megatron", origin=TRAINED / "hf")
    assert model.config["model_type"] == "qwen3"
    assert_same({name: model[name] for name in model.keys()}, read_hf(TRAINED / "hf"))
    assert "nothing" not in model
    with pytest.raises(KeyError):
        model["nothing"]


def test_quantized_weights_are_their_values(tmp_path):
    zoo("dequantize", QUANT / "fp8-block", tmp_path / "plain")
    model = module.open(QUANT / "fp8-block")
    assert_same(dict(model), read_hf(tmp_path / "plain"))
    assert model.quantization_config["quant_method"] == "fp8"


def test_pytorch_is_imported_only_for_a_tensor(tmp_path):
    script = f"""if True:
        import sys, zoo
        model = zoo.open(sys.argv[1])
        model.config, list(model.keys()), model.shape("{EMBEDDING}")
        zoo.convert(sys.argv[1], sys.argv[2], tp=2)
        assert zoo.verify(*sys.argv[1:], weights_only=True).passed and zoo.digest(sys.argv[2]).digest
        zoo.Layout(model, "slime", tp=2).rank(tp=1).pieces()
        assert "torch" not in sys.modules and "numpy" not in sys.modules"""
    python(script, TRAINED / "hf", tmp_path / "out")


@pytest.mark.parametrize(
    "index",
    [
        5,
        -1,
        slice(10, 20),
        slice(-7, None, 3),
        (slice(3, 9), slice(8, 16)),
        (7, 3),
        (slice(4, 6), ...),
        slice(9, 2),
    ],
    ids=str,
)
def test_a_slice_reads_only_its_bytes(wide, index):
    model, whole = module.open(wide), read_hf(wide)[EMBEDDING].clone()
    model[EMBEDDING][index]  # PyTorch imports some modules at first.
    before = bytes_read()
    part = model[EMBEDDING][index]
    assert bytes_read() - before < 20_000
    assert type(part) is torch.Tensor and torch.equal(part, whole[index])


def test_an_unread_tensor_serves_as_any_other(wide, tmp_path):
    from safetensors.torch import load_file, save_file

    model, whole = module.open(wide), read_hf(wide)[EMBEDDING]
    uses = [
        lambda it: it[[3, 1]],
        lambda it: it[..., 2],
        lambda it: it.T.contiguous(),
        lambda it: torch.cat([it, it]),
        lambda it: torch.empty_like(whole).copy_(it),
        lambda it: torch.from_numpy(it.float().numpy()),
        lambda it: it.view(torch.uint8),
        lambda it: torch.nn.Parameter(it) * 2,
        lambda it: (save_file({"a": it}, tmp_path / "a"), load_file(tmp_path / "a")["a"].clone())[1],
        lambda it: (torch.save(it, tmp_path / "b"), torch.load(tmp_path / "b"))[1],
        lambda it: (it.mul_(2), it[3])[1],
    ]
    for use in uses:
        assert torch.equal(use(model[EMBEDDING]), use(whole.clone()))
    with pytest.raises(IndexError):
        model[EMBEDDING][65536]


@pytest.mark.parametrize(
    "call, command",
    [
        (
            lambda out: module.convert(TRAINED / "hf", out, trainer="slime", tp=2, per_rank=True),
            ["convert", "hf-to-dist", TRAINED / "hf", "OUT", "--trainer=slime", "--tp=2", "--format=legacy"],
        ),
        (
            lambda out: module.convert(TRAINED / "megatron", out, origin=TRAINED / "hf", dtype=torch.float32),
            ["convert", "dist-to-hf", TRAINED / "megatron", "OUT", "--origin", TRAINED / "hf", "--dtype=f32"],
        ),
        (
            lambda out: module.quantize(QUANT / "hf", out, "int4", group_size=128, experts_only=True),
            ["quantize", QUANT / "hf", "OUT", "--int4", "--group-size=128", "--experts-only"],
        ),
        (
            lambda out: module.quantize(QUANT / "hf", out, "fp8"),
            ["quantize", QUANT / "hf", "OUT", "--fp8"],
        ),
        (
            lambda out: module.quantize(QUANT / "hf", out, "nvfp4"),
            ["quantize", QUANT / "hf", "OUT", "--nvfp4"],
        ),
        (
            lambda out: module.quantize(QUANT / "hf", out, like=QUANT / "fp8-channel"),
            ["quantize", QUANT / "hf", "OUT", "--like", QUANT / "fp8-channel"],
        ),
        (
            lambda out: module.merge(FIXTURES / "art/base", FIXTURES / "art/checkpoint", out),
            ["merge", "lora", FIXTURES / "art/base", FIXTURES / "art/checkpoint", "OUT"],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::zoo.ModelWarning")
def test_a_call_writes_what_its_command_does(tmp_path, call, command):
    account = call(tmp_path / "ours")
    expected = zoo_json(*[tmp_path / "theirs" if word == "OUT" else word for word in command])
    assert files(tmp_path / "ours") == files(tmp_path / "theirs")
    assert (account.committed, account.bytes) == (True, expected["bytes"])


def test_a_difference_is_a_result(tmp_path):
    tensors = read_hf(TRAINED / "hf")
    other = write_hf(copy_of(TRAINED / "hf", tmp_path / "other"), tensors | {EMBEDDING: -tensors[EMBEDDING]})
    assert module.verify(TRAINED / "hf", TRAINED / "megatron", origin=TRAINED / "hf").passed
    found = module.verify(TRAINED / "hf", other)
    assert not found.passed and not found

    (tmp_path / "golden").write_text(str(module.digest(TRAINED / "hf")))
    zoo("digest", TRAINED / "hf", "--check", tmp_path / "golden")
    assert module.check_digest(TRAINED / "hf", tmp_path / "golden").passed
    assert not module.check_digest(other, tmp_path / "golden").passed


def test_errors_have_hints_that_name_keywords(tmp_path):
    with pytest.raises(module.Error) as caught:
        module.open(TRAINED / "megatron")
    assert "origin" in caught.value.hint and "--origin" not in str(caught.value)
    with pytest.raises(TypeError, match="group_size"):
        module.quantize(QUANT / "hf", tmp_path / "out", "fp8", group_size=32)
    for wrong in [dict(tp=0), dict(tp=-1), dict(tp=5), dict(trainer="nobody"), dict(tp="2")]:
        with pytest.raises(module.Error):
            module.convert(TRAINED / "hf", tmp_path / "out", **wrong)
    assert not list(tmp_path.iterdir())


def test_a_warning_is_pythons(tmp_path):
    odd = copy_of(TRAINED / "hf", tmp_path / "odd", attention_flavour="lemon")
    with pytest.warns(module.ModelWarning, match="attention_flavour"):
        module.convert(odd, tmp_path / "out", tp=2)


def test_work_leaves_the_gil_free_and_ctrl_c_cancels_it(tmp_path):
    huge = tmp_path / "huge"  # 690 GB of holes, so the call would take very long.
    subprocess.run(
        [sys.executable, ROOT / "tools/make_model.py", "dense", huge, "--layers=1800", "--sparse"], check=True
    )
    script = """if True:
        import os, signal, sys, threading, time, zoo

        def read():
            return int(open("/proc/self/io").readline().split()[1])

        def interrupt():
            while read() < 200e6:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        try:
            zoo.digest(sys.argv[1])
        except KeyboardInterrupt:
            print("cancelled", read() < 50e9, zoo.digest(sys.argv[2]).digest is not None)"""
    assert python(script, huge, TRAINED / "hf") == "cancelled True True\n"


def test_the_module_is_the_command_too():
    done = subprocess.run(
        [sys.executable, "-m", "zoo", "inspect", TRAINED / "hf"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, zoo("inspect", TRAINED / "hf").stdout)
    assert (
        subprocess.run([sys.executable, "-m", "zoo", "inspect", "/nowhere"], capture_output=True).returncode
        == 2
    )
