"""Runs the tests of tests/on_device, which need a process that has had the virtual GPU from its start."""

import subprocess
import sys

import pytest
import virtual

FILES = sorted((virtual.TESTS / "on_device").glob("test_*.py"))


def run(variables, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *map(str, arguments)]
    variables = variables | {"VIRTUAL_GPU_DEVICES": "2"}
    return subprocess.run(command, env=variables, cwd=virtual.TESTS.parent, capture_output=True, text=True)


def test_the_tests_on_the_virtual_gpu_pass(virtual_environment):
    done = run(virtual_environment(), *FILES)
    assert done.returncode == pytest.ExitCode.OK, done.stdout + done.stderr


@pytest.mark.slow
def test_the_slow_tests_on_the_virtual_gpu_pass(virtual_environment):
    done = run(virtual_environment(), "-m", "slow", *FILES)
    assert done.returncode in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED), done.stdout + done.stderr
