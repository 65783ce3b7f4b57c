"""Compiles device.cpp on first use, and loads it. This does not import torch."""

import ctypes
import fcntl
import hashlib
import importlib.util
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
TORCH = Path(importlib.util.find_spec("torch").origin).parent


def compile_to(path):
    options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-w", f"-I{TORCH}/include"]
    links = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run(["g++", *options, SOURCE, *links, "-o", path], check=True)


def built():
    """The path of the library for this source and this torch. Of several processes, one builds and the rest wait."""
    digest = hashlib.sha256(SOURCE.read_bytes() + (TORCH / "version.py").read_bytes() + bytes(TORCH)).hexdigest()
    path = SOURCE.with_name("__pycache__") / f"device-{digest[:12]}.so"
    if path.exists():
        return path
    path.parent.mkdir(exist_ok=True)
    with path.with_name("device.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            unfinished = path.with_suffix(".part")
            compile_to(unfinished)
            unfinished.rename(path)
    return path


if "torch" in sys.modules:
    raise ImportError("virtual_gpu must be imported before torch")
library = ctypes.CDLL(str(built()))


def counter(name):
    """One of allocated, peak, capacity, launches, waits and bytes_to_host. Read or set its `value`."""
    return ctypes.c_int64.in_dll(library, name)
