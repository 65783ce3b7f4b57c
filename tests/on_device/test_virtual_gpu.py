"""The virtual GPU itself, against plain torch on the CPU and against arithmetic."""

import pytest
import torch
from virtual_gpu import counter


def test_memory_follows_the_capacity():
    assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties(0).total_memory == 80 << 30
    before = torch.cuda.memory_allocated()
    counter("capacity").value = before + 10_000
    kept = torch.zeros(1000, device="cuda")
    assert torch.cuda.mem_get_info() == torch.accelerator.get_memory_info() == (6000, before + 10_000)
    assert torch.accelerator.memory_allocated() == torch.cuda.memory_reserved() == before + kept.nbytes
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros(2000, device="cuda")
