"""What `zoo quantize` chooses, says and refuses."""

import json

import pytest
import torch

from support import FIXTURES, assert_same, copy_of, read_hf, refused, tiny, write_hf, zoo, zoo_json

QUANT = FIXTURES / "quant"
HF = QUANT / "hf"
LAYER = "model.layers.0"
Q = f"{LAYER}.self_attn.q_proj.weight"


def block_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def quantized_modules(folder):
    return {name.rsplit(".", 1)[0] for name in read_hf(folder) if ".weight_scale" in name}


def changed(source, to, change, **config):
    tensors = read_hf(source)
    change(tensors)
    return write_hf(copy_of(source, to, **config), tensors)


def with_stacked_experts(tensors):
    def stack(part):
        return torch.stack([tensors.pop(f"{LAYER}.mlp.experts.{e}.{part}_proj.weight") for e in range(2)])

    tensors[f"{LAYER}.mlp.experts.gate_up_proj"] = torch.cat([stack("gate"), stack("up")], 1)
    tensors[f"{LAYER}.mlp.experts.down_proj"] = stack("down")


def test_the_default_group_is_the_largest_that_divides(tmp_path):
    for options, group in [([], 64), (["--experts-only"], 128), (["--ignore", "o_proj"], 128)]:
        account = zoo_json("quantize", HF, tmp_path / "out", "--int4", "--force", *options)
        assert account["quantization"]["group_size"] == group
        assert block_of(tmp_path / "out")["config_groups"]["group_0"]["weights"]["group_size"] == group


def test_tp_sizes_follow_the_groups_and_blocks(tmp_path):
    def sizes(*options):
        account = zoo_json("quantize", HF, tmp_path / "out", "--dry-run", *options)["quantization"]
        return account["tp_sizes"], account["tp_sizes_with_expert_parallelism"]

    # 4 heads; o_proj has 192 columns, and an expert is 128 wide.
    assert sizes("--int4", "--group-size=32") == ([1, 2], [1, 2])
    assert sizes("--int4", "--group-size=64", "--experts-only") == ([1, 2], [1, 2, 4])
    assert sizes("--fp8", "--experts-only") == ([1], [1, 2, 4])
    assert sizes("--fp8", "--strategy=block") == ([], [])


@pytest.mark.parametrize(
    ("fixture", "options"),
    [
        ("int4-g128-experts", "--group-size 128 --is-symmetric"),
        ("int4-g32-all", r"--is-symmetric --ignore-rules re:.*lm_head.* re:.*norm.* re:.*mlp\.gate\..*"),
        ("fp8-block", "--strategy block --block-size 128 128 --max-workers 4"),
    ],
)
def test_slimes_command_lines_work(fixture, options, tmp_path):
    zoo("quantize", "--model-dir", HF, "--save-dir", tmp_path / "out", *options.split())
    assert_same(read_hf(tmp_path / "out"), read_hf(QUANT / fixture))


def test_slimes_spellings_bring_its_defaults_but_not_its_asymmetry(tmp_path):
    zoo("quantize", "--model-dir", HF, "--save-dir", tmp_path / "slime", "--int4")
    zoo("quantize", HF, tmp_path / "zoo", "--int4", "--experts-only", "--group-size=32")
    assert_same(read_hf(tmp_path / "slime"), read_hf(tmp_path / "zoo"))


def test_stacked_experts_are_written_one_by_one_unless_they_are_kept(tmp_path):
    source = changed(HF, tmp_path / "stacked", with_stacked_experts)
    zoo("quantize", source, tmp_path / "all", "--fp8", "--strategy=block")
    assert_same(read_hf(tmp_path / "all"), read_hf(QUANT / "fp8-block"))
    zoo("quantize", source, tmp_path / "kept", "--int4", "--ignore", "experts")
    assert_same(*({k: v for k, v in read_hf(f).items() if "mlp" in k} for f in (tmp_path / "kept", source)))
    assert f"{LAYER}.mlp.experts" in block_of(tmp_path / "kept")["ignore"]


@pytest.mark.parametrize("entry", ["o_proj", Q.replace("q_", "o_"), r"re:.*\.o_proj$", r"re:(?!.*mlp).*o_pr"])
def test_the_skip_list_is_what_was_left(entry, tmp_path):
    done = zoo(
        "quantize", HF, tmp_path / "out", "--fp8", "--strategy=block", "--ignore", entry, "no_such_layer"
    )
    assert "no_such_layer" in done.stdout + done.stderr
    block = block_of(tmp_path / "out")
    left = {"lm_head", "model.embed_tokens", f"{LAYER}.mlp.gate", f"{LAYER}.self_attn.o_proj"}
    assert set(block["modules_to_not_convert"]) == set(block["ignored_layers"]) == left
    assert len(quantized_modules(tmp_path / "out")) == 9


def test_a_stored_skip_list_may_use_pythons_lookahead(tmp_path):
    source = QUANT / "int4-g128-experts"
    for status, pattern in [(0, r"re:(?!.*\.experts\.)"), (1, r"re:(?!.*\.experts\.0\.)")]:
        block = block_of(source) | {"ignore": [pattern]}
        zoo("verify", copy_of(source, tmp_path / str(status), quantization_config=block), status=status)


@pytest.mark.parametrize(
    ("family", "chosen", "kept"),
    [
        (
            "qwen3_5_moe",
            ["mtp.layers.0.self_attn.q_proj", "in_proj_qkv", "out_proj", "shared_expert.up_proj"],
            ["visual", "mtp.fc", "in_proj_a", "in_proj_b", "conv1d", "shared_expert_gate", "mlp.gate"],
        ),
        (
            "deepseek_v32",
            ["kv_a_proj_with_mqa", "indexer.wq_b", "shared_experts"],
            ["weights_proj", "mlp.gate"],
        ),
    ],
)
def test_roles_decide(family, chosen, kept, tmp_path):
    zoo("quantize", tiny(family), tmp_path / "out", "--fp8", "--strategy=channel")
    modules, skipped = quantized_modules(tmp_path / "out"), block_of(tmp_path / "out")["ignore"]

    def has(names, part):
        return any(f".{part}." in f".{name}." for name in names)

    assert all(has(modules, part) and not has(skipped, part) for part in chosen)
    assert all(has(skipped, part) and not has(modules, part) for part in kept)


def test_unknown_tensors_are_copied_and_listed(tmp_path):
    extra = {"v_head.summary.weight": torch.randn(64, 256).bfloat16()}
    source = changed(HF, tmp_path / "hf", lambda tensors: tensors.update(extra))
    account = zoo_json("quantize", source, tmp_path / "out", "--int4", "--group-size=32")
    assert account["quantization"]["unknown"] == list(extra)
    assert_same(read_hf(tmp_path / "out"), read_hf(QUANT / "int4-g32-all") | extra)
    assert "v_head.summary" in block_of(tmp_path / "out")["ignore"]


def test_a_megatron_checkpoint_is_quantized_in_one_pass(tmp_path):
    zoo("convert", "hf-to-dist", HF, tmp_path / "dist", "--trainer=slime", "--ep=2")
    zoo("convert", "dist-to-hf", tmp_path / "dist", tmp_path / "fp8", "--fp8", "--strategy=block")
    assert_same(read_hf(tmp_path / "fp8"), read_hf(QUANT / "fp8-block"))
    zoo("quantize", tmp_path / "dist", tmp_path / "int4", "--qat", "--group-size=128")
    assert_same(read_hf(tmp_path / "int4"), read_hf(QUANT / "int4-g128-experts"))


@pytest.mark.parametrize("fixture", ["fp8-block", "int4-g32-all"])
def test_a_quantized_model_goes_to_megatron_in_one_pass(fixture, tmp_path):
    zoo("convert", "hf-to-dist", QUANT / fixture, tmp_path / "dist", "--trainer=slime", "--ep=2", "--etp=4")
    zoo("convert", "dist-to-hf", tmp_path / "dist", tmp_path / "back")
    zoo("dequantize", QUANT / fixture, tmp_path / "plain")
    assert_same(read_hf(tmp_path / "back"), read_hf(tmp_path / "plain"))
    assert "quantization_config" not in (tmp_path / "back" / "config.json").read_text()


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ("", "--int4"),
        ("--int4 --fp8", "--fp8"),
        ("--int4 --group-size 128", ["o_proj.weight", "128", "192"]),
        ("--int4 --group-size 0", "--group-size"),
        ("--int4 --ignore re:.*", "nothing"),
        ("--int4 --ignore re:(", "re:("),
        ("--int4 --ignore k_proj", ["k_proj.weight", "fused"]),
        ("--fp8 --ignore experts.1", ["experts.1.down_proj.weight", "fused"]),
        ("--int4 --method rtn --asymmetric", "minmax"),
        ("--int4 --method gptq", "--calibration"),
        ("--int4 --method mse --calibration text.txt", "gptq"),
        ("--int4 --strategy block", "--strategy"),
        ("--fp8 --group-size 32", "--group-size"),
        ("--fp8 --strategy channel --block-size 64 64", "--block-size"),
        ("--qat", "--group-size"),
        ("--qat --group-size 32 --method mse", "--qat"),
        ("--fp8 --vocab-size 5", "--vocab-size"),
    ],
)
def test_a_bad_request_is_refused(options, saying, tmp_path):
    refused("quantize", HF, tmp_path / "out", *options.split(), output=tmp_path / "out", saying=saying)


@pytest.mark.parametrize("options", ["--int4", "--int4 --method=mse", "--fp8", "--fp8 --strategy=tensor"])
@pytest.mark.parametrize(("name", "value"), [(Q, "nan"), (Q, "-inf"), ("model.norm.weight", "nan")])
def test_a_weight_that_is_not_finite_is_refused(name, value, options, tmp_path):
    source = changed(HF, tmp_path / "hf", lambda tensors: tensors[name].view(-1)[-3].fill_(float(value)))
    refused("quantize", source, tmp_path / "out", *options.split(), output=tmp_path / "out", saying=name)


def test_the_wrong_kind_of_source_is_refused(tmp_path):
    out = tmp_path / "out"
    refused("quantize", QUANT / "fp8-block", out, "--int4", output=out, saying="--requantize")
    refused("dequantize", HF, out, output=out, saying="not quantized")
    refused("quantize", tiny("llama"), out, "--int4", "--experts-only", output=out, saying="nothing")
    refused("quantize", tiny("llama"), out, "--int4", output=out, saying=["_proj.weight", "--group-size"])
    awq = copy_of(HF, tmp_path / "awq", quantization_config={"quant_method": "awq"})
    refused("dequantize", awq, out, output=out, saying="awq")


@pytest.mark.parametrize(
    ("fixture", "change"),
    [
        ("fp8-block", lambda t: t.pop(Q + "_scale_inv")),
        ("fp8-block", lambda t: t.pop(Q)),
        ("fp8-block", lambda t: t.update({Q + "_scale_inv": torch.ones(1, 1)})),
        ("fp8-block", lambda t: t[Q + "_scale_inv"].fill_(float("inf"))),
        ("fp8-channel", lambda t: t[Q].view(torch.uint8)[5, 5].fill_(0xFF)),
        ("int4-g32-all", lambda t: t.pop(Q + "_scale")),
        ("int4-g32-all", lambda t: t.pop(Q + "_packed")),
        ("int4-g32-all", lambda t: t[Q + "_shape"].fill_(-1)),
        ("int4-g32-all", lambda t: t.update({Q + "_scale": t[Q + "_scale"][:, :4]})),
        ("int4-g32-all", lambda t: t.update({Q + "_zero_point": torch.zeros(8, 24, dtype=torch.int32)})),
    ],
)
def test_a_damaged_quantized_weight_is_refused(fixture, change, tmp_path):
    source = changed(QUANT / fixture, tmp_path / "damaged", change)
    refused("dequantize", source, tmp_path / "out", output=tmp_path / "out", saying=Q)
