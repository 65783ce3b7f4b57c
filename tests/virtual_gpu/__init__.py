"""Import this before torch, and a CPU build of torch has a device called `cuda`. See docs/internals/gpu-tests.md."""

import os

from .library import (
    MOST_DEVICES,
    counter,
    library,
)  # Torch looks for the hooks of CUDA only once, so they are loaded first.

# isort: split
from . import bindings, kernels

__all__ = ["counter"]

# Transformers would download kernels for a GPU, which cannot run here.
os.environ.setdefault("USE_HUB_KERNELS", "0")

library.install_device()
kernels.install()
bindings.install()
counter("installed").value = min(int(os.environ.get("VIRTUAL_GPU_DEVICES", 1)), MOST_DEVICES)
for index in range(MOST_DEVICES):
    counter("capacity", index).value = int(os.environ.get("VIRTUAL_GPU_CAPACITY", 0))
