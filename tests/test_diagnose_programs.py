"""Each broken program is blamed on the right line, and each sound one draws no alarm."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import skip_if_torch_cures
from programs import alarms, further, samples

import ampexplore as ax
from ampexplore.analysis.checks import CHECKS

pytestmark = pytest.mark.filterwarnings("ignore")

ALL = [*samples(), *further()]
BROKEN = [program for program in ALL if program.culprits]


def each(programs):
    return pytest.mark.parametrize("program", programs, ids=lambda program: program.name)


@each([program for program in BROKEN if program.name != "lstm_no_kernel"])
def test_the_first_finding_is_on_the_right_line(program, tmp_path):
    skip_if_torch_cures(program.name)
    run = program.capture(fixed=False)
    found = run.diagnose()
    assert program.miss(found) is None, found
    assert all(finding.check in CHECKS and set(finding.nodes) <= run._recording.by_id.keys() for finding in found)
    assert repr(found).isascii()
    assert ax.load(run.save(tmp_path / "run.ampx")).findings == found


@each(ALL)
def test_a_sound_program_draws_no_alarm(program):
    run = program.capture(fixed=True)
    assert run.exception is None
    assert alarms(run.findings) == [], run.findings
    assert alarms(run.diagnose()) == [], run.findings


def test_an_lstm_on_a_cpu_without_half_kernels():
    code = (
        "from programs import samples\n"
        "program = next(p for p in samples() if p.name == 'lstm_no_kernel')\n"
        "run = program.capture(False)\n"
        "found = run.diagnose()\n"
        "print(run.exception and (program.miss(found), found[0].check, found[0].confirmed))"
    )
    env = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    said = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent, env=env, text=True)
    if said.strip() == "None":
        pytest.skip("this CPU runs the LSTM in bfloat16")
    assert said.startswith("(None, 'no-half-kernel', 'With ")
