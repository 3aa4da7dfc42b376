"""`zoo digest`: its definition, what it does not depend on, and saved lists."""

import pytest
import torch
from blake3 import blake3

from support import FIXTURES, copy_of, read_dist, read_hf, tiny, write_hf, zoo, zoo_json
from verifying import GATE, NORM, OTHERS_CHECKPOINTS, UP, edited, flipped, to_dist


def digest(*args):
    return zoo_json("digest", *args)["digest"]


def defined(tensors):
    """The digest of a model, as docs/ci.md defines it."""

    def block(values):
        types = [torch.bfloat16, torch.float16, torch.float32, torch.float64] * values.is_floating_point()
        dtype = next(
            (one for one in types if torch.equal(values.to(one).to(values.dtype), values)), values.dtype
        )
        stored = values.to(dtype).view(torch.uint8).numpy().tobytes()
        return blake3(stored + str(dtype).removeprefix("torch.").encode()).digest()

    def line(name, tensor):
        shape, blocks = str(list(tensor.shape)), tensor.flatten().split(1 << 18) if tensor.numel() else []
        return f"{blake3(shape.encode() + b''.join(map(block, blocks))).hexdigest()} {name} {shape}\n"

    return blake3("".join(line(name, tensors[name]) for name in sorted(tensors)).encode()).hexdigest()


def test_the_digest_is_as_documented_at_any_threads_and_budget(tmp_path):
    values = torch.randn(700, 1000, generator=torch.Generator().manual_seed(0))
    tensors = {
        "bfloat16": values.bfloat16(),
        "float16": values.half(),
        "mixed": torch.cat([values[:300].bfloat16().float(), values[300:600].half().float(), values[600:]]),
        "float64": values[:3].double() / 3,
        "integers": torch.arange(5),
        "scalar": torch.tensor(1.5),
        "empty": torch.zeros(0, 3),
    }
    model = write_hf(copy_of(tiny("llama"), tmp_path / "model", model_type="novel"), tensors)
    for options in [[], ["--threads", 1], ["--threads", 5, "--max-memory", "32MiB"]]:
        assert digest(model, *options) == defined(tensors)


@pytest.mark.parametrize("folder", OTHERS_CHECKPOINTS, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_what_the_trainers_wrote_has_its_origins_digests(folder):
    origin = folder.parent / "hf"
    ours, theirs = zoo_json("digest", origin), zoo_json("digest", folder, "--origin", origin)
    assert theirs["tensors"].items() <= ours["tensors"].items()
    absent = ours["tensors"].keys() - theirs["tensors"].keys()
    assert all(name.startswith(("mtp.", "model.visual.")) for name in absent)
    assert (ours["digest"] == theirs["digest"]) == (not absent)


def test_stored_tensors_are_those_that_pytorch_reads():
    root = FIXTURES / "megatron" / "qwen3-moe-tp2-ep2" / "megatron"
    assert digest(root, "--stored") == defined(read_dist(root)[0])


def test_storage_does_not_count(tmp_path):
    tied, table = tiny("llama", tie_word_embeddings=True), "model.embed_tokens.weight"
    assert digest(tied) == defined(read_hf(tied))
    changes = {
        "widened": lambda t: {name: tensor.float() for name, tensor in t.items()},
        "stored head": lambda t: {"lm_head.weight": t[table]},
        "buffer": lambda _: {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)},
    }
    for name, change in changes.items():
        assert digest(edited(tied, tmp_path / name, change)) == digest(tied), name
    other = edited(tied, tmp_path / "other", lambda t: {"lm_head.weight": flipped(t[table], (0, 0))})
    assert digest(other) != digest(tied)

    zoo("dequantize", FIXTURES / "quant" / "fp8-block", tmp_path / "plain", "--no-sync")
    assert digest(FIXTURES / "quant" / "fp8-block") == defined(read_hf(tmp_path / "plain"))


@pytest.mark.parametrize("family, transposed", [("qwen3_5_moe", False), ("qwen3_vl_moe", True)])
def test_expert_storage_does_not_count(family, transposed, tmp_path):
    def one_by_one(tensors):
        split = {}
        for name in [
            name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            (module, kind), split[name] = name.rsplit(".", 1), None
            for index, matrix in enumerate(tensors[name].mT if transposed else tensors[name]):
                parts = kind.removesuffix("_proj").split("_")
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    split[f"{module}.{index}.{part}_proj.weight"] = rows
        return split

    split = edited(tiny(family), tmp_path / "split", one_by_one)
    assert len(read_hf(split)) > len(read_hf(tiny(family)))
    assert digest(tiny(family)) == digest(split) == defined(read_hf(split))


def saved(path, *args):
    path.write_text(zoo("digest", *args).stdout)
    return path


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_check_names_what_changed(form, tmp_path):
    model = tiny("llama")
    listed = saved(tmp_path / "list", model, *form)
    assert zoo("digest", to_dist(model, tmp_path / "dist", "--tp", 2), "--check", listed).stdout.startswith(
        "PASS"
    )
    head = "lm_head.weight"
    bad = edited(
        model,
        tmp_path / "bad",
        lambda t: {head: flipped(t[head], (9, 9)), UP: t[GATE], NORM: None, "new": t[UP]},
    )
    assert zoo("digest", bad, "--check", listed, status=1).stdout.splitlines() == [
        f"changed  {head}",
        f"changed  {UP}: holds what {GATE} did",
        f"missing  {NORM}",
        "added    new",
        "FAIL: 36 tensors unchanged, 2 changed, 1 missing, 1 added",
    ]


def test_a_list_that_is_edited_cut_or_foreign_never_passes(tmp_path):
    model, path = tiny("llama"), tmp_path / "list"
    text = zoo("digest", model).stdout
    whole = digest(model)
    for content, status, saying in [
        (text.replace(whole, whole[::-1]), 1, "edited"),
        ("".join(text.splitlines(keepends=True)[:-1]), 1, "model.norm.weight"),
        (text[:-9], 2, "line 41"),
        (text.replace("zoo-digest 1", "zoo-digest 2"), 2, "version 2"),
        ("", 2, "not a list"),
        ((model / "config.json").read_text(), 2, "not a list"),
    ]:
        path.write_text(content)
        done = zoo("digest", model, "--check", path, status=status)
        assert saying in done.stdout + done.stderr


def test_a_list_that_lost_its_mtp_logits_does_not_pass(tmp_path):
    model, path = tiny("mimo"), tmp_path / "list"
    lines = zoo("digest", model, "--logits").stdout.splitlines(keepends=True)
    path.write_text("".join(line for line in lines if not line.startswith("logits mtp.0")))
    assert zoo_json("digest", model, "--check", path, status=1)["logit_errors"]["mtp.0"] is None


def test_a_list_that_is_cut_after_any_line_does_not_pass(tmp_path):
    model, path = tiny("llama"), tmp_path / "list"
    lines = zoo("digest", model, "--logits").stdout.splitlines(keepends=True)
    for kept in range(len(lines) + 1):
        path.write_text("".join(lines[:kept]))
        assert (zoo("digest", model, "--check", path, status=None).returncode == 0) == (kept == len(lines))


def test_logits_see_a_setting_that_the_weights_do_not(tmp_path):
    model = tiny("llama")
    listed = saved(tmp_path / "list", model, "--logits")
    assert (
        zoo_json("digest", to_dist(model, tmp_path / "dist"), "--check", listed)["logit_errors"]["main"]
        <= 1e-4
    )
    other = copy_of(model, tmp_path / "other", rope_parameters=dict(rope_type="default", rope_theta=10500))
    changes = zoo_json("digest", other, "--check", listed, status=1)
    assert changes["digest"] == changes["saved_digest"] and changes["logit_errors"]["main"] > 1e-4
    zoo("digest", model, "--logits", "--check", saved(tmp_path / "plain", model), status=2)


@pytest.mark.parametrize("count", [3, 7])
def test_parts_join_to_the_whole(count, tmp_path):
    model = FIXTURES / "native" / "deepseek_v3" / "hf"
    parts = [saved(tmp_path / str(index), model, "--part", f"{index}/{count}") for index in range(count)]
    whole = saved(tmp_path / "whole", model)
    assert zoo("digest", "--join", *reversed(parts)).stdout == whole.read_text()
    assert "missing: 0" in zoo("digest", "--join", *parts[1:], status=2).stderr
    assert f"{whole} lists a whole model" in zoo("digest", "--join", *parts, whole, status=2).stderr

    bad = edited(model, tmp_path / "bad", lambda t: {"lm_head.weight": -t["lm_head.weight"]})
    checks = [
        zoo("digest", bad, "--check", whole, "--part", f"{i}/{count}", status=None) for i in range(count)
    ]
    assert sorted(done.returncode for done in checks) == [0] * (count - 1) + [1]
