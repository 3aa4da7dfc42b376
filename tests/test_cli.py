"""The command line as a user meets it: common mistakes, the hints that it gives, and a terminal."""

import os
import pty
import shlex
import subprocess

import pytest

from support import FIXTURES, ROOT, ZOO, copy_of, read_hf, tiny, weights_dir, write_hf, zoo, zoo_json

SAVED = FIXTURES / "megatron" / "qwen3-tp2-pp2"
HF, MEGATRON = SAVED / "hf", SAVED / "megatron"


def follow_next(*command):
    """Run a command, and then the `zoo verify` that it suggests."""
    program, *words = shlex.split(zoo(*command).stdout.splitlines()[-1].removeprefix("Next: "))
    assert (program, words[0]) == ("zoo", "verify")
    assert "PASS" in zoo(*words).stdout
    return words


def test_the_suggested_check_knows_the_users_mapping(tmp_path):
    mapping = tmp_path / "my mappings" / "okapi.zoo"
    mapping.parent.mkdir()
    mapping.write_text((ROOT / "mappings" / "qwen3.zoo").read_text().replace("family qwen3", "family okapi"))
    hf, dist = copy_of(HF, tmp_path / "it's hf", model_type="okapi"), tmp_path / "dist"
    zoo("convert", "hf-to-dist", hf, dist, "--mapping", mapping)
    for command in (["convert", "dist-to-hf"], ["quantize", "--fp8"]):
        assert str(mapping) in follow_next(*command, dist, tmp_path / "out", "--force", "--mapping", mapping)


def test_a_mappings_default_expert_tp_may_depend_on_the_trainer(tmp_path):
    mapping, rule = tmp_path / "mine.zoo", "let default_etp = 1 if slime else TP\n"
    mapping.write_text((ROOT / "mappings" / "qwen3_moe.zoo").read_text() + rule)
    plan = ["convert", "hf-to-dist", tiny("qwen3_moe"), tmp_path / "out", "--tp=2", "--dry-run"]
    for trainer, etp in [("slime", 1), ("megatron", 2)]:
        account = zoo_json(*plan, "--mapping", mapping, "--trainer", trainer)
        assert account["layout"]["parallelism"]["etp"] == etp


def test_a_name_that_is_not_utf8_matters_only_where_it_would_be_copied(tmp_path):
    stray = os.fsdecode(b"n\xe9.log")
    (weights_dir(copy_of(MEGATRON, tmp_path / "run")) / stray).touch()
    zoo("inspect", tmp_path / "run")
    (copy_of(HF, tmp_path / "hf") / stray).touch()
    assert "not UTF-8" in zoo("convert", "hf-to-dist", tmp_path / "hf", tmp_path / "out", status=2).stderr


@pytest.mark.parametrize("command", [["convert", "dist-to-hf"], ["quantize", "--fp8"]])
def test_every_export_takes_the_vocab_size_that_its_note_suggests(command, tmp_path):
    origin = copy_of(HF, tmp_path / "origin", vocab_size=190)
    tables = {name: t[:190] for name, t in read_hf(HF).items() if t.shape[0] == 200}
    write_hf(origin, read_hf(HF) | tables)
    export = [*command, MEGATRON, tmp_path / "out", "--origin", origin]
    assert "--vocab-size 200 keeps all" in zoo(*export, "--dry-run").stdout
    follow_next(*export, "--vocab-size", 200)
    assert len(read_hf(tmp_path / "out")["lm_head.weight"]) == 200


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        (["convert", HF, "out"], "hf-to-dist|dist-to-hf"),
        (["convert", "hf-to-dist", HF], "DST is missing"),
        (["convert", "hf-to-dist", "--save", "out", HF, "more"], "more is one path too many"),
        (["convert", "hf-to-dist", MEGATRON, "out"], "dist-to-hf or reshard"),
        (["quantize", "--int4", "--ignore", "lm_head", HF, "out"], "before any option"),
        (["quantize", HF, "out", "--fp8", "--strategy=tensor", "--block-size=64"], "--strategy block"),
        (["merge", "mtp", HF, "--strip"], "BASE DST with --strip"),
        (["inspect", HF, "--ep", 2], "needs experts"),
    ],
)
def test_a_mistake_is_answered_with_the_way_out(words, saying, tmp_path):
    done = zoo("--json", *words, status=2, cwd=tmp_path)
    assert saying in done.stderr and done.stdout == ""
    assert list(tmp_path.iterdir()) == []


def test_inspect_takes_the_sizes_that_a_conversion_would(tmp_path):
    model, sizes = tiny("gpt_oss"), ["--tp", 2, "--pp", 2, "--decoder-first-pipeline-num-layers", 1]
    planned = zoo_json("convert", "hf-to-dist", model, tmp_path / "out", "--dry-run", *sizes)
    (share,) = zoo_json("inspect", model, *sizes)["sizing"]["per_rank"]
    assert share["etp"] == planned["layout"]["parallelism"]["etp"] == 1


def test_a_tensors_name_cannot_steer_the_terminal(tmp_path):
    model = copy_of(HF, tmp_path / "hf")
    write_hf(model, read_hf(HF) | {"\x1b[2J\nPASS": read_hf(HF)["model.norm.weight"]})
    listing = zoo("inspect", model, "--tensors").stdout
    assert "\x1b" not in listing and r"\u{1b}[2J\nPASS" in listing


def on_a_terminal(*args):
    """What a command writes to stderr, if that is a terminal."""
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([ZOO, *map(str, args)], stdout=subprocess.DEVNULL, stderr=theirs, env=env) as run:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as screen, pytest.raises(OSError):  # The end of the output.
            while True:
                shown += screen.read(1 << 16)
    assert run.returncode == 0
    return shown.decode()


def test_a_bar_is_for_a_terminal_and_not_under_quiet(tmp_path):
    command = ["convert", "hf-to-dist", HF, tmp_path / "out", "--force"]
    assert "writing" in on_a_terminal(*command)
    assert on_a_terminal(*command, "--quiet") == zoo(*command).stderr == ""
