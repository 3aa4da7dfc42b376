"""The commands in the README and the recipes work, and the manual's links lead somewhere."""

import re

from manual import blocks, run
from support import ROOT, assert_same, copy_of, read_hf, tiny, zoo


def test_the_readme(smollm2, tmp_path):
    convert, tests, more = blocks("README.md")
    assert tests == "tools/test\n"
    assert "PASS" in run(convert + more, tmp_path)
    assert (tmp_path / "smollm2-int4" / "tokenizer.json").read_bytes() == (
        smollm2 / "tokenizer.json"
    ).read_bytes()


def test_the_recipes(tmp_path):
    to_slime, from_slime, deepseek, int4, qat = blocks("docs/recipes.md")

    qwen = copy_of(tiny("qwen3_5_moe"), tmp_path / "Qwen3.5-35B-A3B")
    assert "PASS" in run(to_slime, tmp_path)
    (tmp_path / "qwen-megatron").rename(tmp_path / "qwen-trained")
    assert "PASS" in run(from_slime, tmp_path)
    assert_same(read_hf(tmp_path / "qwen-hf"), read_hf(qwen))

    plain = tiny("deepseek_v3", num_nextn_predict_layers=1)
    zoo("quantize", plain, tmp_path / "DeepSeek-V3", "--fp8", "--strategy=block")
    assert "PASS" in run(deepseek, tmp_path)

    moe = tiny("qwen3_moe", hidden_size=64, moe_intermediate_size=32)
    zoo("convert", "hf-to-dist", moe, tmp_path / "moe-trained", "--trainer", "slime")
    copy_of(moe, tmp_path / "Qwen3-30B-A3B")
    assert "PASS" in run(int4 + qat, tmp_path)
    assert any(name.endswith("weight_packed") for name in read_hf(tmp_path / "moe-qat"))


def test_the_example_mapping_checks(tmp_path):
    (tmp_path / "okapi.zoo").write_text(blocks("docs/mapping-language.md", "zoo")[0])
    assert "okapi" in zoo("mapping", "check", tmp_path / "okapi.zoo", "--config", tiny("llama")).stdout


def anchors(page):
    """GitHub's names for the headings of a page."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_the_readme_lists_every_page():
    pages = sorted((ROOT / "docs").glob("*.md"))
    for page in [ROOT / "README.md", *pages]:
        for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {file}#{anchor}"
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme] == []
