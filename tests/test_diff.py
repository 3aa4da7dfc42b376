"""`zoo diff`, against PyTorch's arithmetic."""

import re
from html.parser import HTMLParser

import pytest
import torch

from merging import trained
from support import copy_of, read_hf, tiny, write_hf, zoo, zoo_json
from test_gptq import word_tokenizer
from test_json import assert_documented

NORM = "model.norm.weight"


def figures(old, new, names):
    a, b = (torch.cat([side[name].double().flatten() for name in names]) for side in (old, new))
    exact = dict(relative_change=(b - a).norm() / a.norm(), cosine=a @ b / a.norm() / b.norm())
    return {key: pytest.approx(float(it), rel=1e-6) for key, it in exact.items()} | dict(
        changed=int((a != b).sum())
    )


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    """Layer 0, the routers and one expert are frozen."""
    base = tiny("qwen3_moe", vocab_size=12000)
    new = trained(base, tmp_path_factory.mktemp("diff") / "new", 1, None, size=0.01)
    frozen = {
        name: it
        for name, it in read_hf(base).items()
        if re.search(r"layers\.0\.|\.gate\.|2\.mlp\.experts\.3", name)
    }
    return base, write_hf(new, read_hf(new) | frozen), frozen


def test_each_figure_is_pytorchs_and_the_largest_comes_first(step, tmp_path):
    base, model, frozen = step
    zoo("convert", "hf-to-dist", model, tmp_path / "dist", "--trainer=slime", "--tp=2", "--ep=2")
    found, old, new = zoo_json("diff", base, tmp_path / "dist"), read_hf(base), read_hf(model)
    members = {
        "layers": lambda it: rf"layers\.{it['layer']}\.",
        "experts": lambda it: rf"layers\.{it['layer']}\.mlp\.experts\.{it['expert']}\.",
        "modules": lambda it: r"(^|\d\.)" + re.escape(it["name"]).replace(r"\*", r"\d+") + r"(\.weight)?$",
        "tensors": lambda it: re.escape(it["name"]),
    }
    for kind, pattern in members.items():
        for group in found[kind]:
            expected = figures(old, new, [name for name in old if re.search(pattern(group), name)])
            assert {key: group[key] for key in expected} == expected, group
        sizes = [group["relative_change"] for group in found[kind]]
        assert sizes == sorted(sizes, reverse=True) and sizes
    assert found["total"] | figures(old, new, list(old)) == found["total"]
    assert (
        set(frozen) <= set(found["unchanged"]) == {name for name in old if torch.equal(old[name], new[name])}
    )
    assert (found["roles"][-1]["name"], found["roles"][-1]["changed_share"]) == ("router", 0)
    assert (
        zoo_json("diff", base, model, "--threads=1", "--max-memory=100KB")["unchanged"] == found["unchanged"]
    )

    text = zoo("diff", base, model).stdout
    assert "1 layer did not move: layer 0" in text and "1 role did not move: router" in text
    assert "None of" in zoo("diff", base, base).stdout


def test_all_else_that_differs_is_listed_and_no_failure(tmp_path):
    a = copy_of(tiny("qwen3_moe"), tmp_path / "a")
    word_tokenizer().save(str(a / "tokenizer.json"))
    zoo("convert", "hf-to-hf", a, tmp_path / "small", "--layers=3", "--experts=2")
    b, tensors = copy_of(tmp_path / "small", tmp_path / "b", rms_norm_eps=0.5), read_hf(tmp_path / "small")
    (b / "tokenizer.json").write_text((a / "tokenizer.json").read_text().replace('"w17"', '"x17"'))
    tensors[NORM][:2] = torch.tensor([torch.nan, torch.inf])
    write_hf(b, tensors | {"value_head.weight": torch.ones(2)})
    found = zoo_json("diff", a, b)
    assert_documented("diff", found)
    assert_documented("A change", *found["tensors"])
    assert [(it["name"], it["not_finite"]) for it in found["tensors"]] == [(NORM, 2)]
    assert (
        found["only_in_b"] == ["value_head.weight"] and "model.layers.3.mlp.gate.weight" in found["only_in_a"]
    )
    assert "model.layers.0.mlp.gate.weight" in found["other_shape"]
    assert {"rms_norm_eps", "num_hidden_layers"} <= {it["name"] for it in found["settings"]}
    assert "17" in found["side_files"][0]
    zoo("diff", a, tmp_path / "nowhere", status=2)


def test_the_page_has_a_cell_for_each_module_and_expert_and_names_stay_text(step, tmp_path):
    name = 'model.layers.1.<script>alert("x")</script>\x1b[2J.weight'
    sides = [copy_of(model, tmp_path / f"<b onclick=x>{index}") for index, model in enumerate(step[:2])]
    for value, side in enumerate(sides):
        write_hf(side, read_hf(side) | {name: torch.full([2], float(value))})
    assert "\x1b" not in zoo("diff", *sides, "--report", tmp_path / "page.html").stdout
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attrs: tags.append((tag, dict(attrs))),
        texts.append,
    )
    parser.feed((tmp_path / "page.html").read_text())
    assert not {"script", "b"} & {tag for tag, _ in tags} and any('<script>alert("x")' in it for it in texts)
    cells = [attrs["class"] for tag, attrs in tags if tag == "rect"]
    found = zoo_json("diff", *sides)
    assert len(cells) == 4 * (len(found["modules"]) - 4) + 1 + len(found["experts"])
    assert cells.count("wild") == 1 and "still" in cells and {"shade0", "shade8"} <= set(cells)
