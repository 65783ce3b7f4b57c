"""The virtual GPU itself, against plain torch on the CPU and against arithmetic."""

import copy
import time

import pytest
import torch
from torch import nn
from virtual_gpu import counter


def test_memory_follows_the_capacity():
    assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties(0).total_memory == 80 << 30
    before = torch.cuda.memory_allocated()
    counter("capacity").value = before + 10_000
    torch.cuda.reset_peak_memory_stats()
    kept = torch.zeros(1000, device="cuda")
    torch.zeros(500, device="cuda")
    assert torch.cuda.mem_get_info() == torch.accelerator.get_memory_info() == (6000, before + 10_000)
    assert torch.accelerator.memory_allocated() == torch.cuda.memory_reserved() == before + kept.nbytes
    assert torch.accelerator.max_memory_allocated() == torch.cuda.max_memory_allocated() == before + 6000
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros(2000, device="cuda")
    assert torch.cuda.memory_allocated() == before + kept.nbytes


def test_autocast_is_cudas_and_devices_do_not_mix():
    x = torch.ones(4, 4)
    with torch.autocast("cuda", torch.float16):
        product = x.cuda() @ x.cuda()
        assert (product.dtype, product.softmax(0).dtype, (x @ x).dtype) == (torch.float16, torch.float32, torch.float32)
    assert (x.cuda() * torch.tensor(2.0)).is_cuda
    with pytest.raises(RuntimeError, match="cuda:0 and cpu"):
        x.cuda() + x


def test_the_device_has_a_generator_of_its_own():
    torch.manual_seed(1)
    on_device, on_host = torch.rand(3, device="cuda"), torch.rand(3)
    assert torch.equal(on_device.cpu(), on_host) and not torch.equal(torch.rand(3, device="cuda"), on_device)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_rnn_cells_agree_with_the_cpus(kind, bias):
    def results(model, x):
        output = model(nn.utils.rnn.pack_padded_sequence(x, [4, 3, 1]))[0].data
        return output, torch.autograd.grad(output.square().sum(), list(model.parameters()))

    model, x = kind(5, 6, 2, bias=bias), torch.randn(4, 3, 5)
    torch.testing.assert_close(results(copy.deepcopy(model).cuda(), x.cuda()), results(model, x), check_device=False)


def test_streams_and_events():
    stream, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.stream(stream):
        assert torch.cuda.current_stream() == stream != torch.cuda.default_stream()
        start.record()
        time.sleep(0.01)
        end.record()
    torch.cuda.current_stream().wait_stream(stream)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert end.query() and start.elapsed_time(end) >= 10


def test_memory_can_be_pinned():
    assert torch.ones(4).pin_memory()[1:].is_pinned() and torch.empty(4, pin_memory=True).is_pinned()
    assert not torch.ones(4).is_pinned()


WAITS = {
    "item": (1, lambda x: x[0].item()),
    "tolist": (1, lambda x: x.tolist()),
    "if": (1, lambda x: bool(x.any())),
    "allclose": (1, lambda x: torch.allclose(x, x)),
    "mask": (1, lambda x: x[x > 0]),
    "assignment by a mask": (1, lambda x: x.index_put_((x > 0,), x * 2)),
    "unique": (1, lambda x: x.unique()),
    "copy to the device": (1, lambda x: torch.tensor([1.0], device="cuda")),
    "copy to pageable memory": (1, lambda x: torch.empty(4).copy_(x, non_blocking=True)),
    "synchronize": (1, lambda x: torch.cuda.synchronize()),
    "copy to pinned memory": (0, lambda x: x.to("cpu", non_blocking=True)),
    "indices": (0, lambda x: x[x.long()]),
    "arithmetic": (0, lambda x: (x * 2).sum()),
}


@pytest.mark.parametrize("name", WAITS)
def test_waits_are_counted(name):
    expected, work = WAITS[name]
    x = torch.ones(4, device="cuda")
    counter("waits").value = 0
    work(x)
    assert counter("waits").value == expected
