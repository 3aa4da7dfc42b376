"""GPTQ against the paper's algorithm, run on transformers' activations."""

import functools
import json

import pytest
import torch

from support import assert_same, copy_of, read_hf, refused, tiny, write_hf, zoo, zoo_json
from test_forward import device, load  # noqa: F401

GROUP = 32
DENSE = dict(hidden_size=96, intermediate_size=160, num_hidden_layers=2, head_dim=16)
MOE = dict(hidden_size=64, moe_intermediate_size=32, num_hidden_layers=2)
LATENT = dict(q_lora_rank=32, kv_lora_rank=32, v_head_dim=16, intermediate_size=64)
DELTA = dict(linear_value_head_dim=16, shared_expert_intermediate_size=32)
SAMPLES = torch.randint(7, 200, (24, 64), generator=torch.Generator().manual_seed(1))


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def samples(tmp_path):
    return write_records(tmp_path / "samples.jsonl", [dict(input_ids=row) for row in SAMPLES.tolist()])


def gptq_options(file, length=64):
    return ["--int4", "--group-size", GROUP, "--method", "gptq", "--calibration", file, "--seq-len", length]


def gptq(hf, out, file, *options, length=64, on="cpu"):
    return zoo_json("quantize", hf, out, *gptq_options(file, length), "--device", on, "--no-sync", *options)[
        "calibration"
    ]


def dequantized(packed):
    plain = packed.with_name(packed.name + "-plain")
    zoo("dequantize", packed, plain, "--dtype", "float32", "--no-sync")
    return plain


def textbook_gptq(weight, inputs, scales):
    """Algorithm 1 of the paper, in activation order, on a fixed grid. Returns the steps, -8 to 7."""
    weight, hessian = weight.double().clone(), inputs.double().T @ inputs.double()
    order = hessian.diag().argsort(descending=True)
    damping = 0.01 * max(1, 8 * len(hessian) / len(inputs))
    hessian += damping * hessian.diag().mean() * torch.eye(len(hessian))
    weight, scales = weight[:, order], scales.double()[:, order]
    factor = torch.linalg.cholesky(torch.linalg.inv(hessian[order][:, order]), upper=True)
    steps = torch.zeros_like(weight)
    for column in range(weight.shape[1]):
        steps[:, column] = (weight[:, column] / scales[:, column]).round().clamp(-8, 7)
        miss = (weight[:, column] - steps[:, column] * scales[:, column]) / factor[column, column]
        weight[:, column:] -= miss[:, None] * factor[column, column:]
    return steps[:, order.argsort()]


@torch.no_grad()
def inputs_of(model, name):
    seen = []
    hook = model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(SAMPLES)
    hook.remove()
    return seen[0].flatten(0, -2)


def agreement(packed, plain, name, weight, inputs):
    scales = read_hf(packed)[f"{name}.weight_scale"].float().repeat_interleave(GROUP, dim=1)
    ours = (read_hf(plain)[f"{name}.weight"] / scales).round()
    return (ours == textbook_gptq(weight, inputs, scales)).float().mean()


def test_codes_are_the_papers_on_inputs_that_passed_the_quantized_layers(device, samples, tmp_path):  # noqa: F811
    hf, packed = tiny("qwen3", **DENSE), tmp_path / "int4"
    assert gptq(hf, packed, samples, on=device) == dict(
        tokens=SAMPLES.numel(), weights=14, fallbacks=[], input_scales=0, cache_scales=0
    )
    plain, model = dequantized(packed), load(hf)
    model.model.layers[0] = load(plain).model.layers[0].bfloat16().float()  # As an engine decodes it.
    for module in ("self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"):
        name = f"model.layers.1.{module}"
        weight, inputs = model.get_submodule(name).weight.detach(), inputs_of(model, name)
        assert agreement(packed, plain, name, weight, inputs) > 0.99, name
        assert agreement(packed, plain, name, weight, inputs.flip(1)) < 0.95, name


def test_an_expert_is_calibrated_on_its_own_tokens(device, samples, tmp_path):  # noqa: F811
    hf, packed = tiny("qwen3_moe", **MOE), tmp_path / "int4"
    gptq(hf, packed, samples, "--experts-only", on=device)
    plain, weights = dequantized(packed), {name: weight.float() for name, weight in read_hf(hf).items()}
    inputs, expert = inputs_of(load(hf), "model.layers.0.mlp"), "model.layers.0.mlp.experts.2"
    routed = (inputs @ weights["model.layers.0.mlp.gate.weight"].T).topk(2).indices.eq(2).any(-1)
    gate, up, down = (weights[f"{expert}.{part}_proj.weight"] for part in ("gate", "up", "down"))
    inner = torch.nn.functional.silu(inputs[routed] @ gate.T) * (inputs[routed] @ up.T)
    assert agreement(packed, plain, f"{expert}.up_proj", up, inputs[routed]) > 0.99
    assert agreement(packed, plain, f"{expert}.down_proj", down, inner) > 0.99
    assert agreement(packed, plain, f"{expert}.up_proj", up, inputs) < 0.97


@pytest.mark.parametrize(
    "family, config, options",
    [
        ("phi3", DENSE, ["--asymmetric"]),
        ("mixtral", dict(hidden_size=96, intermediate_size=32, num_hidden_layers=2), []),
        ("deepseek_v32", MOE | LATENT | dict(moe_intermediate_size=32), []),
        ("qwen3_5_moe", MOE | DELTA, []),
        ("gpt_oss", dict(hidden_size=64, intermediate_size=32, num_hidden_layers=2), ["--ignore=experts"]),
    ],
)
def test_every_kind_of_block_is_calibrated(family, config, options, samples, tmp_path):
    hf = tiny(family, **config)
    account = gptq(hf, tmp_path / "gptq", samples, *options)
    packed = [
        name for name in read_hf(tmp_path / "gptq") if name.endswith("weight_packed") and "mtp" not in name
    ]
    assert account["weights"] + len(account["fallbacks"]) == len(packed) > 2 * len(account["fallbacks"])


def test_starved_experts_get_mse_and_are_counted(samples, tmp_path):
    hf = tiny("qwen3_moe", **MOE)
    account = gptq(hf, tmp_path / "gptq", samples, "--samples", 1)
    zoo("quantize", hf, tmp_path / "mse", "--int4", "--group-size", GROUP, "--method", "mse", "--no-sync")
    ours, plain = read_hf(tmp_path / "gptq"), read_hf(tmp_path / "mse")
    same = {name for name in ours if name.endswith("_packed") and torch.equal(ours[name], plain[name])}
    assert same == {f"{name}_packed" for name in account["fallbacks"]}
    assert 0 < len(same) < 2 * 4 * 3 and account["tokens"] == 64


def test_a_note_says_when_the_text_is_too_short(samples, tmp_path):
    def notes(file, out, *more):
        account = zoo_json("quantize", tiny("llama", **DENSE), tmp_path / out, *gptq_options(file), *more)
        return " ".join(account["notes"])

    short = write_records(tmp_path / "short.jsonl", [{"input_ids": list(range(40))}])
    assert "40 tokens are few" in notes(short, "short")
    assert "are few" not in notes(samples, "long")
    assert "are few" not in notes(samples, "planned", "--dry-run")


def test_threads_do_not_change_the_codes(samples, tmp_path):
    for threads in (1, 3):
        gptq(tiny("qwen3_moe", **MOE), tmp_path / str(threads), samples, "--threads", threads)
    assert_same(read_hf(tmp_path / "1"), read_hf(tmp_path / "3"))


@functools.cache
def word_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(200)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def test_text_and_records_give_the_same_tokens_and_a_short_file_is_used_whole(tmp_path):
    hf, rows = copy_of(tiny("qwen3", **DENSE), tmp_path / "hf"), SAMPLES[:3, :50].tolist()
    word_tokenizer().save(str(hf / "tokenizer.json"))
    lines = [" ".join(f"w{token}" for token in row) for row in rows]
    (tmp_path / "text.txt").write_text("\n".join(lines))
    files = [
        write_records(tmp_path / "ids.jsonl", [dict(input_ids=row) for row in rows]),
        tmp_path / "text.txt",
        write_records(tmp_path / "records", [dict(text=line, id=1) for line in lines]),
        write_records(
            tmp_path / "chat.jsonl", [dict(messages=[dict(role="user", content=line)]) for line in lines]
        ),
    ]
    for index, file in enumerate(files):
        assert gptq(hf, tmp_path / str(index), file)["tokens"] == 150
        assert_same(read_hf(tmp_path / str(index)), read_hf(tmp_path / "0"))


@pytest.mark.parametrize(
    "content, saying",
    [
        (b"", "no text"),
        (b'{"input_ids": [1]}\n{"input_ids": [2\n', "line 2"),
        (b'{"input_ids": [1, 200]}\n', "token 200 is outside"),
        (b'{"id": 3}\n', "the record has no text"),
        (b'{"text": "hello"}\n', "no tokenizer.json"),
        (b"\x1f\x8b\x08\x00", "not UTF-8"),
    ],
)
def test_a_bad_calibration_file_is_refused(content, saying, tmp_path):
    file, out = tmp_path / "samples.jsonl", tmp_path / "out"
    file.write_bytes(content)
    refused("quantize", tiny("qwen3", **DENSE), out, *gptq_options(file), output=out, saying=saying)


def test_a_weight_with_nan_is_named(samples, tmp_path):
    hf, out, name = (
        copy_of(tiny("qwen3", **DENSE), tmp_path / "hf"),
        tmp_path / "out",
        "model.layers.1.mlp.up_proj.weight",
    )
    weights = read_hf(hf)
    weights[name][3, 5] = torch.nan
    refused("quantize", write_hf(hf, weights), out, *gptq_options(samples), output=out, saying=name)
