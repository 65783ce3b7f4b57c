"""What long work writes to a log and to a terminal."""

import os
import pty
import subprocess
import sys
import threading

import pytest

from ampexplore import progress

SLOW_SCRIPT = """
import time, torch
from ampexplore import progress

progress._TICK, progress._LEAST_GAP = 0.01, 0.02


class Slow(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.2)
        return super().forward(x)


model = Slow(4, 4)
with torch.autocast("cpu", torch.bfloat16):
    loss = model(torch.ones(2, 4)).float().square().mean()
loss.backward()
"""


def test_short_work_writes_nothing_to_a_log(capfd, monkeypatch):
    monkeypatch.setattr(progress, "_LEAST_GAP", 3600)
    threads = threading.active_count()
    with progress.shown("Working") as report:
        report("a step")
    assert capfd.readouterr().err == "" and threading.active_count() == threads


def test_a_log_gets_each_step_once_and_a_long_one_again(capfd, monkeypatch):
    now = 0.0
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    log = progress._LoggedProgress("Working")
    for now, step in ((1, "a"), (4, "a"), (9, "a"), (10, "b"), (11, "c"), (14, "c"), (40, "c")):  # noqa: B007
        log.begin_step(step)
        log.write_if_due()
    assert capfd.readouterr().err.splitlines() == [
        f"ampexplore: {line}" for line in ("a [4 s]", "b [10 s]", "c [14 s]", "c [40 s]")
    ]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_command_says_what_its_diagnosis_is_doing(tmp_path, is_terminal):
    (tmp_path / "train.py").write_text(SLOW_SCRIPT)
    reader, writer = pty.openpty() if is_terminal else os.pipe()
    command = [sys.executable, "-m", "ampexplore", "run", "train.py", "--diagnose"]
    variables = os.environ | {"TQDM_NCOLS": "100", "TQDM_NROWS": "20"}  # A new terminal has no size.
    with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.DEVNULL, stderr=writer) as process:
        os.close(writer)
        said = b"".join(iter(lambda: read(reader), b"")).decode()
    os.close(reader)
    assert process.returncode == 0 and "Diagnosing: running in float32" in said
    assert ("\r" in said) == is_terminal


def read(descriptor):
    try:
        return os.read(descriptor, 4096)
    except OSError:  # A terminal has no end of file.
        return b""
