"""`zoo verify` ends with what it did not prove, and says what its figures were measured on."""

import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from support import FIXTURES, ROOT, copy_of, tiny, zoo
from verifying import to_dist, verify

SAMPLE = ROOT / "src" / "compare" / "sample.txt"
SHORT = ["--seq-len", 4]


def assert_unproved(what, *args):
    report = verify(*args)
    assert what in [entry["what"] for entry in report["not_proved"] if not entry["asked"]]
    *_, listed, _, last = zoo("verify", *args, "--strict", status=1).stdout.splitlines()
    assert listed.startswith("not proved: ") and last.startswith("FAIL") and what in last


def test_a_right_conversion_leaves_open_only_what_was_asked(tmp_path):
    pair = [tiny("llama"), to_dist(tiny("llama"), tmp_path / "dist")]
    assert verify(*pair, "--strict", *SHORT)["not_proved"] == []
    report = verify(*pair, "--strict", "--weights-only", "--part=0/2")
    assert [entry["asked"] for entry in report["not_proved"]] == [True, True]
    assert report["summary"].endswith("not proved: the other parts, the forward pass")


def test_a_tower_that_is_not_run_is_open_unless_both_sides_store_it_alike(tmp_path):
    model = tiny("llama4")
    dist = to_dist(model, tmp_path / "dist", "--trainer=megatron")
    assert_unproved("the vision tower", model, dist, *SHORT)
    verify(model, dist, "--strict", "--weights-only")
    verify(model, model, "--strict", *SHORT)


def test_a_layout_without_a_pass():
    folder = FIXTURES / "paddle" / "ernie4_5"
    assert_unproved("the layout of B", folder / "hf", folder / "paddle", *SHORT)


def test_no_config_and_no_mapping(tmp_path):
    assert_unproved("names and shapes", FIXTURES / "native" / "deepseek_v3" / "megatron")
    unknown = copy_of(tiny("llama"), tmp_path / "unknown", model_type="okapi")
    assert_unproved("names and shapes", unknown)
    assert_unproved("the forward pass", unknown, unknown)


def test_weights_that_were_not_read(tmp_path):
    model = copy_of(tiny("llama"), tmp_path / "model")
    (model / "training_args.bin").write_bytes(b"state")
    (model / "pytorch_model.bin").write_bytes(b"a copy")
    assert "pytorch_model.bin" in verify(model, "--strict")["notes"][0]
    save_file({"weight": torch.ones(2)}, model / "value_head.safetensors")
    assert_unproved("further weights", model)
    verify(model, "--report", tmp_path / "page.html")
    assert "value_head" in (tmp_path / "page.html").read_text().split("Not proved")[1]


def test_weights_that_differ_are_judged_on_text(tmp_path):
    model, int4 = copy_of(tiny("llama", hidden_size=96, intermediate_size=64), tmp_path / "a"), tmp_path / "b"
    zoo("quantize", model, int4, "--int4", "--group-size=16")
    assert verify(model, int4, *SHORT)["summary"].endswith("on random tokens")
    tokenizer = Tokenizer(models.WordLevel(unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train([str(SAMPLE)], trainers.WordLevelTrainer(vocab_size=200, special_tokens=["?"]))
    for folder in (model, int4):
        tokenizer.save(str(folder / "tokenizer.json"))

    ids = torch.tensor([tokenizer.encode(SAMPLE.read_text()).ids[:60]])
    zoo("dequantize", int4, tmp_path / "plain")
    load = transformers.AutoModelForCausalLM.from_pretrained
    p, q = (load(one, dtype=torch.float32)(ids).logits[0].detach() for one in (model, tmp_path / "plain"))
    kl = (p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum(-1).mean()
    report = verify(model, int4, "--seq-len", 60)
    assert report["forward"]["logits"][0]["kl"] == pytest.approx(kl.item(), rel=1e-3)
    assert report["summary"].endswith("on the built-in text")

    for args, tokens in [
        ([int4, "--seed", 0, *SHORT], 4),
        ([int4, "--seq-len", 400], 400),
        ([model, *SHORT], 4),
    ]:
        forward = verify(model, *args)["forward"]
        assert (forward["input"], forward["tokens"]) == ("random", tokens)
