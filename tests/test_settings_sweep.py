"""Changes each understood setting in turn, in the config and in the run, by seeded amounts.

A change must be refused, or reported, or leave transformers' logits as they were.
"""

import json
import random
import shutil
import sys

import pytest
import torch
import yaml

from saved_args import CATALOG, as_trained, read_args, write_args
from support import JUDGE, ROOT, copy_of, tiny, zoo, zoo_json

sys.path.append(str(JUDGE))
import newer_transformers  # noqa: E402
from language_models import load_language_model  # noqa: E402
from tiny_families import FAMILIES  # noqa: E402

KEYS = yaml.safe_load((ROOT / "src" / "settings" / "config.yaml").read_text())["understood"]
YARN = dict(rope_type="yarn", rope_theta=10000, factor=4.0, original_max_position_embeddings=64)
LLAMA3 = YARN | dict(rope_type="llama3", low_freq_factor=1, high_freq_factor=4)
LATENT_YARN = YARN | dict(original_max_position_embeddings=4096, mscale=1.0, mscale_all_dim=1.0)
# Between them, these give every understood argument a model in which it has an effect.
SAMPLE = {
    "llama3": ("llama", dict(rope_parameters=LLAMA3 | dict(original_max_position_embeddings=8192))),
    "gpt_oss": ("gpt_oss", {}),
    "multiplied": ("granite", {}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "nemotron_h": ("nemotron_h", {}),
    "sparse_yarn": ("deepseek_v32", dict(rope_parameters=LATENT_YARN)),
}
MODELS = SAMPLE | {name: (name, {}) for name in FAMILIES}
# transformers has no code for this one.
del MODELS["mimo"]
WORDS = ["gelu", "relu", "softmax", "sigmoid", "linear", "dynamic"]


def other_than(value, kind, rng):
    """A value that differs from this one, and is of its type or else of `kind`."""
    if isinstance(value, list) and len(set(value)) > 1:
        return value[1:] + value[:1]
    if isinstance(value, bool) or kind.startswith("flag"):
        return not value
    if isinstance(value, str) or kind.startswith("name"):
        return rng.choice([word for word in WORDS if word != value])
    if kind.startswith(("list", "object")) or isinstance(value, list):
        return None
    if isinstance(value, float) or kind.startswith(("positive", "number")):
        return (value or 1.0) * rng.choice([0.25, 0.5])
    return (value or 1) + rng.choice([1, 2])


def changed_configs(config, rng):
    for usual, entry in KEYS.items():
        for key in [usual, *entry.get("also", [])]:
            changed = json.loads(json.dumps(config))
            place = changed.get("thinker_config", changed)
            place = place.get("text_config", place)
            *outer, name = key.split(".")
            if outer:
                place = place.setdefault(outer[0], {})
            if key != "model_type" and (value := other_than(place.get(name), entry["type"], rng)) is not None:
                place[name] = value
                yield key, changed
                # transformers takes a null for false, and not for the default.
                if "null" in entry["type"] and value is False:
                    place[name] = None
                    yield f"{key} as null", changed


def logits(folder):
    if newer_transformers.is_needed_for(folder):
        return newer_transformers.call("newer_transformers.logits", folder, list(range(10, 34)))
    model = load_language_model(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(input_ids=torch.arange(10, 34)[None]).logits


def cases(names):
    return [pytest.param(name, marks=[] if name in SAMPLE else pytest.mark.slow) for name in names]


def trained(name, tmp_path, trainer="megatron"):
    family, options = MODELS[name]
    model = tiny(family, **options)
    trainer = "slime" if family == "glm4" else trainer
    return model, as_trained(model, tmp_path / "run", "--trainer", trainer)


@pytest.mark.parametrize("name", cases(MODELS))
def test_a_changed_config(name, tmp_path):
    model, run = trained(name, tmp_path)
    other, expected = copy_of(model, tmp_path / "other"), logits(model)
    export = ["convert", "dist-to-hf", run, tmp_path / "out", "--dry-run", "--json", "--origin"]
    # A family that Megatron cannot quite compute says so for any config.
    usual = zoo(*export, model, status=None)
    assert usual.returncode == 0, usual.stderr
    unconfirmed = any("cannot confirm" in note for note in json.loads(usual.stdout)["notes"])
    silent, noticed = [], 0
    for key, config in changed_configs(json.loads((model / "config.json").read_text()), random.Random(13)):
        (other / "config.json").write_text(json.dumps(config))
        done = zoo(*export, other, status=None)
        export_tells = unconfirmed or (done.returncode, done.stdout, done.stderr) != (
            0,
            usual.stdout,
            usual.stderr,
        )
        verified = zoo("verify", model, other, "--weights-only", "--strict", status=None)
        if export_tells and verified.returncode != 0:
            noticed += 1
            continue
        try:
            has_effect = not torch.equal(logits(other), expected)
        except Exception:  # transformers refuses this config, so nobody gets a wrong model from it.
            has_effect = False
        if has_effect:
            silent.append((key, "verify" if export_tells else "export"))
    assert silent == []
    assert noticed > 20


def test_a_changed_argument(tmp_path):
    rng, unnoticed = random.Random(13), set(CATALOG["understood"])
    runs = [(name, "megatron") for name in [*SAMPLE, "deepseek_v4", "glm5_next"]] + [("deepseek_v4", "miles")]
    for name, trainer in runs:
        (tmp_path / name).mkdir(exist_ok=True)
        model, run = trained(name, tmp_path / name, trainer)
        args = read_args(run)
        export = ["convert", "dist-to-hf", run, tmp_path / "out", "--dry-run", "--origin", model]
        assert zoo_json(*export)["warnings"] == []
        for field in sorted(unnoticed):
            entry = CATALOG["understood"][field]
            spellings = [key for key in [*entry.get("also", []), field] if args.get(key) is not None] or [
                field
            ]
            value = args.get(spellings[0]) if args.get(spellings[0]) is not None else entry.get("default")
            change = dict.fromkeys(spellings, other_than(value, "", rng))
            if "opposite" in entry:
                change = {entry["opposite"]: args.get(entry["opposite"]) is False}
            if isinstance(entry.get("default"), list):
                change = {field: [2 * factor for factor in value]}
            if field == "moe_router_load_balancing_type":
                change = {field: "sinkhorn"}
            write_args(run, args | change)
            done = zoo(*export, status=None)
            if done.returncode == 2 or done.stderr:
                unnoticed.remove(field)
        shutil.rmtree(run)
    # These concern training, kernels or what the tensors show, or only help to read another argument.
    without_effect = {field for field, entry in CATALOG["understood"].items() if entry.get("when") == "Never"}
    # A larger vocabulary gets a note, and 0.21 saves the usual order of rows. Both have tests of their own.
    apart = {"vocab_size", "moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"}
    assert unnoticed - without_effect == apart
