"""Per-rank files of a family that only its mapping file knows, against shares that torch cuts here."""

import itertools
import json

import pytest
import torch

from support import assert_same, read_dist, read_hf, refused, write_hf, zoo
from test_legacy import FILE, blank_origin, load, models, weights

LAYERS, HIDDEN, VOCAB, EXPERTS = 4, 8, 10, 4
# The rows of each part of a Mamba-2 mixer's two fused weights, in the order that they have in memory.
IN_PROJ = {"z": 12, "x": 12, "B": 4, "C": 4, "dt": 2}
CONV = {"x": 12, "B": 4, "C": 4}

# It includes nothing, and its rules name the parts in another order than memory has them.
MAPPING = """zoo 1
family okapi for megatron
let H = config.hidden_size
flag --num-layers = config.num_hidden_layers
block model {
  embedding embed.weight <=> embedding.word_embeddings.weight [10 @vocab, H]
  for l in config.num_hidden_layers {
    under layers.{l} <=> decoder.layers.{l @pp} {
      under mixer {
        linear in_proj.weight [z:12 + x:12 + B:4 + C:4 + dt:2, H]
          <=> dt: in_proj.weight.dt [2 @tp, H], x: in_proj.weight.x [12 @tp, H],
              z: in_proj.weight.z [12 @tp, H], B: in_proj.weight.B [4 @tp, H], C: in_proj.weight.C [4 @tp, H]
        bias conv1d.bias [x:12 + B:4 + C:4]
          <=> x: conv1d.bias.x [12 @tp], B: conv1d.bias.B [4 @tp], C: conv1d.bias.C [4 @tp]
        linear out_proj.weight [H, 12 @tp]
      }
      expert experts.[4].weight [6, H] <=> mlp.experts.experts.linear_fc1.weight [4 @ep, 6 @etp, H]
    }
  }
  norm norm.weight <=> decoder.final_layernorm.weight [H]
  param value.weight <=> value_head.weight [1, H]
  section audio {
    for b in 2 {
      under audio.blocks.{b} <=> audio_model.blocks.{b @stack} {
        linear k: k.weight [4, H], v: v.weight [6, H] <=> k: kv.weight.k [4 @tp, H], v: kv.weight.v [6 @tp, H]
      }
    }
    param audio.query <=> audio_model.query [3, H]
  }
}
"""
DECLARATIONS = """
parts mixer.in_proj.weight = z, x, B, C, dt
parts conv1d.bias = x, B, C
parts kv.weight = v, k
memory audio_model.blocks = audio_model.encoder
stage value_head = last
"""


@pytest.fixture
def hf(tmp_path):
    shapes = {"embed.weight": [VOCAB, HIDDEN], "norm.weight": [HIDDEN], "value.weight": [1, HIDDEN]}
    shapes["audio.query"] = [3, HIDDEN]
    for layer in range(LAYERS):
        shapes[f"layers.{layer}.mixer.in_proj.weight"] = [sum(IN_PROJ.values()), HIDDEN]
        shapes[f"layers.{layer}.mixer.conv1d.bias"] = [sum(CONV.values())]
        shapes[f"layers.{layer}.mixer.out_proj.weight"] = [HIDDEN, 12]
        shapes |= {f"layers.{layer}.experts.{expert}.weight": [6, HIDDEN] for expert in range(EXPERTS)}
    for block in range(2):
        shapes |= {
            f"audio.blocks.{block}.k.weight": [4, HIDDEN],
            f"audio.blocks.{block}.v.weight": [6, HIDDEN],
        }
    folder = tmp_path / "hf"
    folder.mkdir()
    config = {"model_type": "okapi", "hidden_size": HIDDEN, "num_hidden_layers": LAYERS}
    (folder / "config.json").write_text(json.dumps(config))
    return write_hf(folder, {name: torch.randn(shape) for name, shape in shapes.items()})


def mapped(tmp_path, text):
    (tmp_path / "okapi.zoo").write_text(text)
    return ["--mapping", tmp_path / "okapi.zoo"]


def expected(whole, sizes, tp, pp, ep, virtual):
    """What one model chunk of one rank holds."""

    def cut(tensor, axis=0):
        return tensor.chunk(sizes["tp"], axis)[tp]

    def fused(tensor, parts):
        return torch.cat([cut(part) for part in tensor.split(list(parts.values()))])

    block, blocks = virtual * sizes["pp"] + pp, sizes["virtual"] * sizes["pp"]
    held = {}
    for local, layer in enumerate(torch.arange(LAYERS).chunk(blocks)[block].tolist()):
        ours, theirs = f"decoder.layers.{local}", f"layers.{layer}"
        held[f"{ours}.mixer.in_proj.weight"] = fused(whole[f"{theirs}.mixer.in_proj.weight"], IN_PROJ)
        held[f"{ours}.mixer.conv1d.bias"] = fused(whole[f"{theirs}.mixer.conv1d.bias"], CONV)
        held[f"{ours}.mixer.out_proj.weight"] = cut(whole[f"{theirs}.mixer.out_proj.weight"], 1)
        for number, expert in enumerate(torch.arange(EXPERTS).chunk(sizes["ep"])[ep].tolist()):
            shares = whole[f"{theirs}.experts.{expert}.weight"].chunk(sizes["etp"])
            held[f"{ours}.mlp.experts.linear_fc1.weight{number}"] = shares[tp % sizes["etp"]]
    embedding = cut(torch.cat([whole["embed.weight"], torch.zeros(128 * sizes["tp"] - VOCAB, HIDDEN)]))
    if block == 0:
        held |= {"embedding.word_embeddings.weight": embedding, "audio_model.query": whole["audio.query"]}
        for index in range(2):
            parts = [cut(whole[f"audio.blocks.{index}.{part}.weight"]) for part in "vk"]
            held[f"audio_model.encoder.{index}.kv.weight"] = torch.cat(parts)
    if block == blocks - 1:
        held["decoder.final_layernorm.weight"] = whole["norm.weight"]
        held["value_head.weight"] = whole["value.weight"]
        held |= {"output_layer.weight": embedding} if blocks > 1 else {}
    return held


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1, 1), (2, 1, 1, 2, 1), (2, 2, 2, 2, 1), (2, 2, 2, 1, 2), (1, 4, 4, 1, 1)], ids=str
)
def test_a_new_section_and_new_parts_give_each_rank_its_share(tmp_path, hf, sizes):
    sizes = dict(zip(("tp", "pp", "ep", "etp", "virtual"), sizes, strict=True))
    mapping, ranks, whole = mapped(tmp_path, MAPPING + DECLARATIONS), tmp_path / "ranks", read_hf(hf)
    options = [f"--{name}={size}" for name, size in sizes.items() if name != "virtual"]
    if sizes["virtual"] > 1:
        options += ["--", "--num-virtual-stages-per-pipeline-rank", sizes["virtual"]]
    zoo("convert", "hf-to-dist", hf, ranks, *mapping, "--format=legacy", *options)

    written = models(ranks)
    processes = range(sizes["tp"] * sizes["ep"])
    files = {(rank % sizes["tp"], rank // sizes["etp"] % sizes["ep"]) for rank in processes}
    for (tp, ep), pp, virtual in itertools.product(files, range(sizes["pp"]), range(sizes["virtual"])):
        folder = f"mp_rank_{tp:02}" + f"_{pp:03}" * (sizes["pp"] > 1) + f"_{ep:03}" * (sizes["ep"] > 1)
        model = written.pop((folder, f"model{virtual}" if sizes["virtual"] > 1 else "model"))
        assert_same(weights(model), expected(whole, sizes, tp, pp, ep, virtual))
        assert "decoder.layers.0.mixer.in_proj._extra_state" in model
        assert ("audio_model.encoder.1.kv._extra_state" in model) == (pp + virtual == 0)
    assert not written

    origin = blank_origin(hf, tmp_path / "origin")
    zoo("convert", "dist-to-hf", ranks, tmp_path / "back", *mapping, "--origin", origin)
    assert_same(read_hf(tmp_path / "back"), whole)


def test_parts_of_unknown_order_are_refused_in_rank_files_only(tmp_path, hf):
    out, ranks = tmp_path / "out", tmp_path / "ranks"
    zoo("convert", "hf-to-dist", hf, ranks, *mapped(tmp_path, MAPPING + DECLARATIONS), "--format=legacy")
    mapping = mapped(tmp_path, MAPPING + DECLARATIONS.replace("parts mixer.in_proj", "# "))
    saying = ["layers.0.mixer.in_proj.weight", "parts in_proj.weight = dt, x, z, B, C"]
    refused("convert", "hf-to-dist", hf, out, *mapping, "--format=legacy", output=out, saying=saying)
    refused("convert", "dist-to-hf", ranks, out, *mapping, output=out, saying=saying)
    zoo("convert", "hf-to-dist", hf, out, *mapping, "--tp=2")
    rows = torch.stack(
        [read_hf(hf)[f"layers.{layer}.mixer.in_proj.weight"][12:24] for layer in range(LAYERS)]
    )
    assert torch.equal(read_dist(out)[0]["decoder.layers.mixer.in_proj.weight.x"], rows)


@pytest.mark.parametrize(
    "names, is_known", [(("key", "value"), True), (("alpha", "beta"), False), (("a.0", "a.1"), False)]
)
def test_some_of_the_built_in_parts_must_come_in_their_order(tmp_path, hf, names, is_known):
    text = MAPPING.replace("kv.weight.k", f"kv.weight.{names[0]}").replace(
        "kv.weight.v", f"kv.weight.{names[1]}"
    )
    mapping, out = mapped(tmp_path, text + DECLARATIONS.replace("parts kv", "# ")), tmp_path / "out"
    command = ["convert", "hf-to-dist", hf, out, *mapping, "--format=legacy"]
    if not is_known:
        refused(*command, output=out, saying=f"parts kv.weight = {names[0]}, {names[1]}")
        return
    zoo(*command)
    held = models(out)["mp_rank_00", "model"]["audio_model.encoder.1.kv.weight"]
    assert torch.equal(held, torch.cat([read_hf(hf)[f"audio.blocks.1.{part}.weight"] for part in "kv"]))


@pytest.mark.parametrize("parameter", ["kv.weight", "kv.w", "kv.in_proj_weight"])
def test_a_query_and_a_key_are_joined_as_the_first_release_did(tmp_path, hf, parameter):
    text = MAPPING.replace("kv.weight.k", f"{parameter}.key").replace("kv.weight.v", f"{parameter}.query")
    mapping, out = mapped(tmp_path, text + DECLARATIONS.replace("parts kv", "# ")), tmp_path / "out"
    zoo("convert", "hf-to-dist", hf, out, *mapping, "--format=legacy")
    held = models(out)["mp_rank_00", "model"][f"audio_model.encoder.1.{parameter}"]
    assert torch.equal(held, torch.cat([read_hf(hf)[f"audio.blocks.1.{part}.weight"] for part in "vk"]))
    zoo("convert", "dist-to-hf", out, tmp_path / "back", *mapping)
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))


def test_names_of_the_mappings_own_are_numbered_by_stage_and_rank(tmp_path, hf):
    names = "memory decoder.layers = trunk\nmemory experts.experts = experts.local_experts.[E]\n"
    mapping, ranks = mapped(tmp_path, MAPPING + DECLARATIONS + names), tmp_path / "ranks"
    zoo("convert", "hf-to-dist", hf, ranks, *mapping, "--format=legacy", "--pp=2", "--ep=2")
    model, module = (
        models(ranks)["mp_rank_00_001_001", "model"],
        "trunk.1.mlp.experts.local_experts.1.linear_fc1",
    )
    assert torch.equal(model[f"{module}.weight"], read_hf(hf)["layers.3.experts.3.weight"])
    assert f"{module}._extra_state" in model
    zoo("convert", "dist-to-hf", ranks, tmp_path / "back", *mapping)
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))


@pytest.mark.parametrize(
    "right, wrong, saying",
    [
        ("dt [2 @tp, H]", "dt [2, H @tp]", "does not fit below"),
        ("out_proj.weight [H, 12 @tp]", "out_proj.weight [H @tp, 12 @tp]", "two axes"),
        ("linear_fc1.weight [4 @ep,", "[4 @ep].linear_fc1.weight [", "stands in a key"),
        ("stage value_head = last", "memory value_head.weight = audio_model.query", "two tensors named"),
        ("parts kv.weight = v, k", "parts kv.weight = v, w", "in which order"),
    ],
)
def test_what_ranks_cannot_hold_is_refused(tmp_path, hf, right, wrong, saying):
    mapping, out = mapped(tmp_path, (MAPPING + DECLARATIONS).replace(right, wrong)), tmp_path / "out"
    sizes = ["--format=legacy", "--tp=2", "--ep=2"]
    refused("convert", "hf-to-dist", hf, out, *mapping, *sizes, output=out, saying=saying)


EXPERT = "decoder.layers.0.mlp.experts.linear_fc1.weight"


@pytest.mark.parametrize(
    "change, saying",
    [
        (lambda model: model.pop(f"{EXPERT}1"), "expert 3: no file holds"),
        (lambda model: model.update({f"{EXPERT}2": model[f"{EXPERT}1"]}), f"knows {EXPERT}2"),
        (lambda model: model.pop("audio_model.encoder.1.kv.weight"), "tensor rank 1"),
        (
            lambda model: model.update({"audio_model.encoder.1.kv.weight": torch.zeros(6, 8)}),
            "calls for [5, 8]",
        ),
    ],
)
def test_a_share_that_is_missing_or_surplus_is_refused(tmp_path, hf, change, saying):
    mapping, ranks, out = mapped(tmp_path, MAPPING + DECLARATIONS), tmp_path / "ranks", tmp_path / "out"
    zoo("convert", "hf-to-dist", hf, ranks, *mapping, "--format=legacy", "--tp=2", "--ep=2", "--etp=1")
    for path in ranks.glob(f"release/mp_rank_01_*/{FILE}"):
        saved = load(path)
        change(saved["model"])
        torch.save(saved, path)
    refused("convert", "dist-to-hf", ranks, out, *mapping, output=out, saying=saying)
