"""The judges of tools/engine-judge, and what it means that an output is served as its account says."""

import json
import shlex
import subprocess
import sys
from contextlib import ExitStack

from support import ROOT, ZOO, read_hf, zoo

JUDGES = ROOT / "tools" / "engine-judge"
HARDWARE = {"a GPU": "--gpu", "a Blackwell GPU": "--blackwell"}
# transformers has no class for these with an output layer.
OWN_CODE = ["joyai_llm_flash", "kimi_k2", "mimo", "muse_glimmer_text", "qwen3_asr", "step3p5"]
UNKNOWN_TO_SGLANG = ["exaone4_5", "internvl", "qwen2_5_omni"]
# vLLM has a draft for these only on a GPU.
NO_DRAFT_ON_A_CPU = ["deepseek_v4"]


class Judges(ExitStack):
    """One process for each engine, started when it is first needed: imports take longer than jobs."""

    def __init__(self, python):
        super().__init__()
        self.python = python
        self.processes = {}

    def start(self, engine):
        python = sys.executable if engine == "transformers" else self.python
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        process = subprocess.Popen([python, JUDGES / f"{engine}_judge.py", "-"], text=True, **pipes)
        return self.enter_context(process)

    def verdict(self, engine, *job):
        """The line that starts with PASS or FAIL."""
        if engine not in self.processes:
            self.processes[engine] = self.start(engine)
        process, printed = self.processes[engine], ""
        print(shlex.join(map(str, job)), file=process.stdin, flush=True)
        for line in process.stdout:
            if line.startswith(("PASS: ", "FAIL: ")):
                return line.strip()
            printed += line
        raise AssertionError(f"the judge of {engine} ended with no verdict:\n{printed}")


def has_mtp(model):
    config = json.loads((model / "config.json").read_text())
    depth = config.get("text_config", config).get("num_hidden_layers")
    starts = ("mtp.", "model.mtp", f"model.layers.{depth}.", f"model.language_model.layers.{depth}.")
    return any(name.startswith(starts) for name in read_hf(model))


def cure_of(limit):
    """As options of the engine's judge."""
    return limit["flag"] or (limit["hardware"] and HARDWARE[limit["hardware"]])


def disagreements(judges, model, limits):
    """Where the judges contradict `limits`, the account's `serving`.

    Each engine must load `model` with just the flags that are named. It must fail where a limit has no flag,
    and without any one flag.
    """
    plain = model.with_name(f"{model.name}-plain")
    zoo("dequantize", model, plain, "--no-sync")
    options = dict(vllm=["--zoo", ZOO], sglang=["--reference", plain], transformers=["--reference", plain])
    model_type = json.loads((model / "config.json").read_text())["model_type"]
    uses = [("vllm", False)] + [("sglang", False)] * (model_type not in UNKNOWN_TO_SGLANG)
    if model_type not in OWN_CODE:
        uses += [("transformers", False)]
    if has_mtp(plain):
        uses += [(engine, True) for engine, _ in uses if engine != "transformers"]
        if model_type in NO_DRAFT_ON_A_CPU:
            uses.remove(("vllm", True))

    found = []
    for engine, draft in uses:
        own = [limit for limit in limits if limit["engine"] == engine]
        of_model = [cure_of(limit) for limit in own if not limit["draft_only"]]
        of_draft = [cure_of(limit) for limit in own if limit["draft_only"]]
        if draft and None in of_model:
            continue  # There is no model to draft for.
        named, given = (of_draft, of_model + of_draft) if draft else (of_model, of_model)
        trials = [(given, None not in named)]
        trials += [([other for other in given if other != cure], False) for cure in named if cure]
        for cures, passes in trials:
            job = [*options[engine], *["--draft"] * draft, *" ".join(filter(None, cures)).split()]
            verdict = judges.verdict(engine, model, *job)
            if verdict.startswith("PASS") != passes:
                found.append(f"{engine}{' draft' * draft} {cures}: {verdict}")
    return found
