"""What the statistics of a capture cost a GPU where Triton's kernel cannot be used."""

import math

import pytest
import torch
from virtual_gpu import counter

import ampexplore as ax
from ampexplore.runtime.stats import buffer
from ampexplore.runtime.stats.rows import DeviceRows


@pytest.mark.parametrize("source_dtype", [torch.float32, torch.bfloat16])
def test_a_cast_is_measured_with_a_twentieth_to_spare(source_dtype):
    source = torch.arange(2**21, device="cuda").remainder(200).to(source_dtype).view(8, -1).T
    source[5::1000, 1], source[7::1000, 6] = 1e-10, 1e6
    result = source.half()
    counter("capacity").value = int(1.05 * counter("allocated").value)
    rows = DeviceRows()
    ticket = rows.measure(result, source, count_zeros=True)
    row = rows.fetch()[ticket]
    counter("capacity").value = 0
    each = math.ceil(2**18 / 1000)
    assert (row.low, row.high, row.nonfinite, row.special, row.flushed) == (0, 199, each, "+inf", each)
    assert row.zeros == (result == 0).sum().item()


def test_neither_memory_nor_waits_grow_with_the_number_of_ops():
    def count_up(x, ops):
        for _ in range(ops):
            x = x + 1

    def cost(ops):
        torch.cuda.reset_peak_memory_stats()
        before, counter("waits").value = counter("allocated").value, 0
        run = ax.capture(count_up, (x, ops), mode="no_grad")
        assert list(run.table().query("op == 'aten.add.Tensor'").max_abs) == list(range(1, ops + 1))
        return counter("waits").value, counter("peak").value - before

    x = torch.zeros(4, device="cuda")
    cost(1)
    assert cost(2 * buffer.CHUNK) == cost(5 * buffer.CHUNK)
