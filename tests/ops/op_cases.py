"""Users' ops, each in a file of cases/ with its `op`, a `reference` and its author's `example()`.

A faulty one also has its `fixed` form, the `CHECK` that must report it, and the `PHASE` of the fault. The labels are
model-labelled, and were confirmed with plain torch.
"""

from functools import cache
from pathlib import Path

import pytest
import torch
from helpers import load_file

import ampexplore as ax

FILES = {path.stem: path for path in sorted((Path(__file__).parent / "cases").glob("*.py"))}
IN_TRITON = [name for name, path in FILES.items() if "import triton" in path.read_text(encoding="utf-8")]
IN_TORCH = [name for name in FILES if name not in IN_TRITON]


@cache
def op_case(name):
    return load_file(FILES[name])


def alarms(check):
    return [finding for finding in check.findings if finding.severity != "note"]


def run_code(finding, **names):
    """Run a finding's code as its reader would, with only these names."""
    try:
        exec(finding.code, {"torch": torch, **names})
    finally:
        torch.use_deterministic_algorithms(False)


def assert_is_scored_rightly(name, **options):
    """One finding of the right kind, whose code raises for the op and passes for its fixed form."""
    case = op_case(name)
    sound = ax.check_op(case.fixed if case.CHECK else case.op, case.example(), reference=case.reference, **options)
    assert alarms(sound) == [] and sound.findings.complete
    if not case.CHECK:
        return None
    check = ax.check_op(case.op, case.example(), reference=case.reference, **options)
    (finding,) = alarms(check)
    assert (finding.check, finding.phase, finding.file) == (case.CHECK, case.PHASE, case.__file__)
    names = case.reference.__code__.co_varnames

    def reproduce(op):
        run_code(finding, op=op, reference=case.reference, **dict(zip(names, case.example(), strict=False)))

    with pytest.raises((AssertionError, RuntimeError)):
        reproduce(case.op)
    reproduce(case.fixed)
    return finding
