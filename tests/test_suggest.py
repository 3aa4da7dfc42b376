"""`zoo mapping suggest`, on known families under a new name."""

import pytest
import torch

from support import assert_same, copy_of, read_hf, tiny, write_hf, zoo, zoo_json

GAPS = ["uncovered", "misshapen", "missing"]


def renamed(family, to):
    return copy_of(tiny(family), to, model_type="okapi")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3", "gpt_oss", "phi3", "qwen3_next"])
def test_the_draft_for_a_renamed_family_converts_it_alike(family, tmp_path):
    model, draft = renamed(family, tmp_path / "hf"), tmp_path / "okapi.zoo"
    assert "zoo mapping suggest" in zoo("convert", "hf-to-dist", model, tmp_path / "no", status=2).stderr
    suggestion = zoo_json("mapping", "suggest", model)
    assert [suggestion[kind] for kind in GAPS] == [[], [], []]
    draft.write_text(zoo("mapping", "suggest", model).stdout)
    zoo("convert", "hf-to-dist", model, tmp_path / "dist", "--mapping", draft, "--no-sync")
    zoo("convert", "dist-to-hf", tmp_path / "dist", tmp_path / "back", "--origin", tiny(family), "--no-sync")
    assert_same(read_hf(tmp_path / "back"), read_hf(model))


def test_what_no_rule_covers_is_listed_under_the_models_own_prefix(tmp_path):
    tensors = read_hf(tiny("qwen3"))
    layers = sum(name.endswith("q_norm.weight") for name in tensors)
    tensors |= {f"model.layers.{index}.self_attn.lambda\nx": torch.ones(3) for index in range(layers)}
    tensors["model.norm.weight"] = torch.ones(5)
    del tensors["model.layers.1.mlp.down_proj.weight"]
    model = write_hf(renamed("qwen3", tmp_path / "hf"), {f"llm.{k}": v for k, v in tensors.items()})

    suggestion = zoo_json("mapping", "suggest", model)
    assert suggestion["nearest"] == "qwen3" and 'let hf_decoder = "llm.model"' in suggestion["draft"]
    assert [[(gap["name"], gap["count"]) for gap in suggestion[kind]] for kind in GAPS] == [
        [("llm.model.layers.*.self_attn.lambda\nx", layers)],
        [("llm.model.norm.weight", 1)],
        [("llm.model.layers.*.mlp.down_proj.weight", 1)],
    ]
    (tmp_path / "okapi.zoo").write_text(suggestion["draft"])
    zoo("mapping", "check", tmp_path / "okapi.zoo", "--config", model)


@pytest.mark.parametrize(
    ("config", "saying"),
    [(dict(model_type="a\ninclude b"), "cannot be written"), (dict(hidden_size=None), "no built-in family")],
)
def test_a_config_that_no_draft_fits_is_refused(config, saying, tmp_path):
    model = copy_of(tiny("llama"), tmp_path / "hf", **dict(model_type="okapi") | config)
    assert saying in zoo("mapping", "suggest", model, status=2).stderr
