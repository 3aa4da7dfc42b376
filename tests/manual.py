"""Finds and runs the manual's examples."""

import os
import re
import subprocess

from support import ROOT, ZOO


def blocks(page, language="sh"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def run(script, folder):
    script = 'zoo() { "$ZOO" "$@"; }\n' + script.replace("cargo run --release --", "zoo")
    env = os.environ | {"ZOO": ZOO}
    done = subprocess.run(["bash", "-euc", script], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, script + done.stdout + done.stderr
    return done.stdout
