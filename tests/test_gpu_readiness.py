"""What a capture on a GPU relies on, as far as it can be shown without one."""

import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampexplore as ax

BEYOND_THE_ENGINES_DEPTH = 62


@pytest.fixture
def deep_recursion():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(20_000)
    yield
    sys.setrecursionlimit(before)


def test_backward_on_a_thread_of_the_engines_finds_its_forward(deep_recursion):
    """The engine hands backward to another thread for a GPU's tensors, and also when it nests too deeply."""
    model, threads = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), set()
    model[0].weight.register_hook(lambda _: threads.add(threading.get_ident()))

    class Nests(torch.autograd.Function):
        @staticmethod
        def forward(ctx, seed, depth, loss):
            ctx.depth, ctx.loss = depth, loss
            return seed.clone()

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                descend(ctx.depth - 1, ctx.loss)
            return None, None, None

    def descend(depth, loss):
        (Nests.apply(torch.ones((), requires_grad=True), depth, loss) if depth else loss[0]).backward()

    def step(depth):
        with torch.autocast("cpu"):
            loss = checkpoint(torch.sin, model(torch.ones(2, 4)), use_reentrant=False).float().sum()
        descend(depth, [loss])

    def backward_of_model(depth):
        run = ax.capture(step, (depth,), autocast=False)
        if isinstance(run.exception, RecursionError):
            pytest.skip("this Python has a fixed limit on recursion through C")
        table = run.table().set_index("id")
        linked = table[table.forward_id.notna() & table.call.str.contains("Tanh|Addmm|ToCopy|Sin")]
        columns = ["op", "phase", "module", "line", "out_dtypes", "reason", "max_abs"]
        return linked[columns].values.tolist(), linked.forward_id.map(table.op).tolist()

    here = backward_of_model(0)
    assert threads == {threading.get_ident()} and "aten.tanh.default" in here[1]
    assert backward_of_model(BEYOND_THE_ENGINES_DEPTH) == here and len(threads) == 2


def test_ranges_that_wait_on_the_device_are_the_same_and_read_no_number_meanwhile(monkeypatch):
    reads = []

    def fn(x):
        with monkeypatch.context() as patch:
            for name in ("item", "tolist", "__float__", "__int__", "__bool__"):
                stock = getattr(torch.Tensor, name)
                patch.setattr(torch.Tensor, name, lambda t, stock=stock: reads.append(1) or stock(t))
            ((x.half() * 3e4).T @ x + (x > 0).long()[:0].sum()).sum().backward()

    def measured():
        reads.clear()
        nodes = ax.capture(fn, x, dtype="fp16")._stage("eager").nodes
        return [(v.low, v.high, v.nonfinite, v.flushed) for node in nodes for v in (*node.inputs, *node.outputs)]

    x = torch.tensor([[1e-9, -3.0], [torch.nan, 2.0]], requires_grad=True)
    at_once = measured()
    assert reads and any(nonfinite for _, _, nonfinite, _ in at_once)
    monkeypatch.setenv("AMPEXPLORE_ACCELERATOR_PATH", "1")
    assert measured() == at_once and not reads


def test_memory_is_freed_as_the_code_lets_go_of_it(either_path):
    def fn(x):
        hidden = (x @ x).tanh()
        memory, loss = weakref.ref(hidden.untyped_storage()), hidden.sum()
        del hidden
        while_saved = memory() is not None
        loss.backward()
        return while_saved, memory() is not None

    assert ax.capture(fn, torch.ones(4, 4, requires_grad=True), rules="cuda").output == (True, False)
