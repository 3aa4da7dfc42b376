"""Tokenizers, chat templates and stop tokens are compared by what they mean, however they were saved."""

import base64
import json
import shutil
import struct

import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support import ROOT, copy_of, tiny
from verifying import to_dist, verify

TEMPLATE = "{% for m in messages %}<|user|>{{ m.content }}\n{% endfor %}"
QUICK = ["--strict", "--exact", "--weights-only"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model with a byte-level BPE, in the files that transformers 4 wrote."""
    folder = copy_of(tiny("llama", vocab_size=400), tmp_path_factory.mktemp("tokenizer") / "model")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special, alphabet = ["<|endoftext|>", "<|user|>", "<|end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=special, initial_alphabet=alphabet)
    tokenizer.train([str(ROOT / "LICENSE")], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer.model.save(str(folder))
    added = {str(token.pop("id")): token for token in json.loads(tokenizer.to_str())["added_tokens"]}
    config = {
        "tokenizer_class": "GPT2Tokenizer",
        "eos_token": "<|end|>",
        "clean_up_tokenization_spaces": False,
    }
    write(
        folder / "tokenizer_config.json", config | {"added_tokens_decoder": added, "chat_template": TEMPLATE}
    )
    write(folder / "special_tokens_map.json", {"eos_token": {"content": "<|end|>"}})
    return folder


def write(path, value):
    path.write_text(json.dumps(value))


def edit(name, change):
    """An action on a model's folder that changes a JSON file in place."""

    def action(folder):
        value = json.loads((folder / name).read_text())
        change(value)
        write(folder / name, value)

    return action


def update(name, **values):
    return edit(name, lambda value: value.update(values))


def put(name, text):
    def action(folder):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())

    return action


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def after(model, to, *actions):
    copy_of(model, to)
    for action in actions:
        action(to)
    return to


def swap(table, one, other):
    table[one], table[other] = table[other], table[one]


def differences(*pair):
    report = verify(*pair, "--weights-only", passes=False)
    return " ".join(f"{one['subject']}: {one['message']}" for one in report["side_files"]["differences"])


def saved_again(source, to):
    kept = shutil.ignore_patterns("tokenizer*", "vocab.json", "merges.txt", "special_tokens_map.json")
    shutil.copytree(source, to, ignore=kept)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(to)
    return to


FAST, CONFIG, GENERATION = "tokenizer.json", "tokenizer_config.json", "generation_config.json"
WITH_BOS = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "s", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"s": {"id": "s", "ids": [0], "tokens": ["<|endoftext|>"]}},
}
DIFFERENT = {
    "ids": (edit(FAST, lambda t: swap(t["model"]["vocab"], "a", "b")), 'ids of 2 tokens differ: "a"'),
    "ids in vocab.json": (edit("vocab.json", lambda t: swap(t, "a", "b")), "vocab.json: the ids of 2"),
    "merges": (edit(FAST, lambda t: swap(t["model"]["merges"], 0, 1)), "merge 0"),
    "merges.txt": (put("merges.txt", "#version: 0.2\n"), "vocab.json: merge 0"),
    "added id": (edit(FAST, lambda t: t["added_tokens"][1].update(id=2)), "<|user|>"),
    "added in config": (edit(CONFIG, lambda c: swap(c["added_tokens_decoder"], "1", "2")), "<|user|>"),
    "new token": (update(CONFIG, pad_token="<pad>"), '"<pad>" (absent in A, 400 in B)'),
    "stripping": (edit(FAST, lambda t: t["added_tokens"][1].update(rstrip=True)), "rstrip"),
    "not special": (edit(FAST, lambda t: t["added_tokens"][1].update(special=False)), "special"),
    "normalizer": (update(FAST, normalizer={"type": "Lowercase"}), "normalizer"),
    "prefix space": (edit(FAST, lambda t: t["pre_tokenizer"].update(add_prefix_space=True)), "pre_tokenizer"),
    "decoder": (update(FAST, decoder=None), "decoder"),
    "bos": (update(FAST, post_processor=WITH_BOS), "around a text"),
    "eos": (update(CONFIG, eos_token="<|endoftext|>"), "eos_token"),
    "eos in the map": (update("special_tokens_map.json", eos_token="<|user|>"), "eos_token"),
    "option": (update(CONFIG, clean_up_tokenization_spaces=True), "clean_up"),
    "unstated option": (update(CONFIG, split_special_tokens=True), "split_special_tokens"),
    "cut short": (put(FAST, '{"model": {'), "B: tokenizer.json: not valid JSON"),
    "template": (update(CONFIG, chat_template=TEMPLATE + "!"), "chat template"),
    "template file": (put("chat_template.jinja", TEMPLATE.replace("\n", " ")), "chat template"),
    "lost template": (update(CONFIG, chat_template=None), '"default" is missing from B'),
    "further template": (put("additional_chat_templates/tools.jinja", "x"), '"tools" is missing from A'),
    "processor's template": (put("chat_template.json", '{"chat_template": "x"}'), "for the processor"),
    "stop": (update(GENERATION, eos_token_id=[2, 7]), "stop tokens: eos_token_id is [2] in A, [2, 7] in B"),
    "no stop": (update(GENERATION, eos_token_id=None), "stop tokens"),
    "stop in config": (update("config.json", eos_token_id=7), "config.json"),
    "stop strings": (update(GENERATION, stop_strings=["\n\n"]), "stop tokens"),
}
AS_STRINGS = edit(FAST, lambda t: t["model"].update(merges=[" ".join(m) for m in t["model"]["merges"]]))
SAME = {
    "merges as strings": [AS_STRINGS, update(FAST, normalizer={"type": "Sequence", "normalizers": []})],
    "fast only": [remove("vocab.json", "merges.txt", "special_tokens_map.json")],
    "slow only": [remove(FAST)],
    "batching": [
        update(CONFIG, padding_side="left", model_max_length=64, tokenizer_class="GPT2TokenizerFast")
    ],
    "template file": [
        update(CONFIG, chat_template="stale"),
        put("chat_template.jinja", TEMPLATE.replace("\n", "\r\n") + "\r\n"),
    ],
    "template list": [update(CONFIG, chat_template=[{"name": "default", "template": TEMPLATE}])],
    "stop list": [update(GENERATION, eos_token_id=[2], temperature=0.6)],
    "stop in config": [remove(GENERATION)],
}


@pytest.mark.parametrize("case", DIFFERENT)
def test_a_change_of_meaning_fails(model, tmp_path, case):
    action, saying = DIFFERENT[case]
    assert saying in differences(model, after(model, tmp_path / "b", action))


@pytest.mark.parametrize("case", SAME)
def test_another_form_passes(model, tmp_path, case):
    report = verify(model, after(model, tmp_path / "b", *SAME[case]), *QUICK)
    assert report["side_files"]["compared"] == ["tokenizer", "chat template", "stop tokens"]


def test_a_tokenizer_that_is_cut_short_is_damage(model, tmp_path):
    damaged = after(model, tmp_path / "b", DIFFERENT["cut short"][0])
    assert "tokenizer.json" in verify(damaged, passes=False)["problems"][0]["message"]


def test_what_transformers_saves_again_passes_until_it_is_changed(model, tmp_path):
    again = saved_again(model, tmp_path / "again")
    assert (again / "chat_template.jinja").exists()
    verify(model, again, *QUICK)
    verify(again, after(model, tmp_path / "slow", remove(FAST)), *QUICK)
    for case in ("ids", "normalizer", "template file", "unstated option"):
        action, saying = DIFFERENT[case]
        assert saying in differences(model, after(again, tmp_path / case, action))


def test_a_published_tokenizer_that_transformers_saves_again(smollm2, tmp_path):
    """transformers 5 drops this one's rule for digits, both when it loads it and when it saves it."""
    first = copy_of(tiny("llama"), tmp_path / "first")
    for name in [FAST, CONFIG, "vocab.json", "merges.txt", "special_tokens_map.json"]:
        shutil.copy(smollm2 / name, first)
    report = verify(first, saved_again(first, tmp_path / "again"), *QUICK)
    assert "pre_tokenizer" in " ".join(report["notes"])


@pytest.mark.parametrize(
    ("action", "what"),
    [
        (remove(FAST, CONFIG, "vocab.json", "merges.txt", "special_tokens_map.json"), "B has no tokenizer"),
        (update(CONFIG, novel_option=3), "novel_option"),
        (
            update(FAST, normalizer={"type": "Replace", "pattern": {"String": "qqq"}, "content": ""}),
            "normalizer",
        ),
        (put("modeling_custom.py", "x = 1"), "modeling_custom.py is only in B"),
    ],
)
def test_what_cannot_be_settled_is_not_proved(model, tmp_path, action, what):
    other = after(model, tmp_path / "b", action)
    assert what in " ".join(one["why"] for one in verify(model, other, "--weights-only")["not_proved"])
    verify(model, other, *QUICK, passes=False)


def test_a_megatron_checkpoint_is_held_to_the_tokenizer_that_it_carries(model, tmp_path):
    dist = to_dist(model, tmp_path / "dist")
    assert "tokenizer" in verify(model, dist, *QUICK)["side_files"]["compared"]
    action, saying = DIFFERENT["ids"]
    assert saying in differences(after(model, tmp_path / "b", action), dist)


def test_tiktoken_against_itself_and_against_tokenizer_json(model, tmp_path):
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}

    def as_tiktoken(name, vocab):
        lines = [f"{base64.b64encode(bytes(map(byte_of.get, t))).decode()} {i}\n" for t, i in vocab.items()]
        without = remove(FAST, "vocab.json", "merges.txt")
        return after(model, tmp_path / name, without, put("tiktoken.model", "".join(lines)))

    vocab = json.loads((model / "vocab.json").read_text())
    first = as_tiktoken("first", vocab)
    verify(first, as_tiktoken("reordered", dict(reversed(vocab.items()))), *QUICK)
    assert "the tokenizer" in verify(model, first, "--weights-only")["summary"]
    swap(vocab, "a", "b")
    assert "ids of 2 tokens" in differences(first, as_tiktoken("swapped", vocab))


def test_sentencepiece_by_its_pieces_and_rules(tmp_path):
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    def with_model(name, pieces, trained_on=b"a.txt", normalizer=b""):
        data = b"".join(field(1, field(1, p.encode()) + b"\x15" + struct.pack("<f", s)) for p, s in pieces)
        folder = copy_of(tiny("llama"), tmp_path / name)
        (folder / "tokenizer.model").write_bytes(data + field(2, field(1, trained_on)) + field(3, normalizer))
        return folder

    a, b, no_dummy_prefix = ("▁a", -1), ("b", -2), b"\x18\x00"
    first = with_model("first", [a, b])
    verify(first, with_model("retrained", [a, b], trained_on=b"b.txt"), *QUICK)
    assert '"▁a" (0 in A, 1 in B)' in differences(first, with_model("swapped", [b, a]))
    assert "score" in differences(first, with_model("scored", [a, ("b", -3)]))
    assert "normalizer" in differences(first, with_model("bare", [a, b], normalizer=no_dummy_prefix))


def test_weights_in_a_subfolder_are_compared(tmp_path):
    def with_head(name, weight, **metadata):
        folder = copy_of(tiny("llama"), tmp_path / name)
        (folder / "2_Dense").mkdir()
        save_file({"linear.weight": weight}, folder / "2_Dense" / "model.safetensors", metadata or None)
        return folder

    first = with_head("first", torch.ones(4, 4))
    verify(first, with_head("again", torch.ones(4, 4), format="pt"), *QUICK)
    assert "linear.weight" in differences(first, with_head("other", torch.eye(4)))
    assert "2_Dense" in verify(first, tiny("llama"), *QUICK, passes=False)["not_proved"][-2]["why"]
