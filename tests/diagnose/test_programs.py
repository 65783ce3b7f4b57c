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


def faulty_programs():
    """`make quick` takes one program for each check."""
    seen = set()
    for program in FAULTY:
        if program.name == "lstm_no_kernel":  # It depends on the CPU, and has a test of its own.
            continue
        is_quick = program.check not in seen and not is_costly(program)
        if is_quick:
            seen.add(program.check)
        yield pytest.param(program, id=program.name, marks=[pytest.mark.quick] if is_quick else [])


def is_costly(program):
    """Whether its diagnosis compiles, or repeats a loop of hundreds of steps many times."""
    return program.backend or program.name in ("gradients_accumulate_in_bfloat16", "chunked_head_gradient")


def on_both_paths(program, fixed, monkeypatch):
    """Capture and diagnose a program. Its findings must be word for word those on an accelerator's path.

    A costly program is diagnosed only once. The sweep compares its diagnosis with that on the virtual GPU.
    """
    monkeypatch.setattr("ampexplore.fixes.findings.add_patches", lambda _: None)  # They have their own tests.
    monkeypatch.setenv("AMPEXPLORE_ACCELERATOR_PATH", "0")
    run = program.capture(fixed)
    at_once, diagnosed = run.findings, run.diagnose()

    monkeypatch.setenv("AMPEXPLORE_ACCELERATOR_PATH", "1")
    as_on_accelerator = program.capture(fixed)
    assert list(as_on_accelerator.findings) == list(at_once)
    if not is_costly(program):
        assert list(as_on_accelerator.diagnose()) == list(diagnosed)
    return run, at_once, diagnosed


@pytest.mark.parametrize("program", list(faulty_programs()))
def test_the_first_finding_has_the_right_check_and_line(program, tmp_path, monkeypatch):
    skip_if_torch_cures(program.name)
    run, _, found = on_both_paths(program, False, monkeypatch)
    assert program.miss(found) is None, found
    assert (run.exception is not None) == program.raises
    assert all(
        finding.check in CHECKS and set(finding.nodes) <= run._captured.recording.by_id.keys() for finding in found
    )
    assert repr(found).isascii()
    assert ax.load(run.save(tmp_path / "run.ampx")).findings == found


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=list(PROGRAMS))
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
