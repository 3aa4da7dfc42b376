"""Calibration files as people bring them: each gives the tokens of the clean file, or is refused."""

import gzip
import io
import json
import subprocess
import sys
import zipfile

import pytest

from support import ZOO, assert_same, copy_of, read_hf, refused, tiny
from test_gptq import DENSE, SAMPLES, gptq, gptq_options, word_tokenizer, write_records

ROWS = SAMPLES[:3, :50].tolist()
LINES = [" ".join(f"w{token}" for token in row) for row in ROWS]
HALVES = [(" ".join(line.split()[:20]), " ".join(line.split()[20:])) for line in LINES]
CHATS = [[dict(role="user", content=ask), dict(role="assistant", content=say)] for ask, say in HALVES]


def lines_of(records):
    return "".join(json.dumps(record) + "\n" for record in records)


GOOD = {
    "array.json": json.dumps([dict(id="w9", text=line) for line in LINES]),
    "array without an ending": json.dumps([dict(text=line) for line in LINES], indent=2),
    "array.jsonl": json.dumps([dict(text=line) for line in LINES], indent=2),
    "strings.txt": json.dumps(LINES),
    "ids.json": json.dumps(ROWS),
    "ids.jsonl": lines_of(ROWS),
    "padded.jsonl": lines_of(dict(input_ids=[0, *row], attention_mask=[0] + [1] * 50) for row in ROWS),
    "alpaca.json": json.dumps([dict(output=say, input="", instruction=ask) for ask, say in HALVES]),
    "chats.json": json.dumps([dict(messages=chat) for chat in CHATS], indent=1),
    "bare chats.jsonl": lines_of(CHATS),
    "parts.jsonl": lines_of(dict(messages=[dict(content=[dict(type="text", text=line)])]) for line in LINES),
    "sharegpt.json": json.dumps([dict(conversations=[{"from": "human", "value": line}]) for line in LINES]),
    "wrapped.json": json.dumps(dict(version="w1", data=[dict(text=line) for line in LINES]), indent=2),
    "printed.txt": "\n".join(json.dumps(dict(text=line), indent=2) for line in LINES),
    "joined.JSONL": "".join(f"\ufeff{json.dumps(dict(text=line))}\r\n\r\n" for line in LINES),
    "table.csv": "\ufeffid,Text\r\n" + "".join(f'w9,"{ask}\r\n{say}"\r\n' for ask, say in HALVES),
    "semicolons.csv": "id;text\n" + "".join(f"1;{line}\n  \n" for line in LINES),
    "table.tsv": "answer\tquestion\n" + "".join(f"{say}\t{ask}\n" for ask, say in HALVES),
    "windows.txt": "\ufeff" + "\r\n".join(LINES),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = copy_of(tiny("qwen3", **DENSE | dict(num_hidden_layers=1)), tmp_path_factory.mktemp("hf") / "hf")
    word_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def expected(model):
    file = write_records(model.parent / "ids.jsonl", [dict(input_ids=row) for row in ROWS])
    gptq(model, model.parent / "expected", file)
    return read_hf(model.parent / "expected")


@pytest.mark.parametrize("name", GOOD)
def test_each_form_gives_the_same_tokens(name, model, expected, tmp_path):
    (tmp_path / name).write_bytes(GOOD[name].encode())
    assert gptq(model, tmp_path / "out", tmp_path / name)["tokens"] == 150
    assert_same(read_hf(tmp_path / "out"), expected)


@pytest.mark.parametrize("start", ["[1]", "{{Infobox}}", '["sic"]'])
def test_prose_may_start_with_a_bracket(start, model, tmp_path):
    (tmp_path / "prose.txt").write_text(f"{start} {LINES[0]}")
    assert gptq(model, tmp_path / "out", tmp_path / "prose.txt")["tokens"] == 51


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("text.txt", LINES[0])
    return file.getvalue()


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
BAD = {
    "pointer.txt": (POINTER, "git lfs pull"),
    "pointer.parquet": (POINTER, "git lfs pull"),
    "train.parquet": (b"PAR1\x15\x04\x15\x10PAR1", "Parquet"),
    "train.jsonl.gz": (gzip.compress(GOOD["ids.jsonl"].encode()), "gzip"),
    "tokens.pt": (zipped(), "zip archive"),
    "page.txt": (b"<!DOCTYPE html>\n<html>w1</html>", "web page"),
    "wide.json": (GOOD["array.json"].encode("utf-16"), "not UTF-8"),
    "latin.txt": ("w1 café w2".encode("latin-1"), "not UTF-8"),
    "cut.json": (GOOD["array.json"][:-1].encode(), "cut short"),
    "python.txt": (repr([dict(text="w1")]).encode(), "not a valid JSON record"),
    "other.json": (b'[\n{"text": "w1"},\n{"body": "w2", "label": "good"}]', ["line 3", '"body"']),
    "empty.txt": (b"[]", "no text"),
    "headless.csv": (b"w1 w2,3\nw4,5\n", "header"),
    "ragged.csv": (b"id,text\n1,w1, w2\n", ["line 2", "3 columns"]),
}


@pytest.mark.parametrize("name", BAD)
def test_what_is_no_text_is_refused_by_name(name, model, tmp_path):
    (content, saying), out = BAD[name], tmp_path / "out"
    (tmp_path / name).write_bytes(content)
    done = refused("quantize", model, out, *gptq_options(tmp_path / name), output=out, saying=saying)
    assert name in done.stderr


# From a small process, as a child starts with its parent's peak.
PEAK_KIB = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
LONG = {
    "line.txt": lambda: "w7 w8 " * 1_700_000,
    "record.jsonl": lambda: json.dumps(dict(text="w7 w8 " * 1_700_000)),
    "array.json": lambda: json.dumps([dict(text="w7 w8")] * 500_000),
    "ids.jsonl": lambda: json.dumps(dict(input_ids=[7, 8] * 1_700_000)),
}


@pytest.mark.parametrize("name", LONG)
def test_a_line_of_ten_megabytes_takes_little_memory(name, model, tmp_path):
    (tmp_path / name).write_text(LONG[name]())
    command = [ZOO, "quantize", model, tmp_path / "out", *gptq_options(tmp_path / name), "--samples=2"]
    command += ["--device=cpu", "--threads=2"]
    peak = subprocess.check_output([sys.executable, "-c", PEAK_KIB, *map(str, command)])
    assert int(peak) < 150 << 10
    short = write_records(tmp_path / "short.jsonl", [dict(input_ids=[7, 8] * 64)])
    gptq(model, tmp_path / "short", short)
    assert_same(read_hf(tmp_path / "out"), read_hf(tmp_path / "short"))
