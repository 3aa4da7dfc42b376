"""KL divergence from the original model of each way to quantize it, zoo's and llm-compressor's.

zoo dequantizes, and transformers computes the logits in float32, so only the weights' rounding counts.
The text is cut into windows of 512 tokens: every fifth is scored, and the others calibrate GPTQ.
"""

import argparse
import importlib.util
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512
SCORED = 8
CALIBRATING = 32
INT4 = "--int4 --group-size=64"
# zoo's options. A peer's are its scheme and its method.
RECIPES = {
    "int4": INT4,
    "int4-mse": f"{INT4} --method=mse",
    "int4-gptq": f"{INT4} --method=gptq",
    "nvfp4": "--nvfp4",
    "nvfp4-mse": "--nvfp4 --method=mse",
    "nvfp4-gptq": "--nvfp4 --method=gptq --no-input-scales",
    "fp8": "--fp8 --strategy=channel",
    "mxfp8": "--mxfp8",
    "int8": "--int8",
}
PEERS = {
    "llm-compressor-nvfp4": "NVFP4A16 data-free",
    "llm-compressor-nvfp4-gptq": "NVFP4A16 gptq",
}

LLM_COMPRESSOR = """
import json, sys, torch
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM
source, out, samples, scheme, method = sys.argv[1:]
if method == "data-free":
    model_free_ptq(source, out, scheme, ignore=["lm_head", "re:.*embed_tokens", "re:.*norm"], device="cpu")
    sys.exit()
rows = [torch.tensor(json.loads(line)) for line in open(samples)]
data = torch.utils.data.DataLoader([dict(input_ids=row, attention_mask=torch.ones_like(row)) for row in rows])
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
recipe = GPTQModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
oneshot(model=model, dataset=data, recipe=recipe, num_calibration_samples=len(rows))
model.save_pretrained(out, save_compressed=True)
"""


def pydoc_prose() -> str:
    """The paragraphs of Python's help topics that are not code, tables or headings, once each."""
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    prose = (" ".join(text.split()) for text in paragraphs if len(text) > 200 and text[0].isalpha())
    return "\n\n".join(dict.fromkeys(prose))


def cut(tokens: list[int]) -> tuple[list[list[int]], list[list[int]]]:
    """The windows to score, and those to calibrate on."""
    windows = [tokens[at : at + WINDOW] for at in range(0, len(tokens) - WINDOW + 1, WINDOW)]
    if len(windows) < SCORED + CALIBRATING:
        raise SystemExit(f"the text has {len(windows)} windows, and {SCORED + CALIBRATING} are needed")
    others = [window for index, window in enumerate(windows) if index % 5]
    return windows[::5][:SCORED], others[:CALIBRATING]


@torch.inference_mode()
def log_probabilities(folder: Path, windows: list[list[int]]) -> list[torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return [model(torch.tensor([window])).logits[0].log_softmax(-1) for window in windows]


def cpu_seconds(*command: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([str(word) for word in command], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zoo", default=os.environ.get("ZOO", "target/release/zoo"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a Hub id")
    parser.add_argument("--text", type=Path, help="default: the prose of Python's help topics")
    usual = [*RECIPES, *(PEERS if importlib.util.find_spec("llmcompressor") else [])]
    parser.add_argument("--only", nargs="+", choices=[*RECIPES, *PEERS], default=usual, metavar="RECIPE")
    args = parser.parse_args()

    source = Path(args.model)
    if not source.is_dir():
        wanted = ["*.json", "*.safetensors", "*.txt"]
        source = Path(snapshot_download(args.model, allow_patterns=wanted, ignore_patterns=["*/*"]))
    tokenizer = AutoTokenizer.from_pretrained(source)
    text = args.text.read_text() if args.text else pydoc_prose()
    scored, calibrating = cut(tokenizer(text, add_special_tokens=False)["input_ids"])
    original = log_probabilities(source, scored)

    print("| Recipe | KL | Top-1 agreement | CPU seconds |\n|---|---|---|---|")
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            packed, plain, samples = (Path(folder, name) for name in ("packed", "plain", "samples.jsonl"))
            samples.write_text("\n".join(map(json.dumps, calibrating)))
            if name in PEERS:
                peer = [sys.executable, "-c", LLM_COMPRESSOR]
                seconds = cpu_seconds(*peer, source, packed, samples, *PEERS[name].split())
            else:
                text_options = ["--calibration", samples, "--seq-len", WINDOW] * name.endswith("gptq")
                options = [*RECIPES[name].split(), *text_options, "--no-sync", "-q"]
                seconds = cpu_seconds(args.zoo, "quantize", source, packed, *options)
            cpu_seconds(args.zoo, "dequantize", packed, plain, "--dtype", "float32", "--no-sync", "-q")
            pairs = list(zip(original, log_probabilities(plain, scored), strict=True))
        kl = sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs) / SCORED
        top = sum(float((p.argmax(-1) == q.argmax(-1)).float().mean()) for p, q in pairs) / SCORED
        print(f"| {name} | {kl:.4f} | {top:.3f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
