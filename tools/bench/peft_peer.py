"""PEFT's side of the merge benchmark: it makes the adapter, and merges it as its users do."""

import argparse
from pathlib import Path

import peft
import torch
import transformers

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def make(model: Path, out: Path, dora: bool) -> None:
    """An adapter needs only the shapes of its base."""
    with torch.device("meta"):
        base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=PROJECTIONS, use_dora=dora)
        adapted = peft.get_peft_model(base, config)
    torch.manual_seed(0)
    trained = {name: value.shape for name, value in adapted.named_parameters() if value.requires_grad}
    state = {name: 0.02 * torch.randn(shape) + ("magnitude" in name) for name, shape in trained.items()}
    adapted.save_pretrained(out, state_dict=state, save_embedding_layers=False)


def merge(model: Path, adapter: Path, out: Path) -> None:
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["make", "merge"])
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--adapter", type=Path)
    parser.add_argument("--dora", action="store_true")
    args = parser.parse_args()
    if args.action == "make":
        make(args.model, args.out, args.dora)
    else:
        merge(args.model, args.adapter, args.out)


if __name__ == "__main__":
    main()
