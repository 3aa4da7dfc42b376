"""No output path costs the user a file, and no command reports what it did not write."""

import shutil

import pytest

from runs import SMALL, alone, files_of, put, same_files, synthetic, with_faults
from support import FIXTURES, copy_of, read_hf, refused, write_hf, zoo, zoo_json

RUN = FIXTURES / "megatron" / "qwen3-tp2-pp2"
USERS = [".git/HEAD", ".git/objects/ab/cd", "checkpoint-500/optimizer.pt", "notes.txt", "2024_Eval/a.json"]
COMMANDS = [["quantize", "--fp8"], ["convert", "hf-to-dist"], ["convert", "hf-to-paddle"]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = synthetic(tmp_path_factory.mktemp("lose") / "hf", "dense", "--layers=2", **SMALL)
    put(folder, "README.md", "figures/loss.png")
    return folder


@pytest.fixture
def out(tmp_path):
    (tmp_path / "outputs").mkdir()
    return tmp_path / "outputs" / "out"


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files_of(folder)}


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_force_replaces_the_model_and_keeps_the_rest(model, out, tmp_path, command):
    zoo(*command, model, tmp_path / "clean", "--no-sync")
    copy_of(RUN / "hf", out)
    put(out, "chat_template.jinja", "2_Dense/model.safetensors")
    put(out, "modules.json", text='[{"path": ""}, {"path": "2_Dense"}]')
    going = files_of(out)
    put(out, *USERS, "figures/mine.png")
    (out / "dangling").symlink_to("nowhere")
    out.chmod(0o750)
    before = contents(out)

    planned = zoo(*command, model, out, "--force", "--dry-run").stdout.splitlines()
    [goes], [stays] = ([line for line in planned if verb in line] for verb in ("replaces:", "keeps:"))
    assert all(name.split("/")[0] in goes for name in going)
    assert all(name.split("/")[0] in stays for name in USERS)
    assert contents(out) == before

    kept = {name: data for name, data in before.items() if name not in going}
    for _ in range(2):
        assert "--force replaces:" in zoo(*command, model, out, "--force", "--no-sync").stdout
        assert contents(out) == contents(tmp_path / "clean") | kept
    assert alone(out) and (out / "dangling").is_symlink() and out.stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize(
    "files",
    [
        ["latest_checkpointed_iteration.txt", "release/common.pt", "iter_0000100/common.pt"],
        ["model.safetensors", "config.json", "optimizer.pt"],
        ["latest_checkpointed_iteration.txt", "global_step_1/actor/model_world_size_2_rank_0.pt"],
        ["latest_checkpointed_iteration.txt", "step_1/model.pt"],
        ["adapter_config.json", "adapter_model.safetensors"],
        [".metadata", "__0_0.distcp"],
        [".metadata", "thesis.tex"],
        ["0.metadata", "0_0.distcp"],
        ["model.safetensors", "config.json", "ema.safetensors"],
        ["model.safetensors", "README.md/mine.txt"],
    ],
    ids=" ".join,
)
def test_force_refuses_a_run_and_what_is_no_model(model, out, files):
    put(out, *files)
    for options in [[], ["--dry-run"]]:
        refused("quantize", "--fp8", model, out, "--force", *options, output=out, saying=str(out))
    assert files_of(out) == sorted(files)


def test_an_empty_folder_needs_no_force(model, out):
    out.mkdir()
    assert zoo_json("convert", "hf-to-dist", model, out, "--no-sync")["committed"]
    assert (out / "release").is_dir() and alone(out)


@pytest.mark.parametrize("address", ["s3://bucket/x", "gs:/bucket/x", "me@host:models/x", "~/x"])
def test_an_output_is_never_a_url(model, tmp_path, address):
    for command in [
        ["quantize", "--fp8", model, address],
        ["convert", "hf-to-dist", "--hf-checkpoint", model, "--save", address, "--dry-run"],
        ["forward", model, "--tokens=1", "-o", address],
        ["verify", model, "--report", f"{address}.html"],
    ]:
        assert address in zoo(*command, cwd=tmp_path, status=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["getdents64:error=EIO", "linkat:error=EPERM", "linkat:signal=KILL"])
def test_whichever_step_fails_the_status_is_true_and_nothing_is_lost(model, out, tmp_path, fault):
    command = ["convert", "hf-to-dist", model, out, "--force", "--no-sync", "--threads=1"]
    zoo("convert", "hf-to-dist", model, tmp_path / "clean", "--no-sync")
    earlier = copy_of(RUN / "hf", tmp_path / "earlier")
    put(earlier, *USERS)
    new = contents(tmp_path / "clean") | {name: name.encode() for name in USERS}
    failures = 0
    # A listing takes two calls or more, so every listing fails once.
    for number in range(1, 130, 2) if fault.startswith("getdents") else [1, 4]:
        shutil.rmtree(out.parent)
        copy_of(earlier, out)
        done = with_faults([f"{fault}:when={number}"], *command)
        failures += done.returncode != 0
        assert contents(out) in ([new] if done.returncode == 0 else [new, contents(earlier)]), number
    assert failures > 1
    # What a cut commit had linked does not come back.
    (out / ".git/HEAD").unlink()
    zoo(*command)
    assert contents(out) == {name: data for name, data in new.items() if name != ".git/HEAD"} and alone(out)


def test_parts_whose_writes_were_not_merged_do_not_commit(model, out, tmp_path):
    command = ["quantize", "--fp8", model, out, "--no-sync"]
    zoo(*command, "--part=0/2")
    # The next writer starts from its own copy of the file, as on a mounted object store.
    [shard] = out.parent.glob(".*/*/out/model.safetensors")
    shard.write_bytes(bytes(shard.stat().st_size))
    assert "does not hold what the parts wrote" in zoo(*command, "--part=1/2", status=2).stderr
    assert not list(out.parent.iterdir())
    zoo(*command)
    zoo("quantize", "--fp8", model, tmp_path / "clean", "--no-sync")
    assert same_files(out, tmp_path / "clean")


def test_logits_and_reports_shadow_no_checkpoint(model, tmp_path):
    hf, dist = copy_of(model, tmp_path / "hf"), copy_of(RUN / "megatron", tmp_path / "dist")
    (tmp_path / "page.html").symlink_to(hf / "config.json")
    before = contents(tmp_path)
    taken = [hf / name for name in ["model.safetensors", "config.json", "0_0.safetensors", "tokenizer.json"]]
    for path in [*taken, dist / "logits.safetensors", *dist.glob("*/common.pt"), tmp_path / "page.html"]:
        zoo("forward", model, "--tokens=1", "--force", "-o", path, status=2)
        zoo("verify", model, "--report", path, status=2)
    assert contents(tmp_path) == before
    for path in [hf / "logits.safetensors", tmp_path / "new/model.safetensors"] * 2:
        zoo("forward", model, "--tokens=1", "-o", path)


def test_parts_of_different_models_do_not_join(tmp_path):
    other = copy_of(RUN / "hf", tmp_path / "other")
    tensors = read_hf(other)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] += 1
    sources = {"hf": [RUN / "hf"], "dist": [RUN / "megatron", "--origin", RUN / "hf"]}
    sources["other"] = [write_hf(other, tensors)]
    for name, source in sources.items():
        (tmp_path / f"{name}.part").write_text(zoo("digest", *source, f"--part={int(name != 'hf')}/2").stdout)
    joined = zoo("digest", "--join", tmp_path / "hf.part", tmp_path / "dist.part")
    assert joined.stdout == zoo("digest", RUN / "hf").stdout
    mixed = zoo("digest", "--join", tmp_path / "hf.part", tmp_path / "other.part", status=2)
    assert "different models" in mixed.stderr


def test_parts_of_two_large_models_do_not_join(tmp_path):
    sizes = SMALL | {"vocab_size": 140_000}
    models = [
        synthetic(tmp_path / str(seed), "dense", "--layers=1", f"--seed={seed}", **sizes) for seed in (0, 1)
    ]
    for name, (source, index) in {"a": (0, 0), "b": (0, 1), "c": (1, 1)}.items():
        (tmp_path / name).write_text(zoo("digest", models[source], f"--part={index}/2").stdout)
    zoo("digest", "--join", tmp_path / "a", tmp_path / "b")
    zoo("digest", "--join", tmp_path / "a", tmp_path / "c", status=2)
