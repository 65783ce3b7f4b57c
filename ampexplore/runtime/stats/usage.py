"""How much of its accelerators the process uses. Asking neither waits for a device nor makes a context on it."""

from __future__ import annotations

import torch


def bytes_in_use(device: torch.device) -> int:
    """The size of the tensors that are on an accelerator now."""
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    return int(torch.get_device_module(device).memory_allocated(device))


def gpus_in_use() -> list[torch.device]:
    """The CUDA devices that hold a tensor. Any work on another would leave a context in its memory."""
    if not torch.cuda.is_initialized():
        return []
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device for device in devices if bytes_in_use(device)]
