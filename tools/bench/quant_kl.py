"""KL divergence of each INT4 method from the original model, as a share of rtn's.

zoo quantizes and dequantizes; transformers computes the logits, in float32. The text is cut into
windows of 512 tokens: every fifth is scored, and the others calibrate GPTQ.
"""

import argparse
import json
import os
import resource
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512
SCORED = 8
CALIBRATING = 32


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
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--methods", nargs="+", default=["minmax", "mse", "gptq"], help="rtn always runs")
    parser.add_argument("--asymmetric", action="store_true", help="for every method but rtn")
    args = parser.parse_args()

    source = Path(args.model)
    if not source.is_dir():
        wanted = ["*.json", "*.safetensors", "*.txt"]
        source = Path(snapshot_download(args.model, allow_patterns=wanted, ignore_patterns=["*/*"]))
    tokenizer = AutoTokenizer.from_pretrained(source)
    text = args.text.read_text() if args.text else pydoc_prose()
    scored, calibrating = cut(tokenizer(text, add_special_tokens=False)["input_ids"])
    original = log_probabilities(source, scored)

    print("| Method | KL | Share of rtn | Top-1 agreement | CPU seconds |\n|---|---|---|---|---|")
    divergences: dict[str, float] = {}
    for method in dict.fromkeys(["rtn", *args.methods]):
        with tempfile.TemporaryDirectory() as folder:
            packed, plain, samples = (Path(folder, name) for name in ("int4", "plain", "samples.jsonl"))
            options = ["--int4", "--method", method, "--group-size", args.group_size, "--no-sync", "-q"]
            if method == "gptq":
                lines = (json.dumps({"text": tokenizer.decode(window)}) for window in calibrating)
                samples.write_text("\n".join(lines))
                options += ["--calibration", samples, "--samples", CALIBRATING, "--seq-len", WINDOW]
            if args.asymmetric and method != "rtn":
                options.append("--asymmetric")
            seconds = cpu_seconds(args.zoo, "quantize", source, packed, *options)
            cpu_seconds(args.zoo, "dequantize", packed, plain, "--dtype", "float32", "--no-sync", "-q")
            pairs = list(zip(original, log_probabilities(plain, scored), strict=True))
        kl = divergences[method] = sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs) / SCORED
        top = sum(float((p.argmax(-1) == q.argmax(-1)).float().mean()) for p, q in pairs) / SCORED
        print(
            f"| {method} | {kl:.4f} | {kl / divergences['rtn']:.3f} | {top:.3f} | {seconds:.1f} |", flush=True
        )


if __name__ == "__main__":
    main()
