#!/usr/bin/env python3
"""Install zoo in each way that it is shipped, outside the checkout, and use every install on a real model.

The wheel is built from the working tree; the crate package and the git URLs hold what is committed.
All share one Cargo target folder, so that the dependencies compile once.
"""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*command: str | Path, cwd: Path) -> None:
    print("$", *command, flush=True)
    subprocess.run(command, cwd=cwd, check=True)


def from_wheel(home: Path) -> None:
    run(sys.executable, "-m", "venv", home, cwd=home)
    run(home / "bin/pip", "wheel", "--no-deps", "--wheel-dir", home, ROOT, cwd=home)
    (wheel,) = home.glob("zoo-*.whl")
    run(home / "bin/pip", "install", "--no-index", wheel, cwd=home)


def from_crate(home: Path) -> None:
    run("cargo", "package", "--locked", "--no-verify", cwd=ROOT)
    name = "zoo-" + tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    with tarfile.open(Path(os.environ["CARGO_TARGET_DIR"], "package", f"{name}.crate")) as crate:
        crate.extractall(home, filter="data")
    run("cargo", "install", "--locked", "--root", home, "--path", home / name, cwd=home)


def from_git(home: Path) -> None:
    run("git", "clone", "--quiet", ROOT, home / "clone", cwd=home)
    run("cargo", "install", "--locked", "--root", home, "--git", (home / "clone").as_uri(), "zoo", cwd=home)


def from_git_by_pip(home: Path) -> None:
    run(sys.executable, "-m", "venv", home, cwd=home)
    run(home / "bin/pip", "install", f"git+{ROOT.as_uri()}", cwd=home)


WAYS: dict[str, Callable[[Path], None]] = {
    "wheel": from_wheel,
    "pip-git": from_git_by_pip,
    "crate": from_crate,
    "git": from_git,
}
# These environments have no PyTorch.
MODULE = """
import pathlib, sys, zoo
assert pathlib.Path(zoo.__file__).with_name("_native.pyi").exists()
assert zoo.verify(sys.argv[1], "dist", weights_only=True).passed
assert zoo.Layout(zoo.open("dist"), "slime", tp=3).rank(tp=2).pieces()
"""


def use(home: Path, model: str) -> None:
    for command in [
        ["convert", "hf-to-dist", model, "dist", "--tp", "3", "--no-sync"],
        ["verify", model, "dist"],
        ["convert", "dist-to-hf", "dist", "back", "--no-sync"],
        ["verify", model, "back", "--weights-only"],
        ["quantize", model, "int4", "--int4", "--group-size", "64", "--no-sync"],
        ["verify", model, "int4"],
    ]:
        run(home / "bin/zoo", *command, cwd=home)
    if (home / "bin/python").exists():
        run(home / "bin/python", "-c", MODULE, model, cwd=home)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WAYS, action="append", help="one way to install; may be repeated")
    parser.add_argument("--model", default=SMOLLM2, help="a folder or Hub id of SmolLM2-135M")
    args = parser.parse_args()
    model = str(Path(args.model).resolve()) if Path(args.model).exists() else args.model
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
    os.environ["CARGO_TARGET_DIR"] = str(target.resolve())

    failed = False
    for way in args.only or WAYS:
        start = time.monotonic()
        with tempfile.TemporaryDirectory(prefix=f"zoo-{way}-") as home:
            try:
                WAYS[way](Path(home))
                use(Path(home), model)
            except subprocess.CalledProcessError as error:
                print(f"FAIL {way}: {error}", flush=True)
                failed = True
            else:
                print(f"PASS {way}, in {time.monotonic() - start:.0f} s", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
