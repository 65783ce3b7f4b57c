"""What a capture on a GPU relies on, as far as it can be shown without one."""

import sys
import threading
import weakref

import pytest
import torch
from helpers import line_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ampexplore as ax
from ampexplore.runtime.stats import buffer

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
        if "RecursionError" in repr(run.exception):  # ctypes wraps it in an error of its own.
            pytest.skip("this Python has a fixed limit on recursion through C")
        assert run.exception is None, repr(run.exception)[:300]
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
        nodes = ax.capture(fn, x, dtype="fp16")._captured.stage("eager").nodes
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


def test_no_value_has_a_number_while_the_code_runs():
    def fn(x):
        y = (x * 1e5).half().sum()
        recorder = torch.utils._python_dispatch._get_current_dispatch_mode()
        return y, [value.nonfinite for node in recorder.log.nodes() for value in node.outputs]

    run = ax.capture(fn, torch.ones(4), dtype="fp16", mode="no_grad")
    assert run.output[1] == [None] * 3 and list(run.table().nonfinite) == [0, 4, 1]


def test_the_size_of_an_overflow_in_a_product_comes_from_a_rerun(either_path):
    x, weight = torch.rand(4, 8) * 300, torch.rand(8, 8) * 300
    peak = (x.half().float() @ weight.half().float()).max().item()
    run = ax.capture(torch.mm, (x, weight), dtype="fp16", rules="cuda", mode="no_grad")
    with ax.record(rules="cuda") as block, torch.autocast("cuda", torch.float16):
        torch.mm(x, weight)
    for unmeasured in (run.findings[0], block.diagnose()[0]):
        assert unmeasured.check == "overflow" and f"{peak:,.0f}" not in unmeasured.message
    assert f"{peak:,.0f}" in run.diagnose()[0].message
    assert list(run._captured.recording.evidence.peaks.values()) == [pytest.approx(peak, rel=1e-3)]


@pytest.mark.parametrize(("divisor", "check"), [(1e-3, "overflow"), (0.0, "nonfinite")])
def test_a_quotient_that_is_too_large_is_told_from_a_division_by_zero_with_no_rerun(divisor, check, either_path):
    above, below = torch.tensor([100.0, 1.0, 2.0]).half(), torch.tensor([divisor, -1.0, 1.0]).half()
    with ax.record() as run:
        (above / below).float().sum().item()
    assert run.findings[0].check == check


def test_only_a_write_that_happened_unseen_has_a_node(either_path):
    def fn(x):
        read, written = x * 2, x * 3
        read.numpy().sum()
        written.numpy()[0] = float("nan")
        return (read + 1) * (read + written)

    run = ax.capture(fn, torch.ones(3), mode="no_grad")
    table = run.table().query("kind != 'view'").set_index("id")
    assert list(table.call) == ["mul", "mul", "add", "unseen write", "add", "mul"]
    assert list(table.nonfinite) == [0, 0, 0, 1, 1, 1]
    assert table.call[list(run.findings[0].nodes)].tolist() == ["unseen write", "add", "mul"]


def test_a_copy_that_does_not_block_is_not_measured_before_it_lands(either_path):
    class Lagging(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            is_copy = func is torch.ops.aten.copy_.default
            return args[0] if is_copy else func(*args, **(kwargs or {}))

    host, x = torch.full((3,), torch.nan), torch.tensor([1.0, 2.0, -5.0])
    with Lagging(), ax.record() as run:
        host.copy_(x, non_blocking=True)
    assert run.table()[["max_abs", "nonfinite"]].values.tolist() == [[5, 0]]


def test_a_subclass_of_the_scaler_is_followed():
    import torch.distributed as dist
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    model = nn.Linear(8, 8)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), ShardedGradScaler("cpu", init_scale=1024.0)
    try:
        with ax.record() as run:
            for _ in range(2):
                with torch.autocast("cpu", torch.float16):
                    loss = model(torch.randn(4, 8)).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    finally:
        dist.destroy_process_group()
    assert [finding for finding in run.findings if finding.severity != "note"] == []
    assert [step.scale for step in run._captured.recording.scaler_steps] == [1024, 1024]


class AssertsLate(TorchDispatchMode):
    """As on a GPU: a kernel whose check fails returns, and some later op raises."""

    failed = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.failed and func is torch.ops.aten.tanh.default:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError):
            self.failed = True
            return torch.zeros(2, 4)


def look_up(table, ids):
    rows = table(ids)  # the bad index
    return (rows + 1).tanh()


def sample(logits, ids):
    scaled = logits.half().exp()  # the overflow
    return (torch.multinomial(scaled.softmax(-1), 1) + 1).tanh()


@pytest.mark.parametrize(
    ("fn", "first", "check", "line", "words"),
    [
        (look_up, nn.Embedding(5, 4), "device-side-assert", "the bad index", "the index 7"),
        (sample, torch.full((2, 4), 12.0), "overflow", "the overflow", "device-side assert"),
    ],
)
def test_a_device_side_assert_gives_a_capture_and_a_finding(fn, first, check, line, words, monkeypatch):
    device, receive, send = AssertsLate(), buffer.Chunk.receive, buffer.Chunk.send

    def receive_unless_dead(chunk):
        if device.failed:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        receive(chunk)

    monkeypatch.setenv("AMPEXPLORE_ACCELERATOR_PATH", "1")
    monkeypatch.setattr(buffer.Chunk, "receive", receive_unless_dead)
    monkeypatch.setattr(buffer.Chunk, "send", lambda *args: device.failed or send(*args))
    with device:
        run = ax.capture(fn, (first, torch.tensor([1, 7])), dtype="fp16", mode="no_grad")
    finding = run.diagnose()[0]
    assert (finding.check, finding.line) == (check, line_of(fn, line)) and words in finding.message
    assert run.table().call.iloc[-1] == "tanh" and any("stopped answering" in note for note in run.notes())
