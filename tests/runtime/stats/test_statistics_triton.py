"""The Triton kernel, without a GPU: run by Triton's interpreter, and compiled for real devices."""

import importlib.util
import os
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from test_statistics import FLOATS, assert_rows_are_right, random_cases

from ampexplore.runtime.stats import aten, fused
from ampexplore.runtime.stats.rows import DeviceRows

CPU = torch.device("cpu")
HALF = (torch.float16, None)
pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("triton") or (os.environ.get("CI") and sys.platform == "linux")),
    reason="needs Triton",
)


@pytest.fixture(autouse=True)
def kernel_on_cpu(monkeypatch, tmp_path):
    monkeypatch.setattr(fused, "_suits", lambda device: True)
    monkeypatch.setattr(fused, "_trusted", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "users"))


def assert_gives_way():
    assert_rows_are_right(DeviceRows(), list(random_cases(20, [torch.float16])))
    assert fused._trusted[CPU, HALF] is False


class Interpreted:
    """Triton chooses its interpreter when it is imported, so these run in a process of their own."""

    __test__ = os.environ.get("TRITON_INTERPRET") == "1"

    @pytest.fixture
    def without_aten(self, monkeypatch):
        def forbid(*variants):
            assert all(fused.is_trusted(CPU, variant) for variant in variants)
            monkeypatch.delattr(aten, "measure")
            monkeypatch.delattr(aten, "measure_cast")

        return forbid

    def test_rows_of_random_tensors(self, without_aten, monkeypatch):
        DeviceRows().prepare(CPU)
        assert list(fused._trusted.values()) == [True] * len(fused.VARIANTS)
        assert_rows_are_right(DeviceRows(), list(random_cases(30, [*FLOATS, torch.int64], seed=1)))

        without_aten(*fused.VARIANTS)
        monkeypatch.setattr(fused, "BLOCK", 32)
        monkeypatch.setattr(fused, "PROGRAMS", 2)
        cases = [
            (tensor, source, count_zeros)
            for tensor, source, count_zeros in random_cases(150, FLOATS[:3])
            if source is None or ((tensor.dtype, source.dtype) in fused.VARIANTS and tensor.dim() <= 4)
        ]
        assert_rows_are_right(DeviceRows(chunk_size=50), cases)

    def test_offsets_beyond_32_bits(self, without_aten, tmp_path):
        without_aten(HALF)
        memory = torch.from_file(str(tmp_path / "sparse"), shared=True, size=2**31 + 1, dtype=torch.float16)
        tensor = memory[:: 2**30].copy_(torch.tensor([1.0, 2.0, 3.0]))
        assert_rows_are_right(DeviceRows(), [(tensor, None, True)])

    def test_gives_way_if_it_disagrees(self, monkeypatch):
        launch = fused._launch

        def flushing(buffer, tensor, source):
            return launch(buffer, tensor.masked_fill(tensor.abs() < torch.finfo(tensor.dtype).tiny, 0), source)

        monkeypatch.setattr(fused, "_launch", flushing)
        assert_gives_way()

    def test_gives_way_if_a_later_launch_fails(self, monkeypatch):
        assert fused.is_trusted(CPU, HALF)
        monkeypatch.setattr(fused, "BLOCK", 3)  # Triton wants a power of two.
        assert_gives_way()


def test_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::Interpreted"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "4 passed" in done.stdout and done.returncode == 0, done.stdout + done.stderr


def test_gives_way_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_gives_way()


def test_gives_way_if_it_cannot_compile(tmp_path):
    from triton import knobs

    assert_gives_way()  # Triton has no driver for the CPU.
    assert knobs.cache.dir == os.environ["TRITON_CACHE_DIR"] == str(tmp_path / "users")


@pytest.mark.parametrize(
    ("capability", "variant"),
    [
        (90, (torch.bfloat16, torch.float32)),
        *(pytest.param(75, variant, marks=pytest.mark.slow) for variant in fused.VARIANTS),
    ],
)
def test_compiles_twice_for_a_gpu_and_leaves_the_users_cache_alone(capability, variant, monkeypatch, tmp_path):
    """Triton compiles for a mock of its driver. The launches do nothing, so the check runs to its end by force."""
    import triton
    from triton.backends.compiler import GPUTarget

    from ampexplore.runtime.stats import kernel

    driver = Mock(**{"get_current_target.return_value": GPUTarget("cuda", capability, 32)})
    driver.get_current_device.return_value = capability
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(fused, "Tally", Mock())
    compiled = {}

    def compile_only(name, run, *args, warmup, **kwargs):
        binary = run(*args, warmup=True, **kwargs)
        compiled[binary.hash] = name, binary.asm["ptx"]

    monkeypatch.setattr(kernel.flat, "run", partial(compile_only, "flat", kernel.flat.run))
    monkeypatch.setattr(kernel.strided, "run", partial(compile_only, "strided", kernel.strided.run))

    assert fused.is_trusted(CPU, variant)
    rows, (dtype, source_dtype) = DeviceRows(), variant
    ones = torch.ones(32, 16, dtype=source_dtype or dtype)
    for source in [ones, ones.t(), ones[0, :1], ones.view(-1)[1:17], ones[:, :3], ones[0, 0]] * 3:
        rows.measure(source.to(dtype), source if source_dtype else None)
    assert fused._trusted == {(CPU, variant): True}
    assert sorted(name for name, _ in compiled.values()) == ["flat", "strided"]
    assert "ld.global.v4" in dict(compiled.values())["flat"]
    assert len(list((tmp_path / "ampexplore").rglob("*.cubin"))) == 2
    assert not (tmp_path / "users").exists()
