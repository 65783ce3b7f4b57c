"""What the imitation assumes of CUDA's kernels. Each probe is plain PyTorch on the device, and imitated on the CPU."""

import functools

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from . import networks
from .checks import Group, finished, first_line, name_of

probe = Group()
full = torch.full_like


def checks(target):
    return probe


def ones(h, count=4096):
    return h.new_ones(count)


def zeros(h):
    return h.new_zeros(4096, dtype=torch.long)


def wide(h, value):
    return torch.tensor(value, device=h.device)


def under(region, fn, *args):
    with region:
        return fn(*args)


def attend(h, backend, *mask):
    return under(sdpa_kernel(backend), F.scaled_dot_product_attention, *[h.abs().repeat(1, 2, 8, 8)] * 3, *mask)


# CUDA's pointwise kernels keep a scalar in float32, where many of the CPU's round it to half or raise.
SCALARS = {
    "clamp": lambda h: h.clamp(-1e9, 1e9),
    "clamp_tiny": lambda h: (h * 0).clamp(min=1e-8),
    "hardtanh": lambda h: F.hardtanh(h, -1e5, 1e5),
    "add": lambda h: full(h, -6e4) + 1e5,
    "rsub": lambda h: 1e5 - full(h, 6e4),
    "sub": lambda h: full(h, 2048) - 2049,
    "alpha_large": lambda h: torch.add(h, h * 1e-3, alpha=1e5),
    "alpha_tiny": lambda h: (h * 0).add_(full(h, 1e4), alpha=1e-8),
    "mul": lambda h: full(h, 1e-3) * 1e5,
    "div": lambda h: full(h, 1e4) / 1e5,
    "mul_cpu_0d": lambda h: full(h, 1e-3) * torch.tensor(1e5),
    "rmul_cpu_0d": lambda h: torch.tensor(1e5) * full(h, 1e-3),
    "add_cpu_0d": lambda h: full(h, -6e4) + torch.tensor(1e5),
    "rdiv_cpu_0d": lambda h: torch.tensor(1e5) / full(h, 100),
    "mul_device_0d": lambda h: full(h, 1e-3) * wide(h, 65536.0),
    "div_device_0d": lambda h: full(h, 1e3) / wide(h, 1e5),
    "div_device_integer": lambda h: full(h, 1e3) / wide(h, 100_000),
    "addcmul": lambda h: (h * 0).addcmul_(full(h, 1e3), full(h, 1e3), value=1e-8),
    "addcdiv": lambda h: (h * 0).addcdiv_(full(h, 1), full(h, 1e3), value=1e5),
    "lerp": lambda h: torch.lerp(h * 0, full(h, 1e4), 1e-8),
    "threshold": lambda h: F.threshold(h, 0.0, -1e9),
    "leaky_relu": lambda h: F.leaky_relu(full(h, -1e4), 1e-8),
    "where": lambda h: torch.where(h > 9, h, -1e9),
    "masked_fill": lambda h: h.masked_fill(h < 9, -1e9),
    "full": lambda h: full(h, 1e9),
    "pad": lambda h: F.pad(h, (1, 0), value=-1e9),
    "compare": lambda h: full(h, 6e4) * 2 > 1e5,
    "nan_to_num": lambda h: (h / 0).nan_to_num(0.0, 1e5, -1e5),
    "addmm": lambda h: (h * 0).addmm_(full(h, 300), full(h, 300), alpha=1e-3),
    "foreach_add": lambda h: torch._foreach_add([h * 0], [full(h, 1e4)], alpha=1e-8)[0],
    "foreach_mul": lambda h: torch._foreach_mul([full(h, 1e-3)], 1e5)[0],
}
# A float16 sum of ones stops at 2,048, and a float32 one does not.
SUMS = {
    "cumsum": lambda h: ones(h, 8192).cumsum(0)[-1],
    "mean": lambda h: (ones(h) * 100).mean(),
    "norm": lambda h: (ones(h) * 100).norm(),
    "index_add": lambda h: ones(h, 2).index_add(0, zeros(h), ones(h)),
    "scatter_add": lambda h: ones(h, 2).scatter_add(0, zeros(h), ones(h)),
    "index_put": lambda h: ones(h, 2).index_put_((zeros(h),), ones(h), accumulate=True),
    "avg_pool": lambda h: F.adaptive_avg_pool2d(ones(h).view(1, 1, 64, 64) * 100, 1),
    "mse_loss": lambda h: F.mse_loss(ones(h) * 10, ones(h) * 0),
    "embedding_bag": lambda h: F.embedding_bag(zeros(h)[None], ones(h, 2)[None], mode="sum"),
    "matmul": lambda h: ones(h, 65536).view(8, -1) @ ones(h, 65536).view(-1, 8),
}
REGIONS = {
    "float32": lambda h: under(torch.autocast(h.device.type, torch.float32), F.linear, h, h.float()),
    "only_efficient": lambda h: attend(h, SDPBackend.EFFICIENT_ATTENTION),
    "only_cudnn": lambda h: attend(h, SDPBackend.CUDNN_ATTENTION),
    "only_flash": lambda h: attend(h, SDPBackend.FLASH_ATTENTION),
    "only_flash_with_a_mask": lambda h: attend(h, SDPBackend.FLASH_ATTENTION, h.repeat(8, 8) > -9),
    "tensor_on_the_cpu": lambda h: torch.ones(8, 8) @ torch.ones(8, 8),
    "scalar_on_the_cpu": lambda h: h.addcmul(h, torch.tensor(2.0)),
    "scalar_on_the_device": lambda h: h.addcmul(h, wide(h, 2.0)),
}


def outcome(side, expression, autocast):
    def step():
        h = torch.linspace(-2, 2, 64).view(8, 8).to(side.device, torch.float16)
        try:
            with torch.autocast(side.device, torch.float16, enabled=autocast):
                result = expression(h)
        except RuntimeError as error:
            return {"raises": True, "said": first_line(error)}
        return {"dtype": name_of(result.dtype), "first": float(result.flatten()[0])}

    return side.run(step)


@probe(each=SCALARS, compared=True)
def scalar(side, name):
    return outcome(side, SCALARS[name], autocast=False)


@probe(each=SUMS, compared=True)
def accumulation(side, name):
    return outcome(side, SUMS[name], autocast=False)


@probe(each=REGIONS, compared=True)
def region(side, name):
    return outcome(side, REGIONS[name], autocast=True)


@probe(each=("highest", "high"), compared=True)
def matmul_precision(side, precision):
    """TF32 has no room for the 2**-12."""

    def step():
        x = torch.full((256, 256), 1 + 2**-12, device=side.device)
        return {"excess": float((x @ torch.eye(256, device=side.device))[0, 0] - 1)}

    torch.set_float32_matmul_precision(precision)
    try:
        return side.run(step)
    finally:
        torch.set_float32_matmul_precision("highest")


@probe(each=("float32", "bfloat16"), compared=True)
def rnn_dtype(side, given):
    def step():
        with torch.autocast(side.device, torch.bfloat16):
            output, _ = nn.GRU(8, 8).to(side.device)(torch.ones(4, 2, 8).to(side.device, getattr(torch, given)))
        return {"dtype": name_of(output.dtype)}

    return side.run(step)


@probe(each=[f"{name}.{dtype}" for name in networks.NAMES for dtype in ("float16", "bfloat16")], compared=True)
def module_dtypes(side, which):
    name, dtype = which.split(".")
    model, args, kwargs = networks.build(name, side.place)
    found = {}

    def note(path, module, inputs, output):
        found[path] = " ".join(name_of(t.dtype) for t in tree_leaves(output) if isinstance(t, torch.Tensor))

    for path, module in model.named_modules():
        module.register_forward_hook(functools.partial(note, path))
    side.run(lambda: under(torch.autocast(side.device, getattr(torch, dtype)), lambda: model(*args, **kwargs)))
    return found


ATTENTIONS = {
    "dropout": lambda: networks.Attention(0.1),
    "mask": lambda: networks.Attention(0.1, networks.causal(128)),
    "odd_head": lambda: networks.Attention(head=12),
    "odd_head_and_mask": lambda: networks.Attention(0.1, networks.causal(128), head=12),
}


@probe(each=ATTENTIONS, compared=True, tolerance=0.2)
def saved_bytes_of_attention(side, name):
    """A fused kernel saves far less than the unfused path, so this shows which one ran."""
    model = ATTENTIONS[name]().to(side.place)
    run = finished(side.capture(model, torch.randn(2, 128, 2 * model.head, device=side.place), dtype="bf16"))
    kernels = [op for op in run.table().op if "attention" in op]
    return {"bytes": float(run.saved_tensors().bytes.sum()), "said": kernels}


@probe(each=("double_backward", "reentrant", "non_reentrant"), compared=True)
def backward_links(side, kind):
    """Autograd numbers its nodes for each thread, and a GPU's backward has a thread of its own."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Sigmoid()).to(side.place)

    def step(x):
        if kind == "double_backward":
            return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()
        return checkpoint(model, x, use_reentrant=kind == "reentrant").sum()

    table = finished(side.capture(step, torch.randn(4, 8, device=side.place, requires_grad=True))).table()
    ops = dict(zip(table.id, table.op, strict=True))
    later = table[(table.phase != "forward") & (table.kind == "op")]
    return {"links": [f"{row.op} {row.phase} {row.module} {ops.get(row.forward_id)}" for row in later.itertuples()]}
