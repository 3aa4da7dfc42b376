"""The rules of docs/architecture.md that the compiler does not hold."""

import graphlib
import re
import tomllib

import pytest

from support import ROOT

SRC = ROOT / "src"
STRING = r'"(?:[^"\\]|\\.)*"'


def sources():
    """Each file of the product, without its tests."""
    files = [path for path in sorted(SRC.rglob("*.rs")) if path.stem not in ("tests", "fuzz", "reference")]
    files = [path for path in files if "tests" not in path.relative_to(SRC).parts]
    inline_tests = r"^#\[cfg\(test\)\]\nmod tests \{.*|^#\[test\].*"
    return {
        path.relative_to(SRC): re.sub(inline_tests, "", path.read_text(), flags=re.M | re.S) for path in files
    }


def tokens(text):
    """Comments, characters and strings, so that none is taken for the start of another."""
    return re.finditer(rf"""//[^\n]*|'(?:[^'\\]|\\.)'|r#".*?"#|{STRING}""", text, flags=re.S)


def code_of(text):
    for token in reversed(list(tokens(text))):
        text = text[: token.start()] + text[token.end() :]
    return text


def named_after(prefix, text):
    """The first name of each path after `prefix::`, also within braces."""
    for found in re.finditer(rf"\b{prefix}::(\w+|\{{[^;]*)", code_of(text)):
        yield from re.findall(r"(?:^|[{,])\s*(\w+)", re.sub(r"::\{[^{}]*\}", "", found[1]))


def layers():
    """The modules of the manual's table, from the top down."""
    table = (ROOT / "docs" / "architecture.md").read_text().split("## Modules")[1].split("\n## ")[0]
    rows = [line.split("|")[2] for line in table.splitlines() if line.startswith("|")][2:]
    return [module for row in rows for module in re.findall(r"`(\w+)`", row)]


def imports_against_the_layers(files):
    order = layers()
    for path, text in files.items():
        own = path.parts[0].removesuffix(".rs")
        if own not in ("lib", "main"):
            # What lib.rs exports belongs to the top.
            yield from (
                (str(path), it) for it in named_after("crate", text) if it not in order[order.index(own) :]
            )


def circle_in(folder, files):
    """A circle among the imports of a folder's own modules, if there is one."""
    graph = {}
    for path, text in files.items():
        if path.parts[0] == folder and path.parts[1] != "mod.rs":
            own = path.parts[1].removesuffix(".rs")
            depth = len(path.parts) - 1 - (path.name == "mod.rs")
            for prefix in ("::".join(["super"] * depth), f"crate::{folder}"):
                graph.setdefault(own, set()).update(set(named_after(prefix, text)) - {own})
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]


def test_imports_run_down_the_layers():
    files = sources()
    assert sorted(layers()) == sorted({path.parts[0].removesuffix(".rs") for path in files} - {"lib", "main"})
    assert list(imports_against_the_layers(files)) == []


@pytest.mark.parametrize("line", ["use crate::format::hf;", "use crate::{error::Result, format::{hf, dcp}};"])
def test_an_import_against_the_layers_is_found(line):
    path = next(path for path in sources() if path.parts[0] == "engine")
    assert list(imports_against_the_layers({path: line})) == [(str(path), "format")]


def test_the_mapping_language_has_no_import_circle():
    files = sources()
    assert circle_in("mapping", files) is None
    span = next(path for path in files if str(path) == "mapping/span.rs")
    assert "span" in circle_in("mapping", files | {span: "use super::family::Family;"})


def test_no_family_is_named_outside_the_help():
    mappings = "".join(path.read_text() for path in ROOT.glob("mappings/**/*.zoo"))
    model_types = re.findall(r"\w+", " ".join(re.findall(r"^family (.*?)(?: for .*)?$", mappings, re.M)))
    # Without their ends, `dots1`, `seed_oss` and `step3` are plain words.
    makers = {re.match(r"dots1|step3|[a-z]+(_oss)?", name.lower())[0] for name in model_types}
    assert {"qwen", "deepseek", "gpt_oss"} <= makers
    named = re.compile(r"(?<![a-z])(" + "|".join(makers).replace("_", ".?") + r")(?![a-z])", re.I)
    # Values of config.json, which any family may have: a kind of RoPE, and one of layer. And an engine.
    values = re.compile(r"llama3|(deepseek|qwen)_sparse_attention|minimax_m3_sparse|llama\.cpp", re.I)
    found = [
        f"{path}: {line.strip()}"
        for path, text in sources().items()
        for line in text.splitlines()
        if named.search(values.sub("", line))
        and not (path.parts[0] == "cli" and re.match(r"\s*(///|zoo |MODEL_ARGS)", line))
    ]
    assert found == []


def test_only_the_command_line_spells_its_flags():
    ours = set(re.findall(r"--[a-z][a-z0-9-]+", (ROOT / "docs" / "commands.md").read_text()))
    # Commands that the library does not have, and messages about Megatron's own flags of the same names.
    exempt = ("cli/", "option.rs", "describe/", "forward/file.rs", "megatron/")
    found = [
        f"{path}: {flag}"
        for path, text in sources().items()
        if not str(path).startswith(exempt)
        for token in tokens(text)
        if token[0].startswith('"') and " " in token[0]
        for flag in re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+", token[0])
        if flag in ours
    ]
    assert found == []


def test_the_crate_package_has_every_file_that_the_code_includes():
    listed = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["include"]
    packed = [ROOT / name.lstrip("/") for name in listed]
    assert all(path.exists() for path in packed)
    for path, text in sources().items():
        for name in re.findall(r'include_(?:str|bytes)!\("([^"]+)"', text):
            included = (SRC / path.parent / name).resolve()
            assert any(map(included.is_relative_to, packed)), included
