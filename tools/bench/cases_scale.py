"""Planning and one part of DeepSeek-V3, and time against the number of tensors."""

from harness import Bench, Command

LAYOUTS = {"plain": "", "TP 8, PP 4, EP 32": "--tp=8 --pp=4 --ep=32 --etp=1", "expert TP 8": "--tp=8"}


def case_deepseek(bench: Bench) -> None:
    """All of DeepSeek-V3 in FP8, as files of holes."""
    model = bench.model("deepseek_v3", 61, sparse=True)
    command: Command = [bench.zoo, "convert", "hf-to-dist", model, bench.out, "--trainer=slime", "--no-sync"]
    for name, options in LAYOUTS.items():
        bench.within(f"DeepSeek-V3: plan, {name}", [*command, "--dry-run", *options.split()], 2.0, 300)
    bench.alone("DeepSeek-V3: part 200 of 512", [*command, "--part=200/512"], 1024)


def case_many_tensors(bench: Bench) -> None:
    """92,000 tensors against 9,000, all tiny, with 256 open files at most."""

    def convert(layers: int) -> Command:
        sizes = {"hidden_size": 64, "head_dim": 8, "moe_intermediate_size": 16, "vocab_size": 256}
        model = bench.model("moe", layers, sparse=True, **sizes)
        limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"]
        return [
            *limited,
            bench.zoo,
            "convert",
            "hf-to-dist",
            model,
            bench.out,
            "--trainer=slime",
            "--no-sync",
        ]

    bench.against("ten times the tensors", convert(240), "a tenth", convert(24), limit=12)
