"""Small mistakes in the built-in mappings, and what `zoo verify` says of the checkpoints that they write."""

import json
import pickle
import re
import zipfile
from dataclasses import dataclass
from io import BytesIO

from support import MAPPINGS, ROOT, copy_of, dist_metadata, tiny, weights_dir, zoo, zoo_json

MEGATRONS_DEFAULTS = json.loads((ROOT / "src/megatron/arguments.json").read_text())["defaults"]
# Defaults on which no shape depends, so that a tiny model's config can do without the key.
OTHER_DEFAULTS = {
    "rope_theta": 20_000,
    "rope_local_base_freq": 20_000,
    "rms_norm_eps": 3e-6,
    "partial_rotary_factor": 1,
    "sliding_window": 2048,
    "query_pre_attn_scalar": 100,
    "routed_scaling_factor": 3,
    "index_topk": 1024,
    "hidden_act": "quick_gelu",
}
OTHER_WORDS = {"softmax": "sigmoid", "sigmoid": "softmax", "rope": "none", "RMSNorm": "LayerNorm"}
SWITCHES = """--qk-layernorm --add-qkv-bias --apply-layernorm-1p --rotary-interleaved --attention-output-gate
    --untie-embeddings-and-output-weights --use-rope-scaling --multi-latent-attention --quick-geglu""".split()


@dataclass
class Mutation:
    """A change to one mapping file: `old` at `start` becomes `new`. The config loses the key `without`."""

    file: str
    new: str
    old: str = ""
    start: int | None = None
    without: str | None = None

    def __str__(self):
        line = MAPPINGS[self.file].read_text()[: self.start].count("\n") + 1
        return f"{self.file}.zoo:{line}: {self.old} -> {self.new}" if self.old else self.new

    def write(self, family, folder):
        """The options that give zoo the changed mapping. Its files stand in for the built-in ones."""
        folder.mkdir()
        for name in files_of(family):
            text = MAPPINGS[name].read_text()
            if name == self.file and self.old:
                start = text.index(self.old) if self.start is None else self.start
                text = text[:start] + self.new + text[start + len(self.old) :]
            elif name == self.file:
                defined = re.escape(self.new.split("=")[0])
                text = re.sub(rf"(?m)^{defined}=.*\n", "", text) + f"{self.new}\n"
            (folder / f"{name}.zoo").write_text(text)
        return ["--mapping", folder / f"{family}.zoo"]


def files_of(name):
    lists = re.findall(r"(?m)^include (.*)$", MAPPINGS[name].read_text())
    return sorted({name}.union(*(files_of(other) for names in lists for other in names.split(", "))))


def other_value(value):
    if isinstance(value, list) and isinstance(value[0], int):
        return [1 - min(value[0], 1), *value[1:]]
    if isinstance(value, int | float):
        return value * 2
    return OTHER_WORDS.get(str(value))


def of_flags(family, trainer):
    """Each flag dropped or changed, and switches that the model must not have."""
    flags = zoo_json("args", tiny(family), "--trainer", trainer)["flags"]
    for flag, value in flags.items():
        if value != MEGATRONS_DEFAULTS.get(flag[2:].replace("-", "_")):
            yield Mutation(family, f"flag {flag} = null")
        if value is not True and other_value(value) is not None:
            yield Mutation(family, f"flag {flag} = {json.dumps(other_value(value))}")
    yield from (Mutation(family, f"flag {flag} = true") for flag in SWITCHES if flag not in flags)
    own = re.findall(r"(?m)^flag (--zoo-\S+) = true$", MAPPINGS[family].read_text())
    yield from (Mutation(family, f"flag {flag} = null") for flag in own)


def of_defaults(family):
    for key, value in OTHER_DEFAULTS.items():
        if any(f"default {key} " in MAPPINGS[name].read_text() for name in files_of(family)):
            yield Mutation(family, f"default {key} = {json.dumps(value)}", without=key)


def of_rules(name):
    """Each of Megatron's names changed, each mark dropped or moved, and each linear layer made stateless."""
    text = MAPPINGS[name].read_text()
    for pattern, new in [
        (r"(?<=<=> )([a-z][\w.]*)(?=[ \n])", r"other_\1"),
        (r"(?<=<=> )([\w.]+) (\[\w+\]) or ([\w.]+)", r"\3 \2 or \1"),
        (r" @(tp|etp|ep|vocab)\b", ""),
        (r"(?<=\[)([\w*]+) (@e?tp), (\w+)(?=\])", r"\1, \3 \2"),
        (r"(?<=\[)(\w+), ([\w*]+) (@e?tp)(?=\])", r"\1 \3, \2"),
        (r"gate:(\w) (@e?tp) \+ up:\w @e?tp", r"(gate:\1 + up:\1) \2"),
        (r"@etp", "@tp"),
        (r"(?<=  )linear(?= )", "param"),
        (r"extra_state core_attention", "extra_state other"),
    ]:
        for found in re.finditer(pattern, text):
            yield Mutation(name, found.expand(new), found[0], found.start())


def mutations(family, trainer):
    """Those of the language model. The towers' layouts are listed as not proved, whatever they are."""
    files = [name for name in files_of(family) if not re.search("tower|paddle|torchtitan", name)]
    rules = [mutation for name in files for mutation in of_rules(name)]
    return [*of_flags(family, trainer), *of_defaults(family), *rules]


def without_key(model, to, key):
    """A copy of a model whose config is silent on a setting, at any depth."""

    def prune(value):
        return {k: prune(v) for k, v in value.items() if k != key} if isinstance(value, dict) else value

    path = copy_of(model, to) / "config.json"
    path.write_text(json.dumps(prune(json.loads(path.read_text()))))
    return to


def contents(dist):
    """What a trainer would get from a checkpoint that zoo wrote, however its chunks are cut."""
    folder = weights_dir(dist)
    ranks = {path.parent.name: path for path in folder.glob("mp_rank_*/*.pt")}
    if not ranks:
        tensors = zoo_json("digest", dist, "--stored")["digest"]
        return tensors, sorted(dist_metadata(dist)), saved_args(folder / "common.pt")
    return {rank: path.read_bytes() for rank, path in ranks.items()}


def saved_args(path):
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        return vars(pickle.load(BytesIO(archive.read(name)))["args"])


def outcome(family, layout, mutation, folder, right):
    """`refused`, `no effect`, `FAIL`, `PASS` or `no verdict`. `right` is what the built-in mapping writes."""
    folder.mkdir()
    model, mapping, dist = tiny(family), mutation.write(family, folder / "mappings"), folder / "dist"
    if mutation.without:
        model = without_key(model, folder / "hf", mutation.without)
    if zoo("convert", "hf-to-dist", model, dist, "--no-sync", *layout, *mapping, status=None).returncode:
        return "refused"
    if mutation.without:
        zoo("convert", "hf-to-dist", model, folder / "right", "--no-sync", *layout)
        right = contents(folder / "right")
    if contents(dist) == right:
        return "no effect"
    done = zoo("verify", model, dist, "--seq-len", 12, "--device", "cpu", *mapping, status=None)
    return ["PASS", "FAIL", "no verdict"][done.returncode]
