"""What ampexplore promises holds for tensors on the device."""

import contextlib
import gc
import math
import threading
import weakref

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import ampexplore as ax

from . import networks
from .checks import Group, assert_no_alarm, finished, first_alarm, need, need_cuda

check = Group()


def checks(target):
    return check


def rows(run, op, stage="eager"):
    return [row for row in finished(run).table(stage).itertuples() if row.op.startswith(f"aten.{op}.")]


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def tf32(on):
    backends = torch.backends.cudnn, torch.backends.cuda.matmul
    before = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = on
        yield
    finally:
        for backend, was in zip(backends, before, strict=True):
            backend.allow_tf32 = was


@check(each=networks.NAMES)
def observing_changes_no_bit(side, name):
    model, args, kwargs = networks.build(name, side.device)

    def step():
        with torch.autocast(side.device, torch.bfloat16):
            output = model(*args, **kwargs)
        loss = getattr(output, "loss", output)
        return loss, torch.autograd.grad(loss, list(model.parameters())), torch.rand(3, device=side.device)

    with deterministic():
        # The capture comes first, so this also shows that it puts the device's generator back.
        run = finished(ax.capture(step, autocast=False))
        for observed, plain in zip(tree_leaves(run.output), tree_leaves(step()), strict=True):
            assert observed.dtype is plain.dtype and torch.equal(observed, plain)
    assert run.table().may_differ.isna().all()


@check(each=("float16", "bfloat16", "float32"))
def ranges_are_exact(side, dtype):
    for count in (1, 1000, 2**20 + 3):
        x = (torch.randn(count, 2) * 100).to(getattr(torch, dtype))
        x[1::97], x[2::89], x[3::83] = math.nan, math.inf, -math.inf
        for view in (lambda t: t, lambda t: t.T, lambda t: t[:, 0]):
            (row,) = rows(ax.capture(torch.neg_, view(x.to(side.device)), mode="no_grad"), "neg_")
            finite = view(x)[view(x).isfinite()]
            assert (row.max_abs, row.nonfinite) == (finite.abs().max().item(), view(x).numel() - len(finite)), row


@check()
def the_statistics_kernel_is_used(side):
    """Where it fails its own check, ATen takes over in silence, and only the costs would show it."""
    need_cuda(side)
    need("triton")
    from ampexplore.runtime.stats import fused

    device = torch.device("cuda", torch.cuda.current_device())
    refused = [variant for variant in fused.VARIANTS if not fused.is_trusted(device, variant)]
    assert not refused, refused


@check()
def backward_on_the_engines_thread_finds_its_forward(side):
    model, threads = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to(side.device), set()
    model[0].weight.register_hook(lambda _: threads.add(threading.get_ident()))
    run = ax.capture(model, torch.ones(2, 8, device=side.device))
    (forward,), (backward,) = rows(run, "tanh"), rows(run, "tanh_backward")
    assert (backward.phase, backward.module, backward.forward_id) == ("backward", "1", forward.id)
    assert threads and (threading.get_ident() in threads) == (side.device == "cpu")


@check()
def no_op_waits_for_the_gpu(side):
    need_cuda(side)
    x = torch.tensor([[1.0, -3.0], [math.inf, 2.0]], device="cuda", requires_grad=True)

    def step(mode):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            (x.half().neg() @ x).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    ax.capture(step, ("default",))  # The statistics kernel checks itself on its first use.
    row = rows(ax.capture(step, ("error",)), "neg")[0]
    assert (row.max_abs, row.nonfinite) == (3, 1), row


@check()
def no_tensor_is_kept_alive(side):
    model, args, kwargs = networks.build("blocks", side.device)
    activations = []
    model.head.register_forward_hook(lambda _, __, output: activations.append(weakref.ref(output)))
    ax.capture(model, args, kwargs).release()  # cuBLAS keeps a workspace from its first call.
    gc.collect()
    before = torch.cuda.memory_allocated()
    run = finished(ax.capture(model, args, kwargs))
    assert [ref() for ref in activations] == [None, None]
    run.release()
    gc.collect()
    assert torch.cuda.memory_allocated() == before


def peak_of(work):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


@check()
def statistics_take_no_full_size_temporary(side):
    need_cuda(side)
    x = torch.ones(2**26, device="cuda", dtype=torch.float16)
    sizes = peak_of(lambda: finished(ax.capture(torch.neg, x, mode="no_grad"))) / x.nbytes
    assert sizes < 1.25, f"the peak is {sizes:.2f} times the result's size"
    return {"peak_in_results": sizes}


@check()
def fake_tensors_allocate_nothing(side):
    need_cuda(side)
    model, x = nn.Linear(1024, 1024).cuda(), torch.ones(4096, 1024, device="cuda")
    assert peak_of(lambda: ax.capture(model, x, fake=True)) < 2**20
    assert [row.device for row in rows(ax.capture(model, x, fake=True), "addmm")] == [str(x.device)]


@check()
def accuracy_and_repair_with_dropout(side):
    model = nn.Sequential(nn.Linear(64, 256), nn.Dropout(0.3), nn.GELU(), nn.Linear(256, 64)).to(side.device)
    x = torch.randn(128, 64, device=side.device)
    attrs = ax.capture(model, x, dtype="bf16").accuracy().attrs
    assert attrs["rel_error"] < 0.02 and attrs["grad_error"] < 0.05 and abs(attrs["share_sum"] - 1) < 0.02, attrs
    model[3].weight.data *= 3e5
    fix = ax.capture(model, x, dtype="fp16", mode="no_grad").repair()
    assert fix.ok and [site.module for site in fix.sites] == ["3"], fix


# Their kernels have dropout, padding or workspaces of their own. Each takes 64 features.
HEALTHY = {
    "attention": networks.Attention,
    "attention_dropout": lambda: networks.Attention(0.1),
    "attention_mask": lambda: networks.Attention(mask=networks.causal(10)),
    "encoder_layer": lambda: nn.TransformerEncoderLayer(64, 2, 128, batch_first=True),
    "rnn_dropout": lambda: networks.Recurrent(64, 16, 2, dropout=0.3),
    "batch_norm": lambda: nn.BatchNorm1d(10),
    "batch_norm_eval": lambda: nn.BatchNorm1d(10).eval(),
    "rms_norm": lambda: nn.RMSNorm(64),
}


@check(each=HEALTHY)
def healthy_kernel(side, name):
    model, x = HEALTHY[name]().to(side.device), torch.randn(4, 10, 64, device=side.device)
    # Stale NaNs for the kernels' workspaces to find.
    [torch.full((count,), math.nan, device=side.device) for count in (128, 1024, 16384) for _ in range(24)]
    run = finished(ax.capture(model, x, dtype="bf16"))
    assert_no_alarm(run.diagnose())
    error = run.accuracy().attrs["rel_error"]
    assert error < 0.02, error
    return {"rel_error": error}


@check()
def attentions_padding_is_no_overflow(side):
    """The memory-efficient kernel pads its logsumexp with +inf. A loss scale that is too large is only a note."""
    model, x = networks.Attention().to(side.device), torch.randn(2, 10, 64, device=side.device)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if side.device == "cuda" else SDPBackend.FLASH_ATTENTION):
        run = ax.capture(model, x, dtype="fp16", loss=lambda y: y.float().square().mean(), loss_scale=2.0**30)
    assert_no_alarm(finished(run).findings)


@check(each=("conv", "linear"))
def the_reference_is_not_tf32(side, name):
    model = (nn.Conv2d(64, 64, 3) if name == "conv" else nn.Linear(64, 512)).to(side.device)
    x, errors = torch.randn((4, 64, 8, 64), device=side.device), {}
    for on in (True, False):
        with tf32(on):
            errors[on] = ax.capture(model, x, dtype="fp16", mode="no_grad").accuracy().attrs["rel_error"]
    assert math.isclose(errors[True], errors[False], rel_tol=0.05), errors


@check()
def watch_catches_and_replays(side):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 8)).to(side.device)
    guard = ax.watch(lambda x: model(x).float().square().mean())
    for size in (1, 1, 1e6):
        with torch.autocast(side.device, torch.float16):
            loss = guard(torch.randn(4, 8, device=side.device) * size)
        loss.backward()
        model.zero_grad()
    assert guard.step == 2 and first_alarm(guard.capture.diagnose()) == "overflow", guard.step


@check(spoils=True)
def a_device_side_assert_gives_a_finding(side):
    """NaN goes into `multinomial`, as in `generate`. On a CPU that raises; on CUDA it ends the context."""

    def sample(h):
        scores = h @ h.T
        return torch.multinomial(scores.softmax(-1), 1).tolist()

    run = ax.capture(sample, torch.full((2, 8), 300.0, device=side.device), dtype="fp16", mode="no_grad")
    assert run.exception is not None and "aten.mm.default" in list(run.table().op)
    for findings in (run.findings, run.diagnose()):
        assert findings and findings[0].severity == "error", findings
    return {"check": findings[0].check, "message": findings[0].message}


@check()
def a_non_blocking_copy_is_not_measured_early(side):
    need_cuda(side)
    x, host = torch.ones(4096, device="cuda"), torch.empty(4096).pin_memory()
    for _ in range(2):  # The first loads the kernels, which waits.
        host.fill_(math.nan)
        with ax.record() as run:
            doubled = x * 2
            torch.cuda._sleep(400_000_000)
            host.copy_(doubled, non_blocking=True)
            torch.cuda.synchronize()
            host.sum()
    assert not rows(run, "copy_")[0].nonfinite > 0 and rows(run, "sum")[0].max_abs == 8192
    assert_no_alarm(run.findings)


@check()
def ranges_on_two_streams(side):
    need_cuda(side)
    x, (slow, fast) = torch.ones(4099, device="cuda"), (torch.cuda.Stream(), torch.cuda.Stream())
    torch.cuda.synchronize()

    def step(x):
        with torch.cuda.stream(slow):
            torch.cuda._sleep(400_000_000)
            late = x * 2
        with torch.cuda.stream(fast):
            return late, x * 3

    for _ in range(2):
        assert [row.max_abs for row in rows(ax.capture(step, x, mode="no_grad"), "mul")] == [2, 3]


@check(spoils=True)
def code_that_makes_a_cuda_graph(side):
    need_cuda(side)
    x = torch.ones(4, 8, device="cuda")
    F.silu(x)

    def step(x):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = F.silu(x)
        graph.replay()
        return y.sum()

    run = finished(ax.capture(step, x, mode="no_grad"))
    assert run.output == F.silu(x).sum()
    assert_no_alarm(run.findings)
