"""Megatron checkpoints whose saved settings differ from the real ones in a chosen way."""

import argparse
import json
import pickle
import shutil
import types

import torch
import yaml

from support import ROOT, weights_dir, zoo

FLAGS = ROOT / "src" / "megatron"
CATALOG = yaml.safe_load((FLAGS / "megatron.yaml").read_text())
# What Megatron 0.21's parser gives when it is given nothing.
PARSER = json.loads((FLAGS / "arguments.json").read_text())


class _NamesForClasses(pickle.Unpickler):
    """Enums and dtypes become their names, so that Megatron need not be imported."""

    def find_class(self, module, name):
        if module in ("argparse", "collections", "builtins"):
            return super().find_class(module, name)
        return name if module == "torch" else lambda *_: name


def read_args(root):
    reader = types.SimpleNamespace(Unpickler=_NamesForClasses, load=pickle.load, __name__="pickle")
    return vars(torch.load(weights_dir(root) / "common.pt", pickle_module=reader, weights_only=False)["args"])


def write_args(root, args):
    common = {"args": argparse.Namespace(**args), "checkpoint_version": 3.0, "iteration": 0}
    torch.save(common, weights_dir(root) / "common.pt")
    return root


def with_args(root, to, **changes):
    return write_args(shutil.copytree(root, to), read_args(root) | changes)


def as_trained(model, to, *options):
    """A checkpoint of this model as Megatron 0.21 would save it: all of its args, and no config."""
    zoo("convert", "hf-to-dist", model, to, "--no-sync", *options)
    shutil.rmtree(weights_dir(to) / "origin")
    defaults = dict.fromkeys(PARSER["harmless"]) | PARSER["defaults"]
    # The config class has these, and the parser does not.
    for field in ("num_moe_experts", "beta_fast", "beta_slow"):
        del defaults[field]
    return write_args(to, defaults | read_args(to))
