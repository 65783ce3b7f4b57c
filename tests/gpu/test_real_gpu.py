"""Native captures of CUDA tensors. These need only torch and pytest; more runs where transformers is installed."""

import contextlib
import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import ampexplore as ax
from ampexplore import progress
from ampexplore.trace.autocast import cast_lists

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
GPU = "cuda"


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 32), nn.Linear(32, 32)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(2))

    def forward(self, ids):
        h = checkpoint(self.layers[1], self.layers[0](self.embed(ids)), use_reentrant=False)
        return F.cross_entropy(self.head(h).flatten(0, 1), ids.flatten())


class Convolutions(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout(0.2)),
            *(nn.GroupNorm(2, 8), nn.Flatten(), nn.Linear(288, 4)),
        )

    def forward(self, images):
        return super().forward(images).logsumexp(1).mean()


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0].square().mean()


OWN_MODELS = {
    "blocks": lambda: (Blocks(), (torch.randint(32, (2, 16)),), {}),
    "convolutions": lambda: (Convolutions(), (torch.randn(2, 3, 8, 8),), {}),
    "recurrent": lambda: (Recurrent(8, 8), (torch.randn(4, 2, 8),), {}),
}
NAMES = [*OWN_MODELS, "gpt2", "llama", "t5", "vit", "conv_net"]


def build(name):
    if name in OWN_MODELS:
        return OWN_MODELS[name]()
    pytest.importorskip("transformers", minversion="5")
    import models

    return models.build(name)


def on_gpu(model, args, kwargs):
    return copy.deepcopy(model).to(GPU), *tree_map_only(torch.Tensor, lambda t: t.to(GPU), (args, kwargs))


def nodes(run, stage="eager"):
    """A table would need pandas."""
    if run.exception:
        raise run.exception
    return run._stage(stage).nodes


def results_of_calls(run):
    """What each forward call returned. The ops inside a call are the kernels' own business."""
    nodes(run)
    calls = [(call, ops) for call, ops in run._stage("eager").calls() if call.phase == "forward"]
    found = []
    for index, (call, ops) in enumerate(calls):
        own = {op.id for op in ops}
        read = (value for _, later in calls[index + 1 :] for op in later for value in op.inputs)
        if dtypes := {v.dtype for v in read if v.producer in own and "float" in v.dtype}:
            found.append((call.module, call.name, sorted(dtypes)))
    return found


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_the_imitation_has_the_dtypes_of_the_real_thing(name, dtype):
    call = build(name)
    real, imitated = ax.capture(*on_gpu(*call), dtype=dtype), ax.capture(*call, dtype=dtype, rules=GPU)
    assert results_of_calls(imitated) == results_of_calls(real) != []
    assert "imitated" not in repr(real) and not any(node.may_differ for node in nodes(real))


def test_probed_lists_hold_for_real_tensors():
    policies = cast_lists.cast_lists(GPU)
    x = torch.rand(4, 4, dtype=torch.float16, device=GPU)
    unary = [name for name in policies if len(torch._C._get_schema(*name.partition(".")[::2]).arguments) == 1]
    wide = [name for name in unary if policies[name].name == cast_lists.FLOAT32]
    with torch.autocast(GPU):
        assert {getattr(torch, name.removeprefix("aten::"))(x).dtype for name in wide} == {torch.float32}


@pytest.mark.parametrize("name", NAMES)
def test_observing_changes_no_bit(name, deterministic):
    model, args, kwargs = on_gpu(*build(name))

    def step():
        with torch.autocast(GPU, torch.bfloat16):
            output = model(*args, **kwargs)
        loss = getattr(output, "loss", output)
        return loss, torch.autograd.grad(loss, list(model.parameters())), torch.rand(3, device=GPU)

    # The capture comes first, so this also shows that it puts the GPU's generator back.
    run = ax.capture(step, autocast=False)
    assert nodes(run)
    for observed, plain in zip(tree_leaves(run.output), tree_leaves(step()), strict=True):
        assert observed.dtype is plain.dtype and torch.equal(observed, plain)


def test_backward_on_the_engines_thread_finds_its_forward():
    model, threads = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to(GPU), set()
    model[0].weight.register_hook(lambda _: threads.add(threading.get_ident()))
    found = nodes(ax.capture(model, torch.ones(2, 8, device=GPU)))
    (backward,) = [node for node in found if node.short_op == "tanh_backward"]
    (forward,) = [node for node in found if node.short_op == "tanh"]
    assert (backward.call.phase, backward.call.module, backward.forward_id) == ("backward", "1", forward.id)
    assert threads and threading.get_ident() not in threads


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_op_waits_for_the_gpu_and_ranges_still_arrive():
    x = torch.tensor([[1.0, -3.0], [torch.inf, 2.0]], device=GPU, requires_grad=True)

    def step():
        torch.cuda.set_sync_debug_mode("error")
        try:
            (x.half().neg() @ x).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    value = next(node for node in nodes(ax.capture(step)) if node.short_op == "neg").outputs[0]
    assert (value.low, value.high, value.nonfinite) == (-2, 3, 1)


def test_no_tensor_is_kept_alive():
    model, args, kwargs = on_gpu(*build("blocks"))
    activations = []
    model.head.register_forward_hook(lambda _, __, output: activations.append(weakref.ref(output)))
    ax.capture(model, args, kwargs).release()  # cuBLAS keeps a workspace from its first call.
    gc.collect()
    before = torch.cuda.memory_allocated()
    run = ax.capture(model, args, kwargs)
    assert nodes(run) and [ref() for ref in activations] == [None, None]
    run.release()
    gc.collect()
    assert torch.cuda.memory_allocated() == before


def test_the_compiled_stages_have_cudas_casts(monkeypatch):
    monkeypatch.setattr(progress, "shown", lambda _: contextlib.nullcontext(lambda _: None))  # It needs tqdm.
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).to(GPU)
    run = ax.capture(model, torch.ones(2, 8, device=GPU))
    results = {node.short_op: node.outputs[0].dtype for node in nodes(run, "aot_forward") if node.outputs}
    assert (results["addmm"], results["native_layer_norm"]) == ("float16", "float32")
    assert {node.outputs[0].dtype for node in nodes(run, "aot_backward") if node.short_op == "mm"} == {"float16"}


def test_a_function_with_a_triton_kernel_is_one_opaque_node():
    pytest.importorskip("triton")
    from triton_kernel import Double

    x = torch.tensor([1.0, -3.0], device=GPU, requires_grad=True)
    torch.full((2,), torch.nan, device=GPU)  # Stale NaNs for `empty` to find.
    run = ax.capture(lambda x: Double.apply(x.half()).sum(), x)
    forward, backward = (node for node in nodes(run) if node.kind == "opaque")
    assert (forward.op, backward.op, backward.forward_id) == ("Double.forward", "Double.backward", forward.id)
    assert (forward.outputs[0].dtype, forward.outputs[0].max_abs, run.output.item()) == ("float16", 6, -4)
    assert not any(value.nonfinite for node in nodes(run) for value in node.outputs)


def test_fake_cuda_tensors_allocate_nothing():
    model, x = nn.Linear(1024, 1024).to(GPU), torch.ones(4096, 1024, device=GPU)
    torch.cuda.reset_peak_memory_stats()
    run = ax.capture(model, x, fake=True)
    assert {node.device for node in nodes(run) if node.short_op == "addmm"} == {str(x.device)}
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**20


def test_the_overhead_benchmark(capsys):
    from benchmarks.gpu import gpu_overhead

    line = gpu_overhead()
    with capsys.disabled():
        print(f"\n{torch.cuda.get_device_name()}: {line}")
    assert "us an op" in line
