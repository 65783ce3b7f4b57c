"""Runs the tests of tests/on_device, which need a process that has had the virtual GPU from its start."""

import subprocess
import sys

import pytest
import virtual

FOLDER = virtual.TESTS / "on_device"


def run(variables, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *map(str, arguments)]
    return subprocess.run(command, env=variables, cwd=virtual.TESTS.parent, capture_output=True, text=True)


def test_the_tests_on_the_virtual_gpu_pass(virtual_environment):
    done = run(virtual_environment(), FOLDER)
    assert done.returncode == pytest.ExitCode.OK, done.stdout + done.stderr


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_tests_on_two_virtual_gpus_pass(marks, virtual_environment):
    """The others see one device, since libraries would spread their work over two."""
    done = run(virtual_environment(devices=2), "-m", marks, FOLDER / "test_two_devices.py")
    assert done.returncode == pytest.ExitCode.OK and "skipped" not in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
def test_the_slow_tests_on_the_virtual_gpu_pass(virtual_environment):
    done = run(virtual_environment(), "-m", "slow", FOLDER)
    assert done.returncode in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED), done.stdout + done.stderr
