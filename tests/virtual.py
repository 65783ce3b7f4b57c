"""Puts other processes on the virtual GPU. Importing this leaves the present process as it is."""

import importlib.util
import os
import shutil
from pathlib import Path

TESTS = Path(__file__).resolve().parent


def is_cpu_build():
    """Whether torch has no CUDA of its own, whose place the virtual GPU would take."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    return not any(torch.glob("lib/libc10_cuda.*")) and not any(torch.glob("lib/libc10_hip.*"))


def available():
    return is_cpu_build() and shutil.which("g++") is not None


def environment(capacity=None, devices=1):
    """This process's variables, with those that put a process and all that it starts on the virtual GPU.

    `capacity` is each device's memory in bytes. Without it, no allocation fails. There may be one device or two.
    """
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = [TESTS / "virtual_gpu" / "startup", TESTS.parent, TESTS, *inherited]
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "VIRTUAL_GPU_CAPACITY": str(int(capacity or 0)),
        "VIRTUAL_GPU_DEVICES": str(devices),
    }
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    return variables
