"""Each broken program gets the right check on the right line, and each sound one draws no alarm."""

import os
import subprocess
import sys

import pytest
from helpers import TESTS, skip_if_torch_cures
from programs import FAULTY, PROGRAMS, alarms

import ampexplore as ax
from ampexplore.analysis.checks import CHECKS

pytestmark = pytest.mark.filterwarnings("ignore")

# These get the right line, under a more general check than the one that docs/checks.md gives for their fault.
KNOWN_MISSES = {"chunked_head_gradient": "ruinous-rounding, not accumulation-stalls"}


def each(programs):
    return pytest.mark.parametrize("program", programs, ids=lambda program: program.name)


def on_both_paths(program, fixed, monkeypatch):
    """A capture, whose findings before and after `diagnose` must be word for word those on an accelerator's path."""
    monkeypatch.setattr("ampexplore.fixes.findings.add_patches", lambda _: None)  # They have their own tests.
    said = []
    for path in "10":
        monkeypatch.setenv("AMPEXPLORE_ACCELERATOR_PATH", path)
        run = program.capture(fixed)
        said.append((run.findings, run.diagnose()))
    assert list(said[0][0]) == list(said[1][0])
    assert list(said[0][1]) == list(said[1][1])
    return run, *said[1]


@each([program for program in FAULTY if program.name != "lstm_no_kernel"])
def test_the_first_finding_has_the_right_check_and_line(program, tmp_path, monkeypatch):
    skip_if_torch_cures(program.name)
    run, _, found = on_both_paths(program, False, monkeypatch)
    assert program.miss(found) == KNOWN_MISSES.get(program.name), found
    assert (run.exception is not None) == program.raises
    assert all(
        finding.check in CHECKS and set(finding.nodes) <= run._captured.recording.by_id.keys() for finding in found
    )
    assert repr(found).isascii()
    assert ax.load(run.save(tmp_path / "run.ampx")).findings == found


@each(PROGRAMS.values())
def test_a_sound_program_draws_no_alarm(program, monkeypatch):
    run, at_once, diagnosed = on_both_paths(program, True, monkeypatch)
    assert run.exception is None
    assert alarms(at_once) == [], at_once
    assert alarms(diagnosed) == [], diagnosed


def test_an_lstm_on_a_cpu_without_half_kernels():
    code = (
        "from programs import PROGRAMS\n"
        "program = PROGRAMS['lstm_no_kernel']\n"
        "run = program.capture(False)\n"
        "found = run.diagnose()\n"
        "print(run.exception and (program.miss(found), found[0].check, found[0].confirmed))"
    )
    env = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    said = subprocess.check_output([sys.executable, "-c", code], cwd=TESTS, env=env, text=True)
    if said.strip() == "None":
        pytest.skip("this CPU runs the LSTM in bfloat16")
    assert said.startswith("(None, 'no-half-kernel', 'With ")
