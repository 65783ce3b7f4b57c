"""Runs a script plainly, and then under the command, healthy and faulty. One process spares the imports.

Its arguments: the rules, the script, and the script's own. It leaves what came of each run in a file.
"""

import contextlib
import io
import json
import os
import sys
import time
from pathlib import Path

import torch

from ampexplore import cli
from ampexplore.monitor.as_main import run_as_main
from ampexplore.monitor.settings import following_rules

rules, script, *arguments = sys.argv[1:]
rank = os.environ.get("RANK", "0")
with following_rules(rules):
    run_as_main(script, ["healthy", *arguments], False)
plain, outcomes = torch.load(f"weights{rank}.pt"), {}
RUNS = {
    "watched": ("--watch", "healthy"),
    "diagnosed": ("--diagnose --step 2", "healthy"),
    "faulty": ("--watch", "faulty"),
}
for name, (options, kind) in RUNS.items():
    os.remove(f"weights{rank}.pt")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = cli.main(["run", script, "--json", "--rules", rules, *options.split(), "--", kind, *arguments])
    same = all(map(torch.equal, plain, torch.load(f"weights{rank}.pt")))
    outcomes[name] = json.loads(printed.getvalue()) | {"status": status, "has_same_bits": same}
Path(f"outcomes{rank}.json").write_text(json.dumps(outcomes))
time.sleep(0.5)  # A Gloo thread that still holds a tensor when Python exits aborts the process: pytorch#190489.
