"""Stand-ins for the kernels of libraries, which write by address and may refuse float32."""

import ctypes

import torch

HALVES = (torch.float16, torch.bfloat16)


def store(target, values):
    """As a kernel does, unseen by torch."""
    values = values.to(target.dtype).contiguous()
    ctypes.memmove(target.data_ptr(), values.data_ptr(), values.nbytes)
    return target


def require_half(tensor):
    if tensor.dtype not in HALVES:
        raise RuntimeError("only fp16 and bf16 are supported")


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        require_half(x)
        return store(torch.empty_like(x), x * 2)

    @staticmethod
    def backward(ctx, gradient):
        require_half(gradient)
        return store(torch.empty_like(gradient), gradient * 2)


class Gate(torch.autograd.Function):
    """As Liger's SwiGLU, whose backward stores the gradients over its saved inputs."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return store(torch.empty_like(a), a * b)

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        of_a, of_b = gradient * b, gradient * a
        return store(a, of_a), store(b, of_b)


class Tripling(torch.autograd.Function):
    """As Liger's rotary embedding, whose forward overwrites its input."""

    @staticmethod
    def forward(ctx, x):
        return store(x, x * 3).detach()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


def per_sample_gradients(layer, x):
    def loss(weights, row):
        return torch.func.functional_call(layer, weights, (row,)).square().sum()

    weights = {name: weight.detach() for name, weight in layer.named_parameters()}
    return torch.vmap(torch.func.grad(loss), (None, 0))(weights, x)["weight"]
