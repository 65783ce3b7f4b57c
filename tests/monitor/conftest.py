import json
import runpy
import signal
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from ampexplore import cli
from ampexplore.monitor.script_steps import ScriptSteps

HEAD = "import itertools, os, signal, sys, torch\nfrom torch import nn\ntorch.manual_seed(0)\n"


class Script:
    """`train.py` in the working directory, which runs in this process."""

    def __init__(self, capfd):
        self._capfd = capfd

    def write(self, *parts):
        Path("train.py").write_text(HEAD + "".join(map(textwrap.dedent, parts)))
        return self

    def run_plainly(self):
        return runpy.run_path("train.py")

    def run(self, *words):
        """The command's JSON, with its `status`, its `alarms`, and the text of the line that the first one `blames`."""
        self._capfd.readouterr()
        status = cli.main(["run", "train.py", "--json", *map(str, words)])
        out, err = self._capfd.readouterr()
        assert out, err
        said = SimpleNamespace(**json.loads(out), status=status, log=err)
        said.alarms = [finding for finding in said.findings if finding["severity"] != "note"]
        lines = Path("train.py").read_text().splitlines()
        said.blames = lines[said.alarms[0]["line"] - 1] if said.alarms else ""
        said.text = " ".join(said.notes)
        return said


@pytest.fixture
def watched(monkeypatch):
    """What the latest `--watch` in this process has found: its `monitor`, and the `steps` that told it the facts."""
    found, init = SimpleNamespace(), ScriptSteps.__init__

    def noting(steps, monitor, *args, **kwargs):
        init(steps, monitor, *args, **kwargs)
        found.monitor, found.steps = monitor, steps

    monkeypatch.setattr(ScriptSteps, "__init__", noting)
    return found


@pytest.fixture
def script(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield Script(capfd)
    for number, handler in handlers.items():
        signal.signal(number, handler)
