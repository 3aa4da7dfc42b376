"""A `Layout`: what ranks load, where their pieces lie, and what `to_hf` makes of their parameters."""

import itertools
import json
import warnings

import pytest
import torch

import zoo as module
from engine_models import engine_model
from manual import blocks
from support import assert_same, copy_of, read_hf, tiny, usual_tp, zoo, zoo_json
from test_legacy import FIXTURE, megatron_ranks, models, weights
from test_module import bytes_read
from tiny_families import FAMILIES

QKV = "decoder.layers.0.self_attention.linear_qkv.weight"
pytestmark = pytest.mark.filterwarnings("ignore::zoo.ModelWarning")


def whole_parameters(model, trainer, device="cpu"):
    layout = module.Layout(model, trainer)
    return {name: tensor for name, tensor in layout.rank().load(device) if name in layout.parameters()}


def test_the_manual(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    copy_of(tiny("qwen3_moe"), tmp_path / "Qwen3-30B-A3B")
    exec("\n".join(blocks("docs/weight-sync.md", "python")[1:4]), {})
    assert "lm_head.weight torch.Size" in capsys.readouterr().out


def test_each_rank_is_the_one_that_megatron_lm_saved(torch_device):
    layout, saved = (
        module.Layout(module.open(FIXTURE / "hf"), "slime", tp=2, pp=2),
        models(FIXTURE / "megatron"),
    )
    for tp, pp in itertools.product(range(2), repeat=2):
        theirs = weights_of(saved[f"mp_rank_{tp:02}_{pp:03}", "model"])
        assert_same({name: t.cpu() for name, t in layout.rank(tp, pp).load(torch_device)}, theirs)


def weights_of(state):
    return weights({name: tensor for name, tensor in state.items() if tensor is not None})


@pytest.mark.parametrize(
    "family, config, sizes",
    [
        ("qwen3_moe", {}, dict(tp=2, pp=2, ep=2, etp=1)),
        pytest.param("qwen3_moe", {}, dict(tp=2, pp=2, ep=2, etp=2), marks=pytest.mark.slow),
        pytest.param(
            "deepseek_v3", dict(num_nextn_predict_layers=1), dict(pp=2, ep=2), marks=pytest.mark.slow
        ),
        pytest.param("qwen3_next", {}, dict(tp=2, pp=2, ep=2, etp=2), marks=pytest.mark.slow),
        pytest.param("llama", dict(tie_word_embeddings=True), dict(pp=2, virtual=2), marks=pytest.mark.slow),
    ],
)
def test_each_rank_is_the_one_that_megatron_core_holds(tmp_path, family, config, sizes):
    hf, theirs = megatron_ranks(tmp_path, family, config, sizes)
    layout = module.Layout(hf, "megatron", **{name.replace("virtual", "vpp"): n for name, n in sizes.items()})
    for (folder, key), state in models(theirs).items():
        at = dict(zip(["tp", "pp", "ep"], map(int, folder.split("_")[2:]), strict=False))
        ours = dict(layout.rank(**at, vpp=int(key.removeprefix("model") or 0)).load())
        state = {name.replace(".transformer_layer.", ".mtp_model_layer."): it for name, it in state.items()}
        assert_same(weights(ours, torch.float32), weights_of(state))


def test_a_rank_reads_only_its_bytes():
    rank = module.Layout(tiny("qwen3", vocab_size=65536), "slime", tp=2, pp=2).rank(tp=1, pp=1)
    dict(rank.load())
    before = bytes_read()
    held = sum(tensor.nbytes for _, tensor in rank.load())
    assert held <= bytes_read() - before < 1.05 * held


def test_a_quantized_source_loads_as_its_values(tmp_path):
    zoo("quantize", engine_model("qwen3_moe", tmp_path / "hf"), tmp_path / "fp8", "--fp8")
    zoo("dequantize", tmp_path / "fp8", tmp_path / "plain")
    ranks = [module.Layout(tmp_path / it, "slime", tp=2, ep=2).rank(tp=1, ep=1) for it in ("fp8", "plain")]
    assert_same(*(dict(rank.load()) for rank in ranks))


def trainers_of(model):
    for trainer in ("megatron", "slime", "bridge", "miles"):
        try:
            module.Layout(model, trainer)
        except module.Error as error:
            assert trainer in str(error)
        else:
            yield trainer


@pytest.mark.parametrize("family", FAMILIES)
def test_shards_go_back_gathered_and_in_pieces(family):
    """What ranks load is proved above and by Bridge, so this holds the way back to the model's own files."""
    model = module.open(tiny(family))
    stored = read_hf(tiny(family))
    trainers = list(trainers_of(model))
    assert trainers
    for trainer in trainers:
        layout = module.Layout(model, trainer, tp=usual_tp(family))
        expected = {name: tensor for name, tensor in stored.items() if name not in layout.left_out}
        ranks = [layout.rank(tp) for tp in range(layout.tp)]
        states = [dict(rank.load()) for rank in ranks]
        gathered = {name: layout.join(name, [state[name] for state in states]) for name in states[0]}
        sent = dict(layout.to_hf(gathered, whole=True))
        assert_same({name: it.to(stored[name].dtype) for name, it in sent.items()}, expected)

        filled = {}
        for rank, state in zip(ranks, states, strict=True):
            for name, pieces in rank.pieces().items():
                for piece in pieces:
                    whole = filled.setdefault(piece.name, torch.zeros_like(stored[piece.name]))
                    values = piece.of_shard(state[name])
                    values = (values.float() + 1 if piece.minus_one else values).to(whole.dtype)
                    whole.view(-1)[piece.indices()] = values
                    assert torch.equal(piece.of_hf(whole), values)
                    assert not piece.box or torch.equal(whole[piece.box].flatten(), values.flatten())
        # The rest are the checkpoint's second names for a tensor.
        assert all(
            any(torch.equal(expected[n], it) for it in filled.values()) for n in expected.keys() - filled
        )
        assert_same(filled, {name: expected[name] for name in filled})


def test_a_tensor_is_a_view_where_rows_only_move():
    hf = tiny("qwen3_moe")
    parameters = whole_parameters(hf, "slime")
    memory = {tensor.untyped_storage().data_ptr() for tensor in parameters.values()}
    sent = module.Layout(hf, "slime").to_hf(parameters)
    copied = {name.split(".")[-2] for name, it in sent if it.untyped_storage().data_ptr() not in memory}
    assert copied == {"q_proj", "k_proj", "v_proj"}


def test_what_is_held_back_survives_the_reuse_of_its_memory():
    hf = tiny("deepseek_v3")
    parameters, sent, buffer = whole_parameters(hf, "slime"), {}, torch.empty(1 << 20, dtype=torch.uint8)

    def gathered():
        for name, tensor in parameters.items():
            yield (
                f"module.module.{name}",
                buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor),
            )

    for name, tensor in module.Layout(hf, "slime").to_hf(gathered()):
        sent[name] = tensor.clone()
    assert_same(sent, read_hf(hf))
    order = [name.split(".")[-2] for name in sent]
    assert all(
        "kv_a_proj_with_mqa" in order[at - 1 : at + 2] for at, name in enumerate(order) if name == "q_a_proj"
    )


@pytest.mark.parametrize(
    "family, lacking",
    [
        ("deepseek_v3", "layers.0.self_attention.linear_q_down_proj.weight"),
        ("qwen3_5_moe", "linear_fc1.weight1"),
    ],
)
def test_an_incomplete_update_fails_at_its_end(family, lacking):
    layout, parameters = module.Layout(tiny(family), "slime"), whole_parameters(tiny(family), "slime")
    some = {name: tensor for name, tensor in parameters.items() if not name.endswith(lacking)}
    with pytest.raises(module.Error, match=f"incomplete.*{lacking}"):
        list(layout.to_hf(some))
    assert list(layout.to_hf(parameters, whole=True))


def test_wrong_parameters_are_refused():
    layout, parameters = module.Layout(tiny("qwen3"), "slime", tp=2), whole_parameters(tiny("qwen3"), "slime")
    whole = parameters[QKV]
    assert len(list(layout.to_hf({QKV: whole}))) == 3
    for pairs, saying in [
        ([(QKV.replace("0", "9"), whole)], "has no parameter"),
        ([(QKV, whole), (QKV, whole)], "twice"),
        ([(QKV, whole.chunk(2)[0])], "gather its shards"),
    ]:
        with pytest.raises(module.Error, match=saying):
            list(layout.to_hf(pairs))
    with pytest.raises(module.Error, match="lacks"):
        list(layout.to_hf({QKV: whole}, whole=True))
    for wrong in [dict(tp=2), dict(pp=1), dict(tp=-1), dict(ep=1), dict(vpp=1)]:
        with pytest.raises(module.Error):
            layout.rank(**wrong)
    with pytest.raises(module.Error):
        module.Layout(tiny("qwen3"), "slime", tp=5)
    with pytest.raises(module.Error, match="bitsandbytes"):
        list(layout.to_hf(parameters, {"quant_method": "bitsandbytes"}))


SCHEMES = {
    "fp8": "--fp8",
    "ue8m0": "--fp8 --scale-fmt ue8m0",
    "channel": "--fp8 --strategy channel",
    "tensor": "--fp8 --strategy tensor",
    "compressed": "--fp8 --container compressed-tensors",
    "int4": "--int4",
    "experts": "--int4 --group-size 32 --experts-only",
    "asymmetric": "--int4 --asymmetric",
    "int8": "--int8",
    "mxfp8": "--mxfp8",
    "mxfp4": "--mxfp4",
    "nvfp4": "--nvfp4",
}
QUANTIZED = [("qwen3_moe", scheme) for scheme in SCHEMES]
QUANTIZED += itertools.product(["deepseek_v3", "qwen3_5_moe"], ["fp8", "int4", "nvfp4"])


@pytest.mark.parametrize("family, scheme", QUANTIZED)
def test_quantized_weights_have_the_bytes_of_zoo_quantize(tmp_path, family, scheme, torch_device):
    hf, out = engine_model(family, tmp_path / "hf"), tmp_path / "out"
    zoo_json("quantize", hf, out, *SCHEMES[scheme].split(), "--device=cpu", "--no-sync")
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    parameters = whole_parameters(hf, "megatron", torch_device)
    # By the config alone, and then by the tensors of the engine's checkpoint.
    for model, given in [(hf, parameters), (out, iter(parameters.items()))]:
        layout = module.Layout(model, "megatron")
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            sent = dict(layout.to_hf(given, config, whole=True))
        on_host = torch_device == "cuda" and scheme in ("asymmetric", "int8")
        assert any("the CPU does the work" in str(it.message) for it in heard) == on_host
        assert {tensor.device.type for tensor in sent.values()} == {torch_device}
        expected = {name: t for name, t in read_hf(out).items() if name not in layout.left_out}
        assert_same({name: tensor.cpu() for name, tensor in sent.items()}, expected)


@pytest.mark.parametrize("scheme", ["fp8", "tensor", "int4", "mxfp8", "nvfp4"])
def test_a_nan_is_not_quantized(tmp_path, scheme, torch_device):
    hf = engine_model("qwen3", tmp_path / "hf")
    zoo("quantize", hf, tmp_path / "out", *SCHEMES[scheme].split(), "--no-sync")
    config, layout = module.open(tmp_path / "out").quantization_config, module.Layout(hf, "slime")
    parameters = whole_parameters(hf, "slime", torch_device)
    parameters["decoder.layers.1.mlp.linear_fc2.weight"][200, 300] = torch.nan
    with pytest.raises(module.Error, match=r"layers\.1\.mlp\.down_proj"):
        list(layout.to_hf(parameters, config))
    assert list(layout.to_hf(whole_parameters(hf, "slime", torch_device), config))
