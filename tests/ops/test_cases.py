"""The faulty and the sound ops of cases/. Triton picks its interpreter on import, so kernels run in another process."""

import importlib.util
import os
import subprocess
import sys

import pytest
from helpers import TESTS, require
from op_cases import IN_TORCH, IN_TRITON, assert_is_scored_rightly

slow = pytest.mark.slow
QUICK_KERNELS = ("layout_swiglu", "mixed_layer_scale")


@pytest.mark.parametrize("name", IN_TORCH)
def test_an_op_in_torch(name):
    assert_is_scored_rightly(name, compiled=False)


@slow
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("name", IN_TORCH)
def test_an_op_in_torch_on_other_seeds_and_compiled(name, seed):
    assert_is_scored_rightly(name, seed=seed)


class TestInterpreted:
    __test__ = os.environ.get("TRITON_INTERPRET") == "1"

    @pytest.mark.parametrize(
        "name", [pytest.param(one, marks=[] if one in QUICK_KERNELS else slow) for one in IN_TRITON]
    )
    def test_a_kernel(self, name):
        finding = assert_is_scored_rightly(name)
        added = {
            "layout_swiglu": "gate, up = gate.contiguous(), up.contiguous()",
            "gradlayout_cross_entropy": "dloss = dloss.contiguous()",
            "overwrite_rms_norm": "dy = dy.clone()",
        }
        if name in added:
            assert f"\n+        {added[name]}\n" in finding.patch and finding.confirmed


@pytest.mark.skipif(TestInterpreted.__test__, reason="this is that process")
@pytest.mark.parametrize(
    ("marks", "file"),
    [
        ("not slow", "test_cases.py"),
        pytest.param("slow", "test_cases.py", marks=slow),
        pytest.param("slow", "test_liger.py", marks=slow),
    ],
)
def test_under_tritons_interpreter(marks, file):
    require(importlib.util.find_spec("triton") or sys.platform != "linux", "Triton")
    pytest.importorskip("triton")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        marks,
        f"tests/ops/{file}::TestInterpreted",
    ]
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=variables, cwd=TESTS.parent, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.OK, done.stdout + done.stderr
