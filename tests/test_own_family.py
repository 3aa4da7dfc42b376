"""A family that only a mapping file knows, with names of its own: merging into it, and quantizing it."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

import test_merge_bridge as bridge
from support import copy_of, read_dist, read_hf, refused, tiny, write_hf, zoo, zoo_json

E, RANK, SCALE = 4, 2, 1.5
HEAD = "zoo 1\nfamily okapi for megatron\ninclude qwen3_moe\n"
SHARDED = """<=> experts.experts.linear_fc1.weight [E @ep, gate:X @etp + up:X @etp, H],
    down: experts.experts.linear_fc2.weight [E @ep, H, X @etp]"""
SPLIT = "gate: bank.[E].wg.weight [X, H], up: bank.[E].wu.weight [X, H], down: bank.[E].wd.weight [H, X]"
# Transposed, and in turns of 4 rows of up and 4 of gate.
STACKED = "bank.w_in [E, H, Turns*(up:4 + gate:4)], down: bank.w_out [E, Turns*4, H]"
OKAPI = f"""{HEAD}
variant ffn = "sparse_block", "ffn"
let Turns = X / 4

block qkv {{
  linear q: wq.weight [G*R*D, H], k: wk.weight [G*D, H], v: wv.weight [G*D, H]
    <=> linear_qkv.weight [G*(q:R*D + k:D + v:D) @tp, H]
}}

block mixture {{
  under {{ffn}} <=> mlp {{
    router gate.weight <=> router.weight [E, H]
    expert {SPLIT.replace("X", "Turns*4")} or {STACKED} {SHARDED.replace("X", "Turns*4")}
  }}
}}
"""
LOADERS = """
let loaders.fused_modules = ["wq wk wv", "wg wu"]
let loaders.kv_modules = ["wk", "wv"]
let loaders.expert_modules = ["bank"]
let loaders.loaded_prefixes = ["model.embed_tokens core.embed_tokens"]
let loaders.skipped_modules = ["output"]
"""
NAMES = dict(q_proj="wq", k_proj="wk", v_proj="wv", gate_proj="wg", up_proj="wu", down_proj="wd")


def in_turns(gate, up):
    """The rows of `w_in`, before it is transposed."""
    return torch.stack([up.unflatten(-2, (-1, 4)), gate.unflatten(-2, (-1, 4))], -3).flatten(-4, -2)


def stacked(tensors):
    tensors = dict(tensors)
    for bank in {name.removesuffix(".0.wg.weight") for name in tensors if name.endswith(".0.wg.weight")}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{bank}.{expert}.{part}.weight") for expert in range(E)])
            for part in ["wg", "wu", "wd"]
        )
        tensors |= {f"{bank}.w_in": in_turns(gate, up).mT, f"{bank}.w_out": down.mT}
    return tensors


def save_base(folder, tensors):
    return write_hf(copy_of(tiny("qwen3_moe"), folder, model_type="okapi"), tensors)


def save_mapping(folder, text):
    (folder / "okapi.zoo").write_text(text)
    return ["--mapping", folder / "okapi.zoo"]


def save_adapter(folder, tensors, **config):
    folder.mkdir()
    tensors = {f"base_model.model.{key}": tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config |= dict(peft_type="LORA", r=RANK, lora_alpha=RANK * SCALE, peft_version="0.22.0")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def weights():
    """Okapi's, in f32 and with experts one by one."""

    def renamed(name):
        name = name.replace(".mlp.experts.", ".sparse_block.bank.").replace(".mlp.", ".sparse_block.")
        return re.sub(r"\w+_proj", lambda found: NAMES.get(found[0], found[0]), name)

    return {renamed(name): tensor.float() for name, tensor in read_hf(tiny("qwen3_moe")).items()}


def random_factors(gate):
    """For each expert: A of gate and up, B of each, and A and B of down."""
    torch.manual_seed(0)
    width, hidden = gate.shape
    shapes = [(RANK, hidden), (width, RANK), (width, RANK), (RANK, width), (hidden, RANK)]
    return [torch.randn(E, *shape) for shape in shapes]


def packed(module, a, b):
    """As PEFT keeps the factors of all experts."""
    return {
        f"{module}.lora_A.weight": a.flatten(0, 1),
        f"{module}.lora_B.weight": b.permute(1, 2, 0).flatten(1),
    }


def assert_merged(base, adapter, expected, *options):
    out = base.parent / "merged"
    done = zoo("merge", "lora", base, adapter, out, "--dtype", "f32", *options)
    torch.testing.assert_close(read_hf(out), expected, check_dtype=False, atol=1e-5, rtol=0)
    return done


@pytest.mark.parametrize("store", [dict, stacked])
@pytest.mark.parametrize("form", ["one by one", "stacked", "whole"])
def test_an_adapter_reaches_the_experts_in_any_form(form, store, weights, tmp_path):
    stored, loaded = "model.layers.1.sparse_block.bank", "model.layers.1.ffn.bank"
    a, b_gate, b_up, a_down, b_down = random_factors(weights[f"{stored}.0.wg.weight"])
    expected, factors, config = dict(weights), {}, {}
    for part, left, right in [("wg", b_gate, a), ("wu", b_up, a), ("wd", b_down, a_down)]:
        for expert in range(E):
            name, module = f"{stored}.{expert}.{part}.weight", f"{loaded}.{expert}.{part}"
            expected[name] = weights[name] + SCALE * left[expert] @ right[expert]
            factors |= {f"{module}.lora_A.weight": right[expert], f"{module}.lora_B.weight": left[expert]}
    if form == "stacked":
        factors = packed(f"{loaded}.base_layer", a, in_turns(b_gate, b_up)) | packed(loaded, a_down, b_down)
        config = dict(target_parameters=["bank.w_out", "bank.w_in"], target_modules=["absent"])
    elif form == "whole":
        factors = {f"{loaded}.{name}": stacked(expected)[f"{stored}.{name}"] for name in ["w_in", "w_out"]}
        config = dict(modules_to_save=["layers.1.ffn.bank"])
    base, adapter = save_base(tmp_path / "base", store(weights)), tmp_path / "adapter"
    save_adapter(adapter, factors, **config)
    assert_merged(base, adapter, store(expected), *save_mapping(tmp_path, OKAPI))


def test_three_stacked_tensors_go_by_the_mappings_order(weights, tmp_path):
    apart = "up: bank.u [E, X, H], gate: bank.g [E, X, H], down: bank.d [E, H, X]".replace("X", "Turns*4")
    bank, expected, factors = "model.layers.1.sparse_block.bank", dict(weights), {}
    a, b_gate, b_up, a_down, b_down = random_factors(weights[f"{bank}.0.wg.weight"])
    for depth, (part, left, right) in enumerate([("wd", b_down, a_down), ("wg", b_gate, a), ("wu", b_up, a)]):
        factors |= packed(bank + ".base_layer" * depth, right, left)
        for expert in range(E):
            name = f"{bank}.{expert}.{part}.weight"
            expected[name] = weights[name] + SCALE * left[expert] @ right[expert]
    adapter = save_adapter(tmp_path / "adapter", factors, target_parameters=["d", "g", "u"])
    mapping = save_mapping(tmp_path, OKAPI.replace(STACKED, apart))
    done = assert_merged(save_base(tmp_path / "base", weights), adapter, expected, *mapping)
    assert "the mapping's order counts: u, g, d" in done.stderr


@pytest.mark.parametrize(
    ("form", "parameters"),
    [
        (STACKED, ["w_in", "w_out"]),
        ("down: bank.d [E, H, Turns*4], bank.gu [E, gate:Turns*4 + up:Turns*4, H]", ["d", "gu"]),
        ("up: bank.u [E, Turns*4, H], gate: bank.g [E, Turns*4, H], down: bank.d [E, H, Turns*4]", "ugd"),
    ],
)
def test_a_bridge_adapter_keeps_every_pair_of_stacked_experts(form, parameters, weights, tmp_path):
    mapping = save_mapping(tmp_path, OKAPI.replace(STACKED, form))
    tensors = dict(weights)
    for bank in {name.removesuffix(".0.wg.weight") for name in weights if name.endswith(".0.wg.weight")}:
        g, u, d = (
            torch.stack([tensors.pop(f"{bank}.{expert}.{part}.weight") for expert in range(E)])
            for part in ["wg", "wu", "wd"]
        )
        forms = dict(w_in=in_turns(g, u).mT, w_out=d.mT, gu=torch.cat([g, u], 1), g=g, u=u, d=d)
        tensors |= {f"{bank}.{name}": forms[name] for name in parameters}
    base, merged, export = save_base(tmp_path / "base", tensors), tmp_path / "merged", tmp_path / "peft"
    pairs, sums = bridge.factors(read_dist(bridge.to_dist(base, tmp_path / "dist", *mapping))[0])
    zoo("convert", "dist-to-hf", bridge.save(tmp_path / "run", pairs), export, "--origin", base, *mapping)
    config = json.loads((export / "adapter_config.json").read_text())
    assert {f"bank.{name}" for name in parameters} <= set(config["target_parameters"])
    zoo("merge", "lora", base, export, merged, "--dtype", "f32", *mapping)
    actual = read_dist(bridge.to_dist(merged, tmp_path / "result", *mapping))[0]
    torch.testing.assert_close(actual, sums, atol=1e-5, rtol=0)


def test_a_mapping_with_one_form_takes_the_usual_others(tmp_path):
    """It names neither `mlp` nor stacked experts, and transformers has both in memory."""
    forms = SPLIT.replace("bank", "experts").replace("wg", "w1").replace("wu", "w3").replace("wd", "w2")
    rules = f"router gate.weight <=> router.weight [E, H]\nexpert {forms} {SHARDED}"
    block = f"block mixture {{ under block_sparse_moe <=> mlp {{\n{rules}\n}} }}"
    text = HEAD.replace("qwen3_moe", "mixtral") + block
    base = copy_of(tiny("mixtral"), tmp_path / "base", model_type="okapi")
    experts = "model.layers.0.{}.experts"
    expected, stored = read_hf(base), experts.format("block_sparse_moe")
    a, b_gate, b_up, *_ = random_factors(expected[f"{stored}.0.w1.weight"])
    for part, left in [("w1", b_gate), ("w3", b_up)]:
        for expert in range(E):
            name = f"{stored}.{expert}.{part}.weight"
            expected[name] = expected[name] + SCALE * left[expert] @ a[expert]
    factors = packed(experts.format("mlp"), a, torch.cat([b_gate, b_up], 1))
    adapter = save_adapter(tmp_path / "adapter", factors, target_parameters=["gate_up_proj"])
    assert_merged(base, adapter, expected, *save_mapping(tmp_path, text))


def test_the_usual_forms_never_overrule_the_mapping(tmp_path):
    """The usual names, with up before gate. Nothing says what one expert's `gate_proj` is here."""
    forms = "experts.gate_up_proj [E, up:X + gate:X, H], down: experts.down_proj [E, H, X]"
    mapping = save_mapping(tmp_path, f"{HEAD}block experts {{ expert {forms} {SHARDED} }}")
    tensors = read_hf(tiny("qwen3_moe"))
    for experts in {name.split(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{expert}.{part}_proj.weight") for expert in range(E)])
            for part in ["gate", "up", "down"]
        )
        tensors |= {f"{experts}.gate_up_proj": torch.cat([up, gate], 1), f"{experts}.down_proj": down}
    a, b, *_ = random_factors(gate[0])
    module, out = "model.layers.0.mlp.experts.0.gate_proj", tmp_path / "out"
    adapter = save_adapter(tmp_path / "adapter", packed(module, a[:1], b[:1]))
    base = save_base(tmp_path / "base", tensors)
    refused("merge", "lora", base, adapter, out, *mapping, output=out, saying="nothing in the base matches")


def test_interleaved_experts_that_are_stored_one_by_one(tmp_path):
    """GPT-OSS has gate and up in turns in memory, however its files have them."""
    tensors = {}
    for name, tensor in read_hf(tiny("gpt_oss")).items():
        experts, _, parameter = name.rpartition(".")
        if not experts.endswith("experts"):
            tensors[name] = tensor
            continue
        end, rows = ("bias", tensor) if parameter.endswith("bias") else ("weight", tensor.mT)
        parts = dict(down=rows) if "down" in parameter else dict(gate=rows[:, ::2], up=rows[:, 1::2])
        for part, each in parts.items():
            tensors |= {f"{experts}.{expert}.{part}_proj.{end}": each[expert] for expert in range(E)}
    base = write_hf(copy_of(tiny("gpt_oss"), tmp_path / "base"), tensors)
    experts = "model.layers.0.mlp.experts"
    a, b_gate, b_up, *_ = random_factors(tensors[f"{experts}.0.gate_proj.weight"])
    for part, left in [("gate", b_gate), ("up", b_up)]:
        for expert in range(E):
            name = f"{experts}.{expert}.{part}_proj.weight"
            tensors[name] = tensors[name] + SCALE * left[expert] @ a[expert]
    factors = packed(experts, a, torch.stack([b_gate, b_up], 2).flatten(1, 2))
    assert_merged(
        base, save_adapter(tmp_path / "adapter", factors, target_parameters=["gate_up_proj"]), tensors
    )


def quantized(weights, folder, text, *options):
    base, out = save_base(folder / "base", weights), folder / "out"
    mapping = save_mapping(folder, text)
    account = zoo_json("quantize", base, out, "--fp8", "--strategy", "tensor", *mapping, *options)
    block = json.loads((out / "config.json").read_text())["quantization_config"]
    return read_hf(out), block["modules_to_not_convert"], account


@pytest.mark.parametrize("loaders", [LOADERS, ""])
def test_fused_modules_share_a_scale_if_the_mapping_lists_them(loaders, weights, tmp_path):
    tensors, _, _ = quantized(stacked(weights), tmp_path, OKAPI + loaders)
    for parent, parts in [
        ("self_attn", "wq wk wv"),
        ("sparse_block.bank.2", "wg wu"),
        ("self_attn", "o_proj"),
    ]:
        names = [f"model.layers.1.{parent}.{part}.weight" for part in parts.split()]
        largest = torch.stack([weights[name].abs().max() for name in names])
        assert len(largest.unique()) == len(names)
        expected = (largest.max().expand_as(largest) if loaders else largest) / 448
        torch.testing.assert_close(torch.cat([tensors[f"{name}_scale"] for name in names]), expected)


def test_the_skip_list_has_the_loaders_names(weights, tmp_path):
    _, skipped, _ = quantized(weights, tmp_path, OKAPI + LOADERS, "--ignore", "layers.0.*.bank")
    bank = "model.layers.0.sparse_block.bank"
    routers = [name.removesuffix(".weight") for name in weights if name.endswith(".gate.weight")]
    experts = [f"{bank}.{expert}.{part}" for expert in range(E) for part in ["wg", "wu", "wd"]]
    others = ["output", "lm_head", "model.embed_tokens", "core.embed_tokens", bank]
    assert sorted(skipped) == sorted(others + routers + experts)


def test_a_tower_of_its_own_stays_unquantized(weights, tmp_path):
    text = f"{OKAPI}block limits {{ section audio {{ linear ear.proj.weight [H, H] }} }}\n"
    hidden = len(weights["model.norm.weight"])
    tensors, skipped, account = quantized(weights | {"ear.proj.weight": torch.eye(hidden)}, tmp_path, text)
    assert torch.equal(tensors["ear.proj.weight"], torch.eye(hidden))
    assert "ear.proj" in skipped and not any("does not know" in note for note in account["notes"])


@pytest.mark.parametrize("entry", ["wk", "bank.1", "wd"])
def test_a_fused_module_of_its_own_is_not_split(entry, weights, tmp_path):
    base, out = save_base(tmp_path / "base", weights), tmp_path / "out"
    options = ["--fp8", *save_mapping(tmp_path, OKAPI + LOADERS), "--ignore", entry]
    refused("quantize", base, out, *options, output=out, saying="one fused module")


@pytest.mark.parametrize("line", ['fused_modules = "wq wk"', "kv_modules = [1]", 'loaded_prefixes = ["a."]'])
def test_a_malformed_list_is_refused(line, weights, tmp_path):
    base, out = save_base(tmp_path / "base", weights), tmp_path / "out"
    options = ["--fp8", *save_mapping(tmp_path, f"{OKAPI}let loaders.{line}\n")]
    refused("quantize", base, out, *options, output=out, saying=line.split()[0])


def test_a_misspelt_fused_module_is_named(weights, tmp_path):
    *_, account = quantized(weights, tmp_path, f'{OKAPI}let loaders.fused_modules = ["wq wk wx"]\n')
    assert any("fused_modules has wx" in note for note in account["notes"])


def test_a_value_of_the_mappings_own_is_not_taken_for_a_loaders_list(tmp_path):
    def quantize(name, line):
        mapping = tmp_path / f"{name}.zoo"
        mapping.write_text(f"zoo 1\nfamily llama for megatron\ninclude llama\n{line}\n")
        return "quantize", tiny("llama"), tmp_path / name, "--fp8", "--strategy=tensor", "--mapping", mapping

    zoo(*quantize("plain", ""))
    zoo(*quantize("own", 'let skipped_modules = ["o_proj"]\nflag --seed = len(skipped_modules)'))
    assert (tmp_path / "own/config.json").read_text() == (tmp_path / "plain/config.json").read_text()
    command = quantize("wrong", 'let loaders.skipped_modules = ["o_proj"]')
    refused(*command, output=tmp_path / "wrong", saying="o_proj, which would be quantized")
