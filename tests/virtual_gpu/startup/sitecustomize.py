"""Python imports this as it starts, if this folder is on PYTHONPATH. See `virtual.environment`."""

import os

if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    import virtual_gpu  # noqa: F401
