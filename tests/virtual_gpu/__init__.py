"""Import this before torch, and a CPU build of torch has a device called `cuda`. See docs/gpu.md."""

import os

from .library import counter, library  # Torch looks for the hooks of CUDA only once, so they are loaded first.

# isort: split
from . import bindings, kernels

__all__ = ["counter"]

library.install_device()
kernels.install()
bindings.install()
counter("capacity").value = int(os.environ.get("VIRTUAL_GPU_CAPACITY", 0))
