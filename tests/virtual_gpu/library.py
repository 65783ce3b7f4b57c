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
library.default_generator.restype = ctypes.c_void_p
library.total_memory.restype = ctypes.c_int64

MOST_DEVICES = 2
OF_EACH_DEVICE = ("allocated", "peak", "capacity", "has_context")


def counter(name, device=0):
    """One of the device's numbers. Read or set its `value`.

    - `allocated`, `peak`: bytes. `capacity`: the most that may be allocated, or 0 for no limit.
    - `has_context`: 1 once the device has been used in a way for which CUDA makes a context.
    - `launches`, `waits`, `bytes_to_host`: over all devices. A wait is where CUDA would keep the host waiting.
    - `doubles`: how many float64 tensors have been made, which some devices cannot.
    - `installed`: how many devices there are. `started`: 1 once CUDA_VISIBLE_DEVICES has been read.
    """
    if device not in range(MOST_DEVICES if name in OF_EACH_DEVICE else 1):
        raise IndexError(f"there is no {name} for device {device}")
    first = ctypes.c_int64.in_dll(library, name)
    return ctypes.c_int64.from_address(ctypes.addressof(first) + device * ctypes.sizeof(first))
