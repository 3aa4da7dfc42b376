"""Derive the list of Megatron's arguments from its own parser.

Run it in an environment that has the newest megatron-core (Python 3.12, no GPU), and read the difference:

    python tools/megatron_arguments.py > src/megatron/arguments.json

A new argument under "defaults" is unknown to zoo, and gets a warning wherever a run changes it, until
src/megatron/megatron.yaml says what it means or that it is harmless.
"""

import argparse
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

# The parser's groups that say how to run, and nothing about the model. A group that is not here may shape it.
HARMLESS_GROUPS = {
    "checkpointing",
    "data and dataloader",
    "dataloader",
    "distributed init",
    "fault injector",
    "fault tolerance",
    "In-process restart",
    "inference",
    "learning rate and weight decay",
    "logging",
    "mixed precision",
    "msc",
    "offline distillation: cached logits loading",
    "offline distillation: teacher logits saving",
    "options",
    "profiling",
    "regularization",
    "rerun engine",
    "rl",
    "RNG and initialization",
    "sft",
    "straggler",
    "tokenizer",
    "training",
    "Transformer-Engine",
    "Triton autotune policy",
    "validation",
    "varlen dataset",
    "vision",
    "workload inspector",
}


def plain(value: Any) -> Any:
    """A default as JSON. Enums, dtypes and functions have none."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return None


def derive() -> dict[str, Any]:
    from megatron.core import __version__
    from megatron.core.transformer import MLATransformerConfig
    from megatron.training import arguments

    parser = arguments.add_megatron_arguments(argparse.ArgumentParser())
    defaults, harmless, fields_of_flags = {}, set(), {}
    for group in parser._action_groups:
        for action in group._group_actions:
            if group.title in HARMLESS_GROUPS:
                harmless.add(action.dest)
            else:
                defaults[action.dest] = plain(parser.get_default(action.dest))
            odd = [flag for flag in action.option_strings if flag[2:].replace("-", "_") != action.dest]
            fields_of_flags.update(dict.fromkeys(odd, action.dest))

    # Megatron-Bridge saves the config's own fields, of which some have no flag.
    for field in dataclasses.fields(MLATransformerConfig):
        if field.name not in harmless:
            defaults.setdefault(field.name, plain(field.default))

    # A run also keeps its state in `args`: its rank, the samples seen and the like.
    for path in Path(arguments.__file__).parent.rglob("*.py"):
        harmless.update(re.findall(r"\bargs\.(\w+) \+?= ", path.read_text()))

    return {
        "version": __version__.partition("+")[0],
        "defaults": defaults,
        "harmless": sorted(harmless - set(defaults)),
        "fields_of_flags": fields_of_flags,
    }


if __name__ == "__main__":
    print(json.dumps(derive(), indent=1, sort_keys=True))
